"""A model's chat template and tokenizer. Importing transformers for them would import torch."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from kit.core.episodes import images_in
from kit.rendering.chat_template import AS_PARTS, PLAIN_TEMPLATE, STAND_IN_TEMPLATE, ChatTemplate, Messages
from kit.rendering.vision import Vision
from kit.support.errors import UsageError
from kit.support.hub import model_file, model_json

__all__ = ["ChatFormat", "Messages"]

_ENCODER_TEMPLATE = "{{ messages | map(attribute='content') | join('\\n\\n') }}"
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_CHARACTERS_PER_TOKEN = 4
_CALL_ENDS = ("<|call|>", "<|observation|>", "<|tool_response>")  # gpt-oss's, GLM's and Gemma 4's
_BREAK = "\ufdd0"  # Unicode keeps this for a program's own use. No token reaches across it.


@dataclass(frozen=True)
class ChatFormat(ChatTemplate):
    backend: Tokenizer | None = None
    """None when the tokenizer could not be had; lengths are then estimates."""
    end_ids: Sequence[int] = ()
    filler_ids: Sequence[int] = ()
    """Padding, and the tokens that an encoder-decoder model's output starts with."""
    response_template: Mapping[str, Any] | None = None
    """How to parse the model's turns, if its tokenizer says."""
    vision: Vision | None = None
    """None for a model that cannot see."""

    @classmethod
    def load(
        cls,
        name: str,
        revision: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        template: str | None = None,
    ) -> "ChatFormat":
        """Load a model's chat format. `template` stands in for the model's own."""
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
        configs = [config, model_json(name, "generation_config.json", revision)]
        end_ids = _ids_in(configs, "eos_token_id")
        tokens = dict.fromkeys(_NAMED_TOKENS, "") | _named_tokens(settings)
        tokens["eos_token"] = tokens["eos_token"] or (end_ids and backend.id_to_token(end_ids[0])) or ""

        is_encoder_decoder = bool(config.get("is_encoder_decoder"))
        starts = ("decoder_start_token_id", "forced_bos_token_id", "bos_token_id") if is_encoder_decoder else ()
        # A config's pad id is often a default of 0, which in many vocabularies is "!".
        added = backend.get_added_tokens_decoder()
        filler_ids = [i for i in _ids_in(configs, "pad_token_id", *starts) if i in added]
        if template is None:
            template = _ENCODER_TEMPLATE if is_encoder_decoder else _own_template(name, revision, settings)
        end_ids += [i for i, token in added.items() if token.content in _CALL_ENDS and token.content in template]
        variables = {**tokens, **(template_options or {})}
        chat = cls(template, variables, is_encoder_decoder, backend=backend, end_ids=end_ids, filler_ids=filler_ids)
        chat = replace(chat, response_template=settings.get("response_template"))

        if chat.takes_only_parts:
            chat = replace(chat, template=AS_PARTS + template)

        bos = tokens["bos_token"]
        wants_bos = bos and (settings.get("add_bos_token") or backend.encode("a").tokens[:1] == [bos])
        with contextlib.suppress(TemplateError):  # a fault only if this template is used; require_usable tells it
            if wants_bos and not is_encoder_decoder and not chat.render(chat.question).startswith(bos):
                return replace(chat, template="{{ bos_token }}" + chat.template)
        return chat

    @classmethod
    def without_tokenizer(cls, template_options: Mapping[str, Any] | None, template: str | None) -> "ChatFormat":
        variables = {**dict.fromkeys(_NAMED_TOKENS, ""), **(template_options or {})}
        return cls(STAND_IN_TEMPLATE if template is None else template, variables)

    def with_backend(self, backend: Tokenizer) -> "ChatFormat":
        """The same format on a loaded model's tokenizer, which transformers may have rebuilt."""
        return replace(self, backend=_bare(backend.to_str()))

    def encode(self, messages: Messages, tools: Sequence[Any] | None = None) -> list[int]:
        """Tokenise a prompt. An image is its mark alone, until a loaded model's processor can give its tokens."""
        assert self.backend
        try:
            text, _, rest = self.render(messages, tools=tools).partition(_BREAK)
        except TemplateError as error:
            raise UsageError(f"The chat template refuses this prompt ({error}). Set model.chat_template.") from None
        # A chat template spells its special tokens out. An encoder's input relies on the tokenizer for them.
        if (images := images_in(messages)) and self.vision and self.vision.encode:
            ids = self.vision.encode(text, images)
        else:
            ids = self.backend.encode(text, add_special_tokens=self.is_encoder_decoder).ids
        bos = self._id_of("bos_token")
        while ids[:2] == [bos, bos]:
            del ids[0]
        return ids + self.ids_after_a_turn(rest)

    def ids_after_a_turn(self, text: str) -> list[int]:
        """Text as it is tokenised behind a stop token. At the start of one, SentencePiece would add a space."""
        assert self.backend
        stop = self.added_tokens.get(self.stop_ids[0]) if text else None
        pieces = [(stop.content if stop else "") + piece for piece in text.split(_BREAK)]
        encodings = self.backend.encode_batch_fast(pieces, add_special_tokens=False)
        return [i for encoding in encodings for i in encoding.ids[bool(stop) :]]

    def as_text(self, text: str) -> str:
        """Escape somebody else's text, so that it is tokenised as text even where it holds a marker or the pad."""
        text = self._markers.sub(lambda marker: _BREAK.join([marker[0][:1], marker[0][1:]]), text.replace(_BREAK, ""))
        # To many models these tags are text already, and only another spelling tells them apart.
        return re.sub(r"<(?=/?tool_response>)", r"<\\", text)

    def encode_reply(self, text: str, opening: str | None = None) -> list[int]:
        """A reply as the model should write it: without the prompt's `opening_of`, and with its end."""
        assert self.backend
        opening = self.opening if opening is None else opening
        if opening:
            text = text.removeprefix(opening.strip())
            text = text.lstrip() if opening[-1].isspace() else text
        return [*self.backend.encode(text, add_special_tokens=False).ids, self.stop_ids[0]]

    def decode(self, ids: Sequence[int], opening: str | None = None) -> str:
        """A reply as rewards see it: the prompt's `opening_of`, then all that was written but its end and padding."""
        assert self.backend
        opening = self.opening if opening is None else opening
        shown = [i for i in ids if i not in self._hidden_ids]
        return (
            opening + self.decode_continuation(shown)
            if opening
            else self.backend.decode(shown, skip_special_tokens=False)
        )

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """Tokens as they read after other text. At the start of one, SentencePiece drops a space."""
        assert self.backend
        before_ids, before = self._some_text
        return self.backend.decode([*before_ids, *ids], skip_special_tokens=False)[len(before) :]

    def token_id(self, token: str) -> int | None:
        return self.backend.token_to_id(token) if self.backend else None

    def count(self, texts: Sequence[str]) -> list[int]:
        if self.backend is None:
            return [-(-len(text) // _CHARACTERS_PER_TOKEN) for text in texts]
        encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=self.is_encoder_decoder)
        return [len(encoding) for encoding in encodings]

    def image_tokens(self, messages: Messages) -> int:
        """The tokens that a prompt's images add to the rendered text's count."""
        vision, images = self.vision, images_in(messages)
        return sum(vision.extra_tokens(name, self.prompt_with(1)) for name in images) if vision else 0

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
    def added_tokens(self) -> dict[int, Any]:
        return self.backend.get_added_tokens_decoder() if self.backend else {}

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        """Every token that ends a turn, the template's own first."""
        assert self.backend
        closing = self.backend.encode(self.closing.strip(), add_special_tokens=False).ids[:1]
        # One that also closes the thinking, as gpt-oss's <|end|> does, would stop the model before its reply.
        inside = self.backend.encode(self._after_thinking(), add_special_tokens=False).ids
        ends = [*(i for i in closing if i in self.added_tokens and i not in inside), self._id_of("eos_token")]
        ends += self.end_ids
        if all(i is None for i in ends):
            raise UsageError("The model names no end-of-text token. Set eos_token in its tokenizer_config.json.")
        return list(dict.fromkeys(i for i in ends if i is not None))

    @functools.cached_property
    def _hidden_ids(self) -> set[int | None]:
        """The tokens that end or pad a turn. Any other marker, such as [THINK] or a channel, is part of the reply."""
        start = self._id_of("bos_token") if self.is_encoder_decoder else None
        return {*self.stop_ids, *self.filler_ids, self._id_of("pad_token"), start}

    @functools.cached_property
    def _markers(self) -> re.Pattern[str]:
        """A pattern for the template's markers. Other added tokens may be ordinary words, or runs of spaces."""
        spellings = [
            token.content
            for i, token in self.added_tokens.items()
            if token.special or i in self._hidden_ids or (token.content.strip() and token.content in self.template)
        ]
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    @functools.cached_property
    def _some_text(self) -> tuple[list[int], str]:
        assert self.backend
        ids = self.backend.encode("a", add_special_tokens=False).ids
        return ids, self.backend.decode(ids, skip_special_tokens=False)

    def _id_of(self, name: str) -> int | None:
        return self.token_id(self.variables.get(name) or "")


def _own_template(name: str, revision: str | None, settings: Mapping[str, Any]) -> str:
    file = model_file(name, "chat_template.jinja", revision)
    template = file.read_text(encoding="utf-8") if file else settings.get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template or PLAIN_TEMPLATE


def _ids_in(configs: Sequence[Mapping[str, Any]], *keys: str) -> list[int]:
    values = [config[key] for config in configs for key in keys if config.get(key) is not None]
    return [i for value in values for i in (value if isinstance(value, list) else [value])]


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The special tokens that a template may print by name, such as `eos_token`."""
    named = {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str | dict)}
    return {key: value["content"] if isinstance(value, dict) else value for key, value in named.items()}


def _bare(serialised: str) -> Tokenizer:
    backend = Tokenizer.from_str(serialised)
    backend.no_truncation()
    backend.no_padding()
    return backend
