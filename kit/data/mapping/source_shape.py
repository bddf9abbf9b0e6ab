"""A source's shape: all that reading its rows settled about their prompts. run.json holds it."""

from pydantic import BaseModel, ConfigDict


class SourceShape(BaseModel):
    """Which column plays which part. With the recipe's settings, this makes a row's prompt, and needs no gold."""

    model_config = ConfigDict(frozen=True, extra="allow")

    prompt: str
    answer: str | None = None
    """The gold's column, which is never shown."""
    input: str | None = None
    history: str | None = None
    """Alpaca's two other columns."""
    system: str | None = None
    seen: list[str] = []
    """Those of the last three that the first rows had. In training, the others count if they turn up."""
    context: list[str] = []
    choices: list[str] = []
    reading: str | None = None
    """How the golds name their choices. None: the choices are not added to the prompt."""
    ends_at_a_call: bool = False
    fillers: dict[str, str] = {}
    """The column behind each placeholder of `data.template`. Its other braces are text."""
    tools: str | None = None
    images: list[str] = []

    @property
    def columns(self) -> list[str]:
        """The columns that the template and the context need, beside the prompt's."""
        return [name for name in dict.fromkeys([*self.fillers.values(), *self.context]) if name != self.prompt]

    @property
    def shown_choices(self) -> list[str]:
        return self.choices if self.reading else []
