"""One optimiser step on a batch, in micro-batches that shrink when memory runs out."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kit.core.episodes import Episode, Group, episodes_of
from kit.core.protocols import Gradient, Learner, Losses
from kit.core.ranks import Ranks
from kit.recipe.advice import lower_rate
from kit.support.errors import KitError
from kit.training import rate
from kit.training.distillation import teacher_kl
from kit.training.objective import Objective
from kit.training.passes import Passes
from kit.training.progress import Progress
from kit.training.schedule import share_of_peak
from kit.training.segments import Segments

_MOST_BAD_STEPS = 5  # in a row


@dataclass(frozen=True)
class Update:
    loss: float
    clipped: float
    kl: float | None
    """None when the loss has no KL term."""
    teacher_kl: float | None
    """log p - log p_teacher, for each token that a teacher graded. None when there was none."""
    sampler_gap: float | None
    """The sampler's log-probabilities against the learner's, for tokens that these weights sampled: the mean
    absolute difference. None when there was none."""
    grad_norm: float | None
    learning_rate: float
    step_kl: float | None
    """How far the update moved the policy, for each token. None where it was not measured."""
    trained: float
    """The share of the batch that could change the gradient, and was computed."""
    trained_tokens: int
    micro_batch: int
    memory_gib: float


class Updater:
    def __init__(
        self,
        learner: Learner,
        ranks: Ranks,
        objective: Objective,
        micro_batch: int,
        warn: Callable[[str], None],
        part: str = "grpo",
        ceiling: float = math.inf,
    ) -> None:
        """`part` is that of the recipe which holds this stage's learning rate. `ceiling` bounds "auto"."""
        self._ceiling = math.inf if "sgd" in str(objective.grpo.optim) else ceiling  # SGD's rate is no step's size
        self.objective = objective
        self._passes = Passes(learner, ranks, micro_batch, bool(objective.grpo.micro_batch), warn)
        self._learner, self._ranks, self._grpo, self._warn = learner, ranks, objective.grpo, warn
        self._bad_steps, self._last_rate, self._part = 0, 0.0, part

    @property
    def micro_batch(self) -> int:
        return self._passes.batcher.size

    def begin(self, step: int) -> None:
        """Seed, and refresh the reference, before sampling for the step that follows `step` finished ones."""
        self._learner.set_seed(self._ranks.seed_for(self._grpo.seed, step))
        every = self._grpo.refresh_reference_every
        if every and step and step % every == 0:
            self._learner.refresh_reference()

    def with_reference(self, batches: Sequence[list[Group]]) -> list[list[Group]]:
        """A fresh round with the KL reference's log-probabilities, if the loss needs them."""
        episodes = [episode for batch in batches for episode in episodes_of(batch)]
        known = self._passes.log_probs(self._contributing(episodes), of_reference=True) if self._grpo.beta else {}
        return [[g.map(lambda e: replace(e, reference_log_probs=known.get(id(e)))) for g in batch] for batch in batches]

    def update(self, batch: Sequence[Episode], progress: Progress, steps: int) -> tuple[Update, Progress]:
        """Take the step that follows `progress`, in a stage of so many steps."""
        contributing = self._contributing(batch)

        segments = Segments(contributing, self._learner)

        def accumulate(micro_batches: list[list[Episode]]) -> list[Losses]:
            return [
                self._learner.backward(alike, weight * self.objective.share(alike, batch))
                for micro_batch in micro_batches
                for weight, run in itertools.groupby(micro_batch, lambda s: self.objective.weight(s, segments.owner(s)))
                if (alike := list(run))
            ]

        losses = self._passes.over_ranks(accumulate, segments.in_order)
        before = segments.joined((row for part in losses for row in part.log_probs), with_prompts=False)
        if progress.batches and self._grpo.num_iterations > 1:
            progress = progress.with_batch([g.map(lambda e: _with_old(e, before.get(id(e)))) for g in progress.batch])
        gradient = self._learner.reduce_gradient()
        self._stop_if_diverged(gradient)
        tokens, share = sum(episode.length for episode in contributing), share_of_peak(self._grpo, progress.step, steps)
        if self._grpo.learning_rate == "auto":
            measure = self._measure(contributing, before) if gradient.norm else None
            is_dense = any(e.teacher_top for e in batch) and not any(m.weight for m in self.objective.rewards)
            target = rate.target_kl(None if is_dense else sum(e.length for e in batch) / len(batch), steps)
            highest = rate.highest_rate(self._ceiling, steps)
            taken = rate.steer(self._learner, progress.sensitivity, share, target, measure, highest)
        else:
            taken = rate.Steered(share * self._grpo.learning_rate, None, progress.sensitivity)
            self._learner.step(taken.learning_rate)
        self._last_rate = taken.learning_rate or self._last_rate
        fresh = sum(sum(episode.loss_mask[len(episode.ages) :]) for episode in contributing)
        update = Update(
            loss=sum(part.loss for part in losses),
            clipped=sum(part.clipped for part in losses),
            kl=sum(part.kl for part in losses) if self._grpo.beta else None,
            teacher_kl=teacher_kl(contributing, [before[id(episode)] for episode in contributing]),
            sampler_gap=sum(part.sampler_gap for part in losses) / fresh if fresh else None,
            grad_norm=gradient.norm,
            learning_rate=taken.learning_rate,
            step_kl=taken.step_kl,
            trained=len(contributing) / len(batch),
            trained_tokens=tokens,
            micro_batch=self.micro_batch,
            memory_gib=gradient.memory_gib,
        )
        return update, replace(progress, sensitivity=taken.sensitivity)

    def _measure(self, trained: list[Episode], before: dict[int, list[float]]) -> Callable[[], float] | None:
        """A function for the KL since the loss's forward pass, on the learner: a sampler rounds in its own way."""
        part = rate.measured_part(trained)

        def measure() -> float:
            after = self._passes.log_probs(part, of_reference=False)
            return rate.kl_between(part, [before[id(e)] for e in part], [after[id(e)] for e in part])

        return measure if part else None

    def _contributing(self, episodes: Sequence[Episode]) -> list[Episode]:
        return self._learner.in_order(self.objective.contributing(episodes, self._learner.has_other_terms))

    def _stop_if_diverged(self, gradient: Gradient) -> None:
        if gradient.norm is not None:
            self._bad_steps = 0
        elif not gradient.may_overflow:
            self._bad_steps += 1
            self._warn("A gradient was not finite, so its step left the weights alone.")
        if self._bad_steps >= _MOST_BAD_STEPS:
            advice = lower_rate(self._last_rate, self._part)
            raise KitError(f"The gradient was not finite {_MOST_BAD_STEPS} steps in a row: {advice}.")


def _with_old(episode: Episode, own: list[float] | None) -> Episode:
    """The episode with the log-probabilities that its first update gave its own tokens. Later ones clip about those."""
    if own is None or episode.old_log_probs is not None:
        return episode
    values = iter(own)
    return replace(episode, old_log_probs=[next(values) if is_own else 0.0 for is_own in episode.loss_mask])
