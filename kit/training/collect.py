"""Sample, then score: the one way that episodes are made, for training, evaluation and checks."""

import contextlib
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kit.core.episodes import Episode, Group, Row, episodes_of
from kit.core.protocols import Decoding, Environment, Request, Sampler
from kit.core.ranks import Ranks
from kit.data.prompts import observed
from kit.rewards.advantages import group_totals
from kit.rewards.base import Batch
from kit.rewards.scoring import Scored, Scorer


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
        with contextlib.closing(self.environment):  # after the rewards, which may look at its instances
            groups = play(self.ranks.shard(rows), self.environment, self.sampler, size, decoding, seed)
            sampled = time.perf_counter()
            groups = score(groups, self.scorer)
        groups = self.ranks.unshard(groups)
        self.scorer.stop_if_failing([episode.failures for episode in episodes_of(groups)])
        return Collected(groups, sampled - started, time.perf_counter() - sampled)


def play(
    rows: Sequence[Row], environment: Environment, sampler: Sampler, size: int, decoding: Decoding, seed: int
) -> list[Group]:
    """Take turns until every episode has ended. The turns of all live episodes are sampled together."""
    episodes = [episode for row in rows for episode in environment.start(row, size)]
    with sampler.session():
        for turn in itertools.count():
            live = [i for i, episode in enumerate(episodes) if episode.stop_reason is None]
            if not live:
                break
            requests = []
            # Within a group, episodes with the same tokens are one request, which is read once.
            for _, alike in itertools.groupby(live, lambda i: (i // size, episodes[i].token_ids)):
                first, *copies = (episodes[i] for i in alike)
                requests.append(Request.of(first, decoding.max_new_tokens, 1 + len(copies)))
            samples = sampler.sample(requests, decoding, (seed + turn) % 2**32)
            for i, episode in zip(live, environment.respond([episodes[i] for i in live], samples), strict=True):
                episodes[i] = _within_budget(episode, decoding.max_new_tokens)
    episodes = environment.finish(episodes)
    return [Group(row, episodes[i * size : (i + 1) * size]) for i, row in enumerate(rows)]


def score(groups: Sequence[Group], scorer: Scorer) -> list[Group]:
    """An episode whose environment broke is not shown to the rewards, and abstains from all of them."""
    whole = [Group(group.row, [e for e in group.episodes if not e.has_failed]) for group in groups]
    results = iter(scorer(_batch(whole)) if episodes_of(whole) else [])
    abstention = dict.fromkeys(member.name for member in scorer.bundle)
    scored_groups = []
    for group in groups:
        own = [Scored(abstention, e.failures, {}) if e.has_failed else next(results) for e in group.episodes]
        totals = group_totals(scorer.bundle, [result.scores for result in own])
        scored = [
            replace(episode, **result._asdict(), reward=total, instance=None)
            for episode, result, total in zip(group.episodes, own, totals, strict=True)
        ]
        scored_groups.append(Group(group.row, scored))
    return scored_groups


def _batch(groups: Sequence[Group]) -> Batch:
    episodes = episodes_of(groups)
    rows = [
        group.row | {"prompt": observed(group.row["prompt"], episode.observation)}
        for group in groups
        for episode in group.episodes
    ]
    batch = replace(
        Batch.of(rows, [episode.text for episode in episodes], [episode.completion_ids for episode in episodes]),
        group_ids=[i for i, group in enumerate(groups) for _ in group.episodes],
        loss_masks=[episode.loss_mask for episode in episodes],
        turns=[episode.messages for episode in episodes],
    )
    if not (interactions := [episode.interaction for episode in episodes if episode.interaction]):
        return batch
    batch, instances = replace(batch, is_multi_turn=True), [episode.instance.environment for episode in episodes]
    if instances[0] is None:  # there are only tools
        return batch
    return replace(batch, environments=instances, environment_scores=[each.scores for each in interactions])


def _within_budget(episode: Episode, budget: int) -> Episode:
    """An episode that has no room for another turn ends with the model's last, without what answered it."""
    if episode.stop_reason or len(episode.completion_ids) < budget:
        return episode
    end = len(episode.loss_mask) - episode.loss_mask[::-1].index(1)
    last = max(i for i, message in enumerate(episode.messages) if message["role"] == "assistant")
    return replace(
        episode,
        completion_ids=episode.completion_ids[:end],
        loss_mask=episode.loss_mask[:end],
        sampler_log_probs=episode.sampler_log_probs[:end],
        messages=episode.messages[: last + 1],
        stop_reason="truncated",
    )
