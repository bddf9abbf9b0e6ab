"""Calling any reward function on a batch: built in or not, per batch or per sample, plain or async."""

import copy
import functools
import inspect
import numbers
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any, Literal

from kit.execution.event_loop import resolve
from kit.execution.guard import Place
from kit.recipe import Recipe
from kit.recipe.bundle import RewardFunction
from kit.recipe.environment import OwnReward
from kit.rewards.base import Batch, Failure, Itemised, Reward, Score, question_of
from kit.support.errors import UsageError
from kit.support.text import shorten

_SUPPLIED = {
    "prompt", "prompts", "completion", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra",
    "loss_mask", "turns",
}  # fmt: skip
_INSTANCES = {"environment", "environments"}
Scope = Literal["episode", "group", "round"]


class Completion(str):
    """A completion that reads as a string or as a one-message chat, since TRL hands a batch function either."""

    def __getitem__(self, index: Any) -> Any:
        if index in (0, -1):
            return _Message(self[:1] if index == 0 else self[-1:], str(self))
        return super().__getitem__(index)

    def __radd__(self, earlier: Any) -> Any:
        return [*earlier, self[0].fields] if isinstance(earlier, list) else earlier + str(self)


class _Message(str):
    """A completion's first or last character, which also answers to ["content"]."""

    fields: dict[str, str]

    def __new__(cls, character: str, content: str = "") -> "_Message":
        message = super().__new__(cls, character)
        message.fields = {"role": "assistant", "content": content}
        return message

    def __getitem__(self, key: Any) -> Any:
        return self.fields[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.fields.get(key, default)


def call(name: str, function: RewardFunction, batch: Batch, timeout: float | None = None) -> list[Score]:
    """Call a reward on a batch, and check its scores. `timeout` applies to async functions."""
    if isinstance(function, Reward):
        return list(function.score(batch))
    if needs_environments(function) and not (batch.environments or batch.columns.keys() & _INSTANCES):
        return [Failure("it looks at the episode's environment, and there is none here")] * len(batch)
    if is_per_sample(function):
        result = [function(**_arguments(function, batch, _sample(batch, i))) for i in range(len(batch))]
    else:
        result = function(**_arguments(function, batch, _whole(batch)))
    if any(map(inspect.isawaitable, result if isinstance(result, list) else [result])):
        result = resolve(result, timeout)
    if isinstance(result, Mapping) and all(_is_list(scores, len(batch)) for scores in result.values()):
        result = [{part: scores[i] for part, scores in result.items()} for i in range(len(batch))]
    if isinstance(result, str | Mapping) or not isinstance(result, Iterable):
        raise UsageError(
            f"The reward {name} returned {shorten(repr(result), 60)}. With a `completions` parameter, return "
            "a list of numbers; to score one at a time, name the parameter `completion`."
        )
    scores = [_checked(name, value) for value in result]
    if len(scores) != len(batch):
        raise UsageError(f"The reward {name} returned {len(scores)} scores for {len(batch)} completions.")
    return scores


def is_per_sample(function: RewardFunction) -> bool:
    if isinstance(function, Reward):
        return function.is_per_sample
    names = inspect.signature(function).parameters.keys()
    if "completion" in names or "completions" in names:
        return "completions" not in names
    return bool(names & {"turns", "environment"}) and not names & {"prompts", "completion_ids", "environments"}


def scope_of(function: RewardFunction) -> Scope:
    """The scope of one call to a reward. A user's function in TRL's batch form may count on seeing a whole round."""
    if isinstance(function, Reward):
        if not function.is_isolated and "round" in map(scope_of, function.parts):
            return "round"
    elif not (is_per_sample(function) or isinstance(function, OwnReward)):
        return "round"
    return "episode" if is_per_sample(function) and not waits(function) else "group"


def needs_environments(function: RewardFunction) -> bool:
    own = (part for part in parts_of(function) if not isinstance(part, Reward))
    parameters = [parameter for part in own for parameter in inspect.signature(part).parameters.values()]
    return any(p.name in _INSTANCES and p.default is p.empty for p in parameters)


def waits(function: RewardFunction) -> bool:
    """Whether a reward spends its time waiting, and so can run beside the others."""
    if isinstance(function, Reward):
        return function.waits or (bool(function.parts) and is_trusted(function))
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def parts_of(function: RewardFunction) -> Iterator[RewardFunction]:
    """The function, and the rewards that it is made of."""
    yield function
    for part in function.parts if isinstance(function, Reward) else ():
        yield from parts_of(part)


def is_trusted(function: RewardFunction) -> bool:
    """Whether a reward keeps its own time limit, and runs none of the user's code in this process."""
    return isinstance(function, Reward) and (function.is_isolated or all(map(is_trusted, function.parts)))


def built_ins(functions: Iterable[RewardFunction]) -> list[Reward]:
    return [part for function in functions for part in parts_of(function) if isinstance(part, Reward)]


def is_built_in(function: RewardFunction) -> bool:
    """Whether a reward holds none of the user's code."""
    return all(isinstance(part, Reward) for part in parts_of(function))


def compares(function: RewardFunction) -> bool:
    """Whether it holds a judge that grades a group's replies against each other."""
    return any(reward.options.get("compare") for reward in built_ins([function]))


def columns_needed(function: RewardFunction) -> set[str]:
    needed = set()
    for part in parts_of(function):
        if isinstance(part, Reward):
            needed |= {*part.columns, *(["answer"] if part.gold else [])}
        else:
            parameters = inspect.signature(part).parameters.values()
            needed |= {
                p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            }
    return needed - _SUPPLIED


def require_columns(recipe: Recipe, columns: Iterable[str]) -> None:
    present = sorted(set(columns) - {"prompt"})
    for name, function, _ in recipe.rewards:
        if recipe.grpo.max_environments and needs_environments(function):
            raise UsageError(
                f"The reward {name} looks at the environment, which grpo.max_environments closes as its episode ends. "
                "Move that into the environment's get_reward."
            )
        for missing in sorted(columns_needed(function) - {*present, *(_INSTANCES if recipe.environment else ())}):
            fix = "Set data.answer to the gold's column" if missing == "answer" else "Rename the parameter"
            raise UsageError(
                f"The reward {name} needs the column {missing!r}, and the data has: {', '.join(present) or 'none'}. "
                f"{fix}. The model's text is passed as `completion`, or `completions` for a batch."
            )


def place_of(name: str, function: RewardFunction) -> Place:
    """The file and line at which the user's own code in a reward is defined."""
    own = next(part for part in parts_of(function) if not isinstance(part, Reward))
    while isinstance(own, functools.partial):
        own = own.func
    code = getattr(inspect.unwrap(own), "__code__", None) or getattr(type(own).__call__, "__code__", None)
    return Place(name, code.co_filename, code.co_firstlineno) if code else Place(name, "native code", 0)


def _whole(batch: Batch) -> dict[str, Any]:
    places = range(len(batch))
    turns = [batch.turns_of(i) for i in places]
    return {
        "turns": turns,  # before the columns, which keep these names if they have them
        "loss_mask": batch.completion_ids and [batch.loss_mask_of(i) for i in places],
        **{name: list(values) for name, values in batch.columns.items()},
        "prompts": list(batch.prompts),
        "completions": turns if batch.is_multi_turn else [Completion(text) for text in batch.texts],
        "completion_ids": batch.completion_ids and list(batch.completion_ids),
        **({"environments": list(batch.environments)} if batch.environments else {}),
        **({"environment_scores": batch.environment_scores} if batch.environment_scores else {}),
    }


def _sample(batch: Batch, i: int) -> dict[str, Any]:
    return {
        "turns": batch.turns_of(i),
        "loss_mask": batch.loss_mask_of(i),
        **{name: values[i] for name, values in batch.columns.items()},
        "prompt": question_of(batch.prompts[i]),
        "completion": batch.texts[i],
        "completion_ids": batch.completion_ids and batch.completion_ids[i],
        **({"environment": batch.environments[i]} if batch.environments else {}),
    }


def _arguments(function: RewardFunction, batch: Batch, values: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a reward takes, as copies: the originals are trained on, and other rewards see them."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    context = {name: value for name, value in batch.context.items() if takes_all or name in parameters}
    taken = {name: value for name, value in values.items() if takes_all or name in parameters}
    live = _INSTANCES if batch.environments else set()
    return context | {name: value if name in live else copied(value) for name, value in taken.items()}


def copied(value: Any) -> Any:
    """A deep copy that, unlike deepcopy, parts the completions of a group, which share one row."""
    if type(value) is list:
        return [copied(inner) for inner in value]
    if type(value) is dict:
        return {key: copied(inner) for key, inner in value.items()}
    return value if isinstance(value, str | int | float) else copy.deepcopy(value)


def _is_list(value: Any, size: int) -> bool:
    return not isinstance(value, str) and hasattr(value, "__len__") and len(value) == size


def _itemised(name: str, named: Mapping[Any, Any]) -> Score:
    """Score a dict: its "score", as in verl, or else its sum. Beside a "score", text and None are left out."""
    has_total = "score" in named
    notes = {part for part, value in named.items() if has_total and part != "score" and isinstance(value, str)}
    scores = {str(part): _checked(name, value) for part, value in named.items() if part not in notes}
    parts = {part: float(score) if isinstance(score, float) else None for part, score in scores.items()}
    counted = [score for score in ([parts.pop("score")] if has_total else parts.values()) if score is not None]
    if not counted:
        return None
    total = Itemised(sum(counted))
    total.parts = {part: score for part, score in parts.items() if score is not None or not has_total}
    return total


def _checked(name: str, value: Any) -> Score:
    if isinstance(value, Mapping):
        return _itemised(name, value)
    if getattr(value, "shape", None) in ((), (1,)):  # NumPy's and torch's scalars
        value = value.item()
    if value is None or isinstance(value, Failure):
        return value
    if not isinstance(value, numbers.Real | Decimal) or not -1e30 < float(value) < 1e30:  # NaN fails this too
        raise UsageError(
            f"The reward {name} returned {shorten(repr(value), 60)}. Return a finite number, or None to abstain."
        )
    return float(value)
