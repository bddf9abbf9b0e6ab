"""`kit chat`."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kit.commands.preflight import require_agent_columns
from kit.commands.run import RunLike
from kit.commands.trained_model import TrainedModel, warn
from kit.core.episodes import ENVIRONMENT, Episode, Row
from kit.data.mapping.questions import Question
from kit.data.mapping.row_images import parsed_list
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.recipe.loading import RecipeLike
from kit.rendering import image_files
from kit.rendering.chat_format import Messages
from kit.rendering.tool_format import ToolFormat
from kit.report.transcript import transcript_of
from kit.rollouts import rollout_for
from kit.rollouts.collector import in_session
from kit.support.display import Block, Shown, Table
from kit.support.errors import Dropped, KitError, UsageError
from kit.support.log import quietly
from kit.support.strict_json import to_json
from kit.support.text import shorten

_LETTERED = re.compile(r"(?s)\bA[.):].*\bB[.):]")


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
        self._model = model = TrainedModel(run, checkpoint, trust_remote_code, recipe, temperature)
        self._recipe, trained = model.recipe, model.info.recipe
        model.require_code("data.map")
        if trained.agent and not model.has_code:
            warn("This is the model without its agent. To run that, add --recipe.")
        elif (trained.tools or trained.environment) and not model.has_code:
            warn("Nothing will answer the model's calls or moves. To run them, add --recipe.")
        model.load()
        self._histories: dict[str, Messages] = {"text": [], "base": []} if base else {"text": []}

    def say(self, prompt: str | Mapping[str, Any], image: Any = None) -> Answer:
        row = self._model.row(self._model.source_of(prompt), self._stored(image))
        if self._model.lacks_choices(row) and not _LETTERED.search(Question(row["prompt"]).text):
            columns = self._model.shape.choices
            example = dict.fromkeys(columns, "..." if columns[1:] else ["...", "..."])
            raise UsageError(
                f"The run's prompt also needs {', '.join(columns)}. "
                f"Give it as a JSON object: {to_json(dict.fromkeys(self._model.inputs, '...') | example)}"
            )
        if self._recipe.environment is not None:
            row = {"seed": secrets.randbelow(2**31)} | row
        base, failures = None, list[str]()
        with quietly():
            trained = self._roll_out(self._histories["text"], row, failures)
            if "base" in self._histories:
                with self._model.untrained():
                    base = self._roll_out(self._histories["base"], row, failures)
        for failure in failures:
            warn(failure)
        if base is None:
            return Answer(trained.text, messages=_turns(trained))
        return Answer(trained.text, base.text, _turns(trained), _turns(base))

    def _stored(self, image: Any) -> list[str]:
        given, data = parsed_list(image), self._recipe.data
        if given and not self._model.chat.vision:
            raise UsageError(f"{self._recipe.model.name} cannot see. Leave the image out.")
        names = []
        for each in given:
            try:
                names.append(image_files.store(each, data.max_image_side, may_fetch=data.fetch_images))
            except Dropped as reason:
                raise UsageError(f"Cannot use {shorten(str(each), 100)}: the {reason}. Give an image file.") from None
        return names

    def _roll_out(self, history: Messages, row: Row, failures: list[str]) -> Episode:
        recipe, chat, sampler = self._recipe, self._model.chat, self._model.sampler
        own = (row["prompt"][0]["role"] == "system") + len(recipe.data.example or ())
        framing, turns = row["prompt"][:own], row["prompt"][own:]
        is_continued = turns[-1]["role"] == "assistant"
        if chat.is_encoder_decoder or recipe.agent or recipe.environment is not None or is_continued:
            history.clear()  # each message is an episode

        def prompt() -> Messages:
            return [*framing, *history, *turns]

        tool_format = ToolFormat(chat)
        while history and len(tool_format.encode(prompt(), row.get(TOOL_SCHEMAS))) > recipe.grpo.max_prompt_tokens:
            asked = (i for i, earlier in enumerate(history) if i and earlier["role"] == "user")
            del history[: next(asked, len(history))]  # the oldest exchange makes room
        params, rollout = self._model.params, rollout_for(recipe, chat)
        start, seed = row | {"prompt": prompt()}, secrets.randbits(32)
        try:
            require_agent_columns(recipe, [start])
        except UsageError as error:
            needs = str(error).partition(",")[0]
            raise UsageError(f"{needs}. Give the prompt as a JSON object, with `prompt` and that column.") from None
        episode = in_session(sampler, rollout, lambda: rollout(start, sampler, params, seed))
        if episode.has_failed:
            failure = f"The {'agent' if recipe.agent else 'environment'} failed: {episode.failures[ENVIRONMENT]}"
            if not episode.text:
                raise KitError(failure)
            failures.append(failure)
        given = [
            m if m["role"] == "assistant" else m | {"content": chat.as_text(m["content"])} for m in episode.messages
        ]
        history += [] if is_continued else [*turns, *given[:-1], chat.as_message(episode.text)]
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
    `data.map`, tools, an environment and an agent come from `recipe`, or from the Run that `kit.train` returns.
    `image` is a path, bytes or a PIL image, or a list of them.
    """
    return Conversation(run, base, checkpoint, temperature, trust_remote_code, recipe).say(prompt, image)
