"""A backend with no torch, whose Sampler and Learner do as a test says; and other parts that tests put in."""

import contextlib
import itertools
import json
import random
import signal
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file

from kit.backends.plain import Transformers
from kit.backends.sampling.batching import BatchingSampler
from kit.core.protocols import Gradient, Losses, Sample
from kit.core.ranks import Ranks
from kit.planning.choice import Choice
from kit.rendering.stop_strings import StopStrings
from kit.rollouts.collector import episode_seed
from kit.support.errors import OutOfMemory
from tests.support import tiny


@dataclass
class Script:
    """What the scripted parts are told to do, and what they were asked."""

    write: object = None
    """From the chat format, a request and its episode's place in the group, to the ids. None: seeded random ones."""
    is_exact: bool = False
    decodes_by_token: bool = False
    """Otherwise a whole batch ends in one iteration, and nothing is left to pause."""
    gap: object = lambda episode: 0.0
    """The sampler gap of each of an episode's tokens."""
    linger_seconds: float = 0.01
    """A test that counts batches raises this, so that a slow machine does not split one."""
    fits: int = 1000
    """The most episodes in a micro-batch that do not run out of memory."""
    overflows: object = ()
    may_overflow: bool = False
    interrupts_at: int | None = None
    """Ctrl-C comes once `backwards` has this many steps."""
    sessions: int = 0
    requests: list = field(default_factory=list)
    backwards: list = field(default_factory=list)
    """For each step, its micro-batches and their shares."""
    graded: list = field(default_factory=list)
    """The segments that a teacher was shown."""
    reported: list = field(default_factory=list)


class Policy:
    """Its one weight is a number, which every step's episodes move."""

    initial = 0.0

    def __init__(self, chat, repository="scripted"):
        self.chat, self.repository, self.ranks, self.weight = chat, repository, Ranks(), self.initial

    def copy_weights(self):
        return self.weight

    @contextlib.contextmanager
    def using(self, weight):
        own, self.weight = self.weight, weight
        try:
            yield
        finally:
            self.weight = own

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        save_file({"weight": np.array([self.weight])}, folder / "weight.safetensors")

    def load(self, folder):
        self.weight = load_file(folder / "weight.safetensors")["weight"].item()


class Alike(NamedTuple):
    """A group's requests, in one batch, for the same tokens."""

    token_ids: list
    copies: int


def place_of(request):
    """Its group's number in the round, and its episode's in the group."""
    return divmod(
        request.seed % episode_seed(1, 0, 0) // episode_seed(0, 0, 1), episode_seed(0, 1, 0) // episode_seed(0, 0, 1)
    )


class Sampler(BatchingSampler):
    def __init__(self, policy, script):
        self.policy, self.script, self.is_exact = policy, script, script.is_exact
        self.linger_seconds = script.linger_seconds

    def session(self):
        self.script.sessions += 1
        return super().session()

    def _decode(self, batch):
        runs = itertools.groupby((place_of(request)[0], request.token_ids) for request, _ in batch)
        self.script.requests.append([Alike(ids, len(list(run))) for (_, ids), run in runs])
        going = [(self.sample(request), future) for request, future in batch]
        for length in itertools.count(1):
            for made, future in going:
                if len(made.ids) <= length or not self.script.decodes_by_token:
                    future.set_result(made)
            going = [(made, future) for made, future in going if not future.done()]
            self.iterations += 1
            yield
            if self._is_paused or not going:
                break
        for made, future in going:
            future.set_result(Sample(made.ids[:length], made.log_probs[:length], False, is_paused=True))

    def sample(self, request):
        if self.script.write:
            ids = self.script.write(self.policy.chat, request, place_of(request)[1])
        else:
            pick = random.Random(f"{request.seed} {self.policy.weight}")
            ids = [*pick.choices(range(5, 100), k=pick.randint(1, 9)), 2]
        ids, stop = ids[: request.max_tokens], request.params.stop
        end = StopStrings(stop, self.policy.chat).end_of(ids) if stop else None
        ids = ids[:end]
        return Sample(ids, [-1.0] * len(ids), ids[-1] == 2 or end is not None)


class Learner:
    """Each log-probability that it gives is the weight, so a test can tell which weights gave it."""

    has_top_k = True

    def __init__(self, policy, grpo, reference, script):
        self.policy, self.reference, self.script = policy, reference, script
        self.steps_taken, self.has_other_terms, self.pending = 0, bool(grpo.beta), []
        self.is_steered = grpo.learning_rate == "auto"

    def set_seed(self, seed):
        random.seed(seed)

    def in_order(self, episodes):
        return list(episodes)

    def size_of(self, episodes):
        return len(episodes)

    def start_checkpointing(self):
        return False

    def log_probs(self, micro_batches, of_reference):
        value = self.reference if of_reference else self.policy.weight
        return [[value] * len(episode.completion_ids) for episodes in micro_batches for episode in episodes]

    def grades(self, micro_batches, top_k):
        self.script.graded += [episode for episodes in micro_batches for episode in episodes]
        top = [(i, -1.0) for i in range(top_k)]
        return [[(value, top) for value in row] for row in self.log_probs(micro_batches, False)]

    def refresh_reference(self):
        self.reference = self.policy.weight

    def backward(self, episodes, share):
        self.pending.append((list(episodes), share))
        if len(episodes) > self.script.fits:
            raise OutOfMemory("Scripted.")
        gap, now = sum(self.script.gap(e) * sum(e.loss_mask[len(e.ages) :]) for e in episodes), self.policy.weight
        return Losses(loss=share, kl=share, sampler_gap=gap, log_probs=[[now] * e.length for e in episodes])

    def discard_gradient(self):
        self.pending = []

    def reduce_gradient(self):
        norm = None if self.steps_taken in self.script.overflows else 1.0
        return Gradient(norm, self.script.may_overflow, 1.0)

    def step(self, learning_rate):
        size = learning_rate if self.is_steered else 1
        for episodes, share in self.pending:
            for episode in episodes:
                seen = [*(episode.old_log_probs or []), *(episode.reference_log_probs or []), *episode.completion_ids]
                seen += [*episode.ages, *(episode.teacher_log_probs or [])]
                self.policy.weight += size * share * (1 + episode.advantage * sum(seen) % 1)
        self.script.backwards.append(self.pending)
        self.pending, self.steps_taken = [], self.steps_taken + 1
        if len(self.script.backwards) == self.script.interrupts_at:
            signal.raise_signal(signal.SIGINT)

    def copy_weights(self):
        return self.policy.weight

    def resize_step(self, start, factor):
        self.policy.weight = start + factor * (self.policy.weight - start)

    def report(self, metrics):
        self.script.reported.append(metrics)

    def gather_state(self):
        return None

    def save(self, folder, gathered):
        self.policy.save(folder)
        (folder / "reference.json").write_text(json.dumps(self.reference))

    def restore(self, folder, step):
        self.policy.load(folder)
        self.reference, self.steps_taken = json.loads((folder / "reference.json").read_text()), step

    def close(self):
        pass


def install(monkeypatch, write=None):
    """From here on, every plan chooses the scripted backend."""
    script = Script(write)

    class Backend(Transformers):
        def load(self, model, grpo, setup, chat, like=None):
            return Policy(chat, model.name)

        def sampler(self, policy, setup):
            return Sampler(policy, script)

        def learner(self, policy, grpo, setup, reference, folder):
            return Learner(policy, grpo, reference, script)

    monkeypatch.setattr("kit.planning.planner.choose_backend", lambda model, shape, gpu: Choice(Backend(gpu)))
    return script


class OneMore:
    """A game of two turns. What it says spells the end of a turn, which is also the pad."""

    has_answered = False

    def step(self, reply):
        said = None if self.has_answered else "<|im_end|>"
        self.has_answered = True
        return said


def low_tokens(completion_ids, loss_mask, tied, log_extra):
    log_extra("mask", loss_mask)
    return tiny.low_tokens(completion_ids, tied, log_extra)


IN_TWO_TURNS = {"environment": OneMore, "rewards": [low_tokens], "grpo.max_new_tokens": 44}
"""The changes that give a recipe a second turn, and make it log its masks."""


CARRYING = {"grpo.steps_per_sample": 3, "grpo.max_new_tokens": 40, "grpo.stop": list("abcdefghijklmnop")}
"""The changes that give a tiny model's replies uneven lengths, and carry the long ones over."""


def spans_updates(run):
    """Whether some reply that was trained on has tokens from several policies."""
    return any(0 < line["ages"][0][1] < line["length"] for line in tiny.lines(run, "rollouts") if "ages" in line)


def learnable():
    """The changes that make a recipe choose its prompts, and log the step at which each completion was sampled."""
    first_seen = {}

    def low_tokens(completion_ids, prompts, tied, log_extra, trainer_state):
        pairs = list(zip(prompts, completion_ids, strict=True))
        keys = [repr((pair, pairs[:i].count(pair))) for i, pair in enumerate(pairs)]  # a later sample may repeat one
        log_extra("sampled_at", [first_seen.setdefault(key, trainer_state.global_step) for key in keys])
        return tiny.low_tokens(completion_ids, tied, log_extra)

    return {"grpo.select": "learnable", "rewards": [low_tokens]}


def differ_from_the_learner(sampler, monkeypatch):
    """Make a real sampler's class report other log-probabilities than the policy's."""
    from tests.formulas import mismatch

    generate = sampler.generate

    async def shifted(self, request):
        made = await generate(self, request)
        return made._replace(log_probs=[p + mismatch(token) for token, p in zip(made.ids, made.log_probs, strict=True)])

    monkeypatch.setattr(sampler, "generate", shifted)
    monkeypatch.setattr(sampler, "is_exact", property(lambda _: False, lambda *_: None))  # whatever __init__ sets


def overflow_in_steps(steps, monkeypatch):
    """Make a real learner's gradient infinite in these steps. Returns the weights that each step began with."""
    from kit.backends.learning.learner import TrainerLearner

    backward, weights = TrainerLearner.backward, {}

    def poisoned(learner, episodes, share):
        losses, policy = backward(learner, episodes, share), learner._policy
        weights[learner.steps_taken] = [tensor.tolist() for tensor in policy.copy_weights()]
        if learner.steps_taken in steps:
            policy.parameters[0].grad[0, 0] = float("inf")
        return losses

    monkeypatch.setattr(TrainerLearner, "backward", poisoned)
    return weights
