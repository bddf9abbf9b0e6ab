"""`rewards.reward`: a name, a failure score, a time-out and isolation for a user's own reward."""

import math
import re
from collections.abc import Sequence

from kit.recipe.bundle import Bundle, RewardFunction
from kit.rewards.base import Batch, Reward, Score
from kit.rewards.calling import call, columns_needed, is_per_sample, waits
from kit.rewards.definition import definition_of
from kit.rewards.isolation import Isolated
from kit.rewards.scoring import Scorer
from kit.support.arguments import refusing_bools
from kit.support.errors import UsageError


@refusing_bools
def reward(
    function: RewardFunction,
    *,
    name: str | None = None,
    on_failure: float | None = None,
    isolated: bool = False,
    timeout: float | None = None,
) -> Reward:
    """Wrap your reward function with a name, a failure score, a time-out or isolation.

    `on_failure` is the score where it raises, hangs or crashes; without one, that reply ranks last in its
    group. `isolated` runs it in worker processes, side by side, and kills one that passes the time-out.
    `timeout` is in seconds, in place of grpo.reward_timeout.
    """
    ((own_name, _, _),) = Bundle([function])
    name = own_name if name is None else name
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w -]{0,63}", name):
        raise UsageError(f"A reward's name is up to 64 letters, digits, spaces, dashes and underscores; got {name!r}.")
    if on_failure is not None and not (isinstance(on_failure, int | float) and math.isfinite(on_failure)):
        raise UsageError(
            f"on_failure is a finite score, such as 0.0, or None to rank that reply last; got {on_failure!r}."
        )
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout <= 86_400):
        raise UsageError(f"A reward's timeout is in seconds, over 0 and up to 86,400; got {timeout!r}.")
    if isolated and isinstance(function, Reward):
        raise UsageError(f"isolated=True is for your own functions. {own_name} keeps its own limits: leave it out.")
    if isolated and "environments" in columns_needed(function):
        raise UsageError(
            f"{own_name} looks at environments, which cannot be sent to a worker. Leave isolated=True out."
        )

    def in_this_process(batch: Batch) -> list[Score]:
        return call(name, function, batch, batch.timeout)

    score = Isolated(name, function) if isolated else in_this_process
    declared = _Declared(name, score, {"function": definition_of(function), "on_failure": on_failure}, parts=[function])
    declared.on_failure = None if on_failure is None else float(on_failure)
    declared.timeout, declared.is_isolated = timeout, isolated
    declared.waits = isolated or waits(function)
    declared.is_per_sample = not isolated and is_per_sample(function)
    if isinstance(function, Reward):
        declared.is_task = function.is_task
    return declared


class _Declared(Reward):
    def _for_trl(self, batch: Batch) -> Sequence[Score]:
        """Score through the kit's scorer: a plain GRPOTrainer has no time-outs, and catches nothing."""
        return [scored.scores[self.__name__] for scored in Scorer(Bundle([self]), batch.timeout)(batch)]
