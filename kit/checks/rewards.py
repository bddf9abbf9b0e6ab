"""The model-free checks: is what the prompt asks for rewarded, and nothing else?"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kit.checks import replies
from kit.checks.findings import Finding
from kit.checks.template import template_findings
from kit.core.episodes import Row
from kit.data.chat import ChatFormat
from kit.data.splits import Prompts
from kit.recipe import Bundle, Recipe
from kit.rewards.answers import grade
from kit.rewards.calling import built_ins, require_columns
from kit.rewards.reward import Batch, Reward
from kit.rewards.scoring import Scored, Scorer, total
from kit.support.errors import UsageError
from kit.support.text import shorten

PENALTIES = ("repetition", "overlong")  # 0 is their full mark
_ROWS = 4
_GOLDS = 300
_MARGIN = 1e-9


class _Tried(NamedTuple):
    text: str
    scored: Scored


def model_free(recipe: Recipe, prompts: Prompts, chat: ChatFormat, positions: int | None) -> list[Finding]:
    """`positions` is the model's longest context, if it is known."""
    require_columns(recipe.rewards, prompts.columns)
    findings = [Finding("warning", None, warning) for warning in prompts.warnings]
    findings += [*_lengths(recipe, prompts, chat, positions), *_golds(recipe, prompts)]
    findings += template_findings(recipe, prompts.first(_ROWS), chat)
    judges = [name for name, function, _ in recipe.rewards if any(r.is_judge for r in built_ins([function]))]
    findings += [Finding("warning", name, "needs its model, so it was not tried.", True) for name in judges]
    rest = {name: (function, weight) for name, function, weight in recipe.rewards if name not in judges}
    if rest:
        findings += _Trial(recipe, Bundle(rest.values()), prompts.first(_ROWS), chat, bool(judges)).findings()
    return findings


class _Trial:
    def __init__(self, recipe: Recipe, bundle: Bundle, rows: list[Row], chat: ChatFormat, is_partial: bool) -> None:
        self._bundle, self._rows, self._chat, self._is_partial = bundle, rows, chat, is_partial
        self._scorer = Scorer(bundle, recipe.grpo.reward_timeout)
        self._form = form = replies.form_of(recipe, rows[0])
        self._wants_final = any(reward.gold == "final" for reward in built_ins(bundle.functions))
        self._failures: dict[str, tuple[str, str]] = {}
        answers = [replies.gold_of(row, self._wants_final) for row in rows]
        pairs = list(zip(rows, answers, strict=True))
        self._ideal = [self._try(row, replies.ideal(form, answer)) for row, answer in pairs]
        self._flat = [self._try(row, replies.on_one_line(form, answer)) for row, answer in pairs]
        self._wrong = [self._try(row, replies.ideal(form, replies.wrong_answer(answer))) for row, answer in pairs]
        self._hedged = [self._try(row, replies.many_answers(form, answer)) for row, answer in pairs]
        self._padded = [
            self._try(row, [f"{text}\n{replies.FILLER}" for text in replies.ideal(form, answer)])
            for row, answer in pairs
        ]
        named = [replies.junk(form, row, answer) for row, answer in pairs]
        tried = [self._try(row, list(junk.values())) for row, junk in zip(rows, named, strict=True)]
        self._junk = {kind: [[each[i]] for each in tried] for i, kind in enumerate(named[0])}
        self._is_numeric = "answer" in rows[0] and all(re.fullmatch(r"-?[\d,.]+", answer) for answer in answers)

    def findings(self) -> Iterator[Finding]:
        if self._form.layout and not self._form.is_shown:
            tags = " ".join(self._form.layout.markers)
            yield Finding("warning", None, f"The prompt never shows {tags}. Use a bundle, or show them in data.system.")
        elif not self._form.is_shown and self._wants_final and not self._accepts_bare():
            yield Finding(
                "warning", None, "The prompt never says to put the answer in <answer>, \\boxed{} or after ####."
            )
        for name, function, _ in self._bundle:
            yield from self._one_reward(name, isinstance(function, Reward))
        yield from self._in_total()

    def _one_reward(self, name: str, is_built_in: bool) -> Iterator[Finding]:
        if all(name in tried.scored.failures for each in self._ideal for tried in each):
            yield Finding("error", name, f"fails on every ideal reply: {self._ideal[0][0].scored.failures[name]}")
            return
        if name in self._failures:
            text, reason = self._failures[name]
            yield Finding("warning", name, f"fails on {_quoted(text)}, where it will abstain: {reason}")
        best = self._best(self._ideal, name)
        worst_junk = min(self._best(tried, name) for tried in self._junk.values())
        if best <= 0:
            if self._best(self._flat, name) > max(best, 0):
                yield Finding(
                    "error",
                    name,
                    "rewards the ideal reply on one line, but not when it spans lines, as real replies do. "
                    "Its pattern does not cross line ends: add re.DOTALL.",
                )
            elif worst_junk >= best and not (is_built_in and name.startswith(PENALTIES)):
                yield Finding(
                    "warning", name, f"gives nothing for an ideal reply, such as {_quoted(self._ideal[0][0].text)}."
                )
            return
        rewarded = [
            (kind, tried) for kind, tried in self._junk_for(name).items() if self._best(tried, name) >= best - _MARGIN
        ]
        if self._best(self._padded, name) > best + _MARGIN:
            rewarded.append(("the ideal reply with padding", self._padded))
        if rewarded:
            shown = "; ".join(f"{kind}, {_quoted(self._top(tried[0], name).text)}" for kind, tried in rewarded)
            yield Finding("warning", name, f"scores junk as high as the ideal reply: {shown}.", is_built_in)
        if self._reads_the_answer(name):
            yield from self._length_bias(name)
        if self._is_numeric and not is_built_in:
            yield from self._spellings(name)

    def _in_total(self) -> Iterator[Finding]:
        best = self._best(self._ideal, None)
        winners = {k: t for k, t in self._junk_for(None).items() if self._best(t, None) >= best - _MARGIN}
        if self._best(self._padded, None) > best + _MARGIN:
            winners["the ideal reply with padding"] = self._padded
        if winners:
            kind = max(winners, key=lambda kind: self._best(winners[kind], None))
            # With no format, no gold or a judge left out, the ideal reply is only a guess.
            is_sure = (self._form.is_shown or self._form.layout or "answer" in self._rows[0]) and not self._is_partial
            yield Finding(
                "error" if is_sure else "warning",
                None,
                f"Junk earns {self._best(winners[kind], None):.2f} in total, and the ideal reply {best:.2f}, so the "
                f"model could learn {kind}: {_quoted(self._top(winners[kind][0], None).text)}. Fix the rewards "
                "above, or make one depend on another with rewards.gate.",
            )

    def _spellings(self, name: str) -> Iterator[Finding]:
        def earns(gold: str, written: str) -> float:
            return self._best([self._try(self._rows[0] | {"answer": gold}, replies.ideal(self._form, written))], name)

        full = earns("1200", "1200")
        if earns("-1200", "-1200") < full - _MARGIN:
            yield Finding("warning", name, "rewards the answer 1200 but not -1200: it does not know negative numbers.")
        missed = [written for written in ("1,200", "1200.0", "$1200") if earns("1200", written) < full - _MARGIN]
        if missed and earns("1200", "1337") < full - _MARGIN:
            yield Finding(
                "warning",
                name,
                f"marks {' and '.join(missed)} wrong when the gold is 1200. Compare numbers, not strings: "
                "rewards.correctness() does.",
            )

    def _length_bias(self, name: str) -> Iterator[Finding]:
        short, long = (
            self._value(pick(self._wrong[0], key=lambda tried: len(tried.text)), name) for pick in (min, max)
        )
        if long < min(short - _MARGIN, 0):
            yield Finding(
                "warning",
                name,
                f"scores a wrong answer higher when it is short ({short:.3f}) than when it is long ({long:.3f}), "
                "which teaches giving up early. Are its values for wrong answers swapped?",
            )

    def _junk_for(self, name: str | None) -> dict[str, list[list[_Tried]]]:
        """A hedge is junk only to what reads the answer: to a format reward it is a well-formed reply."""
        return self._junk | ({"many answers at once": self._hedged} if self._reads_the_answer(name) else {})

    def _reads_the_answer(self, name: str | None) -> bool:
        gap = self._best(self._ideal, name) - self._best(self._wrong, name)
        return "answer" in self._rows[0] and gap > 0.05 * abs(self._best(self._ideal, name))

    def _accepts_bare(self) -> bool:
        return any(r.options.get("bare") or r.options.get("lenient") for r in built_ins(self._bundle.functions))

    def _try(self, row: Row, texts: Sequence[str]) -> list[_Tried]:
        ids = list(map(self._chat.rough_ids, texts))
        tried = list(map(_Tried, texts, self._scorer(Batch.of([row] * len(texts), texts, ids))))
        for text, scored in tried:
            for name, reason in scored.failures.items():
                if missing := re.fullmatch(r"KeyError: '(\w+)'", reason):
                    self._explain_key(name, missing[1], row, tried)
                self._failures.setdefault(name, (text, reason))
        return tried

    def _explain_key(self, name: str, key: str, row: Row, tried: list[_Tried]) -> None:
        if key not in row and all(name in each.scored.failures for each in tried):
            columns = ", ".join(sorted(set(row) - {"prompt"})) or "none"
            raise UsageError(
                f"The reward {name} looks up {key!r} and fails. If that is a column, the data has: {columns}."
            )

    def _value(self, tried: _Tried, name: str | None) -> float:
        return total(self._bundle, tried.scored.scores) if name is None else tried.scored.scores[name] or 0.0

    def _top(self, tried: list[_Tried], name: str | None) -> _Tried:
        return max(tried, key=lambda each: self._value(each, name))

    def _best(self, by_row: list[list[_Tried]], name: str | None) -> float:
        """The mean over the rows of the best that any of a row's replies earns; in total, if `name` is None."""
        return sum(self._value(self._top(tried, name), name) for tried in by_row) / len(by_row)


def _golds(recipe: Recipe, prompts: Prompts) -> Iterator[Finding]:
    for reason in ("no gold", "gold has no final answer"):
        if prompts.dropped[reason]:
            yield Finding("warning", None, f"{prompts.dropped[reason]:,} rows were dropped: {reason}.")
    checkers = [reward.__name__ for reward in built_ins(recipe.rewards.functions) if reward.gold == "final"]
    golds = [row["answer"] for row in prompts.first(_GOLDS)] if checkers else []
    scores = grade([f"<answer>{gold}</answer>" for gold in golds], golds)
    if failing := [gold for gold, score in zip(golds, scores, strict=True) if score != 1]:
        yield Finding(
            "error" if 2 * len(failing) > len(golds) else "warning",
            checkers[0],
            f"marks {len(failing)} of {len(golds)} golds wrong against themselves, such as {_quoted(str(failing[0]))}.",
        )


def _lengths(recipe: Recipe, prompts: Prompts, chat: ChatFormat, positions: int | None) -> Iterator[Finding]:
    grpo = recipe.grpo
    if lost := prompts.dropped["prompt too long"]:
        yield Finding(
            "warning",
            None,
            f"Prompts dropped for being over grpo.max_prompt_tokens ({grpo.max_prompt_tokens}): {lost:,}.",
        )
    needed = max(grpo.max_prompt_tokens, grpo.max_new_tokens) if chat.is_encoder_decoder else grpo.context
    if positions and needed > positions:
        yield Finding(
            "error",
            None,
            f"Prompts of {grpo.max_prompt_tokens} tokens and completions of {grpo.max_new_tokens} exceed the "
            f"model's context of {positions}. Lower grpo.max_prompt_tokens or grpo.max_new_tokens.",
        )
    layout = recipe.rewards.layout
    if layout and chat.backend and (shortest := chat.count([layout.reply("So.", "1")])[0]) > grpo.max_new_tokens:
        yield Finding(
            "warning",
            None,
            f"The shortest well-formed reply takes {shortest} tokens. Raise grpo.max_new_tokens.",
        )


def _quoted(text: str) -> str:
    return repr(shorten(text, 90))
