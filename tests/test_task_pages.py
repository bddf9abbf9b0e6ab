"""The recipes and examples in the docs, and the shipped recipes for those tasks."""

import re
from pathlib import Path

import pytest

import kit
from kit.checks.replies import declared_good, known_answer
from kit.data.chat import ChatFormat
from kit.data.splits import Prompts
from tests import scripted, tiny

DOCS = Path(__file__).parents[1] / "docs"
PAGES = sorted(DOCS.glob("tasks/*.md"))


def example(page):
    return re.search(r"^```python\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)[1]


@pytest.mark.parametrize("source", [*PAGES, "demo-extract", "qwen-countdown", "qwen-sql", "qwen-code"], ids=str)
def test_it_passes_the_check_and_sees_a_model_that_learns_the_task(source, model, monkeypatch, no_charts):
    changes = {"model.name": model, "model.bits": 16, "data.limit": 30, "data.held_out": 8, "grpo.steps": 1}
    changes |= {"grpo.max_prompt_tokens": 900, "grpo.max_new_tokens": 300, "grpo.group_size": 2}
    if source == "qwen-code":
        changes["data.source"] = tiny.data_file(tiny.rows_for(source))
    if source in PAGES:
        Path("task.py").write_text(example(source))
    recipe = kit.load_recipe("task.py" if source in PAGES else source, changes)
    rows = [row for row, _ in Prompts(recipe, ChatFormat.load(model)).in_source_order()]

    def write(chat, request, copy):
        row = next(row for row in rows if chat.encode(row["prompt"]) == request.token_ids)
        has_learnt = script.backwards or copy
        return chat.encode_reply(declared_good(recipe, row) or known_answer(recipe, row) if has_learnt else "No idea.")

    script = scripted.install(monkeypatch, write)
    record = kit.train(recipe, "run").evaluation.record
    assert record["metric"] and (record["verdict"], record["overall"][record["headline"]]["gain"]) == ("better", 1)


def test_the_sandboxs_example():
    code = example(DOCS / "sandbox.md")
    exec(code, {})
    assert code.count("assert sandbox") == 4
