"""A run's model, loaded to answer, and prompted as it was in training. `chat`, `predict` and `serve` share it."""

from contextlib import AbstractContextManager

from kit.commands.loaded_model import load_base_of
from kit.commands.run import RunLike, recorded_recipe
from kit.core.episodes import Row
from kit.core.protocols import SamplingParams
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS, schemas_in, with_schemas
from kit.recipe.loading import RecipeLike, load_recipe
from kit.rendering.chat_format import Messages
from kit.report.prompt_format import PROMPT, PromptFormat
from kit.runs.folder import RunFolder
from kit.support.log import quietly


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
        """Open the run and load its weights. Without a `temperature`, it samples as the run's evaluation did."""
        self.folder = RunFolder.open(run)
        self.weights, self.info = self.folder.weights(checkpoint), self.folder.info()
        self.recipe = recorded_recipe(self.folder, trust_remote_code)
        """The recorded settings, with the tools, environment and agent of the recipe that was given."""
        if temperature is not None:
            self.recipe = self.recipe.replace({"eval.temperature": temperature})
        self.has_code = bool(given := recipe or getattr(run, "recipe", None))
        if given:
            code = load_recipe(given)
            self.recipe = self.recipe.replace(tools=code.tools, environment=code.environment, agent=code.agent)
        self.params = SamplingParams.of(self.recipe.grpo, self.recipe.eval.temperature)
        self._format = PromptFormat.of(self.folder)
        with quietly(f"Loading {self.recipe.model.name}..."):
            model = load_base_of(self.folder, self.recipe)
            model.policy.load(self.weights)
        self.chat, self.sampler, self._policy = model.policy.chat, model.sampler, model.policy

    def row(self, source: Row) -> Row:
        """A source's row as the model gets it: `prompt` holds its messages, and `tool_schemas` any tools."""
        row = source | {PROMPT: self.framed([{"role": "user", "content": source.get(PROMPT)}])}
        if self.recipe.is_multi_turn:
            return with_schemas(self.recipe, row)
        own = schemas_in(row.get("tools")) if self.info.tools is not None else None
        return row | {TOOL_SCHEMAS: own or list(self._format.tools)}

    def framed(self, messages: Messages) -> Messages:
        """A conversation as the model gets it: behind the system prompt and example, and in `data.template`."""
        turns = [
            m | {"content": self._format.turn({PROMPT: m["content"]})} if m["role"] == "user" else m for m in messages
        ]
        return self._format.messages(turns)

    def untrained(self) -> AbstractContextManager[object]:
        """Within this, the model answers as it did before training."""
        return self._policy.using(self._policy.initial)
