"""`kit eval RECIPE`, on a model whose replies are given."""

import json
import random
import re
import statistics
from pathlib import Path

import pytest

import kit
from kit.evaluation.baseline import mean_interval
from tests import scripted
from tests.support import counting, tiny

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def baseline(recipe, monkeypatch):
    """Each prompt is a name and a number: how many of its four samples are right. The others are 1 to 3."""

    def write(chat, request, copy):
        right = int(re.search(r"right (\d)", chat.decode(request.token_ids))[1])
        return chat.encode_reply("7" if copy < right else str(copy))

    def evaluate(rights, rewards, changes=None):
        rows = [{"prompt": f"{i} right {right}", "answer": "7"} for i, right in enumerate(rights)]
        return kit.evaluate(recipe.replace({"rewards": rewards} | (changes or {})), data=rows)

    scripted.install(monkeypatch, write)
    return evaluate


def means(levels):
    return {name: level["mean"] for name, level in levels.items()}


def nearness(completion):
    return int(completion) / 8


def size(completion):
    return int(completion)


RIGHT = kit.rewards.correctness(bare=True)


def test_the_shares_and_pass_at_k_are_those_of_the_samples(baseline):
    result = baseline([4, 4, 2, 1, 0, 0, 0, 0], [RIGHT], {"eval.pass_at": 3})
    record = result.record
    assert (record["n"], result.verdict, record["overall"]["strict_accuracy"]["mean"]) == (8, "can learn", 0.5)
    assert means(record["solved"]) == {"always": 0.25, "sometimes": 0.25, "never": 0.5}
    assert means(record["pass_at_k"]) == pytest.approx({"1": 11 / 32, "2": (2 + 5 / 6 + 1 / 2) / 8, "4": 0.5})
    assert record["groups"]["varied"]["mean"] == 0.25 and "pass@3" in str(result)


def test_no_interval_passes_the_limit_on_tokens_or_turns(recipe, monkeypatch):
    rows = [{"prompt": f"Question {i}", "tied": False} for i in range(4)]
    scripted.install(monkeypatch, lambda chat, request, copy: [7] * request.max_tokens)
    overall = kit.evaluate(recipe, data=rows).record["overall"]
    assert overall["length"]["low"] < overall["length"]["high"] == recipe.grpo.max_new_tokens

    scripted.install(monkeypatch, lambda chat, request, copy: [7, 2])
    game = recipe.replace(scripted.IN_TWO_TURNS | {"grpo.max_turns": 2})
    turns = kit.evaluate(game, data=rows).record["overall"]["turns"]
    assert turns["low"] < turns["mean"] == turns["high"] == 2


@pytest.mark.parametrize(("rights", "rewards", "metric", "verdict", "never", "says"), [
    ([4] * 5, [RIGHT], None, "already solved", 0, "harder"),
    ([0] * 5, [RIGHT], None, "nothing to learn from", 1, 'warm_start="auto"'),
    ([1] + [0] * 7, [RIGHT], None, "little to learn from", 7 / 8, "12% of 8 groups"),
    ([0] * 5, [RIGHT, nearness], None, "little to learn from", 1, "strict accuracy does in none"),
    ([0] * 5, [nearness], "nearness", "can learn", 1, "when nearness is 1"),
    ([0] * 5, [nearness], None, "can learn", None, "set eval.metric"),
    ([2] * 5, [size], "size", "can learn", None, "whose top is 1"),
    ([0] * 5, [lambda completion: 1 / 0], None, "no verdict", None, "ZeroDivisionError"),
])  # fmt: skip
def test_the_verdict_rests_on_what_varies_and_solved_needs_full_marks(
    baseline, rights, rewards, metric, verdict, never, says
):
    result = baseline(rights, rewards, {"eval.metric": metric})
    solved = result.record["solved"]
    assert (result.verdict, solved and solved["never"]["mean"]) == (verdict, never)
    assert says in " ".join(str(result).split())


def test_a_judge_that_compares_has_no_score_alone_but_its_groups_count(baseline, monkeypatch):
    def score(batch):
        return [
            None if batch.group_ids.count(group) < 2 else int(text) / 8
            for text, group in zip(batch.texts, batch.group_ids, strict=True)
        ]

    result = baseline([0] * 5, [kit.rewards.base.Reward("judge", score, {"compare": True})])
    assert result.verdict == "can learn" and result.record["overall"]["reward"]["mean"] is None and str(result)


@pytest.mark.parametrize(
    "changes", [{}, scripted.IN_TWO_TURNS, {"tools": [kit.tools.python()], "grpo.max_prompt_tokens": 2000}]
)
def test_it_is_the_before_of_training_which_prints_it_first(recipe, monkeypatch, capsys, changes):
    scripted.install(monkeypatch)
    recipe = recipe.replace(changes)
    level = kit.evaluate(recipe).record["overall"]["reward"]
    assert not list(Path().iterdir())
    assert kit.train(recipe, "run", check=False).evaluation.record["overall"]["reward"]["before"] == level["mean"]
    out = capsys.readouterr().out
    assert out.index(f"Before training, total reward is {level['mean']:.3f} ({level['low']:.3f} to") < out.index(
        "step 1/"
    )


def test_an_adapter_is_loaded_and_a_warm_start_is_not_run(recipe, monkeypatch, capsys):
    counting.install(monkeypatch)
    recipe = recipe.replace(rewards=[counting.steps_taken], warm_start=kit.WarmStart(working="answer", steps=2))
    kit.train(recipe, "run", check=False)
    assert "After the warm start, total reward is 2.000" in capsys.readouterr().out
    Path("run/adapter/adapter_config.json").write_text('{"r": 4, "lora_alpha": 8}')
    Path("run/adapter/adapter_model.safetensors").touch()
    result = kit.evaluate(recipe, changes={"model.adapter": "run/adapter"})
    assert result.record["overall"]["reward"]["mean"] == 5 and "warm start was not run" in str(result)


def test_the_command_takes_a_file_a_name_or_a_run_and_explains_the_rest(model, cli, monkeypatch):
    scripted.install(monkeypatch)
    Path("recipes").mkdir()
    file = tiny.recipe_file("recipes", model)
    for name in (file, "tiny-task"):
        assert json.loads(cli("eval", name, "--json", "--set", "data.held_out=5").out)["n"] == 5
    kit.train(file, "tiny-task", check=False)
    assert kit.evaluate(run="tiny-task").record["weights"] == "adapter"
    for arguments, message in [
        (["tiny-tusk"], "Did you mean 'tiny-task'"),
        (["recipes"], "not a run folder"),
        (["none.py"], "no recipe file"),
        ([file, "--checkpoint", "best"], "go with a run folder"),
        ([file, "--set", "data.held_out=0"], "holds no prompts out"),
    ]:
        result = cli("eval", *arguments)
        assert result.code == 2 and message in result.err


@pytest.mark.parametrize("count", [8, 40])
@pytest.mark.parametrize(("draw", "truth"), [
    (lambda pick: float(pick.random() < 0.1), 0.1),
    (lambda pick: float(pick.random() < 0.5), 0.5),
    (lambda pick: pick.choices([0, 0.25, 1], [7, 2, 1])[0], 0.15),
    (lambda pick: pick.random(), 0.5),
    (lambda pick: pick.gauss(-3, 5), -3),
])  # fmt: skip
def test_the_interval_covers_the_mean_and_is_no_wider_than_it_must_be(draw, truth, count):
    pick = random.Random(0)
    intervals = [mean_interval([draw(pick) for _ in range(count)]) for _ in range(300)]
    assert sum(low <= truth <= high for low, high in intervals) >= 0.91 * 300
    error = statistics.stdev(draw(pick) for _ in range(1000)) / count**0.5
    assert statistics.fmean(high - low for low, high in intervals) < 6 * error
