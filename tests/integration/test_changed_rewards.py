"""Resuming compares what rewards do, on the scripted backend."""

import functools
import random
from pathlib import Path

import pytest

import kit
from kit.recipe.bundle import Bundle
from kit.rewards.base import Batch, Reward
from kit.rewards.definition import Reach
from kit.rewards.drift import Stored, _exceeds_noise, drift_of
from kit.rewards.scoring import Scorer
from kit.sweeps import launcher, trial_worker
from tests import scripted

pytestmark = pytest.mark.usefixtures("no_charts", "script")


@pytest.fixture
def script(monkeypatch):
    return scripted.install(monkeypatch)


def train(recipe, reward, steps=2, **more):
    return kit.train(
        recipe.replace({"rewards": [reward], "grpo.steps": steps, **more}), "run", resume=True, check=False
    )


def defined(source, name="near"):
    """In a file of its own, as in a new process."""
    file = Path(f"reward_{len(list(Path().glob('reward_*')))}.py").resolve()
    file.write_text(source)
    exec(compile(source, file, "exec"), names := {"__name__": "mine"})
    return names[name]


def folder():
    return {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}


NEAR = "TARGET = 3\ndef gap(n):\n    return abs(n - TARGET)\ndef near(completion):\n    return -gap(len(completion))\n"
FROM_A_FILE = "def near(completion):\n    return len(completion) * int(open('scale').read())\n"


def test_a_reward_that_scores_otherwise_is_refused_and_a_refactor_is_not(recipe, capsys):
    train(recipe, defined(NEAR))
    before = folder()
    for edited in (NEAR.replace("= 3", "= 6"), NEAR.replace("TARGET)", "TARGET) / 10"), NEAR.replace("-gap", "-gone")):
        with pytest.raises(kit.KitError, match=r"(?s)rewards\.near: .*(scored .* now scores|now fails).*parent='run'"):
            train(recipe, defined(edited), 3)
    assert folder() == before
    capsys.readouterr()
    assert len(train(recipe, defined("def near(completion):\n    return -abs(3 - len(completion))"), 3).metrics) == 3
    assert "(before)" not in capsys.readouterr().out


def test_an_edited_data_file_is_refused(recipe):
    Path("scale").write_text("1")
    train(recipe, defined(FROM_A_FILE))
    Path("scale").write_text("2")
    with pytest.raises(kit.KitError, match="now scores"):
        train(recipe, defined(FROM_A_FILE), 3)


def test_rollouts_are_scored_at_their_own_step(recipe):
    late = "BY = 1\ndef near(completion, trainer_state):\n"
    late += "    return len(completion) + BY * trainer_state.global_step / trainer_state.max_steps\n"
    train(recipe, defined(late))
    with pytest.raises(kit.KitError, match=r"rewards\.near"):
        train(recipe, defined(late.replace("BY = 1", "BY = 2")), 3)
    assert [len(train(recipe, defined(late), steps).metrics) for steps in (3, 4)] == [3, 4]


@pytest.mark.parametrize("source", [
    "import random\nRNG = random.Random(0)\ndef near(completion):\n    return len(completion) + RNG.random()\n",
    "N = 0\ndef near(completion):\n    global N\n    N += 1\n    return len(completion) + 100 * N\n",
])  # fmt: skip
def test_a_noisy_or_stateful_reward_resumes_with_new_before_scores(recipe, capsys, source):
    train(recipe, reward := defined(source))
    capsys.readouterr()
    assert len(train(recipe, reward, 3).metrics) == 3 and "(before)" in capsys.readouterr().out


def test_a_judge_is_not_asked_about_stored_replies(recipe):
    asked = []

    def judge(rubric):
        def score(batch):
            asked.extend(batch.texts)
            return [float(len(text)) for text in batch.texts]

        return Reward("judge", score, {"rubric": rubric}, is_judge=True)

    train(recipe, judge("a"))
    asked.clear()
    train(recipe, judge("a"))
    with pytest.raises(kit.KitError, match="rubric='b'"):
        train(recipe, judge("b"))
    assert not asked


GAME = """BONUS = 1
class Game:
    def reset(self, **row):
        self.said = ""
        return "Go."
    def step(self, text):
        self.said = text
    def get_reward(self):
        return BONUS * len(self.said)
"""


def test_an_environment_is_compared_by_its_code_and_constants(recipe, capsys):
    def play(source, steps):
        return train(
            recipe, defined(NEAR), steps, environment=defined(source, "Game"), **{"grpo.max_prompt_tokens": 200}
        )

    play(GAME, 2)
    with pytest.raises(kit.KitError, match=r"environment\.Game: its code"):
        play(GAME.replace("= 1", "= 2"), 3)
    capsys.readouterr()
    assert len(play(GAME.replace('"Go."', '"Go."  # to begin'), 3).metrics) == 3
    assert "(before)" in capsys.readouterr().out


def test_a_sweep_resumes_by_the_same_rule(recipe, monkeypatch):
    monkeypatch.setattr(launcher._Process, "run", lambda _, *arguments: trial_worker.run_trial(*arguments))

    def sweep(scale):
        Path("scale").write_text(scale)
        return kit.sweep(recipe.replace(rewards=[defined(FROM_A_FILE)]), {"grpo.beta": [0, 0.1]}, "sweep", check=False)

    assert sweep("1").best == sweep("1").best
    with pytest.raises(kit.KitError, match=r"(?s)cannot go on.*now scores"):
        sweep("2")


def drift(then, now, count=64):
    texts = ["a" * (i % 9) for i in range(count)]
    batch = Batch([f"q{i // 4}" for i in range(count)], texts, [[97] * len(text) for text in texts])
    (member,) = Bundle([now])
    return drift_of(member, [Stored(batch, Scorer(Bundle([then]), 10)(batch))], 10).kind


def test_noise_is_told_from_a_change():
    rng = random.Random(0)

    def noisy(scale, shift=0):
        return lambda completions: [scale * (len(text) - 4) + shift + rng.gauss(0, 0.3) for text in completions]

    assert {drift(noisy(1), noisy(1)) for _ in range(50)} == {"unproven"}
    assert drift(noisy(1), noisy(1, 1)) == drift(noisy(1), noisy(-1)) == "changed"


@pytest.mark.parametrize("count", [4, 12])
def test_a_change_shows_through_noise_on_few_replies(count):
    rng = random.Random(0)

    def noisy(scale, shift=0):
        return lambda completions: [scale * len(text) / 70 + shift + rng.random() * 0.01 for text in completions]

    found = [drift(noisy(1), now, count) for now in (noisy(1), noisy(1, 0.7), noisy(-1, 1), noisy(1, -0.02))]
    assert found == ["unproven", "changed", "changed", "changed"]


@pytest.mark.parametrize(("count", "tries"), [(4, 64), (12, 21), (128, 2)])
def test_noise_alone_is_seldom_refused(count, tries):
    rng = random.Random(0)
    draws = [rng.random, lambda: rng.random() < 0.1, lambda: rng.paretovariate(1)] * 100
    assert sum(_exceeds_noise([[draw() for _ in range(tries + 1)] for _ in range(count)]) for draw in draws) <= 1


def test_what_a_run_does_not_store_is_no_evidence():
    assert (
        drift(lambda completion_ids: [0] * 64, lambda completion_ids: list(map(sum, completion_ids))) == "unreplayable"
    )
    assert drift(lambda completion_ids: [0] * 64, lambda completion_ids: list(map(len, completion_ids))) == "changed"


def test_a_failure_on_one_side_proves_nothing():
    def fragile():
        return lambda completion: 1 / len(completion)

    assert drift(fragile(), fragile()) == "none"
    assert drift(fragile(), lambda completion: 1 / (len(completion) or 1)) == "unproven"


def scaled(table, completion, api_key=""):
    return table["scale"] * len(completion)


class Configured:
    def __init__(self, limit):
        self.limit, self.client, self.calls = limit, object(), []

    def __call__(self, completion):
        self.calls.append(completion)
        return len(completion) > self.limit


@pytest.mark.parametrize("make", [
    lambda n: functools.partial(scaled, {"scale": n}),
    lambda n: lambda completion: completion in {"a", str(n)},
    lambda n: kit.rewards.gate(Configured(n), when=kit.rewards.aha()),
    lambda n: Configured(n).__call__,
    lambda n: defined(NEAR.replace("3", str(n))),
    lambda n: defined(NEAR.replace("TARGET)", f"TARGET) / {n}")),
])  # fmt: skip
def test_a_checksum_tells_values_and_helpers_apart(make):
    assert Reach(make(1)).checksum == Reach(make(1)).checksum != Reach(make(2)).checksum


def test_state_and_keys_are_no_part_of_a_checksum():
    used = Configured(1)
    used("a")
    assert Reach(used).checksum == Reach(Configured(1)).checksum
    assert len({Reach(functools.partial(scaled, {}, api_key=key)).checksum for key in ("old", "new")}) == 1


def test_code_that_only_state_reaches_is_no_part_of_a_checksum():
    source = "def helper():\n    return 1\nDUE = {0: helper, 1: lambda: 2}\n"
    source += "def near(completion):\n    return DUE.pop(len(completion), helper)()\n"
    used = defined(source)
    assert [used(""), used("a")] == [1, 2]
    edited = defined(source.replace("return 1", "return 3"))
    assert Reach(used).checksum == Reach(defined(source)).checksum != Reach(edited).checksum


def test_compare_does_not_rank_rewards_that_differ_in_a_constant(recipe):
    for out, target in (("a", "3"), ("b", "3"), ("c", "6")):
        kit.train(recipe.replace(rewards=[defined(NEAR.replace("3", target))]), out, check=False)
    assert [bool(run["against_first"]) for run in kit.compare("a", "b", "c").runs] == [False, True, False]
