"""The final answer, choices, short answers, and the form of an expression. The cases are model-labelled."""

import itertools

import pytest

from kit import rewards
from kit.rewards.answers.extraction import final_answer
from kit.rewards.answers.forms import has_form

CITIES = ["Paris", "Lima", "Rome", "Oslo"]
PICKS_B = [
    "B is correct", "*B*", "**B.** Lima", "__B__", "`B`", "$B$", "\\(B\\)", "[B]", "(b)", "\\textbf{(B)} Lima",
    "Option B", "B - Lima", "B: Lima", "B) lima.", "B, since it is in Peru", "B (Lima)", "*B*, as it is in Peru",
    "B because A is in France", "B, not A or C", "B. A coastal city, I think.", "(B). Options A, C and D are wrong.",
    "(B) Lima. (A) Paris is in France.", "B. It lacks vitamin C.", "B. Its mean is 19 °C.", "B is the best answer",
    "B Lima", "Lima (B)", "The answer is Lima, which is option B.",
    "The answer is (B). The answer is (B).", "So the answer is Lima. Therefore, the answer is (B).", "*Answer*: *B*",
    "**Answer:** B", "Answer:\n\n**B**", "Answer: The answer is B", "The answer is (B).\n" * 40 + "The answer is (",
    "The answer is a city. The answer is (B). It is on the coast.", "The answer is B.\nA. Paris: wrong",
    "The answer is (B).\n\nQ: And of Italy?\nA: The answer is (C).",
]  # fmt: skip
HEDGES = [
    "B or C", "B/C", "B, C", "b, c", "B and C", "B & C", "B C", "(B) (C)", "B. No wait, C", "B. Actually C is correct",
    "B, or maybe Rome", "B. Lima or Rome", "B, if not C", "B. It could also be C.", "B is wrong", "(B) is not correct",
    "B. Lima C. Rome D. Oslo A. Paris", "B) Lima\nC) Rome", "(B) Lima (C) Rome", "not B", "either B or C", "B. Rome",
    "Answer:\nB. Lima\nC. Rome", "Answer: B\nOr perhaps C", "The answer is (C). The answer is (B).", "\\boxed{B} or C",
    "The answer is Rome. The answer is (B).", "The answer is (A) or (B). The answer is (B).", "Lima or Rome", "",
    "The answer is (F). The answer is (B).", "B. Hmm, option C.", "B (or C)", "B; C",
]  # fmt: skip
LOOKALIKES = [
    ["O", "A", "B", "AB", "I", "a"], ["A and B", "B and C", "A, B, and C", "(A) only", "B. subtilis", "Both A and B"],
    ["I only", "I and II", "I and II only", "I, II", "II"], ["5", "-5", "5%", "$5", "5!", "(5)", "0.5", ".5", "5."],
    ["Co", "CO", "co", "Aa", "AA", "aa"], ["$\\frac{1}{2}$", "\\boxed{2}", "2", "\\text{x}", "x", "$x$", "2**3", "23"],
    ["The answer is unknown", "unknown", "Answer: B", "The end", "end", "x" * 1200], ["?", "...", "*", "{}", "}", "_"],
]  # fmt: skip


def score(reward, reply, prompt="q", **columns):
    return reward([prompt], [reply], **{name: [value] for name, value in columns.items()})[0]


@pytest.mark.parametrize(("reply", "part", "answers"), [
    ("<think>\\boxed{1}</think><answer> {\"a\": 1}\n</answer>", ' {"a": 1}\n', ['{"a": 1}']),
    ("<answer>\\boxed{18} or 17</answer>", "\\boxed{18} or 17", ["18", "17"]),
    ("<answer>\\boxed{1.5} or 2.5 m</answer>", "\\boxed{1.5} or 2.5 m", ["1.5", "2.5 m"]),
    ("17 or $\\boxed{18}$", "17 or $\\boxed{18}$", ["18", "17"]),
    ("\\boxed{120}, or 2 hours", "\\boxed{120}, or 2 hours", ["120"]),
    ("Answer: 4. So the answer is 5", "Answer: 4. So the answer is 5", ["4.", "5"]),
    ("<answer>}</answer><answer>]</answer>", "]", ["}", "]"]),
])  # fmt: skip
def test_the_final_answer(reply, part, answers):
    assert (final_answer(reply).part, final_answer(reply).answers) == (part, answers)


@pytest.mark.parametrize(("replies", "expected"), [(PICKS_B, 1), (HEDGES, 0)])
@pytest.mark.parametrize("form", ["{}", "<answer>{}</answer>"])
def test_a_letter_with_a_reason_earns_and_a_hedge_does_not(replies, expected, form):
    found = {reply: score(rewards.choice(), form.format(reply), answer="B", choices=CITIES) for reply in replies}
    assert [reply for reply in replies if found[reply] != expected] == []


@pytest.mark.parametrize("choices", LOOKALIKES)
def test_a_choice_is_picked_by_its_own_text_and_by_no_other(choices):
    reward = rewards.choice()
    for (gold, _), (given, text) in itertools.product(enumerate(choices), repeat=2):
        is_its_letter = text == "ABCDEFGHIJ"[gold]
        for reply in (text, f"<answer>{text}</answer>"):
            assert score(reward, reply, answer=gold, choices=choices) == (given == gold or is_its_letter), reply
        row = {"answer": gold, "choices": choices}
        assert score(reward, reward.good_reply(row), **row) == 1
        assert score(reward, f"The answer is ({'ABCDEFGHIJ'[given]}).", **row) == (given == gold)


@pytest.mark.parametrize(("reply", "expected"), [
    ("$\\boxed{B}$. Wait, the answer is (C).", 0), ("The answer is (B). The final answer is $\\boxed{B}$", 1),
    ("It is on the coast. " * 99 + "So (B) is the correct answer.", 1), ("So (A) or (B) is the best choice.", 0),
    ("So (B) is the best answer, and option C is the right choice.", 0),
], ids=range(5))  # fmt: skip
def test_every_way_of_naming_a_choice_must_agree(reply, expected):
    assert score(rewards.choice(), reply, answer="B", choices=CITIES) == expected


def test_every_bracket_counts():
    golds = [" ".join(each) for n in (1, 2, 3) for each in itertools.product(")]}>", repeat=n)]
    for form in ("{}", "<answer>{}</answer>", "So the answer is {}."):
        for spare, expected in (("", 1), (" )", 0), (" }", 0)):
            replies = [form.format(gold + spare) for gold in golds]
            assert set(rewards.exact_match()(completions=replies, answer=golds)) == {expected}


@pytest.mark.parametrize(("reply", "gold", "prompt", "expected"), [
    ("major", "A major", "q", 0), ("a major", "A major", "q", 1), ("A dog", "dog", "q", 1), ("dog", "a dog", "q", 1),
    ("f x", "f(x)", "q", 0), ("1, 2", "(1, 2)", "q", 0), ("(Rome)", "Rome", "q", 1),
    ("So the answer is A.", "(A)", "q", 1), ("(K) kite", "(K)", "q", 1), ("(K), (L)", "(K)", "q", 0),
    ("3", 3.0, "q", 1), ("3", "3.0", "q", 0), ("2,5", 2.5, "q", 1), ("1,200", "1.200", "q", 0),
    ("big dog", "BIG DOG", "Write 'big dog' in upper case.", 0), ("BIG DOG.", "BIG DOG", "In caps: big dog", 1),
    ("hi bob", "Hi, Bob!", "Corrige : hi bob", 0), ("yes", "Yes", "Is it so? Say yes or no.", 1),
    ("The answer is 24. I hope it is correct.", "24", "q", 1), ("The answer is yes, because it is.", "yes", "q", 1),
    ("The answer is Rome. Oslo is also possible.", "Rome", "q", 0), ("The answer is Rome. Oslo. Lima.", "Rome", "q", 0),
    ("rome", "Rome", "Rome is the capital of Italy. Name the capital:", 1),
])  # fmt: skip
def test_what_counts_in_a_short_answer(reply, gold, prompt, expected):
    assert score(rewards.exact_match(), reply, prompt, answer=gold) == expected


def test_strictness_can_be_set():
    assert score(rewards.exact_match(strict=True), "rome", answer="Rome") == 0
    assert score(rewards.exact_match(strict=False), "rome", "In title case: rome", answer="Rome") == 1


@pytest.mark.parametrize(("answer", "gold", "question", "expected"), [
    ("6 + 5x + x^2", "(x+2)(x+3)", "Factor $x^2+5x+6$.", False), ("1(x^2+5x+6)", "(x+2)(x+3)", "Factorise it.", False),
    ("(3+x)(2+x)", "(x+2)(x+3)", "Factor $x^2+5x+6$.", True), ("(x+1)(x+1)", "(x+1)^2", "Factor it.", True),
    ("(1+x)^2", "x^2+2x+1", "Expand (x+1)^2.", False), ("1+2x+x^{2}", "x^2+2x+1", "Expand (x+1)^2.", True),
    ("x^2+x+x+1", "x^2+2x+1", "Expand it.", False), ("(x+1)^2", "x^2+2x+1", "What is its area?", True),
    ("2x + 3x", "5x", "Simplify \\(2x+3x\\).", False), ("17*3", "51", "What is 17 * 3?", False),
    ("1+x", "x+1", "Simplify (1+x)^2/(1+x).", True), ("2+2x", "2(x+1)", "By what factor does it grow?", True),
])  # fmt: skip
def test_an_expression_has_the_form_that_is_asked_for(answer, gold, question, expected):
    assert has_form(answer, gold, question) is expected


def test_an_echo_of_the_question_earns_nothing():
    assert score(rewards.correctness(), "\\boxed{x^2-1}", "Factor x^2 - 1.", answer="(x-1)(x+1)") == 0


@pytest.mark.parametrize(("answer", "gold", "expected"), [
    ("2,5", 2.5, 1), ("12,50 €", "12.5", 1), ("1.234,5", "1234.5", 1), ("0{,}125", "1/8", 1), ("1,200", "1.2", 0),
    ("2, 5", 2.5, 0), ("1,2,5", 2.5, 0), ("3 fifths", 3, 0), ("1 eighth", 1, 0), ("3 fifth graders", 3, 1),
])  # fmt: skip
def test_decimal_commas_and_words_for_parts(answer, gold, expected):
    assert score(rewards.correctness(), f"<answer>{answer}</answer>", answer=gold) == expected
