"""What Unsloth would do with a model, read from its own tables without importing it."""

import ast
import functools
import importlib.util
import runpy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kit.support.errors import KitError


def mirror(name: str, bits: int) -> str:
    """What a GPU loads for `name`. With 16 bits, this is also a 4-bit repository's unquantised one."""
    if Path(name).exists():
        return name
    if bits == 16:
        mapped = _mappers()["INT_TO_FLOAT_MAPPER"].get(name.lower())
        mapped = mapped or _mappers()["MAP_TO_UNSLOTH_16bit"].get(name.lower(), name)
    elif name.lower().endswith("-bnb-4bit"):
        mapped = name
    else:
        mapped = _mappers()["FLOAT_TO_INT_MAPPER"].get(name.lower(), name)
    return _constant("unsloth", "models/loader_utils.py", "BAD_MAPPINGS").get(mapped.lower(), mapped)


def never_quantised(model_types: list[str]) -> list[str]:
    """The layers that it leaves in 16 bits when it quantises a model as it loads."""
    path, scope = _source("unsloth", "models/vision.py"), dict[str, Any]()
    rule = [n for n in ast.parse(path.read_bytes()).body if getattr(n, "name", "") == "_architecture_skip_modules"]
    exec(compile(ast.Module(rule, []), path, "exec"), scope)
    skipped = _constant("unsloth_zoo", "peft_utils.py", "SKIP_QUANTIZATION_MODULES")
    return [*skipped, *scope["_architecture_skip_modules"](model_types)]


def without_vllm() -> set[str]:
    """The model types that it never runs under vLLM."""
    return set(_constant("unsloth", "models/loader.py", "VLLM_UNSUPPORTED_MODEL_TYPES"))


def vision_in_vllm() -> set[str]:
    """The model types with a vision tower that it does run under vLLM."""
    return set(_constant("unsloth", "models/vision.py", "VLLM_SUPPORTED_VLM"))


def needs_bfloat16(model_types: Iterable[str]) -> bool:
    """Whether it knows the model to overflow in float16. Without vLLM, it then computes in float32."""
    joined = "".join(f"{name},{name.replace('_', '')}," for name in model_types)
    return any(entry in joined for entry in _constant("unsloth_zoo", "model_lists.py", "FORCE_FLOAT32"))


def _source(package: str, filename: str) -> Path:
    spec = importlib.util.find_spec(package)
    if not (spec and spec.origin):
        raise KitError(f"{package} is not installed. Run: kit doctor")
    return Path(spec.origin).parent / filename


@functools.cache
def _mappers() -> dict[str, Any]:
    return runpy.run_path(str(_source("unsloth", "models/mapper.py")))


@functools.cache
def _constant(package: str, filename: str, name: str) -> Any:
    """A top-level table of a module that would import torch if it were run."""
    path = _source(package, filename)
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return eval(compile(ast.Expression(node.value), path, "eval"), {})
    raise KitError(f"This version of {package} has no {name}, so it is not the tested one. Run: kit doctor")
