"""The one extractor of a reply's final answer. Every scan is linear, whatever the model wrote."""

import re
from dataclasses import dataclass

from kit.rendering.tags import blocks, boxed, without_thinking

_LONGEST_BLANK = 500  # characters
_BLANK = re.compile(
    r"(?:[\s.…?_~{}]|\\[,;:! _]|\\(?:[hv]?phantom|hspace) ?\{[^{}]*\}|\\(?:q?quad|[lc]?dots|square|text))*"
)
_OR = r"[\s$*,.(]{1,6}(?i:(?:or|maybe|perhaps|possibly)[\s$*,]{1,4}){1,2}"
_BESIDE_BOX = rf"\}}{_OR}(GUESS)[$*.)?]{{0,4}}(?:\n|\Z)|(?<![^\s$])(GUESS)[$,]? or \$?\\boxed|\b(not) \$?\\boxed"
_GUESS_IN_BLOCK = re.compile(_BESIDE_BOX.replace("GUESS", r"[\w-][\w .,/%-]{0,30}?"))
# In prose, `\boxed{\frac13} or 0.33` and `\boxed{120} or 2 hours` only say it again.
_GUESS_IN_PROSE = re.compile(_BESIDE_BOX.replace("GUESS", r"-?\d{1,20}|[A-Z]\w{0,30}|yes|no|true|false"))
_ANNOUNCEMENT = re.compile(
    r"(?i)(?=[ac])\b(?:answer|correct (?:option|choice))"
    r"(?: is\b[*_]{0,2}:?|[*_]{0,2}:|\*{0,2}(?=\r?\n))(?:[*_]{1,2}(?=\s))?"
)
# With any lines after it that go on listing guesses.
_ANNOUNCED = re.compile(r"\s*([^\n]*(?:\n\W{0,3}(?:(?:[A-Z][.)] |Or )[^\n]*|[A-Z]\W{0,3}(?=\n|\Z))){0,3})")
_NEXT_QUESTION = re.compile(r"\n(?:Q|Question):")
_LEAD_IN = re.compile(r"(?i)(?:\b(?:so|thus|therefore|hence|the|my|final|correct|best)[ ,*]{1,3}){1,4}\Z")


@dataclass(frozen=True)
class FinalAnswer:
    """A reply's answer, read as strictly as a reward needs."""

    visible: str
    """All that is outside the thinking."""
    blocks: list[str]
    """The contents of its answer blocks."""

    @property
    def part(self) -> str:
        """The last answer block, else all that is visible, untouched: for code, a query or JSON."""
        return self.blocks[-1] if self.blocks else self.visible

    @property
    def marked(self) -> list[str]:
        """The distinct answers in its answer blocks, else in its boxes, else on its #### lines."""
        inside = [answer for block in _filled(self.blocks) for answer in _marked(block, _GUESS_IN_BLOCK) or [block]]
        return _distinct(inside or _marked(self.visible, _GUESS_IN_PROSE))

    @property
    def announced(self) -> list[str]:
        """The distinct answers that follow "Answer:" or "the answer is", each to the end of its line."""
        return _distinct(_announced(self.part))

    @property
    def answers(self) -> list[str]:
        """The marked answers, else the announced ones, else the whole reply. Several that differ are a hedge."""
        marked = [answer for each in self.marked for answer in _announced(each) or [each]]
        return _distinct(marked) or self.announced or [self.part.strip()]


def final_answer(text: str) -> FinalAnswer:
    """Extract a reply's final answer. Drafts in the thinking are no part of it."""
    visible = without_thinking(text)
    return FinalAnswer(visible, [block.content for block in blocks(visible, "answer")])


def hash_lines(text: str) -> list[str]:
    """The answers that follow #### on a line. A Markdown heading is not one, unless it ends the text."""
    lines = [part.partition("\n") for part in text.rstrip().split("####")[1:]]
    return [
        line
        for i, (line, line_end, _) in enumerate(lines, 1)
        if line.strip() and ((i == len(lines) and not line_end) or is_number(line))
    ]


def is_number(text: str) -> bool:
    return len(text) < 40 and bool(re.fullmatch(r"[\s$*+-]*[\d.,/]*\d[\s%*.]*", text))


def _marked(text: str, guess: re.Pattern[str]) -> list[str]:
    """The boxes and any guess beside the last, else the #### lines."""
    if not (boxes := _filled(boxed(text))):
        return hash_lines(text)
    around = text[max(text.rfind("\\boxed") - 50, 0) :][:1000].rstrip()
    return boxes + ["".join(groups) for groups in guess.findall(around)]


def _announced(text: str) -> list[str]:
    lines = []
    for rest in _ANNOUNCEMENT.split(text)[1:]:
        lines += [match[1]] if (match := _ANNOUNCED.match(rest)) else []
        if _NEXT_QUESTION.search(rest):  # a base model goes on to ask itself another
            break
    lines[:-1] = [line[:-60] + _LEAD_IN.sub("", line[-60:]) for line in lines[:-1]]  # the next one's "So the"
    return [line for line in lines if line.strip(" *")]


def _filled(answers: list[str]) -> list[str]:
    """The answers, without the blanks that a question or a template shows, such as `\\boxed{\\phantom{2}}`."""
    return [
        answer
        for answer in answers
        if len(answer) > _LONGEST_BLANK or answer.count("{") != answer.count("}") or not _BLANK.fullmatch(answer)
    ]


def _distinct(answers: list[str]) -> list[str]:
    return list(dict.fromkeys(answer.strip() for answer in answers))
