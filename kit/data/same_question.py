"""Duplicate questions: closing punctuation and the order of choices do not make two prompts differ."""

import re
import unicodedata

from kit.core.episodes import Row
from kit.data.mapping.choices import LISTS
from kit.data.mapping.prompts import identity
from kit.rendering.chat_format import Messages

# Full stops and question marks after NFKC, which has made ASCII of the wide ones and of the ellipsis.
_STOPS = ".?!¿¡։՜՞؟۔܀܁܂߹।॥෴๚๛།༎၊။።፧᙮។៕᠃᠉‽⸮。꓿꘎꘏꧉꯫"
_CODE_OR_STOP = re.compile(
    rf"[`{_STOPS}](?:(?<=[¿¡])"  # a first character from one class is what `re` finds fastest
    r"|(?<=`)(?<!``)`*+[^`]*+`+"
    rf"""|(?<!`)(?<![{_STOPS}]{{2}})[{_STOPS}]*+(?=["']?(?:\s|\Z|</)|["'][.,]|[^\x00-\x7f]))"""
)
_CONTENT = re.compile(r"(?:(?<=[\d)])|(?<=\b[b-hj-z]))!+|(?<=\d)\.\.\.")  # 5!, n! and 0.99...
_AFTER_A_WORD = re.compile(r"""(?<=[a-z0-9)\]}"'%$*+#`]|[^\x00-\x7f])|(?<=[^\W\d]{2} )|(?<= )\S++\s*\Z""")
_LAST_PAUSE = re.compile(r"(?<=[^\W\d]) ?[:,、،]\s*\Z|(?<=[ά-ώ]);(?!\S)")  # Greek asks with a semicolon
_MARK = r"[(\[]?([a-z]|\d\d?)(?:[)\]]|[.:](?!\d)|、)"
_MARKS = re.compile(rf"^[ \t]*{_MARK}", re.MULTILINE), re.compile(rf"(?<![^\s,;?:。]){_MARK}")
_ANY_SECOND_MARK = re.compile(r"[b12][)\].:、]")
_JOINER = re.compile(r"[,;]?(?:\sor)?\Z")


def question_in(messages: Messages, row: Row) -> str:
    """The one definition of "the same prompt". `row` may have a column of choices that a template shows."""
    lists = [str(row[name]) for name in LISTS if isinstance(row.get(name), str | list | tuple)]
    return identity(
        [turn | {"content": _plain(turn["content"], lists)} for turn in messages if turn["role"] != "system"]
    )


def _plain(text: str, lists: list[str]) -> str:
    for shown in lists:
        if shown and shown in text:
            text = text.replace(shown, " ".join(sorted(re.findall(r"""[^\s,'"\[\]{}]+""", shown))))
    text = unicodedata.normalize("NFKC", text).casefold()
    if not (marks := _marks_of_choices(text)):
        return _unpunctuated(text)
    *choices, rest = (text[a.end() : b and b.start()] for a, b in zip(marks, [*marks[1:], None], strict=True))
    # What follows the last choice is an instruction, on the next line or in the next sentence.
    last, *after = re.split(r"\n" if "\n" in choices[-1] else r"\n|(?<=[.?])\s", rest.strip(), maxsplit=1)
    choices = sorted(_unpunctuated(_JOINER.sub("", choice.strip())).strip() for choice in [*choices, last])
    return " \0 ".join([_unpunctuated(text[: marks[0].start()]), *choices, _unpunctuated("".join(after))])


def _marks_of_choices(text: str) -> list[re.Match[str]]:
    """The last run of labels such as "A." "B.", "(a)" "(b)" or "1)" "2)". Those that start lines come first."""
    for pattern in _MARKS if _ANY_SECOND_MARK.search(text) else ():
        runs: list[list[re.Match[str]]] = []
        for mark in pattern.finditer(text):
            if runs and _place(mark) == _place(runs[-1][-1]) + 1:
                runs[-1].append(mark)
            elif mark[1] in ("a", "0", "1"):
                runs.append([mark])
        if runs := [run for run in runs if len(run) > 1]:
            return runs[-1]
    return []


def _place(mark: re.Match[str]) -> int:
    return int(mark[1]) if mark[1].isdecimal() else 100 + ord(mark[1])


def _unpunctuated(text: str) -> str:
    """The text without each sentence's closing punctuation: a template may add more after the question's last."""

    def kept(found: re.Match[str]) -> str:
        if found[0] in "¿¡":
            return ""
        if found[0][0] == "`" or not _AFTER_A_WORD.match(text, found.start()):  # code, or the dots of a board
            return found[0]
        return content[0] if (content := _CONTENT.match(text, found.start())) else ""

    text = _CODE_OR_STOP.sub(kept, text)
    return _LAST_PAUSE.sub("", text) if ";" in text or text.rstrip().endswith((":", ",", "、", "،")) else text
