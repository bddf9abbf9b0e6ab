"""The fields of a recipe. Their docstrings are the reference: docs/fields.md is generated from them."""

import copy
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from kit.recipe import environment as environments
from kit.recipe import passthrough
from kit.recipe.bundle import Bundle
from kit.recipe.frozen import Part
from kit.recipe.locations import is_local
from kit.support.errors import UsageError, did_you_mean

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Location = Annotated[
    str,
    BeforeValidator(lambda v: str(Path(v).expanduser()) if isinstance(v, os.PathLike) or str(v)[:1] == "~" else v),
    Field(min_length=1),
]
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
EMBEDDINGS = ("embed_tokens", "lm_head")  # as targets, Unsloth trains these whole


class Lora(Part):
    """The adapter that is trained."""

    rank: Count = 16
    """The adapter's rank."""
    alpha: Count | None = None
    """The update is scaled by alpha / rank. None: the same as the rank."""
    targets: tuple[str, ...] | None = None
    """Names of the layers to adapt. None: the language model's attention, MLP and expert layers, as Unsloth
    chooses them."""


class Model(Part):
    """What is trained, and where."""

    name: Location
    """A hub id or a folder."""
    bits: Literal[4, 16] = 4
    """4 quantises the frozen weights. 16 does not; a CPU then holds them in float32."""
    lora: Lora | None = Lora()
    """None trains every weight."""
    adapter: Location | None = None
    """An existing PEFT adapter (a folder or a hub id) to start from. It is also the KL reference."""
    revision: str | None = None
    """A hub branch, tag or commit. vLLM ignores it, so with one the run samples without vLLM."""
    trust_remote_code: bool = False
    """Whether to run Python code that comes with the model."""
    device: Literal["auto", "cpu"] = "auto"
    """"auto" takes the NVIDIA GPU if there is one. "cpu" insists on the CPU, whatever the model's size."""
    memory_share: Annotated[float, Field(gt=0, le=0.95)] | None = None
    """The share of the GPU's free memory that vLLM gets. None: what `kit plan` works out."""
    sampler: Literal["auto", "vllm", "transformers"] = "auto"
    """"transformers" samples without vLLM; with LoRA on a GPU, that is Unsloth's own generation. "auto" takes
    vLLM where Unsloth supports it for the model, its precision and the GPU, and otherwise says why not."""
    chat_template: str | Path | None = None
    """A Jinja chat template, or a `Path` to one, in place of the model's."""
    processor_options: dict[str, Any] | None = None
    """Settings of a vision model's image processor, such as `{"do_image_splitting": False}`."""

    def __init__(self, name: Any = None, **fields: Any) -> None:
        super().__init__(name=name, **fields)

    @model_validator(mode="after")
    def _full_tuning_is_possible(self) -> Self:
        if self.lora is None and self.bits == 4:
            raise UsageError("4-bit weights cannot be trained. With model.lora=None, set model.bits=16.")
        if self.lora is None and self.adapter:
            raise UsageError("model.adapter needs model.lora. For full tuning, start from a merged export.")
        return self


class Data(Part):
    """Where the prompts come from."""

    source: Any
    """A hub id, a file, a list of files, a glob, a folder, a Dataset, a list of rows, or a generator."""
    config: str | None = None
    """The hub dataset's configuration."""
    split: str | None = None
    """The hub dataset's split, such as "train[:1000]". None: "train"."""
    limit: Count | None = None
    """Read only this many rows of the source."""
    prompt: str | None = None
    """The column with the prompt: text, messages or ShareGPT turns. None: find it by its name."""
    answer: str | Literal[False] | None = None
    """The column with the gold; dots reach inside one. None: find it by its name. False: the data has no gold."""
    template: str | None = None
    """The user's turn, with `{prompt}` for the prompt and `{name}`, `{name[0]}` or `{name.key}` for other columns."""
    system: str | Path | None = None
    """The system prompt, or a `Path` to it. None: the bundle's. "": none at all."""
    example: tuple[str, str] | None = None
    """A question and a reply, shown before every prompt."""
    shorten: bool = False
    """Cut the end off a prompt that is too long, keeping the template whole. False: drop the row."""
    shuffle: bool = True
    """Whether to train in a seeded random order."""
    held_out: Annotated[int, Field(ge=0)] | None = None
    """How many prompts to keep for evaluation. None: a fifth, up to 128."""
    held_out_split: str | None = None
    """Take the held-out prompts from this split of the hub dataset, or of `held_out_source`."""
    encoding: str | None = None
    """A text file's encoding. None: detect it."""
    map: Callable[[dict[str, Any]], Any] | None = None
    """A function from a source's row to a row, or to None to drop it. It comes before the columns are found."""
    held_out_source: Any = None
    """Take the held-out prompts from this other source, such as a file or a hub id."""
    continue_reply: bool = False
    """Have the model continue a prompt's final assistant turn. False: that turn is taken off."""
    good_reply: str | Callable[[dict[str, Any]], Any] | None = None
    """A column, or a function of a row, with a reply that deserves full marks. The check tries the rewards on it."""
    edition: Literal[1, 2] = 2
    """The rules by which rows are read. A run that began under edition 1 resumes under it."""
    image: str | Literal[False] | None = None
    """The column with a row's image or images. None: `image` or `images`, if the model can see. False: none."""
    max_image_side: Annotated[int, Field(ge=16, le=8192)] = 1024
    """A larger image is scaled down to this many pixels on its longer side."""
    fetch_images: bool = False
    """Download images that are given by an http or https URL. False: their rows are dropped."""

    def __init__(self, source: Any = None, **fields: Any) -> None:
        super().__init__(source=source, **fields)

    @field_validator("source")
    @classmethod
    def _readable_twice(cls, source: Any) -> Any:
        if isinstance(source, Iterator):
            start = itertools.tee(source, 1)[0]
            return lambda: copy.copy(start)
        if isinstance(source, os.PathLike) or (isinstance(source, str) and source.startswith("~")):
            return str(Path(source).expanduser())
        if source is None or not (callable(source) or hasattr(source, "__iter__")):
            raise UsageError(f"Data needs a hub id, a file, a Dataset, a list or a generator; got {source!r}.")
        return source

    @field_validator("held_out_source")
    @classmethod
    def _like_the_source(cls, source: Any) -> Any:
        return None if source is None else cls._readable_twice(source)

    def _implied_by(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        reset = ["config", "split"] if "source" in changes and is_local(changes["source"]) else []
        has_other = changes.get("held_out_source", self.held_out_source) is not None
        owner = "held_out_source" if has_other else "source"  # of held_out_split
        if owner in changes and is_local(changes[owner]):
            reset.append("held_out_split")
        return dict.fromkeys(reset)


class GRPO(Part):
    """How to train. Any other field of TRL's GRPOConfig, such as `report_to`, is passed through."""

    model_config = ConfigDict(extra="allow")

    steps: Count = 250
    """Optimiser steps."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Completions sampled for each prompt."""
    prompts_per_step: Count = 2
    """Prompts in each step, over all processes."""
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
    steps_per_sample: Count | Literal["auto"] = 1
    """Steps that one call to the sampler feeds. "auto": as many as the KV cache holds, up to 4."""
    resample_tied: Annotated[int, Field(ge=0)] = 0
    """Dynamic sampling: replace tied groups with fresh prompts, up to this many times."""
    stop: tuple[str, ...] = ()
    """Strings that end a completion, beside the model's stop tokens. The string stays in the reply."""

    max_turns: Count | None = None
    """With tools or an environment, the most turns that the model takes. None: until its tokens run out."""
    max_tool_tokens: Count | None = None
    """A tool's result or a game's turn is truncated here, and says so. None: half of max_new_tokens."""
    tool_timeout: Annotated[float, Field(gt=0, le=86_400)] = 30
    """Seconds after which a call to a tool or an environment counts as hung."""
    tool_workers: Annotated[int, Field(ge=1, le=1024)] = 32
    """How many such calls run at once, in threads. 1 runs them in turn, on the main thread."""

    loss_type: Literal["grpo", "dapo", "dr_grpo", "gspo"] = "dapo"
    """Average over each completion (grpo), over all tokens (dapo) or over a constant (dr_grpo). gspo is
    grpo with one ratio for the whole sequence."""
    beta: NonNegative = 0.0
    """The weight of the KL penalty."""
    epsilon: Positive = 0.2
    """The ratio is clipped at 1 - epsilon."""
    epsilon_high: Positive | None = None
    """The ratio is clipped at 1 + epsilon_high. None: the same as epsilon."""
    num_iterations: Count = 1
    """Updates on each batch of completions. Each counts as a step."""
    scale_rewards: Literal["group", "batch", "none"] | None = None
    """Whose standard deviation divides the advantages. None: "none" for dr_grpo, else "group"."""
    mask_truncated_completions: bool = False
    """Leave truncated completions out of the loss."""
    skip_zero_advantage: bool = True
    """Do not compute completions that cannot change the gradient."""
    refresh_reference_every: Count | None = None
    """Make the current model the KL reference every so many steps."""

    learning_rate: Positive = 5e-6
    """The peak learning rate."""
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

    @property
    def context(self) -> int:
        return self.max_prompt_tokens + self.max_new_tokens

    @property
    def completions_per_step(self) -> int:
        return self.group_size * self.prompts_per_step

    @property
    def reward_scaling(self) -> str:
        return self.scale_rewards or ("none" if self.loss_type == "dr_grpo" else "group")

    @property
    def passed_through(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Eval(Part):
    """How the held-out prompts are scored, the same before and after training."""

    every: Count | None = None
    """Also evaluate every so many steps."""
    temperature: NonNegative = 0.0
    """0 decodes greedily."""
    pass_at: Annotated[int, Field(ge=2)] | None = None
    """Also report pass@k, from k samples at the training temperature."""
    metric: str | None = None
    """The reward, or its part as "name/part", behind the verdict, pass@k (a score of 1 passes) and the best
    checkpoint. None: accuracy, or the built-in reward for the task, or else the total."""


class WarmStart(Part):
    """A short supervised stage before GRPO, on worked examples in the recipe's layout."""

    data: Data | None = None
    """The examples. None: the recipe's own training rows."""
    working: str = "solution"
    """The column with the worked solution."""
    steps: Count = 50
    """Optimiser steps."""
    batch_size: Count = 8
    """Examples in each step."""
    learning_rate: Positive = 2e-4
    """The peak learning rate."""


class Recipe(Part):
    """Everything that one training run needs."""

    model: Model
    """What is trained."""
    data: Data
    """The prompts. An environment whose `reset` gives the task needs none."""
    rewards: Bundle
    """A bundle, or a list of functions and `(function, weight)` pairs. An environment's `get_reward` is added."""
    tools: tuple[Callable[..., Any], ...] = ()
    """Functions that the model may call, with type hints and Google-style docstrings."""
    environment: Any = None
    """A class with `reset`, and either `step` or methods that are tools. A dict of them is chosen from by each
    row's `environment` column."""
    grpo: GRPO = GRPO()
    """The training settings."""
    eval: Eval = Eval()
    """The evaluation settings."""
    warm_start: WarmStart | None = None
    """A supervised stage before GRPO."""
    file: Path | None = None
    """The file that the recipe was loaded from. `load_recipe` sets it."""

    def __init__(self, **fields: Any) -> None:
        if fields.get("environment") is not None:
            fields.setdefault("data", Data([{"prompt": ""}]))
        if own := environments.own_rewards(fields.get("environment")):
            fields.setdefault("rewards", [])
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
    def _metric_is_a_reward(self) -> Self:
        names = [name for name, _, _ in self.rewards]
        if (metric := self.eval.metric) is not None and metric.partition("/")[0] not in names:
            raise UsageError(f"eval.metric names {metric!r}, which is no reward. {did_you_mean(metric, names)}")
        return self

    @field_validator("tools", mode="before")
    @classmethod
    def _as_tools(cls, tools: Any) -> Any:
        return (tools,) if callable(tools) else tools or ()

    @model_validator(mode="after")
    def _episodes_are_possible(self) -> Self:
        environments.require_usable(self.tools, self.environment)
        if self.is_multi_turn and "max_tool_calling_iterations" in self.grpo.passed_through:
            raise UsageError(
                "The kit manages GRPOConfig's 'max_tool_calling_iterations': set grpo.max_turns, one higher."
            )
        return self

    def _changed_part(self, name: str, part: Any, changes: Mapping[str, Any]) -> Any:
        if name == "rewards":
            return self._as_bundle(part)._reweighted(changes)
        return super()._changed_part(name, part, changes)

    @property
    def is_multi_turn(self) -> bool:
        """Whether anything can answer the model."""
        return bool(self.tools) or self.environment is not None

    @property
    def name(self) -> str:
        return self.file.stem.replace("_", "-") if self.file else "recipe"
