"""The reward types: a Batch of completions, a Score, and the Reward that all built-in ones are."""

import itertools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from typing import Any, Literal

from kit.rendering.tags import open_tag
from kit.support.errors import UsageError


@dataclass(frozen=True)
class Failure:
    """A reward could not score one sample. The sample has no score, and a run logs why."""

    reason: str
    is_outage: bool = False
    """Whether the cause lies outside the reply, as when a judge's server is down."""


class Itemised(float):
    """A score that came as a dict, with its named parts."""

    parts: Mapping[str, float | None]


Score = float | Failure | None
PART = "/"
"""What joins a reward's name and a part's."""
_FOR_EACH_COMPLETION = (
    "prompts", "texts", "completion_ids", "group_ids", "loss_masks", "turns", "environments", "environment_scores",
)  # fmt: skip


@dataclass(frozen=True)
class Batch:
    """Completions to score, with one entry per completion in each list."""

    prompts: Sequence[Any]
    texts: Sequence[str]
    completion_ids: Sequence[Sequence[int]] | None = None
    columns: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    context: Mapping[str, Any] = field(default_factory=dict)
    """What TRL passes whole, such as `trainer_state`."""
    timeout: float = 60
    group_ids: Sequence[int] | None = None
    """None: neighbours with the same prompt are a group."""
    in_both_orders: bool = False
    """Whether a judge that compares sees each group forwards and backwards, and not in one seeded order."""
    loss_masks: Sequence[Sequence[int]] | None = None
    """None: every token is the model's own."""
    turns: Sequence[Sequence[Mapping[str, Any]]] | None = None
    """The messages after each prompt. A text is the model's last."""
    is_multi_turn: bool = False
    environments: Sequence[Any] | None = None
    environment_scores: Sequence[Mapping[str, Any]] | None = None

    @classmethod
    def of(
        cls, rows: Sequence[Mapping[str, Any]], texts: Sequence[str], ids: Sequence[Sequence[int]] | None = None
    ) -> "Batch":
        names = dict.fromkeys(name for row in rows for name in row if name != "prompt")
        columns = {name: [row.get(name) for row in rows] for name in names}
        return cls([row.get("prompt") for row in rows], texts, ids, columns)

    def __len__(self) -> int:
        return len(self.texts)

    def only(self, *places: int) -> "Batch":
        lists = {name: values for name in _FOR_EACH_COMPLETION if (values := getattr(self, name)) is not None}
        chosen: dict[str, Any] = {name: [values[i] for i in places] for name, values in lists.items()}
        columns = {name: [values[i] for i in places] for name, values in self.columns.items()}
        return replace(self, **chosen, columns=columns)

    def turns_of(self, i: int) -> list[Mapping[str, Any]]:
        return list(self.turns[i]) if self.turns else [{"role": "assistant", "content": self.texts[i]}]

    def loss_mask_of(self, i: int) -> Sequence[int] | None:
        if self.loss_masks:
            return self.loss_masks[i]
        return [1] * len(self.completion_ids[i]) if self.completion_ids else None

    @property
    def groups(self) -> list[range]:
        alike = itertools.groupby(range(len(self)), (self.group_ids or self.prompts).__getitem__)
        return [range(places[0], places[-1] + 1) for _, group in alike if (places := list(group))]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The columns of each completion's row."""
        return [{name: values[i] for name, values in self.columns.items()} for i in range(len(self))]

    @property
    def golds(self) -> Sequence[Any]:
        return self.columns.get("answer") or [None] * len(self)

    @property
    def lengths(self) -> list[int]:
        """The completions' lengths, in the model's own tokens."""
        if self.completion_ids is None:
            raise UsageError("This reward counts tokens. Call it with completion_ids=, as TRL does.")
        return [sum(self.loss_mask_of(i) or ()) for i in range(len(self))]


@dataclass(eq=False)
class Reward:
    """A built-in reward, callable as TRL calls one."""

    name: InitVar[str]
    score: Callable[[Batch], Sequence[Score]]
    options: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    gold: Literal["final", "text"] | None = None  # what it needs in `answer`: a final answer, or any text
    waits: bool = False  # it spends its time in another process, so others can run meanwhile
    is_judge: bool = False  # it needs a model, so the model-free checks leave it out
    local_model: str | None = None  # a model that it loads on the GPU
    parts: Sequence[Callable[..., Any]] = ()  # the rewards that it calls
    columns: Sequence[str] = ()  # those that it needs, beside the gold
    is_task: bool = False  # it scores the task itself and not the form, from 0 to 1, so it can give the verdict
    needs_an_example: bool = False  # no gold or layout says what a good reply is
    good_reply: Callable[[Mapping[str, Any]], str | None] | None = None  # a row's full-marks answer, if it knows one
    # Answers that look the part and do nothing, such as `return 0`, written as `good_reply` writes its own.
    idle_replies: Callable[[Mapping[str, Any]], Sequence[str]] = lambda row: ()
    # What `rewards.reward` declares of a user's function.
    on_failure: float | None = None
    timeout: float | None = None
    is_isolated: bool = False
    is_per_sample: bool = False

    def __post_init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(
        self,
        prompts: Sequence[Any] | None = None,
        completions: Sequence[Any] = (),
        completion_ids: Sequence[Sequence[int]] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        if isinstance(completions, str) or isinstance(columns.get("answer"), str):
            raise UsageError(f"{self.__name__} scores a batch: give completions= and answer= as lists.")
        prompts = prompts or [""] * len(completions)
        texts = [_whole_text(prompt, reply) for prompt, reply in zip(prompts, completions, strict=True)]
        lists = {name: value for name, value in columns.items() if isinstance(value, list | tuple)}
        context = {name: value for name, value in columns.items() if name not in lists}
        if missing := [name for name in self.columns if name not in lists]:
            raise UsageError(f"{self.__name__} needs the column {missing[0]!r}, as a list with a value for each reply.")
        batch = Batch(prompts, texts, completion_ids, lists, context, loss_masks=lists.get("loss_mask"))
        if completions and all(isinstance(reply, list) for reply in completions):
            batch = replace(batch, turns=completions, is_multi_turn=any(len(reply) > 1 for reply in completions))
        scores = self._for_trl(batch)
        for failure in {score for score in scores if isinstance(score, Failure)}:
            logging.getLogger("kit").warning("%s abstained: %s", self.__name__, failure.reason)
        return [None if isinstance(score, Failure) else score for score in scores]

    def _for_trl(self, batch: Batch) -> Sequence[Score]:
        return self.score(batch)

    def __repr__(self) -> str:
        return f"{self.__name__}({', '.join(f'{name}={value!r}' for name, value in self.options.items())})"


def each_text(score: Callable[[str], float]) -> Callable[[Batch], list[Score]]:
    return lambda batch: [float(score(text)) for text in batch.texts]


def each_row(score: Callable[[str, Mapping[str, Any]], Score]) -> Callable[[Batch], list[Score]]:
    return lambda batch: list(map(score, batch.texts, batch.rows))


def content_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def question_of(prompt: Any) -> str:
    """A prompt's last user message."""
    if not prompt or isinstance(prompt, str):
        return prompt or ""
    return next((content_of(turn) for turn in reversed(prompt) if turn.get("role") == "user"), "")


def _whole_text(prompt: Any, completion: Any) -> str:
    """A completion's last turn as the model wrote it, with the tag that the prompt opened for it."""
    if isinstance(completion, str):
        text = str(completion)
    else:
        own = [turn for turn in completion or [] if turn.get("role", "assistant") == "assistant"]
        text = "".join(
            # TRL moves some models' thinking and tool calls into fields of their own.
            (f"<think>{turn['reasoning_content']}</think>" if turn.get("reasoning_content") else "")
            + content_of(turn)
            + "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in turn.get("tool_calls") or [])
            for turn in (own if len(own) == len(completion or []) else own[-1:])
        )
    if prompt and not isinstance(prompt, str):
        prompt = content_of(prompt[-1]) if prompt[-1].get("role") == "assistant" else ""
    opened = open_tag(prompt or "")
    return text if text.lstrip().startswith(opened.strip()) else opened + text
