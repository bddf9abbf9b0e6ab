"""The rule behind "kept" and "forgot"."""

from types import SimpleNamespace

import pytest

from kit.data.retain_rows import GENERAL_ROWS, retain_rows
from kit.evaluation.retention import FORGOT, KEPT, UNSURE, Comparison, Retention, rightness


def replies(*runs, has_golds=True):
    """From (count, text) pairs. `{}` is the prompt's gold, and a text that ends in … is truncated."""
    texts = [text for count, text in runs for _ in range(count)]
    return [
        {"prompt": [{"role": "user", "content": f"q{i}"}], "answer": f"gold{i}x" if has_golds else None}
        | {"text": text.format(f"gold{i}x"), "cut_off": text.endswith("…")}
        for i, text in enumerate(texts)
    ]


RIGHT = [(64, "It is {}.")]


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (RIGHT, RIGHT, KEPT),
        (RIGHT, [(64, "{}")], KEPT),  # other wording
        (RIGHT, [(64, "Well, {}, and besides…")], KEPT),
        (RIGHT, [(64, "42")], FORGOT),
        (RIGHT, [(64, "<think>{}</think>42")], FORGOT),
        (RIGHT, [(64, "Let me think…")], UNSURE),
        (RIGHT, [(60, "{}"), (4, "no")], UNSURE),  # no loss is shown, and none is ruled out
        (RIGHT, [(54, "{}"), (10, "no")], FORGOT),
        ([(8, "{}")], [(8, "{}")], UNSURE),
        ([(256, "{}")], [(246, "{}"), (10, "no")], KEPT),  # a true loss, within the margin
        ([(52, "{}"), (12, "Well…")], [(12, "no"), (52, "{}")], UNSURE),  # as many may have been gained
        ([(192, "{}"), (64, "Well…")], [(40, "no"), (216, "{}")], UNSURE),  # brevity does not make up for a loss
    ],
)
def test_the_verdict_by_answers(before, after, verdict):
    record = Comparison(replies(*before), replies(*after)).record({})
    assert (record["verdict"], record["measure"]) == (verdict, "answers")
    assert record["gain_low"] <= record["gain"] <= record["gain_high"]


@pytest.mark.parametrize(
    ("after", "log_ratio", "verdict"),
    [
        ("It is {}.", -9, KEPT),
        ("{}, I think", -9, KEPT),
        ("Something else", -0.1, KEPT),  # a near-tie fell the other way
        ("42", -9, FORGOT),
        ("It is 42.", -9, FORGOT),
        ("Let me think…", -9, UNSURE),
    ],
)
def test_the_verdict_without_golds(after, log_ratio, verdict):
    comparison = Comparison(replies(*RIGHT, has_golds=False), replies((64, after), has_golds=False))
    record = comparison.record(dict.fromkeys(comparison.needs_likelihood, log_ratio))
    assert (record["verdict"], record["measure"]) == (verdict, "likelihood")


def test_a_model_that_got_few_right_cannot_keep_them_by_losing_all():
    comparison = Comparison(replies((4, "{}"), (252, "not{}")), replies((256, "42")))
    assert comparison.record(dict.fromkeys(comparison.needs_likelihood, -9))["verdict"] == FORGOT


@pytest.mark.parametrize(
    ("text", "gold", "cut_off", "score"),
    [
        ("So it is 1,000.", 1000, False, 1),
        ("7 and 3 make 10", "7", False, 0),
        ("It is a pear", "A", False, 0),
        ("In new york, I think", ["NYC", "New York"], False, 1),
        ("Samantha", "Sam", False, 0),
        ("1111111", "Sam", True, 0),
        ("First, 11", "Sam", True, None),
    ],
)
def test_a_reply_to_a_users_row(text, gold, cut_off, score):
    assert rightness({"text": text, "answer": gold, "cut_off": cut_off}) == score


def test_no_one_reply_answers_many_of_the_general_prompts(recipe):
    rows, _ = retain_rows(recipe.replace({"eval.retain": True}), SimpleNamespace(question=["user"]))
    assert len({row["prompt"][0]["content"] for row in rows}) == GENERAL_ROWS
    for text in ("", "5", "The answer is 12.", "billing", '{"label": "yes"}', "SELECT * FROM t"):
        assert sum(rightness(row | {"text": text, "cut_off": False}) for row in rows) <= 1


def test_lost_replies_are_shown_first_and_never_in_a_sentence():
    after = replies((40, "Surely {}"), (24, "42"))
    record = Comparison(replies(*RIGHT), after).record({}) | {"own_rows": True, "remedy": "Do less."}
    assert record["changed"][0] == {"prompt": "q40", "before": "It is gold40x.", "after": "42", "lost": True}
    assert "gold40x" in str(Retention(record))
    assert Retention(record).sentences() == [
        "Retention: forgot. On 64 prompts of eval.retain, right answers went from 100% to 62% (-49 to -24 points).",
        "Do less.",
    ]
