"""The baseline: how a model does before training, and whether its samples give GRPO anything to work with."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from kit.core.episodes import ENVIRONMENT, ROUNDING, Episode, Group, varies
from kit.evaluation.groups import TRUNCATED_REMEDY, summarise
from kit.evaluation.pairs import Paired, Reply, headline_of, pair_headline, pair_overall, pair_reward
from kit.evaluation.results import MEASURES, NO_VERDICT, Result, about_the_agent, label_of
from kit.recipe import GRPO
from kit.rewards.base import PART
from kit.rewards.scoring import mean
from kit.support.display import Block, Note, Table, number

Level = dict[str, Any]
Scores = Sequence[float | None]
CAN_LEARN, LITTLE, NOTHING, SOLVED = "can learn", "little to learn from", "nothing to learn from", "already solved"
FEW = 0.2  # of the groups
_NEARLY_ALL = 0.9


def mean_interval(scores: Sequence[float]) -> tuple[float, float]:
    """A mean's 95% interval: Wilson's for right-or-wrong scores, and otherwise Student's.

    Scores that take few values may hide others, so they first get a made-up one at each end of their range.
    """
    from scipy.special import ndtri, stdtrit

    count, centre = len(scores), statistics.fmean(scores)
    if set(scores) <= {0, 1}:
        z = float(ndtri(0.975))
        middle = (centre * count + z**2 / 2) / (count + z**2)
        half = z * math.sqrt(count * centre * (1 - centre) + z**2 / 4) / (count + z**2)
        return max(min(middle - half, centre), 0.0), min(max(middle + half, centre), 1.0)
    is_share = min(scores) >= 0 and max(scores) <= 1
    low, high = (0.0, 1.0) if is_share else (min(*scores, 0.0), max(*scores, 0.0))
    padded = scores if len(set(scores)) > max(count / 2, 5) else [*scores, low, high]
    half = float(stdtrit(len(padded) - 1, 0.975)) * statistics.stdev(padded) / math.sqrt(len(padded))
    return max(centre - half, 0.0 if low == 0 else -math.inf), min(centre + half, 1.0 if is_share else math.inf)


def level_of(scores: Sequence[float]) -> Level:
    low, high = mean_interval(scores) if scores else (None, None)
    return {"mean": mean(scores), "low": low, "high": high, "n": len(scores)}


def level_text(level: Level, spec: str = ".3f") -> str:
    if level["mean"] is None:
        return "-"
    return f"{level['mean']:{spec}} ({level['low']:{spec}} to {level['high']:{spec}})"


def headline_text(replies: Sequence[Reply], metric: str | None) -> str | None:
    """One stage's score in a few words. None where no reply has one, as under a judge that compares."""
    level = _level(pair_headline({"now": replies}, metric))
    name = metric or label_of(headline_of(replies[0]))
    return f"{name} is {level_text(level)} on {level['n']:,} held-out prompts" if level["n"] else None


def baseline_record(
    replies: Sequence[Reply], groups: Sequence[Group], marks: Sequence[Scores] | None, metric: str | None, grpo: GRPO
) -> dict[str, Any]:
    """The baseline. `groups` are sampled as in training; `marks` has each sample's accuracy or metric, if any."""
    stage, first = {"now": replies}, replies[0]
    names = {name: None for reply in replies for name in reply["rewards"]} | dict.fromkeys(filter(None, [metric]))
    decisive = pair_headline(stage, metric)
    overall = {name: _level(pair_overall(stage, name)) for name in MEASURES if name in first}
    for name, most in (("length", grpo.max_new_tokens), ("turns", grpo.max_turns)):
        if most and name in overall and overall[name]["n"]:
            overall[name]["high"] = min(overall[name]["high"], float(most))
    if metric:
        overall.setdefault(metric, _level(decisive))  # where programs look the headline up
    record = {
        "n": len(replies),
        "left_out": len(replies) - decisive.size,
        "headline": metric or headline_of(first),
        "metric": metric,
        "metrics": {name: _level(pair_reward(stage, name)) for name in names},
        "overall": overall,
        "groups": _about_groups(groups, marks),
        **_about_solving(marks),
        **about_the_agent(stage),
    }
    return {"verdict": _verdict(record)} | record


def _level(paired: Paired) -> Level:
    return level_of(paired.scores["now"])


def _about_groups(groups: Sequence[Group], marks: Sequence[Scores] | None) -> dict[str, Any]:
    """Statistics of the groups. One with fewer than two scored episodes could not have varied, and is left out."""
    scored = [group for group in groups if sum(map(_is_scored, group.episodes)) > 1]
    summary = summarise(groups)
    failures = [
        why if each.is_agent and name == ENVIRONMENT else f"{name}: {why}"
        for group in groups
        for each in group.episodes
        for name, why in each.failures.items()
    ]
    return {
        "size": len(groups[0].episodes),
        "varied": level_of([float(not group.is_tied) for group in scored]),
        "varied_by_reward": summary["varied"],
        "headline_varied": None if marks is None else mean(map(varies, marks)),
        "rewards": summary["rewards"],
        "cut_off": summary["cut_off"],
        "failures": len(failures),
        "first_failure": failures[0] if failures else None,
    }


def _is_scored(episode: Episode) -> bool:
    return episode.broke_agent or any(score is not None for score in episode.scores.values())


def _about_solving(marks: Sequence[Scores] | None) -> dict[str, Any]:
    """Solve rates. A sample is solved at a score of 1; a score that goes past 1 has no known top, so solves none."""
    graded = [scores for group in marks or () if len(scores := [s for s in group if s is not None]) > 1]
    if not graded or max(map(max, graded)) > 1 + ROUNDING:
        return {"solved": None, "pass_at_k": {}}
    counts = [(len(scores), sum(score >= 1 - ROUNDING for score in scores)) for scores in graded]
    solved = {
        "always": level_of([float(right == size) for size, right in counts]),
        "sometimes": level_of([float(0 < right < size) for size, right in counts]),
        "never": level_of([float(right == 0) for _, right in counts]),
    }
    most = max(size for size, _ in counts)
    ks = sorted({most, *(2**power for power in range(most.bit_length()))})
    passes = {k: [_pass_at(k, size, right) for size, right in counts if size >= k] for k in ks}
    return {"solved": solved, "pass_at_k": {str(k): level_of(chances) for k, chances in passes.items()}}


def _pass_at(k: int, size: int, right: int) -> float:
    """The chance that k of a prompt's samples hold a right one, which is unbiased for pass@k."""
    return 1 - math.comb(size - right, k) / math.comb(size, k)


def _verdict(record: Mapping[str, Any]) -> str:
    groups, solved = record["groups"], record["solved"]
    varied = groups["varied"]
    if varied["n"] < (1 - FEW) * record["n"]:
        return NO_VERDICT
    if solved and solved["always"]["mean"] * solved["always"]["n"] >= _NEARLY_ALL * varied["n"] - ROUNDING:
        return SOLVED
    if not varied["mean"]:
        return NOTHING
    return LITTLE if varied["mean"] < FEW or groups["headline_varied"] == 0 else CAN_LEARN


class Baseline(Result):
    """An untrained model's scores, as `kit.evaluate` returns them for a recipe."""

    def _blocks(self) -> Sequence[Block]:
        first, *rest = self._sentences()
        style = {CAN_LEARN: "bold green", NOTHING: "bold red"}.get(self.verdict, "bold yellow")
        return [self._replies_table(), self._groups_table(), Note(first, style), *rest]

    def _replies_table(self) -> Table:
        record = self.record
        rows = [(name, level_text(level)) for name, level in record["metrics"].items()]
        for name, level in record["overall"].items():
            if name in MEASURES:
                rows.append((label_of(name, record["pass_at"]), level_text(level)))
        how = f"temperature {record['temperature']:g}" if record["temperature"] else "greedy"
        return Table([f"{record['n']:,} held-out prompts, {how}", "mean (95% interval)"], rows)

    def _groups_table(self) -> Table:
        record, groups = self.record, self.record["groups"]
        rows = [(f"{how} solved", level_text(level, ".0%")) for how, level in (record["solved"] or {}).items()]
        rows += [
            (f"pass@{k}", level_text(v, ".0%")) for k, v in record["pass_at_k"].items() if k != str(record["pass_at"])
        ]
        rows.append(("total reward varies", level_text(groups["varied"], ".0%")))
        by_reward = groups["varied_by_reward"].items()
        rows += [(f"{name} varies", number(share, ".0%")) for name, share in by_reward if PART not in name]
        title = f"{groups['size']} samples of each, temperature {groups['temperature']:g}"
        return Table([title, "share of prompts (95% interval)"], rows)

    def _sentences(self) -> list[str]:
        record, groups = self.record, self.record["groups"]
        sentences = [
            f"{self.verdict.capitalize()}: {self._reason()}",
            self._meaning_of_solved(),
            *self._about_the_agent(),
        ]
        all_broke = record.get("broke_agent") == {"now": record["n"]}  # which leaves no range to be the worst of
        if record["left_out"] and self.verdict != NO_VERDICT and not all_broke:
            sentences.append(
                f"Left out of the first table's {self._headline}: a reward failed or abstained "
                f"({record['left_out']:,} of {record['n']:,} prompts). A judge that compares scores only groups."
            )
        if groups["failures"]:
            sentences.append(f"There were {groups['failures']:,} failures. The first: {groups['first_failure']}")
        if groups["cut_off"] > 0.5:
            sentences.append(f"{groups['cut_off']:.0%} of samples were truncated. {TRUNCATED_REMEDY}")
        sentences += [f"Left out: {reason} ({count:,})." for reason, count in record["dropped"].items()]
        return sentences + record["warnings"]

    @property
    def _headline(self) -> str:
        return self.record["metric"] or label_of(self.record["headline"])

    def _reason(self) -> str:
        record, varied = self.record, self.record["groups"]["varied"]
        if self.verdict == NO_VERDICT:
            return (
                f"{record['n'] - varied['n']:,} of {record['n']:,} groups have no scores to compare, because the "
                f"rewards failed or abstained on them or the {self._player} broke."
            )
        if self.verdict == SOLVED:
            share = record["solved"]["always"]["mean"]
            return (
                f"every sample is right on {share:.0%} of the prompts. Give harder ones in data.source, or use a "
                "smaller model."
            )
        if self.verdict == NOTHING:
            return f"in each of {varied['n']:,} groups, every sample got the same reward. {record['remedy']}"
        signal = f"the rewards differ within {varied['mean']:.0%} of {varied['n']:,} groups"
        if self.verdict == CAN_LEARN:
            return f"{signal}, and GRPO learns from those."
        if record["groups"]["headline_varied"] == 0:
            return (
                f"{signal}, but {self._headline} does in none, so at first GRPO teaches only the other rewards. "
                f"{record['remedy']}"
            )
        return f"{signal}, and the others teach nothing. {record['remedy']}"

    def _meaning_of_solved(self) -> str:
        record = self.record
        if record["solved"] and record["metric"]:
            return f"A sample is solved when {record['metric']} is 1. GRPO learns from partial credit too."
        if record["solved"]:
            return "A sample is solved when its answer is right, in the format that was asked for."
        return "Nothing says when a prompt is solved. For that and pass@k, set eval.metric to a reward whose top is 1."
