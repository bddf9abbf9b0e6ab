"""Episodes as the sequences that a learner takes. One that forked is several, and any other is itself."""

from collections.abc import Iterable, Sequence

from kit.core.episodes import Episode
from kit.core.protocols import Learner


class Segments:
    def __init__(self, episodes: Sequence[Episode], learner: Learner) -> None:
        self._of = {id(episode): episode.segments() for episode in episodes}
        self._owners = {id(segment): episode for episode in episodes for segment in self._of[id(episode)]}
        self.in_order = learner.in_order([segment for segments in self._of.values() for segment in segments])

    def owner(self, segment: Episode) -> Episode:
        return self._owners[id(segment)]

    def joined(self, rows: Iterable[list[float]], with_prompts: bool) -> dict[int, list[float]]:
        """The segments' values for their tokens, by each episode's identity. `with_prompts` puts 0 for a fork's."""
        row_of = dict(zip(map(id, self.in_order), rows, strict=True))
        joined: dict[int, list[float]] = {}
        for key, (first, *forks) in self._of.items():
            joined[key] = list(row_of[id(first)])
            for fork in forks:
                joined[key] += [0.0] * (with_prompts * len(fork.prompt_ids)) + row_of[id(fork)]
        return joined
