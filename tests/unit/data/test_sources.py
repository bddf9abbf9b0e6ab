"""Reading rows from files, folders, the hub and Python."""

import datetime
import gzip
import json
import zipfile
from pathlib import Path

import pytest

import kit
from kit import Data
from kit.data.mapping.columns import expected_names
from kit.data.readers import sources
from kit.data.splits import Prompts
from kit.recipe.locations import recorded
from kit.rendering.chat_format import ChatFormat
from tests.support import tiny

CLEAN = [("Café, noir?", "007"), ('Say "hi"\ntwice', "1,200"), ("2 + 2", "four")]
CSV = 'question,answer\n"Café, noir?",007\n"Say ""hi""\ntwice","1,200"\n2 + 2,four\n'
RECORDS = [{"question": question, "answer": answer} for question, answer in CLEAN]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SEMICOLONS = 'question;answer\nCafé, noir?;007\n"Say ""hi""\ntwice";1,200\n2 + 2;four\n'


def pairs(preview):
    return [(row["prompt"][-1]["content"], row["answer"]) for row in preview.rows]


def saved(name, content, encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    raw = content if isinstance(content, bytes) else content.encode(encoding)
    Path(name).write_bytes(gzip.compress(raw) if name.endswith(".gz") and raw is not content else raw)
    return name


def workbook(name, **sheets):
    import openpyxl

    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def read(source, warnings=None, **fields):
    data = Data(source, **fields)
    return list(sources.read(data, expected_names(data), ([] if warnings is None else warnings).append))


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
    ("a.jsonl", f"```jsonl\n// Three rows\n{JSONL}```\n"),
    ("a.jsonl.gz", JSONL),
    ("a.TSV.gz", SEMICOLONS.replace(";", "\t")),
    ("a.json", json.dumps(RECORDS)),
    ("a.json", json.dumps({"data": RECORDS})),
])  # fmt: skip
def test_files_as_people_save_them(look, name, text, encoding):
    declared = encoding if encoding == "cp1252" else None
    assert pairs(look(saved(name, text, encoding), encoding=declared)) == CLEAN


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
    ("a.xlsx", b"PK", "as a workbook"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "not a whole gzip"),
    ("a.jsonl.gz", JSONL.encode(), "take .gz off"),
    ("a.parquet.gz", b"PAR1", "Save it as"),
    ("a.csv", "question,answer\nCafé,1\n".encode() + b"Caf\xe9,2\n", "line 3.*data.encoding"),
    ("a.parquet", b"PAR1", "not a whole Parquet"),
], ids=lambda value: str(value)[:20])  # fmt: skip
def test_what_cannot_be_read_names_the_cause(look, name, content, message):
    with pytest.raises(kit.KitError, match=message) as problem:
        look(saved(name, content))
    assert problem.value.exit_code == 2


@pytest.mark.parametrize(("text", "encodings"), [
    ("½ + ¼", ["cp1252"]), ("£5 “now” – ÀÉÎ", ["cp1252"]), ("Да", []),
    ("ÀÉÎ" * 40, []), ("a stray \0 in a sentence", []), ("padded\0", []),
    ("∑∫√≤≥→", []), ("x" * 301 + "😊" * 40_000, []),
], ids=lambda value: str(value)[:9])  # fmt: skip
def test_text_that_does_not_look_like_prose_is_decoded_wherever_it_comes(text, encodings):
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", *encodings]:
        for before in (0, 20):
            warnings, name = [], saved("a.csv", "prompt\n" + ("p" * 5000 + "\n") * before + text + "\n", encoding)
            rows = read(name, warnings, encoding=encoding if encoding in encodings else None)
            assert rows[-1] == {"prompt": text} and not warnings


@pytest.mark.parametrize(("text", "encoding"), [
    ("prompt\n" + "p\n" * 5000 + "Café\n", "cp1252"), ("prompt\nZażółć\n", "cp1250"), ("prompt\nağaç\n", "cp1254"),
    ("prompt\n你好\n", "gbk"), ("вопрос\nДа\n", "utf-16-le"), ("вопрос\nДа\n", "utf-16-be"),
], ids=lambda value: value[-9:])  # fmt: skip
def test_an_encoding_that_the_bytes_do_not_settle_is_never_guessed(text, encoding):
    name, (column, *_, last) = saved("a.csv", text, encoding), text.split()
    with pytest.raises(kit.KitError, match=r"line \d+.*data\.encoding"):
        read(name)
    assert read(name, encoding=encoding)[-1] == {column: last}


def test_lists_and_globs_are_read_in_order(look):
    names = [saved("my data/1.csv", CSV.rpartition("2 + 2")[0]), saved("my data/2.jsonl.gz", json.dumps(RECORDS[2]))]
    saved("my data/README.md", "Not data.")
    for source in (names, tuple(map(Path, names)), "my data/*", "**/?.*", ["my data/*.csv", names[1]]):
        assert pairs(look(source)) == CLEAN
    assert read(names[::-1], limit=2) == [RECORDS[2], RECORDS[0]]
    assert read(saved("a[1].csv", CSV)) == RECORDS
    read([names[0], saved("b.csv", "prompt,answer\nx,1")], warnings := [])
    assert "only one has prompt, question" in warnings[0]
    for source in ([names[0], "gone.csv"], ["gone.csv", "too.csv"], [names[0], "gone.cvs"], [Path("gone")], "gone/*"):
        with pytest.raises(kit.KitError, match=r"o data file .*gone"):
            read(source)


@pytest.mark.parametrize("prompts", [
    ["cat", "dog?"], ["Explain a.csv", "Fix package.json"], ["a.csv", "What is that?"], ["2*3", "*"],
    ["x" * 300 + " a.csv"],
])  # fmt: skip
def test_a_list_of_prompts_is_not_taken_for_files(prompts):
    saved("a.csv", CSV)
    assert read(prompts) == [{"prompt": prompt} for prompt in prompts]
    assert recorded(prompts) is None


def test_names_are_found_beside_a_recipe_and_recorded_in_full(model, monkeypatch, tmp_path):
    saved("t[1]/a b.csv", CSV)
    saved("t[1]/chat.jinja", "{{ messages }}")
    changes = {"data.source": ["a b.csv"], "data.held_out_source": "*.csv"}
    code = "import pathlib\nrecipe = recipe.replace({'model.chat_template': pathlib.Path('chat.jinja')})"
    recipe = kit.load_recipe(tiny.recipe_file("t[1]", model, changes, code))
    assert recipe.model.chat_template == tmp_path / "t[1]/chat.jinja"
    monkeypatch.chdir("t[1]")
    names = [recorded(source) for source in ("a b.csv", ["a b.csv"], "*.csv")]
    monkeypatch.chdir("/")
    for source in (recipe.data.source, recipe.data.held_out_source, *names):
        assert read(source) == RECORDS
    assert (recorded("owner/name"), recorded(RECORDS)) == ("owner/name", None)


def test_a_folder_of_tables_keeps_its_text_its_splits_and_its_configs():
    golds = ["007", "NA", "3.10", "null"]
    table = "question,answer\n" + "".join(f"q{i},{gold}\n" for i, gold in enumerate(golds))
    saved("quiz/train.csv", table)
    saved("quiz/test.csv.gz", "question;answer\nt;01\n")
    saved("quiz/extra.csv", table)

    def answers(warnings=None, **fields):
        return [row["answer"] for row in read("quiz", warnings, **fields)]

    warnings = []
    assert answers(warnings) == golds and "extra.csv" in warnings[0]
    saved("set [1]/A.CSV", table)
    assert read("set [1]") == read("quiz")
    assert answers(split="train[50%:]+test") == ["3.10", "null", "01"]
    with pytest.raises(kit.KitError, match=r"no split 'tets'. Did you mean 'test'"):
        answers(split="tets")
    configs = "- config_name: a\n  data_files: train.csv\n- config_name: b\n  data_files: test.csv.gz\n"
    configs += "- config_name: c\n  data_files: extra.csv\n  skiprows: 1\n  column_names: [question, answer]\n"
    saved("quiz/README.md", f"---\nconfigs:\n{configs}---\n")
    assert answers(config="b") == ["01"]
    assert answers(config="c") == golds


def test_a_workbook_gives_text_from_the_sheet_with_the_table():
    cells = ["007", 18.0, 0.1 + 0.2, 1e-7, True, datetime.date(2026, 1, 2)]
    table = [["My quiz"], [], [None, "Question", "Answer"], *([None, " q ", cell] for cell in cells)]
    warnings = []
    rows = read(workbook("a.xlsx", notes=[["Read me"], ["first"]], quiz=table), warnings)
    assert rows == [{"Question": "q", "Answer": a} for a in ["007", "18", "0.3", "0.0000001", "TRUE", "2026-01-02"]]
    assert "not 'notes'" in warnings[0] and "dates" in warnings[1]
    assert read("a.xlsx", config="notes") == [{"Read me": "first"}]
    workbook("test.xlsx", quiz=[["prompt"], ["held out"]])
    Path("train.xlsx").write_bytes(Path("a.xlsx").read_bytes())
    assert (read("."), read(".", split="test")) == (rows, [{"prompt": "held out"}])
    with pytest.raises(kit.KitError, match="Did you mean 'quiz'"):
        read("a.xlsx", config="quizz")


def test_limits_are_met_before_any_row_is_read(monkeypatch):
    with Path(saved("array.jsonl", json.dumps(RECORDS, indent=1))).open("ab") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(kit.KitError, match="over 1 GiB"):
        read("array.jsonl", limit=1)
    assert len(read(saved("long.jsonl", json.dumps([{"prompt": "x" * 1000}] * 2000)))) == 2000
    monkeypatch.setattr("kit.data.readers.textfile._ALWAYS_UNPACKED", 1000)
    with pytest.raises(kit.KitError, match="500 times its size"):
        read(saved("a.jsonl.gz", JSONL + "\n" * 1_000_000), limit=1)
    monkeypatch.setattr("kit.data.readers.workbook._UNPACKED_LIMIT", 100_000)
    with zipfile.ZipFile(workbook("a.xlsx", quiz=[["prompt"], ["a"]]), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", " " * 100_000)
    with pytest.raises(kit.KitError, match="limit of 1 GiB for a workbook"):
        read("a.xlsx")


@pytest.mark.parametrize(("text", "header", "count"), [
    ("text,intent\nreset it,help\nsummary,question\nbye,greet\n", "text,intent", 3),
    ("frage,antwort\nsummary,question\n", "frage,antwort", 1),
    ("User says,Bot says\nhi,ho\nprompt,answer\n", "User says,Bot says", 2),
    ("text,intent\n\nsummary,question\n\nbye,greet\n", "text,intent", 2),
    ('text,kind\n"Fill in:\n\nquestion,answer\n1,2",csv\n', "text,kind", 1),
    (",frage\n0,hi\n1,text\n", "frage", 2),
    ("frage,tags\nhi,news|text\nho,sport\n", "frage,tags", 2),
    ("frage\nhi; ho\nhum\n", "frage", 2),
    ("frage,2026\nhi,ho\n", "frage,2026", 1),
    ("Quiz, week 3\n\nfrage;antwort\nhi;2,5\n", "frage,antwort", 1),
    ("Quiz, week 3\n\nfrage,antwort\nhi,ho\n", "frage,antwort", 1),
    ("Summary\nquestion,answer\na,1\n", "question,answer", 1),
    ("Made by,Ann\nquestion,answer\na,1\n", "question,answer", 1),
    ("Name,Quiz\nYear,2026\n\nquestion,answer\na,1\n", "question,answer", 1),
])  # fmt: skip
def test_the_header_is_neither_a_title_nor_a_row_of_data(text, header, count):
    rows = read(saved("a.csv", text))
    assert (",".join(rows[0]), len(rows)) == (header, count)


def test_a_doubtful_title_is_said():
    warnings = []
    read(saved("a.csv", "Made by,Ann\nquestion,answer\na,1\n"), warnings)
    assert "line 2 was taken for the header" in warnings[0] and "Made by, Ann" in warnings[0]


def test_a_dataframes_arrays_become_lists(look):
    import datasets

    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}, {"role": "user", "content": "r"}]
    rows = [{"prompt": turns, "answer": "1", "tests": {"inputs": [[1, 2], [3]]}}]
    frame = datasets.Dataset.from_list(rows).to_pandas()
    assert json.dumps(read(frame)) == json.dumps(rows)
    assert pairs(look(frame)) == pairs(look(frame.to_dict("records"))) == [("r", "1")]


def test_a_map_gets_a_copy_of_each_row_before_the_columns_are_found(look):
    def tidy(row):
        return None if row["de"] == "zwei" else {"prompt": row["de"], "answer": row["n"]}

    preview = look(saved("a.csv", "de,n\neins,01\nzwei,2\ndrei,3\nvier,4\n"), map=tidy, limit=3)
    assert pairs(preview) == [("eins", "01"), ("drei", "3")]
    assert preview.warnings == ["data.map dropped 1 of 3 rows."]
    rows = [{"parts": ["a", "b"]}]
    assert read(rows, map=lambda row: {"prompt": row["parts"].pop()}) == [{"prompt": "b"}]
    assert rows == [{"parts": ["a", "b"]}]


@pytest.mark.parametrize(("function", "message"), [
    (lambda row: {"answer": int(row["answer"])}, "row 2 .*ValueError.*question, answer"),
    (lambda row: next(iter(())), "row 1 .*StopIteration"),
    (lambda row: True, "returned True for row 1"),
    (lambda row: [row, row], "for row 1 .*Return a dict"),
    (lambda row: None, "dropped all 3 rows"),
    (lambda row: {"prompt": "x" * 2_000_000}, "Row 1 .*over the limit"),
])  # fmt: skip
def test_a_map_that_fails_names_the_row(function, message):
    with pytest.raises(kit.KitError, match=message):
        read(RECORDS, map=function)


def test_a_map_that_drops_all_of_an_endless_generator_is_stopped(monkeypatch):
    monkeypatch.setattr(sources, "_MOST_DROPS_IN_A_ROW", 50)
    with pytest.raises(kit.KitError, match="50 rows in a row"):
        read(lambda: iter(lambda: "q", None), map=lambda row: None)


@pytest.mark.torch  # a streamed dataset imports it
def test_a_leading_slice_of_a_hub_dataset_is_streamed_kept_and_the_same(recipe, monkeypatch, tmp_path):
    import datasets

    from kit.data.readers import hub_datasets

    # The hub's id leads to a folder whose rows differ in their columns, as real ones do.
    Path("repo").mkdir()
    rows = [{"question": f"q{i}", "answer": i / 2, "turns": [{"role": "user"}]} for i in range(9)]
    tiny.data_file([row | ({"note": "n"} if i == 7 else {}) for i, row in enumerate(rows)], "repo/train-0.jsonl")
    expected = Prompts(recipe.replace(data=Data(datasets.load_dataset("repo", split="train[:5]"))), ChatFormat())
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
