"""`kit chat`."""

import contextlib
import json
import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kit.commands.loaded_model import load_base_of
from kit.commands.preflight import require_agent_columns
from kit.commands.run import RunLike, recorded_recipe
from kit.core.episodes import ENVIRONMENT, Episode, Message, Row
from kit.core.protocols import SamplingParams
from kit.data.mapping.row_images import parsed_list, placed
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS, schemas_in, with_schemas
from kit.recipe.loading import RecipeLike, load_recipe
from kit.rendering import image_files
from kit.rendering.chat_format import Messages
from kit.rendering.tool_format import ToolFormat
from kit.report.prompt_format import PROMPT, PromptFormat
from kit.report.transcript import transcript_of
from kit.rollouts import rollout_for
from kit.rollouts.collector import in_session
from kit.runs.folder import RunFolder
from kit.runs.migrate import redaction_warning
from kit.support.display import Block, Shown, Table
from kit.support.errors import Dropped, KitError, UsageError
from kit.support.log import quietly
from kit.support.text import shorten


@dataclass(frozen=True)
class Answer(Shown):
    text: str
    base: str | None = None
    """What the model said before training, if that was asked for."""
    messages: Messages | None = None
    """All that followed the prompt, where tools or a game had a part in it."""
    base_messages: Messages | None = None

    def as_json(self) -> dict[str, Any]:
        turns = {"messages": self.messages, "base_messages": self.base_messages}
        return {"text": self.text, "base": self.base} | {key: value for key, value in turns.items() if value}

    def _blocks(self) -> Sequence[Block]:
        trained = transcript_of({"text": self.text, "messages": self.messages})
        if self.base is None:
            return [trained]
        return [
            Table(["base", "trained"], [[transcript_of({"text": self.base, "messages": self.base_messages}), trained]])
        ]


class Conversation:
    def __init__(
        self,
        run: RunLike,
        base: bool,
        checkpoint: int | str | None,
        temperature: float,
        trust_remote_code: bool,
        recipe: RecipeLike | None = None,
    ) -> None:
        folder = RunFolder.open(run)
        weights, info = folder.weights(checkpoint), folder.info()
        self._recipe = recorded_recipe(folder, trust_remote_code).replace({"eval.temperature": temperature})
        self._prompt_format, self._takes_tools = PromptFormat.of(folder), info.tools is not None
        if given := recipe or getattr(run, "recipe", None):
            code = load_recipe(given)
            self._recipe = self._recipe.replace(tools=code.tools, environment=code.environment, agent=code.agent)
        elif info.recipe.agent:
            print("Warning: This is the model without its agent. To run that, add --recipe.", file=sys.stderr)
        elif info.recipe.tools or info.recipe.environment:
            print(
                "Warning: Nothing will answer the model's calls or moves. To run them, add --recipe.", file=sys.stderr
            )
        if warning := redaction_warning(info):
            print(f"Warning: {warning}", file=sys.stderr)
        with quietly(f"Loading {self._recipe.model.name}..."):
            model = load_base_of(folder, self._recipe)
            self._policy, self._sampler = model.policy, model.sampler
            self._policy.load(weights)
        self._histories: dict[str, Messages] = {"text": [], "base": []} if base else {"text": []}

    def say(self, prompt: str | Mapping[str, Any], image: Any = None) -> Answer:
        row, images = self._row(prompt), self._stored(image)
        text = self._prompt_format.turn(row, may_be_empty=bool(images) or self._recipe.environment is not None)
        turn: Message = {"role": "user", "content": text}
        try:
            (turn,) = placed([turn], [], images, 0) if self._policy.chat.vision else [turn]
        except Dropped:
            raise UsageError(f"The prompt needs one <image> for each of its {len(images)} images, or none.") from None
        with quietly():
            trained = self._roll_out(self._histories["text"], turn, row)
            if "base" not in self._histories:
                return Answer(trained.text, messages=_turns(trained))
            with self._policy.using(self._policy.initial):
                base = self._roll_out(self._histories["base"], turn, row)
        return Answer(trained.text, base.text, _turns(trained), _turns(base))

    def _stored(self, image: Any) -> list[str]:
        given, data = parsed_list(image), self._recipe.data
        if given and not self._policy.chat.vision:
            raise UsageError(f"{self._recipe.model.name} cannot see. Leave the image out.")
        names = []
        for each in given:
            try:
                names.append(image_files.store(each, data.max_image_side, may_fetch=data.fetch_images))
            except Dropped as reason:
                raise UsageError(f"Cannot use {shorten(str(each), 100)}: the {reason}. Give an image file.") from None
        return names

    def _row(self, prompt: str | Mapping[str, Any]) -> Row:
        """Make a prompt's row. Text is read as JSON only where more is needed, since a prompt may itself be JSON."""
        row = dict(prompt) if isinstance(prompt, Mapping) else {PROMPT: prompt}
        has_environment = self._recipe.environment is not None
        needs_more = (
            self._prompt_format.columns or has_environment or (self._takes_tools and not self._prompt_format.tools)
        )
        if isinstance(prompt, str) and (needs_more or self._recipe.agent):
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(given := json.loads(prompt), dict):
                    row = given
        if has_environment:
            row = {PROMPT: "", "seed": secrets.randbelow(2**31)} | row
        if self._recipe.is_multi_turn:
            return with_schemas(self._recipe, row)
        own = schemas_in(row.get("tools")) if self._takes_tools else None
        return row | {TOOL_SCHEMAS: own or list(self._prompt_format.tools)}

    def _roll_out(self, history: Messages, turn: Message, row: Row) -> Episode:
        recipe, chat = self._recipe, self._policy.chat
        if chat.is_encoder_decoder or recipe.agent or recipe.environment is not None:  # each message is an episode
            history.clear()

        def prompt() -> Messages:
            return self._prompt_format.messages([*history, turn])

        tool_format = ToolFormat(chat)
        while history and len(tool_format.encode(prompt(), row.get(TOOL_SCHEMAS))) > recipe.grpo.max_prompt_tokens:
            asked = (i for i, earlier in enumerate(history) if i and earlier["role"] == "user")
            del history[: next(asked, len(history))]  # the oldest exchange makes room
        params, rollout = SamplingParams.of(recipe.grpo, recipe.eval.temperature), rollout_for(recipe, chat)
        start, seed = row | {"prompt": prompt()}, secrets.randbits(32)
        try:
            require_agent_columns(recipe, [start])
        except UsageError as error:
            needs = str(error).partition(",")[0]
            raise UsageError(f"{needs}. Give the prompt as a JSON object, with `prompt` and that column.") from None
        episode = in_session(self._sampler, rollout, lambda: rollout(start, self._sampler, params, seed))
        if episode.has_failed:
            raise KitError(f"The {'agent' if recipe.agent else 'environment'} failed: {episode.failures[ENVIRONMENT]}")
        given = [
            m if m["role"] == "assistant" else m | {"content": chat.as_text(m["content"])} for m in episode.messages
        ]
        history += [turn, *given[:-1], chat.as_message(episode.text)]
        return episode


def _turns(episode: Episode) -> Messages | None:
    return episode.messages if episode.is_conversation else None


def chat(
    run: RunLike,
    prompt: str | Mapping[str, Any],
    *,
    base: bool = False,
    checkpoint: int | str | None = None,
    temperature: float = 0.0,
    trust_remote_code: bool = False,
    recipe: RecipeLike | None = None,
    image: Any = None,
) -> Answer:
    """One answer from the trained model, prompted as in training; with `base`, the old one's too.

    Where `data.template`, an environment or an agent needs other columns, `prompt` is a row: a dict, or a JSON object.
    Tools, an environment and an agent run only if `recipe` supplies them, as the Run that `kit.train` returns does.
    `image` is a path, bytes or a PIL image, or a list of them.
    """
    return Conversation(run, base, checkpoint, temperature, trust_remote_code, recipe).say(prompt, image)
