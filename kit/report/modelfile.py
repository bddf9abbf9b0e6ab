"""Ollama's Modelfile. Its Go template is made by rendering the chat template around marks."""

import dataclasses
import re

from kit.rendering.chat_format import ChatFormat, Messages
from kit.report.prompt_format import PROMPT, PromptFormat
from kit.runs.records import GrpoRecord

_SYSTEM, _FIRST, _REPLY, _SECOND = "\0system\0", "\0first\0", "\0reply\0", "\0second\0"
_SMALLEST_CONTEXT = 4096


def modelfile(gguf_name: str, grpo: GrpoRecord, chat: ChatFormat, prompt_format: PromptFormat) -> str:
    assert chat.backend
    if prompt_format.columns:  # Ollama has one text for each turn, so the user fills the template in
        prompt_format = PromptFormat(prompt_format.system, prompt_format.example, tools=prompt_format.tools)
    given = _conversation(chat, dataclasses.replace(prompt_format, system=_SYSTEM))
    if prompt_format.system and _can_quote(prompt_format.system):
        lines = [f'TEMPLATE """{given}"""', f'SYSTEM """{prompt_format.system}"""']
    else:
        lines = [
            'TEMPLATE """{{ if .System }}' + given + "{{ else }}" + _conversation(chat, prompt_format) + '{{ end }}"""'
        ]
    for stop in dict.fromkeys([*(chat.backend.decode([i], False) for i in chat.stop_ids), *grpo.stop]):
        if stop and _can_quote(stop):
            lines.append(f'PARAMETER stop """{stop}"""')
        else:
            lines.append(f"# A Modelfile cannot spell the stop string {stop!a}. Send it with each request.")
    parameters = {
        "temperature": 0,
        "repeat_penalty": grpo.repetition_penalty,
        "num_predict": grpo.max_new_tokens,
        "num_ctx": max(grpo.max_prompt_tokens + grpo.max_new_tokens, _SMALLEST_CONTEXT),
    }
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join([f"FROM ./{gguf_name}", *lines]) + "\n"


def _conversation(chat: ChatFormat, prompt_format: PromptFormat) -> str:
    assert chat.backend
    first, second = ({"role": "user", "content": prompt_format.turn({PROMPT: mark})} for mark in (_FIRST, _SECOND))
    turns: Messages = [first, {"role": "assistant", "content": _REPLY}, second]
    short, long = (chat.render(prompt_format.messages(some), tools=prompt_format.tools) for some in (turns[:1], turns))
    if chat.backend.encode("a").tokens[:1] == [chat.variables["bos_token"]]:  # then Ollama adds it too
        short = short.removeprefix(chat.variables["bos_token"])

    start, end = short.index(_FIRST), short.rindex(_FIRST) + len(_FIRST)  # a template may give the prompt twice
    before_reply, _, after_reply = long.rpartition(_FIRST)[2].partition(_SECOND)[0].partition(_REPLY)
    return (
        _go(short[:start])
        + '{{ range .Messages }}{{ if eq .Role "user" }}'
        + _go(short[start:end])
        + '{{ else if eq .Role "assistant" }}'
        + _go(before_reply + _REPLY + after_reply)
        + "{{ end }}{{ end }}"
        + _go(short[end:])
    )


def _go(text: str) -> str:
    """Text as a Go template. What Go or the Modelfile would read as syntax, or drop, goes into a Go string."""
    fields = {_SYSTEM: "{{ $.System }}", _FIRST: "{{ .Content }}", _REPLY: "{{ .Content }}"}

    def spelt(match: re.Match[str]) -> str:
        found = match[0]
        if found in fields:
            return fields[found]
        return found if found not in '{"' and _is_kept(found) else f'{{{{ "\\U{ord(found):08x}" }}}}'

    quote, unusual = r'"(?=""|\Z)', r"[^ -~\n\t]"
    brace = rf"\{{(?=\{{|\Z|{quote}|{unusual})"  # one that would touch another
    return re.sub("|".join([*fields, brace, quote, unusual]), spelt, text)


def _can_quote(text: str) -> bool:
    """Whether a Modelfile, which has no escapes, can quote this text."""
    return '"""' not in text and all(map(_is_kept, text))


def _is_kept(character: str) -> bool:
    """Whether Ollama keeps a character of a Modelfile. It drops no-break spaces and joiners, among others."""
    return character.isprintable() or character in "\n\t"
