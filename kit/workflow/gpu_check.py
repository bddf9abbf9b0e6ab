"""`make gpu-check`: a few minutes of the real GPU path, with a result to paste into a bug report."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from kit.checks.doctor import Doctor, Item, doctor
from kit.recipe import load_recipe
from kit.runs.folder import RunFolder
from kit.support.card import find_card
from kit.support.errors import KitError
from kit.workflow.training import train

_SETTINGS = {
    "model.name": "Qwen/Qwen2.5-0.5B-Instruct",
    "model.bits": 4,
    "data.system": "",  # so that the base model has something to unlearn: it answers in sentences
    "data.held_out": 32,
    "grpo.steps": 20,
    "grpo.max_new_tokens": 32,
    "grpo.beta": 0.01,
    "grpo.steps_per_sample": 2,
}


def gpu_check() -> Doctor:
    items = list(doctor(imports=False).items)
    if not Doctor(items).is_healthy or find_card() is None:
        reason = "there is no NVIDIA GPU" if Doctor(items).is_healthy else "of the errors above"
        return Doctor([*items, Item("GPU check", "error", f"did not run, because {reason}")])
    return Doctor([*items, *trial(Path(tempfile.mkdtemp(prefix="gpu-check-")), _SETTINGS)])


def trial(out: Path, settings: dict[str, object]) -> Iterator[Item]:
    started = time.monotonic()
    try:
        metrics = train(load_recipe("demo", settings), out, check=False).metrics
    except KitError as error:
        yield Item("training", "error", str(error), f"attach {out / 'train.log'} to the report")
        return
    run = RunFolder(out)
    info = run.info()
    speed = max(line["tokens_per_second"] or 0 for line in metrics)
    yield Item(
        "training",
        "ok",
        f"{len(metrics)} steps on {info['loaded_repository']} in {time.monotonic() - started:.0f} s; "
        f"up to {speed:.0f} tokens/s",
    )
    yield Item(
        "peak memory",
        "ok",
        "{measured_peak_gib:.1f} GiB, against an estimate of {estimated_peak_gib:.1f}".format(**info["memory"]),
    )

    # Greedy replies can differ by rounding alone, so most of them must.
    pairs = list(zip(run.replies("before"), run.replies("after"), strict=True))
    changed = sum(before["text"] != after["text"] for before, after in pairs)
    found = f"the adapter changed {changed} of {len(pairs)} greedy replies"
    if 2 * changed > len(pairs):
        yield Item("vLLM sees the adapter", "ok", found)
    else:
        yield Item("vLLM sees the adapter", "error", found, f"please report this, with {out / 'train.log'}")
