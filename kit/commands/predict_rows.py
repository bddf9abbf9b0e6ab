"""From the rows that `kit predict` is given to their answers."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from string import ascii_uppercase as LETTERS
from typing import Any

from kit.commands.predict_journal import Answer
from kit.commands.preflight import require_agent_columns
from kit.commands.trained_model import PROMPT, TrainedModel, warn
from kit.core.episodes import ENVIRONMENT, Episode, Row
from kit.core.ranks import Ranks
from kit.data.mapping.choices import FROM_0, FROM_1, LABEL, TEXT, choices_in
from kit.data.mapping.columns import cell, column_names, find_columns, first_of
from kit.data.mapping.prompts import PromptMaker
from kit.data.mapping.questions import Question, QuestionReader
from kit.data.readers.sources import check_size
from kit.execution.scheduler import gather
from kit.recipe import Data
from kit.rewards.builtin.matching import choices_of
from kit.rewards.predictions import Predictor, labels_in
from kit.rollouts import rollout_for
from kit.rollouts.collector import episode_seed, in_session
from kit.runs import files, images
from kit.support.errors import Dropped, UsageError
from kit.support.strict_json import to_json

CUT_OFF, OUT_OF_TURNS, NO_ANSWER = "reply cut off at grpo.max_new_tokens", "out of turns", "no answer in the reply"
NO_CHOICES, SEVERAL = "no list of choices", "several answers in the reply"
_MADE_FROM = "Training's prompts were also made from"


class Answerer:
    def __init__(self, model: TrainedModel, source: Any, sample: Sequence[Row]) -> None:
        """`sample` has a row with each of the source's columns. A source that lacks a needed one is refused."""
        self._model, self._source = model, source
        held_out, definitions = list(files.read_lines(model.folder.held_out_file)), model.info.recipe.definitions
        labels = model.info.labels
        self._predictor = Predictor(definitions, labels_in(definitions, held_out) if labels is None else labels)
        self._has_every_label = labels is not None
        self._made = set(map(_without_gold, held_out))
        self._column = None if all(map(self._is_made, sample)) else self._prompt_column(sample)
        self._seed = Ranks().seed_for(model.recipe.grpo.seed, "evaluation")

    def answer(self, rows: Iterable[tuple[int, Row]], on_answer: Callable[[int, Answer], None]) -> None:
        """Answer these rows together, as the evaluation does its own."""
        model, rollout, ready = self._model, self._rollout, []
        for place, source in rows:
            try:
                ready.append((place, *self._row(place, source)))
            except Dropped as reason:
                on_answer(place, Answer(error=str(reason)))

        async def one(place: int, row: Row, source: Row | None) -> None:
            episode = await rollout(row, model.sampler, model.params, episode_seed(self._seed, place, 0))
            on_answer(place, self._answer_in(episode, row, source))

        in_session(model.sampler, rollout, lambda: gather(one(*each) for each in ready))

    @functools.cached_property
    def _rollout(self) -> Any:
        return rollout_for(self._model.recipe, self._model.chat)

    @functools.cached_property
    def _maker(self) -> PromptMaker:
        return self._model.maker(self._source)

    def _is_made(self, source: Row) -> bool:
        """Whether a row is one of the run's held_out.jsonl, whose prompts are whole already."""
        return isinstance(source.get(PROMPT), list) and _without_gold(source) in self._made

    def _prompt_column(self, sample: Sequence[Row]) -> str | None:
        """The column to take for the prompt's, where the source calls it otherwise."""
        model, shape, present = self._model, self._model.shape, column_names(sample)
        prompt, *needed = model.inputs
        has_map, listed = bool(model.info.recipe.data.map), ", ".join(name[:60] for name in present[:30])
        if not has_map:
            needed += [*shape.shown_choices, *filter(None, [shape.tools])]
        elif needed:  # only the map knows which of its columns is the prompt's
            needed = model.inputs
        if missing := [name for name in needed if not first_of([name], sample)]:
            raise UsageError(
                f"{'data.map also reads' if has_map else _MADE_FROM} {', '.join(map(repr, missing))}, "
                f"which the rows lack. They have: {listed}. Add or rename the column."
            )
        for name in [] if has_map else shape.seen:
            if not first_of([name], sample):
                warn(f"{_MADE_FROM} the column {name!r}, which the rows lack.")
        needs_no_words = model.recipe.environment is not None or first_of(shape.images, sample)
        if first_of([prompt, PROMPT], sample) or needs_no_words:
            return None
        others = [name for name in present if not first_of(filter(None, [shape.answer, *needed]), [{name: ""}])]
        try:
            found = find_columns(Data([], answer=False), others).prompt
        except UsageError:
            raise UsageError(
                f"The rows have no column {prompt!r} with the prompt. Their header was read as: {listed}. "
                f"Rename a column or, if the file has no header, add a first line that says {prompt}."
            ) from None
        warn(f"The rows have no column {prompt!r}, so the prompt is taken from {found!r}.")
        return found

    def _row(self, place: int, source: Row) -> tuple[Row, Row | None]:
        """The model's row, and the source's after any map."""
        model = self._model
        if self._is_made(source):
            images.restore(model.folder.path, [source])
            return source, None
        try:
            check_size(source, place + 1)
        except UsageError:
            raise Dropped("row too large") from None
        source = model.mapped(source | {PROMPT: cell(source, self._column)} if self._column else source)
        if model.lacks_choices(source):
            raise Dropped(NO_CHOICES)
        row = model.with_gold(self._maker(source), source)
        try:
            require_agent_columns(model.recipe, [row])
        except UsageError as error:
            raise Dropped(str(error).partition(",")[0]) from None
        return {"seed": place} | row if model.recipe.environment is not None else row, source

    def _answer_in(self, episode: Episode, row: Row, source: Row | None) -> Answer:
        prediction = None if episode.has_failed and not episode.turns else self._prediction(episode, row, source)
        if episode.has_failed:
            culprit = "agent" if self._model.recipe.agent else "environment"
            return Answer(episode.text or None, prediction, f"the {culprit} failed: {episode.failures[ENVIRONMENT]}")
        error = {"truncated": CUT_OFF, "max_turns": OUT_OF_TURNS}.get(episode.stop_reason or "")
        doubt = NO_ANSWER if prediction is None else SEVERAL if self._predictor.has_several(episode.text) else None
        return Answer(episode.text, prediction, error or doubt)

    def _prediction(self, episode: Episode, row: Row, source: Row | None) -> str | None:
        """What the reward would score. A choice is spelt as the source's golds spell theirs."""
        shape, predictor, text = self._model.shape, self._predictor, episode.text
        choices = choices_in(source or row, shape.choices) if shape.choices else None
        is_lettered = source and QuestionReader(self._model.recipe.data, shape).question(source).is_lettered
        if not (predictor.kind == "choice" or is_lettered):
            return predictor(text, episode.messages, row, is_closed=self._has_every_label)
        texts = choices.texts if choices else choices_of(row)
        if predictor.kind != "choice":  # the reward compares letters
            text = predictor(text, episode.messages, row) or ""
        if (index := predictor.picked(text, texts)) is None or index >= (len(texts) or len(LETTERS)):
            return None
        letter = LETTERS[index : index + 1]
        if not (texts or letter in predictor.labels or re.search(rf"(?i)\b{letter}\b", Question(row[PROMPT]).text)):
            return None
        own = choices.labels[index : index + 1] if choices else []
        spellings = {TEXT: texts[index] if texts else letter, LABEL: own[0] if own else letter}
        spellings |= {FROM_0: str(index), FROM_1: str(index + 1)}
        if shape.reading:
            return spellings[shape.reading] if source else letter
        return next((each for each in spellings.values() if each in predictor.labels), spellings[TEXT])


def _without_gold(row: Row) -> str:
    return to_json({name: value for name, value in row.items() if name != "answer"})
