"""From the replies before and after training to eval.json and its verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kit.evaluation.intervals import paired_interval
from kit.rewards.scoring import mean
from kit.support.display import Block, Note, Shown, Table, number

Reply = dict[str, Any]
Change = dict[str, Any]
UNSURE = "too few prompts to tell"
_MEASURES = ("reward", "strict_accuracy", "lenient_accuracy", "pass_at_k", "length", "cut_off")


def headline_of(reply: Reply) -> str:
    """Total reward can rise while the answers get worse, so a task with answers is judged by them."""
    return "strict_accuracy" if "strict_accuracy" in reply else "reward"


def compare_replies(stages: Mapping[str, Sequence[Reply]]) -> dict[str, Any]:
    """`stages` has "before" and "after", and perhaps "warm_start": replies to the same prompts."""
    first = stages["before"][0]
    metrics = {name: _change(stages, lambda reply, name=name: reply["rewards"].get(name)) for name in first["rewards"]}  # type: ignore[misc]
    overall = {name: _change(stages, lambda reply, name=name: reply[name]) for name in _MEASURES if name in first}  # type: ignore[misc]
    headline = headline_of(first)
    return {
        "n": len(stages["before"]),
        "verdict": _verdict(overall[headline]),
        "headline": headline,
        "metrics": metrics,
        "overall": overall,
    }


def _change(stages: Mapping[str, Sequence[Reply]], value: Callable[[Reply], float | None]) -> Change:
    """Over the prompts that have a score at every stage."""
    rows = [row for row in zip(*(map(value, replies) for replies in stages.values()), strict=True) if None not in row]
    columns = {stage: [float(row[i] or 0) for row in rows] for i, stage in enumerate(stages)}

    def gain(start: str, end: str) -> Change:
        if not rows:
            return dict.fromkeys(["gain", "gain_low", "gain_high"])
        low, high = paired_interval(columns[start], columns[end])
        return {"gain": (sum(columns[end]) - sum(columns[start])) / len(rows), "gain_low": low, "gain_high": high}

    change: Change = {stage: mean(values) for stage, values in columns.items()} | gain("before", "after")
    if "warm_start" in stages:
        change["stages"] = {"warm_start": gain("before", "warm_start"), "grpo": gain("warm_start", "after")}
    return change | {"n": len(rows)}


def _verdict(change: Change) -> str:
    if change["gain"] is None:
        return UNSURE
    return "better" if change["gain_low"] > 0 else "worse" if change["gain_high"] < 0 else UNSURE


def gain_text(change: Change) -> str:
    if change["gain"] is None:
        return "-"
    return f"{change['gain']:+.3f} ({change['gain_low']:+.3f} to {change['gain_high']:+.3f})"


@dataclass(frozen=True)
class Evaluation(Shown):
    record: Mapping[str, Any]
    """As in eval.json."""

    @property
    def verdict(self) -> str:
        return self.record["verdict"]

    def as_json(self) -> Mapping[str, Any]:
        return self.record

    def _sentences(self) -> list[str]:
        overall, headline = self.record["overall"], self.record["headline"]
        change = overall[headline]
        sentences = [
            f"{self.verdict.capitalize()}: on {self.record['n']} held-out prompts, {self._label(headline)} went "
            f"from {number(change['before'])} to {number(change['after'])}, a gain of {gain_text(change)}."
        ]
        if headline == "strict_accuracy":
            lenient = overall["lenient_accuracy"]
            if self.verdict == "better" and lenient["gain"] < change["gain"] / 2:
                sentences.append(f"Most of that is form: with the format ignored, the gain is {gain_text(lenient)}.")
            if self.verdict != "better" and _verdict(overall["reward"]) == "better":
                sentences.append("Total reward did rise, but the answers do not show it.")
        sentences += [f"Left out: {reason} ({count:,})." for reason, count in self.record.get("dropped", {}).items()]
        return sentences

    def _table(self) -> Table:
        changes = [*self.record["metrics"].items(), *((self._label(n), c) for n, c in self.record["overall"].items())]
        is_staged = "stages" in changes[0][1]
        stages = ["before", "warm_start", "after"] if is_staged else ["before", "after"]
        header = ["", *(stage.replace("_", " ") for stage in stages), "gain (95% interval)"]
        rows = [[name, *(number(change[stage]) for stage in stages), gain_text(change)] for name, change in changes]
        if is_staged:
            header += ["of which GRPO"]
            rows = [[*row, gain_text(change["stages"]["grpo"])] for row, (_, change) in zip(rows, changes, strict=True)]
        return Table(header, rows)

    def _label(self, name: str) -> str:
        special = {
            "reward": "total reward",
            "pass_at_k": f"pass@{self.record.get('pass_at')}",
            "length": "length in tokens",
            "cut_off": "truncated",
        }
        return special.get(name, name.replace("_", " "))

    def _blocks(self) -> Sequence[Block]:
        first, *rest = self._sentences()
        style = {"better": "bold green", "worse": "bold red"}.get(self.verdict, "bold yellow")
        return [self._table(), Note(first, style), *rest]
