"""A run's model, loaded to answer, and prompted as it was in training. `chat`, `predict` and `serve` share it."""

import contextlib
import functools
import itertools
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from kit.commands.loaded_model import LoadedModel, load_base_of
from kit.commands.run import RunLike, recorded_recipe
from kit.core.episodes import Row
from kit.core.protocols import Sampler, SamplingParams
from kit.data.mapping.choices import choices_in
from kit.data.mapping.columns import cell, find_columns, first_of, respelt
from kit.data.mapping.prompts import EMPTY, PromptMaker
from kit.data.mapping.questions import QuestionReader
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.data.source_map import SourceMap, View
from kit.recipe import Data, Recipe
from kit.recipe.loading import RecipeLike, load_recipe
from kit.rendering.chat_format import ChatFormat
from kit.rewards.definition import definition_of
from kit.runs import files
from kit.runs.earlier_shape import shape_of_run
from kit.runs.folder import RunFolder
from kit.runs.migrate import migrated_recipe, redaction_warning
from kit.support.errors import Dropped, UsageError
from kit.support.log import quietly
from kit.support.strict_json import to_json
from kit.support.text import printable

PROMPT = "prompt"
_ROWS_ON_RECORD = 200


class TrainedModel:
    """Nothing in the run's folder is executed. Code comes from `recipe`, or from the Run that `kit.train` returned."""

    def __init__(
        self,
        run: RunLike,
        checkpoint: int | str | None = None,
        trust_remote_code: bool = False,
        recipe: RecipeLike | None = None,
        temperature: float | None = None,
    ) -> None:
        """Open the run. Its model loads when first needed. With no `temperature`, it samples as the evaluation did."""
        self.folder = RunFolder.open(run)
        self.weights, self.info = self.folder.weights(checkpoint), self.folder.info()
        self._held_out = list(itertools.islice(files.read_lines(self.folder.held_out_file), _ROWS_ON_RECORD))
        shape, had = shape_of_run(self.folder), (name for row in self._held_out for name in row)
        self._names = list(dict.fromkeys([shape.prompt, *shape.seen, *had]))
        spare = {"input": shape.input, "history": shape.history, "system": shape.system}
        never_had = [
            part for part, name in spare.items() if name and not first_of([name], [dict.fromkeys(self._names)])
        ]
        self.shape = shape.model_copy(update=dict.fromkeys(never_had))
        self.recipe = recorded_recipe(self.folder, trust_remote_code)
        """The recorded settings, with the tools, environment and agent of the recipe that was given."""
        if temperature is not None:
            self.recipe = self.recipe.replace({"eval.temperature": temperature})
        given = recipe or getattr(run, "recipe", None)
        self.code: Recipe | None = load_recipe(migrated_recipe(given)) if given else None
        if code := self.code:
            self.recipe = self.recipe.replace(tools=code.tools, environment=code.environment, agent=code.agent)
        self.has_code = code is not None
        self.params = SamplingParams.of(self.recipe.grpo, self.recipe.eval.temperature)
        if warning := redaction_warning(self.info):
            warn(warning)

    def require_code(self, *parts: str) -> None:
        """Refuse to go on without those of "data.map", "tools", "environment" and "agent" that training had."""
        for part in parts:
            then, now = (each and _part(each, part) for each in (self.info.recipe, self.code))
            if then and not now:
                fix = "The recipe that was given has none." if self.code else "A run folder is never executed."
                raise UsageError(
                    f"The run was trained with the recipe's {part}, which is code. {fix} Add --recipe with the "
                    f"recipe that trained it (recipe= in Python), such as {self.folder.recipe_file} if you trust that."
                )

    def load(self) -> LoadedModel:
        return self._model

    @property
    def chat(self) -> ChatFormat:
        return self._model.policy.chat

    @property
    def sampler(self) -> Sampler:
        return self._model.sampler

    def untrained(self) -> contextlib.AbstractContextManager[object]:
        """Within this, the base model answers."""
        return self._model.policy.using(self._model.policy.initial)

    @functools.cached_property
    def inputs(self) -> list[str]:
        """The source's columns that no prompt can do without. The first is the one that a plain message fills."""
        if not self._map:
            return [self.shape.prompt, *self.shape.columns]
        columns = self._map.columns or [self.shape.prompt]
        with contextlib.suppress(UsageError):
            if (first := find_columns(Data([], answer=False), columns).prompt) in columns:
                return list(dict.fromkeys([first, *columns]))
        return columns

    def maker(self, source: Any = None, drops_long: bool = True) -> PromptMaker:
        """Training's own PromptMaker, which reads no gold. Images' paths start at `source`."""
        data = self.recipe.data if source is None else self.recipe.data.replace(source=source)
        tools = () if self.recipe.is_multi_turn else self.info.tools or ()
        return PromptMaker(self.recipe, data, self.chat, self.shape, tools=tools, drops_long=drops_long)

    def mapped(self, source: Row) -> Row:
        """A source's row after any `data.map`. `prompt` may stand for the prompt's own column."""
        if cell(source, self.inputs[0]) is None and PROMPT in source:
            source = source | {self.inputs[0]: source[PROMPT]}
        return self._map(source) if self._map else respelt(source, self._names)

    def lacks_choices(self, source: Row) -> bool:
        """Whether a mapped row has no choices that can be read, though training's rows all showed theirs."""
        if not (columns := self.shape.shown_choices) or choices_in(source, columns):
            return False
        return all(choices_in(row, columns) for row in self._held_out)

    def with_gold(self, row: Row, source: Row) -> Row:
        """The model's row, with the `answer` that an environment or an agent may ask for. None if it has none."""
        gold = cell(source, column := self.shape.answer or "answer")
        return {column: gold} | row | {"answer": gold}

    def row(self, source: Row, images: Sequence[str] = ()) -> Row:
        """A source's row as the model gets it: `prompt` holds its messages, and `tool_schemas` any tools."""
        if missing := [name for name in self.inputs[1:] if not first_of([name], [source])]:
            raise UsageError(
                f"The run's prompt also needs {', '.join(missing)}. "
                f"Give it as a JSON object: {to_json(dict.fromkeys(self.inputs, '...'))}"
            )
        try:
            source = self.mapped(source)
            return self.with_gold(self._unlimited(source, images), source)
        except Dropped as reason:
            if str(reason) == EMPTY:
                raise UsageError("The prompt is empty. Give the model something to answer.") from None
            raise UsageError(f"Training would not have taken this prompt: {reason}. Change it.") from None

    def source_of(self, message: str | Mapping[str, Any]) -> Row:
        """A message's row. Text is read as JSON only where that supplies more, since a prompt may itself be JSON."""
        if isinstance(message, Mapping):
            return dict(message)
        shape, recipe = self.shape, self.recipe
        needs_more = self.inputs[1:] or shape.tools or recipe.environment is not None or recipe.agent
        optional = [*shape.shown_choices, *shape.seen]
        optional += [*self.inputs, PROMPT] if self._map or recipe.data.continue_reply else []
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(given := json.loads(message), dict) and (needs_more or first_of(optional, [given])):
                return given
        return {PROMPT: message}

    @functools.cached_property
    def _model(self) -> LoadedModel:
        with quietly(f"Loading {self.recipe.model.name}..."):
            model = load_base_of(self.folder, self.recipe)
            model.policy.load(self.weights)
        return model

    @functools.cached_property
    def _unlimited(self) -> PromptMaker:
        return self.maker(drops_long=False)

    @functools.cached_property
    def _map(self) -> SourceMap | None:
        self.require_code("data.map")
        if not (self.info.recipe.data.map and self.code and self.code.data.map):
            return None
        if definition_of(self.code.data.map) != self.info.recipe.data.map:
            warn(
                "The recipe's data.map is not the one that the run recorded, so its prompts may differ from training's."
            )

        column, shows_any = self.shape.answer or "answer", self.recipe.environment is not None or self.recipe.agent

        def view(source: Row) -> View:
            row, reply = self._unlimited(source), QuestionReader(self.recipe.data, self.shape).question(source).reply
            others = repr(row | {column: None}) if shows_any else ""
            return View((row[PROMPT], row.get(TOOL_SCHEMAS)), others, (cell(source, column), reply))

        if not (found := SourceMap(self.code.data, view, column)).names:
            warn("The recipe's data cannot be read, so nothing checks that rows have the columns that data.map reads.")
        return found


def warn(message: str) -> None:
    print(f"Warning: {printable(message)}", file=sys.stderr)


def _part(recipe: Any, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), recipe)
