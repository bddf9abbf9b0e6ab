"""The recipes and examples in the docs, and the shipped recipes for those tasks."""

import json
import re
import runpy
from pathlib import Path

import pytest

import kit
from kit.data.reply_forms import declared_good, known_answer
from kit.data.splits import Prompts
from kit.rendering.chat_format import ChatFormat
from tests import scripted
from tests.support import tiny
from tests.support.marks import slow, slow_but

DOCS = Path(__file__).parents[2] / "docs"
PLAYED = ("tools", "environments")
EVERY_PAGE = sorted([*DOCS.parent.glob("*.md"), *DOCS.rglob("*.md")])
WITH_A_RECIPE = [page for page in EVERY_PAGE if "\nrecipe = Recipe(" in page.read_text(encoding="utf-8")]
PAGES = [page for page in WITH_A_RECIPE if page.stem not in (*PLAYED, "images", "agents")]  # tested elsewhere
SHIPPED = [
    "demo-extract",
    "qwen-countdown",
    "qwen-sql",
    "qwen-code",
    "qwen-sudoku",
    "qwen-fast-code",
    "qwen3-indonesian",
]
HUB_SHAPES = {"qwen-code": "qwen-code", "qwen3-indonesian": "qwen3-math"}


def example(page):
    return re.search(r"^```python\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)[1]


def good_reply(recipe, row):
    reply = declared_good(recipe, row) or known_answer(recipe, row) or str(row["answer"])
    return recipe.rewards.layout.reply("So.", reply) if recipe.rewards.layout and not recipe.data.good_reply else reply


@pytest.mark.parametrize(
    "source", slow_but([*PAGES, *SHIPPED], DOCS.parent / "README.md"), ids=lambda source: Path(source).stem
)
def test_it_passes_the_check_and_sees_a_model_that_learns_the_task(source, model, monkeypatch, no_charts):
    changes = {"model.name": model, "model.bits": 16, "data.limit": 30, "data.held_out": 8, "grpo.steps": 1}
    changes |= {"grpo.max_prompt_tokens": 900, "grpo.max_new_tokens": 600, "grpo.group_size": 2}
    if source in HUB_SHAPES:
        changes["data.source"] = tiny.data_file(tiny.rows_for(HUB_SHAPES[source]))
    if source == "qwen-fast-code":
        changes["data.source"] = [{"prompt": f"Multiply {n}.", "sizes": (2, 3, n)} for n in range(1, 20)]
        changes["eval.metric"] = "product/right"
    if source in PAGES:
        Path("questions.csv").write_text("question,answer\n" + "".join(f"{n} + 1,{n + 1}\n" for n in range(30)))
        Path("task.py").write_text(example(source))
    recipe = kit.load_recipe("task.py" if source in PAGES else source, changes)
    rows = [row for row, _ in Prompts(recipe, ChatFormat.load(model)).in_source_order()]

    def write(chat, request, copy):
        row = next(row for row in rows if chat.encode(row["prompt"]) == request.token_ids)
        has_learnt = script.backwards or copy
        return chat.encode_reply(good_reply(recipe, row) if has_learnt else "No idea.")

    script = scripted.install(monkeypatch, write)
    record = kit.train(recipe, "run").evaluation.record
    assert record["metric"] or Path(source).stem in ("README", "maths", "from-trl")  # accuracy or the total decides
    assert (record["verdict"], record["overall"][record["headline"]]["gain"]) == ("better", 1)


def uses_the_tools(so_far):
    results = re.findall(r"<tool_response>\n(\d+)", so_far)
    if len(results) == 2:
        return f"<answer>{results[1]}</answer>"
    call = {"name": "stock", "arguments": {"part": re.search(r"stock of (part-\d+)", so_far)[1]}}
    if results:
        call = {"name": "python", "arguments": {"code": f"{results[0]} ** 2"}}
    return f"<tool_call>{json.dumps(call)}</tool_call>"


def halves(so_far):
    low, high = 1, 20
    for hint in re.findall(r"Higher|Lower", so_far):
        low, high = ((low + high) // 2 + 1, high) if hint == "Higher" else (low, (low + high) // 2 - 1)
    return str((low + high) // 2)


def plays_wordle(so_far):
    names = runpy.run_path(str(DOCS.parent / "recipes/qwen_wordle.py"))
    told = [("".join(line[::4]), "".join(line[2::4])) for line in re.findall(r"(?:\w:[GYX] ?){5}", so_far)]
    fitting = (word for word in names["WORDS"] if all(names["marks"](guess, word) == marks for guess, marks in told))
    return f"<guess>{next(fitting)}</guess>"


def multiplies(so_far):
    if result := re.search(r"<tool_response>\n(\d+)", so_far):
        return f"<answer>{result[1]}</answer>"
    call = {
        "name": "calculator",
        "arguments": {"expression": "*".join(re.search(r"(\d+) times (\d+)", so_far).groups())},
    }
    return f"<tool_call>{json.dumps(call)}</tool_call>"


@pytest.mark.parametrize(("source", "player"), [
    ("environments", halves),
    *slow(("tools", uses_the_tools), ("qwen-wordle", plays_wordle), ("demo-tools", multiplies)),
])  # fmt: skip
def test_a_task_of_several_turns_can_be_won(source, player, model, monkeypatch, no_charts):
    if source in PLAYED:
        Path("task.py").write_text(example(DOCS / f"tasks/{source}.md"))
        source = "task.py"
    changes = {"model.name": model, "model.bits": 16, "data.held_out": 8, "grpo.steps": 1, "grpo.group_size": 2}
    recipe = kit.load_recipe(source, changes | {"grpo.max_prompt_tokens": 1200, "grpo.max_new_tokens": 900})

    def write(chat, request, copy):
        return chat.encode_reply(
            player(chat.decode_continuation(request.token_ids)) if script.backwards or copy else "No idea."
        )

    script = scripted.install(monkeypatch, write)
    record = kit.train(recipe, "run").evaluation.record
    assert (record["verdict"], record["overall"][record["headline"]]["gain"]) == ("better", 1)


def test_the_tutorial_as_far_as_it_needs_no_weights(cli, model, monkeypatch, no_charts):
    page = DOCS / "tutorial.md"
    exec(example(page).replace("range(600)", "range(30)"), {})
    scripted.install(monkeypatch)
    commands = [line.split()[1:] for line in page.read_text(encoding="utf-8").splitlines() if line.startswith("kit ")]
    more = {"new": ["--model", model], "train": ["--set", "grpo.steps=2"]}
    for command in commands:
        if command[0] in ("new", "data", "plan", "train", "report") or "--no-model" in command:
            result = cli(*command, *more.get(command[0], []))
            assert result.code == 0, result.err
    assert kit.Run("runs/shop").status == "finished"


def test_the_sandboxs_example():
    code = example(DOCS / "sandbox.md")
    exec(code, {})
    assert code.count("assert sandbox") == 4
