"""The model card that travels with an export."""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kit.backends.sizing.vllm_limits import LORA_RANKS
from kit.data.mapping.choices import Choices
from kit.evaluation.results import Evaluation
from kit.recipe.model import EMBEDDINGS
from kit.report.prompt_format import PromptFormat
from kit.report.snippet import TOOLS_FILE
from kit.runs.migrate import redaction_warning
from kit.runs.records import RunRecord
from kit.runs.snapshot import is_checksum
from kit.support.text import printable, redact

SYSTEM_PROMPT_FILE = "system_prompt.txt"
# The model's own text, which is shown as it is even where it looks like a path or a key.
_TEXTS = ("data.template", "data.example", "grpo.stop", "grpo.chat_template_kwargs")


def model_card(
    info: RunRecord,
    base: str,
    format: str,
    prompt_format: PromptFormat,
    code: str,
    results: dict[str, Any] | None,
    check: dict[str, Any] | None,
    *,
    is_warm_start: bool = False,
    is_encoder_decoder: bool = False,
) -> str:
    """The model card's text. `code` loads and prompts the export, unless that is a GGUF file."""
    recipe = info.recipe
    header: dict[str, Any] = {"tags": ["grpo", "grpo-kit"]} | ({} if Path(base).is_absolute() else {"base_model": base})
    if format != "gguf":
        header["library_name"] = "peft" if format == "adapter" else "transformers"
    parts = [
        "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items()) + "---",
        f"# {_cell(_shareable(base))}, {'after a warm start, before GRPO' if is_warm_start else 'trained with GRPO'}",
        f"Trained with grpo-kit on {_cell(info.device.name)}. This is the {format} export."
        + ("" if is_warm_start else _about_the_teacher(info)),
        "## Results",
    ]
    if results:
        evaluation = Evaluation(results)
        table = evaluation._table()
        rows = [table.header, ["---"] * len(table.header), *table.rows]
        parts += [" ".join(evaluation._sentences()), "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in rows)]
    else:
        parts.append("These weights were not evaluated.")
    if check:
        parts.append(
            f"Merged in {check['dtype']}. On a probe, its logits are {check['to_trained']:.3g} from the trained "
            f"model's and {check['to_base']:.3g} from the base model's."
            + (" Quantisation came after this check." if format == "gguf" else "")
        )
    parts.append("## Use")
    if warning := redaction_warning(info):
        parts.append(f"**Warning.** {_cell(warning)}")
    if prompt_format.has_map:
        parts.append(
            "**Its prompts need the recipe's code.** In training, the function in `data.map` rewrote each row, and "
            "that function is not part of this export. Apply it first: a raw row prompts the model in another way. "
            "Whoever has the recipe can print examples with `kit data RECIPE`."
        )
    parts += _about_ollama(prompt_format) if format == "gguf" else [_fenced(code, "python")]
    parts += _about_other_columns(info)
    if info.tools is not None:
        form = "its own format" if info.tool_format == "native" else "`<tool_call>` tags, as JSON"
        schemas = f", whose schemas are in {TOOLS_FILE}" if prompt_format.tools else ""
        parts.append(
            f"It was trained to call tools{schemas}. It writes a call in {form}, and ends its turn. Run the call, add "
            "the result as a message with the role `tool`, and generate again."
        )
    if recipe.environment:
        parts.append(
            "It was trained in an environment, which is not part of this export. The text that its `reset` returned "
            "ended the user's first message, after a blank line if anything came before it."
        )
    if recipe.agent:
        parts.append(
            "It was trained inside an agent, whose prompts and tools are not part of this export. The results are the "
            "agent's: serve the model behind an OpenAI-compatible endpoint, and give the agent that base URL."
        )
    if info.system_prompt and recipe.agent:
        parts += ["The agent's `messages` began with this system prompt:", _fenced(info.system_prompt)]
    elif info.system_prompt:
        parts += ["It was trained with this system prompt, and expects it:", _fenced(info.system_prompt)]
    if format != "gguf":
        parts += ["## Stopping", *_about_stopping(info, format)]
    if format != "gguf" and not is_encoder_decoder:
        parts += ["## vLLM", *_about_vllm(info, base, format)]
    settings = []
    for path, value in recipe.settings().items():
        is_text = path.startswith(_TEXTS) or value in (prompt_format.system, info.chat_template)
        if value is not None and path != "file" and not path.startswith("teacher.hint") and not is_checksum(path):
            settings.append(f"{path} = {value if is_text else _shareable(value)!r}")
    return "\n\n".join([*parts, "## Recipe", _fenced("\n".join(settings))]) + "\n"


def _about_ollama(prompt_format: PromptFormat) -> Iterator[str]:
    yield _fenced("ollama create my-model -f Modelfile")
    if prompt_format.columns or prompt_format.lists_choices:
        listing = f"\n\n{Choices(['...', '...'], []).listing()}" if prompt_format.lists_choices else ""
        yield "Ollama cannot fill in its template, so write each message like this:"
        yield _fenced(prompt_format.template + listing)
    if prompt_format.shortens:
        yield "Training cut the end off any prompt over `grpo.max_prompt_tokens`. Ollama does not."
    if prompt_format.continues_reply:
        yield "Where the data began a reply, it was trained to continue it. The Modelfile starts a reply afresh."


def _about_other_columns(info: RunRecord) -> Iterator[str]:
    if shape := info.source_shape:
        places = {
            shape.input: "after the question and a blank line",
            shape.history: "before the question, as earlier turns",
            shape.system: "first in the system message, with a blank line before any other text",
        }
        for column in filter(places.__contains__, shape.seen):
            yield f"Where a row has the column {_cell(column)}, put it {places[column]}, as training did."


def _about_the_teacher(info: RunRecord) -> str:
    if not (teacher := info.recipe.teacher):
        return ""
    name = _cell(_shareable(teacher.model)) if teacher.model else "its own starting weights"
    return f" Its teacher was {name}{', given a hint that this model neither saw nor needs' if teacher.hint else ''}."


def _about_stopping(info: RunRecord, format: str) -> Iterator[str]:
    if format == "adapter":
        yield (
            "PEFT and transformers load an adapter with its base model's stop tokens and sampling, and an adapter's "
            "files cannot change that. Keep the two lines that follow its loading, and give `pipeline` that `model` "
            "and `tokenizer`, not this folder. A merged export needs neither line."
        )
    else:
        yield "`generate` and `pipeline` read training's stop tokens and greedy decoding from generation_config.json."
    if info.recipe.grpo.stop:
        yield (
            "Training also stopped at the strings in `grpo.stop`. A generation config can hold those only as tokens, "
            "so it may miss one that the model splits in an unusual way. The code above finds every one."
        )


def _about_vllm(info: RunRecord, base: str, format: str) -> Iterator[str]:
    model, grpo = info.recipe.model, info.recipe.grpo
    words = [".", "--served-model-name=trained"]
    if model.lora and format == "adapter":
        rank = next((rank for rank in LORA_RANKS if rank >= model.lora.rank), None)
        if not rank or set(model.lora.as_json().get("targets") or ()) & set(EMBEDDINGS):
            yield f"vLLM takes no adapter with {'trained embeddings' if rank else 'this rank'}. Use a merged export."
            return
        yield "vLLM takes a LoRA's template, stop tokens and sampling from the base model unless it is told otherwise."
        words = [_shareable(base), "--enable-lora", "--lora-modules=trained=.", f"--max-lora-rank={rank}"]
        words += ["--tokenizer=.", "--generation-config=.", *[f"--revision={model.revision}"] * bool(model.revision)]
        words += ["--quantization=bitsandbytes"] * (model.bits == 4)
    words += ["--override-generation-config", '{"temperature": 0}']  # it does not read do_sample
    if grpo.chat_template_kwargs:
        words += ["--default-chat-template-kwargs", json.dumps(grpo.chat_template_kwargs)]
    words += ["--trust-remote-code"] * model.trust_remote_code
    yield _fenced(shlex.join(["vllm", "serve", *words]), "sh")
    yield "Run it in this folder, and send the model `trained` the same messages as above."
    if grpo.stop:
        yield "vLLM reads stop strings from no file, so add these to each request:"
        yield _fenced(json.dumps({"stop": grpo.stop, "include_stop_str_in_output": True}), "json")


def _shareable(value: Any) -> Any:
    """A value fit for a published card: local files without their folders, and URLs without their passwords."""
    if isinstance(value, list):
        return [_shareable(inner) for inner in value]
    if not isinstance(value, str):
        return value
    return Path(value).name if re.fullmatch(r"/[^\n]+", value) else redact(value)


def _cell(text: str) -> str:
    return re.sub(r"([|<>\[\]*`\\])", r"\\\1", printable(text).replace("\n", " "))


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
