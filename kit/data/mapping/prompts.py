"""From one row of a source to the messages that the model sees and the gold that it does not."""

import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from jinja2 import TemplateError

from kit.core.episodes import Observation, Row, images_in
from kit.data.conversations import TURNS
from kit.data.mapping import prompt_template
from kit.data.mapping.columns import TOKEN_COLUMNS, cell, first_of, overlap, path_named
from kit.data.mapping.messages import MEDIA, has_media
from kit.data.mapping.questions import Question, QuestionReader, Reader
from kit.data.mapping.row_images import ImageReader, image_columns, placed
from kit.data.mapping.source_shape import SourceShape
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS, factory_for, schemas_for, schemas_in, tools_column
from kit.data.readers import textfile
from kit.recipe import Data, Recipe
from kit.rendering.chat_format import ChatFormat, Messages
from kit.rendering.tool_format import Schema, ToolFormat
from kit.support.errors import Dropped, UsageError

EMPTY = "empty prompt"


def system_prompt(recipe: Recipe) -> str:
    system = recipe.data.system
    if system is None:
        return recipe.rewards.layout.system_prompt if recipe.rewards.layout else ""
    if isinstance(system, str) and not re.fullmatch(r"\S+\.(?:txt|md)", system):
        return system
    if not Path(system).is_file():
        raise UsageError(f"data.system names the file {Path(system).resolve()}, which does not exist.")
    return "".join(textfile.lines(Path(system), None)).strip()


def frame(turns: Messages, system: str, example: Sequence[str] | None) -> Messages:
    """The turns behind one system message, which joins theirs with ours, and the example."""
    instructions = [turn["content"] for turn in turns if turn["role"] == "system"]
    joined = "\n\n".join(dict.fromkeys(filter(None, [*instructions, system])))
    shown = zip(("user", "assistant"), example or (), strict=False)
    return [
        *([{"role": "system", "content": joined}] if joined else []),
        *({"role": role, "content": content} for role, content in shown),
        *(turn for turn in turns if turn["role"] != "system"),
    ]


def observed(prompt: Messages, observation: Observation) -> Messages:
    """A prompt with what an environment's `reset` gave. Its text, or its first user turn, ends the last turn."""
    if not observation:
        return prompt
    if not isinstance(observation, str):
        turns = [turn for turn in observation if turn["role"] != "system"]
        if turns[0]["role"] == "user":
            prompt = observed(prompt, turns.pop(0)["content"])
        elif not (prompt[-1]["content"] or images_in(prompt[-1:])):
            prompt = prompt[:-1]
        return frame([*prompt, *(turn for turn in observation if turn["role"] == "system"), *turns], "", None)
    asked = prompt[-1]["content"]
    gap = "\n\n" if asked and not observation[0].isspace() else ""
    return [*prompt[:-1], prompt[-1] | {"content": asked + gap + observation}]


def identity(messages: Messages) -> str:
    """A prompt's normalised text, the same whatever its case or spacing. The system prompt is left out."""
    parts = []
    for turn in messages:
        if turn["role"] != "system":
            calls = [call["function"] for call in turn.get("tool_calls", [])]
            parts += [turn["content"], json.dumps(calls, sort_keys=True, default=str) if calls else ""]
            parts += images_in([turn])
    return normalised(" ".join(parts))


def own_system(messages: Messages, system: str) -> str:
    """The part of a prompt's system message that came with its row, given the recipe's part."""
    whole = "".join(turn["content"] for turn in messages if turn["role"] == "system")
    return normalised(whole.removesuffix(system))


def normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


class PromptMaker:
    """The one way from a source's row to a prompt, in training and after it."""

    def __init__(
        self,
        recipe: Recipe,
        data: Data,
        chat: ChatFormat,
        shape: SourceShape,
        golds: Reader | None = None,
        *,
        tools: Sequence[Schema] = (),
        drops_long: bool = True,
    ) -> None:
        """Without `golds`, none is read. `tools` are shown where neither the recipe nor a column has any."""
        self._recipe, self._data, self.shape = recipe, data, shape
        self._format = ToolFormat(chat)
        self._chat = chat
        self._questions, self._golds = QuestionReader(data, shape), golds
        self._limit = recipe.grpo.max_prompt_tokens if drops_long or data.shorten else None
        self._system = system_prompt(recipe)
        self._example = recipe.data.example
        self._usual_tools = list(tools)
        self._schemas: dict[int, list[Schema]] = {}  # for each environment, whose rows all show the same
        self._images = ImageReader(recipe, data, shape.prompt, shape.images) if sees(data, chat) else None
        self.shortened = 0

    def __call__(self, source: Row, images: Sequence[str] = ()) -> Row:
        """The model's row: `prompt`, `answer` if a gold is read, and the source's other columns.

        `images` are stored ones, to show beside the row's own.
        """
        column = self.shape.prompt
        source, inline, listed = self._images.take(source) if self._images else (source, [], [])
        listed += images
        if has_media(cell(source, column)):
            raise Dropped(MEDIA)
        question = self._questions.question(source)
        is_explained = self._data.template or self._system or images
        needs_no_words = self._recipe.environment is not None or (listed and is_explained)
        if needs_no_words and not question.is_asked:
            turns = [turn for turn in question.turns if turn["content"]]
            question = question._replace(turns=[*turns, {"role": "user", "content": ""}])
        elif not question.is_asked:
            raise Dropped(EMPTY)
        row = {name: value for name, value in source.items() if name not in TOKEN_COLUMNS and name != "answer"}
        if "entry_point" in row and "prompt" in row and column != "prompt":
            row.setdefault("preamble", row["prompt"])  # as in LeetCodeDataset, where it is code for `python_tests`
        if tools := self._tools(source):
            row[TOOL_SCHEMAS] = tools
        row |= self._golds.for_rewards(source, question) if self._golds else {}
        return row | {"prompt": self._fitted(question, source, tools, inline, listed)}

    def _tools(self, source: Row) -> list[Schema]:
        if not self.shape.tools:
            factory = factory_for(self._recipe, source)
            if id(factory) not in self._schemas:
                self._schemas[id(factory)] = schemas_for(self._recipe, factory) or self._usual_tools
            return self._schemas[id(factory)]
        if (tools := schemas_in(cell(source, self.shape.tools))) is None:
            raise Dropped("tools that are not JSON schemas")
        return tools

    def _fitted(
        self, question: Question, source: Row, tools: list[Schema], inline: list[str], listed: list[str]
    ) -> Messages:
        text = question.text
        while True:
            messages = frame(question.worded(self._fill(text, source)), self._system, self._example)
            if self._images:
                messages = placed(
                    messages, inline, listed, (messages[0]["role"] == "system") + len(self._example or ())
                )
            if self._limit is None:
                return messages
            try:
                excess = self._format.length(messages, tools) - self._limit
            except TemplateError as error:
                raise Dropped(f"chat template refuses it: {error}") from None
            if excess <= 0 and text != question.text and len(images_in(messages)) < len(inline) + len(listed):
                raise Dropped("prompt too long")  # shortening it took an image away
            if excess <= 0:
                self.shortened += text != question.text
                return messages
            text = self._chat.cut(text, excess).rstrip() if self._data.shorten else ""
            if not text:
                raise Dropped("prompt too long")

    def _fill(self, text: str, source: Row) -> str:
        if not self._data.template:
            return text
        values: Row = {path: f"{{{path}}}" for path in prompt_template.paths(self._data.template)}
        for path, column in self.shape.fillers.items():
            values[path] = text if column == self.shape.prompt else cell(source, column)
        return prompt_template.fill(self._data.template, values)


def sees(data: Data, chat: ChatFormat) -> bool:
    """Whether rows' images are read. With no tokenizer, the model could not be asked if it can see."""
    return bool(chat.vision or (data.image and not chat.backend))


def shape_of(recipe: Recipe, data: Data, chat: ChatFormat, reader: Reader) -> SourceShape:
    """The reader's shape, with the columns of the template, the tools and the images."""
    sample = reader.sample
    for name in data.context or ():
        path_named(name, sample, "data.context")
    fillers, tools = _template_columns(recipe, data, chat, reader), tools_column(sample)
    is_warm_start = TURNS in sample[0]  # whose calls are not run, and may be to other tools
    if tools in fillers.values() or (recipe.is_multi_turn and not is_warm_start):
        tools = None  # the template shows the column, or the recipe has tools that run
    if data.image and not sees(data, chat):
        raise UsageError(f"data.image is set, but {recipe.model.name} cannot see. Name a vision model.")
    images = image_columns(data, sample) if sees(data, chat) else []
    return reader.shape.model_copy(update={"fillers": fillers, "tools": tools, "images": images})


def _template_columns(recipe: Recipe, data: Data, chat: ChatFormat, reader: Reader) -> dict[str, str]:
    """The column or path behind each of the template's placeholders. Other braces are text."""
    if not data.template:
        return {}
    (prompt, answer), sample = reader.columns, reader.sample
    fillers = {}
    for path in prompt_template.paths(data.template):
        if path == "prompt" or first_of([path], sample):
            fillers[path] = prompt if path == "prompt" else path_named(path, sample, "data.template")
    for column in set(fillers.values()) - {prompt}:
        if answer and overlap(column, answer):
            raise UsageError(f"data.template puts the gold, {answer!r}, in the prompt. Take it out.")
    has_no_prompts = not any(cell(row, prompt) for row in sample)  # an image or an environment is the task
    if prompt not in fillers.values() and not (has_no_prompts and (chat.vision or recipe.environment)):
        unknown = [name for name in prompt_template.names(data.template) if not first_of([name], sample)]
        hint = f" No column is called {' or '.join(map(repr, unknown))}." if unknown else ""
        raise UsageError(f"data.template must hold {{prompt}}, where each row's prompt goes.{hint}")
    return fillers
