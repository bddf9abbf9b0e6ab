"""The scripted backend, with a model that answers every prompt with the number of steps that it has taken."""

from kit.core.protocols import Sample
from tests import scripted


def install(monkeypatch):
    def step(learner, learning_rate):
        learner.policy.weight += 1
        learner.script.backwards.append(learner.pending)
        learner.pending, learner.steps_taken = [], learner.steps_taken + 1

    def sample(sampler, request):
        ids = sampler.policy.chat.encode_reply(str(int(sampler.policy.weight)))
        return Sample(ids, [-1.0] * len(ids), True)

    monkeypatch.setattr(scripted.Learner, "step", step)
    monkeypatch.setattr(scripted.Learner, "resize_step", lambda learner, start, factor: None)
    monkeypatch.setattr(scripted.Sampler, "sample", sample)
    return scripted.install(monkeypatch)


def steps_taken(completion):
    return int(completion)


def before_and_after(evaluation):
    change = evaluation.record["overall"]["reward"]
    return change["before"], change["after"]


class Killed(BaseException):
    """Nothing in the kit handles it, so the folder is left as a kill leaves it."""


def kill_at(monkeypatch, count):
    """Die at the `count`-th moment, of those just before a file or a folder takes its name or goes."""
    from kit.runs import files

    moments = []

    def counted(function):
        def call(*arguments):
            moments.append(arguments)
            if len(moments) == count:
                raise Killed
            return function(*arguments)

        return call

    for name in ("replacing", "append_lines", "drop_steps_after"):
        monkeypatch.setattr(files, name, counted(getattr(files, name)))
    for name in ("replacing", "remove"):
        monkeypatch.setattr(f"kit.runs.checkpoints.{name}", counted(getattr(files, name)))
    return moments
