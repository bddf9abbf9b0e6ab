"""The source's shape for any run. Earlier releases recorded none, so theirs is read off the prompts on record."""

import contextlib
import itertools
from collections.abc import Sequence

from kit.core.episodes import Row
from kit.data.mapping import prompt_template
from kit.data.mapping.choices import INSTRUCTION, LABEL, READINGS, choice_columns
from kit.data.mapping.columns import Columns, cell, column_names, find_columns, first_of
from kit.data.mapping.questions import Question, Reader
from kit.data.mapping.source_shape import SourceShape
from kit.data.mapping.tool_schemas import tools_column
from kit.recipe import Data, Model, Recipe
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.support.errors import UsageError

_PROMPT = "prompt"
_RECORDED_PROMPTS = 200


def shape_of_run(run: RunFolder) -> SourceShape:
    info = run.info()
    if info.source_shape:
        return info.source_shape
    data = Data(**info.recipe.data.as_json() | {"source": [], "map": None})
    rows = list(itertools.islice(files.read_lines(run.held_out_file), _RECORDED_PROMPTS))
    lines = itertools.islice(itertools.chain(rows, files.read_lines(run.rollouts_file)), _RECORDED_PROMPTS)
    turns = [Question(line[_PROMPT]).text for line in lines]
    # A held-out row has its source's columns, but the kit's own `prompt` and `answer`.
    sample = [{name: value for name, value in row.items() if name != _PROMPT} for row in rows] or [{}]
    own = [{name: value for name, value in row.items() if name != "choices"} for row in sample]
    sample = own if choice_columns(own, column_names(own)) else sample  # the kit then added that too
    filled = _filled(data.template or "", turns)
    prompt = _prompt_column(data, filled, sample, turns)
    settings = data.replace(context=data.context or (), answer=False, gold_is=None)
    columns = Columns(prompt, data.answer or "answer")
    reader = Reader(
        Recipe(model=Model("none"), data=settings, rewards=[lambda completion: None]), settings, columns, sample
    )
    are_listed = any(turn.endswith(INSTRUCTION) for turn in turns) and reader.choice_columns
    found = {
        "reading": READINGS.get(data.gold_is or "", LABEL) if are_listed else None,
        "fillers": {path: prompt if path.lower() in (_PROMPT, prompt.lower()) else path for path in filled},
        "tools": (tools_column(sample) or "tools") if info.tools == [] else None,
        "images": [] if data.image is False else [data.image] if data.image else ["image", "images"],
    }
    return reader.shape.model_copy(update=found)


def _filled(template: str, turns: Sequence[str]) -> list[str]:
    """The placeholders that training filled. Braces that it took for text still stand in every prompt on record."""
    paths = prompt_template.paths(template)
    if not turns:
        return [path for path in paths if prompt_template.steps(path)[0] in prompt_template.names(template)]
    return [path for path in paths if path == _PROMPT or any(f"{{{path}}}" not in turn for turn in turns)]


def _prompt_column(data: Data, filled: Sequence[str], sample: Sequence[Row], turns: Sequence[str]) -> str:
    if data.prompt:
        return first_of([data.prompt], sample) or data.prompt
    with contextlib.suppress(UsageError):
        if filled and _PROMPT not in filled:
            return find_columns(Data([], answer=False), filled).prompt
        name = find_columns(Data([], answer=False), column_names(sample), sample).prompt
        value = cell(sample[0], name)
        if name not in filled and (not isinstance(value, str) or value.strip()[:20] in turns[0]):
            return name
    return filled[0] if filled and _PROMPT not in filled else _PROMPT
