"""The check of an environment, with no model: does it start, and does a group get one task?"""

import inspect
from collections.abc import Iterator

from kit.checks.findings import Finding, warning
from kit.core.episodes import ENVIRONMENT, Episode
from kit.data.splits import Prompts
from kit.data.tasks import state_of
from kit.recipe import Recipe
from kit.recipe.environment import class_of, factories_of, is_game
from kit.rendering.chat_format import ChatFormat
from kit.rollouts.multi_turn import MultiTurn

_ROWS = 4  # each is started twice
_MORE_ROWS, _MOST_ROWS = 8, 48  # each is started once: the first few always, and the rest to measure a share
_FAILING = 1 / 3  # low enough that an environment which fails half the time does not pass by luck


def environment_findings(recipe: Recipe, prompts: Prompts, chat: ChatFormat) -> Iterator[Finding]:
    for name in ("max_turns", "max_tool_tokens", "max_environments"):
        if getattr(recipe.grpo, name) and not recipe.is_multi_turn:
            yield warning(f"grpo.{name} does nothing without tools or an environment. Unset it.")
    if recipe.environment is None:
        return
    for kind in filter(is_game, map(class_of, factories_of(recipe.environment))):
        methods = [(name, method) for name, method in inspect.getmembers(kind, inspect.isroutine) if name[0] != "_"]
        if named := [name for name, method in methods if name != "reset" and "Args:" in (method.__doc__ or "")]:
            yield warning(
                f"{kind.__name__} has a `step`, so it is a game in plain text, and {named[0]} is not shown as a tool. "
                "If its methods are tools, rename `step`."
            )
    rollout, pairs, tasks = MultiTurn(recipe, chat), [], []
    for row in prompts.first(_ROWS):
        first, state = rollout.at_start(row, lambda episode: (episode, state_of(episode.instance.environment)))
        pairs.append([first, rollout.at_start(row, lambda episode: episode)])
        tasks += [] if first.has_failed else [(str(first.observation), state)]
    episodes = [episode for pair in pairs for episode in pair]
    yield from _failed_starts(rollout, prompts, episodes)
    if any(len({str(episode.observation) for episode in pair if not episode.has_failed}) > 1 for pair in pairs):
        yield warning(
            "With the same row and seed, the environment's reset gave two different texts, so a group may be "
            "compared across tasks. Draw the task from reset's `seed`, as in random.Random(seed)."
        )
    if prompts.differs_only_by_seed and len(tasks) > 1 and len(set(tasks)) == 1:
        yield warning(
            "The environment seems to start the same way under every seed. If so, the held-out episodes are one "
            "task, which is also trained on, and the verdict is about that task alone. Use reset's `seed`."
        )


def _failed_starts(rollout: MultiTurn, prompts: Prompts, episodes: list[Episode]) -> Iterator[Finding]:
    """Training rows are drawn again when they fail, which hides failures, so those of the tasks' count are used too."""
    (failing, tried), episodes = prompts.failed_starts, list(episodes)
    failed = len(failing)
    if not (tried or all(episode.has_failed for episode in episodes)):  # each failure may take a whole time-out
        episodes += [rollout.at_start(row, lambda episode: episode) for row in prompts.first(_MORE_ROWS)]
        if any(episode.has_failed for episode in episodes):
            episodes = [rollout.at_start(row, lambda episode: episode) for row in prompts.first(_MOST_ROWS)]
    reasons = [episode.failures[ENVIRONMENT] for episode in episodes if episode.has_failed]
    if not tried or len(reasons) / len(episodes) >= failed / tried:
        failed, tried = len(reasons), len(episodes)
    if failed:
        again = (
            rollout.at_start(row, lambda episode: episode.failures.get(ENVIRONMENT)) for row in failing[:_MORE_ROWS]
        )
        reason = reasons[0] if reasons else next(filter(None, again), "its reset raises or hangs, but not every time")
        message = f"The environment failed to start {failed} of {tried} episodes: {reason}"
        yield Finding("error" if failed >= _FAILING * tried else "warning", None, message)
