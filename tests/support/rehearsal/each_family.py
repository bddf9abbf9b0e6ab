"""`python -m tests.support.rehearsal.each_family t4 FOLDER...` trains and samples the tiny model in each FOLDER/model.

Unsloth rewrites a family's classes for good, so each gets a process: a fork of this one, which has done the imports.
"""

import gc
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import kit
from kit.backends.unsloth_gpu import UnslothVllm
from kit.commands.train import command
from kit.core.protocols import SamplingParams
from kit.rollouts.collector import sample_all
from kit.support.gpu import find_gpu
from tests.support import families, rehearsal


def train(folder):
    os.chdir(folder)
    recipe = families.recipe(str(folder / "model")).replace(json.loads(Path("changes.json").read_text()))
    if "vision_config" in json.loads(Path("model/config.json").read_text()):
        recipe = families.with_images(recipe, most=1 if recipe.model.sampler == "vllm" else 2)
    loaded, load = [], command.load_model
    with (
        mock.patch.object(command, "load_model", lambda *given: loaded.append(load(*given)) or loaded[0]),
        mock.patch("kit.report.page.charts", SimpleNamespace(curves=list, as_svg=lambda figure: "")),
    ):
        kit.train(recipe, "run", check=False)
    policy, sampler = loaded[0].policy, loaded[0].sampler
    with policy.using(policy.initial):
        policy.save(Path("initial"))
    policy.set_weights(policy.initial)
    policy.perturb(0.1)  # so that a layer whose adapter the sampler ignored would show
    policy.save(Path("perturbed"))
    samples = sample_all(sampler, families.PROMPTS, SamplingParams(6), 0)
    return {
        "sampler": loaded[0].plan.sampler,
        "has_processor": policy.processor is not None,
        "ids": [sample.ids for sample in samples],
        "log_probs": [value for sample in samples for value in sample.log_probs],
    }


def record(folder):
    try:
        result = train(folder)
    except Exception:
        result = {"error": traceback.format_exc()}
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    rehearsal.install(sys.argv[1])
    UnslothVllm(find_gpu()).start()
    gc.freeze()  # or each of Unsloth's many collections walks every imported library
    for name in sys.argv[2:]:
        process = multiprocessing.get_context("fork").Process(target=record, args=[Path(name).resolve()])
        process.start()
        process.join()
