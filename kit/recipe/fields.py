"""A recipe, from its parts. The fields' docstrings are the reference: docs/fields.md is generated from them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from kit.recipe import environment as environments
from kit.recipe.bundle import Bundle
from kit.recipe.data import Data
from kit.recipe.frozen import Part
from kit.recipe.grpo import GRPO
from kit.recipe.kinds import Count, NonNegative, Positive
from kit.recipe.model import Model
from kit.recipe.schema_tool import as_tools
from kit.recipe.step_rewards import step_rewards
from kit.recipe.teacher import Teacher
from kit.support.errors import UsageError, did_you_mean


class Eval(Part):
    """How the held-out prompts are scored, the same before and after training."""

    every: Count | None = None
    """Also evaluate every so many steps, on the half of the held-out prompts that picks checkpoints."""
    temperature: NonNegative = 0.0
    """0 decodes greedily."""
    pass_at: Annotated[int, Field(ge=2)] | None = None
    """Also report pass@k, from k samples at the training temperature."""
    metric: str | None = None
    """The reward, or its part as "name/part", behind the verdict, pass@k (a score of 1 passes) and the best
    checkpoint. None: accuracy, or the built-in reward for the task, or else the total."""
    patience: Count | None = None
    """End the run after this many evaluations in a row that do not beat the best. However it ends, the best
    checkpoint is the result, and the other half of the prompts gives its verdict. It needs `every`."""
    retain: Data | bool = True
    """The prompts that show what training made the model forget. True: 64 general ones. Or any source that `Data`
    reads, or a `Data`, with or without golds: its first 256 rows. False: do not measure it."""

    @field_validator("retain", mode="before")
    @classmethod
    def _as_data(cls, retain: Any) -> Data | bool:
        try:
            return retain if isinstance(retain, Data | bool) else Data(retain)
        except UsageError:
            raise UsageError(f"eval.retain is true, false, or rows such as a file's; got {retain!r}.") from None

    @model_validator(mode="after")
    def _patience_has_evaluations(self) -> Self:
        if self.patience and not self.every:
            raise UsageError("eval.patience counts evaluations during training. Set eval.every too.")
        return self


class WarmStart(Part):
    """A short supervised stage before GRPO, on worked examples in the recipe's layout."""

    data: Data | None = None
    """The examples. None: the recipe's own training rows."""
    working: str = "solution"
    """The column with the worked solution. Where the rows have no `solution`, their golds are taught."""
    steps: Count = 50
    """Optimiser steps."""
    batch_size: Count = 8
    """Examples in each step."""
    learning_rate: Positive | Literal["auto"] = "auto"
    """The peak learning rate. "auto" takes it from the model's width and LoRA's alpha."""


AUTO_WARM_START = WarmStart(steps=600, batch_size=16)
"""The settings of `warm_start="auto"`, whose steps are a cap."""


class Recipe(Part):
    """Everything that one training run needs."""

    model: Model
    """What is trained."""
    data: Data
    """The prompts. An environment whose `reset` gives the task needs none."""
    rewards: Bundle
    """A bundle, or a list of functions and `(function, weight)` pairs. An environment's or agent's own is added.
    A teacher needs none."""
    tools: tuple[Callable[..., Any], ...] = ()
    """What the model may call: functions with type hints and Google-style docstrings, `(JSON schema, function)`
    pairs, and `tools.mcp(...)`."""
    environment: Any = None
    """A class with `reset`, and either `step` or methods that are tools. A dict of them is chosen from by each
    row's `environment` column."""
    agent: Callable[..., Any] | None = None
    """A function, sync or async, that plays an episode through an OpenAI-compatible endpoint. It takes `base_url`,
    `api_key`, `model` and its row's columns by name, and returns a score, a dict of scores, or None."""
    advantage: Callable[[list[float]], Any] | None = None
    """A function from the list of a group's total rewards to its advantages. None: GRPO's."""
    teacher: Teacher | None = None
    """A model, or a hint, that grades every token, beside the rewards or alone."""
    grpo: GRPO = GRPO()
    """The training settings."""
    eval: Eval = Eval()
    """The evaluation settings."""
    warm_start: WarmStart | Literal["auto"] | None = None
    """A supervised stage before GRPO. "auto" teaches the rows' worked solutions or golds where the model's samples
    hardly vary and often tie at the bottom, until few do."""
    file: Path | None = None
    """The file that the recipe was loaded from. `load_recipe` sets it."""

    def __init__(self, **fields: Any) -> None:
        if fields.get("environment") is not None:
            fields.setdefault("data", Data([{"prompt": ""}]))
        own = environments.own_rewards(fields.get("environment"), fields.get("agent"))
        if (own := own + step_rewards(fields.get("environment"))) or fields.get("teacher"):
            fields.setdefault("rewards", [])
        elif callable(fields.get("agent")) and not environments.has_other_rewards(fields.get("rewards")):
            raise UsageError("Nothing scores the agent. Return a score from it, or give Recipe(rewards=...).")
        if isinstance(given := fields.get("rewards"), Bundle | list | tuple) or (own and callable(given)):
            fields["rewards"] = environments.with_own(self._as_bundle(given) if given or not own else None, own)
        super().__init__(**fields)

    @field_validator("rewards", mode="before")
    @classmethod
    def _as_bundle(cls, rewards: Any) -> Bundle:
        if isinstance(rewards, Bundle):
            return rewards
        return Bundle(rewards if isinstance(rewards, list | tuple) else [rewards])

    @model_validator(mode="after")
    def _something_teaches(self) -> Self:
        if not (self.rewards.functions or self.teacher):
            raise UsageError("A recipe needs at least one reward, such as rewards=[rewards.correctness()].")
        if self.grpo.group_size == 1 and any(self.rewards.weights):
            raise UsageError("Rewards teach by comparing a group's replies. Set grpo.group_size=2 or more.")
        if self.eval.every and not self.rewards.functions:
            raise UsageError("eval.every has no reward to score with. Add one, with weight 0.")
        return self

    @model_validator(mode="after")
    def _metric_is_a_reward(self) -> Self:
        names = [name for name, _, _ in self.rewards]
        if (metric := self.eval.metric) is not None and metric.partition("/")[0] not in names:
            raise UsageError(f"eval.metric names {metric!r}, which is no reward. {did_you_mean(metric, names)}")
        return self

    @model_validator(mode="after")
    def _advantages_have_one_rule(self) -> Self:
        is_gdpo = self.grpo.multi_objective_aggregation == "normalize_then_sum"
        rules = {"advantage": self.advantage, "grpo.multi_objective_aggregation": is_gdpo}
        rules["grpo.scale_rewards"] = self.grpo.scale_rewards is not None
        if len(given := [name for name, is_set in rules.items() if is_set]) > 1:
            raise UsageError(f"{given[1]} does nothing beside {given[0]}, which makes the advantages. Leave one out.")
        return self

    @field_validator("tools", mode="before")
    @classmethod
    def _as_tools(cls, tools: Any) -> Any:
        return as_tools(tools or ())

    @model_validator(mode="after")
    def _episodes_are_possible(self) -> Self:
        if self.agent and (self.tools or self.environment is not None):
            raise UsageError("An agent brings its own tools. Give Recipe(agent=...) without tools or an environment.")
        environments.require_usable(self.tools, self.environment)
        return self

    def _changed_part(self, name: str, part: Any, changes: Mapping[str, Any]) -> Any:
        if name == "rewards":
            return self._as_bundle(part)._reweighted(changes)
        return super()._changed_part(name, WarmStart() if (name, part) == ("warm_start", "auto") else part, changes)

    @property
    def fixed_warm_start(self) -> WarmStart | None:
        """The warm start, unless the run decides on it."""
        return None if self.warm_start == "auto" else self.warm_start

    @property
    def is_taught_alone(self) -> bool:
        """Whether the teacher gives the whole gradient, and any rewards only measure."""
        return bool(self.teacher) and not any(self.rewards.weights)

    @property
    def grpo_with_hints(self) -> GRPO:
        """The lengths that memory and contexts are sized for."""
        room = self.teacher.hint_tokens if self.teacher and self.teacher.hint else "auto"
        return self.grpo if room == "auto" else self.grpo.replace(max_prompt_tokens=self.grpo.max_prompt_tokens + room)

    @property
    def is_multi_turn(self) -> bool:
        """Whether anything can answer the model."""
        return bool(self.tools or self.agent) or self.environment is not None

    @property
    def name(self) -> str:
        return self.file.stem.replace("_", "-") if self.file else "recipe"
