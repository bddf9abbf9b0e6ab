"""`rewards.reward`, named scores, weights and `eval.metric`."""

import os
import time
from pathlib import Path

import pytest

import kit
from kit import rewards
from kit.checks.watch import Watch
from kit.rewards import Bundle
from kit.rewards.base import Batch
from kit.rewards.scoring import Scorer
from kit.runs.folder import RunFolder
from tests import scripted
from tests.support import tiny


def scored(function, texts):
    return Scorer(Bundle([function]), 30)(Batch(["q"] * len(texts), texts))


def test_a_failure_can_have_a_score_in_the_kit_and_in_plain_trl():
    reward = rewards.reward(lambda completion: 1 / len(completion), name="brief", on_failure=-1)
    assert [(each.scores, bool(each.failures)) for each in scored(reward, ["ab", ""])] == [
        ({"brief": 0.5}, False),
        ({"brief": -1}, True),
    ]
    assert reward(prompts=["q", "q"], completions=["ab", ""]) == [0.5, -1] and reward.__name__ == "brief"
    assert scored(rewards.gate(reward, when=lambda completion: 1), [""])[0].scores == {"gated_brief": -1}


def test_an_isolated_reward_runs_side_by_side_and_survives_what_would_end_the_trainer():
    meeting = Path("meeting").resolve()
    meeting.mkdir()

    def risky(completion, log_extra):
        if completion.startswith("meet"):
            (meeting / completion).touch()
            while len(list(meeting.iterdir())) < 2:
                time.sleep(0.01)
        if completion == "crash":
            os._exit(1)
        log_extra("pid", [os.getpid()])
        return sum(range(10**12)) if completion == "hang" else 1

    patient = scored(rewards.reward(risky, isolated=True, on_failure=0), ["meet 1", "meet 2", "crash", "fine"])
    assert [each.scores["risky"] for each in patient] == [1, 1, 0, 1] and "died" in patient[2].failures["risky"]
    assert len({os.getpid(), patient[0].logged["pid"], patient[1].logged["pid"]}) == 3
    (hung,) = scored(rewards.reward(risky, isolated=True, timeout=0.3), ["hang"])
    assert hung.scores == {"risky": None} and "0.3 s" in hung.failures["risky"]


def test_an_isolated_function_of_a_recipe_file_gets_whole_groups(model):
    code = "import kit\nBONUS = 10\ndef size(completions): return [BONUS + len(completions)] * len(completions)\n"
    code += "recipe = recipe.replace(rewards=[kit.rewards.reward(size, isolated=True)])"
    (reward,) = kit.load_recipe(tiny.recipe_file(".", model, code=code)).rewards.functions
    assert reward(prompts=list("aab"), completions=list("xyz")) == [12, 12, 11]


@pytest.mark.parametrize(("function", "total"), [
    (lambda completion: {"long": len(completion), "loud": 0.5}, 2.5),
    (lambda completions: [{"long": len(c), "loud": 0.5} for c in completions], 2.5),
    (lambda completions: {"long": [len(c) for c in completions], "loud": [0.5]}, 2.5),
    (lambda completion: {"score": 1, "long": len(completion), "loud": 0.5, "said": completion}, 1),
])  # fmt: skip
def test_named_scores(function, total):
    assert scored(function, ["ab"])[0].scores == {"lambda": total, "lambda/long": 2, "lambda/loud": 0.5}


def test_a_weight_can_be_set(cli, model):
    file = tiny.recipe_file(".", model)
    assert kit.load_recipe(file, {"rewards.low_tokens.weight": 3}).rewards.weights == [3]
    assert cli("data", file, "--set", "rewards.low_tokens=0.5").code == 0
    assert "Did you mean 'low_tokens'" in cli("data", file, "--set", "rewards.low_token=2").err
    assert "finite number" in cli("data", file, "--set", "rewards.low_tokens=much").err
    assert "which is no reward" in cli("data", file, "--set", "eval.metric=acc").err


@pytest.mark.parametrize("metric", ["task", "both/task"])
def test_the_metric_gives_the_verdict_pass_at_k_and_the_best_checkpoint(recipe, monkeypatch, no_charts, metric):
    def write(chat, request, copy):
        """It solves the task best at step 2, and after that only grows longer."""
        steps = len(script.backwards)
        return chat.encode_reply(("y" if steps == 2 or copy == 1 else "n") + "." * steps)

    script = scripted.install(monkeypatch, write)
    task = rewards.reward(lambda completion: 1 / completion.count("y"), name="task", on_failure=0)
    both = rewards.reward(lambda completion: {"task": 1 / completion.count("y")}, name="both", on_failure=0)
    changes = {"eval.metric": metric, "eval.every": 1, "eval.pass_at": 2, "grpo.steps": 4, "data.held_out": 12}
    run = kit.train(
        recipe.replace(changes | {"rewards": [task, both, lambda completion: len(completion)]}), "run", check=False
    )
    record = run.evaluation.record
    assert (record["headline"], record["left_out"], record["overall"][metric]["gain"]) == (metric, 0, 0)
    assert record["verdict"] != "better" and f"Total reward did rise, but {metric} does not" in str(run.evaluation)
    assert record["overall"]["pass_at_k"]["after"] == 1 and RunFolder("run").checkpoints.best() == 2
    assert kit.evaluate(run).record["headline"] == metric


@pytest.mark.parametrize(("metric", "topics"), [("solved", ["hacking"]), ("neat", [])])
def test_the_hacking_warning_compares_the_others_with_the_metric(metric, topics):
    watch, said = Watch(metric), []
    for step in range(1, 51):
        scores = {"neat": step / 50, "solved": 0.6 - step / 100}
        said += watch({"step": step, "entropy": 1.0, "rewards": scores, "varied": dict.fromkeys(scores, 1)})
    assert said == topics
