import itertools
import json
from pathlib import Path

import pytest

import kit
from kit import Data
from kit.data.mapping.prompts import identity
from kit.data.splits import Prompts
from kit.rendering.chat_format import ChatFormat
from tests.support import tiny

CLEAN = [("Café, noir?", "007"), ('Say "hi"\ntwice', "1,200"), ("2 + 2", "four")]
RECORDS = [{"question": question, "answer": answer} for question, answer in CLEAN]


def pairs(preview):
    return [(row["prompt"][-1]["content"], row["answer"]) for row in preview.rows]


def saved(name, content, encoding="utf-8"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return name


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
        "qwen-code": None,
        "t5-summary": "SECRET item 2 made the news.",
        "qwen-qa-judge": "SECRET: she did, in year 2.",
    }
    assert result["rows"][1]["answer"] == expected.get(name, "2,000" if name.endswith(("gsm8k", "teacher")) else "2000")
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
