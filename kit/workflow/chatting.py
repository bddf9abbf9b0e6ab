"""`kit chat`."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from kit.core.protocols import Decoding, Request
from kit.data.chat import Messages
from kit.data.prompts import frame
from kit.runs.folder import RunFolder
from kit.runs.log import quietly
from kit.support.display import Block, Shown, Table
from kit.support.errors import UsageError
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
        with quietly(f"Loading {self._recipe.model.name}..."):
            model = load_base_of(folder, self._recipe)
            self._policy, self._sampler = model.policy, model.sampler
            self._policy.load(weights)
        self._histories: dict[str, Messages] = {"text": [], "base": []} if base else {"text": []}

    def say(self, prompt: str) -> Answer:
        if not prompt.strip():
            raise UsageError("The prompt is empty. Give the model something to answer.")
        template = self._recipe.data.template or "{prompt}"
        turn = {"role": "user", "content": template.replace("{prompt}", prompt) if "{prompt}" in template else prompt}
        with quietly():
            answer = self._reply(self._histories["text"], turn)
            if "base" not in self._histories:
                return Answer(answer)
            with self._policy.using(self._policy.initial):
                return Answer(answer, self._reply(self._histories["base"], turn))

    def _reply(self, history: Messages, turn: dict[str, str]) -> str:
        recipe, chat = self._recipe, self._policy.chat
        if chat.is_encoder_decoder:
            history.clear()

        def encoded() -> list[int]:
            return chat.encode(frame([*history, turn], str(recipe.data.system), recipe.data.example))

        while history and len(encoded()) > recipe.grpo.max_prompt_tokens:
            del history[:2]  # the oldest exchange makes room
        ids, decoding = encoded(), Decoding.of(recipe.grpo, recipe.eval.temperature)
        (sample,) = self._sampler.sample([Request(ids, decoding.max_new_tokens)], decoding, secrets.randbits(32))
        history += [turn, {"role": "assistant", "content": chat.decode(sample.ids)}]
        return history[-1]["content"]


def chat(
    run: RunLike,
    prompt: str,
    *,
    base: bool = False,
    checkpoint: int | str | None = None,
    temperature: float = 0.0,
    trust_remote_code: bool = False,
) -> Answer:
    """One answer from the trained model, under its training system prompt; with `base`, the old one's too."""
    return Conversation(run, base, checkpoint, temperature, trust_remote_code).say(prompt)
