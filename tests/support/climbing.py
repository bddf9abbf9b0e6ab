"""The scripted backend with a task that it learns: the higher the learning rate, the higher its one token."""

import random

from kit.core.protocols import Sample
from tests import scripted
from tests.support import tiny

ROWS = [{"prompt": f"question {i}"} for i in range(90)]


class Sampler(scripted.Sampler):
    def sample(self, request):
        token = min(5 + round(self.policy.weight + 10 * random.Random(request.seed).random()), 105)
        return Sample([token, 2], [-1.0, -1.0], True)


class Learner(scripted.Learner):
    """Its rate decays over `grpo.steps`, so a trial that was given fewer steps ends somewhere else."""

    def __init__(self, policy, grpo, reference, script):
        super().__init__(policy, grpo, reference, script)
        self.grpo = grpo

    def step(self, learning_rate):
        if self.grpo.weight_decay:
            raise RuntimeError("weight decay breaks it")
        self.policy.weight += self.grpo.learning_rate * (1 - self.steps_taken / self.grpo.steps)
        self.policy.weight += self.pending[0][0][0].completion_ids[0] / 1000
        self.pending, self.steps_taken = [], self.steps_taken + 1


def install(monkeypatch):
    monkeypatch.setattr(scripted, "Sampler", Sampler)
    monkeypatch.setattr(scripted, "Learner", Learner)
    monkeypatch.setattr("kit.commands.train.command.write_report", lambda run: None)  # it takes longer than a trial
    return scripted.install(monkeypatch)


def height(completion_ids, **_):
    return [(ids[0] - 5) / 100 for ids in completion_ids]


def brevity(completion):
    return 1 / (1 + len(completion))


def recipe(model):
    changes = {"rewards": [height], "data.source": ROWS, "data.held_out": 24, "grpo.steps": 4, "grpo.seed": 0}
    return tiny.recipe(model).replace(changes)
