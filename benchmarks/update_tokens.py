"""Tokens through the network in a GPU update, in this checkout and in another commit, counted in the rehearsal.

Each side runs this file in a process of its own, with its own `kit` and its own rehearsal. A hook on the real model
counts what it embeds during `Updater.update`: once for a forward pass, and not again when gradient
checkpointing repeats it. The first step is left out, since Unsloth then runs each row again to check its packing.
"""

import argparse
import dataclasses
import importlib
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
PROMPT, REPLY, GROUP, GROUPS = 512, 64, 8, 2


def count(model: str, gpu: str) -> dict[str, Any]:
    """Train two steps, on episodes whose tokens and advantages are the same on each side."""
    try:
        rehearsal = importlib.import_module("tests.support.rehearsal")
    except ModuleNotFoundError:  # where e48ebf0 has it
        rehearsal = importlib.import_module("tests.rehearsal")
    rehearsal.install(gpu)

    import kit
    from kit.training.update import Updater

    update, steps = Updater.update, []

    def fixed(episode: Any, index: int) -> Any:
        prompt, reply = random.Random(index // GROUP), random.Random(f"{len(steps)} {index}")
        values = {
            "prompt_ids": prompt.choices(range(10, 200), k=PROMPT),
            "completion_ids": reply.choices(range(10, 200), k=REPLY),
            "loss_mask": [1] * REPLY,
            "sampler_log_probs": [-5.0] * REPLY,
            "old_log_probs": None,
            "ages": [],
            "advantage": index % 2 - 0.5,  # e48ebf0 has one for the episode
            "advantages": [index % 2 - 0.5] * REPLY,
        }
        names = {field.name for field in dataclasses.fields(episode)}
        return dataclasses.replace(episode, **{name: values[name] for name in names & values.keys()})

    def counted(updater: Any, batch: Any, *rest: Any) -> Any:
        core, tokens = updater._learner._trainer.model.get_base_model(), []
        with core.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel())):
            result = update(updater, [fixed(episode, index) for index, episode in enumerate(batch)], *rest)
        steps.append(sum(tokens))
        return result

    Updater.update = counted  # type: ignore[method-assign, assignment]
    grpo = kit.GRPO(
        steps=2,
        group_size=GROUP,
        prompts_per_step=GROUPS,
        max_prompt_tokens=PROMPT,
        max_new_tokens=REPLY,
        stop=tuple("abcdefghijklmnopqrstuvwxyz"),  # what is sampled is replaced, so it may as well be short
        learning_rate=1e-9,  # so that both sides still have the same weights
        loss_type="dapo",
        beta=0,
        vllm_importance_sampling_correction=False,
    )
    data = kit.Data([f"Say {number}." for number in range(8)], held_out=0)
    recipe = kit.Recipe(model=kit.Model(model, bits=16), data=data, rewards=[lambda completion: 0.0], grpo=grpo)
    with tempfile.TemporaryDirectory() as scratch:
        run = kit.train(recipe, Path(scratch, "run"), check=False)
        return {"tokens": steps[-1], "grad_norm": run.metrics[-1]["grad_norm"]}


def side(source: Path, model: str, gpu: str) -> dict[str, Any]:
    command = [sys.executable, "-P", __file__, "--side", model, "--gpu", gpu]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source)}, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def ratio(against: str = "e48ebf0", gpu: str = "t4") -> float:
    """How many times fewer tokens this checkout's update takes."""
    from tests.support import tiny

    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", against, "kit", "tests"], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", scratch], input=archive, check=True)
        model = tiny.decoder(f"{scratch}/model")
        theirs, ours = (side(source, model, gpu) for source in (Path(scratch), ROOT))
    print(
        f"An update of {GROUPS} groups of {GROUP}, with prompts of {PROMPT} tokens and replies of {REPLY}: "
        f"{ours['tokens']:,} tokens against {theirs['tokens']:,} in {against}. "
        f"The gradient's norm is {ours['grad_norm']:.4f} against {theirs['grad_norm']:.4f}."
    )
    return theirs["tokens"] / ours["tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="e48ebf0", help="a commit")
    parser.add_argument("--gpu", default="t4")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    print(json.dumps(count(args.side, args.gpu) if args.side else {"update_tokens": ratio(args.against, args.gpu)}))


if __name__ == "__main__":
    main()
