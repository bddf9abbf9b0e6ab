"""Reading rows from files, folders, the hub and Python."""

import json
from pathlib import Path

import pytest

import kit
from kit import Data, rewards
from kit.data.chat import ChatFormat
from kit.data.splits import Prompts
from tests import tiny

CLEAN = [("Café, noir?", "007"), ('Say "hi"\ntwice', "1,200"), ("2 + 2", "four")]
CSV = 'question,answer\n"Café, noir?",007\n"Say ""hi""\ntwice","1,200"\n2 + 2,four\n'
RECORDS = [{"question": question, "answer": answer} for question, answer in CLEAN]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SEMICOLONS = 'question;answer\nCafé, noir?;007\n"Say ""hi""\ntwice";1,200\n2 + 2;four\n'


@pytest.fixture
def look(recipe):
    def preview(source, reward=None, changes=None, **fields):
        changed = recipe.replace(
            data=Data(source, **{"held_out": 0} | fields), rewards=reward or [rewards.correctness()]
        )
        return kit.preview(changed.replace(changes), rows=None)

    return preview


def pairs(preview):
    return [(row["prompt"][-1]["content"], row["answer"]) for row in preview.rows]


def saved(name, content, encoding="utf-8"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(("name", "text"), [
    ("a.csv", CSV),
    ("a.CSV", CSV.replace("\n", "\r\n")),
    ("a.csv", CSV.replace("\n", "\r").rstrip()),
    ("a.csv", "My questions, 2026\n,\n\n" + CSV.replace("007\n", "007\n\n,\n")),
    ("a.csv", CSV.replace("question,answer", " Question , ANSWER ,")),
    ("a.csv", f"```csv\n{CSV}```\n"),
    ("a.csv", SEMICOLONS),
    ("a.csv", "sep=;\n" + SEMICOLONS),
    ("a.tsv", SEMICOLONS.replace(";", "\t")),
    ("a.jsonl", JSONL),
    ("a.jsonl", "\n" + JSONL.replace("\n", "\r\n\r\n")),
    ("a.jsonl", json.dumps(RECORDS, indent=2)),
    ("a.json", JSONL),
    ("a.json", json.dumps(RECORDS)),
    ("a.json", json.dumps({"data": RECORDS})),
])  # fmt: skip
def test_files_as_people_save_them(look, name, text, encoding):
    assert pairs(look(saved(name, text, encoding))) == CLEAN


def test_other_sources(look, tmp_path):
    import datasets

    dataset = datasets.Dataset.from_list(RECORDS)
    dataset.to_parquet("a.parquet")
    dataset.save_to_disk("saved")
    for source in (
        "a.parquet",
        Path("a.parquet"),
        "saved",
        dataset,
        dataset.to_pandas(),
        RECORDS,
        iter(RECORDS),
        lambda: iter(RECORDS),
    ):
        assert pairs(look(source)) == CLEAN


def test_a_dataset_repository_with_a_config_splits_and_a_slice(look):
    Path("repo").mkdir()
    splits = "".join(f"  - split: {split}\n    path: {split}.jsonl\n" for split in ("train", "test"))
    Path("repo/README.md").write_text(f"---\nconfigs:\n- config_name: main\n  data_files:\n{splits}---\n")
    tiny.data_file(tiny.rows_for("gsm8k", 10), "repo/train.jsonl")
    tiny.data_file(tiny.rows_for("gsm8k", 20)[7:], "repo/test.jsonl")
    preview = look("repo", config="main", split="train[:9]", held_out_split="test", held_out=100)
    assert preview.counts == {"train": 7, "held_out": 13}
    assert preview.dropped == {"same prompt as a held-out row": 2}


def test_golds_keep_their_types_and_decimal_commas_are_said(look):
    mixed = [{"prompt": "a", "answer": 18}, {"prompt": "b", "answer": "Paris"}, {"prompt": "c", "answer": 0}]
    assert [gold for _, gold in pairs(look(tiny.data_file(mixed)))] == [18, "Paris", 0]
    preview = look(saved("a.csv", "prompt;answer\nhalf of 5;2,5\n"))
    assert pairs(preview) == [("half of 5", "2.5")] and "decimals" in preview.warnings[0]
    assert pairs(look(saved("a.csv", "prompt,answer\nСколько?,3\n", "cp1251"), encoding="cp1251")) == [
        ("Сколько?", "3")
    ]


@pytest.mark.parametrize(("name", "content", "message"), [
    ("a.jsonl", JSONL + '{"question": "cut', "line 4: this is not valid JSON"),
    ("a.json", '[\n{"question": "a"},\n{question}]', "line 3"),
    ("a.jsonl", JSONL + '{"question": "' + "x" * 2_000_000 + '"}', "line 4: the row is over the limit"),
    ("a.jsonl", '{"question": ' + "[" * 100_000, "nested deeper"),
    ("a.jsonl", '{"question": ' + "[" * 40 + "]" * 40 + "}", "nested deeper"),
    ("a.jsonl", "7\n", "A row is an object"),
    ("a.csv", 'question,answer\na,1\n"open,2\nb,3\n', "line 3: a quotation mark"),
    ("a.csv", "question,answer\na,1\nb, c,2\n", "line 3: more cells"),
    ("a.csv", "question,question\na,1\n", "two columns"),
    ("a.csv", "question,problem,answer\na,b,1\n", "could be 'question' or 'problem'.*question, problem, answer"),
    ("a.csv", "question,answer,solution\na,b,1\n", "Set data.answer"),
    ("a.csv", "frage,antwort\na,1\n", "Set data.prompt to one of: frage, antwort"),
    ("a.csv", "question,answer\n", "no rows"),
    ("a.csv", "", "no rows"),
    ("a.csv", "question,answer\na,\n", "No row is left.*no gold"),
    ("a.csv", "question,answer\nСколько?,3\n".encode("cp1251"), "line 2.*data.encoding"),
    ("a.csv", b"PK\x03\x04", "spreadsheet"),
    ("./a.docx", b"PK", "Save it as"),
    ("a.parquet", b"PAR1", "not a whole Parquet"),
], ids=lambda value: str(value)[:20])  # fmt: skip
def test_what_cannot_be_read_names_the_cause(look, name, content, message):
    with pytest.raises(kit.KitError, match=message) as problem:
        look(saved(name, content))
    assert problem.value.exit_code == 2


@pytest.mark.torch  # a streamed dataset imports it
def test_a_leading_slice_of_a_hub_dataset_is_streamed_kept_and_the_same(recipe, monkeypatch, tmp_path):
    import datasets

    from kit.data import hub_datasets

    # The hub's id leads to a folder whose rows differ in their columns, as real ones do.
    Path("repo").mkdir()
    rows = [{"question": f"q{i}", "answer": i / 2, "turns": [{"role": "user"}]} for i in range(9)]
    tiny.data_file([row | ({"note": "n"} if i == 7 else {}) for i, row in enumerate(rows)], "repo/train-0.jsonl")
    expected = Prompts(recipe.replace(data=Data("repo", split="train[:5]")), ChatFormat())
    Path("repo/train-1.jsonl").write_text("gigabytes that must not be read")
    load, commits = datasets.load_dataset, ["a", None, "b"]
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, *rest, revision=None, **more: load("repo", *rest, **more)
    )
    monkeypatch.setattr(hub_datasets, "_latest_commit", lambda name: commits.pop(0))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def fingerprint(**fields):
        return Prompts(recipe.replace(data=Data("me/large", **fields)), ChatFormat()).fingerprint

    assert fingerprint(split="train[:5]") == expected.fingerprint
    tiny.data_file(rows[::-1], "repo/train-0.jsonl")
    assert fingerprint(limit=5) == expected.fingerprint  # with no network, from the copy
    assert fingerprint(split="train[:5]") != expected.fingerprint  # a new commit is fetched
