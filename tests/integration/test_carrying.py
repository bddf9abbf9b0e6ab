"""Carrying unfinished replies over an update, on the scripted backend."""

import random
from collections import Counter

import pytest

import kit
from kit.support.errors import Interrupted
from tests import scripted
from tests.support import tiny
from tests.support.marks import slow_but

pytestmark = pytest.mark.usefixtures("no_charts")
ROWS = [{"prompt": f"Question {i}", "answer": str(i), "tied": False} for i in range(100)]


@pytest.fixture
def script(monkeypatch):
    def write(chat, request, member):
        """The rest of a reply whose length its prompt and member decide. Every tenth prompt's are very long."""
        text = chat.decode_continuation(request.token_ids)
        number, done = int(text.split("Question ")[1].split("<")[0].split(">")[0]), 60 - request.max_tokens
        length = 55 if number % 10 == 3 else random.Random(4 * number + member).randint(1, 12)
        return [*(10 + i + member for i in range(done, length)), 2]

    script = scripted.install(monkeypatch, write)
    script.decodes_by_token = True
    return script


def train(recipe, changes, out="run"):
    usual = {"data": kit.Data(ROWS, held_out=0, shuffle=False), "grpo.max_new_tokens": 60, "grpo.steps": 14}
    usual |= {"grpo.prompts_per_step": 2, "grpo.steps_per_sample": 3}
    return kit.train(recipe.replace(usual | changes), out, resume=True, check=False)


def replies(run):
    return Counter((line["answer"], *line["logged"]["ids"]) for line in tiny.lines(run, "rollouts"))


def total(run, key):
    return sum(line[key] for line in run.metrics)


def test_the_same_replies_are_trained_on_after_fewer_iterations(recipe, script):
    waiting, carrying = train(recipe, {"grpo.steps_per_sample": 1}, "waiting"), train(recipe, {})
    assert replies(carrying) == replies(waiting) and scripted.spans_updates(carrying)
    assert total(carrying, "decode_iterations") < 0.7 * total(waiting, "decode_iterations")
    for key in ("sampled_tokens", "sampled_completions"):
        assert total(carrying, key) == total(waiting, key)
    assert total(waiting, "max_token_age") == 0 < total(carrying, "token_age")


@pytest.mark.parametrize(("depth", "uses"), [(2, 1), (3, 1), (2, 2)])
def test_a_tokens_age_is_bounded_and_true(recipe, script, monkeypatch, depth, uses):
    sample = scripted.Sampler.sample

    def stamped(sampler, request):
        made = sample(sampler, request)
        return made._replace(log_probs=[float(len(script.backwards))] * len(made.ids))

    monkeypatch.setattr(scripted.Sampler, "sample", stamped)
    run = train(recipe, {"grpo.steps_per_sample": depth, "grpo.num_iterations": uses, "grpo.steps": 20})
    assert depth * uses < max(line["max_token_age"] for line in run.metrics) < 3 * depth * uses
    for step, micro_batches in enumerate(script.backwards):
        for episode in (e for episodes, _ in micro_batches for e in episodes if e.old_log_probs is None):
            ages = [step - sampled_at for sampled_at in episode.sampler_log_probs]
            assert episode.ages == [age for age in ages if age]


def test_each_reply_is_scored_once_and_a_batch_reward_sees_whole_groups(recipe, script):
    alone, together = [], []

    def each(completion):
        alone.append(completion)
        return len(completion)

    def batch(completions):
        together.append(len(completions))
        return [0.0] * len(completions)

    train(recipe, {"rewards": [each, batch]})
    assert len(alone) == sum(together) == 14 * 2 * 4 and all(count % 4 == 0 for count in together)


def test_a_reward_that_follows_the_step_favours_no_length_and_can_be_resumed(recipe, script):
    def ramp(completion, trainer_state):
        return trainer_state.global_step

    script.interrupts_at = 9
    changes = {"rewards": [ramp], "grpo.prompts_per_step": 3}
    with pytest.raises(Interrupted):
        train(recipe, changes)
    lines = tiny.lines(train(recipe, changes), "rollouts")
    assert not any(line["advantage"] for line in lines) and any(line["reward"] < line["step"] - 1 for line in lines)


def test_a_stop_string_that_a_pause_cuts_in_two_still_ends_the_reply(recipe, script):
    long = max(tiny.lines(train(recipe, {}, "whole"), "rollouts"), key=lambda line: line["length"])
    stop = {"grpo.stop": long["text"][2:40]}
    run = train(recipe, stop)
    assert replies(run) == replies(train(recipe, stop | {"grpo.steps_per_sample": 1}, "waiting"))
    assert any(line["text"].endswith(stop["grpo.stop"]) and line["ages"][1:] for line in tiny.lines(run, "rollouts"))


@pytest.mark.parametrize("stop_after", slow_but([1, 2, 5, 9], 2))
def test_unfinished_replies_are_in_the_checkpoint(recipe, script, stop_after):
    changes = {"grpo.beta": 0.1, "grpo.resample_tied": 1}
    unbroken = train(recipe, changes, "unbroken")
    script.interrupts_at = len(script.backwards) + stop_after
    with pytest.raises(Interrupted):
        train(recipe, changes)
    run = train(recipe, changes)
    assert tiny.weights(run) == tiny.weights(unbroken)
    assert tiny.lines(run, "rollouts") == tiny.lines(unbroken, "rollouts")
    assert total(run, "sampled_tokens") == total(unbroken, "sampled_tokens")


def test_an_episode_of_several_turns_is_never_cut(recipe, script):
    run = train(recipe, scripted.IN_TWO_TURNS | {"grpo.steps": 3, "grpo.max_new_tokens": 60})
    assert [line["sampled_completions"] for line in run.metrics] == [24, 0, 0]
    assert [line["token_age"] for line in run.metrics] == [0, 1, 2]
