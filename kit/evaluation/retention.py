"""Retention: whether the model still answers general prompts as well as it did before training.

Each prompt scores 1 or 0 before and after. By "answers", 1 is a right reply, however it is worded. By "likelihood",
for rows with no golds or a model that gets too few right, 1 is a reply that holds: it shares words with the one from
before training, or that one is still likely. A truncated reply that has not earned its 1 yet scores None.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kit.evaluation.intervals import paired_interval
from kit.rendering.tags import without_thinking
from kit.rewards.answers.extraction import is_number
from kit.rewards.answers.grading import final_gold, grade
from kit.support.display import Block, Note, Shown, Table
from kit.support.text import shorten

Reply = Mapping[str, Any]
"""A row's `prompt`, and its `pattern` or `answer`, with the reply's `text` and `cut_off`."""
Score = float | None
KEPT, FORGOT, UNSURE = "kept", "forgot", "too few prompts to tell"
MARGINS = {"answers": 0.1, "likelihood": 0.2}  # of the prompts
_LEAST_LOSS = {"answers": 0.0, "likelihood": 1 / 3}  # a short answer may be right, and yet share no word
_ENOUGH_RIGHT = 1 / 3  # with fewer, a loss within the margin could be most of what the model knew
_STILL_LIKELY = math.log(1 / 2)
_SHARED_WORDS = 1 / 4
_COMMON_WORD = 1 / 8  # of the replies
_MOST_CHANGED = 8
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u9fff]+")  # some scripts have no spaces


def rightness(reply: Reply) -> Score:
    """1 for a right reply, and 0 for a wrong one or a row with no gold."""
    text, gold = without_thinking(reply["text"]), reply.get("answer")
    if "pattern" in reply:
        is_right = bool(re.search(reply["pattern"], text))
    else:
        golds = filter(None, map(final_gold, gold if isinstance(gold, list | tuple) else [gold]))
        # A sentence may hold a phrase anywhere. A number or a letter there may be anything.
        phrases = [each for each in golds if len(each) > 1 and not is_number(each)]
        is_right = any(re.search(rf"(?i)(?<!\w){re.escape(each)}(?!\w)", text) for each in phrases)
        is_right = is_right or grade([reply["text"]], [gold], lenient=True) == [1.0]
    return 1.0 if is_right else _miss(reply)


def _miss(reply: Reply) -> Score:
    """A truncated reply might have come good, unless it is one endless number."""
    return None if reply["cut_off"] and not reply["text"].strip().isdecimal() else 0.0


def _words(reply: Reply) -> set[str]:
    return set(_WORD.findall(reply["text"].casefold()))


def _telling_words(replies: Sequence[Reply]) -> list[set[str]]:
    """Each reply's words, less those that many replies have, as all do once a model has one thing to say."""
    words = list(map(_words, replies))
    counts = Counter(word for each in words for word in each)
    return [{word for word in each if counts[word] <= max(_COMMON_WORD * len(replies), 2)} for each in words]


@dataclass(frozen=True)
class Comparison:
    before: Sequence[Reply]
    after: Sequence[Reply]

    @functools.cached_property
    def _was_right(self) -> list[Score]:
        return list(map(rightness, self.before))

    @property
    def measure(self) -> str:
        return "answers" if self._was_right.count(1) >= _ENOUGH_RIGHT * len(self.before) else "likelihood"

    @functools.cached_property
    def _overlaps(self) -> list[float]:
        """For each prompt, the share of the shorter reply's words that the other has too."""
        rows = zip(self.before, self.after, map(_words, self.before), _telling_words(self.after), strict=True)
        return [
            1.0 if old["text"] == new["text"] else len(then & now) / max(min(len(then), len(now)), 1)
            for old, new, then, now in rows
        ]

    @functools.cached_property
    def _pairs(self) -> dict[int, tuple[Score, Score]]:
        """Each prompt's two scores by its place, from the texts alone."""
        if self.measure == "answers":
            graded = [i for i, reply in enumerate(self.after) if "pattern" in reply or final_gold(reply.get("answer"))]
            return {i: (self._was_right[i], rightness(self.after[i])) for i in graded}
        rows = enumerate(zip(self.after, self._overlaps, self._was_right, strict=True))
        return {
            i: (1.0, 1.0 if overlap >= _SHARED_WORDS or (was_right and rightness(new)) else _miss(new))
            for i, (new, overlap, was_right) in rows
        }

    @property
    def needs_more_tokens(self) -> list[int]:
        """The places where only truncation hides whether something was lost."""
        return [i for i, pair in self._pairs.items() if pair == (1, None)]

    @property
    def needs_likelihood(self) -> list[int]:
        return [i for i, (_, new) in self._pairs.items() if not new] if self.measure == "likelihood" else []

    def record(self, log_ratios: Mapping[int, float]) -> dict[str, Any]:
        """`log_ratios` has, for `needs_likelihood`, how much training changed the old reply's log-probability."""
        pairs = self._pairs | {i: (1.0, 1.0) for i, change in log_ratios.items() if change >= _STILL_LIKELY}
        scores, margin = list(pairs.values()), MARGINS[self.measure]
        # A truncated reply never helps a claim: it counts against "kept" in one bound, and "forgot" in the other.
        worst = [(new or 0.0 if old is None else old, new or 0.0) for old, new in scores]
        best = [(old or 0.0, (old or 0.0) if new is None else new) for old, new in scores]
        low, high = paired_interval(*zip(*worst, strict=True))[0], paired_interval(*zip(*best, strict=True))[1]
        before, after = (side.count(1) / len(scores) for side in zip(*scores, strict=True))
        changed = [i for i in pairs if self.before[i]["text"] != self.after[i]["text"]]
        changed.sort(key=lambda i: (pairs[i] != (1, 0), self._overlaps[i]))
        return {
            "verdict": KEPT if low > -margin else FORGOT if high < -_LEAST_LOSS[self.measure] else UNSURE,
            "measure": self.measure,
            "n": len(scores),
            "before": before,
            "after": after,
            "gain": after - before,
            "gain_low": min(low, after - before),
            "gain_high": max(high, after - before) if self.measure == "answers" else min(high, 0.0),
            "margin": margin,
            "cut_off": scores.count((1, None)),
            "changed": [self._change(i, pairs[i] == (1, 0)) for i in changed[:_MOST_CHANGED]],
        }

    def _change(self, place: int, is_lost: bool) -> dict[str, Any]:
        old, new = self.before[place], self.after[place]
        return {"prompt": old["prompt"][-1]["content"], "before": old["text"], "after": new["text"], "lost": is_lost}


def unmeasured(problem: str) -> dict[str, Any]:
    return {"verdict": UNSURE, "n": 0, "problem": problem}


@dataclass(frozen=True)
class Retention(Shown):
    """The `retention` of eval.json."""

    record: Mapping[str, Any]

    def sentences(self) -> list[str]:
        """They quote no prompt or reply, since a model card publishes them."""
        record = self.record
        if problem := record.get("problem"):
            return [f"Forgetting was not measured: {problem}"]
        verdict, margin = record["verdict"], f"{100 * record['margin']:.0f} points"
        prompts = f"{record['n']:,} {'prompts of eval.retain' if record['own_rows'] else 'general prompts'}"
        found = f"right answers went from {record['before']:.0%} to {record['after']:.0%}"
        if record["measure"] == "likelihood":
            found = f"{record['after']:.0%} of its replies from before training still hold"
        found += f" ({100 * record['gain_low']:+.0f} to {100 * record['gain_high']:+.0f} points)"
        first = f"Retention: {verdict}. On {prompts}, {found}"
        if verdict == KEPT:
            return [f"{first}, so any loss is under {margin}."]
        if verdict == FORGOT:
            return [f"{first}.", record["remedy"]]
        way_out = "For a verdict, give more prompts in eval.retain."
        if record["cut_off"] >= record["margin"] / 2 * record["n"]:
            way_out = f"{record['cut_off']:,} replies were truncated before they answered, and count neither way."
        return [f"{first}, which neither shows a loss nor rules out one of {margin}.", way_out]

    def table(self, rows: int | None = None, width: int = 2000) -> Table | None:
        """The replies that changed most."""
        changes = self.record.get("changed", [])[:rows]
        cells = [[shorten(change[key], width) for key in ("prompt", "before", "after")] for change in changes]
        return Table(["replies that changed most", "before", "after"], cells) if cells else None

    def _blocks(self) -> Sequence[Block]:
        first, *rest = self.sentences()
        table = None if self.record["verdict"] == KEPT else self.table(3, 100)
        style = {KEPT: "green", FORGOT: "bold red"}.get(self.record["verdict"], "yellow")
        return [Note(first, style), *rest, *filter(None, [table])]


def remedy(part: str, rate: float | None, has_system_prompt: bool) -> str:
    """What to change after a run forgot. `part` is "warm_start" if it had one, or "grpo"; `rate` is that part's."""
    lower = f"{part}.learning_rate={rate / 10:.1e}, a tenth of this run's" if rate else f"a lower {part}.learning_rate"
    marked = "" if has_system_prompt else ", and a data.system that marks the task"
    doubt = "; if `kit eval --checkpoint warm_start` shows no loss, lower grpo.learning_rate instead"
    return f"To keep more, train again with {lower}{marked}{doubt * (part == 'warm_start')}."
