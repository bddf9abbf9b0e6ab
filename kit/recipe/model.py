"""What a recipe trains."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from kit.recipe.frozen import Part
from kit.recipe.kinds import Count, Location
from kit.support.errors import UsageError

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
