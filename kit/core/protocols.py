"""The three things that the training loop talks to, and what it sends and gets back."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kit.core.episodes import Episode, Row, Top
from kit.recipe import GRPO


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    """For a whole episode; in a request, for that turn."""
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    """A sample ends with the token that completes one of these."""

    @classmethod
    def of(cls, grpo: GRPO, temperature: float | None = None) -> "SamplingParams":
        return cls(
            grpo.max_new_tokens,
            grpo.temperature if temperature is None else temperature,
            grpo.top_p,
            grpo.top_k,
            grpo.passed_through.get("min_p") or 0.0,
            grpo.passed_through.get("repetition_penalty", 1.0),
            grpo.stop,
        )


class Request(NamedTuple):
    """One continuation of these tokens."""

    token_ids: list[int]
    params: SamplingParams
    seed: int
    """Its own, so that what it draws depends on no other request. Those of a round rise in its episodes' order."""
    images: tuple[str, ...] = ()
    bare_ids: Sequence[int] = ()
    """With images: `token_ids` with one mark for each, for an engine that has a processor of its own."""

    @classmethod
    def of(cls, episode: Episode, params: SamplingParams, seed: int) -> "Request":
        """The episode's next turn, with the tokens that it has left."""
        left = replace(params, max_new_tokens=params.max_new_tokens - len(episode.completion_ids))
        bare_ids = episode.bare_prompt_ids + episode.completion_ids if episode.images else ()
        return cls(episode.token_ids, left, seed + episode.turns, episode.images, bare_ids)

    @property
    def max_tokens(self) -> int:
        return self.params.max_new_tokens


class Sample(NamedTuple):
    ids: list[int]
    log_probs: list[float]
    is_finished: bool
    """True if it ends in a stop token or a stop string, and False if it ran out of tokens."""
    is_paused: bool = False
    """Whether `Sampler.pause` cut it short."""


class Sampler(Protocol):
    """Token ids in, token ids out, from the weights as they are now."""

    is_exact: bool
    """Whether its log-probabilities are the learner's own, so that the loss need not correct for them."""

    @property
    def iterations(self) -> int | None:
        """The decode iterations of the latest session. None: the sampler cannot tell."""

    def session(self) -> AbstractContextManager[None]:
        """Open the sampler. The weights do not change inside, so what is set up or cached can be kept."""

    async def generate(self, request: Request) -> Sample:
        """Sample one turn. Batching it with whatever else is waiting is the sampler's business."""

    def pause(self) -> None:
        """Hand back every unfinished sample as far as it has got. A sampler that cannot goes on to their ends."""


class Rollout(Protocol):
    """A kind of episode."""

    async def __call__(self, row: Row, sampler: Sampler, params: SamplingParams, seed: int) -> Episode:
        """Roll out one episode, to its end."""

    async def close(self) -> None:
        """Close what the episodes so far hold, once the rewards have seen it. More can be rolled out."""


class Losses(NamedTuple):
    """A micro-batch's part of the batch's means."""

    loss: float = 0.0
    clipped: float = 0.0
    kl: float = 0.0
    sampler_gap: float = 0.0
    """Not a mean: the sum, over its fresh tokens, of how far the sampler's log-probability is from the old one."""
    log_probs: Sequence[list[float]] = ()
    """Of each episode's own tokens, under the weights as they are."""


class Gradient(NamedTuple):
    norm: float | None
    """None if it is not finite. The step then leaves the weights alone."""
    may_overflow: bool
    """True while float16's scaler is finding its level, which it does by overflowing."""
    memory_gib: float
    """The most in use since the last gradient, sampling included."""


class Learner(Protocol):
    """The loss, the optimiser and their state. A call that runs out of memory raises OutOfMemory."""

    steps_taken: int | None
    """None while the optimiser is changing the weights."""
    has_other_terms: bool
    """Whether the loss holds anything, such as KL or entropy, that does not vanish with the advantage."""
    has_top_k: bool
    """Whether it can give, and learn from, the likeliest tokens at a place."""
    corrects_for_sampler: bool
    """Whether each fresh token is weighed by the learner's probability over the sampler's. A stale one always is."""

    def set_seed(self, seed: int) -> None:
        """Seed every global generator."""

    def in_order(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Sorted so that neighbours make the cheapest micro-batches."""

    def size_of(self, episodes: Sequence[Episode]) -> float:
        """The memory that these take as one micro-batch, in episodes of the longest length."""

    def start_checkpointing(self) -> bool:
        """Switch gradient checkpointing on. False if that changes nothing."""

    def log_probs(self, micro_batches: Sequence[Sequence[Episode]], of_reference: bool) -> list[list[float]]:
        """The log-probabilities of each episode's completion, under the current policy or the KL reference."""

    def grades(self, micro_batches: Sequence[Sequence[Episode]], top_k: int) -> list[list[tuple[float, Top]]]:
        """For a teacher: each completion token's log-probability, and the `top_k` likeliest tokens at its place."""

    def refresh_reference(self) -> None:
        """Make the current policy the KL reference."""

    def backward(self, episodes: Sequence[Episode], share: float) -> Losses:
        """Add `share` times the gradient of these episodes' mean loss."""

    def discard_gradient(self) -> None:
        """Forget what `backward` added, and free what memory can be freed."""

    def reduce_gradient(self) -> Gradient:
        """Sum the gradient over the ranks."""

    def step(self, learning_rate: float) -> None:
        """Clip the gradient, and step the optimiser."""

    def copy_weights(self) -> Any:
        """The trainable weights, for `resize_step`."""

    def resize_step(self, start: Any, factor: float) -> None:
        """Multiply the weights' distance from `start` by `factor`, as if the step's rate had been."""

    def report(self, metrics: dict[str, float]) -> None:
        """Hand the last step's metrics to whatever `grpo.report_to` names."""

    def gather_state(self) -> object:
        """What `save` needs from the ranks, all of which call this. If it needs one that has failed, it raises."""

    def save(self, folder: Path, gathered: object) -> None:
        """Write the weights and the state. Rank 0 alone calls this."""

    def restore(self, folder: Path, step: int) -> None:
        """Every rank calls this, and rank 0 reads the folder."""

    def close(self) -> None: ...
