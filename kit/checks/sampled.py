"""The check with the model: do its own samples differ in reward? Without that, GRPO has no gradient."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from kit.checks.findings import PENALTIES, Check, Finding, Level, warning
from kit.checks.probe_replies import NEEDS_EPISODES
from kit.checks.watch import NO_CALLS_REMEDY
from kit.core.episodes import ENVIRONMENT, ROUNDING, Episode, Group, episodes_of, varies
from kit.evaluation.baseline import FEW
from kit.evaluation.groups import TRUNCATED_REMEDY, summarise
from kit.evaluation.remedies import remedy_for
from kit.recipe import Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rewards.base import PART
from kit.rewards.marks import task_scores
from kit.support.display import Table, number
from kit.support.text import shorten

_PER_EPISODE = ("turns", "tool_calls", "tool_errors")


def with_samples(earlier: Sequence[Finding], groups: Sequence[Group], recipe: Recipe, chat: ChatFormat) -> Check:
    summary = summarise(groups)
    episodes = sorted(episodes_of(groups), key=lambda episode: episode.reward)
    findings = [kept for finding in earlier if (kept := _beside(finding, episodes))]
    for name, share in summary["varied"].items():
        if reasons := [episode.failures[name] for episode in episodes if name in episode.failures]:
            level: Level = "warning" if summary["rewards"][name] is not None else "error"
            findings.append(Finding(level, name, f"failed on {len(reasons)} of {len(episodes)} samples: {reasons[0]}"))
        elif not (share or recipe.teacher) and not name.startswith(PENALTIES) and PART not in name:
            findings.append(warning("did not vary within any group, so it teaches nothing yet.", name))
    findings += _about_episodes(episodes, summary)
    findings += [] if recipe.teacher else _little_to_learn(groups, recipe, chat)  # it grades tied groups too
    if summary["cut_off"] > 0.5:
        findings.append(warning(f"{summary['cut_off']:.0%} of samples were truncated. {TRUNCATED_REMEDY}"))

    ends = {"best": episodes[-1], "worst": episodes[0]}
    blocks = [
        Table(
            ["reward", "mean", "groups in which it varies"],
            [(name, number(mean), f"{summary['varied'][name]:.0%}") for name, mean in summary["rewards"].items()],
        ),
        Table(
            ["sample", "reward", "text"], [(end, number(r.reward), shorten(r.text, 1000)) for end, r in ends.items()]
        ),
        f"Tied: {summary['tied']:.0%} of {len(groups)} groups. Truncated: {summary['cut_off']:.0%} of completions.",
    ]
    if "turns" in summary:
        endings = ", ".join(f"{reason} {share:.0%}" for reason, share in summary["stop_reasons"].items())
        means = ", ".join(f"{summary[key]:.1f} {key.replace('_', ' ')}" for key in _PER_EPISODE if key in summary)
        blocks.append(f"In each episode, on average: {means}. How they ended: {endings}.")
    if "forked" in summary:
        blocks.append(f"Forked: {summary['forked']:.0%} of episodes.")
    samples = {end: {"reward": episode.reward, "text": episode.text} for end, episode in ends.items()}
    return Check(findings, summary | samples, blocks)  # type: ignore[arg-type]


def _little_to_learn(groups: Sequence[Group], recipe: Recipe, chat: ChatFormat) -> Iterator[Finding]:
    varied = sum(map(varies, task_scores(groups, recipe)))
    if all(group.is_tied for group in groups):
        remedy = remedy_for(groups, recipe, chat)
        message = f"No reward varied within any of {len(groups)} groups, so there is nothing to learn from."
        yield Finding("warning" if remedy.is_in_hand else "error", None, f"{message} {remedy.text}")
    elif varied < FEW * len(groups):
        share = f"{len(groups) - varied} of {len(groups)} groups"
        message = f"There is little to learn from: the score on the task ties in {share}."
        yield warning(f"{message} {remedy_for(groups, recipe, chat).text}")


def _about_episodes(episodes: Sequence[Episode], summary: dict[str, Any]) -> Iterator[Finding]:
    if broken := [episode.failures[ENVIRONMENT] for episode in episodes if episode.has_failed]:
        player = "agent" if episodes[0].is_agent else "environment"
        message = f"The {player} failed in {len(broken)} of {len(episodes)} episodes: {broken[0]}"
        yield Finding("error" if len(broken) == len(episodes) else "warning", None, message)
    if errors := Counter(error for episode in episodes if episode.interaction for error in episode.interaction.errors):
        share, ((commonest, _),) = summary["tool_errors"] / summary["tool_calls"], errors.most_common(1)
        yield warning(f"{share:.0%} of tool calls failed, most often with {shorten(commonest, 200)!r}.")
    if summary.get("tool_calls") == 0:
        yield warning(f"The model called no tool. {NO_CALLS_REMEDY}")


def _beside(finding: Finding, episodes: Sequence[Episode]) -> Finding | None:
    """Revise a finding by real samples: where they earn more, a warning goes, and an error becomes a warning."""
    if finding.message.startswith(NEEDS_EPISODES):
        return None
    scores = [episode.scores.get(finding.reward) if finding.reward else episode.reward for episode in episodes]
    best = max((score for score in scores if score is not None), default=None)
    if finding.disproved_above is None or best is None or best <= finding.disproved_above + ROUNDING:
        return finding
    if finding.level == "warning":
        return None
    return replace(finding, level="warning", message=f"{finding.message} A real sample did earn {best:.2f}.")
