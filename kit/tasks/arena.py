"""TextArena's one-player games, as an environment."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from kit.execution.randomness import OwnRandomness
from kit.recipe.environment import Factory
from kit.rewards.answers.extraction import final_answer
from kit.support.errors import UsageError, one_line
from kit.tasks.libraries import imported, named, require_known, whole

_MOST_FORFEITS = 12  # invalid moves in a row that a game may allow
_global_generators = threading.Lock()


def textarena(id: str, **options: Any) -> Factory:
    """A one-player TextArena game, such as "GuessTheNumber-v0". `options` are the game's own, as for its `make`."""
    require_known(id, imported("textarena.envs.registration", "textarena").ENV_REGISTRY, "TextArena")
    try:
        Game(id, **options).reset(0)
    except Exception as error:
        if isinstance(error, LookupError) and "nltk" in str(error).lower():
            cause = "needs NLTK's word lists. Run: python -m nltk.downloader words averaged_perceptron_tagger_eng"
        elif isinstance(error, AssertionError | ValueError) and "player" in str(error).lower():
            cause = f"needs several players ({one_line(error)}). Pick a one-player game, such as GuessTheNumber-v0."
        else:
            cause = f"cannot start with one player and these options: {one_line(error)}"
        raise UsageError(f"TextArena's {id} {cause}") from error
    return functools.partial(named(Game, id), id, **options)


class Game:
    def __init__(self, id: str, /, **options: Any) -> None:
        self._id, self._options, self._is_over = id, options, False

    def reset(self, seed: object) -> str:
        library = imported("textarena", "textarena")
        self._seeded = OwnRandomness(whole(seed)).call
        self._wrapped = self.game = self._alone(functools.partial(library.make, self._id, **self._options))
        while isinstance(self.game, library.Wrapper):
            self.game = self.game.env
        self._alone(lambda: self._wrapped.reset(num_players=1, seed=whole(seed)))
        if not isinstance(self.game.state, library.SinglePlayerState):
            raise ValueError("it is played against other players")
        self.game.state.set_invalid_move = functools.partial(_in_order, self.game.state.set_invalid_move)
        return self._news()

    def step(self, reply: str) -> str | None:
        self._move(final_answer(reply).part.strip())
        return None if self._is_over else self._news() or "Your move."

    def get_reward(self) -> float:
        """A game gives no score until it is over, so one that was cut short is forfeited, by invalid moves."""
        for _ in range(_MOST_FORFEITS):
            if not self._is_over:
                self._move("")
        return float((self.game.state.rewards or {}).get(0, 0))

    def _move(self, action: str) -> None:
        self._is_over = self._alone(lambda: self._wrapped.step(action))[0]

    def _news(self) -> str:
        """What the game has said since the last move. Its wrappers would repeat the whole history."""
        _, messages = self._alone(self.game.get_observation)
        own = imported("textarena", "textarena").ObservationType.PLAYER_ACTION  # which some games give as the sender
        return "\n".join(str(text) for sender, text, kind in messages if own not in (sender, kind)).strip()

    def _alone(self, work: Callable[[], Any]) -> Any:
        """Games draw from the global generator at any move, so each has it to itself, as it last left it."""
        with _global_generators:
            return self._seeded(work)


def _in_order(set_invalid_move: Callable[..., None], reason: Any, reward: Any = -1.0) -> None:
    """Some games, such as Countdown, swap the two: the player would be told a number, and scored with a sentence."""
    set_invalid_move(*((reward, reason) if isinstance(reward, str) else (reason, reward)))
