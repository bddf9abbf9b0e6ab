"""The worker that writes exports. It is a process of its own so that it has plain transformers, even
in a notebook whose model classes Unsloth has rewritten, and so that a GGUF converter's noise goes nowhere."""

import os
from pathlib import Path
from typing import Any

from kit.rendering.vision import configured


def tokenizer(
    base: str,
    weights: str,
    out: str,
    template: str,
    end_of_turn: str | None,
    source: dict[str, Any],
    options: dict[str, Any],
) -> bool:
    """Write it, inside the processor if the trained model is multimodal; and say whether it is."""
    import transformers

    from kit.backends.loading.lora_layers import auto_class
    from kit.backends.loading.plain_loader import processing_class
    from kit.backends.loading.saved_adapter import SavedAdapterConfig

    kind = auto_class(
        transformers.AutoConfig.from_pretrained(base, **source), SavedAdapterConfig.read(Path(weights)).is_text_only
    )
    loaded = processing_class(kind, base, source["revision"]).from_pretrained(base, **source)
    loaded = configured(loaded, options)
    inner = getattr(loaded, "tokenizer", loaded)
    loaded.chat_template = inner.chat_template = template
    if end_of_turn:
        inner.eos_token = end_of_turn
    loaded.save_pretrained(out)
    return kind is transformers.AutoModelForImageTextToText


def merged(base: str, weights: str, out: str, probe: list[list[int]], source: dict[str, Any]) -> dict[str, Any]:
    from kit.backends.export.merging import merge

    return merge(base, Path(weights), Path(out), probe, source)


def install_llama_cpp() -> tuple[str, str]:
    quantizer, converter = _llama_cpp(may_install=True).install_llama_cpp()
    return str(converter), str(quantizer)


def gguf(model: str, out: str, quantization: str, dtype: str, converter: str, quantizer: str | None) -> None:
    """The converter writes some types itself; the rest are quantised from a 16-bit file."""
    llama_cpp = _llama_cpp(may_install=False)
    precision = {"bfloat16": "bf16", "float16": "f16"}[dtype]
    os.chdir(model)  # it leaves files where it runs
    files, _ = llama_cpp.convert_to_gguf(
        str(Path(model, "converted")),
        model,
        model_dtype=precision,
        quantization_type=precision if quantizer else quantization,
        converter_location=converter,
        max_shard_size="999GB",
    )
    if quantizer:
        llama_cpp.quantize_gguf(files[0], out, quantization, quantizer_location=quantizer, print_output=False)
    else:
        Path(files[0]).replace(out)


def _llama_cpp(may_install: bool) -> Any:
    os.environ |= {"UNSLOTH_FORCE_CPU": "1", "UNSLOTH_AUTO_INSTALL": str(int(may_install))}
    import unsloth  # noqa: F401 - unsloth_zoo refuses to load without it
    from unsloth_zoo import llama_cpp

    return llama_cpp
