"""`kit doctor`: is this machine ready? It imports none of what it examines, so it survives their crashes."""

import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import Requirement

from kit.support.card import Card, find_card
from kit.support.display import Block, Note, Shown, Table
from kit.support.errors import KitError, one_line

_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
_LEAST_DISK_GIB = 20
_GPU_ONLY = ("vllm", "vllm-bnb-plugin")
_IMPORT_SECONDS = 300
_TRY_IMPORT = """
from kit.engine import stack
from kit.engine.setup import Setup
from kit.support.card import find_card
stack.start(Setup(find_card(), uses_unsloth=True, micro_batch=1))
"""


@dataclass(frozen=True)
class Item:
    name: str
    status: Literal["ok", "warning", "error"]
    found: str
    fix: str = ""


@dataclass(frozen=True)
class Doctor(Shown):
    items: Sequence[Item]

    @property
    def is_healthy(self) -> bool:
        return all(item.status != "error" for item in self.items)

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.is_healthy, "checks": [asdict(item) for item in self.items]}

    def _blocks(self) -> Sequence[Block]:
        fixes = [Note(f"{i.name}: {i.fix}", "red" if i.status == "error" else "yellow") for i in self.items if i.fix]
        return [Table(["", "", "found"], [(item.name, item.status, item.found) for item in self.items]), *fixes]


def doctor(*, imports: bool = True) -> Doctor:
    """Examine the card, the driver, the packages, the disk and the hub. `imports` also tries Unsloth's import."""
    items = [Item("python", "ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}")]
    try:
        card = find_card()
    except KitError as error:
        card = None
        items.append(Item("card", "error", "it does not answer", str(error)))
    else:
        items += _card(card)
    items += [*_packages(card), *_disks(), _hub()]
    return Doctor([*items, _unsloth_import()] if imports and items[1].status != "error" else items)


def tested_versions() -> dict[str, str]:
    """The pins in pyproject.toml."""
    requirements = map(Requirement, metadata.requires("grpo-kit") or [])
    return {r.name: pin.version for r in requirements for pin in r.specifier if pin.operator == "=="}


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _card(card: Card | None) -> Iterator[Item]:
    if card is None:
        yield Item("card", "warning", "no NVIDIA GPU", "small models train on the CPU: make demo")
        return
    found = f"{card.name}, {card.memory_gib:.1f} GiB, compute capability {card.capability}"
    yield (
        Item("card", "ok", found) if card.capability >= 7.5 else Item("card", "error", found, "a T4 or newer is needed")
    )
    cuda = _wheels_cuda()
    if cuda is None:
        yield Item(
            "driver", "error", "torch has no CUDA", f"pip install --force-reinstall torch=={tested_versions()['torch']}"
        )
        return
    least = _LEAST_DRIVER.get(int(cuda.partition(".")[0]), max(_LEAST_DRIVER.values()))
    found = f"{card.driver}; the wheels' CUDA {cuda} needs {least} or newer"
    if int((card.driver or "0").partition(".")[0]) >= least:
        yield Item("driver", "ok", found)
    else:
        yield Item(
            "driver", "error", found, f"upgrade it and reboot; on Ubuntu: sudo apt install nvidia-driver-{least}"
        )


def _wheels_cuda() -> str | None:
    if not installed("torch"):
        return None
    source = Path(str(metadata.distribution("torch").locate_file("torch/version.py"))).read_text()
    match = re.search(r"^cuda\b.*= *['\"]([\d.]+)", source, re.MULTILINE)
    return match[1] if match else None


def _packages(card: Card | None) -> Iterator[Item]:
    for package, tested in tested_versions().items():
        version, fix = installed(package), f"pip install {package}=={tested}"
        if version and version.partition("+")[0] == tested:
            yield Item(package, "ok", version)
        elif package in _GPU_ONLY and card is None:
            yield Item(package, "ok", f"{version or 'not installed'}; only a GPU needs it")
        else:
            yield Item(package, "error", f"{version or 'not installed'}; the tested version is {tested}", fix)
    if installed("vllm-bnb-plugin") and not any(
        "bnb" in e.value for e in metadata.entry_points(group="vllm.general_plugins")
    ):
        yield Item(
            "vLLM plugin", "error", "it is not registered", "pip install --force-reinstall --no-deps vllm-bnb-plugin"
        )


def _disks() -> Iterator[Item]:
    from huggingface_hub import constants

    for name, folder, fix in [
        ("disk for runs", Path.cwd(), "free some space, or train with --out elsewhere"),
        (
            "disk for models",
            Path(constants.HF_HUB_CACHE).absolute(),
            "hf cache prune, or export HF_HOME=/a/larger/disk",
        ),
    ]:
        free = shutil.disk_usage(next(path for path in [folder, *folder.parents] if path.exists())).free / 2**30
        yield (
            Item(name, "ok", f"{free:.0f} GiB free")
            if free >= _LEAST_DISK_GIB
            else Item(name, "warning", f"{free:.1f} GiB free", fix)
        )


def _hub() -> Item:
    from huggingface_hub import constants, get_hf_file_metadata, get_token, hf_hub_url

    if constants.HF_HUB_OFFLINE:
        return Item("hub", "warning", "offline: only cached models load", "unset HF_HUB_OFFLINE")
    try:
        get_hf_file_metadata(hf_hub_url("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json"), timeout=10)
    except Exception as error:
        return Item("hub", "warning", one_line(error), "check the connection, or export HF_ENDPOINT=https://a-mirror")
    return Item(
        "hub",
        "ok",
        f"reachable, {'with a token' if get_token() else 'with no token (gated models need: hf auth login)'}",
    )


def _unsloth_import() -> Item:
    fix = "make install, or: pip install --force-reinstall " + " ".join(
        f"{p}=={tested_versions()[p]}" for p in ("unsloth", "unsloth-zoo")
    )
    try:
        command = [sys.executable, "-P", "-c", _TRY_IMPORT]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_IMPORT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return Item("import unsloth", "error", f"no end after {_IMPORT_SECONDS} s", fix)
    if done.returncode:
        return Item(
            "import unsloth", "error", (done.stderr.strip().splitlines() or [f"exit {done.returncode}"])[-1], fix
        )
    return Item("import unsloth", "ok", "works")
