"""Bringing LaTeX, Markdown, Unicode and plain text to one spelling."""

import re
import unicodedata

_WORD = re.compile(r"[^\W\d_]+")
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻]+")
_SUBSCRIPTS = re.compile("[₀-₉]+")
_LOOKALIKES = str.maketrans("−–—‐⁄×·⋅÷’、", "----/***/',")
_TEXT = r"\\(?:text\w*|math(?:rm|bf|it|sf)|mbox|operatorname|ce) ?\{((?:[^{}]|\{[^{}]*\})*)\}"
_MARKUP = [
    (r"\\\\", r" \\\\ "),  # the end of a matrix's row, which the rules below must leave alone
    (r"\\! ?", ""),
    (_TEXT, r" \1 "),
    (_TEXT, r" \1 "),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm)(?![a-z])|\\[()\[\]]|\\?[$€£¥₹]|`", ""),
    (r"\{,\}", ","),
    (r"(?<=\d)(?:\\,| )(?=\d{3}(?![\d/]))", ","),
    (r"(?<!\\)\\[,;: ]|~|\\q?quad|\s+", " "),
    (r"\^ ?(?:\{ ?\\circ ?\}|\\circ)|\\degree|°", " degrees "),
    (r"\\%", "%"),
    (r"\\[cdt]frac", r"\\frac"),
    (r"\\(?:times|cdot)(?![a-z])", "*"),
    (r"\\approx", "≈"),
    (r" +", " "),
]

_FUNCTIONS = "(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|sqrt|log|ln|exp"
_GREEK = "alpha|beta|gamma|delta|epsilon|theta|lambda|mu|pi|rho|sigma|tau|phi|omega"
_SIGNS = {
    "√": "sqrt", "∞": "infty", "∅": "emptyset", "±": "pm", "∪": "cup", "∩": "cap", "∈": "in", "≤": "le", "≥": "ge",
    "≠": "ne", "<=": "le", ">=": "ge", "!=": "ne",
}  # fmt: skip
_TO_LATEX = [
    (r"\b(?:np|math)\.(?=[a-z])| degrees\b", ""),
    (r",? ?(?<![a-z\\])(?:and|or)(?![a-z]) ?|;", ", "),
    (r"\*\*", "^"),
    (r"(?<![\\a-z])(?:infinity|inf)\b", r"\\infty"),
    (r"\\varnothing|^\\?\{ ?\\?\}$|^(?:the )?empty set$", r"\\emptyset"),
    (r"^\{([^{}]*,[^{}]*)\}$", r"\\{\1\\}"),
    (r"\\mathbb ?\{R\}", r"(-\\infty, \\infty)"),
    (r"\\([lg]e)qslant", r"\\\1"),
    (r"\\[dt]binom", r"\\binom"),
    (rf"(?<![\\a-zA-Z])({_FUNCTIONS}|{_GREEK})(?![a-z])", r"\\\1 "),
    (r"[(\[] ?\\begin\{(?:array\} ?\{[lcr| ]*|matrix)\}(.*?)\\end\{\w+\} ?[)\]]", r"\\begin{pmatrix}\1\\end{pmatrix}"),
    (r"\\\\ ?(?=\\end)", ""),
    (r"(?<![\w.])(\d*\.?\d+)[eE]([-+]?\d+)(?![\w.])", r"(\1*10^{\2})"),
    (r"\\frac ?(\w|\\pi)", r"\\frac{\1}"),
    (r"(\\frac ?\{(?:[^{}]|\{[^{}]*\})*\}) ?(\w|\\pi)", r"\1{\2}"),
    (r"\\sqrt *(\d+(?:\.\d+)?|[a-zA-Z]|\\pi)", r"\\sqrt{\1}"),
    (r"\^ ?(-[\d.]+|-[a-z])", r"^{\1}"),
    (r"([_^])\{ ?(\w+) ?\}", r"\1{\2}"),
    (r"_ (\w+) ", r"_{\1}"),
    (r"%", r"\\%"),
]
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


def tidy(text: str) -> str:
    """Drop the markup, currency signs and spacing that do not change a value."""
    text = _SUPERSCRIPTS.sub(lambda match: f"^{{{match[0]}}}", text)
    text = _SUBSCRIPTS.sub(lambda match: f"_{{{match[0]}}}", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)
    text = re.sub(r"(?<![\w)}*])(?<![\w)}] )(\*\*?|__)(?=\S)([^*]+?)\1(?![\w(])", r"\2", text)
    text = re.sub(r"(?<!\S)\*\*(?=\S)([^*]+?)\*\*(?![\w(])", r"\1", text)
    if "\\begin" not in text:
        text = re.sub(r"\\\\(?=[a-zA-Z])", r"\\", text)  # escaped twice on its way through JSON
    return _rewritten(text, _MARKUP).strip().rstrip(".。").strip()


def words_of(text: str) -> list[str]:
    """Lower-cased words, without LaTeX's commands."""
    return _WORD.findall(re.sub(r"\\[a-zA-Z]+", " ", text).lower())


def words_set_as_text(text: str) -> list[str]:
    """The words inside `\\text{}` and its like, which are no variables."""
    return _WORD.findall(" ".join(re.findall(_TEXT, text)))


def is_word(letters: str) -> bool:
    """Whether letters read as a word. `ab`, `mgh`, `abc`, `nRT` and `theta` do not."""
    if not letters.isascii():
        return not re.fullmatch("[a-zA-ZΑ-ω]{1,2}", letters)
    if len(letters) < 3 or letters in "abcdefgh" or re.fullmatch(f"{_FUNCTIONS}|{_GREEK}", letters):
        return False
    is_cased_as_word = letters.islower() or letters.istitle() or letters.isupper()
    return is_cased_as_word and bool(re.search("(?i)[aeiou]|[^x]{2}y", letters))


def as_latex(text: str) -> str:
    """A tidy text as LaTeX that the parser reads."""
    for sign, command in _SIGNS.items():
        text = text.replace(sign, f"\\{command} ")
    text = re.sub("[Α-Ωα-ω]", _greek_command, text)
    # Beside other commas, or in brackets, the comma of 1,200 parts two numbers.
    if "," not in _THOUSANDS.sub("", text) and not re.search(r"^(?:[(\[]|\\\{).*(?:[)\]]|\\\})$", text):
        text = _THOUSANDS.sub("", text)
    text = _rewritten(text.replace(",", ", "), _TO_LATEX)
    return re.sub(" +", " ", _braced(text)).strip()


def _rewritten(text: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _greek_command(match: re.Match[str]) -> str:
    name = unicodedata.name(match[0], "?").split()[-1].lower().replace("lamda", "lambda")
    return f"\\{name.title() if match[0].isupper() else name} "


def _braced(text: str) -> str:
    """Plain text's `sqrt(...)` and `^(...)`, with braces."""
    characters = list(text)
    openings = []
    for i, character in enumerate(text):
        if character in "([":
            openings.append(i)
        elif character in ")]" and openings:
            start = openings.pop()
            if text[start] == "(" and text[:start].rstrip().endswith(("\\sqrt", "^")):
                characters[start], characters[i] = "{", "}"
    return "".join(characters)
