"""The NVIDIA card, found without importing torch."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from kit.support.errors import KitError, UsageError

_QUERY = ["--query-gpu=name,memory.total,compute_cap,driver_version,uuid", "--format=csv,noheader,nounits"]
_DRIVER_SHARE = 0.017  # nvidia-smi counts memory that the driver keeps: a T4's 15.0 GiB is 14.74 to torch
USE_CPU = "To train without it, add: --set model.device=cpu"


@dataclass(frozen=True)
class Card:
    name: str
    memory_gib: float
    capability: float = 8.0
    driver: str | None = None

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 8


CARDS = {
    "t4": Card("T4", 14.74, 7.5),
    "l4": Card("L4", 22.03, 8.9),
    "3090": Card("RTX 3090", 23.56, 8.6),
    "4090": Card("RTX 4090", 23.52, 8.9),
    "5090": Card("RTX 5090", 31.34, 12.0),
    "a100-40": Card("A100 40 GB", 39.49, 8.0),
    "a100-80": Card("A100 80 GB", 79.15, 8.0),
    "h100": Card("H100", 79.1, 9.0),
}


def named_card(name: str) -> Card:
    if name.lower() not in CARDS:
        raise UsageError(f"There is no card {name!r}. Choose from {', '.join(CARDS)}, or give --vram.")
    return CARDS[name.lower()]


def find_card() -> Card | None:
    """The card that this process would train on. One that is there but does not answer is an error."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return None
    program = shutil.which("nvidia-smi") or shutil.which("/usr/lib/wsl/lib/nvidia-smi")
    if not program:
        if _card_on_the_bus():
            raise KitError(f"There is an NVIDIA card but no driver. Install the driver and reboot. {USE_CPU}")
        return None
    try:
        answer = subprocess.run([program, *_QUERY], capture_output=True, text=True, timeout=30, check=False)
        said = (answer.stdout + answer.stderr).strip()
        if "No devices were found" in said:
            return None
        rows = [[cell.strip() for cell in line.split(",")] for line in answer.stdout.splitlines() if line]
        chosen = (visible.split(",") if visible else [str(i) for i in range(len(rows))])[_local_rank()].strip()
        row = rows[int(chosen)] if chosen.isdigit() else next((r for r in rows if r[4].startswith(chosen)), rows[0])
        return Card(row[0], float(row[1]) / 1024 * (1 - _DRIVER_SHARE), float(row[2]), row[3])
    except subprocess.TimeoutExpired:
        said = "nothing for 30 s"
    except (ValueError, IndexError):
        pass
    raise KitError(
        f"The NVIDIA card cannot be used: nvidia-smi says {said[:200]!r}. Check the driver (a reboot often "
        f"mends it), CUDA_VISIBLE_DEVICES, and that each process has a card. {USE_CPU}"
    )


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def _card_on_the_bus() -> bool:
    return any(
        (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text().startswith("0x03")
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
