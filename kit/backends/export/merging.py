"""Merging an adapter into 16-bit weights, and checking the result.

Both work a piece at a time, because a free Colab has less RAM than Phi-4 has weights.
"""

import gc
import json
import shutil
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from kit.backends.export.embeddings import TrainedEmbeddings
from kit.backends.export.lora_deltas import LoraDeltas
from kit.backends.loading.lora_layers import auto_class
from kit.backends.loading.saved_adapter import SavedAdapterConfig
from kit.backends.tensors import decoder_start
from kit.support import hub
from kit.support.errors import KitError, UsageError

_INDEX = "model.safetensors.index.json"
# How far the export may be from the trained model, as a share of its distance from the base. bfloat16 is
# the safer type to run in, but keeps 8 bits, and can round a small update away; float16 keeps 11.
_ALLOWED = {torch.bfloat16: 0.25, torch.float16: 1.0}


def merge(base: str, weights: Path, out: Path, probe: list[list[int]], source: dict[str, Any]) -> dict[str, Any]:
    """`weights` is an adapter or a fully tuned model. `probe` is a prompt's ids and a reply's."""
    base_folder = _fetched(base, source["revision"])
    is_adapter = (weights / "adapter_config.json").exists()
    trust = source["trust_remote_code"]
    text_only = SavedAdapterConfig.read(weights).is_text_only

    model = _opened(base_folder, trust, text_only)
    before = _outputs(model, probe)
    trained = _outputs(_with_adapter(model, weights) if is_adapter else _opened(weights, False, text_only), probe)
    embeddings = TrainedEmbeddings(model)
    updates = LoraDeltas(model, without=embeddings.layers)
    model.to("meta")
    gc.collect()
    if torch.equal(before, trained):
        raise KitError("Training did not change the model's outputs, so there is nothing to merge. See the report.")

    origin = base_folder if is_adapter else weights
    for dtype, allowed in _ALLOWED.items():
        _write_weights(origin, updates, embeddings, out, dtype)
        _write_config(origin, out, dtype, embeddings.are_untied, trust)
        merged = _outputs(_opened(out, trust, text_only), probe)
        to_trained, to_base = float((merged - trained).norm()), float((merged - before).norm())
        if to_trained < allowed * to_base:
            return {"dtype": str(dtype).removeprefix("torch."), "to_trained": to_trained, "to_base": to_base}
    raise KitError(
        "The merged model is no nearer to the trained one than to the base: the update is too small to survive "
        "16-bit rounding. Export the adapter, or train for longer."
    )


def _fetched(name: str, revision: str | None) -> Path:
    if hub.model_json(name, "config.json", revision).get("quantization_config"):
        raise UsageError(
            f"{name} is quantised, and no unquantised repository is known to merge into. Export the adapter."
        )
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=["model*.safetensors*", "*config.json", "*.py"]
            )
        )
    except Exception as error:
        raise hub.explain(error, "model", name) from error


def _write_weights(
    source: Path, updates: LoraDeltas, embeddings: TrainedEmbeddings, out: Path, dtype: torch.dtype
) -> None:
    index = json.loads((source / _INDEX).read_bytes()) if (source / _INDEX).exists() else None
    shards = sorted({Path(name).name for name in index["weight_map"].values()}) if index else ["model.safetensors"]
    left, whole = set(updates.names), dict(embeddings.weights)
    places: dict[str, str] = {}
    for shard in shards:
        tensors = load_file(source / shard)
        for name, tensor in tensors.items():
            if key := _key_of(name, left):
                left.remove(key)
                tensor = tensor.float() + updates.of(key)
            elif key := _key_of(name, whole):
                tensor = whole.pop(key).clone()  # safetensors refuses two names for one memory
            tensors[name] = tensor.to(dtype).contiguous() if tensor.is_floating_point() else tensor
        if embeddings.are_untied and shard == shards[-1]:
            tensors |= {name: tensor.to(dtype, copy=True).contiguous() for name, tensor in whole.items()}
        save_file(tensors, out / shard, metadata={"format": "pt"})
        places |= dict.fromkeys(tensors, shard)
    if left:
        raise KitError(f"The base model has no weight {min(left)}, which the adapter changes.")
    if index:
        (out / _INDEX).write_text(json.dumps(index | {"weight_map": places}, indent=2))


def _key_of(stored: str, keys: Container[str]) -> str | None:
    """GPT-2's and BART's files leave out the first part of each name."""
    return next((key for key in (stored, f"transformer.{stored}", f"model.{stored}") if key in keys), None)


def _write_config(source: Path, out: Path, dtype: torch.dtype, is_untied: bool, with_code: bool) -> None:
    for file in [source / "generation_config.json", *(source.glob("*.py") if with_code else [])]:
        if file.exists():
            shutil.copyfile(file, out / file.name)
    config = json.loads((source / "config.json").read_bytes())
    config |= dict.fromkeys({"dtype", *({"torch_dtype"} & config.keys())}, str(dtype).removeprefix("torch."))
    config.pop("task_specific_params", None)  # a pipeline would put this sampling before the generation config's
    if is_untied and not config.get("is_encoder_decoder"):  # to T5, this also says whether to scale its output
        for part in (config, config.get("text_config") or {}):
            part["tie_word_embeddings"] = False
    (out / "config.json").write_text(json.dumps(config, indent=2))


def _opened(folder: Path, trust: bool, text_only: bool) -> Any:
    """Open a model with its weights mapped from the files as they are, but computing in float32, layer by layer."""
    if not any(folder.glob("model*.safetensors")):
        raise UsageError(f"{folder} has no safetensors weights. Load and save the model with transformers once.")
    kind = auto_class(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust), text_only)
    model = kind.from_pretrained(folder, dtype="auto", use_safetensors=True, trust_remote_code=trust).eval()
    stored: dict[Any, list[tuple[Any, torch.Tensor]]] = {}

    def widen(piece: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        stored[piece] = [(parameter, parameter.data) for parameter in piece.parameters()]
        for parameter, data in stored[piece]:
            parameter.data = data.float()
        return tuple(x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)

    def narrow(piece: Any, *_: Any) -> None:
        for parameter, data in stored.pop(piece):
            parameter.data = data

    for piece in _pieces(model):
        piece.register_forward_pre_hook(widen)
        piece.register_forward_hook(narrow)
    return model


def _pieces(module: Any) -> Iterator[Any]:
    """The modules to load in turn. A block is whole, since a mixer may read its children's weights directly."""
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList) or list(child.parameters(recurse=False)):
            yield child
        else:
            yield from _pieces(child)


def _with_adapter(model: Any, folder: Path) -> Any:
    """Attach an adapter with PEFT, so that the check shares no arithmetic with the merge."""
    adapted = peft.PeftModel.from_pretrained(model, folder)
    # PEFT rounds the adapter to the base's type as it creates the layers; this puts the exact values back.
    for name, parameter in model.named_parameters():
        if ".modules_to_save." in name:
            parameter.data = parameter.data.float()
    peft.set_peft_model_state_dict(adapted, load_file(folder / "adapter_model.safetensors"))
    return model


@torch.no_grad()
def _outputs(model: Any, probe: list[list[int]]) -> torch.Tensor:
    prompt, reply = probe
    if model.config.is_encoder_decoder:
        inputs = {
            "input_ids": torch.tensor([prompt]),
            "decoder_input_ids": torch.tensor([decoder_start(model) + reply]),
        }
    else:
        inputs = {"input_ids": torch.tensor([prompt + reply])}
    logits = model(**inputs, use_cache=False).logits[0, -len(reply) - 1 :].float()
    return logits - logits.mean(-1, keepdim=True)
