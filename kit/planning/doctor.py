"""`kit doctor`: is this machine ready? It imports none of what it examines, so it survives their crashes."""

import os
import platform
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import Requirement

from kit.execution.worker import Worker
from kit.sandbox.server import chosen
from kit.support.display import Block, Note, Shown, Table
from kit.support.errors import KitError, one_line
from kit.support.gpu import GPU, find_gpu

_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
_LEAST_DISK_GIB = 20
_GPU_ONLY = ("vllm", "vllm-bnb-plugin")
_IMPORT_SECONDS = 300
_TITLES = {"card": "GPU"}  # the JSON keeps its released name


@dataclass(frozen=True)
class Item:
    name: str
    status: Literal["ok", "warning", "error"]
    found: str
    fix: str = ""

    @classmethod
    def checked(cls, name: str, holds: bool, found: str, fix: str) -> "Item":
        """An item that is ok if the condition `holds`, and otherwise an error with its fix."""
        return cls(name, "ok", found) if holds else cls(name, "error", found, fix)


@dataclass(frozen=True)
class Doctor(Shown):
    items: Sequence[Item]

    @property
    def is_healthy(self) -> bool:
        return all(item.status != "error" for item in self.items)

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.is_healthy, "checks": [asdict(item) for item in self.items]}

    def _blocks(self) -> Sequence[Block]:
        rows, fixes = [], []
        for item in self.items:
            title = _TITLES.get(item.name, item.name)
            rows.append((title, item.status, item.found))
            if item.fix:
                fixes.append(Note(f"{title}: {item.fix}", "red" if item.status == "error" else "yellow"))
        return [Table(["", "", "found"], rows), *fixes]


def doctor(*, imports: bool = True) -> Doctor:
    """Examine the GPU, the driver, the packages, the disk and the hub. `imports` also tries Unsloth's import."""
    items = [Item("python", "ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}")]
    try:
        gpu = find_gpu()
    except KitError as error:
        gpu, of_gpu = None, [Item("card", "error", "it does not answer", str(error))]
    else:
        of_gpu = list(_gpu(gpu))
    items += of_gpu
    if gpu:
        items += build_tools()
    items += [*_packages(gpu), *_disks(), _hub(), _sandbox()]
    if imports and of_gpu[0].status != "error":
        items += _imports(gpu)
    return Doctor(items)


def build_tools() -> Iterator[Item]:
    """Check for a C compiler and Python.h where Triton looks: it compiles a launcher for each kernel on first use."""
    wanted = os.environ.get("CC")
    compiler = shutil.which(wanted) if wanted else shutil.which("gcc") or shutil.which("clang")
    if compiler:
        yield Item("C compiler", "ok", compiler)
    else:
        found = f"CC names {wanted}, which is not there" if wanted else "there is none, and Triton needs one"
        yield Item("C compiler", "error", found, "sudo apt install build-essential, or set CC")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = Path(sysconfig.get_path("include", scheme), "Python.h")
    if header.exists():
        yield Item("Python.h", "ok", str(header))
    else:
        fix = f"sudo apt install python{sysconfig.get_python_version()}-dev"
        yield Item("Python.h", "error", f"it is not in {header.parent}, and Triton needs it", fix)


def _sandbox() -> Item:
    try:
        return Item("sandbox", "ok", f"{chosen('auto').capitalize()}, with seccomp and resource limits")
    except KitError as error:
        return Item("sandbox", "warning", "no isolation, so rewards that run code are refused", str(error))


def tested_versions() -> dict[str, str]:
    """The pins in pyproject.toml."""
    requirements = map(Requirement, metadata.requires("grpo-kit") or [])
    return {r.name: pin.version for r in requirements for pin in r.specifier if pin.operator == "=="}


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _gpu(gpu: GPU | None) -> Iterator[Item]:
    if gpu is None:
        yield Item("card", "warning", "no NVIDIA GPU", "small models train on the CPU: kit train demo")
        return
    found = f"{gpu.name}, {gpu.memory_gib:.1f} GiB, compute capability {gpu.capability}"
    yield Item.checked("card", gpu.is_supported, found, "a T4 or newer is needed")
    cuda = _wheels_cuda()
    if cuda is None:
        yield Item(
            "driver", "error", "torch has no CUDA", f"pip install --force-reinstall torch=={tested_versions()['torch']}"
        )
        return
    least = _LEAST_DRIVER.get(int(cuda.partition(".")[0]), max(_LEAST_DRIVER.values()))
    found = f"{gpu.driver}; the wheels' CUDA {cuda} needs {least} or newer"
    fix = f"upgrade it and reboot; on Ubuntu: sudo apt install nvidia-driver-{least}"
    yield Item.checked("driver", int((gpu.driver or "0").partition(".")[0]) >= least, found, fix)


def _wheels_cuda() -> str | None:
    if not installed("torch"):
        return None
    source = Path(str(metadata.distribution("torch").locate_file("torch/version.py"))).read_text()
    match = re.search(r"^cuda\b.*= *['\"]([\d.]+)", source, re.MULTILINE)
    return match[1] if match else None


def _packages(gpu: GPU | None) -> Iterator[Item]:
    for package, tested in tested_versions().items():
        version, fix = installed(package), f"pip install {package}=={tested}"
        if version and version.partition("+")[0] == tested:
            yield Item(package, "ok", version)
        elif package in _GPU_ONLY and gpu is None:
            yield Item(package, "ok", f"{version or 'not installed'}; only a GPU needs it")
        elif package in _GPU_ONLY and version is None:
            yield Item(package, "warning", "not installed, so runs sample without vLLM, and more slowly", fix)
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

    yield _disk("disk for runs", Path.cwd(), "free some space, or train with --out elsewhere")
    yield _disk("disk for models", Path(constants.HF_HUB_CACHE), "hf cache prune, or export HF_HOME=/a/larger/disk")


def _disk(name: str, folder: Path, fix: str) -> Item:
    free = shutil.disk_usage(next(path for path in [folder, *folder.absolute().parents] if path.exists())).free / 2**30
    if free >= _LEAST_DISK_GIB:
        return Item(name, "ok", f"{free:.0f} GiB free")
    return Item(name, "warning", f"{free:.1f} GiB free", fix)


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


def _import_unsloth(gpu: GPU | None) -> bool:
    """Import Unsloth, and return whether it has xformers. Run in a worker: a bad import can kill its process."""
    from kit.backends.plain import UnslothCpu
    from kit.backends.unsloth_gpu import UnslothGpu

    backend = UnslothGpu(gpu) if gpu else UnslothCpu(None)
    backend.start()
    return getattr(sys.modules.get("unsloth.models._utils"), "xformers", None) is not None


def _imports(gpu: GPU | None) -> Iterator[Item]:
    worker = Worker("The importing process")
    try:
        has_xformers = worker.call_within(_IMPORT_SECONDS, _import_unsloth, gpu)
    except KitError as error:
        pins = " ".join(f"{package}=={tested_versions()[package]}" for package in ("unsloth", "unsloth-zoo"))
        yield Item("import unsloth", "error", str(error), f"pip install --force-reinstall {pins}")
        return
    finally:
        worker.close()
    yield Item("import unsloth", "ok", "works")
    if gpu and has_xformers:
        yield Item("xformers", "ok", "Unsloth uses it")
    elif gpu:
        found = "Unsloth cannot load it, and uses torch's attention, which it rates slower"
        yield Item("xformers", "warning", found, "unsloth install-kernels xformers")
