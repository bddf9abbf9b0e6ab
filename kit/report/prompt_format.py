"""A run's prompt format, read back from its folder, so that whoever uses the model can prompt it alike."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kit.data.mapping import prompt_template
from kit.data.mapping.columns import find_columns
from kit.data.mapping.context import as_text, joined, titled
from kit.data.mapping.prompts import frame
from kit.recipe import Data
from kit.rendering.chat_format import Messages
from kit.rendering.tool_format import Schema
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.support.errors import UsageError
from kit.support.strict_json import to_json

PROMPT = "prompt"
_RECORDED_PROMPTS = 200


@dataclass(frozen=True)
class PromptFormat:
    system: str = ""
    example: Sequence[str] | None = None
    template: str = "{prompt}"
    prompt_names: Sequence[str] = (PROMPT,)
    """How the template spells the prompt."""
    columns: Sequence[str] = ()
    """Its other placeholders, as it spells them: `context`, `choices[0]`."""
    tools: Sequence[Schema] = ()
    context: Sequence[str] = ()
    """The columns whose lists and objects are shown as text."""

    @classmethod
    def of(cls, run: RunFolder) -> "PromptFormat":
        info = run.info()
        data = info.recipe.data
        text = data.template or cls.template
        filled = _filled(text, run) if data.template else [PROMPT]
        prompt_names = _prompt_names(filled, data.prompt)
        if data.context and prompt_names:
            slot = f"{{{prompt_names[0]}}}"
            parts = {name: titled(name, f"{{{name}}}") for name in data.context}
            text = text.replace(slot, joined(slot, parts, data.shorten))
            filled = [*filled, *data.context]
        columns = [path for path in dict.fromkeys(filled) if path not in prompt_names]
        return cls(info.system_prompt, data.example, text, prompt_names, columns, info.tools or (), data.context or ())

    @property
    def inputs(self) -> list[str]:
        """The names of the inputs that a user's turn is made from."""
        return [*self.prompt_names[:1], *self.columns]

    def turn(self, row: Mapping[str, Any], may_be_empty: bool = False) -> str:
        """The user's turn. The row gives the prompt under `prompt`, or under the template's name for it."""
        values = {path: prompt_template.lookup(row, path) for path in self.columns}
        found = (prompt_template.lookup(row, name) for name in [*self.prompt_names, PROMPT])
        prompt = next((value for value in found if value is not prompt_template.MISSING), prompt_template.MISSING)
        values |= dict.fromkeys(self.prompt_names, prompt)
        if missing := [name for name in self.inputs if values[name] is prompt_template.MISSING]:
            raise UsageError(
                f"The run's data.template also needs {', '.join(missing)}. "
                f"Give the prompt as a JSON object: {to_json(dict.fromkeys(self.inputs, '...'))}"
            )
        if self.prompt_names and not may_be_empty and (prompt is None or not str(prompt).strip()):
            raise UsageError("The prompt is empty. Give the model something to answer.")
        values |= {name: as_text(value) for name, value in values.items() if name in self.context}
        return prompt_template.fill(self.template, values)

    def messages(self, turns: Messages) -> Messages:
        return frame(turns, self.system, self.example)


def _filled(text: str, run: RunFolder) -> list[str]:
    """The placeholders that training filled. Braces that it took for text still stand in every prompt on record."""
    lines = itertools.chain(files.read_lines(run.held_out_file), files.read_lines(run.rollouts_file))
    turns = [
        [turn["content"] for turn in line["prompt"] if turn["role"] == "user"][-1]
        for line in itertools.islice(lines, _RECORDED_PROMPTS)
    ]
    if not turns:
        return [
            path
            for path in prompt_template.paths(text)
            if prompt_template.steps(path)[0] in prompt_template.names(text)
        ]
    return [
        path for path in prompt_template.paths(text) if path == PROMPT or any(f"{{{path}}}" not in t for t in turns)
    ]


def _prompt_names(filled: Sequence[str], column: str | None) -> list[str]:
    spellings = {PROMPT, (column or PROMPT).lower()}
    if named := [path for path in filled if path.lower() in spellings]:
        return named
    try:
        return [find_columns(Data([], prompt=column, answer=False), filled).prompt]
    except UsageError:
        return list(filled) if len(filled) == 1 else []  # with none, each is asked for by its name
