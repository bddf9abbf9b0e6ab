"""Rollouts by a model that reads its row's hint. The episode, and so the rewards, never hold it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from kit.core.episodes import Episode, Row
from kit.core.protocols import Request, Rollout, Sample, Sampler, SamplingParams
from kit.data.hints import Hints


@dataclass(frozen=True)
class Hinted:
    rollout: Rollout
    hints: Hints
    context: int
    """The sampler's, in tokens."""

    async def __call__(self, row: Row, sampler: Sampler, params: SamplingParams, seed: int) -> Episode:
        return await self.rollout(row, _Reader(sampler, self, self.hints.ids_of(row)), params, seed)

    async def close(self) -> None:
        await self.rollout.close()


@dataclass
class _Reader:
    """One episode's sampler. A later turn finds the hint where its first turn had it."""

    sampler: Sampler
    owner: Hinted
    hint: list[int]
    prompts: list[list[int]] = field(default_factory=list)
    is_exact: bool = False
    iterations: int | None = None

    def session(self) -> AbstractContextManager[None]:
        return self.sampler.session()

    def pause(self) -> None:
        self.sampler.pause()

    async def generate(self, request: Request) -> Sample:
        ids = request.token_ids
        if (prompt := next((each for each in self.prompts if ids[: len(each)] == each), None)) is None:
            self.prompts.append(prompt := ids)
        first = self.owner.hints.insertion(self.hint, prompt)
        insertion = first._replace(from_end=first.from_end + len(ids) - len(prompt))
        if (room := min(request.max_tokens, self.owner.context - len(ids) - len(insertion.ids))) < 1:
            return await self.sampler.generate(request)
        bare_ids = request.bare_ids and insertion.into(request.bare_ids)
        params = replace(request.params, max_new_tokens=room)
        return await self.sampler.generate(Request(insertion.into(ids), params, request.seed, request.images, bare_ids))
