"""A model's chat template and tokenizer. Importing transformers for them would import torch."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from kit.core.episodes import Message
from kit.recipe.layout import TAG_NAME
from kit.rewards.reward import open_tag
from kit.support.errors import UsageError
from kit.support.hub import model_file, model_json

Messages = list[Message]

PLAIN_TEMPLATE = (
    "{% for m in messages %}{% if m['role'] == 'assistant' %}{{ 'Assistant:\\n' + m['content'] + eos_token }}"
    "{% elif m['role'] == 'system' %}{{ m['content'] }}{% else %}{{ 'User: ' + m['content'] }}{% endif %}"
    "{{ '\\n\\n' }}{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_ENCODER_TEMPLATE = "{{ messages | map(attribute='content') | join('\\n\\n') }}"
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_CHARACTERS_PER_TOKEN = 4
_MARK = "§mark§"


@dataclass(frozen=True)
class ChatFormat:
    template: str = PLAIN_TEMPLATE
    backend: Tokenizer | None = None
    """None when the tokenizer could not be had; lengths are then estimates."""
    variables: Mapping[str, Any] = field(default_factory=lambda: {"eos_token": ""})
    end_ids: Sequence[int] = ()
    is_encoder_decoder: bool = False
    now: datetime = field(default_factory=datetime.now)
    """For a template that prints the date. A run keeps the one that it began with."""

    @classmethod
    def load(
        cls, name: str, revision: str | None = None, template_options: Mapping[str, Any] | None = None
    ) -> "ChatFormat":
        config = model_json(name, "config.json", revision)
        vocabulary = model_file(name, "tokenizer.json", revision)
        if vocabulary is None:
            raise UsageError(
                f"{name} has no tokenizer.json. Check model.name; an older tokenizer gets one when it is "
                "loaded with AutoTokenizer and saved into the model's folder."
            )
        settings = model_json(name, "tokenizer_config.json", revision)
        if not settings.get("eos_token"):
            settings |= model_json(name, "special_tokens_map.json", revision)
        backend = _bare(vocabulary.read_text(encoding="utf-8"))
        ends = [config.get("eos_token_id"), model_json(name, "generation_config.json", revision).get("eos_token_id")]
        end_ids = [i for ids in ends if ids is not None for i in (ids if isinstance(ids, list) else [ids])]
        tokens = {key: _content(settings.get(key)) for key in _NAMED_TOKENS}
        tokens["eos_token"] = tokens["eos_token"] or (end_ids and backend.id_to_token(end_ids[0])) or ""

        is_encoder_decoder = bool(config.get("is_encoder_decoder"))
        template_file = model_file(name, "chat_template.jinja", revision)
        template = template_file.read_text(encoding="utf-8") if template_file else settings.get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
        template = _ENCODER_TEMPLATE if is_encoder_decoder else template or PLAIN_TEMPLATE
        chat = cls(template, backend, {**tokens, **(template_options or {})}, end_ids, is_encoder_decoder)

        bos = tokens["bos_token"]
        wants_bos = bos and (settings.get("add_bos_token") or backend.encode("a").tokens[:1] == [bos])
        if wants_bos and not is_encoder_decoder and not chat.render([_user("a")]).startswith(bos):
            return replace(chat, template="{{ bos_token }}" + template)
        return chat

    def with_backend(self, backend: Tokenizer) -> "ChatFormat":
        """The same format on a loaded model's tokenizer, which transformers may have rebuilt."""
        return replace(self, backend=_bare(backend.to_str()))

    def render(self, messages: Messages, *, for_reply: bool = True) -> str:
        if messages[0]["role"] == "system" and not self.has_system_role:
            messages = _fold_system(messages)
        return self._render(messages, for_reply)

    def encode(self, messages: Messages) -> list[int]:
        assert self.backend
        # A chat template spells its special tokens out. An encoder's input relies on the tokenizer for them.
        ids = self.backend.encode(self.render(messages), add_special_tokens=self.is_encoder_decoder).ids
        bos = self._id_of("bos_token")
        while ids[:2] == [bos, bos]:
            del ids[0]
        return ids

    def encode_reply(self, text: str) -> list[int]:
        """A reply as the model should write it: without what the prompt opens, and with its end."""
        assert self.backend
        text = text.removeprefix(self.opening.strip()).lstrip() if self.opening else text
        return [*self.backend.encode(text, add_special_tokens=False).ids, self.stop_ids[0]]

    def decode(self, ids: Sequence[int]) -> str:
        """A completion's text, starting with the tag that the template opened for it."""
        assert self.backend
        shown = [i for i in ids if i not in self._hidden_ids]
        return self.opening + self.backend.decode(shown, skip_special_tokens=False)

    def count(self, texts: Sequence[str]) -> list[int]:
        if self.backend is None:
            return [-(-len(text) // _CHARACTERS_PER_TOKEN) for text in texts]
        encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=self.is_encoder_decoder)
        return [len(encoding) for encoding in encodings]

    def rough_ids(self, text: str) -> list[int]:
        """Ids for a completion that no model wrote; with no tokenizer, only their number means anything."""
        text = text.encode(errors="replace").decode()
        return self.backend.encode(text, add_special_tokens=False).ids if self.backend else [0] * self.count([text])[0]

    def cut(self, text: str, tokens: int) -> str:
        """The text without its last so many tokens."""
        if self.backend is None:
            return text[: -tokens * _CHARACTERS_PER_TOKEN]
        offsets = self.backend.encode(text, add_special_tokens=False).offsets
        return text[: min(offsets[-tokens][0], len(text) - 1)] if tokens < len(offsets) else ""

    @functools.cached_property
    def has_system_role(self) -> bool:
        try:
            return _MARK in self._render([{"role": "system", "content": _MARK}, _user("a")], True)
        except TemplateError:
            return False

    @functools.cached_property
    def opening(self) -> str:
        """A tag that the template opens for the model, such as `<think>`."""
        tag = open_tag(self.render([_user("a")]))
        return "" if re.search("assistant|bot|model|turn|sep", tag, re.IGNORECASE) else tag

    @functools.cached_property
    def added_tokens(self) -> dict[int, Any]:
        return self.backend.get_added_tokens_decoder() if self.backend else {}

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        """Every token that ends a turn, the template's own first."""
        assert self.backend
        turn = self.render([_user("a"), {"role": "assistant", "content": _MARK}], for_reply=False)
        closing = self.backend.encode(turn.rpartition(_MARK)[2].strip(), add_special_tokens=False).ids[:1]
        ends = [*(i for i in closing if i in self.added_tokens), self._id_of("eos_token"), *self.end_ids]
        if all(i is None for i in ends):
            raise UsageError("The model names no end-of-text token. Set eos_token in its tokenizer_config.json.")
        return list(dict.fromkeys(i for i in ends if i is not None))

    @functools.cached_property
    def _hidden_ids(self) -> set[int | None]:
        """Special tokens, but not tags such as <think>, which rewards look for."""
        special = {
            i for i, t in self.added_tokens.items() if t.special and not re.fullmatch(f"</?{TAG_NAME}>", t.content)
        }
        return special | {*self.stop_ids, *map(self._id_of, _NAMED_TOKENS)}

    def _id_of(self, name: str) -> int | None:
        return self.backend.token_to_id(self.variables.get(name) or "") if self.backend else None

    def _render(self, messages: Messages, for_reply: bool) -> str:
        variables = {"tools": None, "documents": None, "strftime_now": self.now.strftime, **self.variables}
        return _compile(self.template).render(messages=messages, add_generation_prompt=for_reply, **variables)


def _user(content: str) -> dict[str, str]:
    return {"role": "user", "content": content}


def _fold_system(messages: Messages) -> Messages:
    system, first, *rest = messages
    return [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token or ""


def _bare(serialised: str) -> Tokenizer:
    backend = Tokenizer.from_str(serialised)
    backend.no_truncation()
    backend.no_padding()
    return backend


@functools.cache
def _compile(template: str) -> Template:
    """With the settings and helpers that transformers gives a chat template."""

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = refuse
    # {% generation %} only marks the assistant's tokens.
    template = re.sub(r"({%-?\s*)generation(\s*-?%})", r"\1if true\2", template)
    return sandbox.from_string(re.sub(r"({%-?\s*)endgeneration(\s*-?%})", r"\1endif\2", template))
