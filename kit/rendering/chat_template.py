"""Messages as a model's text, and what rendering some shows about its template."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from kit.core.episodes import Message
from kit.rendering import jinja
from kit.rendering.tags import open_tag

Messages = list[Message]

PLAIN_TEMPLATE = (
    "{% for m in messages %}{% if m['role'] == 'assistant' %}{{ 'Assistant:\\n' + m['content'] }}"
    "{% for call in m['tool_calls'] or [] %}{{ (call['function'] or call) | tojson }}{% endfor %}{{ eos_token }}"
    "{% elif m['role'] == 'system' %}{{ m['content'] }}{% elif m['role'] == 'tool' %}{{ 'Tool: ' + m['content'] }}"
    "{% else %}{{ 'User: ' + m['content'] }}{% endif %}"
    "{{ '\\n\\n' }}{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
# For a model that cannot be reached, which may be one that sees.
STAND_IN_TEMPLATE = (
    "{% macro text_of(content) %}{% if content is string %}{{ content }}{% else %}"
    "{% for part in content %}{{ part['text'] or '<image>' }}{% endfor %}{% endif %}{% endmacro %}"
) + PLAIN_TEMPLATE.replace("m['content']", "text_of(m['content'])")
AS_PARTS = (
    "{%- set parted = namespace(turns=[]) -%}{%- for turn in messages -%}"
    "{%- set parts = [{'type': 'text', 'text': turn['content']}] if turn['content'] is string else turn['content'] -%}"
    "{%- set parted.turns = parted.turns + [dict(turn, content=parts)] -%}"
    "{%- endfor -%}{%- set messages = parted.turns -%}{{- '' }}"
)
"""Goes in front of a template that `takes_only_parts`."""
_MARK = "§mark§"
_THOUGHT = "§thought§"


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja chat template. A conversation that it refuses is a TemplateError."""

    template: str = PLAIN_TEMPLATE
    variables: Mapping[str, Any] = field(default_factory=lambda: {"eos_token": ""})
    is_encoder_decoder: bool = False
    now: datetime = field(default_factory=datetime.now)
    """For a template that prints the date. A run keeps the one that it began with."""

    def render(self, messages: Messages, *, for_reply: bool = True, tools: Sequence[Any] | None = None) -> str:
        """Render messages. For a reply, a last assistant message is left open, so that the model continues it."""
        if messages[0]["role"] == "system" and not self.has_system_role:
            messages = _fold_system(messages)
        if for_reply and messages[-1]["role"] == "assistant":
            return self._left_open(messages, tools)
        return self._render(messages, for_reply, tools)

    def opening_of(self, prompt: Messages) -> str:
        """A reply's prefill: the turn that the model continues, or a tag such as <think> that the template opens."""
        text, last = self.render(prompt), prompt[-1]["content"] or ""
        if prompt[-1]["role"] == "assistant":
            return last if text.endswith(last) else last.rstrip()
        if last.strip() and text.rstrip().endswith(last.strip()):
            return ""  # the template added nothing, so any tag here is the user's
        if tag := open_tag(text):
            return "" if re.search("assistant|bot|model|turn|sep", tag, re.IGNORECASE) else tag
        bracketed = re.search(r"(\[[A-Z_]+\])\s*\Z", text[-80:])
        # One that also heads a finished reply names the role.
        return bracketed[0] if bracketed and bracketed[1] not in self._finished() else ""

    def as_message(self, reply: str) -> Message:
        """A reply as a turn of a later prompt. gpt-oss's template refuses one that holds its channels."""
        lead = self.lead_of(self.question).strip()
        return {"role": "assistant", "content": reply.rpartition(lead)[2] if lead else reply}

    def lead_of(self, prompt: Messages) -> str:
        """The text that the template puts between this prompt and a finished reply, such as a channel's header."""
        try:
            finished = self.render([*prompt, {"role": "assistant", "content": _MARK}], for_reply=False)
        except TemplateError:
            return ""
        before, asked = finished.rpartition(_MARK)[0], self.render(prompt)
        return before[len(asked) :] if before.startswith(asked) else ""

    def require_usable(self, name: str, fix: str) -> None:
        try:
            self.render(self.question)
        except TemplateSyntaxError as error:
            raise jinja.BadTemplate(f"{name} does not compile: line {error.lineno}: {error.message} {fix}") from None
        except TemplateError as error:
            raise jinja.BadTemplate(f"{name} cannot render a plain question ({error}). {fix}") from None

    def prompt_with(self, images: int) -> str:
        """The plainest rendered prompt that has so many images."""
        *earlier, asked = self.question
        return self.render([*earlier, asked | {"images": [{"at": 0}] * images}] if images else self.question)

    @property
    def takes_only_parts(self) -> bool:
        """Whether the template drops a turn whose content is plain text, as some vision models' do."""
        return not self._shows(_user(_MARK)) and self._shows(_user([{"type": "text", "text": _MARK}]))

    def _shows(self, *messages: Message) -> bool:
        try:
            return _MARK in self._render(list(messages), True)
        except TemplateError:
            return False

    @functools.cached_property
    def has_system_role(self) -> bool:
        return self._shows({"role": "system", "content": _MARK}, _user("a"))

    @functools.cached_property
    def opening(self) -> str:
        """A tag that the template opens for the model after a plain question, such as `<think>`."""
        return self.opening_of(self.question)

    @functools.cached_property
    def question(self) -> Messages:
        """The plainest prompt that the template takes."""
        try:
            self._render([_user("§")], True)
        except TemplateError:
            return [{"role": "system", "content": "a"}, _user("§")]
        return [_user("§")]

    @functools.cached_property
    def closing(self) -> str:
        """The text that the template puts after a finished reply."""
        _, found, after = self._finished().rpartition(_MARK)
        return after if found else ""

    def _after_thinking(self) -> str:
        """The text between a turn's thinking and its reply, if the template takes the two apart."""
        text = self._finished(thinking=_THOUGHT, reasoning_content=_THOUGHT)
        return text.partition(_THOUGHT)[2].partition(_MARK)[0]

    def _finished(self, **fields: str) -> str:
        """A question and its reply; nothing, from a template that is only for prompts."""
        try:
            return self.render([*self.question, {"role": "assistant", "content": _MARK, **fields}], for_reply=False)
        except TemplateError:
            return ""

    def _left_open(self, messages: Messages, tools: Sequence[Any] | None) -> str:
        """Render as continue_final_message does: cut at a mark, whose space shows whether the template trims."""
        if self.is_encoder_decoder:
            raise TemplateError("an encoder-decoder model cannot continue a reply")
        *earlier, last = messages
        begun = last["content"] or ""
        marked = self._render([*earlier, {**last, "content": f"{begun}{_MARK} "}], False, tools)
        text, found, rest = marked.rpartition(_MARK)
        if not found or not text.rstrip().endswith(begun.strip()):
            raise TemplateError("it drops or rewrites part of the reply that is to be continued")
        return text if rest.startswith(" ") else text.rstrip()

    def _render(self, messages: Messages, for_reply: bool, tools: Sequence[Any] | None = None) -> str:
        # A turn that only calls a tool may have no content, and most templates need text.
        messages = [_with_parts(turn | {"content": turn.get("content") or ""}) for turn in messages]
        variables = {"tools": None, "documents": None, "strftime_now": self.now.strftime, **self.variables}
        variables |= {"tools": list(tools)} if tools else {}
        return jinja.render(self.template, variables | {"messages": messages, "add_generation_prompt": for_reply})


def _user(content: Any) -> Message:
    return {"role": "user", "content": content}


def _fold_system(messages: Messages) -> Messages:
    system, first, *rest = messages
    lead = f"{system['content']}\n\n"
    moved = (
        {"images": [image | {"at": image["at"] + len(lead)} for image in first["images"]]} if "images" in first else {}
    )
    return [first | moved | {"content": lead + (first["content"] or "")}, *rest]


def _with_parts(turn: Message) -> Message:
    """A turn's images, as chat templates take them."""
    if "images" not in turn:
        return turn
    text, parts, start = turn["content"], [], 0
    for image in turn["images"]:
        parts += [{"type": "text", "text": text[start : image["at"]]}, {"type": "image"}]
        start = image["at"]
    parts.append({"type": "text", "text": text[start:]})
    return {"role": turn["role"], "content": [part for part in parts if part.get("text") != ""]}
