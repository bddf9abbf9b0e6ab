"""`kit train --from`, on a model that counts its steps."""

import json
import shlex
import shutil
import signal
from pathlib import Path

import pytest

import kit
from kit.data.seen_prompts import RecipePromptFormat, SeenPrompts, signatures_of
from kit.data.splits import Prompts
from kit.rendering.chat_format import ChatFormat
from kit.runs.folder import RunFolder
from kit.support.strict_json import to_json
from tests import scripted
from tests.support import counting, tiny
from tests.support.counting import before_and_after

pytestmark = pytest.mark.usefixtures("no_charts")
FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = [{"prompt": f"<{i}>", "answer": str(i)} for i in range(40)]


@pytest.fixture
def script(monkeypatch):
    return counting.install(monkeypatch)


@pytest.fixture
def train(recipe, script, monkeypatch):
    monkeypatch.setattr("kit.commands.train.command.write_report", lambda run: None)
    usual = {"rewards": [counting.steps_taken], "data.source": ROWS, "grpo.save_every": 1, "grpo.group_size": 2}
    usual |= {"grpo.max_prompt_tokens": 200}
    return lambda out, changes=None, **options: kit.train(
        recipe.replace(usual | (changes or {})), out, check=False, **options
    )


def golds(run, name):
    return {line["answer"] for line in tiny.lines(run, name)}


def test_a_fork_starts_from_its_parent_which_is_before_and_the_reference(train, script, capsys):
    parent = train("a")
    script.backwards.clear()
    run = train("b", {"grpo.beta": 0.1, "grpo.steps": 2}, parent=parent)
    assert "Before training, total reward is 3.000" in capsys.readouterr().out
    assert {e.reference_log_probs[0] for step in script.backwards for episodes, _ in step for e in episodes} == {3}
    assert golds(run, "held_out") == golds(parent, "held_out")
    shutil.rmtree("a")
    for evaluation in (run.evaluation, kit.evaluate(run)):
        assert before_and_after(evaluation) == (3, 5) and '"Before" is step 3 of a,' in str(evaluation)
    assert before_and_after(train("c", parent="b", checkpoint=1).evaluation) == (4, 7)
    assert [path.name for path in Path("c/parent/weights").iterdir()] == ["weight.safetensors"]


def test_the_lora_is_the_parents_and_that_is_said(train, capsys):
    train("a", {"model.lora.targets": ["q_proj"]})
    other = {"model.lora": kit.Lora(rank=2), "model.adapter": "not/used"}
    run = train("b", other, parent="a")
    assert "(rank 4, alpha 8, on q_proj), and not the recipe's (rank 2, alpha 2," in (said := capsys.readouterr().out)
    assert "model.adapter is not used" in said
    assert RunFolder("b").info().recipe.model.lora.as_json() == {"rank": 4, "alpha": 8, "targets": ["q_proj"]}
    assert len(train("b", other | {"grpo.steps": 4}, resume=True).metrics) == 4 and run.recipe.model.lora.rank == 4


def test_what_cannot_be_forked_is_refused_before_anything_is_written(train, tmp_path):
    train("a")
    train("full", {"model.lora": None})
    for changes, options, message in [
        ({"model.name": tiny.weightless(tmp_path / "other")}, {"parent": "a"}, "--set model.name="),
        ({"model.revision": "v2"}, {"parent": "a"}, "another revision"),
        ({"model.lora": None}, {"parent": "a"}, "trained a LoRA"),
        ({}, {"parent": "full"}, "--set model.lora=none"),
        ({}, {"parent": "a", "checkpoint": 9}, "no checkpoint 9"),
        ({}, {"parent": "nowhere"}, "not a run folder"),
        ({}, {"checkpoint": "best"}, "--from"),
    ]:
        with pytest.raises(kit.KitError, match=message):
            train("b", changes, **options)
    assert not Path("b").exists()
    assert before_and_after(train("b", {"model.lora": None}, parent="full").evaluation) == (3, 6)


def test_a_run_resumes_only_from_the_parent_that_it_had(train):
    train("a")
    train("b", parent="a", checkpoint="last")
    for out, options in [("a", {"parent": "b"}), ("b", {"parent": "b"}), ("b", {"parent": "a", "checkpoint": 2})]:
        with pytest.raises(kit.KitError, match="leave out --from"):
            train(out, resume=True, **options)
    train("a", {"grpo.steps": 6}, resume=True)
    run = train("b", {"grpo.steps": 4}, resume=True, parent="a", checkpoint="last")
    assert before_and_after(run.evaluation) == (3, 7)
    for lost in ("trained_on.jsonl", "weights/weight.safetensors"):
        Path("b/parent", lost).write_text("")
        with pytest.raises(kit.KitError, match="damaged or missing"):
            train("b", {"grpo.steps": 5}, resume=True)


@pytest.mark.parametrize("trouble", [lambda: signal.raise_signal(signal.SIGINT), lambda: 1 / 0])
def test_the_printed_command_resumes_after_the_parent_is_gone(model, script, cli, monkeypatch, trouble):
    file = tiny.recipe_file(".", model, code="recipe = recipe.replace(rewards=[lambda completion: int(completion)])")
    kit.train(file, "a", check=False)
    with monkeypatch.context() as patch:
        patch.setattr(scripted.Learner, "set_seed", lambda *_: trouble())
        stopped = cli("train", file, "--from", "a", "--checkpoint", "best", "--set", "model.lora.rank=2", "--no-check")
    shutil.rmtree("a")
    command = shlex.split(stopped.err.partition("To go on: ")[2])
    assert cli(*command[command.index("train") :]).code == 0
    assert before_and_after(kit.Run(next(Path("runs").iterdir())).evaluation) == (3, 6)


@pytest.mark.slow
def test_a_kill_while_it_starts_changes_nothing(train, monkeypatch):
    train("a")
    for count in range(1, 8):
        with monkeypatch.context() as patch, pytest.raises(counting.Killed):
            counting.kill_at(patch, count)
            train(f"b{count}", parent="a", checkpoint=2)
        again = {} if Path(f"b{count}/run.json").exists() else {"parent": "a", "checkpoint": 2}
        assert before_and_after(train(f"b{count}", resume=True, **again).evaluation) == (2, 5)


def test_no_ancestors_prompt_is_held_out_whatever_changed(train, capsys):
    warm = kit.WarmStart(working="answer", steps=2, batch_size=4)
    a = train("a", {"warm_start": warm, "data.system": "Be brief.", "data.example": ("q", "a")})
    in_warm_start = {row["answer"] for line in tiny.lines("a/warm_start", "examples") for row in line["rows"]}
    b = train("b", {"data.source": ROWS[:30], "data.template": "Say {prompt}!", "grpo.seed": 1}, parent="a")
    trained = golds(a, "rollouts") | golds(b, "rollouts") | in_warm_start
    shutil.rmtree("a")
    renamed = [{"question": row["prompt"], "answer": row["answer"], "id": i} for i, row in enumerate(ROWS)]
    changes = {"data.source": renamed, "data.template": "Q: {question}", "data.system": "Other.", "data.held_out": 39}
    c = train("c", changes, parent="b")
    assert len(in_warm_start) == 8 and golds(c, "held_out") == {row["answer"] for row in ROWS} - trained
    assert f"{40 - len(trained)} prompts are held out and not 39" in capsys.readouterr().out
    assert golds(
        train("d", {"data.held_out_source": ROWS[:30], "data.held_out": 9}, parent="b"), "held_out"
    ).isdisjoint(trained)
    assert kit.evaluate(b, data=ROWS).record["dropped"] == {"prompt was trained on": len(trained)}


def test_only_the_steps_up_to_a_checkpoint_count_as_trained_on(train):
    a = train("a", {"grpo.keep_checkpoints": 3})
    first = {line["answer"] for line in tiny.lines(a, "rollouts") if line["step"] == 1}
    held_out = golds(train("b", {"data.held_out": 39}, parent=a, checkpoint=1), "held_out")
    assert len(held_out) == 37 and held_out.isdisjoint(first)


def test_a_parent_of_the_first_release_is_not_executed_and_its_prompts_are_known(train, model):
    shutil.copytree(FIXTURES / "run-format-1-stopped/run", "old")
    Path("old/recipe.py").write_text("raise SystemExit")
    info = json.loads(Path("old/run.json").read_text())
    info["recipe"]["model"]["name"] = model
    Path("old/run.json").write_text(json.dumps(info))
    with pytest.raises(kit.KitError, match="--checkpoint last"):
        train("b", parent="old")
    rows = [{"prompt": f"{i} + 1", "answer": str(i + 1)} for i in range(20)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scripted.Policy, "load", lambda *_: None)
        run = train(
            "b", {"data.source": rows, "data.held_out": 19, "data.template": "{prompt} ="}, parent="old", checkpoint=5
        )
    assert golds(run, "held_out") == {row["answer"] for row in rows} - golds("old", "rollouts")


def test_an_environments_held_out_seeds_are_new_to_the_parent(train):
    game = {"environment": scripted.OneMore, "rewards": [lambda completion: 0], "grpo.max_new_tokens": 44}
    seeded = [{"prompt": "go", "seed": seed} for seed in (0, 2)]
    train("a", game | {"data.source": seeded, "data.held_out": 0})
    b = train("b", game | {"data.source": [{"prompt": "go"}]}, parent="a")
    c = train("c", game | {"data.source": [{"prompt": "go"}]}, parent="b")
    assert [[row["seed"] for row in tiny.lines(run, "held_out")] for run in (b, c)] == [[1, 3], [1, 3]]


def shapes(i):
    choices = {"choices": [f"yes {i}", f"no {i}"], "answer": "A"}
    chat = [
        {"role": role, "content": text} for role, text in (("user", "Hi."), ("assistant", "Yes?"), ("user", f"{i}?"))
    ]
    context = {"template": "{context}: {prompt}"}
    return {
        "a column is the task": (
            {"prompt": "Sum up.", "context": f"text {i}"},
            context,
            {"template": "{prompt} {context}"},
        ),
        "twice": (
            {"prompt": f"what is {i}"},
            {"template": "A {prompt} B {prompt} C"},
            {"template": "{prompt}\n{prompt}"},
        ),
        "choices": ({"prompt": "Which?"} | choices, {}, {"template": "{prompt} {choices[0]} or {choices[1]}"}),
        "alpaca": ({"instruction": "Add.", "input": f"{i}"}, {}, {"template": "{input}: {instruction}"}),
        "shortened": (
            {"article": f"{i} " + "word " * 200},
            {"shorten": True},
            {"shorten": True, "template": "Do sum up this: {prompt}"},
        ),
        "mapped": (
            {"question": f"<{i}>"},
            {"map": lambda row: row | {"prompt": f"So {row['question']}"}, "prompt": "prompt"},
            {},
        ),
        "own system": ({"prompt": "Go.", "system": f"Task {i}."}, {"system": "Ours."}, {"system": "Theirs."}),
        "chat": ({"messages": chat}, {"example": ("q", "a")}, {"template": "Now {prompt}"}),
    }


@pytest.mark.parametrize("shape", shapes(0))
def test_a_row_is_known_under_other_wording_and_its_neighbours_are_not(recipe, model, shape):
    def read(fields):
        data = kit.Data([shapes(i)[shape][0] for i in range(12)], held_out=0, **fields)
        changed = recipe.replace({"data": data, "grpo.max_prompt_tokens": 300})
        return [row for row, _ in Prompts(changed, ChatFormat.load(model)).in_source_order()], RecipePromptFormat.of(
            changed
        )

    one, other = map(read, shapes(0)[shape][1:])
    for (old, then), (new, now) in ((one, other), (other, one)):
        trained = SeenPrompts(mark for row in old[:3] for mark in signatures_of(json.loads(to_json(row)), then))
        assert [trained.include(row, now) for row in new] == [True] * 3 + [False] * 9
