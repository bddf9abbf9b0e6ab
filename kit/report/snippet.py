"""The code in a model card: plain transformers, prompting and decoding as training did."""

from collections.abc import Iterator
from typing import Any

from kit.data.mapping import prompt_template
from kit.data.mapping.choices import INSTRUCTION
from kit.data.mapping.context import joined, titled
from kit.rendering.chat_format import ChatFormat
from kit.report.prompt_format import PromptFormat
from kit.runs.records import RunRecord

TOOLS_FILE = "tools.json"
_MARK = "\0"
_FOUR_BITS = 'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)'
_SPELL = """

def spell(ids):  # as they read after other text: at the start of one, some tokenizers drop a space
    lead = tokenizer.encode("a", add_special_tokens=False)
    return tokenizer.decode(lead + ids, clean_up_tokenization_spaces=False)[len(tokenizer.decode(lead)) :]

"""
_SHOWN = r"""

def shown(name, title):  # a column is text, or a list of paragraphs; one that is empty or repeated is left out
    paragraphs = columns[name] if isinstance(columns[name], list) else [columns[name]]
    text = "\n\n".join(filter(None, (str(each).strip() for each in paragraphs if each is not None)))
    return [title + text] if text and title + text not in question else []

"""
_CUT = """if excess <= 0:
    break
spans = tokenizer(question, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
assert excess < len(spans), "The prompt is too long, even with no question."
question = question[: min(spans[-excess][0], len(question) - 1)].rstrip()"""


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
        _blanks(info, prompt_format),
        _prompting(info, chat, prompt_format),
        _decoding(info, chat, generation),
    ]
    return "\n\n".join(filter(None, map("\n".join, parts)))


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


def _blanks(info: RunRecord, prompt_format: PromptFormat) -> Iterator[str]:
    """What the user fills in."""
    if prompt_format.has_map:
        yield "# Not a raw row: fill these in with what the recipe's data.map returns for one."
    if prompt_format.prompt_names:
        yield 'question = "..."' + "  # empty if the game's rows had none" * bool(info.recipe.environment)
    if prompt_format.columns:
        yield "columns = {" + ", ".join(f'{_literal(name)}: "..."' for name in prompt_format.columns) + "}"
    if info.recipe.environment:
        yield 'observation = ""  # the text that the environment\'s `reset` returned'
    if prompt_format.lists_choices:
        yield 'choices = ["...", "..."]  # without their letters; empty if the question lists them'
    if prompt_format.continues_reply:
        yield 'begun = ""  # the start of the reply, if the model is to continue one'
    if prompt_format.tools:
        yield f'with open(f"{{folder}}/{TOOLS_FILE}", encoding="utf-8") as file:'
        yield "    tools = json.load(file)"
    elif _takes_tools(info):
        yield 'tools = []  # those that it may call, each as {"type": "function", "function": {...}}'
    if info.has_images:
        side = info.recipe.data.max_image_side
        yield 'image = ImageOps.exif_transpose(Image.open("picture.png")).convert("RGB")'
        yield f"image.thumbnail(({side}, {side}), Image.Resampling.LANCZOS)"


def _prompting(info: RunRecord, chat: ChatFormat, prompt_format: PromptFormat) -> Iterator[str]:
    """PromptMaker's steps, in its order: the context, the template, the choices, and shortening."""
    if prompt_format.prompt_names:
        yield "question = question.strip()"
    if prompt_format.columns and info.recipe.data.template:
        yield 'columns = {name: "" if value is None else value for name, value in columns.items()}'
    if prompt_format.prompt_names and prompt_format.context:
        yield _SHOWN
        calls = {name: f"*shown({_literal(name)}, {_literal(titled(name, ''))})" for name in prompt_format.context}
        parts = joined("question", calls, prompt_format.shortens).replace("\n\n", ", ")
        yield f'question = "\\n\\n".join([{parts}])'
    if prompt_format.lists_choices:
        yield 'lettered = "".join(f"{chr(65 + i)}. {str(choice).strip()}\\n" for i, choice in enumerate(choices))'
        yield f'listing = f"\\n\\n{{lettered}}\\n{INSTRUCTION}" if choices else ""'
    if prompt_format.continues_reply:
        yield "begun = begun.lstrip()"

    encode = f"tokenizer(text, add_special_tokens={chat.is_encoder_decoder}, return_token_type_ids=False"
    if info.has_images:
        encode = "processor(text=text, images=image, add_special_tokens=False"
    lines = [*_messages(info, chat, prompt_format), *_rendering(info, chat, prompt_format)]
    if prompt_format.shortens and prompt_format.prompt_names:
        yield "while True:  # cut the question's end off until the prompt fits"
        length = f'{encode}, return_tensors="pt")["input_ids"].shape[1]'
        lines += [f"excess = {length} - {info.recipe.grpo.max_prompt_tokens}", *_CUT.splitlines()]
        lines = [f"    {line}" for line in lines]
    yield from lines
    bos = chat.variables["bos_token"]
    if bos and chat.render(chat.question).startswith(2 * bos):
        yield "text = text.removeprefix(tokenizer.bos_token)  # the template writes it twice"
    yield f'inputs = {encode}, return_tensors="pt").to(model.device)'


def _messages(info: RunRecord, chat: ChatFormat, prompt_format: PromptFormat) -> Iterator[str]:
    codes = {name: f"str(columns[{_literal(name)}])" for name in prompt_format.columns}
    codes |= dict.fromkeys(prompt_format.prompt_names, "question")
    marks = {name: f"{_MARK}{name}{_MARK}" for name in codes}
    turn = prompt_template.fill(info.recipe.data.template or PromptFormat.template, marks)
    if prompt_format.lists_choices:
        turn, codes = f"{turn}{_MARK}{{listing}}{_MARK}", codes | {"{listing}": "listing"}
    if info.recipe.environment:
        yield f"asked = {_expression(turn, codes)}"
        yield r'asked += ("\n\n" if asked and observation[:1].strip() else "") + observation'
        turn, codes = f"{_MARK}asked{_MARK}", {"asked": "asked"}
    messages = prompt_format.messages([{"role": "user", "content": turn}])
    lead = ""  # what comes before the image
    if prompt_format.system and not chat.has_system_role:
        system, first, *rest = messages
        lead = f"{system['content']}\n\n" if info.has_images and not rest else ""
        messages = [first if lead else first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]

    yield "messages = [" + "  # as the agent was given them; put what it sends here" * bool(info.recipe.agent)
    for message in messages:
        is_last = message is messages[-1]
        content = _expression(message["content"], codes) if is_last else _literal(message["content"])
        if info.has_images and is_last:
            before = f'{{"type": "text", "text": {_literal(lead)}}}, ' if lead else ""
            content = f'[{before}{{"type": "image"}}, {{"type": "text", "text": {content}}}]'
        yield f'    {{"role": "{message["role"]}", "content": {content}}},'
    yield "]"
    if prompt_format.continues_reply:
        yield 'messages += [{"role": "assistant", "content": begun}] if begun else []'


def _expression(text: str, codes: dict[str, str]) -> str:
    """Python for a text, with their code in place of the names that are marked in it."""
    terms = [codes[piece] if i % 2 else _literal(piece) for i, piece in enumerate(text.split(_MARK)) if piece]
    return " + ".join(terms) or _literal("")


def _rendering(info: RunRecord, chat: ChatFormat, prompt_format: PromptFormat) -> Iterator[str]:
    options = "add_generation_prompt=True"
    if prompt_format.continues_reply:
        options = "add_generation_prompt=not begun, continue_final_message=bool(begun)"
    if _takes_tools(info):
        options += ", tools=tools or None"
    if variables := info.recipe.grpo.chat_template_kwargs:
        options += f", **{_literal(variables)}"
    if _prints_the_date(chat):
        options += f', strftime_now=datetime.fromisoformat("{chat.now.isoformat(timespec="seconds")}").strftime'
    renderer = "processor" if info.has_images else "tokenizer"
    yield f"text = {renderer}.apply_chat_template(messages, tokenize=False, {options})"


def _takes_tools(info: RunRecord) -> bool:
    return info.tools is not None or bool(info.recipe.agent)


def _decoding(info: RunRecord, chat: ChatFormat, generation: dict[str, Any]) -> Iterator[str]:
    grpo = info.recipe.grpo
    # BART's decoder is given its second token too, which `generate` counts as a new one.
    forced = int(generation.get("forced_bos_token_id") is not None)
    yield f"start = {1 + forced}" if chat.is_encoder_decoder else 'start = inputs["input_ids"].shape[1]'
    stops, options = grpo.stop, f"do_sample=False, max_new_tokens={grpo.max_new_tokens + forced}"
    if stops or chat.opening or info.recipe.data.continue_reply:
        yield _SPELL
    if stops:
        # Not `stop_strings` or the export's sequence bias, which can match a string that begins in the prompt.
        yield "def has_stopped(ids, scores, **_):"
        yield f"    return any(stop in spell(ids[0, start:].tolist()) for stop in {_literal(stops)})\n\n"
        options += ", stopping_criteria=[has_stopped], sequence_bias=None"
    yield f"output = model.generate(**inputs, {options})[0, start:].tolist()"
    unwritten = [i for i in sorted({*chat.added_tokens, *chat.stop_ids}) if chat.decode([i, i]) == chat.opening]
    yield f"reply = [i for i in output if i not in {unwritten}]  # without its end and padding"
    plain = "tokenizer.decode(reply, clean_up_tokenization_spaces=False)"
    if info.recipe.data.continue_reply:
        yield f"opening = (begun if text.endswith(begun) else begun.rstrip()) or {_literal(chat.opening)}"
        yield f"print(opening + spell(reply) if opening else {plain})"
    elif chat.opening:
        yield f"print({_literal(chat.opening)} + spell(reply))  # the chat template opened this tag"
    else:
        yield f"print({plain})"


def _prints_the_date(chat: ChatFormat) -> bool:
    return "strftime_now" in chat.template


def _literal(value: Any) -> str:
    """Python for the value, on one line and with nothing in it that looks like the end of a code block."""
    code = repr(value).replace("```", r"\x60\x60\x60")
    return f'"{code[1:-1]}"' if isinstance(value, str) and '"' not in value else code
