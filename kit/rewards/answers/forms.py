"""Whether an expression has the form that its question asks for. Its value alone would pay for an echo."""

import re

from kit.rewards.answers.notation import tidy

_LONGEST_QUESTION = 2000  # characters, from its end
_ASKS = re.compile(
    r"(?i)(?:^|[.:,?] +|\n|\b(?:and|then|please|fully|completely) )(?:(factor)(?:i[sz]e)?|expand|multiply out)\b"
)
# What parts a question's expressions from its prose.
_PROSE = re.compile(
    r"(?<![\\a-zA-Z])(?!sqrt|sin|cos|tan|log|exp)(?:[a-zA-Z]{3,}|is|of|to|as|in|if)\b|[$:?\n]|\\[()\[\]]|[.,;](?= |$)"
)


def has_form(answer: str, gold: str, question: str) -> bool:
    """False for the question's own expression, a sum where it asks for factors, and brackets left unexpanded."""
    question = question[-_LONGEST_QUESTION:]
    given, expected = _spelling(answer), _spelling(gold)
    if asks := _ASKS.findall(question):
        (terms, sums), (gold_terms, gold_sums) = _shape(given), _shape(expected)
        if asks[-1] and gold_terms == 1 and (terms > 1 or sums < gold_sums):
            return False
        if not asks[-1] and not gold_sums and (sums or terms > gold_terms):
            return False
    shown = {_spelling(part) for part in _PROSE.split(question) if part.strip()}
    is_working = bool(re.search(r".[-+*^!(]", given))
    return not (is_working and given in shown and expected not in shown)


def _spelling(text: str) -> str:
    """An expression's last side, without the spaces, braces and signs of multiplication that writers differ in."""
    text = tidy(text).strip("= ").rpartition("=")[2].replace("**", "^").replace(" ", "")
    return re.sub(r"\\|(?<!\d)\*|\*(?!\d)", "", re.sub(r"\^\{(\w+)\}", r"^\1", text))


def _shape(expression: str) -> tuple[int, int]:
    """How many terms an expression adds up, and how many sums it has in brackets. A square is two."""
    terms, sums = [1], 0
    for token in re.findall(r"[(\[{][-+]?|[)\]}](?:\^\d)?|(?<=[^*/^])[-+]", expression):
        if token[0] in "([{":
            terms.append(1)
        elif token in "-+":
            terms[-1] += 1
        elif len(terms) > 1 and terms.pop() > 1 and token[0] != "}":
            sums += int(token[2:] or 1)
    return terms[0], sums
