import itertools
import json
from pathlib import Path

import pytest

import kit
from kit import Data, rewards
from kit.data.chat import ChatFormat
from kit.data.prompts import identity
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
    ("a.xlsx", b"PK", "Save it as"),
    ("a.parquet", b"PAR1", "not a whole Parquet"),
], ids=lambda value: str(value)[:20])  # fmt: skip
def test_what_cannot_be_read_names_the_cause(look, name, content, message):
    with pytest.raises(kit.KitError, match=message) as problem:
        look(saved(name, content))
    assert problem.value.exit_code == 2


@pytest.mark.parametrize("name", tiny.HUB_RECIPES)
def test_each_datasets_shape_gives_prompts_without_the_gold(cli, name, model):
    settings = [
        f"data.source={tiny.data_file(tiny.rows_for(name))}",
        f"model.name={model}",
        "grpo.max_prompt_tokens=400",
    ]
    result = json.loads(cli("data", name, *(f"--set={s}" for s in settings), "--all", "--json").out)
    assert len(result["rows"]) == 30 and result["dropped"] == {}
    assert not any("SECRET" in row["rendered"] or row["tokens"] > 400 for row in result["rows"])
    expected = {
        "phi4-aha": None,
        "t5-summary": "SECRET item 2 made the news.",
        "qwen-qa-judge": "SECRET: she did, in year 2.",
    }
    assert result["rows"][1]["answer"] == expected.get(name, "2,000" if "gsm8k" in name else "2000")
    if name == "t5-summary":
        assert result["rows"][0]["prompt"][-1]["content"].endswith("Summarise the article above.")
        assert "30 prompts were shortened" in result["warnings"][0]


def test_chats_lose_their_reply_and_join_system_prompts(look):
    turns = [
        {"from": "system", "value": "Theirs."},
        {"from": "human", "value": "q"},
        {"from": "gpt", "value": "\\boxed{5}"},
    ]
    for cell in (turns, json.dumps(turns)):
        (row,) = look([{"Conversations": cell}], system=Path(saved("s.txt", "Ours.\r\n", "utf-16"))).rows
        assert row["prompt"] == [{"role": "system", "content": "Theirs.\n\nOurs."}, {"role": "user", "content": "q"}]
        assert row["answer"] == "5"


@pytest.mark.parametrize("fields", [{"template": "{prompt} {answer}"}, {"prompt": "answer", "answer": "answer"}])
def test_the_gold_cannot_be_put_in_the_prompt(look, fields):
    with pytest.raises(kit.KitError, match=r"gold|give the answer away"):
        look(RECORDS, **fields)


def test_drops_are_counted_by_reason_and_many_are_a_warning(look):
    rows = [
        ("fine", "1"),
        (" ", "1"),
        (None, "1"),
        ("x" * 500, "1"),
        ("a", ""),
        ("b", "First we think.\nThen we think a great deal more."),
    ]
    preview = look([{"prompt": prompt, "answer": gold} for prompt, gold in rows])
    assert preview.dropped == {"empty prompt": 2, "prompt too long": 1, "no gold": 1, "gold has no final answer": 1}
    assert pairs(preview) == [("fine", "1")] and "Over half" in preview.warnings[0]


@pytest.mark.parametrize("is_generated", [False, True])
def test_no_prompt_is_in_both_sets_and_the_stream_can_start_anywhere(recipe, model, is_generated):
    made = []

    def endless():
        for i in itertools.count():
            made.append(i)
            yield ["Sum {}", "sum  {} "][i % 3 == 0].format(i % 40)

    recipe = recipe.replace(data=Data(endless if is_generated else list(itertools.islice(endless(), 120)), held_out=10))
    prompts = Prompts(recipe, ChatFormat.load(model))
    assert len(made) == (50 if is_generated else 120)
    held = {identity(row["prompt"]) for row in prompts.held_out}
    drawn = list(itertools.islice(prompts.stream(), 300))
    assert len(held) == 10 and len({identity(row["prompt"]) for row in drawn} - held) == 30
    assert not held & {identity(row["prompt"]) for row in drawn}
    assert list(itertools.islice(Prompts(recipe, ChatFormat.load(model)).stream(200), 100)) == drawn[200:]


def test_rows_are_kept_on_disk(recipe):
    import tracemalloc

    file = tiny.data_file({"prompt": f"q{i}", "notes": "x" * 20_000} for i in range(1000))
    tracemalloc.start()
    prompts = Prompts(recipe.replace(data=Data(file)), ChatFormat())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert prompts.training_size == 872 and peak < Path(file).stat().st_size / 3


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
