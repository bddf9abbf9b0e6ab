"""What each step trains on. A feed moves on only when a step is done, so its state can be saved at any error."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, Protocol

from kit.data.examples import REPLY
from kit.data.prepare import Prompts
from kit.data.sources import Row
from kit.engine.policy import Policy, Weights
from kit.engine.rollouts import Effort, Group, Rollout, make_groups, rollouts_of, seed_for
from kit.engine.sampling import Decoding
from kit.engine.update import Updater
from kit.recipe import GRPO
from kit.rewards.advantages import advantages
from kit.rewards.scoring import Scorer


class Feed(Protocol):
    reference: Weights

    def batch(self, step: int, updater: Updater) -> list[Group]:
        """The groups for the step after `step` finished ones."""

    def advance(self) -> None: ...

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class RolloutFeed:
    """One round of sampling feeds `steps_per_sample` batches, and each is used `num_iterations` times."""

    def __init__(self, policy: Policy, prompts: Prompts, scorer: Scorer, grpo: GRPO, reference: Weights) -> None:
        self.reference = reference
        self.effort = Effort()
        self.discarded: list[Group] = []
        """Tied groups that dynamic sampling replaced in the latest round."""
        self.is_first_use = True
        self._policy, self._prompts, self._scorer, self._grpo = policy, prompts, scorer, grpo
        self._rows: Iterator[Row] = prompts.stream()
        self._drawn = 0
        self._round: list[list[Group]] = []
        self._used = 0

    def batch(self, step: int, updater: Updater) -> list[Group]:
        grpo = self._grpo
        self.effort, self.discarded = Effort(), []
        self._scorer.state.global_step, self._scorer.state.max_steps = step, grpo.steps
        if grpo.refresh_reference_every and step and step % grpo.refresh_reference_every == 0:
            self.reference = self._policy.copy_weights()
        if self._used == len(self._round) * grpo.num_iterations:
            batches = min(self._policy.setup.steps_per_sample, -(-(grpo.steps - step) // grpo.num_iterations))
            groups = self._sample(batches * grpo.prompts_per_step, step)
            fresh = [groups[i * grpo.prompts_per_step : (i + 1) * grpo.prompts_per_step] for i in range(batches)]
            for batch in fresh:
                self._set_advantages(batch)
            later = fresh if grpo.num_iterations > 1 else fresh[1:]
            updater.annotate(rollouts_of(groups), [r for batch in later for r in rollouts_of(batch)], self.reference)
            self._round, self._used = fresh, 0
            self._drawn += len(groups) + len(self.discarded)
        self.is_first_use = self._used < len(self._round)
        return self._round[self._used % len(self._round)]

    def advance(self) -> None:
        self._used += 1

    def state(self) -> dict[str, Any]:
        is_spent = self._used == len(self._round) * self._grpo.num_iterations
        pending = [] if is_spent else [[dataclasses.asdict(group) for group in batch] for batch in self._round]
        return {"drawn": self._drawn, "used": 0 if is_spent else self._used, "round": pending}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn, self._used = state["drawn"], state["used"]
        self._rows = self._prompts.stream(self._drawn)
        self._round = [
            [Group(group["row"], [Rollout(**rollout) for rollout in group["rollouts"]]) for group in batch]
            for batch in state["round"]
        ]

    def _sample(self, count: int, step: int) -> list[Group]:
        def draw(wanted: int, attempt: int) -> list[Group]:
            rows, seed = list(itertools.islice(self._rows, wanted)), seed_for(self._grpo.seed, step, attempt)
            decoding = Decoding.of(self._grpo)
            return make_groups(self._policy, self._scorer, rows, self._grpo.group_size, decoding, seed, self.effort)

        groups = draw(count, 0)
        for attempt in range(1, self._grpo.resample_tied + 1):
            tied = [i for i, group in enumerate(groups) if group.is_tied]
            for i, fresh in zip(tied, draw(len(tied), attempt) if tied else [], strict=True):
                self.discarded.append(groups[i])
                groups[i] = fresh
        return groups

    def _set_advantages(self, batch: list[Group]) -> None:
        totals = [[rollout.reward for rollout in group.rollouts] for group in batch]
        values = itertools.chain.from_iterable(advantages(totals, self._grpo.reward_scaling))
        for rollout, value in zip(rollouts_of(batch), values, strict=True):
            rollout.advantage = value


class ExampleFeed:
    """Worked examples, each with advantage 1: on-policy, the token-averaged GRPO gradient is then exactly
    that of cross-entropy on the reply. So the warm start needs no trainer of its own."""

    def __init__(self, policy: Policy, examples: Prompts, batch_size: int) -> None:
        self.reference = policy.initial
        self._chat, self._examples, self._size = policy.chat, examples, batch_size
        self._rows = examples.stream()
        self._drawn = 0

    def batch(self, step: int, updater: Updater) -> list[Group]:
        return [
            Group(row, [Rollout(self._chat.encode(row["prompt"]), self._chat.encode_reply(row[REPLY]), advantage=1.0)])
            for row in itertools.islice(self._rows, self._size)
        ]

    def advance(self) -> None:
        self._drawn += self._size

    def state(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]
        self._rows = self._examples.stream(self._drawn)
