"""How a recipe trains."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from kit.recipe import passthrough
from kit.recipe.frozen import Part
from kit.recipe.kinds import Count, NonNegative, Positive
from kit.support.errors import UsageError

_STEPS = 250
_LENGTHS = {"steps": _STEPS, "epochs": None, "hours": None}  # the ways to say how long a run is, and their defaults
_CISPO_CAP = 5.0  # ScaleRL's (arXiv 2510.13786), and Unsloth's default


class GRPO(Part):
    """How to train. Other fields of TRL's GRPOConfig that take effect, such as `report_to`, are passed through."""

    model_config = ConfigDict(extra="allow")

    steps: Count = _STEPS
    """Optimiser steps."""
    epochs: Annotated[float, Field(gt=0, le=10_000)] | None = None
    """In place of `steps`: as many as it takes to train on one group for each prompt, this many times over. With
    `select` or `resample_tied`, those steps read further through the data."""
    hours: Annotated[float, Field(gt=0, le=10_000)] | None = None
    """In place of `steps`: the wall-clock time of the whole command, with loading, evaluations and the report, up to
    10,000. Time before a resume counts."""
    group_size: Count = 8
    """Completions sampled for each prompt. 1 is for a teacher alone."""
    prompts_per_step: Count | Literal["auto"] = "auto"
    """Prompts in each step, over all processes. "auto": 2 on a CPU; on a GPU, as many as are nearly free to sample,
    up to 64 for each process. It is settled when a run begins."""
    max_prompt_tokens: Count = 512
    """The longest prompt, chat template included."""
    max_new_tokens: Count = 512
    """The longest completion. In an episode of several turns, it covers them all, and what answered them."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 3407
    """Seeds the adapter, the order of the data and the sampling."""

    temperature: Annotated[float, Field(gt=0, lt=10)] = 1.0
    """The sampling temperature."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling. 1: off."""
    top_k: Annotated[int, Field(ge=0)] = 0
    """Sample among this many tokens. 0: off."""
    steps_per_sample: Count | Literal["auto"] = "auto"
    """How many steps' groups are sampled at once. A step trains on the first that end, and the rest are carried
    over. "auto": up to 3 on a GPU that has room, for replies of 128 tokens or more; otherwise 1."""
    resample_tied: Annotated[int, Field(ge=0)] = 0
    """Dynamic sampling: replace tied groups with fresh prompts, up to this many times."""
    select: Literal["uniform", "learnable"] = "uniform"
    """"learnable" screens each prompt with a few samples, and finishes only the groups whose rewards vary."""
    screen_size: Annotated[int, Field(ge=2)] | None = None
    """The samples that screen a prompt. They stay in its group. None: half the group, from 2 to 4."""
    stop: tuple[str, ...] = ()
    """Strings that end a completion, beside the model's stop tokens. The string stays in the reply."""

    max_turns: Count | None = None
    """With tools, an environment or an agent, the most turns that the model takes. None: until its tokens run out, and
    64 calls for an agent."""
    max_tool_tokens: Count | None = None
    """A tool's result or a game's turn is truncated here, and says so. None: half of max_new_tokens."""
    tool_timeout: Annotated[float, Field(gt=0, le=86_400)] = 30
    """Seconds after which a call to a tool or an environment counts as hung."""
    agent_timeout: Annotated[float, Field(gt=0, le=86_400)] = 300
    """Seconds that an agent may take over an episode, without its waits for the model."""
    tool_workers: Annotated[int, Field(ge=1, le=1024)] = 32
    """How many such calls run at once, in threads. 1 runs them in turn, on the main thread."""
    max_environments: Count | None = None
    """The most environments that a process has open at once, for a server with few seats. Each is then closed as
    its episode ends, before the other rewards run. None: all of a round's."""

    loss_type: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"] = "dapo"
    """Average over each completion (grpo), over all tokens (dapo) or over a constant (dr_grpo). gspo is
    grpo with one ratio for the whole sequence. cispo is dapo with the ratio as a capped weight, so that no token
    is dropped."""
    beta: NonNegative = 0.0
    """The weight of the KL penalty."""
    epsilon: Positive = 0.2
    """The ratio is clipped at 1 - epsilon."""
    epsilon_high: Positive | None = None
    """The ratio is clipped at 1 + epsilon_high. None: the same as epsilon. For cispo, a value of 1 or more is the
    cap itself, as in TRL, and None is a cap of 5."""
    num_iterations: Count = 1
    """Updates on each batch of completions. Each counts as a step."""
    scale_rewards: Literal["group", "batch", "none"] | None = None
    """Whose standard deviation divides the advantages. None: "none" for dr_grpo, else "group"."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    """"normalize_then_sum" is GDPO: each reward is standardised in its group before the weighted sum, and the sums
    over the step's batch."""
    mask_truncated_completions: bool = False
    """Leave truncated completions out of the loss."""
    skip_zero_advantage: bool = True
    """Do not compute completions that cannot change the gradient."""
    refresh_reference_every: Count | None = None
    """Make the current model the KL reference every so many steps."""

    learning_rate: Positive | Literal["auto"] = "auto"
    """The peak learning rate. "auto" measures how far each update moves the policy, and steers to a target."""
    lr_scheduler_type: Literal["linear", "cosine", "constant"] = "linear"
    """The schedule after the warm-up."""
    warmup_steps: NonNegative = 0.1
    """A number of steps or, below 1, a share of them."""
    optim: str | None = None
    """A transformers optimiser. None: 8-bit AdamW on a GPU. A CPU runs 8-bit AdamW as plain AdamW."""
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Adam's first decay rate."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """Adam's second decay rate."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: NonNegative = 1.0
    """The gradient's norm is clipped at this. 0: off."""
    micro_batch: Count | None = None
    """Completions in one forward pass. It changes the memory, not the gradient. None: from the plan."""

    save_every: Count = 50
    """Steps between checkpoints."""
    save_minutes: Positive = 10
    """The longest time between checkpoints."""
    keep_checkpoints: Count = 2
    """How many of the latest checkpoints to keep, beside the best."""
    reward_timeout: Positive = 60
    """Seconds after which a call to one of your own rewards counts as hung."""

    @classmethod
    def _check_unknown(cls, name: str, value: Any) -> None:
        passthrough.check(name, value, cls.model_fields)

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _as_trl_takes_it(cls, value: Any) -> Any:
        return ("group" if value else "none") if isinstance(value, bool) else value

    @field_validator("stop", mode="before")
    @classmethod
    def _as_strings(cls, value: Any) -> Any:
        strings = (value,) if isinstance(value, str) else value or ()
        if isinstance(strings, list | tuple) and "" in strings:
            raise UsageError("grpo.stop holds an empty string, which would end every completion. Take it out.")
        return strings

    @model_validator(mode="after")
    def _reference_is_used(self) -> Self:
        if self.refresh_reference_every and not self.beta:
            raise UsageError("grpo.refresh_reference_every does nothing at beta 0. Set grpo.beta above 0.")
        return self

    @model_validator(mode="after")
    def _length_is_clear(self) -> Self:
        _require_one_length({"steps": self.steps != _STEPS, "epochs": self.epochs, "hours": self.hours})
        return self

    @model_validator(mode="after")
    def _selection_is_possible(self) -> Self:
        if self.select == "learnable" and self.resample_tied:
            raise UsageError('grpo.select="learnable" already leaves tied groups out. Set grpo.resample_tied=0.')
        if self.screen_size and self.select == "uniform":
            raise UsageError('grpo.screen_size does nothing without grpo.select="learnable". Set that, or unset it.')
        if self.select == "learnable" and self.group_size == 1:
            raise UsageError('grpo.select="learnable" looks for groups that vary. Set grpo.group_size=2 or more.')
        if self.screen_size and self.screen_size > self.group_size:
            raise UsageError(f"grpo.screen_size is more than the whole group. Set it to {self.group_size} or less.")
        return self

    @model_validator(mode="after")
    def _passed_through_fields_take_effect(self) -> Self:
        passthrough.require_effect(dict(self))
        return self

    def _implied_by(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        if changes.get("hours"):
            _require_one_length(changes)
        return dict(_LENGTHS) if any(map(changes.get, _LENGTHS)) else {}

    def in_steps(self, prompts: int | None) -> "GRPO":
        """With `epochs` turned into steps, for so many training prompts. None stands for a generator."""
        if not self.epochs:
            return self
        if prompts is None:
            raise UsageError("grpo.epochs needs data that ends, not a generator. Set data.limit, or grpo.steps.")
        batches = math.ceil(round(self.epochs * prompts / self.settled_prompts, 6))  # 0.1 * 30 is over 3
        return self.replace(steps=max(batches, 1) * self.num_iterations)

    @property
    def screening(self) -> int:
        """How many samples screen a prompt."""
        return self.screen_size or min(max(self.group_size // 2, 2), 4)

    @property
    def cispo_cap(self) -> float:
        cap = self.epsilon_high or _CISPO_CAP
        return cap if cap >= 1 else 1 + cap

    @property
    def context(self) -> int:
        return self.max_prompt_tokens + self.max_new_tokens

    @property
    def settled_prompts(self) -> int:
        """`prompts_per_step`, in a recipe that has been planned."""
        assert self.prompts_per_step != "auto"
        return self.prompts_per_step

    @property
    def completions_per_step(self) -> int:
        return self.group_size * self.settled_prompts

    @property
    def reward_scaling(self) -> str:
        return self.scale_rewards or ("none" if self.loss_type == "dr_grpo" else "group")

    @property
    def passed_through(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def _require_one_length(settings: Mapping[str, Any]) -> None:
    if len(given := [name for name in _LENGTHS if settings.get(name)]) > 1:
        raise UsageError(f"grpo.{given[-1]} takes the place of grpo.{given[0]}. Set only one of them.")
