"""Training time estimates for a GPU, and how full a recipe keeps the sampler."""

import bisect
import functools
import math
from dataclasses import dataclass

from kit.core.budget import Budget
from kit.data.retain_rows import GENERAL_ROWS, LONG_REPLY, MOST_OWN_ROWS, SHORT_REPLY
from kit.data.splits import USUAL_HELD_OUT
from kit.planning.speeds import Timing
from kit.recipe import Recipe
from kit.recipe.fields import AUTO_WARM_START

WARM_START_SHARE = 0.6  # of grpo.hours, by which an automatic warm start has ended
_GENERAL_PROMPT = 48  # tokens, with a chat template's
_MOST_STEPS = 10**8
_UPDATE_PASSES = 2  # forward, and backward through frozen weights


@dataclass(frozen=True)
class Fill:
    sequences: int
    """In one round, on one GPU."""
    room: int
    """How many the sampler can decode at once, if all are of the longest length."""

    @classmethod
    def of(cls, recipe: Recipe, budget: Budget, gpus: int) -> "Fill":
        grpo = recipe.grpo
        sequences = budget.setup.steps_per_sample * grpo.completions_per_step
        return cls(
            math.ceil(sequences / gpus), _room(budget, grpo.max_prompt_tokens, grpo.max_new_tokens, grpo.group_size)
        )

    @property
    def share(self) -> float:
        return self.sequences / self.room

    def summary(self, recipe: Recipe) -> str:
        text = f"A round is {self.sequences} sequences, and the sampler has room for {self.room} of the longest"
        if self.share > 1:
            return f"{text}, so long replies take up to {math.ceil(self.share)} waves."
        return f"{text}: it is {self.share:.0%} full{', before screening' * (recipe.grpo.select == 'learnable')}."


def step_seconds(recipe: Recipe, budget: Budget, timing: Timing, gpus: int) -> tuple[float, float]:
    """Estimate the seconds that a step spends sampling, and updating."""
    grpo, setup = recipe.grpo, budget.setup
    prompt, _, reply = _lengths(recipe, timing)
    prompts, held = grpo.settled_prompts, setup.steps_per_sample
    groups, rounds = held * prompts, 1 / held
    if not timing.at_best:  # most prompts tie
        rounds *= 1 + grpo.resample_tied
        if grpo.select == "learnable":  # so screening doubles a call, and often takes one of its own
            groups, rounds = 2 * groups, 1.5 * rounds
    sampling = rounds * _sampling(_lengths(recipe, timing), budget, timing, gpus, groups, grpo.group_size)
    if setup.memory_share:  # vLLM's engine computes the groups that are carried over again, about half written
        sampling += timing.of_passes((held - 1) * prompts * (prompt + grpo.group_size * reply / 2) / gpus)

    passes: float = _passes(budget) + sum([bool(grpo.beta), recipe.model.lora is None, not timing.at_best])
    passes += timing.teacher_passes
    copies = 1 if timing.at_best else grpo.group_size  # of a prompt; not every model can share it
    update = timing.of_passes(passes * prompts * (copies * prompt + grpo.group_size * reply) / gpus)
    return sampling / grpo.num_iterations, update


def hours(recipe: Recipe, budget: Budget, timing: Timing, gpus: int, steps: int | None = None) -> float:
    """Estimate a run's hours, for its own steps or for `steps`, without the rewards' time."""
    grpo = recipe.grpo
    steps = grpo.steps if steps is None else steps
    prompt, _, reply = _lengths(recipe, timing)
    sampling = functools.partial(_sampling, _lengths(recipe, timing), budget, timing, gpus)

    seconds = steps * sum(step_seconds(recipe, budget, timing, gpus))
    is_auto = recipe.warm_start == "auto" and not timing.at_best  # at best it is not needed
    if warm_start := AUTO_WARM_START if is_auto else recipe.fixed_warm_start:
        teaching = warm_start.steps * timing.of_passes(
            _passes(budget) * warm_start.batch_size * (prompt + reply) / gpus
        )
        seconds += min(teaching, WARM_START_SHARE * 3600 * grpo.hours) if is_auto and grpo.hours else teaching

    if held_out := USUAL_HELD_OUT if recipe.data.held_out is None else recipe.data.held_out:
        halves = steps // recipe.eval.every if recipe.eval.every else 0
        for count, prompts in ((2 + bool(warm_start), held_out), (halves, math.ceil(held_out / 2))):
            seconds += count * sum(sampling(prompts, copies) for copies in (1, recipe.eval.pass_at) if copies)

    if retain := recipe.eval.retain:
        prompts, most = (GENERAL_ROWS, SHORT_REPLY) if retain is True else (MOST_OWN_ROWS, LONG_REPLY)
        lengths = _GENERAL_PROMPT if retain is True else prompt, most, most
        seconds += 2 * _sampling(lengths, budget, timing, gpus, prompts, 1)
    return seconds / 3600


def steps_in_its_hours(recipe: Recipe, budget: Budget, timing: Timing, gpus: int) -> int:
    """Estimate the steps that `grpo.hours` buys."""
    within = recipe.grpo.hours or 0
    return bisect.bisect(range(1, _MOST_STEPS), within, key=lambda steps: hours(recipe, budget, timing, gpus, steps))


def hours_in_words(best: float, worst: float) -> str:
    if worst < 2 / 60:
        return "a minute or two"
    if worst < 1.5:
        return f"{max(round(60 * best), 1)} to {math.ceil(60 * worst)} minutes"
    return " to ".join(f"{value:.1f}" if value < 3 else f"{value:,.0f}" for value in (best, worst)) + " hours"


def _lengths(recipe: Recipe, timing: Timing) -> tuple[float, float, float]:
    """The tokens in a prompt, in a round's longest reply, and in its mean reply."""
    grpo, share = recipe.grpo, 0.5 if timing.at_best else 1
    return share * grpo.max_prompt_tokens, share * grpo.max_new_tokens, share**2 * grpo.max_new_tokens


def _sampling(
    lengths: tuple[float, float, float], budget: Budget, timing: Timing, gpus: int, prompts: int, copies: int
) -> float:
    prompt, longest, mean = lengths
    sequences = math.ceil(prompts * copies / gpus)
    at_once = min(sequences, _room(budget, prompt, longest, copies))
    iterations = longest * math.ceil(sequences / at_once)
    return iterations * timing.of_iteration(at_once, prompt + mean / 2) + timing.of_passes(prompts * prompt / gpus)


def _passes(budget: Budget) -> int:
    return _UPDATE_PASSES + budget.setup.gradient_checkpointing


def _room(budget: Budget, prompt: float, reply: float, copies: int) -> int:
    """The sampler's capacity in sequences.

    vLLM keeps a prompt once for all its copies. The other samplers' limit already counts the memory.
    """
    if not budget.setup.memory_share:
        return budget.setup.max_sequences
    return max(min(int(budget.kv_tokens / (prompt / copies + reply)), budget.setup.max_sequences), 1)
