"""The worker process of one trial."""

import gc
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kit.commands.loaded_model import load_base_of
from kit.commands.preflight import start_judges
from kit.commands.train.command import train
from kit.commands.train.stop_signals import stopping_when
from kit.evaluation.replies import reply_to
from kit.recipe import Recipe
from kit.runs import files, images
from kit.runs.folder import RunFolder
from kit.runs.sweep_folder import rung_stage
from kit.support.errors import Interrupted, one_line
from kit.support.log import noise_to
from kit.sweeps.serialise import Sent

_SECONDS_TO_LET_GO = 10  # the trial of a sweep that was just killed takes a moment to follow it


def begin() -> int:
    """Start a trial's process, and return its id. Its output is discarded: the sweep reads the run's folder."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return os.getpid()


def run_trial(sent: Sent, changes: Mapping[str, Any], out: Path, check: bool, rung: float | None) -> str | None:
    """Train to the end, or to a rung and answer the held-out prompts there. Returns what went wrong."""
    run = RunFolder(out)
    deadline = time.monotonic() + _SECONDS_TO_LET_GO
    while run.info_file.exists() and run.status() == "running" and time.monotonic() < deadline:
        time.sleep(0.2)
    try:
        recipe = sent.open(changes)
        if rung is None:
            train(recipe, out, resume=True, check=check)
        elif _train_to(rung, recipe, run, check):
            _answer_at(rung, recipe, run)
    except (Exception, SystemExit) as error:
        cause, _, last_line = (message := one_line(error)).rpartition("\n")
        return cause if "To go on: " in last_line else message  # the sweep has its own way to go on
    return None


def _train_to(rung: float, recipe: Recipe, run: RunFolder, check: bool) -> bool:
    """Whether the run now has a checkpoint at the rung. Its recipe is the whole run's, and so is its schedule."""
    if run.info_file.exists() and _saved_step(run) >= _step_of(rung, run):
        return _saved_step(run) == _step_of(rung, run)

    def is_there() -> bool:
        return _step_of(rung, run) <= run.metrics_file.read_bytes().count(b"\n") if run.metrics_file.exists() else False

    try:
        with stopping_when(is_there):
            train(recipe, run.path, resume=True, check=check)
    except Interrupted:
        if _saved_step(run) != _step_of(rung, run):
            raise
        return True
    return False  # eval.patience ended it first


def _step_of(rung: float, run: RunFolder) -> int:
    """A rung's step, from the run's record, since a recipe may count epochs."""
    return math.ceil(rung * (run.info().recipe.grpo.steps or 0))


def _saved_step(run: RunFolder) -> int:
    return run.checkpoints.latest() or 0


def _answer_at(rung: float, recipe: Recipe, run: RunFolder) -> None:
    gc.collect()  # the model that trained is gone only after this
    rows = run.held_out()
    images.restore(run.path, rows)
    with noise_to(run.log_file):
        start_judges(recipe)
        model = load_base_of(run, recipe)
        model.policy.load(run.weights(_step_of(rung, run)))
        replies = reply_to(model.collector(recipe), recipe.replace({"eval.pass_at": None}), rows)
    files.write_lines(run.replies_file(rung_stage(rung)), replies)
