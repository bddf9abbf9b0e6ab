"""Backend selection. This is the one place that chooses which backend trains a model."""

from typing import NamedTuple

from kit.backends.backend import Backend
from kit.backends.plain import Transformers, UnslothCpu
from kit.backends.served import ServedCpu, ServedGpu
from kit.backends.unsloth_gpu import UnslothGpu, UnslothVllm
from kit.core.shape import Shape
from kit.recipe import Model
from kit.support.errors import KitError, UsageError
from kit.support.gpu import GPU


class Choice(NamedTuple):
    backend: Backend
    why_not_vllm: str | None = None
    """On a GPU, why `model.sampler="auto"` goes without vLLM."""


def choose_backend(model: Model, shape: Shape, gpu: GPU | None) -> Choice:
    if gpu and not gpu.is_supported:
        raise KitError(f"The {gpu.name} has compute capability {gpu.capability}; torch and vLLM need 7.5 or more.")

    backend: Backend
    if model.has_server:
        backend, why_not_vllm = ServedGpu(gpu, model=model) if gpu else ServedCpu(None, model=model), ""
    elif model.lora is None:
        backend, why_not_vllm = Transformers(gpu), "Unsloth runs vLLM only with LoRA"
    elif shape.encoder_layers:
        backend, why_not_vllm = Transformers(gpu), "Unsloth runs no encoder-decoder model under vLLM"
    elif gpu is None:
        backend, why_not_vllm = UnslothCpu(None), "vLLM needs a GPU"
    elif model.sampler == "transformers":
        backend, why_not_vllm = UnslothGpu(gpu), ""
    elif refusal := UnslothVllm(gpu).why_not(model, shape):
        backend, why_not_vllm = UnslothGpu(gpu), refusal
    else:
        backend, why_not_vllm = UnslothVllm(gpu), ""

    if model.sampler == "vllm" and why_not_vllm:
        raise UsageError(f"model.sampler is vllm, but {why_not_vllm}. Set model.sampler=auto.")
    if refusal := backend.refusal(model, shape):
        raise UsageError(f"{model.name} cannot be trained as it is: {refusal}.")
    return Choice(backend, why_not_vllm if why_not_vllm and gpu and model.sampler == "auto" else None)
