"""Telling, with no episode played, that a game's `step` returns rewards as Gymnasium's does."""

import ast
import functools
import inspect
import textwrap

from kit.recipe.environment import Factories, OwnReward, class_of, factories_of, is_game


def step_rewards(environment: Factories | None) -> list[OwnReward]:
    kinds = filter(pays_steps, map(class_of, factories_of(environment)))
    return list(map(OwnReward, dict.fromkeys(kind.__name__ for kind in kinds)))


@functools.cache
def pays_steps(kind: type) -> bool:
    """Whether a class is scored by its steps' rewards, going by its base, or `step`'s annotation or source."""
    if hasattr(kind, "get_reward") or not is_game(kind):
        return False
    step = inspect.getattr_static(kind, "step")
    if any(base.__module__ in ("gymnasium.core", "gym.core") for base in kind.__mro__):
        return True
    try:
        if (
            str(inspect.signature(step).return_annotation)
            .lower()
            .startswith(("tuple", "typing.tuple", "<class 'tuple"))
        ):
            return True
        tree = ast.parse(textwrap.dedent(inspect.getsource(step)))
    except (OSError, SyntaxError, TypeError, ValueError):
        return False
    returned = (node.value for node in ast.walk(tree) if isinstance(node, ast.Return))
    return any(isinstance(value, ast.Tuple) and len(value.elts) in (4, 5) for value in returned)
