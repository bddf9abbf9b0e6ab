"""Generators and maps that use the global random generators."""

import itertools
import random
import signal

import numpy as np
import pytest

import kit
from kit import Data
from kit.data.readers import sources
from kit.support.errors import Interrupted
from tests import scripted
from tests.support import tiny
from tests.support.marks import slow


def drawn():
    return f"{random.randrange(10**6)} {np.random.randint(10**6)}"


def unseeded():
    while True:
        yield {"prompt": drawn()}


def seeded():
    random.seed(5)
    np.random.seed(6)
    yield from unseeded()


def reseeding():
    for i in itertools.count():
        random.seed(i)
        yield {"prompt": drawn()}


def counting():
    return ({"prompt": str(i)} for i in itertools.count())


def noisy(completion):
    return random.random() + np.random.rand()


def rows_of(data, count):
    return list(itertools.islice(sources.read(data, (), print), count))


@pytest.mark.usefixtures("no_charts")
@pytest.mark.parametrize("make", [
    lambda: Data(seeded),
    *slow(
        lambda: Data(seeded()),
        lambda: Data(unseeded),
        lambda: Data(reseeding),
        lambda: Data(counting, map=lambda row: {"prompt": drawn()} if random.random() < 0.7 else None),
    ),
])  # fmt: skip
def test_a_run_resumes_exactly_past_the_rows_that_were_read_ahead(recipe, monkeypatch, make):
    script = scripted.install(monkeypatch)
    monkeypatch.setattr(scripted.Learner, "set_seed", lambda _, seed: (random.seed(seed), np.random.seed(seed)))

    def train(out):
        changes = {"data": make().replace(held_out=0), "rewards": [noisy]}
        return kit.train(recipe.replace(changes | {"grpo.steps": 12}), out, resume=True, check=False)

    unbroken, step = train("unbroken"), scripted.Learner.step

    def stopping(learner, rate):
        step(learner, rate)
        drawn()
        if len(script.backwards) == 12 + 9:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(scripted.Learner, "step", stopping)
    with pytest.raises(Interrupted):
        train("run")
    run = train("run")
    assert tiny.lines(run, "rollouts") == tiny.lines(unbroken, "rollouts")
    assert tiny.weights(run) == tiny.weights(unbroken)
    assert len({str(line["prompt"]) for line in tiny.lines(run, "rollouts")}) == 36


def test_a_seeded_generator_makes_what_it_makes_alone_and_leaves_the_process_alone():
    expected = list(itertools.islice(seeded(), 30))
    data = Data(seeded())
    random.seed(1)
    np.random.seed(1)
    assert rows_of(data, 10) == expected[:10]
    assert rows_of(data, 30) == expected
    assert drawn() == f"{random.Random(1).randrange(10**6)} {np.random.RandomState(1).randint(10**6)}"


def test_an_unseeded_generator_makes_other_rows_as_the_held_out_source():
    data = Data(unseeded, held_out_source=lambda: unseeded())
    assert rows_of(data, 5) == rows_of(data, 5) != rows_of(data.replace(source=data.held_out_source), 5)


@pytest.mark.torch
def test_torchs_generator_is_swapped_too():
    import torch

    def numbers():
        torch.manual_seed(3)
        while True:
            yield str(torch.rand(1).item())

    expected = [{"prompt": prompt} for prompt in itertools.islice(numbers(), 3)]
    rows = sources.read(Data(numbers), (), print)
    for row in expected:
        state = torch.manual_seed(9).get_state()
        assert next(rows) == row and torch.equal(torch.get_rng_state(), state)
