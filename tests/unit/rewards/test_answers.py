import threading
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit import rewards
from kit.rewards.answers import grading, symbolic_worker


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
    # Numbers and units
    "2e7": ["2\\times10^{7}", "2 \\cdot 10^7", "2 x 10^7", "2×10⁷", "2*10**7", "20 million", "2000万", "2 crore",
            "2 \\times 10^{7} \\mathrm{~m} / \\mathrm{s}", "\\approx 2E+7"],
    "9.1\\times10^{-31}\\text{ kg}": ["9.1e-31", "91 \\times 10^{-32} kilograms", "\\frac{9.1}{10^{31}}"],
    "7": ["7\\text{ J}", "7 V", "7m", "7 in total", "7\\,\\Omega", "7 \\mu F", "7 of them", "It is **7**", "答案是7",
          "7 square units", "007", "\\sqrt{49} \\text{ m}"],
    "3.7 m/s^2": ["3.7", "3.7\\,\\mathrm{m\\,s^{-2}}", "3.7 meters per second squared", "3.7 m/s²"],
    "40 km/h": ["40 kilometres per hour", "40 kph", "40 km an hour"],
    "8\\text{ cm}^2": ["8 square centimeters", "8 sq cm", "8 cm²"],
    "30°C": ["30", "30 degrees Celsius", "30^\\circ\\text{C}", "30 ℃"],
    "\\$9": ["9 dollars", "$9$", "9 USD", "$9 per hour"],
    "£9": ["9 pounds", "9"],
    "6 eggs": ["6", "6 eggs left"],
    "2m": ["2 meters", "m \\cdot 2"],
    "x = 4": ["4", "x=4.0", "4 = x"],
    "\\frac{1}{3}": ["0.\\overline{3}", "1:3", "\\frac13 \\approx 0.33"],
    "0.333333333333333": ["1/3"],
    # Expressions
    "\\frac{nRT}{V}": ["nRT/V", "\\frac{R T n}{V}"],
    "\\frac{1}{2} m v^2": ["0.5mv^2", "\\frac{mv^2}{2}"],
    "3abc": ["3 a b c", "3c \\cdot ab"],
    "xy": ["x \\cdot y"],
    "a(b+c)": ["ab+ac"],
    "\\sin 2\\theta": ["2 sin(theta) cos(theta)", "2\\sin θ\\cos θ"],
    "\\ln 9": ["2 ln(3)", "2\\ln3"],
    "e^{-x}": ["exp(-x)", "1/e^x", "e^(-x)"],
    "\\sqrt{1/n}": ["\\frac{1}{\\sqrt n}"],
    "\\sqrt{1+\\sqrt{2}}": ["sqrt(1+sqrt(2))"],
    "2\\sqrt{3}\\text{ cm}": ["\\sqrt{12}", "\\sqrt{12} cm"],
    "1+i": ["\\frac{2}{1-i}"],
    "\\infty": ["∞", "infinity", "+\\infty"],
    "\\emptyset": ["∅", "\\{\\}", "\\varnothing"],
    "y = 2x + 1": ["2x+1", "2x - y + 1 = 0"],
    "f(x) = x^2 - 1": ["(x-1)(x+1)"],
    "x \\le 5": ["5 ≥ x", "(-\\infty, 5]", "x <= 5", "x \\in (-\\infty, 5]"],
    "(-\\infty, 0) \\cup (1, \\infty)": ["(1,\\infty)\\cup(-\\infty,0)", "x < 0 or x > 1"],
    "1 \\pm \\sqrt{2}": ["1-\\sqrt2, 1+\\sqrt2", "x = 1 ± √2"],
    "x=1, y=2": ["y=2, x=1", "(1, 2)", "1 and 2"],
    "(1,200)": ["(1, 200)"],
    "30^\\circ, 60^\\circ": ["60, 30"],
    "\\begin{pmatrix}1&0\\\\-2&\\frac12\\end{pmatrix}": ["\\begin{bmatrix}\n1 & 0 \\\\\n-2 & 0.5 \\\\\n\\end{bmatrix}"],
    # Choices and text
    "C": ["C) Rome", "(C) 12", "Option C", "choice (c)", "C. Vitamin D", "\\textbf{(C)}\\ 5", "**C**: A red one",
          "The correct answer is C.", "C) Both A and B", "[C]", "C (Rome)"],
    "(D) 12": ["D", "12", "D) 12.0"],
    "1642-1651": ["1642–1651", "1642 to 1651"],
    "C_2H_6O": ["C2H6O", "C₂H₆O", "\\mathrm{C_{2}H_{6}O}"],
    "4:30 p.m.": ["4:30 PM", "04:30pm"],
    "131_4": ["131_{4}", "131"],
    "Spider-Man": ["spider man"],
    "221 Baker Street": ["221 baker street"],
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
    # Numbers and units
    "9.1e-31": ["9.2\\times10^{-31}", "0", "\\frac{9}{10^{31}}", "9.1", "9.1\\times10^{31}"],
    "7": ["7万", "7 lakh", "7 Millionen", "7K", "$7 M", "7 ab", "7 m g", "14:02", "9-2", "7 \\pm 1", "7或8", "7‰"],
    "0": ["not 0", "0 \\cdot x", "e^{-900}", "\\frac{1}{60!}"],
    "1990": ["1990s"],
    "40 km/h": ["40 km", "40 km/s", "40 mph"],
    "8\\text{ cm}^2": ["8 cm", "8 cubic centimeters"],
    "30°C": ["30°F", "30 K"],
    "5 mW": ["5 MW"],
    "$9": ["£9", "9 euros", "9 cents", "9%"],
    "3 miles north": ["3 miles south"],
    "x = 4": ["y = 4", "x + y = 4"],
    # Expressions
    "2^{-80}\\sqrt{2}": ["2^{-81}\\sqrt{2}"],
    "\\frac{3^{900}+1}{3^{901}}": ["\\frac13"],
    "10^{-20}x": ["2\\cdot10^{-20}x"],
    "(1, 10^{-20})": ["(1, 10^{-21})"],
    "\\sqrt{2}": ["1.414214", "\\sqrt{2} million", "\\sqrt{2} or so"],
    "3xy": ["3"],
    "2m": ["2"],
    "2 m g": ["2"],
    "\\frac12 mgh": ["\\frac12"],
    "2\\pi r": ["2\\pi"],
    "\\frac{M}{m}": ["\\frac{m}{M}", "1"],
    "|x|": ["x"],
    "\\sqrt{3}\\text{ m}": ["\\sqrt{3}\\text{ cm}"],
    "x \\le 5": ["x < 5", "x \\ge 5", "y \\le 5", "5", "-x \\le -5"],
    "[0, 1)": ["[0, 1]", "(0, 1)", "0, 1"],
    "x + y = 1": ["1", "x - y = 1", "0 = 0"],
    "x=1, y=2": ["x=2, y=1", "2, 1"],
    "1 \\pm \\sqrt{2}": ["1+\\sqrt2"],
    "(1,200)": ["1200"],
    "[3, 1, 2]": ["[1, 2, 3]"],
    "\\begin{pmatrix}1\\\\2\\end{pmatrix}": ["\\begin{pmatrix}1&2\\end{pmatrix}", "(2, 1)"],
    # Choices and text
    "C": ["B", "C or D", "C, D", "C) or D)", "C) Rome D) Bern", "C. Or maybe D", "(C) (D)", "not C", "Cairo", "B) C"],
    "A": ["A dog", "A. B. C. D."],
    "(D) 12": ["D) 13", "C) 12"],
    "1642-1651": ["1700-1709", "-9"],
    "3-1": ["2", "4-2"],
    "N2O": ["NO2", "2NO"],
    "C_2H_6O": ["CH_6O_2", "H_6C_2O_2"],
    "12:30": ["2:05", "0.4"],
    "131_4": ["131_5"],
    "A-B-C": ["A-C-B"],
    "221 Baker Street": ["221", "221 Baker Road"],
    "4 July": ["4", "4 June"],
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
    ("Put it in \\boxed{}: 3 + \\boxed{\\phantom{0}} = 10 gives \\boxed{7}", 1),
    ("As <answer>...</answer> asks: <answer>7</answer>", 1),
    ("\\boxed{\\sqrt{49}}, which is \\boxed{14 \\div 2}", 1),
    ("\\boxed{\\sqrt{49}}, or \\boxed{\\sqrt{64}}", 0),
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


def test_a_box_for_each_part():
    texts = [
        "\\boxed{8} and \\boxed{3}",
        "\\boxed{x=3}, \\boxed{x=8}",
        "\\boxed{3}",
        "\\boxed{3} \\boxed{8} \\boxed{9}",
    ]
    assert [score(text, "3, 8") for text in texts] == [1, 1, 0, 0]
    assert score("\\boxed{3} and \\boxed{800}", "3,800") == 0


def test_a_list_means_any_of_its_golds():
    golds = [None, "", "Mumbai", "Bombay", 0, "\\sqrt{8}"]
    texts = ["Mumbai", "bombay", "0", "2\\sqrt2", "Delhi", "None", "Mumbai or Delhi"]
    assert [score(block(text), golds) for text in texts] == [1, 1, 1, 1, 0, 0, 0]
    assert score("So 5 it is", ["4", "5"], lenient=True) == 1
    assert score(block("0"), [None, ""]) is None


@pytest.mark.parametrize(("gold", "final"), [
    (["", "a", "b"], "a"), (["a"], "a"), ([["a", "b"]], None), ({"value": "a"}, None), (0.1 + 0.2, "0.3"),
    ("<think>\\boxed{1}</think>", "1"), ("\\boxed{1} \\boxed{\\phantom{2}}", "\\phantom{2}"), ("$1,200", "$1,200"),
])  # fmt: skip
def test_the_final_gold_is_what_fingerprints_hold(gold, final):
    assert grading.final_gold(gold) == final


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
        patch.setattr(symbolic_worker, "_ask", None)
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
