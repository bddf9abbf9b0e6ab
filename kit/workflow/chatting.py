"""`kit chat`."""

import contextlib
import json
import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kit.core.protocols import Decoding, Request
from kit.data.chat import Messages
from kit.report.framing import PROMPT, Framing, redaction_warning
from kit.runs.folder import RunFolder
from kit.runs.log import quietly
from kit.support.display import Block, Shown, Table
from kit.workflow.loaded import load_base_of
from kit.workflow.run import RunLike, recorded_recipe


@dataclass(frozen=True)
class Answer(Shown):
    text: str
    base: str | None = None
    """What the model said before training, if that was asked for."""

    def as_json(self) -> dict[str, str | None]:
        return {"text": self.text, "base": self.base}

    def _blocks(self) -> Sequence[Block]:
        return [self.text] if self.base is None else [Table(["base", "trained"], [[self.base, self.text]])]


class Conversation:
    def __init__(
        self, run: RunLike, base: bool, checkpoint: int | str | None, temperature: float, trust_remote_code: bool
    ) -> None:
        folder = RunFolder.open(run)
        weights = folder.weights(checkpoint)
        self._recipe = recorded_recipe(folder, trust_remote_code).replace({"eval.temperature": temperature})
        self._framing = Framing.of(folder)
        if warning := redaction_warning(folder.info()):
            print(f"Warning: {warning}", file=sys.stderr)
        with quietly(f"Loading {self._recipe.model.name}..."):
            model = load_base_of(folder, self._recipe)
            self._policy, self._sampler = model.policy, model.sampler
            self._policy.load(weights)
        self._histories: dict[str, Messages] = {"text": [], "base": []} if base else {"text": []}

    def say(self, prompt: str | Mapping[str, Any]) -> Answer:
        turn = {"role": "user", "content": self._framing.turn(self._row(prompt))}
        with quietly():
            answer = self._reply(self._histories["text"], turn)
            if "base" not in self._histories:
                return Answer(answer)
            with self._policy.using(self._policy.initial):
                return Answer(answer, self._reply(self._histories["base"], turn))

    def _row(self, prompt: str | Mapping[str, Any]) -> Mapping[str, Any]:
        """Text is read as JSON only where the template needs more than a prompt, which may itself be JSON."""
        if isinstance(prompt, Mapping):
            return prompt
        if self._framing.columns:
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(row := json.loads(prompt), dict):
                    return row
        return {PROMPT: prompt}

    def _reply(self, history: Messages, turn: dict[str, str]) -> str:
        recipe, chat = self._recipe, self._policy.chat
        if chat.is_encoder_decoder:
            history.clear()

        def encoded() -> list[int]:
            return chat.encode(self._framing.messages([*history, turn]))

        while history and len(encoded()) > recipe.grpo.max_prompt_tokens:
            del history[:2]  # the oldest exchange makes room
        ids, decoding = encoded(), Decoding.of(recipe.grpo, recipe.eval.temperature)
        (sample,) = self._sampler.sample([Request(ids, decoding.max_new_tokens)], decoding, secrets.randbits(32))
        reply = chat.decode(sample.ids)
        history += [turn, chat.as_message(reply)]
        return reply


def chat(
    run: RunLike,
    prompt: str | Mapping[str, Any],
    *,
    base: bool = False,
    checkpoint: int | str | None = None,
    temperature: float = 0.0,
    trust_remote_code: bool = False,
) -> Answer:
    """One answer from the trained model, prompted as in training; with `base`, the old one's too.

    Where `data.template` names other columns, `prompt` is a row: a dict, or a JSON object.
    """
    return Conversation(run, base, checkpoint, temperature, trust_remote_code).say(prompt)
