"""Comparing short answers as text. A sign is ignored only where the gold does without it."""

import functools
import re
import unicodedata

WRAPPING = " \n\"'`*“”‘’«»"
_EDGES = " .,;:!?\"'`*_“”‘’«»。()"
_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_LINK = r"(?:and|or|of|in|on|at|to|for|by|with|from|as|is)"
# An article opens a phrase. Elsewhere "a" is a name or a letter, as in "vitamin A deficiency" and "a b c".
_ARTICLE = re.compile(
    rf"(^\W{{0,4}}|\b{_LINK} |, )(the|an|a(?= \W{{0,3}}(?:\w[.'&-]?\w|\d%))) "
    rf"(?=[\"'“‘«*$£€(]{{0,3}}\w)(?!{_LINK}(?: |$))"
)
# A formula, an address, code, or signs alone: every sign counts.
_NOTATION = re.compile(r"[=<>@^\\|+/()\[\]{}]|\w(?:\*| \* )\w|\b[a-z]-[a-z]\b|\d!|^\W*$")
_INITIALS = re.compile(r"(?<![\w.])(?:[^\W\d]{1,2}\.)+[^\W\d](?!\.?\w)")


def same_phrase(answer: str, gold: str) -> bool:
    """Whether an answer is the gold, but for case, spacing, and the articles and punctuation of prose."""
    if len(answer) > 3 * len(gold) + 40 or _last_word(gold) not in letters_of(answer):  # most answers, and quickly
        return False
    expected, style = _read_gold(gold)
    return _key(answer, *style) == expected


@functools.lru_cache(maxsize=256)
def letters_of(text: str) -> str:
    """A text's letters and digits alone, in lower case."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())


def without_markup(text: str) -> str:
    """A text without LaTeX's fonts and dollar signs, Markdown, quotes or a full stop around it."""
    text = _MARKUP.sub(r"\1", text)
    bare = text.lstrip(WRAPPING).rstrip(WRAPPING + ".。")
    if bare[:1] == bare[-1:] == "$" or (bare.startswith(("\\(", "\\[")) and bare.endswith(("\\)", "\\]"))):
        bare = (bare.strip("$") if bare[0] == "$" else bare[2:-2]).strip()
    return bare or text.strip().removesuffix(".") or text.strip()


@functools.lru_cache(maxsize=4096)
def _read_gold(gold: str) -> tuple[str, tuple[bool, bool]]:
    """A gold's key, and what counts in it: every sign, and an A that may be a name, as in `A minor`."""
    style = bool(_NOTATION.search(_folded(gold))), bool(re.search(r"\bA \S+(?: \S+)?$", gold))
    return _key(gold, *style), style


@functools.lru_cache(maxsize=4096)
def _key(text: str, keeps_signs: bool, keeps_a: bool) -> str:
    text = _ARTICLE.sub(lambda match: match[0] if keeps_a and match[2] == "a" else match[1], _folded(text))
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    if not keeps_signs:
        text = _INITIALS.sub(lambda initials: initials[0].replace(".", ""), text)
        text = re.sub(r"(?<=[^\W\d]{2})-(?=[^\W\d])|(?<=[^\W\d])-(?=[^\W\d]{2})|[,;:](?=\s)", " ", text)
        text = re.sub(r"(?<=[^\W\d])(?:'|\.(?![^\W\d]))", "", text)
        text = " ".join(
            word.rstrip(_EDGES) if re.match(r"[.!]\w", word) else word.strip(_EDGES) for word in text.split()
        )
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _last_word(text: str) -> str:
    last = unicodedata.normalize("NFKC", text[-12:]).casefold().rstrip(_EDGES).rpartition(" ")[2]
    return last if last.isalnum() and len(last) < 11 else ""


def _folded(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold().replace("’", "'").replace("–", "-").replace("−", "-")
    return without_markup(" ".join(text.split()))
