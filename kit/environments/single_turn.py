"""A prompt, one reply, and the end."""

from collections.abc import Sequence
from dataclasses import replace

from kit.core.episodes import Episode, Row
from kit.core.protocols import Sample
from kit.data.chat import ChatFormat


class SingleTurn:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat

    def start(self, row: Row, count: int) -> list[Episode]:
        """Where the prompt opens the reply, an episode starts with that much of the model's turn."""
        ids, opening = self._chat.encode(row["prompt"]), self._chat.opening_of(row["prompt"])
        return [Episode(ids, messages=[{"role": "assistant", "content": opening}] if opening else [])] * count

    def respond(self, episodes: Sequence[Episode], samples: Sequence[Sample]) -> list[Episode]:
        ended = []
        for episode, sample in zip(episodes, samples, strict=True):
            opening = ""
            if episode.messages and not episode.completion_ids:
                opening, episode = episode.text, replace(episode, messages=[])
            episode = episode.with_model_turn(sample.ids, sample.log_probs, self._chat.decode(sample.ids, opening))
            ended.append(episode.ended("finished" if sample.is_finished else "truncated"))
        return ended
