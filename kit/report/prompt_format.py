"""A description of a run's prompt format, for exports, which prompt without the kit. `PromptMaker` makes prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kit.data.mapping import prompt_template
from kit.data.mapping.context import as_text, joined, titled
from kit.data.mapping.prompts import frame
from kit.rendering.chat_format import Messages
from kit.rendering.tool_format import Schema
from kit.runs.earlier_shape import shape_of_run
from kit.runs.folder import RunFolder
from kit.support.errors import UsageError
from kit.support.strict_json import to_json

PROMPT = "prompt"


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
    has_map: bool = False
    """Whether `data.map`, which is the recipe's code, made the rows."""
    shortens: bool = False
    continues_reply: bool = False
    lists_choices: bool = False
    """Whether a row's choices were listed after its question."""

    @classmethod
    def of(cls, run: RunFolder) -> "PromptFormat":
        info, shape = run.info(), shape_of_run(run)
        data = info.recipe.data
        text, fillers = (data.template, shape.fillers) if data.template else (cls.template, {PROMPT: shape.prompt})
        prompt_names = [path for path, column in fillers.items() if column == shape.prompt]
        if shape.context and prompt_names:
            slot = f"{{{prompt_names[0]}}}"
            parts = {name: titled(name, f"{{{name}}}") for name in shape.context}
            text = text.replace(slot, joined(slot, parts, data.shorten))
        return cls(
            info.system_prompt,
            data.example,
            text,
            prompt_names,
            [path for path in dict.fromkeys([*fillers, *shape.context]) if path not in prompt_names],
            info.tools or (),
            shape.context,
            has_map=bool(data.map),
            shortens=data.shorten,
            continues_reply=data.continue_reply,
            lists_choices=bool(shape.reading),
        )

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
