"""`kit serve RECIPE`: this process becomes `vllm serve`, with the arguments that a recipe needs."""

import importlib.util
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn
from urllib.parse import urlsplit

from kit.backends.backend import located
from kit.backends.loading.unsloth_tables import needs_bfloat16
from kit.backends.sampling.server_key import KEY, given_key, make_key
from kit.backends.sampling.vllm_client import address_of, is_loopback
from kit.backends.served import MOST_SEQUENCES
from kit.backends.sizing.vllm_limits import LORA_RANKS
from kit.backends.unsloth_gpu import NO_FLOAT16_IN_VLLM
from kit.planning import descriptions
from kit.planning.planner import Plan, make_plan
from kit.recipe import Recipe
from kit.rendering.stop_strings import MOST_STRINGS
from kit.serving.endpoint import listen
from kit.support.env_vars import library_defaults
from kit.support.errors import KitError, UsageError
from kit.support.gpu import GPU, find_gpu
from kit.support.text import printable, redact

VLLM_COMMAND = "vllm.entrypoints.cli.main"

_ADAPTERS_AT_ONCE = 4  # in one batch; further processes take turns
_NOT_PASSED_ON = {
    "--host": "give --host to kit serve, before the --",
    "--port": "the port is the one in model.sampler",
    "--api-key": f"every user can read a command line, so set {KEY}",
    "--hf-token": "every user can read a command line, so set HF_TOKEN",
    "--grpc": "the kit speaks HTTP, and the key guards nothing else",
}


@dataclass(frozen=True)
class Command:
    host: str
    port: int
    arguments: list[str]
    """After `vllm`."""
    environment: dict[str, str]


def serve(recipe: Recipe, host: str | None, extra: Sequence[str]) -> NoReturn:
    command = command_for(recipe, host, extra)
    fix = "Check --host, stop what has that port, or put another in model.sampler."
    listen(command.host, command.port, fix).close()  # first, or a server that is running would lose its key
    key = given_key() or make_key(command.host, command.port)
    print(redact(printable(shlex.join(["vllm", *command.arguments]))), file=sys.stderr)
    if host is None and not is_loopback(urlsplit(recipe.model.sampler).hostname or ""):
        print(f"Only this machine can reach it. For others, add --host and set {KEY}.", file=sys.stderr)
    descriptions.close_worker()
    sys.stdout.flush()
    sys.stderr.flush()
    # -P keeps files in the current folder from standing in for vLLM's modules.
    arguments = [sys.executable, "-P", "-m", VLLM_COMMAND, *command.arguments]
    os.execve(sys.executable, arguments, os.environ | command.environment | {KEY: key})


def command_for(recipe: Recipe, host: str | None = None, extra: Sequence[str] = ()) -> Command:
    """The `vllm serve` command for a recipe. `extra` are more of vLLM's arguments, which win over the recipe's."""
    host, port = _address(recipe, host)
    _refuse_unsafe(extra)
    gpu = find_gpu()
    if gpu is None:
        raise KitError("vLLM needs an NVIDIA GPU, and none is visible here. Run `kit serve` where there is one.")
    plan = make_plan(recipe, None if recipe.model.device == "cpu" else gpu)  # the trainer's, whose model it must hold
    _require_runnable(plan, gpu)
    arguments = [
        "serve",
        located(plan.backend.repository(plan.recipe.model)),
        *_model_options(plan, gpu),
        *extra,
        f"--host={host}",
        f"--port={port}",
        "--middleware=kit.backends.sampling.vllm_routes.OnlyGuardedRoutes",
        "--allowed-origins=[]",  # or any page in a browser on this machine could call it
    ]
    environment = library_defaults() | {
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_MAX_STOP_STRINGS": str(MOST_STRINGS),
        "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it raises on some GPUs, and gives no log-probabilities
    }
    return Command(host, port, arguments, environment)


def _address(recipe: Recipe, host: str | None) -> tuple[str, int]:
    url = urlsplit(recipe.model.sampler)
    if not (recipe.model.has_server and url.hostname and url.port):
        raise UsageError(
            "kit serve takes its port from the URL in model.sampler. Put one in the recipe, or add this here and to "
            "kit train: --set model.sampler=http://127.0.0.1:8000"
        )
    if host is None:
        host = url.hostname if is_loopback(url.hostname) else "127.0.0.1"
    if not (given_key() or is_loopback(host)):
        raise UsageError(
            f"Whoever can load an adapter can make the server read files, so listening on {host!r} needs a key. "
            f"Set {KEY} to a long random one, here and where you train."
        )
    return address_of(host) if is_loopback(host) else host, url.port


def _refuse_unsafe(extra: Sequence[str]) -> None:
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        raise UsageError("Unset VLLM_USE_RUST_FRONTEND: the kit closes unguarded routes only in vLLM's Python server.")
    for argument in extra:
        given = argument.partition("=")[0].replace("_", "-")
        for flag, reason in _NOT_PASSED_ON.items():
            if len(given) > len("--") and flag.startswith(given):  # vLLM takes abbreviations
                raise UsageError(f"Leave out vLLM's {flag}: {reason}.")
        if argument == "--":  # vLLM would take the address that follows for a model's name
            raise UsageError("Give -- once, before vLLM's own arguments.")


def _require_runnable(plan: Plan, gpu: GPU) -> None:
    types = set(plan.shape.model_types)
    if not gpu.has_bfloat16 and (types & NO_FLOAT16_IN_VLLM or needs_bfloat16(types)):
        raise UsageError(
            f"vLLM cannot run {plan.recipe.model.name} in float16, and the {gpu.name} has no bfloat16. "
            "Serve on a newer GPU, or train with model.sampler=auto."
        )
    for module in ("vllm", "vllm_bnb_plugin"):
        if importlib.util.find_spec(module) is None:
            raise KitError(f"{module} is not installed. `make install` or `pip install '.[gpu]'` adds it.")


def _model_options(plan: Plan, gpu: GPU) -> list[str]:
    model, shape = plan.recipe.model, plan.shape
    assert model.lora
    options = [
        f"--dtype={'bfloat16' if gpu.has_bfloat16 else 'float16'}",
        f"--max-model-len={plan.recipe.grpo_with_hints.context}",
        f"--max-num-seqs={MOST_SEQUENCES}",
        "--enable-lora",
        f"--max-lora-rank={min(rank for rank in LORA_RANKS if rank >= model.lora.rank)}",
        f"--max-loras={_ADAPTERS_AT_ONCE}",
        f"--max-cpu-loras={2 * _ADAPTERS_AT_ONCE}",
        "--generation-config=vllm",  # and not the model's, whose limit on length would win over a request's
        "--logprobs-mode=processed_logprobs",  # as under Unsloth
        "--disable-uvicorn-access-log",
    ]
    if model.bits == 4 and not shape.is_prequantised:
        options.append("--quantization=bitsandbytes")
    if (model.bits == 4 or shape.is_stored_in_4_bits) and not gpu.has_bfloat16:
        options.append("--worker-extension-cls=kit.backends.served_float16.Extension")
    if model.revision:
        options += [f"--{kind}revision={model.revision}" for kind in ("", "tokenizer-", "code-")]
    if model.trust_remote_code:
        options.append("--trust-remote-code")
    if model.memory_share:
        options.append(f"--gpu-memory-utilization={model.memory_share}")
    if shape.has_vision:
        options.append("--language-model-only")
    return options
