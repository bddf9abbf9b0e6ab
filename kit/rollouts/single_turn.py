"""A prompt, one reply, and the end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kit.core.episodes import Episode, Row
from kit.core.protocols import Sample
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import Schemas, ToolFormat


class _Asked(NamedTuple):
    opening: str
    schemas: Schemas
    """A row's tools are shown and the reply's calls are read, but nothing runs."""
    environment: None = None


class SingleTurn:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat, self._format = chat, ToolFormat(chat)

    def start(self, row: Row, count: int) -> list[Episode]:
        asked = _Asked(self._chat.opening_of(row["prompt"]), row.get(TOOL_SCHEMAS))
        return [replace(self._format.begin(row["prompt"], asked.schemas), instance=asked)] * count

    def respond(self, episodes: Sequence[Episode], samples: Sequence[Sample]) -> list[Episode]:
        written = [(s.ids, e.instance.opening, e.instance.schemas) for e, s in zip(episodes, samples, strict=True)]
        ended = []
        for episode, sample, turn in zip(episodes, samples, self._format.read(written), strict=True):
            message = {"role": "assistant", "content": self._chat.decode(sample.ids, episode.instance.opening)}
            if "tool_calls" in turn.message:
                message["tool_calls"] = turn.message["tool_calls"]
            episode = episode.with_model_turn(sample.ids, sample.log_probs, message)
            ended.append(episode.ended("finished" if sample.is_finished else "truncated"))
        return ended

    def finish(self, episodes: Sequence[Episode]) -> list[Episode]:
        return list(episodes)

    def close(self) -> None:
        pass
