"""The single-turn rollout: a prompt, one reply, and the end."""

from dataclasses import replace

from kit.core.episodes import Episode, Row
from kit.core.protocols import Request, Sampler, SamplingParams
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.rendering.chat_format import ChatFormat
from kit.rendering.stop_strings import StopStrings
from kit.rendering.tool_format import ToolFormat


class SingleTurn:
    """A row's tools are shown and the reply's calls are read, but nothing runs."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat, self._format = chat, ToolFormat(chat)
        self._latest: tuple[Row, Episode, str] | None = None  # a group's episodes begin together, on one prompt

    async def __call__(
        self, row: Row, sampler: Sampler, params: SamplingParams, seed: int, begun: Episode | None = None
    ) -> Episode:
        """Sample a reply, or go on with one that was `begun`. If the sampler pauses, it comes back unfinished."""
        schemas = row.get(TOOL_SCHEMAS)
        if not self._latest or self._latest[0] is not row:
            self._latest = row, self._format.begin(row["prompt"], schemas), self._chat.opening_of(row["prompt"])
        _, episode, opening = self._latest
        begun = begun or episode
        episode = replace(episode, ages=begun.ages)

        so_far = episode.with_unfinished_turn(begun.completion_ids, begun.sampler_log_probs)
        sample = await sampler.generate(Request.of(so_far, params, seed))
        ids, log_probs = begun.completion_ids + sample.ids, begun.sampler_log_probs + sample.log_probs
        # The sampler misses a stop string that began before the pause.
        if begun.completion_ids and params.stop and (end := StopStrings(params.stop, self._chat).end_of(ids)):
            ids, log_probs, sample = ids[:end], log_probs[:end], sample._replace(is_finished=True, is_paused=False)
        if sample.is_paused:
            return episode.with_unfinished_turn(ids, log_probs)

        message = {"role": "assistant", "content": self._chat.decode(ids, opening)}
        turn = self._format.read(ids, opening, schemas)
        if "tool_calls" in turn.message:
            message["tool_calls"] = turn.message["tool_calls"]
        episode = episode.with_model_turn(ids, log_probs, message)
        return episode.ended("finished" if sample.is_finished else "truncated")

    async def close(self) -> None:
        pass
