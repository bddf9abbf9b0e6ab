"""What is sampled, scored and trained on."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, pairwise
from typing import Any, Literal, Self

Row = dict[str, Any]
"""A row of data: `prompt`, `answer` if there is a gold, and the source's other columns."""
Message = dict[str, Any]
"""A turn, with a `role` and a `content`. Each of its `images`, if it has any, is a `file` `at` a place in that."""
Observation = str | list[Message]
"""What an environment opens an episode with: text, or messages that end with a user turn."""
Scores = dict[str, float | None]
"""One episode's unweighted score from each reward; None is an abstention."""
Top = list[tuple[int, float]]
"""The likeliest tokens at one place, each with its log-probability."""
StopReason = Literal["finished", "truncated", "max_turns", "failed"]
""""truncated" is the token budget's doing, and "failed" a broken environment's."""
ENVIRONMENT = "(environment)"
"""Among the rewards' names in an episode's failures, what stands for its environment."""
CONTEXT = "context"
"""The role of a message that shows the request with which an agent began a segment."""

ROUNDING = 1e-9
"""Rewards that are nearer than this are equal."""
_BY_TOKEN = (
    "completion_ids", "loss_mask", "sampler_log_probs", "advantages", "ages", "old_log_probs", "reference_log_probs",
    "teacher_log_probs", "teacher_top",
)  # fmt: skip


@dataclass(frozen=True)
class Interaction:
    """What passed between the model and its tools or environment, beside the messages."""

    observation: Observation = ""
    """What `reset` added to the prompt."""
    calls: int = 0
    errors: list[str] = field(default_factory=list)
    """What the model was told of each call that failed, or could not be read."""
    scores: dict[str, Any] = field(default_factory=dict)
    """The environment's own reward, under its class's name."""
    is_agent: bool = False


@dataclass(frozen=True)
class Episode:
    """A prompt and all that followed it. One completion is an episode of one turn.

    Tokens are only ever appended, so the sequence that is trained on is the one that was sampled.
    """

    prompt_ids: list[int]
    completion_ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    """For each completion token: 1 if it is the model's own, and 0 if the environment added it."""
    sampler_log_probs: list[float] = field(default_factory=list)
    """For each completion token, as the sampler gave it; 0 where the mask is."""
    messages: list[Message] = field(default_factory=list)
    """The turns after the prompt."""
    forks: list[int] = field(default_factory=list)
    """Where, among the completion's tokens, each later segment begins with a prompt of its own. A segment sees none
    of the tokens before it."""
    stop_reason: StopReason | None = None
    """None while the episode goes on."""
    images: tuple[str, ...] = ()
    """The prompt's, by their files' names."""
    bare_prompt_ids: list[int] = field(default_factory=list, compare=False)
    """With images: the prompt with one mark for each, in place of its tokens."""
    interaction: Interaction | None = None
    """None where nothing can answer the model."""
    instance: Any = field(default=None, compare=False, repr=False)
    """What the environment keeps for this episode, until it is scored."""

    scores: Scores = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    faults: tuple[str, ...] = ()
    """Those of the failures that the reply may have caused, and that left it without a score. They rank it last."""
    logged: dict[str, Any] = field(default_factory=dict)
    reward: float = 0.0
    advantages: list[float] = field(default_factory=list)
    """For each completion token; 0 where the mask is."""

    ages: list[int] = field(default_factory=list)
    """For each stale token, the steps between its sampling and its first update. The tokens after those are fresh."""
    old_log_probs: list[float] | None = None
    """The learner's, at the episode's first update. None until that is over."""
    reference_log_probs: list[float] | None = None
    teacher_log_probs: list[float] | None = None
    """None where no teacher grades the episode."""
    teacher_top: list[Top] | None = None
    """With `teacher.top_k`: for each completion token, the teacher's likeliest at that place."""
    teacher_weight: float = 0.0

    @classmethod
    def joined(cls, segments: Sequence["Episode"]) -> "Episode":
        whole = segments[0] if segments else cls([])
        for segment in segments[1:]:
            whole = replace(whole, forks=[*whole.forks, len(whole.completion_ids)])
            whole = whole.with_environment_turn(segment.prompt_ids)
            whole = whole._with_turn([], segment.completion_ids, segment.loss_mask, segment.sampler_log_probs)
        return whole

    def segments(self) -> list["Episode"]:
        """The sequences that the model saw, each as an episode of its own, for the learner."""
        if not self.forks:
            return [self]
        segments = []
        for start, end in pairwise([0, *self.forks, len(self.completion_ids)]):
            first = self.loss_mask.index(1, start) if start else 0
            by_token = {name: values[first:end] for name in _BY_TOKEN if (values := getattr(self, name)) is not None}
            prompt = self.completion_ids[start:first] if start else self.prompt_ids
            segments.append(replace(self, prompt_ids=prompt, forks=[], **by_token))
        return segments

    def with_model_turn(self, ids: list[int], log_probs: list[float], message: Message) -> Self:
        return self._with_turn([message], ids, [1] * len(ids), log_probs)

    def with_environment_turn(self, ids: list[int], *messages: Message) -> Self:
        return self._with_turn(list(messages), ids, [0] * len(ids), [0.0] * len(ids))

    def with_unfinished_turn(self, ids: list[int], log_probs: list[float]) -> Self:
        return self._with_turn([], ids, [1] * len(ids), log_probs)

    def aged(self) -> Self:
        """The episode one step later."""
        return replace(self, ages=[age + 1 for age in self.ages] + [1] * (len(self.completion_ids) - len(self.ages)))

    def noting(self, **facts: Any) -> Self:
        return replace(self, interaction=replace(self.interaction or Interaction(), **facts))

    def counting(self, calls: int = 0, errors: Sequence[str] = ()) -> Self:
        so_far = self.interaction or Interaction()
        return self.noting(calls=so_far.calls + calls, errors=[*so_far.errors, *errors])

    def failed(self, reason: str, is_outage: bool = False) -> Self:
        """Ended by its environment's failure. One that comes before the model's first turn is not the model's fault."""
        faults = (ENVIRONMENT,) if self.completion_ids and not is_outage else ()
        return replace(self, stop_reason="failed", failures={ENVIRONMENT: reason}, faults=faults)

    def with_scores(
        self, scores: Scores, failures: dict[str, str], logged: dict[str, Any], faults: tuple[str, ...]
    ) -> Self:
        """With some more rewards' results."""
        return replace(
            self,
            scores=self.scores | scores,
            failures=self.failures | failures,
            logged=self.logged | logged,
            faults=self.faults + faults,
        )

    def with_advantage(self, value: float) -> Self:
        """The episode with the same advantage for each of the model's tokens."""
        return replace(self, advantages=[value if is_own else 0.0 for is_own in self.loss_mask])

    def unscored(self) -> Self:
        return replace(self, scores={}, failures={}, faults=(), logged={})

    def ended(self, reason: StopReason) -> Self:
        return replace(self, stop_reason=reason)

    @property
    def token_ids(self) -> list[int]:
        return self.prompt_ids + self.completion_ids

    @property
    def text(self) -> str:
        """The model's last turn."""
        return next((turn["content"] for turn in reversed(self.messages) if turn["role"] == "assistant"), "")

    @property
    def turns(self) -> int:
        """The model's."""
        return sum(turn["role"] == "assistant" for turn in self.messages)

    @property
    def is_conversation(self) -> bool:
        """Whether its messages hold more than its text."""
        return self.messages != [{"role": "assistant", "content": self.text}]

    @property
    def observation(self) -> Observation:
        return self.interaction.observation if self.interaction else ""

    @property
    def length(self) -> int:
        """How many tokens the model wrote."""
        return sum(self.loss_mask)

    @property
    def advantage(self) -> float:
        """The mean over the model's tokens."""
        return statistics.mean(list(compress(self.advantages, self.loss_mask)) or [0.0])

    @property
    def has_signal(self) -> bool:
        """Whether a reward or a teacher pulls on any token."""
        return bool(self.teacher_weight) or any(self.advantages)

    @property
    def is_truncated(self) -> bool:
        return self.stop_reason == "truncated"

    @property
    def has_failed(self) -> bool:
        return self.stop_reason == "failed"

    @property
    def is_void(self) -> bool:
        """Whether its environment failed through no fault of the model's, which leaves it out of its group."""
        return self.has_failed and not self.faults

    @property
    def is_agent(self) -> bool:
        return bool(self.interaction and self.interaction.is_agent)

    @property
    def broke_agent(self) -> bool:
        """Whether its agent raised or hung after the model replied, other than in an outage. It has failed the task."""
        return self.is_agent and ENVIRONMENT in self.faults

    def _with_turn(self, messages: list[Message], ids: list[int], mask: list[int], log_probs: list[float]) -> Self:
        return replace(
            self,
            completion_ids=self.completion_ids + ids,
            loss_mask=self.loss_mask + mask,
            sampler_log_probs=self.sampler_log_probs + log_probs,
            messages=self.messages + messages,
        )


@dataclass(frozen=True)
class Group:
    """The episodes that began from one row, and whose rewards are compared."""

    row: Row
    episodes: list[Episode]

    @property
    def has_ended(self) -> bool:
        return bool(self.episodes) and all(episode.stop_reason for episode in self.episodes)

    @property
    def is_tied(self) -> bool:
        """Whether its rewards are equal, and it has not been given advantages all the same."""
        episodes = [episode for episode in self.episodes if not episode.is_void]
        return not (varies(e.reward for e in episodes) or any(any(e.advantages) for e in episodes))

    def map(self, change: Callable[[Episode], Episode]) -> "Group":
        return Group(self.row, [change(episode) for episode in self.episodes])


def images_in(prompt: Any) -> tuple[str, ...]:
    turns = prompt if isinstance(prompt, list) else []
    return tuple(image["file"] for turn in turns for image in turn.get("images", ()))


def episodes_of(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def varies(values: Iterable[float | None]) -> bool:
    present = [value for value in values if value is not None]
    return bool(present) and max(present) - min(present) > ROUNDING
