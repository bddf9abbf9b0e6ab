"""The collector: the one way that scored episodes are made, for training, evaluation and checks.

Every episode is a coroutine, so none waits for another's tool, and each reward runs as soon as what it needs has
ended, while the other episodes still sample.
"""

import functools
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar, get_args

import anyio

from kit.core.episodes import Episode, Group, Row, episodes_of
from kit.core.protocols import Request, Rollout, Sample, Sampler, SamplingParams
from kit.core.ranks import Ranks
from kit.core.sampling_stats import SamplingStats, side_by_side
from kit.data.mapping.prompts import observed
from kit.execution.scheduler import gather, run
from kit.recipe.bundle import Member
from kit.rewards.base import PART, Batch
from kit.rewards.calling import Scope, scope_of
from kit.rewards.scoring import Scorer
from kit.rewards.totals import group_totals, with_worst_scores
from kit.rollouts.single_turn import SingleTurn

T = TypeVar("T")


@dataclass(frozen=True)
class RolloutBatch:
    """Scored groups, and what making them took."""

    groups: list[Group]
    stats: SamplingStats = field(default_factory=SamplingStats)
    discarded: Sequence[Group] = ()
    """Tied groups that others took the place of."""


class Enough(NamedTuple):
    """When a round may end: once so many groups have, and the first few of those asked for are among them."""

    groups: int
    first: int = 0


@dataclass(frozen=True)
class Collector:
    rollout: Rollout
    sampler: Sampler
    scorer: Scorer
    ranks: Ranks
    on_episode: Callable[[int, int], None] = lambda ended, total: None
    """Called as each episode ends, with how many of this rank's have ended in the round, and of how many. An error
    that it raises ends the round."""

    def collect(self, rows: Sequence[Row], size: int, params: SamplingParams, seed: int) -> RolloutBatch:
        """Roll out and score a group of `size` episodes for each row."""
        return self.grow([(Group(row, []), size) for row in rows], params, seed)

    def grow(
        self, wanted: Sequence[tuple[Group, int]], params: SamplingParams, seed: int, enough: Enough | None = None
    ) -> RolloutBatch:
        """Bring each group to its size, and score it. Each rank takes a shard of the groups, and all get every one.

        Once `enough` groups have ended, the others come back as they are, to be given again.
        """
        started, mine = time.perf_counter(), self.ranks.shard(wanted)
        if enough is None or not isinstance(self.rollout, SingleTurn):  # an open environment cannot be checkpointed
            enough = Enough(len(wanted))
        share = Enough(*(len(self.ranks.shard(range(count))) for count in enough))
        own = in_session(self.sampler, self.rollout, lambda: self._round(mine, params, seed, started, share))
        groups, stats = self.ranks.unshard(own.groups), side_by_side(self.ranks.all_gather(own.stats))
        self.scorer.stop_if_failing(episodes_of([group for group in groups if group.has_ended]))
        return RolloutBatch(groups, replace(stats, score_seconds=time.perf_counter() - started - stats.sample_seconds))

    @functools.cached_property
    def _by_scope(self) -> dict[Scope, list[Member]]:
        return {scope: [m for m in self.scorer.bundle if scope_of(m.function) == scope] for scope in get_args(Scope)}

    async def _round(
        self, wanted: Sequence[tuple[Group, int]], params: SamplingParams, seed: int, started: float, enough: Enough
    ) -> RolloutBatch:
        sampled: list[Episode] = []
        left = [size - sum(bool(episode.stop_reason) for episode in group.episodes) for group, size in wanted]
        sampled_at, total, tokens = started, sum(left), 0
        # A group is scored within one round, or a reward that changes with the step would rank replies by length.
        may_pause = enough.groups < len(wanted)

        async def episode_of(number: int, group: Group, member: int) -> Episode:
            nonlocal sampled_at, tokens
            episode = group.episodes[member] if member < len(group.episodes) else Episode([])
            if not episode.stop_reason:
                carried = episode.length
                episode = await self._rolled_out(group.row, episode, params, episode_seed(seed, number, member))
                sampled_at, tokens = time.perf_counter(), tokens + episode.length - carried
                if not episode.stop_reason:
                    return episode
                sampled.append(episode)
                left[number] -= 1
                if any(left) and left.count(0) >= enough.groups and not any(left[: enough.first]):
                    self.sampler.pause()
                self.on_episode(len(sampled), total)
            return episode if may_pause else await scored_alone(number, group.row, member, episode)

        async def scored_alone(number: int, row: Row, member: int, episode: Episode) -> Episode:
            (alone,) = await self._scored([Group(row, [episode])], "episode", episode_seed(seed, number, member))
            return alone.episodes[0]

        async def grown(number: int, group: Group, size: int) -> Group:
            group = Group(group.row, await gather(episode_of(number, group, member) for member in range(size)))
            if group.has_ended:
                if may_pause:
                    episodes = enumerate(group.episodes)
                    group = Group(group.row, await gather(scored_alone(number, group.row, *each) for each in episodes))
                (group,) = await self._scored([group], "group", episode_seed(seed, number, 0))
            return group

        groups = await gather(grown(number, *each) for number, each in enumerate(wanted))
        scored = iter(await self._scored([group for group in groups if group.has_ended], "round", seed))
        stats = replace(SamplingStats.of(sampled, self.sampler.iterations, sampled_at - started), tokens=tokens)
        return RolloutBatch([self._totalled(next(scored)) if group.has_ended else group for group in groups], stats)

    def _rolled_out(self, row: Row, begun: Episode, params: SamplingParams, seed: int) -> Awaitable[Episode]:
        if isinstance(self.rollout, SingleTurn):
            return self.rollout(row, self.sampler, params, seed, begun)
        return self.rollout(row, self.sampler, params, seed)

    async def _scored(self, groups: Sequence[Group], scope: Scope, seed: int) -> list[Group]:
        """The groups, with the scores of the rewards that need to see just so much."""
        members = self._by_scope[scope]
        shown = [Group(group.row, list(filter(_can_be_scored, group.episodes))) for group in groups]
        if not (members and episodes_of(shown)):
            return list(groups)
        results = iter(await self.scorer.score(members, _batch(shown), seed))
        return [group.map(lambda e: e.with_scores(*next(results)) if _can_be_scored(e) else e) for group in groups]

    def _totalled(self, group: Group) -> Group:
        """The group with every reward's score in the bundle's order, and with its total rewards."""
        names = [member.name for member in self.scorer.bundle]

        def settled(episode: Episode) -> Episode:
            scores = dict.fromkeys(names) | episode.scores
            ordered = sorted(scores, key=lambda name: names.index(name if name in names else name.partition(PART)[0]))
            return replace(episode, scores={name: scores[name] for name in ordered}, instance=None)

        episodes = with_worst_scores(self.scorer.bundle, list(map(settled, group.episodes)))
        totals = zip(episodes, group_totals(self.scorer.bundle, episodes), strict=True)
        return Group(group.row, [replace(episode, reward=total) for episode, total in totals])


def in_session(sampler: Sampler, rollout: Rollout, work: Callable[[], Awaitable[T]]) -> T:
    """Run some rollouts with the sampler open. However that ends, their environments are closed after it."""

    async def closing() -> T:
        try:
            return await work()
        finally:
            with anyio.CancelScope(shield=True):
                await rollout.close()

    with sampler.session():
        return run(closing)


def sample_all(sampler: Sampler, prompts: Sequence[list[int]], params: SamplingParams, seed: int) -> list[Sample]:
    """Sample one continuation of each prompt, with no episode and no rewards."""
    requests = [Request(prompt, params, episode_seed(seed, number, 0)) for number, prompt in enumerate(prompts)]
    with sampler.session():
        return run(gather, map(sampler.generate, requests))


def episode_seed(seed: int, group: int, member: int) -> int:
    """An episode's 63-bit seed, from its round's. Seeds rise in the episodes' order, with room to add the turn."""
    return (seed << 31) + (group << 17) + (member << 7)


def _can_be_scored(episode: Episode) -> bool:
    """Whether rewards can see an episode: not if its environment broke, or closed with an earlier round."""
    return not episode.has_failed and not (episode.interaction and episode.instance is None)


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
    instances = [episode.instance.environment for episode in episodes]
    return replace(
        batch,
        is_multi_turn=True,
        environments=None if instances[0] is None else instances,
        environment_scores=[each.scores for each in interactions] if episodes[0].instance.kind else None,
    )
