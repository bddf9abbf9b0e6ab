"""Which choice an answer picks, by its letter or its text."""

import re
from collections.abc import Sequence

from kit.rewards.answers.phrases import same_phrase, without_markup

_LETTERS = 10  # where the choices are not known, they go on this far past the one that is picked
_IS_RIGHT = r"(?:is|seems|looks) (?:also |the |my )?(?:correct|right|best|answer|possible)"
_LEADING_LETTER = re.compile(
    r"(?i:(?:the )?(?:(?:correct|best) )?(?:option|choice|letter)(?: is)?:? )?"
    r"(?:[(\[] ?([A-Za-z]) ?[)\]]|([A-Za-z])"
    rf"(?:\)|\.(?![A-Za-z]\.)|(?=$|[:,;!\n]|[/&][A-Z]\b| +(?:[-–—/&(]|because|since|as |or |and |{_IS_RIGHT}))))"
    r"[.:]?\s*(.*)",
    re.DOTALL,
)
_TRAILING_LETTER = re.compile(r"(.*?),? (?:(?:which is|i\.e\.,?) )?(?:\(?(?:option|choice) \(?|\()([A-Z])\)?")
_RETRACTION = re.compile(r"(?i)\W*(?:(?:or|maybe|perhaps) +\S|is (?:wrong|incorrect|not (?:correct|right|the answer)))")
_LETTER = r"(?:[A-Z]|(?<=[(,/] )[a-z](?= ?[,.]|$| or )|(?<=\()[a-z](?=\)))(?![\w'’-])"
# A run of letters, with the word before it.
_MENTION = re.compile(
    r"(?:(?<!\w)((?:if not|(?!(?i:options?|choices?) )\w{1,30})) )?(?i:options? |choices? )?"
    rf"(?<![\w'’°\\^{{-])\(?({_LETTER}(?:\)?(?:,? (?:and|or) |, ?|/)\(?{_LETTER}){{0,26}})"
)
_OFFERS = frozenset(
    """or and maybe perhaps possibly probably also actually rather wait no but is be s mean choose pick with
    """.split()
) | {"if not"}
_REASON = re.compile(
    rf"\)? +(?!or\b|and\b|too\b|instead|because|since|as well|(?:could|might|may) |{_IS_RIGHT})[\w=]"
    r"|\W{0,4}(?i:wrong|incorrect|not\b)"
)
_CLAUSE_END = re.compile(r"(?i)[,;.] |\n|\b(?:or|and|maybe|perhaps|actually|wait)\b")


def picked(answer: str, choices: Sequence[str]) -> set[int] | None:
    """The indices that an answer may mean: one, unless choices share a text or a choice's text is a letter.

    Empty for a hedge, or a letter beside another choice's text. None if it names no choice.
    """
    plain = without_markup(answer.replace("**", "").replace("__", "")).strip("_")
    letter, rest = leading_letter(plain) or (None, "")
    if letter is not None and not rest:
        spelt = _spelt_as(answer, choices)
        if choices and letter >= len(choices):
            return by_text(answer, choices)
        return spelt if spelt and plain.islower() else {letter} | spelt
    if texts := by_text(answer, choices):  # before the letter, for "E. coli"
        return texts
    if letter is None:
        first, _, rest = plain.partition(" ")
        pair = (rest, first) if len(first) == 1 else None  # "B Lima"
        text, name = match.groups() if (match := _TRAILING_LETTER.fullmatch(plain)) else pair or ("", "")
        return {_index(name)} if name and _index(name) in by_text(text, choices) else None
    if plain[0].islower() and letter >= (len(choices) or _LETTERS):
        return None  # a variable
    if texts := by_text(rest, choices):
        return {letter} & texts
    return set() if _offers_another(rest, letter, choices) else {letter}


def leading_letter(answer: str) -> tuple[int, str] | None:
    """The index of the letter that opens an answer, and what follows it."""
    match = _LEADING_LETTER.fullmatch(answer.replace("*", "", 2) if re.match(r"\(?\w\)?\.?\*", answer) else answer)
    return (_index(match[1] or match[2]), match[3]) if match else None


def by_text(answer: str, choices: Sequence[str]) -> set[int]:
    """The choices whose text an answer is. Case and punctuation count where they tell two choices apart."""
    if spelt := _spelt_as(answer, choices):
        return spelt
    alike = {i for i, choice in enumerate(choices) if same_phrase(answer, choice)}
    return alike if len({choices[i].strip() for i in alike}) == 1 else set()


def _spelt_as(answer: str, choices: Sequence[str]) -> set[int]:
    for spelling in (answer.strip(), answer.strip().removesuffix("."), without_markup(answer)):
        if found := {i for i, choice in enumerate(choices) if choice.strip() == spelling}:
            return found
    return set()


def _offers_another(rest: str, letter: int, choices: Sequence[str]) -> bool:
    """Whether what follows a letter takes it back or offers another choice.

    `or C` and `C) Rome` do. A name, as in `vitamin C`, does not, nor a reason, as in `not C` or `C is too far`.
    """
    if letter < len(choices) and (own := choices[letter].strip(" .")):
        rest = re.sub(rf"(?i)(?<!\w){re.escape(own)}(?!\w)", "", rest, count=1) if own.lower() in rest.lower() else rest
    if _RETRACTION.match(rest):
        return True
    others = {choice.strip(" .").lower() for i, choice in enumerate(choices) if i != letter} - {""}
    if any(clause.strip(" .").lower() in others for clause in _CLAUSE_END.split(rest)):
        return True
    for mention in _MENTION.finditer(rest):
        named = [i for i in map(_index, re.findall(r"\b\w\b", mention[2])) if i < (len(choices) or letter + _LETTERS)]
        if not set(named) - {letter}:
            continue
        after = rest[mention.end() :]
        text = re.escape(choices[named[-1]].strip(" .")) if choices else r"(?!is |are |and )\S[^\n]*"
        label = re.match(rf"(?i){'[).:]?' if choices else '[).:]'} {text}", after) if after.strip(" ).") else None
        is_name = not label and mention[1] and mention[1].lower() not in _OFFERS
        if not is_name and not _REASON.match(after, label.end() if label else 0):
            return True
    return False


def _index(letter: str) -> int:
    return ord(letter.upper()[0]) - ord("A")
