"""The texts that travel with an export: its model card, and Ollama's Modelfile."""

import json
import re
from pathlib import Path
from typing import Any

from kit.data.chat import ChatFormat
from kit.evaluation.results import Evaluation
from kit.runs.snapshot import flatten
from kit.support.text import printable

SYSTEM_PROMPT_FILE = "system_prompt.txt"
_USE = """\
from pathlib import Path
from transformers import {loader}, AutoTokenizer

folder = "."  # where this export is
tokenizer = AutoTokenizer.from_pretrained(folder)
model = {loader}.from_pretrained(folder)
system, question = Path(folder, "system_prompt.txt").read_text(encoding="utf-8"), "..."
messages = {messages}
text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
inputs = tokenizer(text, add_special_tokens={adds_tokens}, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens={tokens})[0]))"""


def model_card(
    info: dict[str, Any],
    base: str,
    format: str,
    chat: ChatFormat,
    results: dict[str, Any] | None,
    check: dict[str, Any] | None,
) -> str:
    recipe = info["recipe"]
    header: dict[str, Any] = {"tags": ["grpo", "grpo-kit"]} | ({} if Path(base).is_absolute() else {"base_model": base})
    if format != "gguf":
        header["library_name"] = "peft" if format == "adapter" else "transformers"
    parts = [
        "---\n" + "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items()) + "---",
        f"# {_cell(_shareable(base))}, trained with GRPO",
        f"Trained with grpo-kit on {_cell(info['device']['name'])}. This is the {format} export.",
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
    parts += [
        "## Use",
        _fenced("ollama create my-model -f Modelfile") if format == "gguf" else _fenced(_usage(info, chat), "python"),
    ]
    if info["system_prompt"]:
        parts += ["It was trained with this system prompt, and expects it:", _fenced(info["system_prompt"])]
    settings = [
        f"{path} = {_shareable(value)!r}" for path, value in flatten(recipe) if value is not None and path != "file"
    ]
    return "\n\n".join([*parts, "## Recipe", _fenced("\n".join(settings))]) + "\n"


def modelfile(gguf_name: str, info: dict[str, Any], chat: ChatFormat) -> str:
    assert chat.backend
    stops = [chat.backend.id_to_token(i) for i in chat.stop_ids]
    system = [{"role": "system", "content": "\0System\0"}] if info["system_prompt"] else []
    turn = chat.render([*system, {"role": "user", "content": "\0Prompt\0"}])
    if chat.backend.encode("a").tokens[:1] == [chat.variables["bos_token"]]:  # then Ollama adds it too
        turn = turn.removeprefix(chat.variables["bos_token"])
    template = (
        re.sub("\0(\\w+)\0", r"{{ .\1 }}", turn.replace("{{", '{{ "{{" }}')) + "{{ .Response }}" + stops[0] + "\n"
    )
    grpo = info["recipe"]["grpo"]
    lines = [f"FROM ./{gguf_name}", f"TEMPLATE {_quoted(template)}"]
    if system:
        lines.append(f"SYSTEM {_quoted(info['system_prompt'])}")
    lines += [f"PARAMETER stop {_quoted(stop)}" for stop in stops]
    return "\n".join([*lines, f"PARAMETER num_predict {grpo['max_new_tokens']}"]) + "\n"


def _usage(info: dict[str, Any], chat: ChatFormat) -> str:
    messages = '[{"role": "user", "content": question}]'
    if info["system_prompt"] and chat.has_system_role:
        messages = '[{"role": "system", "content": system}, {"role": "user", "content": question}]'
    elif info["system_prompt"]:
        messages = '[{"role": "user", "content": system + "\\n\\n" + question}]'
    return _USE.format(
        loader="AutoModelForSeq2SeqLM" if chat.is_encoder_decoder else "AutoModelForCausalLM",
        messages=messages,
        adds_tokens=chat.is_encoder_decoder,
        tokens=info["recipe"]["grpo"]["max_new_tokens"],
    )


def _shareable(value: Any) -> Any:
    """A card may be published, so it names local files without their folders."""
    return Path(value).name if isinstance(value, str) and re.fullmatch(r"/[^\n]+", value) else value


def _cell(text: str) -> str:
    return re.sub(r"([|<>\[\]*`\\])", r"\\\1", printable(text).replace("\n", " "))


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _quoted(text: str) -> str:
    """A Modelfile has no escapes, so a space keeps quotes in the text from closing the string."""
    return '"""' + re.sub(r'"(?=""|\Z)', '" ', text) + '"""'
