"""The three things that the training loop talks to, and what it sends and gets back."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from kit.core.episodes import Episode, Row
from kit.recipe import GRPO


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    """For a whole episode."""
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    """A sample ends with the token that completes one of these."""

    @classmethod
    def of(cls, grpo: GRPO, temperature: float | None = None) -> "Decoding":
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
    """Continue these tokens, `copies` times over."""

    token_ids: list[int]
    max_tokens: int
    copies: int = 1
    images: tuple[str, ...] = ()
    bare_ids: Sequence[int] = ()
    """With images: `token_ids` with one mark for each, for an engine that has a processor of its own."""

    @classmethod
    def of(cls, episode: Episode, budget: int, copies: int) -> "Request":
        bare_ids = episode.bare_prompt_ids + episode.completion_ids if episode.images else ()
        return cls(episode.token_ids, budget - len(episode.completion_ids), copies, episode.images, bare_ids)


class Sample(NamedTuple):
    ids: list[int]
    log_probs: list[float]
    is_finished: bool
    """True if it ends in a stop token or a stop string, and False if it ran out of tokens."""
    iterations: int | None = None
    """The decode iterations from the start of the call until it was handed over. None: the sampler cannot tell."""


class Sampler(Protocol):
    """Token ids in, token ids out, from the weights as they are now."""

    is_exact: bool
    """Whether its log-probabilities are the learner's own, so that they need not be computed again."""

    def sample(self, requests: Sequence[Request], decoding: Decoding, seed: int) -> list[Sample]:
        """Each request's copies, one request's after another. The same seed gives the same samples."""

    def session(self) -> AbstractContextManager[None]:
        """Around calls between which the weights do not change, so that what is set up or cached can be kept."""


class Environment(Protocol):
    """The task. It gets episodes in batches, so that it can work on them side by side."""

    def start(self, row: Row, count: int) -> list[Episode]:
        """A group's episodes, before the model has written anything."""

    def respond(self, episodes: Sequence[Episode], samples: Sequence[Sample]) -> list[Episode]:
        """Each episode with the model's turn added, and then either answered or ended."""

    def finish(self, episodes: Sequence[Episode]) -> list[Episode]:
        """The episodes, once all have ended, with the environment's own scores."""

    def close(self) -> None:
        """Let go of what the episodes so far hold. More can be started."""


class Losses(NamedTuple):
    """A micro-batch's part of the batch's means."""

    loss: float = 0.0
    clipped: float = 0.0
    kl: float = 0.0
    sampler_gap: float = 0.0
    """Not a mean: the sum, over its tokens, of how far the sampler's log-probability is from the old one."""


class Gradient(NamedTuple):
    norm: float | None
    """None if it is not finite. The step then leaves the weights alone."""
    may_overflow: bool
    """True while float16's scaler is finding its level, which it does by overflowing."""
    learning_rate: float
    memory_gib: float
    """The most in use since the last gradient, sampling included."""


class Learner(Protocol):
    """The loss, the optimiser and their state. A call that runs out of memory raises OutOfMemory."""

    steps_taken: int | None
    """None while the optimiser is changing the weights."""
    has_other_terms: bool
    """Whether the loss holds anything, such as KL or entropy, that does not vanish with the advantage."""

    def set_seed(self, seed: int) -> None:
        """Seed every global generator, for rewards that draw random numbers."""

    def in_order(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Sorted so that neighbours make the cheapest micro-batches."""

    def log_probs(self, micro_batches: Sequence[Sequence[Episode]], of_reference: bool) -> list[list[float]]:
        """Each episode's completion tokens, under the current policy or under the KL reference."""

    def refresh_reference(self) -> None:
        """Make the current policy the KL reference."""

    def backward(self, episodes: Sequence[Episode], share: float) -> Losses:
        """Add `share` times the gradient of these episodes' mean loss."""

    def discard_gradient(self) -> None:
        """Forget what `backward` added, and free what memory can be freed."""

    def reduce_gradient(self) -> Gradient:
        """Sum the gradient over the ranks."""

    def step(self) -> None:
        """Clip the gradient, and step the optimiser and the schedule."""

    def report(self, metrics: dict[str, float]) -> None:
        """Hand the last step's metrics to whatever `grpo.report_to` names."""

    def gather_state(self) -> object:
        """What `save` needs from the ranks, all of which call this. If it needs one that has failed, it raises."""

    def save(self, folder: Path, gathered: object) -> None:
        """Write the weights and the state. Rank 0 alone calls this."""

    def restore(self, folder: Path, step: int) -> None:
        """Every rank calls this, and rank 0 reads the folder."""

    def close(self) -> None: ...
