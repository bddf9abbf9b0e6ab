"""`kit predict`, and that it, chat, training and evaluation prompt the model alike."""

import csv
import gzip
import json
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import kit
from kit import rewards
from kit.commands import predict
from kit.commands.predict_journal import Answer, Journal
from kit.commands.trained_model import TrainedModel
from kit.data.writers import inert
from kit.rewards.definition import definition_of
from kit.rewards.predictions import Predictor
from kit.runs import files
from tests import scripted
from tests.integration.test_agents import ask, user
from tests.support import tiny
from tests.unit.data.test_sources import workbook

ADDED = ["reply", "prediction", "error"]


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def reworded(row):
    """Reads its gold, and drops rows on it."""
    is_kept = int(row["total"]) >= 0
    return {"prompt": f"{row['lang']}: {row['body']}", "answer": row["total"]} if is_kept else None


def started(i):
    return [{"role": "user", "content": f"q{i}"}, {"role": "assistant", "content": "So, "}]


SCHEMA = [{"name": "f", "description": "F.", "parameters": {"x": {"type": "string"}}}]
# A source's row without its gold; the gold; the recipe's changes; and text that the model must be shown.
SHAPES = {
    "template": (
        lambda i: {"question": f"q{i}", "meta": {"unit": "m"}},
        {"answer": "1"},
        {"data.template": "{question} in {meta.unit} {x}", "data.example": ("a", "b"), "data.system": "Hi."},
        " in m {x}",
    ),
    "system": (lambda i: {"instruction": f"q{i}", "input": "in", "system": "S"}, {"output": "1"}, {}, "system\nS"),
    "context": (lambda i: {"question": f"q{i}", "passage": ["p", "r"]}, {"answer": "1"}, {}, "p\n\nr\n\nq"),
    "choices": (lambda i: {"question": f"q{i}", "options": ["x", "y"]}, {"answer": 0}, {}, "A. x\nB. y"),
    "shorten": (
        lambda i: {"text": f"q{i} " + "long " * 400},
        {"summary": "1"},
        {"data.shorten": True, "data.template": "{prompt} END", "grpo.max_prompt_tokens": 96},
        " END",
    ),
    "continue_reply": (lambda i: {"messages": started(i)}, {"answer": "1"}, {"data.continue_reply": True}, "So,"),
    "map": (lambda i: {"body": f"q{i}", "lang": "en"}, {"total": "1"}, {"data.map": reworded}, "en: q"),
    "tools": (lambda i: {"prompt": f"q{i}"}, {"answer": "1"}, {"tools": [add]}, "Add two numbers"),
    "tools column": (lambda i: {"query": f"q{i}", "tools": SCHEMA}, {"answer": "1"}, {}, '"F."'),
}


def length(completion):
    return len(completion)


def train(recipe, rows, changes=None, **fields):
    quick = {"grpo.steps": 1, "grpo.group_size": 2, "grpo.max_prompt_tokens": 900, "data.prove": False}
    recipe = recipe.replace(data=kit.Data(rows, held_out=3), **{"rewards": [length]} | fields)
    return kit.train(recipe.replace(quick | (changes or {})), "run", check=False)


def asked(script):
    """The token ids that were sampled from, since the last call."""
    ids = {tuple(alike.token_ids) for batch in script.requests for alike in batch}
    script.requests.clear()
    return ids


@pytest.fixture
def script(monkeypatch):
    return scripted.install(monkeypatch)


@pytest.fixture
def echo(monkeypatch, recipe):
    """A run whose model says the last word of its prompt, with its script."""

    def write(chat, request, copy):
        said = chat.decode_continuation(request.token_ids).rpartition("user\n")[2].partition("<|im_end|>")[0]
        return chat.encode_reply(said.split()[-1])

    script = scripted.install(monkeypatch, write)
    rows = [{"text": f"{i} {word}", "label": word} for i, word in enumerate(["Card_Lost", "ok"] * 4)]
    train(recipe, rows, {"grpo.max_new_tokens": 16, "grpo.max_prompt_tokens": 96}, rewards=[rewards.label()])
    return script


@pytest.mark.parametrize("name", SHAPES)
def test_training_evaluation_chat_and_predict_give_the_same_token_ids(recipe, script, name):
    make, gold, changes, shown = SHAPES[name]
    rows = [make(i) for i in range(6)]
    run = train(recipe, [row | gold for row in rows], changes)
    trained = asked(script)  # three rows in its step, and three held out
    chat = TrainedModel(run).chat
    assert len(trained) == 6 and all(shown in chat.decode_continuation(ids) for ids in trained)
    for given in (rows, [row | dict.fromkeys(gold, "-7") for row in rows]):
        assert all(row["reply"] for row in kit.predict(run, given)) and asked(script) == trained
    for row in rows:
        kit.chat(run, next(iter(row.values())) if name in ("shorten", "tools") else json.dumps(row))
    assert asked(script) == trained
    after = [reply["text"] for reply in tiny.lines(run, "replies/after")]
    assert [row["reply"] for row in kit.predict(run, "run/held_out.jsonl")] == after and asked(script) < trained

    info = files.read_json(Path("run/run.json"))  # as an earlier release left it
    files.write_json(Path("run/run.json"), {key: info[key] for key in info.keys() - {"source_shape", "labels"}})
    assert kit.predict(run, rows) and asked(script) == trained


@pytest.mark.parametrize("name", ["map", "tools"])
def test_the_recipes_code_is_asked_for_and_never_taken_from_the_folder(recipe, script, name):
    make, gold, changes, _ = SHAPES[name]
    run = train(recipe, [make(i) | gold for i in range(6)], changes)
    Path("run/recipe.py").write_text("open('executed', 'w')")
    for given in (None, recipe):
        with pytest.raises(kit.KitError, match=f"{name}, which is code.*Add --recipe"):
            kit.predict("run", [make(0)], recipe=given)
    assert kit.predict("run", [make(0)], recipe=run.recipe)[0]["reply"] and not Path("executed").exists()
    if name == "map":
        with pytest.raises(kit.KitError, match="Add --recipe"):
            kit.chat("run", "q")
        with pytest.raises(kit.KitError, match="also needs lang"):
            kit.chat(run, "q")
        with pytest.raises(kit.KitError, match="also reads 'lang'"):  # though every training row had the same
            kit.predict(run, [{"body": "q"}])


TABLE = [
    ["id", "text", "reply", "", "price"],
    ["007", " so card-lost ", "mine", "", "2,5"],
    ["", "", "", "", ""],
    ["008", 'a;"b"\nok', "=1+1", "note", ""],
    ["008", "long " * 200, "", "", "1.000"],
    ["009", "=A1", "", "", ""],
    ["010", "-5", "", "", ""],
    ["011", "x" * 30, "", "", ""],
]
ANSWERS = [
    ["card-lost", "Card_Lost", None],
    [None, None, "empty prompt"],
    ["ok", "ok", None],
    [None, None, "prompt too long"],
    ["=A1", None, "no answer in the reply"],
    ["-5", None, "no answer in the reply"],
    ["x" * 16, None, "reply cut off at grpo.max_new_tokens"],
]


def test_every_row_comes_back_whole_in_each_format(echo, cli):
    with gzip.open("in.csv.gz", "wt", newline="") as file:
        csv.writer(file, delimiter=";").writerows(TABLE)
    for suffix in ("csv", "jsonl", "parquet"):
        result = cli("predict", "run", "in.csv.gz", "--out", f"out.{suffix}", "--json")
        assert "answers are in reply_2, prediction, error" in result.err and not result.code, result.err
        assert json.loads(result.out)["rows"] == 7
    names = ["id", "text", "reply", "Unnamed: 3", "price", "reply_2", "prediction", "error"]
    whole = [[*row, *answer] for row, answer in zip(TABLE[1:], ANSWERS, strict=True)]
    assert [[row.get(name) for name in names] for row in files.read_lines(Path("out.jsonl"))] == whole
    assert pq.read_table("out.parquet").to_pylist() == [dict(zip(names, row, strict=True)) for row in whole]
    with Path("out.csv").open(newline="") as file:
        whole[4][5] = "'=A1"
        assert list(csv.reader(file)) == [names, *([cell or "" for cell in row] for row in whole)]
    assert sorted(path.name for path in Path().glob("out*")) == ["out.csv", "out.jsonl", "out.parquet"]

    Path("one.csv").write_text("question\nok\n\nok\n\n")
    assert [row["prediction"] for row in kit.predict("run", "one.csv")] == ["ok", None, "ok"]
    pq.write_table(table := pa.table({"text": ["ok"], "n": pa.array([1], pa.int8())}), "in.parquet")
    assert pq.read_table(kit.predict("run", "in.parquet", "typed.parquet").out).drop(ADDED) == table
    kit.predict("run", [{"text": "ok", "n": 1, "e": {}}, {"text": "ok", "n": [2]}], "mixed.parquet")
    assert pq.read_table("mixed.parquet", columns=["n", "e"]).to_pydict() == {"n": ["1", "[2]"], "e": ["{}", None]}


def test_a_workbooks_and_a_frames_cells_come_back_as_they_were(echo):
    import pandas as pd

    book = workbook("in.xlsx", rows=[["text", "id"], [" ok ", "007"], [None, None], ["ok", 3]])
    frame = pd.DataFrame({"text": ["ok", None], "id": pd.to_datetime([None, "2020-01-01"])})
    for source, expected in [
        (book, [(" ok ", "007", "ok"), ("", "", None), ("ok", "3", "ok")]),
        (frame, [("ok", None, "ok"), (None, pd.Timestamp("2020-01-01"), None)]),
    ]:
        assert [(row["text"], row["id"], row["prediction"]) for row in kit.predict("run", source)] == expected


def test_files_as_they_are_saved_lose_no_row_and_no_cell(echo, capsys):
    import pandas as pd

    for text, cells in [
        ("text\nhello\ntext\n```\n", [["hello"], ["text"], ["```"]]),
        ("text,id\na,1\n\nb,2\n\n", [["a", "1"], ["", ""], ["b", "2"]]),
        ("text,,\r\nhello,,b\r\n", [["hello", "", "b"]]),
        ("text\nlost; help\nhi; there\n", [["lost; help"], ["hi; there"]]),
        ("text\nlost, help\nhi; there\n", [["lost, help"], ["hi; there"]]),
        ('text\r\n"a\r\nb"\r\n', [["a\r\nb"]]),
        ("text;price\nok;1,5\n", [["ok", "1,5"]]),
    ]:
        Path("in.csv").write_bytes(text.encode())
        assert [list(row.values())[:-3] for row in kit.predict("run", "in.csv")] == cells
    assert "decimals" not in capsys.readouterr().err
    frame = pd.DataFrame({"id": [7], "text": ["ok"], "x": [-float("inf")], "b": [b"\xff"]}).set_index("id")
    (row,) = files.read_lines(kit.predict("run", frame, "out.jsonl").out)
    assert list(row.values())[:-3] == [7, "ok", "-inf", "/w=="]
    Path("in.csv").write_bytes("text\ncafé\n".encode("cp1252"))
    with pytest.raises(kit.KitError, match="set --encoding"):
        kit.predict("run", "in.csv")
    assert kit.predict("run", "in.csv", encoding="cp1252")[0]["text"] == "café"
    asked(echo)
    kit.predict("run", [{"text": "ok"}, {"text": "ok", "system": "Training had no such column."}])
    assert len(asked(echo)) == 1


@pytest.mark.parametrize(
    ("tag", "outcome"),
    [
        (lambda row: "!" * (int(row["days"]) > 99), "also reads 'days'"),
        (lambda row: "!" * (row.get("tier") == "platinum"), "also reads 'tier'"),
        (lambda row: "!" * (dict(row).get("tier") == "gold"), "also reads 'tier'"),
        (lambda row: "!" * (row["total"] == "29"), "also reads 'total'"),
        (lambda row: row.get("tier", "") if row["text"] == "new" else "", "column that the row lacks: tier"),
        (lambda row: row["total"] if row["text"] == "new" else "", "needs a value for this row: total"),
    ],
)
def test_no_training_value_reaches_a_prompt_through_the_map(recipe, script, tag, outcome):
    rows = [{"text": f"q{i}", "days": "1", "tier": "gold" if i == 29 else "", "total": str(i)} for i in range(30)]
    run = train(recipe, rows, {"data.map": lambda row: {"prompt": row["text"] + tag(row), "answer": int(row["total"])}})
    asked(script)
    try:
        said = kit.predict(run, [{"text": "new"}])[0]["error"]
    except kit.KitError as refusal:
        said = str(refusal)
    assert outcome in said and not asked(script)
    assert kit.predict(run, [{name.title(): value for name, value in rows[0].items()}])[0]["reply"]


@pytest.mark.parametrize("changes", [{}, {"data.map": lambda row: {**row, "answer": int(row["answer"])}}])
def test_an_agent_needs_no_gold_and_its_failure_keeps_the_reply(monkeypatch, recipe, capsys, changes):
    def agent(base_url, api_key, subject, answer):
        golds.append(answer)
        return float(ask(base_url, api_key, [user(subject)])["content"] == str(int(answer)))

    golds = []
    scripted.install(monkeypatch, lambda chat, *_: chat.encode_reply("4"))
    rows = [{"prompt": f"q{i}", "subject": "s", "answer": str(i)} for i in range(6)]
    run = train(recipe, rows, changes, agent=agent)
    (row,) = kit.predict(run, [{"Prompt": "q", "Subject": "s"}])
    assert (row["reply"], row["prediction"], golds[-1]) == ("4", "4", None) and "agent raised" in row["error"]
    assert kit.chat(run, {"prompt": "q", "Subject": "s"}).text == "4" and "agent raised" in capsys.readouterr().err


def test_tools_are_run_and_answers_that_differ_are_marked(monkeypatch, recipe):
    def write(chat, request, copy):
        if "<tool_response>\n7" in chat.decode_continuation(request.token_ids):
            return chat.encode_reply("<answer>7</answer><answer>4</answer>")
        return chat.encode_reply('<tool_call>\n{"name": "add", "arguments": {"a": 3, "b": 4}}\n</tool_call>')

    scripted.install(monkeypatch, write)
    (row,) = kit.predict(train(recipe, list("abcdef"), {"grpo.max_new_tokens": 300}, tools=[add]), ["3 + 4"])
    assert (row["prediction"], row["error"]) == ("7, 4", "several answers in the reply")


def test_a_question_is_not_asked_without_its_choices(recipe, script):
    run = train(recipe, [{"question": f"q{i}", "choices": ["x", "y"], "answer": "A"} for i in range(6)])
    rows = kit.predict(run, [{"question": "q", "choices": choices} for choices in (None, "u|v|w")])
    assert [(row["reply"], row["error"]) for row in rows] == 2 * [(None, "no list of choices")]
    with pytest.raises(kit.KitError, match="also needs choices"):
        kit.chat(run, "q")
    assert kit.chat(run, "q\nA. x\nB. y").text


@pytest.mark.parametrize(("reply", "gold", "score"), [("a b", "a_b?", 1), ("a_b?", "a_b?", 1), ("a_b?", "a_b", 0)])
def test_a_labels_question_mark_may_be_left_out_and_not_added(reply, gold, score):
    from tests.unit.rewards.test_task_rewards import score as scored

    assert scored(rewards.label(), reply, answer=gold) == score


def test_no_file_is_overwritten(echo):
    Path("in").mkdir()
    kept = {Path(name): "text\nok\n" for name in ("in/a.csv", "mine.csv", "new.csv.progress")}
    for path, text in kept.items():
        path.write_text(text)
    for source, out, words in [
        ("in/a.csv", "in/../in/a.csv", "is the input"),
        ("in", "in/b.csv", "in its folder"),
        ("in/a.csv", "mine.csv", "exists"),
        ("in/a.csv", "new.csv", "in the way"),
        ("in/a.csv", "run/metrics.jsonl", "belongs to the run"),
        ("in/a.csv", "out.xlsx", "suffix"),
        ("in/a.csv", "o" * 248 + ".csv", "limit of 230 bytes"),
        ([{"body": "ok", "label": "ok"}], "out.csv", "no column 'text'.*no header, add a first line"),
        ({"text": "ok"}, "out.csv", "one row, put it in a list"),
    ]:
        with pytest.raises(kit.KitError, match=words):
            kit.predict("run", source, out)
    assert {path: path.read_text() for path in kept} == kept
    held = Journal(Path("out.csv.progress"), 1)
    with pytest.raises(kit.KitError, match="Another process"):
        kit.predict("run", ["ok"], "out.csv")
    held.close(is_spent=True)


@pytest.mark.parametrize("change", [None, "input", "weights"])
def test_it_goes_on_after_an_interruption_unless_something_changed(echo, monkeypatch, capsys, change):
    rows, add = [f"{i} ok" for i in range(10)], Journal.add

    def interrupting(journal, place, answer):
        add(journal, place, answer)
        if journal.done.count(1) == 4:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(predict, "_ROWS_AT_ONCE", 4)
    with monkeypatch.context() as patch, pytest.raises(kit.KitError, match="Stopped after 4 of 10 rows"):
        patch.setattr(Journal, "add", interrupting)
        kit.predict("run", rows, "out.jsonl")
    with Path("out.jsonl.progress").open("a") as file:
        file.write('[4, "half a li')
    if change == "input":
        rows[0] = "0 card lost"
    elif change == "weights":
        (policy := scripted.Policy(None)).weight = 9.0
        policy.save(Path("run/adapter"))
    asked(echo), capsys.readouterr()
    kit.predict("run", rows, "out.jsonl")
    assert len(asked(echo)) == (10 if change else 6)
    assert (f"another version of the {change}." in capsys.readouterr().err) == bool(change)
    assert list(files.read_lines(Path("out.jsonl"))) == kit.predict("run", rows)


KILLED = """
import os, pytest, kit
from kit.commands.predict_journal import Journal
from tests import scripted
scripted.install(pytest.MonkeyPatch())
add = Journal.add
Journal.add = lambda journal, *answer: os.kill(os.getpid(), 9) if journal.done.count(1) == 5 else add(journal, *answer)
kit.predict("run", list("abcdefgh"), "out.jsonl")
"""


@pytest.mark.slow
def test_it_goes_on_after_a_kill(recipe, script):
    train(recipe, list("abcdef"))
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.insert(0, {root!r})\n{KILLED}"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -9
    asked(script)
    kit.predict("run", list("abcdefgh"), "out.jsonl")
    assert len(asked(script)) == 3 and tiny.lines(".", "out") == kit.predict("run", list("abcdefgh"))


def test_a_journal_gives_its_answers_in_the_rows_order():
    journal = Journal(Path("progress"), 3)
    journal.begin({})
    for place in (2, 0, 1):
        journal.add(place, Answer(str(place)))
    assert [answer.reply for answer in journal.answers()] == ["0", "1", "2"]
    journal.close(is_spent=True)


@pytest.mark.parametrize(
    ("golds", "reward", "says", "prediction"),
    [
        ([0, 1], rewards.choice(), "B. y", "1"),
        (["x", "y"], rewards.choice(), "Answer: B", "y"),
        (["A", "B"], rewards.choice(), "y", "B"),
        (["x", "y"], rewards.correctness(), r"\boxed{B}", "y"),
        (["A", "B"], rewards.choice(), "A or B", None),
        (["A", "B"], rewards.choice(), "Z", None),
    ],
)
def test_a_choice_is_spelt_as_the_golds_are_and_scores_as_the_run_did(
    monkeypatch, recipe, golds, reward, says, prediction
):
    scripted.install(monkeypatch, lambda chat, *_: chat.encode_reply(says))
    rows = [{"question": f"q{i}", "choices": ["x", "y"], "answer": golds[i % 2]} for i in range(8)]
    run = train(recipe, rows, {"grpo.max_new_tokens": 16}, rewards=[reward])
    held = {row["question"] for row in tiny.lines(run, "held_out")}
    answered = kit.predict("run", [row for row in rows if row["question"] in held])
    assert {row["prediction"] for row in answered} == {prediction}
    score = sum(row["prediction"] == str(row["answer"]) for row in answered) / 3
    assert score == pytest.approx(run.evaluation.record["metrics"][reward.__name__]["after"])


@pytest.mark.parametrize(
    ("reward", "reply", "prediction"),
    [
        (rewards.correctness(), r"<think>\boxed{1}</think> \boxed{-5}", "-5"),
        (rewards.correctness(), "-5", None),
        (rewards.correctness(bare=True), "-5", "-5"),
        (rewards.correctness(), r"\boxed{1/2} = \boxed{0.5}", "0.5"),
        (rewards.correctness(), r"\boxed{1} \boxed{2}", "1, 2"),
        (rewards.gate(rewards.repetition(), when=rewards.label()), "card lost.", "Card_Lost"),
        (rewards.exact_match(), "The answer is Lima", "Lima"),
        (rewards.json_fields(), 'Here:\n```json\n{"a":  1}\n```', '{"a": 1}'),
        (rewards.json_fields(), '{"a": ', None),
        (rewards.sql("db"), "So:\n```sql\nSELECT 1\n```", "SELECT 1"),
        (rewards.python_tests(), "```python\ndef f(): ...\n```\n```python\nf()\n```", "def f(): ..."),
        (rewards.python_tests(), "    x = 1\n    return x", "    x = 1\n    return x"),
        (rewards.python_tests(), "I cannot do that.", None),
        (rewards.python_tests(), "Sorry", None),
        (rewards.sql("db"), "I cannot do that.", None),
        (rewards.label(), "reverted payment", "reverted_payment?"),
        (rewards.tool_call(), '{"name": "f", "arguments": {"x": 1}}', '[{"name": "f", "arguments": {"x": 1}}]'),
        (length, "<answer> 7 </answer>", "7"),
        (length, "Dear Ann,\nhello", "Dear Ann,\nhello"),
    ],
)
def test_a_prediction_is_what_the_reward_reads(reward, reply, prediction):
    assert Predictor([definition_of(reward)], ["Card_Lost", "reverted_payment?"])(reply, [], {}) == prediction


def test_a_formula_is_made_text_and_a_number_is_left_alone():
    formulas, others = ["=1+1", " @SUM(A1)", "-2+3+cmd|'x'!A0", "+A1", "\t=1", "- a"], ["-5", "+1.5e3", "-1,000", "a=1"]
    assert [inert(text) for text in formulas + others] == [f"'{text}" for text in formulas] + others
