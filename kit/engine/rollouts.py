"""Sample, then score: the one way that completions are made, for training, evaluation and checks."""

import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kit.data.sources import Row
from kit.engine import ranks
from kit.engine.policy import Policy
from kit.engine.sampling import Decoding
from kit.rewards.advantages import group_totals, varies
from kit.rewards.reward import Batch
from kit.rewards.scoring import Scorer, Scores


@dataclass
class Rollout:
    prompt_ids: list[int]
    ids: list[int]
    advantage: float = 0.0
    text: str = ""
    cut_off: bool = False
    scores: Scores = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    logged: dict[str, Any] = field(default_factory=dict)
    reward: float = 0.0
    sampled: list[float] | None = None
    """Each token's log-probability, as the sampler gave it."""
    old: list[float] | None = None
    """The same under the policy that sampled, as the trainer computes it. None: that is the current policy."""
    reference: list[float] | None = None


@dataclass
class Group:
    row: Row
    rollouts: list[Rollout]

    @property
    def is_tied(self) -> bool:
        return not varies(rollout.reward for rollout in self.rollouts)


@dataclass
class Effort:
    """What making some groups took."""

    sample_seconds: float = 0.0
    score_seconds: float = 0.0
    tokens: int = 0


def seed_for(*parts: object) -> int:
    """Randomness is drawn from the seed and the place in the run, so resuming needs no generator's state."""
    return zlib.crc32(repr((*parts, ranks.index())).encode())


def make_groups(
    policy: Policy,
    scorer: Scorer,
    rows: Sequence[Row],
    size: int,
    decoding: Decoding,
    seed: int,
    effort: Effort | None = None,
) -> list[Group]:
    """Each process takes a share of the rows, and all get every group."""
    mine = ranks.share(rows)
    prompts = [policy.chat.encode(row["prompt"]) for row in mine]
    started = time.perf_counter()
    samples = policy.sample(prompts, size, decoding, seed)
    sampled = time.perf_counter()
    texts = [policy.chat.decode(sample.ids) for sample in samples]
    batch = Batch.of([row for row in mine for _ in range(size)], texts, [sample.ids for sample in samples])
    rollouts = [
        Rollout(
            prompts[i // size],
            sample.ids,
            text=texts[i],
            cut_off=sample.ids[-1] not in policy.stop_ids,
            sampled=sample.log_probs,
            **scored._asdict(),
        )
        for i, (sample, scored) in enumerate(zip(samples, scorer(batch) if mine else [], strict=True))
    ]
    groups = ranks.unshare([Group(row, rollouts[i * size : (i + 1) * size]) for i, row in enumerate(mine)])
    for group in groups:
        totals = group_totals(scorer.bundle, [rollout.scores for rollout in group.rollouts])
        for rollout, total in zip(group.rollouts, totals, strict=True):
            rollout.reward = total
    if effort:
        effort.sample_seconds += sampled - started
        effort.score_seconds += time.perf_counter() - sampled
        effort.tokens += sum(len(rollout.ids) for rollout in rollouts_of(groups))
    scorer.stop_if_failing([rollout.failures for rollout in rollouts_of(groups)])
    return groups


def rollouts_of(groups: Sequence[Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group.rollouts]
