"""Several runs in one launch, since its imports take longer than they do. `python -m tests.cpu_path.two_ranks FILE`."""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch
from bitsandbytes.optim import AdamW8bit

import kit
from kit.backends.learning.sharded import ShardedOptimizer
from kit.training.update import Updater

RANK = int(os.environ["RANK"])


@contextlib.contextmanager
def before_step(number, act):
    begin = Updater.begin
    Updater.begin = lambda updater, step: act() if step + 1 == number else begin(updater, step)
    with contextlib.suppress(kit.KitError):
        yield
    Updater.begin = begin


def fail():
    raise kit.KitError("On every rank.")


@contextlib.contextmanager
def noting_the_state_held():
    step = ShardedOptimizer.step

    def noted(optimizer):
        step(optimizer)
        states = [*optimizer.state.values(), *optimizer.optim.state.values()]
        held = sum(value.numel() for state in states for value in state.values())
        Path(f"held-{RANK}.json").write_text(json.dumps(held))

    ShardedOptimizer.step = noted
    yield
    ShardedOptimizer.step = step


def resume_in_8_bits():
    """The GPU's default optimiser, whose saved state is not laid out as its own."""

    def start(kind):
        torch.manual_seed(0)
        weights = [torch.nn.Parameter(torch.randn(size, 64)) for size in (128, 64, 96)]
        return weights, kind([{"params": weights}])

    def step(weights, optimizer):
        for weight in weights:
            weight.grad = weight.detach().sin()
        optimizer.step()

    alone = start(AdamW8bit)
    first, second = (start(lambda groups: ShardedOptimizer(groups, AdamW8bit)) for _ in range(2))
    step(*alone), step(*first)
    second[1].scatter(first[1].gather())
    for ours, theirs in zip(second[0], first[0], strict=True):
        ours.data.copy_(theirs)
    step(*alone), step(*second)
    assert all(map(torch.equal, alone[0], second[0]))
    assert {state["state1"].dtype for state in second[1].optim.state.values()} == {torch.uint8}


if __name__ == "__main__":
    recipe = kit.load_recipe(sys.argv[1])
    with noting_the_state_held(), before_step(3, fail):
        kit.train(recipe, "from-two", check=False)
    kit.train(recipe, "from-one", resume=True, check=False)
    resume_in_8_bits()
    Path(f"done-{RANK}").touch()
    with before_step(4, lambda: os._exit(0) if RANK else fail()):  # with 0, the launcher lets rank 0 go on
        kit.train(recipe.replace({"grpo.save_every": 2}), "bereft", check=False)
