"""The single-turn rollout: a prompt, one reply, and the end."""

from kit.core.episodes import Episode, Row
from kit.core.protocols import Request, Sampler, SamplingParams
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import ToolFormat


class SingleTurn:
    """A row's tools are shown and the reply's calls are read, but nothing runs."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat, self._format = chat, ToolFormat(chat)
        self._latest: tuple[Row, Episode, str] | None = None  # a group's episodes begin together, on one prompt

    async def __call__(self, row: Row, sampler: Sampler, params: SamplingParams, seed: int) -> Episode:
        schemas = row.get(TOOL_SCHEMAS)
        if not self._latest or self._latest[0] is not row:
            self._latest = row, self._format.begin(row["prompt"], schemas), self._chat.opening_of(row["prompt"])
        _, episode, opening = self._latest

        sample = await sampler.generate(Request.of(episode, params, seed))

        message = {"role": "assistant", "content": self._chat.decode(sample.ids, opening)}
        turn = self._format.read(sample.ids, opening, schemas)
        if "tool_calls" in turn.message:
            message["tool_calls"] = turn.message["tool_calls"]
        episode = episode.with_model_turn(sample.ids, sample.log_probs, message)
        return episode.ended("finished" if sample.is_finished else "truncated")

    async def close(self) -> None:
        pass
