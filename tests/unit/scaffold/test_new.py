"""`kit new --data`: a recipe for a file, in the shapes that public datasets have."""

import csv
import json
import re
import shlex
import sqlite3
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import kit
from kit.commands.preflight import chat_format_or_guess
from kit.data.reply_forms import known_answer
from kit.data.splits import Prompts
from kit.recipe.loading import literal
from kit.rewards.base import Batch
from tests.support import tiny

N = range(2, 14)
ODD = 'He said "x" \\n {prompt} """'
TOWNS = "CREATE TABLE town (name VARCHAR, people INTEGER)"
FILLED = TOWNS + ";" + "".join(f"INSERT INTO town VALUES ('SECRET {n}', {n});" for n in range(20))
WEATHER = {"name": "weather", "description": "The forecast.", "parameters": {"day": {"type": "int"}}}


def ask(n):
    return f"What is {n} times 1000?"


def query(n):
    return f"SELECT name FROM town WHERE people > {n}"


def asserts(n):
    return [f"assert times_{n}(1) == {n}", f"assert times_{n}(2) == {2 * n}, 'SECRET'"]


def call(n):
    return {"name": "weather", "arguments": {"day": n}}


def chat(*turns):
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), turns, strict=False)]


def saved(rows, name="rows.jsonl"):
    if name.endswith(".jsonl"):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return name
    table = [list(rows[0]), *([json.dumps(v) if isinstance(v, list | dict) else v for v in r.values()] for r in rows)]
    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for line in table:
            book.active.append(line)
        book.save(name)
    else:
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows(table)
    return name


def database(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    sqlite3.connect(path).executescript(FILLED).connection.close()
    return path


def picture(path, n):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (20, 20), (n, len(path), 0)).save(path)
    return path


@pytest.fixture
def new(cli):
    """The rows that the written recipe trains on. Every one is kept, and its own gold earns full marks."""

    def write(task, file, *options, count=12):
        result = cli("new", "mine", *(["--task", task] if task else []), "--data", file, *options)
        assert result.code == 0, result.err
        assert "never sees" not in result.out and "cannot use" not in result.out
        recipe = kit.load_recipe("mine")
        rows = [row for row, _ in Prompts(recipe, chat_format_or_guess(recipe)[0]).in_source_order()]
        assert len(rows) == count
        if reply := known_answer(recipe, rows[0]):
            assert recipe.rewards.functions[-1].score(Batch.of(rows[:1], [reply])) == [1]
        rows[0]["shown"] = "\n".join(turn["content"] for turn in rows[0]["prompt"])
        assert "SECRET" not in rows[0]["shown"]
        return rows[0]

    return write


# For each shape: its task, a row, what the first prompt must show, and its gold.
SHAPES = {
    "gsm8k": ("math", lambda n: {"question": ask(n), "answer": f"SECRET\n#### {n}000"}, ask(2), "2000"),
    "math-500": (
        "maths",
        lambda n: {"problem": ask(n), "solution": "SECRET", "answer": f"\\frac{{1}}{{{n}}}"},
        ask(2),
        "\\frac{1}{2}",
    ),
    "a passage": (
        "maths",
        lambda n: {"Passage": f"Ann has {n}.", "Question text": "How many has she?", "Answer": str(n)},
        "Ann has 2.\n\nHow many has she?",
        "2",
    ),
    "chats": ("maths", lambda n: {"messages": chat(ask(n), f"SECRET \\boxed{{{n}000}}")}, ask(2), "2000"),
    "mbpp": (
        "code",
        lambda n: {"text": f"Multiply by {n}.", "code": f"def times_{n}(x): return {n} * x", "test_list": asserts(n)},
        "like this one:\nassert times_2(1) == 2",
        None,
    ),
    "asserts": (
        "code",
        lambda n: {"task": f"Write code to multiply by {n}.", "my checks": "\n".join(asserts(n))},
        "like this one:\nassert times_2(1) == 2",
        None,
    ),
    "humaneval": (
        "code",
        lambda n: {
            "prompt": f'def f(x):\n    """Times {n}."""\n',
            "canonical_solution": f"    return {n} * x",
            "entry_point": "f",
            "test": f"def check(candidate):\n    assert candidate(2) == {2 * n}, 'SECRET'",
        },
        "def f(x):",
        None,
    ),
    "apps": (
        "code",
        lambda n: {"question": f"Add {n}.", "input_output": json.dumps({"inputs": ["1"], "outputs": [f"{n + 1}"]})},
        "reads standard input",
        None,
    ),
    "sql-create-context": (
        "sql",
        lambda n: {"answer": query(n), "question": f"Towns over {n}?", "context": TOWNS},
        f"{TOWNS}\n\nTowns",
        query(2),
    ),
    "gretel": (
        "sql",
        lambda n: {"sql_prompt": f"Which towns are over {n}?", "sql_context": FILLED, "sql": query(n)},
        f"{TOWNS};\n\nWhich",
        query(2),
    ),
    "records": (
        "json",
        lambda n: {"note": f"Send {n} red lamps.", "order": {"count": n, "tags": ["red"]}},
        '{"count": "number", "tags": ["text"]}',
        {"count": 2, "tags": ["red"]},
    ),
    "schemas": (
        "json",
        lambda n: {"prompt": f"Send {n}.", "schema": '{"type": "object"}', "completion": f'{{"count": {n}}}'},
        'JSON Schema:\n{"type": "object"}',
        {"count": 2},
    ),
    "mmlu": (
        "choice",
        lambda n: {"question": ask(n), "subject": "sums", "choices": ["x", "y", "z"], "answer": n % 3},
        "C. z",
        "C",
    ),
    "arc": (
        "choice",
        lambda n: {"question": ask(n), "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"},
        "B. y",
        "B",
    ),
    "race": (
        "choice",
        lambda n: {"article": f"Story {n}.", "question": "Who?", "options": ["x", "y"], "answer": "A"},
        "Story 2.\n\nWho?\n\nA. x",
        "A",
    ),
    "labels": (
        "choice",
        lambda n: {"text": f"Review {n}.", "label": "good" if n < 9 else "bad"},
        "one of: bad, good.",
        "good",
    ),
    "xlam": (
        "tools",
        lambda n: {"id": n, "query": f"Day {n}?", "answers": json.dumps([call(n)]), "tools": json.dumps([WEATHER])},
        "Day 2?",
        [call(2)],
    ),
    "tools in the system prompt": (
        "tools",
        lambda n: {"system": "Call weather(day).", "question": f"Day {n}?", "answer": [call(n)] if n % 3 else "Where?"},
        "Call weather(day).",
        [call(2)],
    ),
    "sums": ("tools", lambda n: {"question": ask(n), "answer": f"{n}000"}, "Use the python tool", "2000"),
    "bfcl": (
        "tools",
        lambda n: {"question": [chat(f"Day {n}?")], "function": [WEATHER], "ground_truth": [{"weather": {"day": [n]}}]},
        "Day 2?",
        [{"weather": {"day": [2]}}],
    ),
}
IN_A_TABLE = [("mbpp", "rows.csv"), ("mmlu", "rows.xlsx"), ("records", "rows.csv"), ("bfcl", "rows.csv")]


@pytest.mark.parametrize(("shape", "name"), [*((shape, "rows.jsonl") for shape in SHAPES), *IN_A_TABLE])
def test_a_public_shape(new, shape, name):
    task, row, shown, gold = SHAPES[shape]
    first = new(task if shape in ("gsm8k", "a passage", "sums") else None, saved(list(map(row, N)), name))
    assert shown in first["shown"] and first.get("answer") in (gold, json.dumps(gold))


def test_a_whole_number_is_rewarded_only_where_the_golds_are_whole(new):
    new("maths", saved([{"question": ask(n), "answer": n / 4} for n in N]))
    assert "integer" not in [name for name, _, _ in kit.load_recipe("mine").rewards]


@pytest.mark.parametrize(("file", "options"), [
    ("database/shop/shop.sqlite", []), ("dbs/shop.db", ["--database", "dbs"]), ("shop.db", ["--database", "shop.db"]),
])  # fmt: skip
def test_spider(new, file, options):
    database(file)
    rows = [{"db_id": "shop", "query": query(n), "question": f"Over {n}?", "query_toks": ["SELECT"]} for n in N]
    first = new("sql", saved(rows), *options)
    assert TOWNS in first["shown"] and first["answer"] == query(2)


def test_a_folder_for_each_label(new):
    for n in N:
        picture(f"pets/{'cat' if n < 8 else 'dog'}/{n}.png", n)
    first = new(None, "pets")
    assert "one of: cat, dog." in first["shown"] and first["answer"] == "cat"


@pytest.mark.parametrize(("row", "shown", "gold"), [
    (lambda n: {"question": "How many dots?", "answer": str(n)}, "How many dots?", "2"),
    (lambda n: {"label": "cat" if n < 8 else "dog"}, "one of: cat, dog.", "cat"),
])  # fmt: skip
def test_a_table_of_pictures(new, row, shown, gold):
    first = new(None, saved([{"file_name": picture(f"all/{n}.png", n)} | row(n) for n in N], "metadata.csv"))
    assert shown in first["shown"] and first["answer"] == gold and first["prompt"][-1]["images"]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_odd_names_are_asked_for_and_stay_text(cli, new, suffix):
    file = saved([{ODD: ask(n), "Lösung's": n, "why": "It is a SECRET."} for n in N], f'a "b" {{c}}\\{suffix}')
    refused = cli("new", "--task", "maths", "--data", file)
    assert refused.code == 2 and not Path("recipes").exists()
    assert all(each in refused.err for each in (repr(ODD), "Lösung's", "--set data.answer="))
    first = new("maths", file, "--set", f"data.prompt={ODD}", "--set", "data.answer=Lösung's", "--model", 'a/"b"')
    assert (first["prompt"][-1]["content"], first["answer"]) == (ask(2), "2")
    assert file in cli("recipes", "--json").out.encode().decode("unicode_escape")


@given(st.text(st.characters()))
def test_any_text_is_itself_in_a_recipe(text):
    assert eval(literal(text)) == text and eval(f'""{literal(text)}""') == text


def test_the_name_comes_from_the_file_and_replaces_no_recipe(cli):
    command = ["new", "--task", "maths", "--data", saved([{"question": ask(n), "answer": n} for n in N], "My Sums.csv")]
    assert cli(*command).code == 0 and cli("check", "my-sums", "--no-model").code == 0
    Path("recipes/my_sums.py").write_text("# edited")
    assert "exists" in cli(*command).err and Path("recipes/my_sums.py").read_text() == "# edited"


def test_the_only_column_of_sentences_is_not_taken_for_the_prompt(cli):
    rows = [{"q": f"{n}*1000", "why": "Put three zeros on it.", "answer": n * 1000} for n in N]
    assert "--set data.prompt=COLUMN" in cli("new", "--task", "maths", "--data", saved(rows)).err


def test_long_prompts_get_room(new):
    new("maths", saved([{"question": "Some words. " * 300 + ask(n), "answer": n} for n in N]))


@pytest.mark.parametrize(("shape", "options", "message"), [
    ("mbpp", "--task maths", "No column clearly holds the answers"),
    ("gsm8k", "--task code", "--tests COLUMN"),
    ("gsm8k", "--task sql", "No column clearly holds SQL"),
    ("gsm8k", "--task json", "No column clearly holds JSON"),
    ("gsm8k", "--task vision", "No column holds images"),
    ("gsm8k", "--task cod", "Did you mean 'code'"),
    ("gsm8k", "--task maths --from demo", "no --from"),
    ("records", "--reasoning", "--reasoning is for"),
    ("gsm8k", "--task maths --database a.db", "goes with --task sql"),
    ("gsm8k", "--task maths --set grpo.steps=1", "Edit grpo.steps in the recipe"),
    ("gsm8k", "--task maths --set data.prompt=nope", "question, answer"),
    ("gretel", "--task sql --database nowhere.db", "no file, folder or column"),
    ("gretel", "--task sql --database rows.jsonl", "not a database"),
    ("gretel", "--task sql --database empty.db", "no such table"),
])  # fmt: skip
def test_what_does_not_fit_is_refused_and_nothing_is_written(cli, shape, options, message):
    Path("empty.db").touch()
    result = cli("new", "--data", tiny.data_file(map(SHAPES[shape][1], N)), *options.split())
    assert result.code == 2 and message in result.err and not Path("recipes").exists()


@pytest.mark.parametrize(("row", "message"), [
    (lambda n: {"answer": [call(n)]}, "no prompt names"),
    (lambda n: {"answer": f"weather({n})", "tools": [WEATHER]}, "not JSON calls"),
])  # fmt: skip
def test_calls_that_a_model_could_not_match_are_refused(cli, row, message):
    result = cli("new", "--task", "tools", "--data", saved([{"question": f"Day {n}?"} | row(n) for n in N]))
    assert result.code == 2 and message in result.err


def test_golds_that_python_printed_are_named_as_the_cause(cli):
    file = saved([{"text": f"{n} owls", "seen": str({"bird": "owl", "n": n})} for n in N], "rows.csv")
    result = cli("new", "birds", "--task", "json", "--data", file, "--set", "data.answer=seen")
    assert result.code == 2 and "double quotes" in result.err and not list(Path().glob("recipes/*"))


def written():
    return kit.load_recipe("mine")


def tickets(labels, each=4, names=("body", "queue")):
    """Sorted by label."""
    return [dict(zip(names, (f"Ticket {n} of kind {i} is here.", label), strict=True))
            for i, label in enumerate(labels) for n in range(each)]  # fmt: skip


PAIRS = {
    "labels first": (lambda n: {"queue": "ab"[n % 2] * 3, "body": f"Mail {n}"}, "Mail 2", "aaa", "label"),
    "one known name": (lambda n: {"text": f"Mail {n}", "kind": f"Person {n}"}, "Mail 2", "Person 2", "exact_match"),
    "row numbers": (lambda n: {"id": n, "a": n * 1000, "q": f"{n}*1000"}, "2*1000", "2000", "correctness"),
    "long working": (lambda n: {"w": f"{'SECRET ' * 30}\n#### {n}000", "p": ask(n)}, ask(2), "2000", "correctness"),
    "facts": (lambda n: {"out": f"Town{n}", "in": f"Name the capital of land {n}."}, "land 2", "Town2", "exact_match"),
    "capitals": (
        lambda n: {"land": f"The land of {n} lakes", "Capital": f"T{n}"},
        "capital alone",
        "T2",
        "exact_match",
    ),
    "sums in words": (lambda n: {"q": f"Twice {'one and ' * n}one?", "a": 2 * n + 2}, "Twice", "6", "correctness"),
    "queries": (lambda n: {"query": query(n), "label": ["safe", "bad"][n % 2]}, query(2), "safe", "label"),
    "a third": (lambda n: {"text": f"Mail {n}", "by": f"u{n}", "intent": "xy"[n % 2]}, "intent alone", "x", "label"),
    "copied numbers": (lambda n: {"mail": f"Order {n}0 is late.", "no": f"{n}0"}, "Order 20", "20", "exact_match"),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_two_columns_need_no_names_order_or_task(new, pair):
    row, shown, gold, reward = PAIRS[pair]
    first, recipe = new(None, saved(list(map(row, N)), "rows.csv")), written()
    assert shown in first["shown"] and first["answer"] == gold and recipe.rewards.functions[-1].__name__ == reward
    assert bool(recipe.rewards.layout) == (recipe.grpo.max_new_tokens >= 512) == (reward == "correctness")
    assert (recipe.warm_start, recipe.grpo.learning_rate) == ("auto", "auto")


@pytest.mark.parametrize(("rows", "message"), [
    ([{"en": f"The {n} owls", "fr": f"Les {n} hiboux"} for n in N], "--set data.answer=COLUMN"),
    ([{"text": "ab"[n % 2], "mail": f"Please send me {n} lamps."} for n in N], "Either of 'text' and 'mail'"),
    ([{"q": f"What is {n} mod 3?", "a": n % 3} for n in N], "--task maths for sums"),
    ([{"text": f"Mail {n}", "label": ["x", f"y{n}"]} for n in N], "--task json for the first"),
    (tickets(["Spam", "spam", "ham"]), "'Spam' and 'spam' differ only in case"),
    (tickets(["spam"], 12), "Every gold is 'spam'"),
    (tickets(["spam", "ham"], names=("Win a free lamp", "spam")), "not a header"),
])  # fmt: skip
def test_two_readings_are_refused_with_what_settles_them(cli, rows, message):
    result = cli("new", "--data", saved(rows))
    assert result.code == 2 and message in result.err and not Path("recipes").exists()


@pytest.mark.parametrize(("labels", "system"), [
    (["card_arrival", "card arrival estimate"], "one of: card arrival estimate, card_arrival."),
    (["late, paid", "late"], "one of:\nlate\nlate, paid"),
    ([True, False], "one of: False, True."),
    ([0, 1, 2], "one of: 0, 1, 2."),
    (["A", "B"], "one of: A, B."),
    ([f"kind_{n}" for n in range(77)], "Reply with the label alone."),
    ([f"{'a long name ' * 20}{n}" for n in range(9)], "Reply with the label alone."),
])  # fmt: skip
def test_labels_are_listed_before_the_row_or_else_taught(new, labels, system):
    rows = tickets(labels, names=("body", "class"))
    first, recipe = new(None, saved(rows), count=len(rows)), written()
    assert first["prompt"][0]["content"].endswith(system) and first["prompt"][1]["content"] == rows[0]["body"]
    assert recipe.warm_start == "auto" and not recipe.rewards.layout


def test_labels_and_lengths_come_from_the_whole_of_a_sorted_file(cli):
    rows = tickets(["early"], 2100) + [{"body": f"{'word ' * 200}{n}", "queue": "late " * 40} for n in range(100)]
    assert cli("new", "mine", "--data", saved([*rows, {"body": "word " * 3000, "queue": "early"}])).code == 0
    recipe = written()
    chat = chat_format_or_guess(recipe)[0]
    assert Prompts(recipe, chat).dropped == {"prompt too long": 1} and "early, late late" in recipe.data.system
    assert chat.count(["late " * 40])[0] < recipe.grpo.max_new_tokens < 256


def test_short_replies_get_few_tokens_and_many_prompts(new):
    new(None, saved(tickets(["spam", "ham"], 100)), count=200)
    assert (written().grpo.max_new_tokens, written().grpo.prompts_per_step) == (8, 16)


@pytest.mark.parametrize(("extra", "options", "reasons"), [
    ({}, [], False), ({}, ["--reasoning"], True), ({"solution": "SECRET working."}, [], True),
])  # fmt: skip
def test_labels_get_reasoning_only_when_it_is_asked_for_or_shown(new, extra, options, reasons):
    rows = [row | extra for row in tickets(["spam", "ham"], 6, ("text", "answer"))]
    shown = new(None, saved(rows), *options)["shown"]
    assert "one of: ham, spam." in shown and ("<reasoning>" in shown) == bool(written().rewards.layout) == reasons


@pytest.mark.parametrize(("shape", "reasons"), [("race", False), ("mmlu", True)])
def test_choices_get_reasoning_where_they_are_sums(new, shape, reasons):
    new(None, saved(list(map(SHAPES[shape][1], N))))
    assert bool(written().rewards.layout) == reasons


CELLS = {
    "text": lambda n: f"Please look at mail {n} for me.",
    "short": lambda n: f"Mail {n}",
    "code": lambda n: f"TCK-{n}",
    "two": lambda n: ["bug", "wish"][n % 2],
    "bit": lambda n: n % 2,
    "three": lambda n: ["low", "mid", "high"][n % 3],
    "stars": lambda n: n % 3 + 1,
    "worked": lambda n: f"SECRET \\boxed{{{n}000}}",
}


def table(header):
    """A file whose columns are given as name:kind."""
    columns = [each.split(":") for each in header.split(",")]
    return saved([{name: CELLS[kind](n) for name, kind in columns} for n in N], "rows.csv")


@pytest.mark.parametrize(("header", "gold"), [
    ("text:text,label:two,reference:code", "label"), ("summary:short,text:text,label:two", "label"),
    ("text:text,target:three,label:two", "label"), ("text:text,target:three,stance:two", "stance"),
    ("Issue key:code,Summary:short,Description:text,Priority:three", "Priority"),
    ("Id:code,Score:stars,Summary:short,Text:text", "Score"), ("question:text,answer:short,label:two", "label"),
    ("text:text,category:two,priority:three", "priority"),
])  # fmt: skip
def test_a_second_column_that_could_be_the_gold_is_asked_about(cli, new, header, gold):
    result = cli("new", "--data", table(header))
    assert result.code == 2 and f"{gold!r} could be the gold" in result.err and "--set data.answer=" in result.err
    new("choice", "rows.csv", "--set", f"data.answer={gold}")
    assert written().data.answer == gold


@pytest.mark.parametrize(("header", "gold"), [
    ("text:text,label:bit,label_text:two", "label"), ("text:text,subject:three,label:two", "label"),
    ("question:text,answer:short,category:three", "answer"), ("query:text,response:worked,type:three", "response"),
    ("input:text,target:two,split:three", "target"),
])  # fmt: skip
def test_notes_beside_a_clear_gold_raise_no_doubt(new, header, gold):
    new(None, table(header))
    assert written().data.answer == gold


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_column_that_tells_one_prompts_golds_apart_is_asked_about(cli, is_shown):
    aspects = list(enumerate(["food", "price"]))
    rows = [{"text": f"Meal {n}.", "aspect": a, "label": ["neg", "pos"][(n + i) % 2]} for i, a in aspects for n in N]
    refused = cli("new", "mine", "--data", saved(rows))
    assert refused.code == 2 and "'aspect' tells them apart" in refused.err
    option = re.findall(r"--set '[^']+'", refused.err)[not is_shown]
    assert cli("new", "mine", "--data", "rows.jsonl", *shlex.split(option)).code == 0
    row, _ = next(iter(Prompts(written(), chat_format_or_guess(written())[0]).in_source_order()))
    assert row["prompt"][-1]["content"] == "Meal 2." + "\n\naspect: food" * is_shown


def test_a_labels_own_name_is_not_offered_for_the_prompt(cli):
    rows = [{"text": f"Meal {n}.", "label": i, "mood": ["neg", "pos"][i]} for n in N for i in (0, 1)]
    assert "tells them apart" not in cli("new", "--data", saved(rows)).err


def sums(question, gold):
    return saved([{"question": question(n), "answer": gold(n)} for n in N], "rows.csv")


@pytest.mark.parametrize(("task", "question", "gold", "reply", "score"), [
    (None, lambda n: f"The ZIP code of office {n}?", lambda n: f"{n * 4000 + 1:05}", "8001", 0),
    ("tools", lambda n: f"Write {n} in 8 bits.", lambda n: f"{n:08b}", "10", 0),
    (None, lambda n: f"Which version fixed bug {n}?", lambda n: f"3.{n + 8}", "3.1", 0),
    ("maths", lambda n: f"Reduce 2/{2 * n}.", lambda n: f"1/{n}", "2/4", 0),
    (None, lambda n: f"Write {n}/100 as a decimal.", lambda n: f"{n / 100}", "2/100", 0),
    (None, lambda n: f"What is 1 over {n}?", lambda n: f"1/{n}", "0.5", 1),
    (None, lambda n: f"What do {n} cost at $1.25?", lambda n: f"{n * 1.25:.2f}", "2.5", 1),
    (None, lambda n: f"Find $x$ if $x = {n} + 20$.", lambda n: f"{n + 20:03}", "22", 1),
    (None, ask, lambda n: f"{n},000", "2000", 1),
])  # fmt: skip
def test_an_equal_value_is_wrong_only_where_the_form_is_the_answer(new, task, question, gold, reply, score):
    first = new(task, sums(question, gold))
    replies = [f"<answer>{each}</answer>" for each in (reply, gold(2))]
    assert written().rewards.functions[-1].score(Batch.of([first, first], replies)) == [score, 1]


@pytest.mark.parametrize(("options", "gold", "message"), [
    ([], lambda n: f"3.{n}", "--task choice for names"),
    ([], lambda n: ["fraud, card", "fraud", "card"][n % 3], '["fraud", "card"]'),
])  # fmt: skip
def test_golds_that_would_be_misread_are_refused_unless_taken_as_text(cli, new, options, gold, message):
    result = cli("new", "--data", sums(ask, gold), *options)
    assert result.code == 2 and message in result.err and not Path("recipes").exists()
    assert new("choice", "rows.csv")["answer"] == gold(2)


def test_decimal_commas_are_read_or_asked_about(cli, new):
    refused = cli("new", "--data", sums(ask, lambda n: f"{n},25"))
    assert refused.code == 2 and "--set data.decimal=, to read 2,25 as 2.25" in refused.err
    assert new(None, "rows.csv", "--set", "data.decimal=,")["answer"] == "2.25"


def test_a_comma_in_a_name_makes_no_list(new):
    new(None, sums(ask, lambda n: f"Town {n % 4}, {['Peru', 'Chad'][n % 2]}"))


def test_two_columns_of_texts_and_joined_labels_are_refused(cli):
    result = cli("new", "--data", saved(tickets(["fraud;card", "fraud", "card"], names=("text", "labels"))))
    assert result.code == 2 and "--task json for the first" in result.err


@pytest.mark.parametrize(("ending", "gold"), [
    (lambda n: [("assistant", f"Sorry, not on day {n}." if n < 39 else json.dumps(call(n)))], "Sorry"),
    (lambda n: [("assistant", json.dumps(call(n))), ("tool", "1"), ("assistant", "Dry.")], "arguments"),
])  # fmt: skip
def test_a_chats_gold_is_its_refusal_or_its_call(new, ending, gold):
    chats = [chat(f"Day {n}?") + [{"role": role, "content": text} for role, text in ending(n)] for n in range(42)]
    rows = [{"system": json.dumps([WEATHER]), "tools": [WEATHER], "messages": each} for each in chats]
    assert gold in str(new("tools", saved(rows), count=42)["answer"])


def test_the_stronger_tests_are_used_with_their_packages(new):
    rows = [{"prompt": ask(n), "test_list": asserts(n), "test": f"import yaml\n{asserts(n)[1]}"} for n in N]
    new("code", saved(rows))
    assert 'tests="test", sandbox=Sandbox(packages=["yaml"])' in Path("recipes/mine.py").read_text()
