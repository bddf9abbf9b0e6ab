"""Seeded simulations: with no true gain at most 5% of runs say "better", and a true gain is still found.

The quick ones make up replies and hand them to the kit's own picking and verdict. Each is also run by the rule that
it guards against, which must fail. `make test-verdicts` trains whole scripted runs, and prints the rates.
"""

import hashlib
import itertools

import numpy as np
import pytest
from scipy.special import expit

import kit
from kit.commands.train.early_stopping import has_stalled
from kit.commands.train.stop_signals import stopping_when
from kit.core.protocols import Sample
from kit.evaluation.halves import half_of, prompts_of
from kit.evaluation.pairs import picking_score
from kit.evaluation.ranking import Scores, gain_over_seeds
from kit.evaluation.results import compare_replies
from kit.evaluation.seed_groups import rank
from kit.evaluation.selection import Halves, clear_losers, ranked
from kit.support.errors import Interrupted
from kit.sweeps import launcher, trial_worker
from tests import scripted
from tests.support import counting
from tests.support.marks import slow_but

ROWS = [{"prompt": [{"role": "user", "content": f"question {i}"}]} for i in range(96)]
PROMPTS = prompts_of(ROWS)
HALVES = Halves.of(PROMPTS)
PICKS = [prompt in HALVES.picking for prompt in PROMPTS]


class World:
    """Prompts of differing ease, on which training adds `gain` to the logit of a right answer."""

    def __init__(self, seed, gain):
        self.rng, self.gain = np.random.default_rng(seed), gain
        self.ease = self.rng.normal(0, 0.7, len(ROWS))

    def replies(self, is_trained, fails=0.0):
        """The reward raises on a share `fails` of the wrong replies to the harder half."""
        is_right = self.rng.random(len(ROWS)) < expit(self.ease + self.gain * is_trained)
        has_failed = ~is_right & (self.ease < 0) & (self.rng.random(len(ROWS)) < fails)
        return [
            row | {"rewards": {"r": None if failed else float(right)}, "failures": {"r": "boom"} if failed else {}}
            for row, right, failed in zip(ROWS, is_right.tolist(), has_failed.tolist(), strict=True)
        ]

    def settings(self, count):
        before = dict(zip(PROMPTS, self.replies(False), strict=True))
        afters = (dict(zip(PROMPTS, self.replies(True), strict=True)) for _ in range(count))
        return {place: [Scores(before, after, "r", {})] for place, after in enumerate(afters)}


def is_better(before, after, picked_on=None):
    return compare_replies({"before": before, "after": after}, "r", picked_on=picked_on)["verdict"] == "better"


def plain(world, is_fair):
    return is_better(world.replies(False), world.replies(True))


def failing_rewards(world, is_fair):
    pairs = zip(world.replies(False), world.replies(True, fails=0.55), strict=True)
    return is_better(*zip(*(pair for pair in pairs if is_fair or not pair[1]["failures"]), strict=True))


def best_checkpoint(world, is_fair, patience=None, fails=0.0):
    def seen(replies):
        return list(itertools.compress(replies, PICKS)) if is_fair else replies

    before, checkpoints, scores = world.replies(False), [], []
    while len(scores) < 12 and not has_stalled(scores, patience):
        checkpoints.append(world.replies(True, fails))
        scores.append(picking_score(seen(before), seen(checkpoints[-1]), "r", {}))
    return is_better(before, checkpoints[np.argmax(scores)], "half" if is_fair else None)


def patience(world, is_fair):
    return best_checkpoint(world, is_fair, patience=6)


def patience_and_failing_rewards(world, is_fair):
    return best_checkpoint(world, is_fair, patience=6, fails=0.2)


def compare(world, is_fair):
    settings = world.settings(10)
    if is_fair:
        return next(iter(rank(settings).values()))["result"]["gain_low"] > 0
    return gain_over_seeds(settings[next(iter(ranked(settings, PROMPTS)))], PROMPTS)["gain_low"] > 0


def sweep(world, is_fair):
    settings, halves = world.settings(8), HALVES if is_fair else Halves(PROMPTS, PROMPTS)
    for place in clear_losers(settings, halves):
        del settings[place]
    return gain_over_seeds(settings[next(iter(ranked(settings, halves.picking)))], halves.reporting)["gain_low"] > 0


FEATURES = [plain, failing_rewards, best_checkpoint, patience, patience_and_failing_rewards, compare, sweep]


def rate(feature, count, gain=0.0, is_fair=True):
    return np.mean([feature(World(seed, gain), is_fair) for seed in range(count)])


@pytest.mark.parametrize("feature", slow_but(FEATURES, plain, failing_rewards))
def test_with_no_true_gain_few_say_better_and_a_true_gain_is_found(feature):
    assert rate(feature, 200) <= 0.05
    assert rate(feature, 20, gain=2.0) >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize("feature", [failing_rewards, best_checkpoint, patience, compare, sweep])
def test_leaving_prompts_out_or_picking_on_the_verdicts_own_says_better_too_often(feature):
    assert rate(feature, 100, is_fair=False) > 0.05


def toss(*what):
    return hashlib.sha256(repr(what).encode()).digest()[0] / 256


@pytest.fixture
def task(recipe, monkeypatch):
    """A recipe whose model says its step, and whose reward is `score(question, step)`."""
    script = counting.install(monkeypatch)
    for module in ("commands.train.command", "sweeps.sweep_result"):
        monkeypatch.setattr(f"kit.{module}.write_report", lambda run: None)

    def in_this_process(process, sent, changes, out, check, rung):
        return trial_worker.run_trial(sent, changes, out, False, rung)

    monkeypatch.setattr(launcher._Process, "run", in_this_process)

    def made(score):
        def right(prompt, completion):
            return score(prompt if isinstance(prompt, str) else prompt[-1]["content"], int(completion))

        data = kit.Data([{"prompt": f"question {i}"} for i in range(80)], held_out=64)
        small = {"grpo.steps": 8, "grpo.group_size": 2, "grpo.prompts_per_step": 1, "grpo.keep_checkpoints": 1}
        return recipe.replace(data=data, rewards=[right]).replace(small)

    made.script = script
    return made


def trained(recipe, out, changes=None):
    return kit.train(recipe.replace(changes or {}), out, resume=True, check=False)


def run_plain(recipe, out, script):
    return trained(recipe, out).evaluation.verdict == "better"


def run_patience(recipe, out, script):
    return trained(recipe, out, {"eval.every": 1, "eval.patience": 5}).evaluation.verdict == "better"


def run_best_checkpoint(recipe, out, script):
    return kit.evaluate(trained(recipe, out, {"eval.every": 1}), checkpoint="best").verdict == "better"


def run_resume(recipe, out, script):
    """Patience is switched on after some of the scores that it picks by are on record."""
    last = len(script.backwards) + 5
    with pytest.raises(Interrupted), stopping_when(lambda: len(script.backwards) >= last):
        trained(recipe, out, {"eval.every": 1})
    return run_patience(recipe, out, script)


def run_compare(recipe, out, script):
    runs = [trained(recipe, f"{out}/{steps}", {"grpo.steps": steps}) for steps in (1, 2, 3)]
    return kit.compare(*runs).groups[0]["result"]["gain_low"] > 0


def run_sweep(recipe, out, script):
    result = kit.sweep(recipe.replace({"eval.every": 1, "eval.patience": 2}), {"grpo.steps": [1, 2, 3]}, out)
    return result.as_json()["result"]["gain_low"] > 0 or result.run.evaluation.verdict == "better"


PICKERS = [run_patience, run_best_checkpoint, run_resume, run_compare, run_sweep]


@pytest.mark.parametrize("way", slow_but(PICKERS, run_patience))
def test_luck_on_the_prompts_that_pick_is_no_gain(task, way):
    lucky = {row["prompt"][-1]["content"] for row in half_of(ROWS, picking=True)}
    assert not way(task(lambda question, step: float(step == 3 and question in lucky)), "luck", task.script)


@pytest.mark.slow
def test_a_gain_on_every_prompt_is_found_after_picking(task):
    every = {row["prompt"][-1]["content"] for row in ROWS}
    assert run_sweep(task(lambda question, step: float(step == 3 and question in every)), "gain", task.script)


class FewTasks:
    def reset(self, seed, **_):
        return f"task {seed % 20}"

    def step(self, reply):
        return None


@pytest.mark.parametrize("count", [1, pytest.param(40, marks=pytest.mark.exhaustive)])
def test_learning_a_games_few_tasks_by_heart_is_no_gain(task, monkeypatch, count):
    def says_better(salt):
        known = set()

        def sample(sampler, request):
            """Right on a task that it has trained on, and otherwise by chance."""
            opening = tuple(request.token_ids)
            is_right = opening in known or toss(salt, opening, sampler.policy.weight) < 0.3
            known.update([opening] if request.params.temperature else [])
            ids = sampler.policy.chat.encode_reply(str(int(is_right)))
            return Sample(ids, [-1.0] * len(ids), True)

        monkeypatch.setattr(scripted.Sampler, "sample", sample)
        game = task(lambda question, said: float(said)).replace(environment=FewTasks, data=kit.Data([{"prompt": ""}]))
        run = trained(game, f"game-{salt}", {"grpo.prompts_per_step": 4})
        assert len(known) > 5
        return run.evaluation.verdict == "better"

    said = [says_better(salt) for salt in range(count)]
    print(f"\nRATE game: {sum(said)} of {count}")
    assert np.mean(said) <= 0.05


@pytest.mark.exhaustive
@pytest.mark.parametrize(("way", "fails"), [(run_plain, 0), (run_plain, 0.55), *((way, 0) for way in PICKERS)])
def test_few_whole_runs_say_better_of_noise(task, way, fails):
    def noise(salt):
        def score(question, step):
            is_right = toss(salt, question, step) < 0.3 + 0.4 * (ease := toss(salt, question))
            if step == 8 and not is_right and ease < 0.5 and toss(salt, question, "fails") < fails:
                raise ValueError("garbage")
            return float(is_right)

        return score

    said = [way(task(noise(salt)), f"run-{salt}", task.script) for salt in range(40)]
    print(f"\nRATE {way.__name__}, fails={fails}: {sum(said)} of {len(said)}")
    assert np.mean(said) <= 0.05
