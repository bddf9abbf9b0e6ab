"""From the replies before and after training to eval.json and its verdict."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kit.evaluation.halves import PickedOn, half_of
from kit.evaluation.intervals import paired_interval, span_of
from kit.evaluation.pairs import (
    Paired,
    Stages,
    Weights,
    broke_agent,
    headline_of,
    pair_headline,
    pair_overall,
    pair_reward,
)
from kit.evaluation.retention import Retention
from kit.recipe import Recipe
from kit.recipe.advice import lower_rate
from kit.rewards.measure import metric_of
from kit.rewards.scoring import mean
from kit.runs.folder import RunFolder
from kit.runs.records import RunRecord
from kit.support.display import Block, Note, Shown, Table, number

Change = dict[str, Any]
UNSURE, UNCHANGED, NO_VERDICT = "too few prompts to tell", "no clear change", "no verdict"
MEASURES = ("reward", "strict_accuracy", "lenient_accuracy", "pass_at_k", "length", "cut_off", "turns", "tool_calls")
_MOST_LOST = 0.2  # of the prompts; those that fail are seldom a fair sample
_SMALL = 0.05  # of a score's span
_OTHER_PROMPTS = "For a fair figure, give `kit eval` other prompts with --data."


def compare_replies(
    stages: Stages, metric: str | None = None, weights: Weights | None = None, picked_on: PickedOn = None
) -> dict[str, Any]:
    """Compare the stages "before", "after" and perhaps "warm_start". `metric` names the reward behind the verdict.

    Picked weights are judged on the prompts that had no say in picking them, and get no verdict if there are none.
    """
    if picked_on:
        rest, count = {stage: half_of(each, picking=False) for stage, each in stages.items()}, len(stages["before"])
        if picked_on == "all" or not rest["before"]:
            return compare_replies(stages, metric, weights) | {"verdict": NO_VERDICT, "picked_on": "all"}
        return compare_replies(rest, metric, weights) | {"picked_on": "half", "set_aside": count - len(rest["before"])}
    first, count = stages["before"][0], len(stages["before"])
    names = {name: None for replies in stages.values() for reply in replies for name in reply["rewards"]}
    decisive = pair_headline(stages, metric, weights)
    overall = {name: _change(pair_overall(stages, name, weights)) for name in MEASURES if name in first}
    if metric:
        overall.setdefault(metric, _change(decisive))  # where programs look the headline up
    return {
        "n": count,
        "left_out": count - decisive.size,
        "verdict": _verdict(decisive),
        "headline": metric or headline_of(first),
        "metric": metric,
        "metrics": {name: _change(pair_reward(stages, name)) for name in [*names, *filter(None, [metric])]},
        "overall": overall,
    } | about_the_agent(stages)


def about_the_agent(stages: Stages) -> dict[str, Any]:
    """How many of each stage's replies broke the agent, where there is one."""
    counts = {stage: sum(map(broke_agent, replies)) for stage, replies in stages.items()}
    return {"broke_agent": counts} if "broke_agent" in next(iter(stages.values()))[0] else {}


def evaluation_record(stages: Stages, recipe: Recipe, picked_on: PickedOn) -> dict[str, Any]:
    """`compare_replies` by a recipe's metric and weights, with how the replies were sampled."""
    weights = {name: weight for name, _, weight in recipe.rewards}
    sampling = recipe.eval.model_dump(include={"temperature", "pass_at"})
    return compare_replies(stages, metric_of(recipe), weights, picked_on) | sampling


def gain_of(paired: Paired, start: str = "before", end: str = "after") -> Change:
    if not paired.size:
        return dict.fromkeys(["gain", "gain_low", "gain_high"])
    return bounded_gain(paired, [start], [end], lambda old, new: paired_interval(old[0], new[0]))


def bounded_gain(
    paired: Paired,
    starts: Sequence[str],
    ends: Sequence[str],
    interval: Callable[[list[list[float]], list[list[float]]], tuple[float, float]],
) -> Change:
    """The gain on the scored prompts, with an interval that holds however the unscored ones would have come out."""

    def rows(scores: Mapping[str, list[float]], stages: Sequence[str]) -> list[list[float]]:
        return [scores[stage] for stage in stages]

    gain = float(np.mean(rows(paired.scores, ends)) - np.mean(rows(paired.scores, starts)))
    worst_and_best = [(paired.high, paired.low), (paired.low, paired.high)][: 2 if paired.lost else 1]
    limits = [limit for old, new in worst_and_best for limit in interval(rows(old, starts), rows(new, ends))]
    return {"gain": gain, "gain_low": min(gain, *limits), "gain_high": max(gain, *limits)}


def is_fair(paired: Paired) -> bool:
    return paired.size > 0 and paired.lost <= _MOST_LOST * (paired.size + paired.lost)


def _change(paired: Paired) -> Change:
    change: Change = {stage: mean(scores) for stage, scores in paired.scores.items()} | gain_of(paired)
    if "warm_start" in paired.scores:
        change["stages"] = {"warm_start": gain_of(paired, end="warm_start"), "grpo": gain_of(paired, "warm_start")}
    return change | {"n": paired.size}


def _verdict(paired: Paired) -> str:
    if not is_fair(paired):
        return NO_VERDICT
    verdict = _finding(paired)
    if verdict == UNSURE and _finding(Paired(paired.scores, paired.scores, paired.scores)) != UNSURE:
        return NO_VERDICT  # the unscored prompts are all that is in the way
    return verdict


def _finding(paired: Paired) -> str:
    gain = gain_of(paired)
    if _rose(gain):
        return "better"
    if gain["gain_high"] < 0:
        return "worse"
    small = _SMALL * span_of([*paired.scores["before"], *paired.scores["after"]])
    return UNCHANGED if max(gain["gain_high"], -gain["gain_low"]) <= small else UNSURE


def _rose(change: Change) -> bool:
    return change["gain"] is not None and change["gain_low"] > 0


def _whose_gain(change: Change, is_all_scored: bool) -> str:
    """The end of a verdict's sentence, where GRPO cannot be shown to have added to a warm start."""
    if "stages" not in change or _rose(change["stages"]["grpo"]):
        return ""
    warm_start, grpo = change["stages"]["warm_start"], change["stages"]["grpo"]
    if grpo["gain_high"] <= 0 or (is_all_scored and (_rose(warm_start) or grpo["gain"] <= 0)):
        return f"; but the warm start made that gain, and GRPO's own is {gain_text(grpo)}"
    return f"; the warm start may have made that gain, since GRPO's own is {gain_text(grpo)}"


def _at_most(bound: float) -> str:
    """Format an upper bound, rounded up so that it is still one."""
    return f"{math.ceil(abs(bound) * 10_000) / 10_000:.4f}"


def gain_text(change: Change) -> str:
    if change["gain"] is None:
        return "-"
    return f"{change['gain']:+.3f} ({change['gain_low']:+.3f} to {change['gain_high']:+.3f})"


def label_of(measure: str, pass_at: int | None = None) -> str:
    special = {
        "reward": "total reward",
        "pass_at_k": f"pass@{pass_at}",
        "length": "length in tokens",
        "cut_off": "truncated",
    }
    return special.get(measure, measure.replace("_", " "))


def about_the_run(info: RunRecord, is_result: bool = True) -> dict[str, Any]:
    """From run.json, what a reader of its evaluation must know. `is_result`: its own weights on its own prompts."""
    record: dict[str, Any] = {}
    if info.data.same_game:
        record["same_game"] = True
    if info.parent:
        record["parent"] = info.parent.model_dump(include={"run", "step", "warnings"})
    if is_result and info.picked:
        record["picked"] = info.picked.as_json() | {"steps": info.recipe.grpo.steps or info.picked.last_step}
        record["picked"] |= {"hours": hours} if (hours := info.recipe.grpo.hours) else {}
    return record


def about_the_rate(run: RunFolder) -> dict[str, Any]:
    """GRPO's mean rate after a warm start, from which to name a lower one if GRPO undid it."""
    if not run.warm_start_weights.exists():
        return {}
    return {"mean_learning_rate": mean(line.get("learning_rate") or None for line in run.metrics())}


def _about_picking(picked: Mapping[str, Any]) -> list[str]:
    sentences = []
    if picked["stalled"] and picked["last_step"] < picked["steps"]:
        planned = f"{'about ' * ('hours' in picked)}{picked['steps']:,}"
        sentences.append(
            f"Training ended at step {picked['last_step']:,} of {planned}, since the held-out score had "
            "stopped rising (eval.patience)."
        )
    if picked["evaluations"] > 1:
        sentences.append(f"The result is step {picked['step']:,}, picked as the best of {picked['evaluations']:,}.")
    elif picked["step"] != picked["last_step"]:
        sentences.append(f"The result is step {picked['step']:,}, the only one that was evaluated.")
    return sentences


@dataclass(frozen=True)
class Result(Shown):
    """A record that holds a verdict."""

    record: Mapping[str, Any]

    @property
    def verdict(self) -> str:
        return self.record["verdict"]

    def as_json(self) -> Mapping[str, Any]:
        return self.record

    @property
    def _player(self) -> str:
        return "agent" if "broke_agent" in self.record else "environment"

    @property
    def _always_broke(self) -> bool:
        counts = self.record.get("broke_agent", {})
        return self.verdict == NO_VERDICT and len(counts) > 1 and set(counts.values()) == {self.record["n"]}

    def _about_the_agent(self) -> list[str]:
        if self._always_broke or not any((counts := self.record.get("broke_agent", {})).values()):
            return []
        when = {"now": "", "warm_start": " after the warm start", "before": " before", "after": " after"}
        times = ", ".join(f"{count:,} of {self.record['n']:,}{when[stage]}" for stage, count in counts.items())
        return [f"Episodes in which the agent raised or timed out on a reply count as the worst score: {times}."]


class Evaluation(Result):
    """A run's evaluation, with the record that eval.json holds."""

    @property
    def _retention(self) -> Retention | None:
        return Retention(self.record["retention"]) if "retention" in self.record else None

    def _sentences(self) -> list[str]:
        return self._about_the_task() + (self._retention.sentences() if self._retention else [])

    def _about_the_task(self) -> list[str]:
        sentences = self._refusal() if self.verdict == NO_VERDICT else self._findings()
        sentences += self._about_a_loss_to_grpo() + self._about_the_agent()
        if self.record.get("same_game"):
            sentences.append(
                "This verdict is on new plays of the same game, and not on new tasks: held-out episodes may open "
                "just as those in training did."
            )
        if picked := self.record.get("picked"):
            sentences += _about_picking(picked)
        if count := self.record.get("set_aside"):
            sentences.append(f"Another {count:,} held-out prompts are kept for picking weights, and take no part.")
        if parent := self.record.get("parent"):  # by its name alone, since a model card may be published
            start = f"step {parent['step']:,} of {Path(parent['run']).name}"
            sentences += [f'"Before" is {start}, from which this run started, and not the base model.']
            sentences += parent["warnings"]
        sentences += [f"Left out: {reason} ({count:,})." for reason, count in self.record.get("dropped", {}).items()]
        return sentences + self.record.get("warnings", [])

    def _refusal(self) -> list[str]:
        record = self.record
        if record.get("picked_on") == "all":
            return ["No verdict: these weights were picked on these same held-out prompts.", _OTHER_PROMPTS]
        if not record["metrics"]:
            return ["No verdict: no reward says what a good reply is. Give `kit eval` a --recipe that has one."]
        if self._always_broke:
            return ["No verdict: the agent raised or timed out on every held-out prompt. events.jsonl says why."]
        if record.get("may_have_trained_on"):
            return ["No verdict: these may not be new prompts. For one, leave out --data, or train the run again."]
        return [
            f"No verdict: {record['left_out']:,} of {record['n']:,} held-out prompts were left out, because a reward "
            f"failed or abstained on them or the {self._player} broke, and the result may turn on how they would "
            "have come out.",
            "Fix that, and run `kit eval`. A run's events.jsonl has each failure.",
        ]

    @property
    def _decisive(self) -> tuple[str, Change]:
        """The name of the score that the verdict rests on, and its change."""
        if metric := self.record.get("metric"):
            return metric, self.record["metrics"][metric]
        return self._label(self.record["headline"]), self.record["overall"][self.record["headline"]]

    def _about_a_loss_to_grpo(self) -> list[str]:
        """A verdict compares the two ends, so any verdict can hide a fall from the warm start."""
        name, change = self._decisive
        if "stages" not in change or (grpo := change["stages"]["grpo"])["gain"] is None or grpo["gain_high"] >= 0:
            return []
        slow_down = lower_rate(self.record.get("mean_learning_rate"), known_as="this run's mean rate")
        return [
            f"GRPO made the model worse: {name} fell from {number(change['warm_start'])} after the warm start to "
            f"{number(change['after'])}, and GRPO's own gain is {gain_text(grpo)}.",
            "The warm start's weights are the better ones: to use them, add `--checkpoint warm_start` to `kit export`, "
            "`kit chat` or `kit eval`.",
            f"To train again at a lower rate, {slow_down}.",
        ]

    def _findings(self) -> list[str]:
        overall, headline = self.record["overall"], self.record["headline"]
        metric, is_better = self.record.get("metric"), self.verdict == "better"
        name, change = self._decisive
        sentences = [
            f"{self.verdict.capitalize()}: on {change['n']} held-out prompts, {name} went "
            f"from {number(change['before'])} to {number(change['after'])}, a gain of {gain_text(change)}"
            f"{_whose_gain(change, not self.record.get('left_out')) if is_better else ''}."
        ]
        if self.verdict == UNCHANGED:
            gain, loss = _at_most(change["gain_high"]), _at_most(change["gain_low"])
            sentences.append(f"Any gain is under {gain}, and any loss under {loss}.")
        if left_out := self.record.get("left_out"):
            sentences.append(f"Left out: a reward failed or abstained ({left_out:,} of {self.record['n']:,} prompts).")
        if headline == "strict_accuracy" and not metric:
            lenient = overall["lenient_accuracy"]
            if is_better and lenient["gain"] is not None and lenient["gain"] < change["gain"] / 2:
                sentences.append(f"Most of that is form: with the format ignored, the gain is {gain_text(lenient)}.")
        if not is_better and _rose(overall["reward"]):
            measure = f"{metric} does" if metric else "the answers do"
            sentences.append(f"Total reward did rise, but {measure} not show it.")
        return sentences

    def _table(self) -> Table:
        overall = [(self._label(name), change) for name, change in self.record["overall"].items() if name in MEASURES]
        changes = [*self.record["metrics"].items(), *overall]
        is_staged = "stages" in changes[0][1]
        stages = ["before", "warm_start", "after"] if is_staged else ["before", "after"]
        header = ["", *(stage.replace("_", " ") for stage in stages), "gain (95% interval)"]
        rows = [[name, *(number(change[stage]) for stage in stages), gain_text(change)] for name, change in changes]
        if is_staged:
            header += ["of which GRPO"]
            rows = [[*row, gain_text(change["stages"]["grpo"])] for row, (_, change) in zip(rows, changes, strict=True)]
        return Table(header, rows)

    def _label(self, name: str) -> str:
        return label_of(name, self.record.get("pass_at"))

    def _blocks(self) -> Sequence[Block]:
        first, *rest = self._about_the_task()
        style = {"better": "bold green", "worse": "bold red"}.get(self.verdict, "bold yellow")
        return [self._table(), Note(first, style), *rest, *(self._retention._blocks() if self._retention else [])]
