"""Rows that fit two readings stop, each field that the stop names settles it, and well-known shapes do not stop."""

import pyarrow
import pyarrow.parquet
import pytest

import kit
from kit import Data, rewards
from kit.data import ambiguity
from kit.data.splits import Prompts
from kit.rendering.chat_format import ChatFormat
from kit.rewards.base import Batch
from tests.support.shapes import CITIES, assistant, user

PROSE = "The lamp in house {} was lit at six, and the bell rang soon after it."


def first(source, reward=rewards.correctness, **fields):
    """The first row's user turn and gold. `source` may be a function from a number to a row."""
    source = [source(n) for n in range(12)] if callable(source) else source
    recipe = kit.Recipe(model=kit.Model("m"), data=Data(source, held_out=0, **fields), rewards=[reward()])
    row, _ = next(Prompts(recipe, ChatFormat()).in_source_order())
    return row["prompt"][-1]["content"], row.get("answer")


def golds(*values):
    return lambda n: {"question": f"q{n}", "answer": values[n % len(values)]}


def beside(make, **columns):
    return lambda n: make(n) | {name: each(n) if callable(each) else each for name, each in columns.items()}


def asked(**columns):
    return beside(lambda n: {"question": f"q{n}"}, **columns)


def yes_or_no(n):
    return ["no", "yes"][n % 2]


@pytest.mark.parametrize(("row", "field", "readings"), [
    (asked(correct_answer=str, label="easy"), "answer", ["easy", "0"]),
    (asked(reference="R-{}".format, label=yes_or_no), "answer", ["R-0", "no"]),
    (asked(answer="7", **{"Right Answer": str}), "answer", ["7", "0"]),
    (asked(label="easy", reward_model={"ground_truth": "5"}), "answer", ["easy", "5"]),
    (asked(Answer="x", answer=str), "answer", ["x", "0"]),
    (asked(output="A guess.", expected_output=str), "answer", ["A guess.", "0"]),
    (asked(options=CITIES, answer="A", answer_index=lambda n: n % 3), "answer", ["A", "A"]),
    (beside(golds(1, 2, 3), choices=[1, 2, 3, 4]), "gold_is", ["B", "A"]),
    (beside(golds(1, 2), choices=CITIES), "gold_is", ["B", "A"]),
    (beside(golds("0", "2"), choices=["2", "1", "0"]), "gold_is", ["C", "A"]),
    (golds("['1', 'one']"), "gold_is", [["1", "one"], "['1', 'one']"]),
    (golds("She has 1 + 1 apples, so it is 2."), "gold_is", ["She has 1 + 1 apples, so it is 2."]),
    (golds("2,5", "3"), "decimal", ["2.5", "2,5"]),
    (golds("1.000", "950"), "decimal", ["1000", "1.000"]),
    (golds("2,5 €", "3.5 €"), "decimal", ["2.5 €", "2,5 €"]),
])  # fmt: skip
def test_each_setting_that_a_stop_names_gives_its_gold(row, field, readings):
    with pytest.raises(ambiguity.Ambiguous, match=f"data.{field}=") as stop:
        first(row)
    assert [first(row, **{field: value})[1] for value, _ in stop.value.settings] == readings


@pytest.mark.parametrize(("row", "fields", "shown"), [
    (lambda n: {"review": f"Film {n}", "question": "Praise?", "answer": yes_or_no(n)}, {}, "Praise?\n\nreview: Film 0"),
    (lambda n: {"mail": f"Send {n} now", "question": "Count?", "answer": n}, {}, "Count?\n\nmail: Send 0 now"),
    (lambda n: {"q1": f"Is it {n}?", "q2": "Or not?", "label": n % 2}, {"prompt": "q1"}, "Is it 0?\n\nq2: Or not?"),
    (beside(golds("x"), Bericht=PROSE.format), {}, f"q0\n\nBericht: {PROSE.format(0)}"),
    (beside(golds("x"), passage="It is x."), {"template": "Say: {prompt}"}, "Say: It is x.\n\nq0"),
    (beside(golds("x"), code="ring(mo)"), {}, "q0\n\ncode: ring(mo)"),
    (beside(golds("x"), options=["fast", "slow"]), {}, "q0\n\noptions: fast\n\nslow"),
    (
        lambda n: {"question": f"q{n // 2}", "answer": f"Car {n}", "label": yes_or_no(n)}, {"answer": "label"},
        "q0\n\nanswer: Car 0",
    ),
    (lambda n: {"word": f"w{n}", "text": f"A w{n}.", "label": n % 2}, {}, "A w0.\n\nword: w0"),
    (
        beside(golds("x"), context={"title": ["Mo", "Al"], "sentences": [["Hi.", " Go."], ["No."]]}), {},
        "title: Mo\nsentences: Hi. Go.\n\ntitle: Al\nsentences: No.\n\nq0",
    ),
])  # fmt: skip
def test_a_part_of_the_question_is_shown_or_left_out_on_purpose(row, fields, shown):
    with pytest.raises(ambiguity.Ambiguous, match=r"data\.context=") as stop:
        first(row, **fields)
    showing, hiding = (first(row, **fields, context=value)[0] for value, _ in stop.value.settings)
    assert showing == shown and "\n" not in hiding


@pytest.mark.parametrize("leak", [
    {"stars": lambda n: n % 2 * 4 + 1}, {"verdict": lambda n: f"Surely {yes_or_no(n)}, says {n}"}, {"explanation": str},
    {"id": str},
])  # fmt: skip
def test_a_column_that_gives_the_gold_away_is_never_offered(leak):
    assert first(beside(lambda n: {"question": f"q{n // 2}", "answer": yes_or_no(n)}, **leak)) == ("q0", "no")


@pytest.mark.parametrize(("late", "message"), [
    ({"answer": "2,5"}, "data.decimal"), ({"question": "q0", "aspect": "b"}, "'aspect' tells"),
    ({"text": "Hi"}, "'text'"),
])  # fmt: skip
def test_a_doubt_that_begins_late_in_the_file_stops_too(monkeypatch, late, message):
    monkeypatch.setattr(ambiguity, "ROWS", 5)
    rows = [{"question": f"q{n}", "aspect": "a", "answer": str(n)} for n in range(40)]
    with pytest.raises(ambiguity.Ambiguous, match=message):
        first([*rows[:-1], rows[-1] | late])


WORKED = "Take {0} and keep it, which gives \\boxed{{{0}}}.".format
PUBLIC = {
    "gsm8k": (golds("Add.\n#### 1,080", "Add.\n#### 7"), {}, "q0", "1,080"),
    "math": (lambda n: {"problem": f"q{n}", "solution": WORKED(n), "answer": str(n)}, {}, "q0", "0"),
    "roots": (golds(*["\\sqrt{2}"] * 10, "1,2", "0.5"), {}, "q0", "\\sqrt{2}"),
    "numina": (asked(solution=WORKED, messages=lambda n: [user(f"q{n}"), assistant(WORKED(n))]), {}, "q0", "0"),
    "mmlu-pro": (
        asked(options=CITIES, answer=lambda n: "ABC"[n % 3], answer_index=lambda n: n % 3, cot_content=PROSE.format),
        {}, "q0\n\nA. Oslo", "A",
    ),
    "winogrande": (lambda n: {"sentence": f"s{n}", "option1": "x", "option2": "y", "answer": "2"}, {}, "s0\n\nA", "B"),
    "race": (asked(article="Story.", options=CITIES, answer="A"), {}, "Story.\n\nq0\n\nA. Oslo", "A"),
    "squad": (asked(context="Mo rang.", answers={"text": ["Mo"], "answer_start": [0]}), {}, "Mo rang.\n\nq0", ["Mo"]),
    "cut": (asked(passage="Mo rang.", answer="Mo"), {"shorten": True}, "q0\n\nMo rang.", "Mo"),
    "sciq": (asked(support=PROSE.format, distractor1="x", correct_answer="bell"), {}, "q0", "bell"),
    "pubmedqa": (
        asked(context={"contexts": ["One.", "Two."], "labels": ["AIM"]}, long_answer=PROSE.format, decision="yes"),
        {"answer": "decision"}, "One.\n\nTwo.\n\nq0", "yes",
    ),
    "banking77": (lambda n: {"text": f"t{n}", "label": n % 2, "label_text": yes_or_no(n)}, {}, "t0", 0),
    "dolly": (lambda n: {"instruction": f"q{n}", "context": "", "response": "r", "category": "qa"}, {}, "q0", "r"),
    "alpaca": (
        lambda n: {"instruction": "Sort it.", "input": f"{n}, 2", "output": "r", "text": f"Q: Sort it. {n}, 2 A: r"},
        {}, "Sort it.\n\n0, 2", "r",
    ),
    "prices": (golds("1.000", "12,50 €"), {}, "q0", "1000"),
    "places": (golds("1.000", "0.125"), {}, "q0", "1.000"),
}  # fmt: skip


@pytest.mark.parametrize("name", PUBLIC)
def test_rows_with_one_reading_do_not_stop(name):
    row, fields, opening, gold = PUBLIC[name]
    text, answer = first(row, **fields)
    assert text.startswith(opening) and answer == gold


@pytest.mark.parametrize(("other", "gold"), [("2,5", "1000"), ("2.5", "1.000")])
def test_a_column_between_semicolons_has_one_decimal_sign(tmp_path, other, gold):
    (file := tmp_path / "a.csv").write_text(f"question;answer\nTen hundreds?;1.000\nHalf of 5?;{other}\n")
    assert first(file)[1] == gold


@pytest.mark.parametrize(("cell", "right", "wrong"), [
    ("2.000 €", "2000", "2,000 €"), ("2,00 €", "2 €", "2.000 €"), ("7,- €", "7.00", "70"), ("1,250", "1.25", "1250"),
])  # fmt: skip
@pytest.mark.parametrize("is_a_file", [True, False])
def test_replies_are_read_with_the_golds_decimal_sign(tmp_path, is_a_file, cell, right, wrong):
    (file := tmp_path / "a.csv").write_text(f"question;answer\nOne?;{cell}\nTwo?;1,50 €\n")
    source = file if is_a_file else [{"question": "One?", "answer": cell}, {"question": "Two?", "answer": "1,50 €"}]
    recipe = kit.Recipe(model=kit.Model("m"), data=Data(source, held_out=0), rewards=[rewards.correctness()])
    row, _ = next(Prompts(recipe, ChatFormat()).in_source_order())
    replies = [f"<answer>{each}</answer>" for each in (cell, row["answer"], right, wrong)]
    assert rewards.correctness().score(Batch.of([row] * 4, replies)) == [1, 1, 1, 0]


def test_one_prompt_with_different_tests_stops():
    row = beside(lambda n: {"prompt": "import re"}, about=PROSE.format, test="assert f() == {}".format)
    with pytest.raises(ambiguity.Ambiguous, match=r'data\.prompt="about"'):
        first(row, rewards.python_tests)
    assert first(row, rewards.python_tests, prompt="about")[0] == PROSE.format(0)


def test_unused_distractors_get_a_warning(recipe):
    rows = list(map(PUBLIC["sciq"][0], range(12)))
    prompts = Prompts(recipe.replace(data=Data(rows, held_out=0), rewards=[rewards.exact_match()]), ChatFormat())
    assert any("'support', 'distractor1'" in warning for warning in prompts.warnings)


def test_scoring_doubts_the_gold_too(recipe):
    with pytest.raises(ambiguity.Ambiguous, match="'correct_answer'"):
        row = {"label": "easy", "correct_answer": "2", "completion": "2"}
        kit.score(recipe.replace(rewards=[rewards.correctness()]), [row])


def test_nulls_are_part_of_a_gold_unless_parquet_added_them(tmp_path):
    rows = [{"question": "a", "answer": {"x": [{"y": 1}]}}, {"question": "b", "answer": {"x": [{"w": 2}], "z": 3}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert first(tmp_path / "a.parquet", rewards.json_fields)[1] == {"x": [{"y": 1}]}
    assert first([{"question": "a", "answer": {"x": None}}], rewards.json_fields)[1] == {"x": None}
