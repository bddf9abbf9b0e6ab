"""Install grpo-kit at the locked versions into a notebook's Python, over what Colab has there."""

import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
# The training stack imports these wherever it finds them, so a copy that is there must suit the lock too.
IMPORTED_IF_FOUND = ("scikit-learn", "timm", "torchaudio", "torchcodec", "wandb")
_REPLACED = "KIT_REPLACED_IMPORTS"  # in the environment, which lasts exactly as long as the kernel


def install() -> None:
    has_gpu = bool(shutil.which("nvidia-smi")) and "GPU" in _output("nvidia-smi", "-L")
    before = _versions()
    print("Installing the locked versions. On a new machine this takes minutes.", flush=True)
    _run(sys.executable, "-m", "pip", "install", "--quiet", "uv")
    _run(sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, *uv_arguments(before, has_gpu))
    if has_gpu:  # the xformers that pip finds has no kernels; `kit.doctor` says so if this fails
        print(
            _output(shutil.which("unsloth") or Path(sys.executable).with_name("unsloth"), "install-kernels", "xformers")
        )
    require_current_imports(before, _versions())


def uv_arguments(installed: dict[str, str], has_gpu: bool) -> list[str]:
    lock = CHECKOUT / "requirements.lock"
    locked = {line.partition("==")[0] for line in lock.read_text().splitlines()}
    # Colab's 2.11.0+cu128 satisfies ==2.11.0, though it is built for another CUDA. xformers is Unsloth's to choose.
    rebuilt = sorted(name for name in locked - {"xformers"} if "+" in installed.get(name, ""))
    return [
        "--quiet",
        "--compile-bytecode",
        f"--constraints={lock.as_uri()}",  # uv would split a path at its spaces
        *(f"--reinstall-package={name}" for name in rebuilt),
        f"grpo-kit{'[gpu]' if has_gpu else ''} @ {CHECKOUT.as_uri()}",
        *(name for name in IMPORTED_IF_FOUND if name in installed),
    ]


def require_current_imports(before: dict[str, str], after: dict[str, str]) -> None:
    """Stop if the kernel holds a package that was replaced, as Colab's holds NumPy and Pillow from its start."""
    imported = {
        _plain(name) for top, names in metadata.packages_distributions().items() if top in sys.modules for name in names
    }
    if stale := sorted(name for name in imported & before.keys() if before[name] != after.get(name)):
        os.environ[_REPLACED] = ", ".join(stale)
    if _REPLACED in os.environ:
        sys.exit(
            f"Installed. The kernel still holds the old {os.environ[_REPLACED]}, so restart it and run from the top. "
            "In Colab: Runtime > Restart session and run all."
        )


def _versions() -> dict[str, str]:
    """Installed versions. Of two copies, the first on the path counts."""
    return {_plain(each.name): each.version for each in reversed(list(metadata.distributions())) if each.name}


def _plain(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name or "").lower()


def _output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def _run(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True)  # a notebook does not show a child's output
    if done.returncode:
        sys.exit(f"The install failed:\n{done.stdout}{done.stderr}")


if __name__ == "__main__":
    install()
