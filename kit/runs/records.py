"""run.json as typed records. They name the keys that the kit reads, and keep all others as they were written.

A record says what a run did, so it has none of the limits that a Recipe puts on a new one.
"""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PlainSerializer

from kit.data.mapping.source_shape import SourceShape

FORMAT_VERSION = 1


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    def as_json(self) -> dict[str, Any]:
        """The keys that were read or given, without the defaults of those that were not."""
        return self.model_dump(exclude_unset=True)

    def replace(self, **fields: Any) -> Self:
        return self.model_validate(self.as_json() | fields)


class LoraRecord(_Record):
    rank: int


class ModelRecord(_Record):
    name: str
    bits: int | Literal["auto"]
    """A number in run.json."""
    lora: LoraRecord | None
    revision: str | None
    trust_remote_code: bool
    chat_template: str | None


class DataRecord(_Record):
    source: str | list[str] | None
    """None where the rows came from code."""
    prompt: str | None
    context: list[str] | None
    template: str | None
    example: list[str] | None
    shorten: bool
    continue_reply: bool
    max_image_side: int
    map: str | None = None
    """The function's definition."""


class GrpoRecord(_Record):
    steps: int | None
    """Worked out from `epochs`, where the recipe gave those. With `hours`, the latest estimate, and None before one."""
    epochs: float | None
    hours: float | None
    prompts_per_step: int | Literal["auto"]
    """A number in run.json."""
    max_prompt_tokens: int
    max_new_tokens: int
    resample_tied: int
    select: str
    stop: list[str]
    beta: float
    repetition_penalty: float = 1
    chat_template_kwargs: Any = None


class EvalRecord(_Record):
    metric: str | None
    patience: int | None


class WarmStartRecord(_Record):
    data: DataRecord | None
    steps: int


class TeacherRecord(_Record):
    model: str | None
    hint: str | None
    bits: int | Literal["auto"]


class RewardRecord(_Record):
    weight: float
    definition: str
    compares: bool
    """Whether it holds a judge that grades a group's replies against each other."""
    checksum: str | None = None
    """Of the user's code that it reaches. None for a built-in reward."""


class RecipeRecord(_Record):
    """A recipe's settings. Its functions are recorded by name, each with its definition."""

    model: ModelRecord
    grpo: GrpoRecord
    eval: EvalRecord
    warm_start: WarmStartRecord | Literal["auto"] | None
    file: str | None
    data: DataRecord
    rewards: dict[str, RewardRecord]
    tools: dict[str, str] = {}
    environment: dict[str, str] = {}
    agent: dict[str, str] = {}
    advantage: dict[str, str] = {}
    teacher: TeacherRecord | None = None
    checksums: dict[str, str] = {}
    """Of the tools, environments, advantage and teacher, by dotted path."""

    @property
    def fixed_warm_start(self) -> WarmStartRecord | None:
        return None if self.warm_start == "auto" else self.warm_start

    @property
    def reward_weights(self) -> dict[str, float]:
        return {name: reward.weight for name, reward in self.rewards.items()}

    @property
    def definitions(self) -> list[str]:
        """The rewards' definitions. Only `eval.metric`'s, if that names a built-in reward."""
        metric = self.rewards.get(self.eval.metric or "")
        return [each.definition for each in ([metric] if metric and not metric.checksum else self.rewards.values())]

    def settings(self) -> dict[str, Any]:
        """Every setting by its dotted path. The steps that `hours` came to are a result, and differ between seeds."""
        settings = dict(flatten(self.model_dump(exclude_unset=True, exclude={"rewards": {"__all__": {"compares"}}})))
        return settings | ({"grpo.steps": None} if self.grpo.hours else {})


class ParentRecord(_Record):
    """The run whose weights this one started from."""

    run: str
    checkpoint: str | None
    step: int
    had_warm_start: bool
    was_picked: bool | None = None
    """Whether half of the held-out prompts chose those weights."""
    marks: int
    """How many lines parent/trained_on.jsonl has."""
    warnings: list[str]


class PickedRecord(_Record):
    """The step that `eval.patience` kept."""

    step: int
    last_step: int
    evaluations: int
    stalled: bool


class ProbeRecord(_Record):
    """What groups sampled from training prompts showed, after so many steps of the warm start."""

    step: int
    groups: int
    at_bottom: int
    """How many of them tied below full marks."""
    score: float
    varied: int | None = None
    """In how many the score on the task varied."""


class AutoWarmStartRecord(_Record):
    """What `warm_start="auto"` decided, and found."""

    is_needed: bool
    decision: str
    probes: list[ProbeRecord] = []
    steps: int = 0
    """Set when it ends."""
    ending: str | None = None


class SplitRecord(_Record):
    train: int | None
    """None for a generator."""
    held_out: int
    same_game: bool
    unproved: dict[str, list[int]] = {}
    """For each reason, the places of the rows that failed the reward's proof."""


class DeviceRecord(_Record):
    name: str
    driver: str | None
    precision: str


class PlanRecord(_Record):
    peak_gib: float
    max_sequences: int = 0
    hours: list[float] | None = None


class MemoryRecord(_Record):
    estimated_peak_gib: float
    measured_peak_gib: float | None


class TimedRecord(_Record):
    """How long an evaluation took, and after which step."""

    step: int
    seconds: float


class ClockRecord(_Record):
    seconds: float = 0
    """Of all the commands that have trained the run."""
    evaluation: TimedRecord | None = None
    half_evaluation: TimedRecord | None = None
    """The latest of all the held-out prompts, and of the half that `eval.every` scores."""


class RunRecord(_Record):
    format_version: int
    status: Literal["running", "finished", "stopped", "failed"]
    error: str | None
    started: str
    recipe: RecipeRecord
    data_fingerprint: str
    parent: ParentRecord | None = None
    seed: int
    system_prompt: str
    chat_template: str
    tools: list[dict[str, Any]] | None = None
    """The schemas that the model was shown. Empty where each row brought its own, and None where it had no tools."""
    tool_format: Literal["native", "plain"] | None = None
    has_images: bool = False
    template_time: Annotated[datetime, PlainSerializer(datetime.isoformat)]
    """What a chat template that prints the date is told, on whatever day the run is opened."""
    data: SplitRecord
    source_shape: SourceShape | None = None
    """None in an earlier release's run. `shape_of_run` gives any run's."""
    labels: list[str] | None = None
    """The golds as they are spelt, where they are labels."""
    device: DeviceRecord
    plan: PlanRecord
    versions: dict[str, str | None]
    loaded_repository: str | None = None
    picked: PickedRecord | None = None
    auto_warm_start: AutoWarmStartRecord | None = None
    teacher_gap: dict[str, Any] | None = None
    """The teacher's score beside the student's, as GRPO began."""
    won_sweep: bool = False
    memory: MemoryRecord | None = None
    clock: ClockRecord | None = None
    may_be_redacted: bool = False
    """Whether its release blanked text that looked like a key, even in prompts."""
    predates_auto: bool = False
    """Whether its release had numbers for the defaults that are now "auto"."""

    @property
    def warm_start_steps(self) -> int:
        stage = self.recipe.fixed_warm_start or self.auto_warm_start
        return stage.steps if stage else 0


def flatten(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
