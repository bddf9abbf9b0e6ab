"""The two sides of a benchmark, given one recipe. Each runs in a process of its own."""

import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import kit
from kit.backends.plain_script import plain_trainer
from kit.commands.preflight import Prepared, prepare
from kit.planning.planner import plan_to_run
from kit.recipe import Recipe

ROOT = Path(__file__).parents[1]
Steps = list[dict[str, float]]
Progress = Callable[[int, Any], None]


class Enough(BaseException):
    """Ends a side's training early."""


def in_new_process(module: str, job: dict[str, Any]) -> Any:
    """Call the module's `work` in a scratch folder, and return what it passes to `hand_back`."""
    with tempfile.TemporaryDirectory() as scratch:
        command = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from {module} import work; work(sys.argv[1])"
        done = subprocess.run(
            [sys.executable, "-c", command, json.dumps(job)], cwd=scratch, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{job} failed:\n{done.stderr[-3000:]}")
        return json.loads(Path(scratch, "result.json").read_text())


def hand_back(result: Any) -> None:
    Path("result.json").write_text(json.dumps(result))


def run_kit(recipe: Recipe) -> Steps:
    """`kit.train` as it is, logging and all."""
    plan_to_run(recipe).backend.start()
    ends = _step_ends()
    metrics = kit.train(recipe, "run", check=False).metrics
    return [
        {
            "step": end - start,
            "sampling": line["sample_seconds"],
            "scoring": line["score_seconds"],
            "update": line["update_seconds"],
        }
        for line, start, end in zip(metrics[1:], ends, ends[1:], strict=False)
    ]


def run_baseline(recipe: Recipe, checkpointing: bool = False, progress: Progress | None = None) -> Steps:
    """FastLanguageModel and the plain GRPOTrainer, with the arguments that the kit would give them."""
    prepared = prepare(plan_to_run(recipe))
    backend, setup = prepared.plan.backend, prepared.plan.budget.setup
    setup = dataclasses.replace(setup, gradient_checkpointing=setup.gradient_checkpointing or checkpointing)

    def on_step(step: int, model: Any) -> None:
        if progress:
            progress(step, (model, prepared))

    template, rows = prepared.chat.template, prepared.prompts.stream()
    trainer = plain_trainer(backend, prepared.recipe, setup, template, rows, "out", on_step)
    sampling, scoring, ends = _timed(trainer, "_generate"), _timed(trainer, "_calculate_rewards"), _step_ends()
    trainer.train()
    return [
        {"step": end - start, "sampling": sampled, "scoring": scored, "update": end - start - sampled - scored}
        for sampled, scored, start, end in zip(sampling[1:], scoring[1:], ends, ends[1:], strict=False)
    ]


def as_policy(model: Any, prepared: Prepared) -> Any:
    """Enough of one to score a network with. A real Policy would speed the baseline's layers up."""
    from kit.backends.image_inputs import ImageInputs
    from kit.backends.memory import PeakMeter

    return SimpleNamespace(
        model=model,
        chat=prepared.chat,
        ranks=SimpleNamespace(device=model.device),
        stop_ids=prepared.chat.stop_ids,
        banned_ids=[],
        images=ImageInputs(None, model, prepared.chat.prompt_with),
        memory=PeakMeter(model.device),
    )


def _step_ends() -> list[float]:
    """The time of each optimiser step. A step is the gap between two, so the first is a warm-up."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    ends: list[float] = []

    def note(*_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    register_optimizer_step_post_hook(note)
    return ends


def _timed(trainer: Any, method: str) -> list[float]:
    durations: list[float] = []
    original = getattr(trainer, method)

    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        result = original(*args, **kwargs)
        durations.append(time.perf_counter() - started)
        return result

    setattr(trainer, method, timed)
    return durations
