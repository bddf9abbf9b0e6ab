"""The code in a model card: plain transformers, prompting and decoding as training did."""

from collections.abc import Iterator
from typing import Any

from kit.rendering.chat_format import ChatFormat
from kit.report.prompt_format import PROMPT, PromptFormat
from kit.runs.records import RunRecord

TOOLS_FILE = "tools.json"
_MARK = "\0"
_FOUR_BITS = 'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)'
_SPELL = """

def spell(ids):  # as they read after other text: at the start of one, some tokenizers drop a space
    lead = tokenizer.encode("a", add_special_tokens=False)
    return tokenizer.decode(lead + ids, clean_up_tokenization_spaces=False)[len(tokenizer.decode(lead)) :]

"""


def snippet(
    info: RunRecord,
    format: str,
    chat: ChatFormat,
    prompt_format: PromptFormat,
    generation: dict[str, Any],
    quantise: bool,
    is_multimodal: bool = False,
) -> str:
    """The card's code. `generation` is the export's generation_config.json; `quantise` loads the base in 4 bits."""
    parts = [
        _loading(info, format == "adapter", chat, quantise, is_multimodal),
        _prompting(info, chat, prompt_format),
        _decoding(info, chat, generation),
    ]
    return "\n\n".join("\n".join(lines) for lines in parts)


def _loading(info: RunRecord, is_adapter: bool, chat: ChatFormat, quantise: bool, is_multimodal: bool) -> Iterator[str]:
    kind = "Seq2SeqLM" if chat.is_encoder_decoder else "CausalLM"
    if is_multimodal and not is_adapter:  # an adapter names its base's class itself
        kind = "ImageTextToText"
    loader = f"AutoPeftModelFor{kind}" if is_adapter else f"AutoModelFor{kind}"
    trust = ", trust_remote_code=True" if info.recipe.model.trust_remote_code else ""
    precision = info.device.precision
    # A merged model is float16 where bfloat16 would round its update away.
    dtype = precision if is_adapter or precision == "float32" else "auto"
    options = f', dtype="{dtype}"{trust}'
    imports = ["AutoTokenizer", "GenerationConfig"] if is_adapter else [loader, "AutoTokenizer"]
    if info.has_images:
        imports[imports.index("AutoTokenizer")] = "AutoProcessor"
    if quantise:
        imports.insert(1, "BitsAndBytesConfig")
        options += ", quantization_config=four_bits"

    standard = ["import json"] if info.tools else []
    if _prints_the_date(chat):
        standard.append("from datetime import datetime")
    if standard:
        yield "\n".join(standard) + "\n"
    if is_adapter:
        yield f"from peft import {loader}"
    if info.has_images:
        yield "from PIL import Image, ImageOps"
    yield f"from transformers import {', '.join(imports)}\n"
    yield 'folder = "."  # where this export is'
    if info.has_images:
        yield f"processor = AutoProcessor.from_pretrained(folder{trust})"
        yield "tokenizer = processor.tokenizer"
    else:
        yield f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})"
    if quantise:
        yield f"four_bits = {_FOUR_BITS}"
    yield f"model = {loader}.from_pretrained(folder{options})"
    if is_adapter:
        yield "# An adapter is loaded with its base model's stop tokens and sampling; these are training's."
        yield "model.get_base_model().generation_config = GenerationConfig.from_pretrained(folder)"
        yield "model.config.task_specific_params = None"


def _prompting(info: RunRecord, chat: ChatFormat, prompt_format: PromptFormat) -> Iterator[str]:
    if prompt_format.prompt_names:
        yield 'question = "..."'
    if has_image := info.has_images:
        side = info.recipe.data.max_image_side
        yield 'image = ImageOps.exif_transpose(Image.open("picture.png")).convert("RGB")'
        yield f"image.thumbnail(({side}, {side}), Image.Resampling.LANCZOS)"
    if prompt_format.columns:
        yield "columns = {" + ", ".join(f'{_literal(name)}: "..."' for name in prompt_format.columns) + "}"
    codes = {name: f"str(columns[{_literal(name)}])" for name in prompt_format.columns} | {PROMPT: "question"}
    marks = {name: f"{_MARK}{name}{_MARK}" for name in codes}
    messages = prompt_format.messages([{"role": "user", "content": prompt_format.turn(marks)}])
    lead = ""  # what comes before the image
    if prompt_format.system and not chat.has_system_role:
        system, first, *rest = messages
        lead = f"{system['content']}\n\n" if has_image and not rest else ""
        messages = [first if lead else first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]

    yield "messages = ["
    for message in messages:
        pieces = message["content"].split(_MARK) if message is messages[-1] else [message["content"]]
        terms = [codes[piece] if i % 2 else _literal(piece) for i, piece in enumerate(pieces) if piece]
        content = " + ".join(terms) or _literal("")
        if has_image and message is messages[-1]:
            before = f'{{"type": "text", "text": {_literal(lead)}}}, ' if lead else ""
            content = f'[{before}{{"type": "image"}}, {{"type": "text", "text": {content}}}]'
        yield f'    {{"role": "{message["role"]}", "content": {content}}},'
    yield "]"

    options = ", tools=tools" if info.tools is not None else ""
    if prompt_format.tools:
        yield f'with open(f"{{folder}}/{TOOLS_FILE}", encoding="utf-8") as file:'
        yield "    tools = json.load(file)"
    elif info.tools is not None:
        yield "tools = []  # the JSON schemas of those that it may call"
    if variables := info.recipe.grpo.chat_template_kwargs:
        options += f", **{_literal(variables)}"
    if _prints_the_date(chat):
        options += f', strftime_now=datetime.fromisoformat("{chat.now.isoformat(timespec="seconds")}").strftime'
    renderer = "processor" if has_image else "tokenizer"
    yield f"text = {renderer}.apply_chat_template(messages, add_generation_prompt=True, tokenize=False{options})"
    bos = chat.variables["bos_token"]
    if bos and chat.render(messages).startswith(2 * bos):
        yield "text = text.removeprefix(tokenizer.bos_token)  # the template writes it twice"
    if has_image:
        yield 'inputs = processor(text=text, images=image, add_special_tokens=False, return_tensors="pt")'
        yield "inputs = inputs.to(model.device)"
        return
    options = f"add_special_tokens={chat.is_encoder_decoder}, return_token_type_ids=False"
    yield f'inputs = tokenizer(text, {options}, return_tensors="pt").to(model.device)'


def _decoding(info: RunRecord, chat: ChatFormat, generation: dict[str, Any]) -> Iterator[str]:
    grpo = info.recipe.grpo
    # BART's decoder is given its second token too, which `generate` counts as a new one.
    forced = int(generation.get("forced_bos_token_id") is not None)
    yield f"start = {1 + forced}" if chat.is_encoder_decoder else 'start = inputs["input_ids"].shape[1]'
    stops, options = grpo.stop, f"do_sample=False, max_new_tokens={grpo.max_new_tokens + forced}"
    if stops or chat.opening:
        yield _SPELL
    if stops:
        # Not `stop_strings`, which also matches a string that begins in the prompt.
        yield "def has_stopped(ids, scores, **_):"
        yield f"    return any(stop in spell(ids[0, start:].tolist()) for stop in {_literal(stops)})\n\n"
        options += ", stopping_criteria=[has_stopped]"
    yield f"output = model.generate(**inputs, {options})[0, start:].tolist()"
    unwritten = [i for i in sorted({*chat.added_tokens, *chat.stop_ids}) if chat.decode([i, i]) == chat.opening]
    yield f"reply = [i for i in output if i not in {unwritten}]  # without its end and padding"
    if chat.opening:
        yield f"print({_literal(chat.opening)} + spell(reply))  # the chat template opened this tag"
    else:
        yield "print(tokenizer.decode(reply, clean_up_tokenization_spaces=False))"


def _prints_the_date(chat: ChatFormat) -> bool:
    return "strftime_now" in chat.template


def _literal(value: Any) -> str:
    """Python for the value, on one line and with nothing in it that looks like the end of a code block."""
    code = repr(value).replace("```", r"\x60\x60\x60")
    return f'"{code[1:-1]}"' if isinstance(value, str) and '"' not in value else code
