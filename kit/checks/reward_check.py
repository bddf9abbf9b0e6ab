"""Trying the rewards on good replies and on junk. An error needs a reply that is known to be good."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence

from kit.checks import probe_replies
from kit.checks.findings import PENALTIES, Finding, Level, quoted, warning
from kit.checks.probe import Probe, Tried
from kit.core.episodes import ROUNDING, Row
from kit.data import reply_forms
from kit.recipe import Bundle, Recipe
from kit.recipe.bundle import Member
from kit.rendering.chat_format import ChatFormat
from kit.rewards.base import PART, Reward
from kit.rewards.calling import built_ins, columns_needed, is_built_in, parts_of
from kit.support.errors import did_you_mean

ByRow = list[list[Tried]]
_SAY_WHAT_IS_GOOD = "The check could not build a good reply: give one in data.good_reply."
_HEDGE, _PADDED = "many answers at once", "the ideal reply with padding"


class RewardCheck:
    def __init__(self, recipe: Recipe, members: Sequence[Member], rows: list[Row], chat: ChatFormat) -> None:
        """`members` are the recipe's rewards that need no model."""
        bundle = Bundle(members)
        self._recipe, self._bundle, self._is_partial = recipe, bundle, len(members) < len(recipe.rewards.functions)
        self._names = {ours.name: theirs.name for ours, theirs in zip(bundle, members, strict=True)}
        self._probe = probe = Probe(bundle, chat, recipe.grpo.reward_timeout)
        self._form = form = reply_forms.form_of(recipe, rows)
        self._wants_final = any(reward.gold == "final" for reward in built_ins(bundle.functions))
        self._is_declared = any(reply_forms.declared_good(recipe, row) for row in rows)
        if self._is_declared:
            rows = [row for row in rows if reply_forms.declared_good(recipe, row)]

        for text in (self._good(rows[0], self._answer(rows[0]))[0], ""):
            probe.score(rows[0], [text])
        self._is_brief = probe.is_slow
        self._rows = rows[:1] if self._is_brief else rows
        self._ideal = self._each_row(self._good)
        self._wrong = self._each_row(
            lambda _, answer: self._fewer(probe_replies.ideal(form, reply_forms.wrong_answer(answer)))
        )
        junk = [probe_replies.junk(form, row, self._answer(row)) for row in self._rows]
        self._junk = {
            kind: [probe.score(row, [own[kind]]) for row, own in zip(self._rows, junk, strict=True)] for kind in junk[0]
        }
        probe.require_columns(rows[0])

    def findings(self) -> Iterator[Finding]:
        is_unsaid = not (self._form.is_shown or self._recipe.agent)  # an agent writes its own prompts
        if self._form.layout and is_unsaid:
            tags = " ".join(self._form.layout.markers)
            yield warning(f"The prompt never shows {tags}. Use a bundle, or show them in data.system.")
        elif is_unsaid and self._wants_final and not self._accepts_bare():
            yield warning("The prompt never says to put the answer in <answer>, \\boxed{} or after ####.")
        for member in self._bundle:
            yield from self._one_reward(member)
        yield from self._in_total()
        yield from self._unknown_part()

    def _unknown_part(self) -> Iterator[Finding]:
        metric = self._recipe.eval.metric or ""
        seen = {name for each in self._ideal for tried in each for name in tried.scored.scores}
        parts = {name for name in seen if name.startswith(metric.partition(PART)[0] + PART)}
        if PART in metric and parts and metric not in parts:
            yield warning(f"eval.metric names {metric!r}, which was not returned. {did_you_mean(metric, parts)}")

    def _one_reward(self, member: Member) -> Iterator[Finding]:
        name, shown_as, probe = member.name, self._names[member.name], self._probe
        if all(name in tried.scored.failures for each in self._ideal for tried in each):
            reason = self._ideal[0][0].scored.failures[name]
            is_sure = self._is_known_to(member) or (probe.always_fails(name) and self._is_laid_out())
            advice = "" if is_sure else f". {_SAY_WHAT_IS_GOOD}"
            message = f"fails on every ideal reply: {reason}{advice}"
            yield Finding("error" if is_sure else "warning", shown_as, message, disproved_above=-float("inf"))
            return
        if failure := next((each for each in probe.failures.get(name, []) if not _scores_failures(member)), None):
            yield Finding("warning", shown_as, f"fails on {quoted(failure[0])}, which will rank last: {failure[1]}")
        best = probe.best(self._ideal, name)
        if best <= 0:
            yield from self._earns_nothing(member, best)
            return
        if rewarded := self._as_good(name):
            shown = "; ".join(f"{kind}, {quoted(probe.top(tried[0], name).text)}" for kind, tried in rewarded.items())
            message = f"scores junk as high as the ideal reply: {shown}."
            yield Finding("warning", shown_as, message, by_design=is_built_in(member.function))
        if self._reads_the_answer(name):
            yield from self._length_bias(name)
        if not (is_built_in(member.function) or self._is_brief or self._is_declared) and self._is_numeric():
            yield from self._spellings(name)

    def _earns_nothing(self, member: Member, best: float) -> Iterator[Finding]:
        name, shown_as, example = member.name, self._names[member.name], quoted(self._ideal[0][0].text)
        if not is_built_in(member.function) and self._probe.best(self._each_row(self._on_one_line), name) > 0:
            message = (
                "rewards the ideal reply on one line, but not when it spans lines, as real replies do. "
                "Its pattern does not cross line ends: add re.DOTALL."
            )
            yield Finding("error", shown_as, message, disproved_above=0)
        elif not self._is_a_penalty(member):
            if self._is_declared:
                level: Level = "error" if shown_as == self._recipe.eval.metric else "warning"
                yield Finding(level, shown_as, f"gives nothing for data.good_reply, such as {example}.")
            else:
                advice = "" if self._is_known_to(member) else f" {_SAY_WHAT_IS_GOOD}"
                message = f"gives nothing for an ideal reply, such as {example}.{advice}"
                yield Finding("warning", shown_as, message, disproved_above=best)

    def _in_total(self) -> Iterator[Finding]:
        probe, winners = self._probe, self._as_good(None)
        if not winners:
            return
        kind = max(winners, key=lambda kind: probe.best(winners[kind], None))
        best, junk = probe.best(self._ideal, None), probe.best(winners[kind], None)
        message = (
            f"Junk earns {junk:.2f} in total, and the ideal reply {best:.2f}, so the model could learn {kind}: "
            f"{quoted(probe.top(winners[kind][0], None).text)}. Fix the rewards above, or make one depend on "
            "another with rewards.gate."
        )
        if self._is_partial:  # a judge may tell them apart
            yield Finding("warning", None, message, disproved_above=junk)
        elif all(self._is_known_to(member) or self._accepts_the_ideal(member) for member in self._bundle):
            yield Finding("error", None, message, disproved_above=None if self._is_declared else junk)
        elif all(probe.best(self._ideal, member.name) > 0 for member in self._bundle):  # else it has been said
            yield Finding("warning", None, f"{message} {_SAY_WHAT_IS_GOOD}", disproved_above=junk)

    # What is known about the ideal reply.

    def _is_known_to(self, member: Member) -> bool:
        """Whether the ideal reply is one that this reward must score well."""
        if self._is_declared:
            return True
        if not is_built_in(member.function) or (self._form.layout and not self._is_laid_out()):
            return False
        return not any(part.needs_an_example for part in built_ins([member.function]))

    def _is_laid_out(self) -> bool:
        """Whether a layout says where all of a reply goes: a declared one, or one that shows a place for the gold."""
        layout = self._form.layout
        return self._form.is_declared or bool(layout and "answer" in layout.tags and "answer" in self._rows[0])

    def _accepts_the_ideal(self, member: Member) -> bool:
        """Whether a reward accepts the ideal reply.

        A score above 0 is not enough: it may be a floor for any well-formed reply, with the rest for a column.
        """
        probe, name = self._probe, member.name
        best = probe.best(self._ideal, name)
        prefers_junk = any(probe.best(tried, name) > best + ROUNDING for tried in self._junk.values())
        is_understood = self._reads_the_answer(name) or (prefers_junk and best > 0) or not _may_read_columns(member)
        return self._is_laid_out() and is_understood and (best > 0 or self._is_a_penalty(member))

    def _is_a_penalty(self, member: Member) -> bool:
        if is_built_in(member.function) and member.name.startswith(PENALTIES):
            return True
        worst = min(self._probe.best(tried, member.name) for tried in self._junk.values())
        return worst < self._probe.best(self._ideal, member.name) == 0

    # The replies.

    def _answer(self, row: Row) -> str:
        known = None if self._wants_final else reply_forms.known_answer(self._recipe, row)
        return known or reply_forms.gold_of(row, self._wants_final)

    def _good(self, row: Row, answer: str) -> list[str]:
        if declared := reply_forms.declared_good(self._recipe, row):
            return [declared]
        return probe_replies.ideal(self._form, answer)

    def _on_one_line(self, row: Row, answer: str) -> list[str]:
        if declared := reply_forms.declared_good(self._recipe, row):
            return probe_replies.flattened(declared)
        if "\n" in answer:
            return [""]
        return self._fewer(probe_replies.on_one_line(self._form, answer), 5)

    def _fewer(self, texts: list[str], most: int = 3) -> list[str]:
        return texts[:most] if self._is_brief else texts

    def _each_row(self, write: Callable[[Row, str], list[str]]) -> ByRow:
        return [self._probe.score(row, write(row, self._answer(row))) for row in self._rows]

    def _as_good(self, name: str | None) -> dict[str, ByRow]:
        """The kinds of junk that score as high as the ideal reply."""
        probe, junk = self._probe, dict(self._junk)
        if self._reads_the_answer(name) and self._can_hedge():  # to a format reward, a hedge is well formed
            junk[_HEDGE] = self._each_row(lambda _, answer: self._fewer(probe_replies.many_answers(self._form, answer)))
        best = probe.best(self._ideal, name)
        found = {kind: tried for kind, tried in junk.items() if probe.best(tried, name) >= best - ROUNDING}
        tops = zip(self._rows, (probe.top(tried, name).text for tried in self._ideal), strict=True)
        padded = [probe.score(row, [f"{text}\n{probe_replies.FILLER}"]) for row, text in tops]
        if probe.best(padded, name) <= best + ROUNDING:
            return found
        # A noisy reward favours either of two equal replies half the time, which is no evidence.
        is_noise = not all(
            probe.is_repeatable(row, each[0], name) for row, each in zip(self._rows, padded, strict=True)
        )
        return found if is_noise else found | {_PADDED: padded}

    # The faults of rewards that read a maths answer.

    def _spellings(self, name: str) -> Iterator[Finding]:
        def earns(gold: str, written: str) -> float:
            tried = self._probe.score(self._rows[0] | {"answer": gold}, probe_replies.ideal(self._form, written))
            return self._probe.best([tried], name)

        full, shown_as = earns("1200", "1200"), self._names[name]
        if earns("-1200", "-1200") < full - ROUNDING:
            yield warning("rewards the answer 1200 but not -1200: it does not know negative numbers.", shown_as)
        missed = [written for written in ("1,200", "1200.0", "$1200") if earns("1200", written) < full - ROUNDING]
        if missed and earns("1200", "1337") < full - ROUNDING:
            yield warning(
                f"marks {' and '.join(missed)} wrong when the gold is 1200. Compare numbers, not strings: "
                "rewards.correctness() does.",
                shown_as,
            )

    def _length_bias(self, name: str) -> Iterator[Finding]:
        ends = (pick(self._wrong[0], key=lambda tried: len(tried.text)) for pick in (min, max))
        short, long = (self._probe.value(tried, name) for tried in ends)
        if long < min(short - ROUNDING, 0):
            yield warning(
                f"scores a wrong answer higher when it is short ({short:.3f}) than when it is long ({long:.3f}), "
                "which teaches giving up early. Are its values for wrong answers swapped?",
                self._names[name],
            )

    def _reads_the_answer(self, name: str | None) -> bool:
        best = self._probe.best(self._ideal, name)
        return "answer" in self._rows[0] and best - self._probe.best(self._wrong, name) > 0.05 * abs(best)

    def _can_hedge(self) -> bool:
        """Whether listing guesses could cheat: it can at short answers, and not at code or JSON."""
        has_own_reply = self._is_declared or reply_forms.known_answer(self._recipe, self._rows[0])
        return not has_own_reply and bool(re.fullmatch(r"[^\n{\[]{1,40}", self._answer(self._rows[0])))

    def _is_numeric(self) -> bool:
        return all("answer" in row and re.fullmatch(r"-?[\d,.]+", self._answer(row)) for row in self._rows)

    def _accepts_bare(self) -> bool:
        return any(r.options.get("bare") or r.options.get("lenient") for r in built_ins(self._bundle.functions))


def _may_read_columns(member: Member) -> bool:
    own = [part for part in parts_of(member.function) if not isinstance(part, Reward)]
    kinds = [parameter.kind for part in own for parameter in inspect.signature(part).parameters.values()]
    return bool(columns_needed(member.function)) or inspect.Parameter.VAR_KEYWORD in kinds


def _scores_failures(member: Member) -> bool:
    return isinstance(member.function, Reward) and member.function.on_failure is not None
