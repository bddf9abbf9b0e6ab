"""`kit export`."""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

from kit.backends.unsloth_tables import mirror
from kit.data.chat import ChatFormat
from kit.report.handover import SYSTEM_PROMPT_FILE, model_card, modelfile
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.support.errors import KitError, UsageError, did_you_mean, one_line
from kit.support.worker import Worker
from kit.workflow.run import RunLike, recorded_recipe

FORMATS = ("adapter", "merged", "gguf")
_CONVERTED = ("f32", "f16", "bf16", "q8_0")
_QUANTISED = (
    "q2_k",
    "q3_k_s",
    "q3_k_m",
    "q3_k_l",
    "q4_0",
    "q4_1",
    "q4_k_s",
    "q4_k_m",
    "q5_0",
    "q5_1",
    "q5_k_s",
    "q5_k_m",
    "q6_k",
)
_PROBE_TOKENS = 64


def export(
    run: RunLike,
    out: str | Path,
    *,
    format: str = "adapter",
    quantization: str | None = None,
    llama_cpp: str | Path | None = None,
    install_llama_cpp: bool = False,
    push: str | None = None,
    public: bool = False,
    checkpoint: int | str | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write the adapter, a merged 16-bit model or a GGUF file to `out`, and upload it if `push` names a repository.

    GGUF needs llama.cpp: a folder of it in `llama_cpp`, or `install_llama_cpp` to let Unsloth install it.
    """
    folder, out = RunFolder.open(run), Path(out).expanduser().resolve()
    model, weights, info = recorded_recipe(folder, trust_remote_code).model, folder.weights(checkpoint), folder.info()
    if format not in FORMATS:
        raise UsageError(f"There is no format {format!r}. {did_you_mean(format, FORMATS)}")
    if format != "gguf" and (quantization or llama_cpp or install_llama_cpp):
        raise UsageError("A quantisation and llama.cpp are for --format gguf.")
    if format == "adapter" and not model.lora:
        raise UsageError("This run tuned every weight, so it has no adapter. Use --format merged.")
    if out.is_file() or any(out.glob("*")):
        raise UsageError(f"{out} is not empty. Give --out a new or empty folder.")

    trained_on = info.get("loaded_repository") or model.name
    base = mirror(trained_on, 16) if format != "adapter" and trained_on.lower().endswith("bnb-4bit") else trained_on
    source = {"revision": model.revision, "trust_remote_code": model.trust_remote_code}
    options = info["recipe"]["grpo"].get("chat_template_kwargs")
    chat = dataclasses.replace(ChatFormat.load(base, model.revision, options), template=info["chat_template"])
    out.parent.mkdir(parents=True, exist_ok=True)

    with contextlib.closing(Worker("kit.backends.export_worker")) as worker, files.replacing(out) as partial:
        quantization = (quantization or "q4_k_m").lower()
        tools = _llama_cpp_tools(llama_cpp, quantization, install_llama_cpp) if format == "gguf" else []
        tools = worker.call("install_llama_cpp") if tools is None else tools
        if push:
            _upload(None, push, public)  # a refusal should come before the long part
        staged = partial / "merged" if format == "gguf" else partial
        staged.mkdir(parents=True)
        for place in {partial, staged}:
            worker.call("tokenizer", base=base, out=str(place), template=chat.template, source=source)
        check = None
        if format == "adapter":
            for name in ("adapter_config.json", "adapter_model.safetensors"):
                shutil.copyfile(weights / name, staged / name)
        else:
            check = worker.call(
                "merged",
                base=base,
                weights=str(weights.resolve()),
                out=str(staged),
                probe=_probe(folder, chat),
                source=source,
            )
            _stop_where_training_did(staged, chat)
        if format == "gguf":
            name, quantizer = f"model.{quantization}.gguf", None if quantization in _CONVERTED else tools[1]
            worker.call(
                "gguf",
                model=str(staged),
                out=str(partial / name),
                quantization=quantization,
                dtype=check and check["dtype"],
                converter=tools[0],
                quantizer=quantizer,
            )
            files.remove(staged)
            files.write_text(partial / "Modelfile", modelfile(name, info, chat))
        files.write_text(partial / SYSTEM_PROMPT_FILE, info["system_prompt"])
        results = folder.evaluation() if checkpoint is None else None
        files.write_text(partial / "README.md", model_card(info, base, format, chat, results, check))
    if push:
        _upload(out, push, public)
    return out


def _probe(run: RunFolder, chat: ChatFormat) -> list[list[int]]:
    """Text of the kind that training changed."""
    first: dict[str, Any] = next(
        files.read_lines(run.rollouts_file), {"prompt": [{"role": "user", "content": "Hello."}], "text": "Hello."}
    )
    return [chat.encode(first["prompt"])[-4 * _PROBE_TOKENS :], chat.encode_reply(first["text"])[:_PROBE_TOKENS]]


def _stop_where_training_did(folder: Path, chat: ChatFormat) -> None:
    file = folder / "generation_config.json"
    if file.exists():
        files.write_json(
            file, json.loads(file.read_bytes()) | {"eos_token_id": chat.stop_ids, "_from_model_config": False}
        )


def _llama_cpp_tools(given: str | Path | None, quantization: str, may_install: bool) -> list[str | None] | None:
    """The converter and the quantiser; None if they are to be installed."""
    if quantization not in _CONVERTED + _QUANTISED:
        raise UsageError(
            f"There is no quantisation {quantization!r}. Choose from: {', '.join(_CONVERTED + _QUANTISED)}."
        )
    home = Path(given or "~/.unsloth/llama.cpp").expanduser().resolve()
    places = [home, home / "bin", home / "build" / "bin"]

    def find(name: str) -> str | None:
        return next((str(place / name) for place in places if (place / name).is_file()), None)

    converter, quantizer = find("convert_hf_to_gguf.py"), find("llama-quantize") or shutil.which("llama-quantize")
    if converter and (quantizer or quantization in _CONVERTED):
        return [converter, quantizer]
    if may_install and not given:
        return None
    if converter:
        raise UsageError(
            f"{quantization} needs llama-quantize, which {home} lacks. Build it, or use --quantization q8_0."
        )
    raise UsageError(
        f"GGUF needs llama.cpp's convert_hf_to_gguf.py, which is not in {home}. Give --llama-cpp a checkout of "
        "llama.cpp, or allow Unsloth to install it, system packages included, with --install-llama-cpp."
    )


def _upload(folder: Path | None, repository: str, public: bool) -> None:
    """With no folder, only make sure of the repository."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        repository = api.create_repo(repository, private=not public, exist_ok=True).repo_id
        is_exposed = not (public or api.repo_info(repository).private)
        if folder and not is_exposed:
            api.upload_folder(repo_id=repository, folder_path=folder)
    except Exception as error:
        kept = f" The export is whole in {folder}." if folder else ""
        raise KitError(
            f"Cannot push to {repository} ({one_line(error)}). Log in with a write token: hf auth login.{kept}"
        ) from error
    if is_exposed:
        raise UsageError(f"{repository} exists and is public. Add --public to upload there, or name a new repository.")
