import threading
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit import rewards
from kit.rewards import answers


def score(text, gold, **options):
    return rewards.correctness(**options)(completions=[text], answer=[gold])[0]


def block(answer):
    return f"<reasoning>\nFirst 5, then 6.\nSo.\n</reasoning>\n<answer>\n{answer}\n</answer>"


SAME = {
    "18": ["18", "18.", "18.0", "+18", "$18", "\\$18.00", "18 dollars", "€18", "**18**", "x = 18", "9 * 2 = 18",
           "36/2", "１８", "The answer is 18.", "\\boxed{18}", "$18$", "18 \\text{ eggs}", "18°", "18 cm^2",
           "18 km/h", "18元", "1.8e1", "18 a day", "2 \\cdot 9"],
    "1,200": ["1200", "1,200", "1 200", "1{,}200", "1,\\!200", "1.2 thousand"],
    "-3": ["-3", "−3", "-$3", "$-3", "negative 3", "- 3", "\\frac{-6}{2}", "-\\frac{6}{2}"],
    "0.5": ["1/2", ".5", "\\dfrac{1}{2}", "\\frac12", "½", "50%"],
    "1.5": ["1 1/2", "1\\frac{1}{2}", "1½", "3/2"],
    "45\\%": ["45", "45%", "45 percent", "0.45"],
    "5 km": ["5", "5 kilometres", "5km"],
    "3+\\sqrt{5}": ["\\sqrt{5}+3", "3 + sqrt(5)", "3+√5", "$3+\\sqrt5$ meters"],
    "4 and 9": ["9 and 4", "4, 9"],
    "\\frac{\\pi}{2}": ["\\pi/2", "π/2"],
    "(1, 2)": ["\\left(1,2\\right)"],
    "x^2+2x+1": ["(x+1)^2"],
    "Paris": ["paris", "Paris.", "**Paris**", '"Paris"', "The answer is Paris", "\\text{Paris}"],
    "Côte d'Ivoire": ["côte d’Ivoire"],
    "B": ["(B)", "b"],
    "Apollo 11": ["apollo 11"],
}  # fmt: skip
DIFFERENT = {
    "18": ["17", "-18", "180", "1.8", "17 or 18", "18 or 17", "18 or nineteen", "17, 18", "17 18", "17\n18",
           "17 = 18", "x=17, x=18", "not 18", "at least 18", "less than 18", "18 million", "18 squared",
           "half of 18", "18x", "18!", "18^2", "18²", "\\sqrt{18}", "\\pm 18", "> 18", "17-18",
           "between 17 and 18", "", "unsure", "18\\pi", "18/0", "18 17 " * 200, "7^{7^{7^{7}}}",
           "\\boxed{17} \\boxed{18}"],
    "12345678901234567890": ["12345678901234567891"],
    "0.3333": ["1/3"],
    "5 km": ["5 m"],
    "3+\\sqrt{5}": ["3", "5", "3-\\sqrt{5}", "3+\\sqrt{5} or 2"],
    "4 and 9": ["9", "4", "4, 9, 16"],
    "2x": ["2"],
    "(1, 2)": ["(2, 1)"],
    "listen": ["silent"],
    "no": ["on", "yes or no"],
    "Paris": ["Paris or Rome", "not Paris"],
    "Apollo 11": ["11", "Gemini 11"],
    "2024-01-05": ["2018"],
}  # fmt: skip


@pytest.mark.parametrize(("table", "expected"), [(SAME, 1), (DIFFERENT, 0)])
def test_spellings(table, expected):
    pairs = [(gold, answer) for gold, spellings in table.items() for answer in spellings]
    scores = rewards.correctness()(completions=[block(a) for _, a in pairs], answer=[gold for gold, _ in pairs])
    assert [pair for pair, found in zip(pairs, scores, strict=True) if found != expected] == []


@pytest.mark.parametrize(("text", "expected"), [
    ("<answer>7</answer> \\boxed{8}", 1),
    ("<answer>8</answer> \\boxed{7}\n#### 7", 0),
    ("\\boxed{7}\n#### 8", 1),
    ("So.\n#### 7", 1),
    ("#### Step one\nAdd.\n#### 7\n", 1),
    ("#### 8\n#### 7", 0),
    ("<answer>7</answer><answer>7.0</answer>", 1),
    ("<answer>8</answer><answer>7</answer>", 0),
    ("I will use <answer> tags. <answer>7</answer>", 1),
    ("\\boxed{\\frac{14}{2}}", 1),
    ("<answer>7", 0),
    ("It is 7", 0),
    ("7", 0),
])  # fmt: skip
def test_where_the_answer_is_taken_from(text, expected):
    assert score(text, "7") == expected


@pytest.mark.parametrize(
    "gold", [72, 72.0, " 72 ", ["72"], "48/2=<<48/2=24>>24\n#### 72", "\\boxed{3}, so $\\boxed{72}$ in step 2."]
)
def test_golds_as_datasets_hold_them(gold):
    assert (score(block("72"), gold), score(block("2"), gold)) == (1, 0)


@pytest.mark.parametrize("gold", ["", "  ", None, float("nan"), []])
def test_a_missing_gold_is_an_abstention(gold):
    assert score(block("0"), gold) is None


def test_zero_is_a_gold():
    assert score(block("0"), 0) == 1


def test_bare_and_lenient():
    assert [score(text, "19", bare=True) for text in ("19", " 19.\n", "7 + 12 = 19", "7 + 12", "19 20")] == [
        1,
        1,
        0,
        0,
        0,
    ]
    texts = ("7 + 12 = 19, surely", "22-3 is 19!", "38/2", "19 is not 20", "it is -19", "")
    assert [score(text, "19", lenient=True) for text in texts] == [1, 1, 1, 0, 0, 0]


@given(st.integers(-(10**12), 10**12), st.sampled_from([1, 2, 4, 5, 100]))
def test_plain_numbers_are_exact_and_need_no_worker(top, bottom):
    value = Fraction(top, bottom)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(answers, "_symbolic", None)
        assert score(block(f"{float(value):,.2f} dollars"), f"{top}/{bottom}") == 1
        assert score(block(f"{top + 1}/{bottom}"), f"{top}/{bottom}") == 0


def test_symbolic_answers_work_from_threads_beside_one_that_is_killed():
    results = {}
    texts = ["9^{9^{9^{9}}}", "\\sqrt{8}", "\\sqrt{2}+\\sqrt{2}", "\\sqrt{7}"]
    threads = [threading.Thread(target=lambda t=t: results.update({t: score(block(t), "2\\sqrt{2}")})) for t in texts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [results[text] for text in texts] == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("-3", 1), ("1,200", 1), ("$40", 1), ("2.5", 0), ("1/2", 0), ("3 or 4", 0), ("three", 0), ("", 0)],
)
def test_integer(answer, expected):
    assert rewards.integer()(completions=[block(answer)]) == [expected]
