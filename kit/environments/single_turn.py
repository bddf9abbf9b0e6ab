"""A prompt, one reply, and the end."""

from collections.abc import Sequence

from kit.core.episodes import Episode, Row
from kit.core.protocols import Sample
from kit.data.chat import ChatFormat


class SingleTurn:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat

    def start(self, row: Row, count: int) -> list[Episode]:
        return [Episode(self._chat.encode(row["prompt"]))] * count

    def respond(self, episodes: Sequence[Episode], samples: Sequence[Sample]) -> list[Episode]:
        ended = []
        for episode, sample in zip(episodes, samples, strict=True):
            episode = episode.with_model_turn(sample.ids, sample.log_probs, self._chat.decode(sample.ids))
            ended.append(episode.ended("finished" if sample.is_finished else "truncated"))
        return ended
