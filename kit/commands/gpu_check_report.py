"""What `make gpu-check` shows: its table, and then a block to paste into a bug report."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kit.planning.doctor import Doctor, Item, installed, tested_versions
from kit.support.display import Block, number
from kit.support.gpu import GPU


@dataclass
class Findings:
    """Of one way of training. A figure is None where it was not reached."""

    items: list[Item] = field(default_factory=list)
    gradient_error: float | None = None
    sampler_gap: float | None = None
    planned_gib: float | None = None
    measured_gib: float | None = None
    step_seconds: float | None = None
    plain_step_seconds: float | None = None


@dataclass(frozen=True)
class GpuCheck(Doctor):
    block: str

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"bug_report": self.block}

    def _blocks(self) -> Sequence[Block]:
        return [*super()._blocks(), "For a bug report, paste this:", self.block]


def block_of(gpu: GPU | None, is_toy: bool, machine: Sequence[Item], ways: Mapping[str, Findings]) -> str:
    """Versions, figures and the names of checks. It quotes no message and no model's name, so no path and no key."""
    packages = [f"{name} {installed(name) or 'missing'}" for name in ["grpo-kit", *tested_versions()]]
    lines = [
        f"{gpu.name}, {gpu.memory_gib:.1f} GiB, capability {gpu.capability}, driver {gpu.driver}" if gpu else "No GPU",
        f"Python {platform.python_version()} on {platform.system()} {platform.machine()}",
        *(", ".join(packages[start : start + 4]) for start in range(0, len(packages), 4)),
    ]
    if ways:
        lines.append(_row("toy model" if is_toy else "own model", "gradient", "sampler", "GiB", "seconds a step"))
        lines.append(_row("", "error", "gap", "planned / real", "kit / plain"))
    for name, way in ways.items():
        memory = f"{number(way.planned_gib, '.1f')} / {number(way.measured_gib, '.1f')}"
        seconds = f"{number(way.step_seconds, '.2f')} / {number(way.plain_step_seconds, '.2f')}"
        lines.append(_row(name, number(way.gradient_error, ".2%"), number(way.sampler_gap, ".4f"), memory, seconds))
    for name, items in {"machine": machine, **{name: way.items for name, way in ways.items()}}.items():
        if problems := [f"{item.name} ({item.status})" for item in items if item.status != "ok"]:
            lines.append(f"{name}: {', '.join(problems)}")
    return "\n".join(["```", *lines, "```"])


def _row(name: str, *cells: str) -> str:
    return f"{name:22}" + "".join(f"{cell:>{width}}" for cell, width in zip(cells, (9, 9, 16, 17), strict=True))
