"""reasoning-gym's generated questions, as an environment of one turn."""

import contextlib
import copy
import dataclasses
import functools
import math
import os
import pickle
import sys
import threading
from typing import Any

from kit.execution.worker import Worker
from kit.recipe.environment import Factory
from kit.rewards.answers.extraction import final_answer
from kit.support.errors import KitError, UsageError, one_line
from kit.tasks.libraries import imported, named, require_known, whole

_INSTRUCTION = "Give your final answer between <answer> and </answer>."
_SIZE = 1024  # some datasets draw a list of this length when they are made
_SCORING_SECONDS = 10
_JUNK, _PROBES = "qzx wvk", 4
_MOST_FOR_JUNK = 0.1  # many scorers pay 0.01 for any answer
_FORBIDDEN = ("os.", "subprocess.", "socket.", "shutil.", "ctypes.")
_scoring = threading.local()


def reasoning_gym(name: str, **config: Any) -> Factory:
    """A reasoning-gym task, such as "leg_counting". `config` is the task's own, as for its `create_dataset`."""
    require_known(name, imported("reasoning_gym.factory", "reasoning-gym").DATASETS, "reasoning-gym")
    if config.keys() & {"seed", "size"}:
        raise UsageError("tasks.reasoning_gym takes no seed or size: each group gets a new question. Set grpo.seed.")
    try:
        task = name, pickle.dumps(config)
        paid = sum(_score(*task, _entry(*task, seed), _JUNK) for seed in range(_PROBES)) / _PROBES
    except Exception as error:
        raise UsageError(f"reasoning-gym cannot make {name} with these settings: {one_line(error)}") from error
    if paid > _MOST_FOR_JUNK:
        raise UsageError(
            f"reasoning-gym's {name} pays {paid:.2g} for the answer {_JUNK!r}, so it would teach junk. "
            "Pick another task, or give its questions as Data, with a reward of your own."
        )
    return functools.partial(named(Question, name), name, **config)


class Question:
    def __init__(self, name: str, /, **config: Any) -> None:
        self._task, self._reply = (name, pickle.dumps(config)), ""

    def reset(self, seed: object) -> str:
        self.entry = _entry(*self._task, whole(seed))
        return f"{self.entry['question'].rstrip()}\n\n{_INSTRUCTION}"

    def step(self, reply: str) -> None:
        self._reply = reply

    def get_reward(self) -> float:
        scores = [0.0]
        for answer in readings(self._reply):
            _scorer.start()  # failing to start is not the answer's fault
            with contextlib.suppress(KitError):  # it ran out of time or memory
                scores.append(_scorer.call_within(_SCORING_SECONDS, _score, *self._task, self.entry, answer))
        return max(scores)

    get_reward.keeps_its_own_time = True  # type: ignore[attr-defined]


def readings(reply: str) -> list[str]:
    """A reply's answer as it was written, since it may be a grid or code, and out of its box. A hedge has none."""
    final = final_answer(reply)
    written = {block.strip() for block in final.blocks}
    extracted = final.answers if len(final.answers) == 1 else []
    return list(dict.fromkeys([*written, *extracted] if len(written) == 1 else extracted))


@functools.cache
def _dataset(name: str, config: bytes) -> Any:
    library = imported("reasoning_gym", "reasoning-gym")
    return library.create_dataset(name, seed=0, size=_SIZE, **pickle.loads(config))


@functools.lru_cache(256)  # a group's episodes share one
def _entry(name: str, config: bytes, seed: int) -> dict[str, Any]:
    """Entry i of a dataset is drawn from its seed + i. Making a dataset can take seconds, so one serves every seed."""
    dataset, index = copy.copy(_dataset(name, config)), seed % _SIZE
    dataset.seed, dataset.config = seed - index, dataclasses.replace(dataset.config, seed=seed - index)
    return dataset[index]


def _score(name: str, config: bytes, entry: dict[str, Any], answer: str) -> float:
    dataset = _dataset(name, config)
    _scoring.is_on = True
    try:
        score = float(dataset.score_answer(answer, copy.deepcopy(entry)))
    except (Exception, SystemExit):  # some scorers raise on an answer that they cannot read
        return 0.0
    finally:
        _scoring.is_on = False
    return score if math.isfinite(score) else 0.0


def _refuse_side_effects(event: str, arguments: tuple[Any, ...]) -> None:
    if getattr(_scoring, "is_on", False) and event not in ("os.listdir", "os.scandir"):  # imports need these two
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write or event.startswith(_FORBIDDEN):
            raise PermissionError(event)


def _prepare() -> None:
    imported("reasoning_gym", "reasoning-gym")
    sys.addaudithook(_refuse_side_effects)


# Several scorers pass the model's answer to `eval`, where 9**9**9 would hold the GIL for hours.
_scorer = Worker("reasoning-gym's scorer", _prepare)
