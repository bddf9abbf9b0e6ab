"""Sample, then score: the one way that episodes are made, for training, evaluation and checks."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kit.core.episodes import Episode, Group, Row, episodes_of
from kit.core.protocols import Decoding, Environment, Request, Sampler
from kit.core.ranks import Ranks
from kit.rewards.advantages import group_totals
from kit.rewards.base import Batch
from kit.rewards.scoring import Scorer


@dataclass(frozen=True)
class Collected:
    """Scored groups, and what making them took."""

    groups: list[Group]
    sample_seconds: float = 0.0
    score_seconds: float = 0.0
    discarded: Sequence[Group] = ()
    """Tied groups that dynamic sampling replaced."""


@dataclass(frozen=True)
class Collector:
    environment: Environment
    sampler: Sampler
    scorer: Scorer
    ranks: Ranks

    def collect(self, rows: Sequence[Row], size: int, decoding: Decoding, seed: int) -> Collected:
        """A scored group of `size` for each row. Each rank takes a shard of the rows, and all get every group."""
        started = time.perf_counter()
        groups = play(self.ranks.shard(rows), self.environment, self.sampler, size, decoding, seed)
        sampled = time.perf_counter()
        groups = self.ranks.unshard(score(groups, self.scorer))
        self.scorer.stop_if_failing([episode.failures for episode in episodes_of(groups)])
        return Collected(groups, sampled - started, time.perf_counter() - sampled)


def play(
    rows: Sequence[Row], environment: Environment, sampler: Sampler, size: int, decoding: Decoding, seed: int
) -> list[Group]:
    """Take turns until every episode has ended. The turns of all live episodes are sampled together."""
    episodes = [episode for row in rows for episode in environment.start(row, size)]
    for turn in itertools.count():
        live = [i for i, episode in enumerate(episodes) if episode.stop_reason is None]
        if not live:
            break
        requests = []
        # Within a group, episodes with the same tokens are one request, which is read once.
        for _, alike in itertools.groupby(live, lambda i: (i // size, episodes[i].token_ids)):
            first, *copies = (episodes[i] for i in alike)
            room = decoding.max_new_tokens - len(first.completion_ids)
            requests.append(Request(first.token_ids, room, 1 + len(copies)))
        samples = sampler.sample(requests, decoding, (seed + turn) % 2**32)
        for i, episode in zip(live, environment.respond([episodes[i] for i in live], samples), strict=True):
            episodes[i] = _within_budget(episode, decoding.max_new_tokens)
    return [Group(row, episodes[i * size : (i + 1) * size]) for i, row in enumerate(rows)]


def score(groups: Sequence[Group], scorer: Scorer) -> list[Group]:
    if not groups:
        return []
    episodes = episodes_of(groups)
    rows = [group.row for group in groups for _ in group.episodes]
    texts, ids = [episode.text for episode in episodes], [episode.completion_ids for episode in episodes]
    results = iter(scorer(replace(Batch.of(rows, texts, ids), group_size=len(groups[0].episodes))))
    scored_groups = []
    for group in groups:
        own = list(itertools.islice(results, len(group.episodes)))
        totals = group_totals(scorer.bundle, [result.scores for result in own])
        scored = [
            replace(episode, scores=result.scores, failures=result.failures, logged=result.logged, reward=total)
            for episode, result, total in zip(group.episodes, own, totals, strict=True)
        ]
        scored_groups.append(Group(group.row, scored))
    return scored_groups


def _within_budget(episode: Episode, budget: int) -> Episode:
    """An episode that has no room for another turn ends, without what the environment added past the budget."""
    if episode.stop_reason or len(episode.completion_ids) < budget:
        return episode
    return replace(
        episode,
        completion_ids=episode.completion_ids[:budget],
        loss_mask=episode.loss_mask[:budget],
        sampler_log_probs=episode.sampler_log_probs[:budget],
        stop_reason="truncated",
    )
