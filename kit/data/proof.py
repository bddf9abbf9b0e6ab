"""Proving the rewards on the rows: a row's gold earns full marks, and wrong replies do not."""

import itertools
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kit.core.episodes import ROUNDING, Row
from kit.data.proof_subjects import Subject, subjects_of
from kit.data.reply_forms import Writer, form_of, wrong_answer
from kit.recipe import Bundle, Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rewards.base import Batch
from kit.rewards.builtin.matching import FROM_1
from kit.rewards.calling import columns_needed
from kit.rewards.scoring import HUNG, Scored, Scorer, score_named
from kit.support.errors import KitError
from kit.support.text import quoted

UNSCORED = "the reward cannot score it"
GOLD_FAILS = "its gold does not earn full marks"
IDLE_PASSES = "a reply that does nothing earns full marks"
SILENCE_WINS = "an empty reply earns as much as the gold"
OTHERS_PASS = "other rows' golds earn full marks"
ABSTAINS = "the reward abstains on every wrong reply"
_CAUSES = {
    UNSCORED: "Check that the row has what the reward needs.",
    GOLD_FAILS: "The gold or the tests may be wrong, or come from the wrong column: see data.answer, data.good_reply.",
    IDLE_PASSES: "The tests may never run or check nothing, or the gold query may find nothing.",
    SILENCE_WINS: "The comparison may be missing, or the wrong way round, as in `completion in answer`.",
    OTHERS_PASS: "The reward may not compare the reply with this row's gold.",
    ABSTAINS: "None takes the group's mean, so right never beats wrong. Is a `return 0.0` missing?",
}
_PILOT = 8  # rows, on which the way to write a reply is chosen
_OTHERS = 8  # other rows' golds, since one may be right by chance
_ROWS_FOR_OTHERS = 200
_FURTHER = 16  # times as many rows are proved once one has failed
_MANY = 0.25
_WAYS_TO_SAY_NONE = 2
_QUIET_SECONDS = 3
_BARE: list[Writer] = [lambda _, answer: answer, lambda _, answer: f"<answer>{answer}</answer>"]


class Fault(NamedTuple):
    reason: str
    reward: str
    evidence: str


@dataclass(frozen=True)
class Proof:
    dropped: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each reason, the places of the rows to drop, among those that were read."""
    tried: int = 0
    warnings: Sequence[str] = ()
    error: str | None = None
    """Why training should not begin."""


Prover = Callable[[Callable[[int], Row], Sequence[int]], Proof]
"""From the row at each place, and the places in the order in which to try them."""


def prove(recipe: Recipe, chat: ChatFormat, row_at: Callable[[int], Row], places: Sequence[int]) -> Proof:
    """Try the rewards on the first of the rows. How many depends on the kind of reward, and never on the clock."""
    pilot = [row_at(i) for i in places[:_PILOT]]
    if not (pilot and recipe.data.prove and (subjects := subjects_of(recipe, pilot))):
        return Proof()
    trials = [_Trial(subject, recipe, chat, row_at, places) for subject in subjects]
    asked = recipe.data.prove
    count = min(subject.rows for subject in subjects) if asked is True else asked
    faults = _faults(trials, places[:count])
    if asked is True and 0 < len(faults) <= _MANY * count:
        count *= _FURTHER
        faults = _faults(trials, places[:count])
    tried, warnings = min(count, len(places)), [trial.problem for trial in trials if trial.problem]
    if not any(trial.verdicts(()) for trial in trials):
        return Proof(warnings=[*warnings, *(trial.doubt for trial in trials if trial.doubt)])
    if not faults:
        return Proof({}, tried, warnings)

    dropped: dict[str, list[int]] = {}
    for place, fault in sorted(faults.items()):
        dropped.setdefault(fault.reason, []).append(place)
    # If choices count from 1, the golds that do not fail are all off by one.
    is_shifted = any(FROM_1 in fault.evidence for fault in faults.values()) and not any(
        str(row_at(i).get("answer")) == "0" for i in places[:count]
    )
    summaries = []
    for reason, failed in sorted(dropped.items(), key=lambda each: -len(each[1])):
        fault, question = faults[failed[0]], row_at(failed[0])["prompt"][-1]["content"]
        summaries.append(
            f"{fault.reward} fails its proof on {len(failed):,} of {tried:,} rows: {reason}. "
            f"For {quoted(str(question), 90)}, {fault.evidence}. {_CAUSES[reason]}"
        )
    keep = "To keep such rows, set data.prove=False."
    rest = [f"{len(places) - tried:,} rows were not tried. To try all, set data.prove={len(places)}."]
    warnings += rest * (tried < len(places))
    if len(faults) <= max(_MANY * tried, 1) and len(faults) < tried and not is_shifted:
        return Proof(dropped, tried, [*(f"{each} They were dropped. {keep}" for each in summaries), *warnings])
    return Proof(dropped if len(faults) < tried else {}, tried, warnings, f"{' '.join(summaries)} {keep}")


def _faults(trials: Sequence["_Trial"], places: Sequence[int]) -> dict[int, Fault]:
    """The rows that fail. In a mix of tasks, a row that one reward is proved on need not suit the others."""
    verdicts = [trial.verdicts(places) for trial in trials]
    proved = {place for each in verdicts for place, fault in each.items() if fault is None}
    return {
        place: fault
        for trial, each in reversed(list(zip(trials, verdicts, strict=True)))
        for place, fault in each.items()
        if fault and (place not in proved or (trial.subject.is_built_in and fault.reason == IDLE_PASSES))
    }


class _Tried(NamedTuple):
    text: str
    score: float | None
    failure: str | None


class _Replies(NamedTuple):
    """A row's scored replies. `good` is empty where the row has no gold or reference solution."""

    good: list[_Tried]
    idle: list[_Tried]
    others: list[_Tried]


class _Trial:
    """One reward's proof."""

    def __init__(
        self, subject: Subject, recipe: Recipe, chat: ChatFormat, row_at: Callable[[int], Row], places: Sequence[int]
    ) -> None:
        self.subject, self.problem, self.doubt = subject, "", ""
        self._recipe, self._chat, self._row_at, self._places = recipe, chat, row_at, places
        self._scorer = Scorer(Bundle([subject.member]), recipe.grpo.reward_timeout)
        self._is_only = sum(member.weight > 0 for member in recipe.rewards if columns_needed(member.function)) == 1
        self._verdicts: dict[int, Fault | None] = {}
        self._answers: list[str] = []
        self._write, self._done, self._reported_at = _BARE[0], 0, time.monotonic()

    def verdicts(self, places: Sequence[int]) -> dict[int, Fault | None]:
        """Each row's fault, or None where it is proved. A row of which nothing can be said is left out."""
        size = max(self.subject.rows // 8, _PILOT)
        try:
            if places and not (self._done or self.problem):
                self._begin(places[:_PILOT])
            while self._done < len(places) and not self.problem and (not self._done or self._is_promising()):
                self._judge(chunk := places[self._done : self._done + size])
                self._done += len(chunk)
                if time.monotonic() - self._reported_at > _QUIET_SECONDS:
                    print(f"Proving {self.subject.name}: {self._done:,} of {len(places):,} rows...", file=sys.stderr)
                    self._reported_at = time.monotonic()
        except KitError as error:
            self.problem = f"{self.subject.name} was not proved on the rows: {error}"
        return {} if self.problem else self._trusted()

    def _is_promising(self) -> bool:
        return self.subject.is_built_in or None in self._verdicts.values() or bool(self._trusted())

    def _trusted(self) -> dict[int, Fault | None]:
        """The verdicts that count. A user's reward is doubted only on evidence that the reply is what it wants."""
        subject, verdicts = self.subject, self._verdicts
        if subject.is_built_in:
            return verdicts
        failed = {reason: [place for place, f in verdicts.items() if f and f.reason == reason] for reason in _CAUSES}
        excused: set[int] = set()
        lazy = [*failed[IDLE_PASSES], *failed[SILENCE_WINS]]
        lazy_golds = {subject.answer(self._row_at(i)) for i in lazy}
        if subject.compares and len(lazy_golds) <= _WAYS_TO_SAY_NONE:
            excused.update(lazy)  # where "none" is one of the answers, saying nothing may be right
        if 2 * len(failed[OTHERS_PASS]) <= len(verdicts):
            excused.update(failed[OTHERS_PASS])  # some questions have many right answers
        if not subject.is_declared:  # a list may be one answer, and not a choice of answers
            lost = [*failed[GOLD_FAILS], *failed[UNSCORED]]
            excused.update(i for i in lost if isinstance(self._row_at(i).get("answer"), list))
        verdicts = {place: fault for place, fault in verdicts.items() if place not in excused}
        doubts = [fault for fault in verdicts.values() if fault and fault.reason != ABSTAINS]
        has_worked = len(doubts) < len(verdicts)
        # However the gold should be written, no task pays an empty reply a whole point on every row.
        pays_silence = self._is_only and doubts and not has_worked and len(failed[SILENCE_WINS]) == len(doubts)
        if (
            subject.is_sure
            or pays_silence
            or (has_worked if subject.is_declared else len(doubts) <= _MANY * len(verdicts))
        ):
            self.doubt = ""
            return verdicts
        if doubts and not subject.is_declared and (has_worked or doubts[0].reason == OTHERS_PASS):
            self.doubt = (
                f"{subject.name} may be wrong on {len(doubts):,} of {len(verdicts):,} rows: {doubts[0].reason}, as "
                f"{doubts[0].evidence}. That reply is a guess: give a good one in data.good_reply."
            )
        return {}

    def _begin(self, places: Sequence[int]) -> None:
        """Gather other rows' golds, and choose the first way of writing a gold that earns the most."""
        answers = (self.subject.answer(self._row_at(place)) for place in self._places[:_ROWS_FOR_OTHERS])
        self._answers = [*dict.fromkeys(filter(None, answers))][: _OTHERS + 1]
        rows = [self._row_at(place) for place in places]
        known = [(row, answer) for row in rows if (answer := self.subject.answer(row))]
        if self.subject.is_declared or not known:
            return
        form, best = form_of(self._recipe, rows), -float("inf")
        writers = form.writers
        if self.subject.is_built_in:  # whether it suits the prompt's form is the check's business
            writers = [*writers, *_BARE] if form.is_shown else _BARE
        self._write = writers[0]
        for write in writers if len(writers) > 1 else ():
            scored = self._scored([(row, [_written(write, answer)]) for row, answer in known])
            if (earned := sum(each[0].score or 0 for each in scored)) > best + ROUNDING:
                self._write, best = write, earned
            if self.subject.is_built_in and best > len(known) - ROUNDING:
                return

    def _judge(self, places: Sequence[int]) -> None:
        """A fault counts if it shows again, beside more of the other golds: a noisy score is no evidence."""
        suspects = {}
        for place, replies in zip(places, self._replies(places, 1), strict=True):
            if self._fault(replies):
                suspects[place] = replies.good
            elif any(each.score is not None for each in replies.good):
                self._verdicts[place] = None
        for (place, good), replies in zip(suspects.items(), self._replies([*suspects], _OTHERS), strict=True):
            if [each.score for each in replies.good] == [each.score for each in good]:
                self._verdicts[place] = self._fault(replies)

    def _fault(self, replies: _Replies) -> Fault | None:
        subject, (good, idle, others) = self.subject, replies

        def fault(reason: str, tried: _Tried, beside: str = "") -> Fault:
            outcome = "gets no score" if tried.score is None else f"earns {tried.score:g}"
            outcome = f"fails: {tried.failure.rstrip('.')}" if tried.failure else outcome
            return Fault(reason, subject.name, f"the reply {quoted(tried.text, 120)} {outcome}{beside}")

        first = (good or idle)[0 if good else -1]
        if first.score is None:
            is_lost = first.failure or (subject.is_built_in and subject.is_alone)
            return fault(UNSCORED, first) if is_lost and (good or subject.is_built_in) else None
        if not (good or subject.is_built_in):
            return None
        top = 1.0 if subject.is_built_in else first.score
        if good and first.score < top - ROUNDING:
            return fault(GOLD_FAILS, first)
        wrong = [*idle, *others]
        if top > 0 and others and all(w.score is None and not w.failure for w in wrong):
            return fault(ABSTAINS, wrong[-1], f", and {quoted(first.text, 120)} earns {top:g}")
        passing = [each for each in wrong if each.score is not None and each.score > top - ROUNDING]
        if not subject.is_built_in and (idle[0].score or 0) > max(top, 1) - ROUNDING:
            return fault(SILENCE_WINS, idle[0], f", and {quoted(first.text, 120)} earns {top:g}")
        if top <= 0 and len(passing) == len(wrong):
            return fault(GOLD_FAILS, first)
        if lazy := next((each for each in idle if each in passing), None):
            return fault(IDLE_PASSES, lazy)
        if subject.compares and others and all(each in passing for each in others):
            return fault(OTHERS_PASS, others[0])
        return None

    def _replies(self, places: Sequence[int], count: int) -> list[_Replies]:
        """Score each row's gold, the replies that do nothing, and `count` other rows' golds."""
        subject, asked = self.subject, []
        count = count if subject.compares or subject.is_declared else 0
        for row in map(self._row_at, places):
            answer = subject.answer(row)
            others = [other for other in self._answers if other != answer][:count]
            if subject.compares and answer and not (others or subject.is_built_in):
                others = [wrong_answer(answer)]
            kinds = [[answer] if answer else [], subject.idle(row), others]
            good, idle, others = ([_written(self._write, each) for each in kind] for kind in kinds)
            asked.append((row, good, ["", *idle], others))
        scored = self._scored([(row, [*good, *idle, *others]) for row, good, idle, others in asked])
        return [
            _Replies(each[: len(good)], each[len(good) : len(good) + len(idle)], each[len(good) + len(idle) :])
            for (_, good, idle, _), each in zip(asked, scored, strict=True)
        ]

    def _scored(self, asked: Sequence[tuple[Row, list[str]]]) -> list[list[_Tried]]:
        """Score each row's replies as one group."""
        if not (texts := [text for _, own in asked for text in own]):
            return []
        ids = None if self.subject.is_built_in else list(map(self._chat.rough_ids, texts))
        results = self._scorer(Batch.of([row for row, own in asked for _ in own], texts, ids))
        tried = map(self._tried, texts, results)
        return [list(itertools.islice(tried, len(own))) for _, own in asked]

    def _tried(self, text: str, scored: Scored) -> _Tried:
        score = score_named(self.subject.measure, scored.scores, scored.failures)
        failure = next(iter(scored.failures.values()), None)
        is_outage = failure and score is None and not scored.faults
        if failure and not self.subject.is_built_in and (is_outage or failure.startswith(HUNG)):
            raise KitError(failure)  # which says nothing of the row
        return _Tried(text, score, failure if score is None else None)


def _written(write: Writer, answer: str) -> str:
    return write("Work it out.\nThen check it.", answer)
