"""`kit export`."""

import collections
import contextlib
import dataclasses
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kit.backends.export import export_worker, saved_files
from kit.backends.export.stop_sequences import sequence_bias
from kit.backends.loading.unsloth_tables import mirror
from kit.commands.preflight import chat_format
from kit.commands.run import RunLike, recorded_recipe
from kit.data.mapping.prompts import observed
from kit.evaluation.results import about_the_run, compare_replies
from kit.execution.worker import Worker
from kit.recipe import Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import ToolFormat
from kit.report.model_card import SYSTEM_PROMPT_FILE, model_card
from kit.report.modelfile import modelfile
from kit.report.prompt_format import PromptFormat
from kit.report.snippet import TOOLS_FILE, snippet
from kit.runs import files, outputs
from kit.runs.folder import RunFolder
from kit.runs.migrate import redaction_warning
from kit.support.errors import KitError, UsageError, did_you_mean, one_line
from kit.support.hub import model_json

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
_LATEST_ROLLOUTS = 1000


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
    given = outputs.located(out)
    folder, out = RunFolder.open(run), given.resolve()
    recipe, weights, info = recorded_recipe(folder, trust_remote_code), folder.weights(checkpoint), folder.info()
    model = recipe.model
    if format not in FORMATS:
        raise UsageError(f"There is no format {format!r}. {did_you_mean(format, FORMATS)}")
    if format != "gguf" and (quantization or llama_cpp or install_llama_cpp):
        raise UsageError("A quantisation and llama.cpp are for --format gguf.")
    if format == "adapter" and not model.lora:
        raise UsageError("This run tuned every weight, so it has no adapter. Use --format merged.")
    outputs.require_usable(given, "--out")
    if not outputs.is_vacant(out):
        raise UsageError(f"{out} is not empty. Give --out a new or empty folder.")

    if warning := redaction_warning(info):
        print(f"Warning: {warning}", file=sys.stderr)
    trained_on = info.loaded_repository or model.name
    base = mirror(trained_on, 16) if format != "adapter" and trained_on.lower().endswith("bnb-4bit") else trained_on
    source = {"revision": model.revision, "trust_remote_code": model.trust_remote_code}
    chat = chat_format(recipe.replace({"model.chat_template": info.chat_template}), base)
    chat = dataclasses.replace(chat, now=info.template_time)
    if info.tools is not None or info.recipe.agent:  # which may have sent tools
        chat = ToolFormat(chat).chat
    prompt_format, generation = PromptFormat.of(folder), _generation_config(folder, weights, base, recipe, chat)
    if format == "adapter" and (unknown := _unknown_to(base, model.revision, generation["eos_token_id"], chat)):
        print(
            f"Warning: {base} does not stop at {unknown}, and PEFT takes an adapter's stop tokens from its base. "
            "Load the adapter as its README.md does, or use --format merged.",
            file=sys.stderr,
        )

    with contextlib.closing(Worker("The export's worker")) as worker, files.filling(out) as partial:
        quantization = (quantization or "q4_k_m").lower()
        tools = None
        if format == "gguf":
            tools = _llama_cpp_tools(llama_cpp, quantization, install_llama_cpp)
            tools = tools or worker.call(export_worker.install_llama_cpp)
        if push:
            _upload(None, push, public)  # a refusal should come before the long part
        staged = partial / "merged" if format == "gguf" else partial
        staged.mkdir(exist_ok=True)
        for place in {partial, staged}:
            is_multimodal = worker.call(
                export_worker.tokenizer,
                base=base,
                weights=str(weights.resolve()),
                out=str(place),
                template=chat.template,
                end_of_turn=_end_of_turn(chat),
                options=model.processor_options or {},
                source=source,
            )
        check = None
        if format == "adapter":
            _copy_adapter(weights, staged, model.revision, is_multimodal)
        else:
            check = worker.call(
                export_worker.merged,
                base=base,
                weights=str(weights.resolve()),
                out=str(staged),
                probe=_probe(folder, chat),
                source=source,
            )
        saved_files.finish(staged, generation)
        if check and tools:
            name, (converter, quantizer) = f"model.{quantization}.gguf", tools
            worker.call(
                export_worker.gguf,
                model=str(staged),
                out=str(partial / name),
                quantization=quantization,
                dtype=check["dtype"],
                converter=converter,
                quantizer=None if quantization in _CONVERTED else quantizer,
            )
            files.remove(staged)
            files.write_text(partial / "Modelfile", modelfile(name, info.recipe.grpo, chat, prompt_format))
        files.write_text(partial / SYSTEM_PROMPT_FILE, info.system_prompt)
        if prompt_format.tools:
            files.write_json(partial / TOOLS_FILE, prompt_format.tools)
        results = _results(folder, weights)
        is_quantised = "quantization_config" in model_json(base, "config.json", model.revision)
        quantise = format == "adapter" and model.bits == 4 and not is_quantised
        code = snippet(info, format, chat, prompt_format, generation, quantise, is_multimodal)
        about = {"is_warm_start": weights == folder.warm_start_weights, "is_encoder_decoder": chat.is_encoder_decoder}
        card = model_card(info, base, format, prompt_format, code, results, check, **about)
        files.write_text(partial / "README.md", card)
    if push:
        _upload(out, push, public)
    return out


def _probe(run: RunFolder, chat: ChatFormat) -> list[list[int]]:
    """Probe tokens: text of the kind that training changed."""
    first: dict[str, Any] = next(
        files.read_lines(run.rollouts_file), {"prompt": [{"role": "user", "content": "Hello."}], "text": "Hello."}
    )
    words = [{key: value for key, value in turn.items() if key != "images"} for turn in first["prompt"]]
    prompt = chat.encode(observed(words, first.get("observation", "")))
    return [prompt[-4 * _PROBE_TOKENS :], chat.encode_reply(first["text"])[:_PROBE_TOKENS]]


def _results(run: RunFolder, weights: Path) -> dict[str, Any] | None:
    """The evaluation of these weights, if the run made one."""
    info, result = run.info(), run.evaluation()
    if weights != run.warm_start_weights:
        return result if run.step_of(weights) == run.step_of(run.final_weights) else None
    stages = {"before": run.replies("before"), "after": run.replies("warm_start")}
    if not 0 < len(stages["before"]) == len(stages["after"]):
        return None
    metric = result.get("metric") if result else info.recipe.eval.metric
    sampling = info.recipe.eval.model_dump(include={"temperature", "pass_at"})
    return compare_replies(stages, metric, info.recipe.reward_weights) | sampling | about_the_run(info, is_result=False)


def _generation_config(run: RunFolder, weights: Path, base: str, recipe: Recipe, chat: ChatFormat) -> dict[str, Any]:
    # Training also stopped at its loaded tokenizer's end, which Unsloth may have chosen.
    stop_ids = dict.fromkeys([*chat.stop_ids, *_end_ids(model_json(str(weights), saved_files.GENERATION_FILE))])
    generation = saved_files.generation_config(
        _decoding_of(base, recipe.model.revision), stop_ids, chat.is_encoder_decoder
    )
    if penalty := recipe.grpo.passed_through.get("repetition_penalty"):
        generation["repetition_penalty"] = float(penalty)
    if bias := sequence_bias(recipe.grpo.stop, _latest_replies(run), chat):
        generation["sequence_bias"] = bias
    return generation


def _decoding_of(base: str, revision: str | None) -> dict[str, Any]:
    """The generation config that transformers loads a model with."""
    config, own = (model_json(base, name, revision) for name in ("config.json", saved_files.GENERATION_FILE))
    return {"decoder_start_token_id": config.get("decoder_start_token_id")} | (own or config)


def _end_ids(generation: dict[str, Any]) -> list[int]:
    ids = generation.get("eos_token_id")
    return [ids] if isinstance(ids, int) else ids or []


def _unknown_to(base: str, revision: str | None, stop_ids: list[int], chat: ChatFormat) -> str:
    """The stop tokens that the base model's own generation config lacks, as text."""
    known = _end_ids(_decoding_of(base, revision))
    return " or ".join(chat.decode_continuation([i]) for i in stop_ids if i not in known)


def _end_of_turn(chat: ChatFormat) -> str | None:
    """The token for the tokenizer's eos, which is all that some programs stop at. None where prompts would change."""
    token = chat.added_tokens.get(chat.stop_ids[0])
    return token.content if token and not (chat.is_encoder_decoder or "eos_token" in chat.template) else None


def _latest_replies(run: RunFolder) -> Iterator[str]:
    for line in collections.deque(files.read_lines(run.rollouts_file), _LATEST_ROLLOUTS):
        turns = [turn.get("content") or "" for turn in line.get("messages", ()) if turn["role"] == "assistant"]
        yield from turns or [line["text"]]


def _copy_adapter(weights: Path, out: Path, revision: str | None, is_multimodal: bool) -> None:
    """Copy an adapter, naming its base's revision: PEFT would otherwise load the newest."""
    shutil.copyfile(weights / "adapter_model.safetensors", out / "adapter_model.safetensors")
    config = files.read_json(weights / "adapter_config.json")
    if is_multimodal:  # or AutoPeftModel would load the language model alone, whose layers have other names
        whole = {"base_model_class": "AutoModelForImageTextToText", "parent_library": "transformers"}
        config |= {"task_type": None, "auto_mapping": whole}
    files.write_json(out / "adapter_config.json", config | {"revision": revision})


def _llama_cpp_tools(given: str | Path | None, quantization: str, may_install: bool) -> tuple[str, str | None] | None:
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
        return converter, quantizer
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
    """Upload a folder to the hub. With no folder, only make sure of the repository."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        repository = api.create_repo(repository, private=not public, exist_ok=True).repo_id
        is_exposed = not (public or api.repo_info(repository).private)
        if folder and not is_exposed:
            api.upload_folder(repo_id=repository, folder_path=folder, ignore_patterns=f"*{files.PARTIAL}/*")
    except Exception as error:
        kept = f" The export is whole in {folder}." if folder else ""
        raise KitError(
            f"Cannot push to {repository} ({one_line(error)}). Log in with a write token: hf auth login.{kept}"
        ) from error
    if is_exposed:
        raise UsageError(f"{repository} exists and is public. Add --public to upload there, or name a new repository.")
