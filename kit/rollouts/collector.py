"""Sample, then score: the one way that episodes are made, for training, evaluation and checks."""

import contextlib
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kit.core.episodes import Episode, Group, Row, episodes_of
from kit.core.protocols import Decoding, Environment, Request, Sample, Sampler
from kit.core.ranks import Ranks
from kit.core.work import Work, side_by_side
from kit.data.mapping.prompts import observed
from kit.rewards.advantages import group_totals
from kit.rewards.base import Batch
from kit.rewards.scoring import Scored, Scorer


@dataclass(frozen=True)
class Collected:
    """Scored groups, and what making them took."""

    groups: list[Group]
    work: Work = field(default_factory=Work)
    discarded: Sequence[Group] = ()
    """Tied groups that others took the place of."""


@dataclass(frozen=True)
class Collector:
    environment: Environment
    sampler: Sampler
    scorer: Scorer
    ranks: Ranks

    def collect(self, rows: Sequence[Row], size: int, decoding: Decoding, seed: int) -> Collected:
        """A scored group of `size` for each row."""
        return self.grow([(Group(row, []), size) for row in rows], decoding, seed)

    def grow(self, wanted: Sequence[tuple[Group, int]], decoding: Decoding, seed: int) -> Collected:
        """Each group, scored, with as many episodes added as bring it to its size.

        Each rank takes a shard of the groups, and all get every one.
        """
        started, mine = time.perf_counter(), self.ranks.shard(wanted)
        with contextlib.closing(self.environment):  # after the rewards, which may look at its instances
            missing = [(group.row, size - len(group.episodes)) for group, size in mine]
            added, work = play(missing, self.environment, self.sampler, decoding, seed)
            sampled = time.perf_counter()
            groups = _scored_together([group for group, _ in mine], added, self.scorer)
        groups, work = self.ranks.unshard(groups), side_by_side(self.ranks.all_gather(work))
        self.scorer.stop_if_failing([episode.failures for episode in episodes_of(groups)])
        work = replace(work, sample_seconds=sampled - started, score_seconds=time.perf_counter() - sampled)
        return Collected(groups, work)


def play(
    wanted: Sequence[tuple[Row, int]], environment: Environment, sampler: Sampler, decoding: Decoding, seed: int
) -> tuple[list[Group], Work]:
    """So many episodes of each row. They take turns until all have ended, and each turn is sampled together."""
    episodes = [episode for row, count in wanted if count for episode in environment.start(row, count)]
    owners = [number for number, (_, count) in enumerate(wanted) for _ in range(count)]
    work = Work(completions=len(episodes))
    with sampler.session():
        for turn in itertools.count():
            live = [i for i, episode in enumerate(episodes) if episode.stop_reason is None]
            if not live:
                break
            requests = []
            # Within a group, episodes with the same tokens are one request, which is read once.
            for _, alike in itertools.groupby(live, lambda i: (owners[i], episodes[i].token_ids)):
                first, *copies = (episodes[i] for i in alike)
                requests.append(Request.of(first, decoding.max_new_tokens, 1 + len(copies)))
            samples = sampler.sample(requests, decoding, (seed + turn) % 2**32)
            work += _work_of(samples)
            for i, episode in zip(live, environment.respond([episodes[i] for i in live], samples), strict=True):
                episodes[i] = _within_budget(episode, decoding.max_new_tokens)
    ended = iter(environment.finish(episodes))
    return [Group(row, list(itertools.islice(ended, count))) for row, count in wanted], work


def _work_of(samples: Sequence[Sample]) -> Work:
    iterations = max((sample.iterations for sample in samples if sample.iterations is not None), default=None)
    return Work(tokens=sum(len(sample.ids) for sample in samples), calls=1, decode_iterations=iterations)


def _scored_together(earlier: Sequence[Group], added: Sequence[Group], scorer: Scorer) -> list[Group]:
    """Earlier completions are scored again, since a reward may compare a group's members with each other.

    An episode of several turns keeps its scores, since its environment is gone. One whose environment broke is
    not shown to the rewards, and has no scores.
    """
    groups = [Group(new.row, old.episodes + new.episodes) for old, new in zip(earlier, added, strict=True)]

    def is_shown(episode: Episode) -> bool:
        return not episode.has_failed and not (episode.interaction and episode.scores)

    shown = [Group(group.row, list(filter(is_shown, group.episodes))) for group in groups]
    results = iter(scorer(_batch(shown)) if episodes_of(shown) else [])
    abstention = dict.fromkeys(member.name for member in scorer.bundle)
    scored_groups = []
    for group in groups:
        own = [
            next(results)
            if is_shown(episode)
            else Scored(episode.scores or abstention, episode.failures, episode.logged, episode.faults)
            for episode in group.episodes
        ]
        scored = [replace(e, **result._asdict(), instance=None) for e, result in zip(group.episodes, own, strict=True)]
        totals = zip(scored, group_totals(scorer.bundle, scored), strict=True)
        scored_groups.append(Group(group.row, [replace(episode, reward=total) for episode, total in totals]))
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
