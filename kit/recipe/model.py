"""What a recipe trains."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from kit.recipe.frozen import Part
from kit.recipe.kinds import Count, Location
from kit.support.errors import UsageError

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
EMBEDDINGS = ("embed_tokens", "lm_head")  # as targets, Unsloth trains these whole
_SAMPLERS = ("auto", "vllm", "transformers")
_SERVER = re.compile(r"https?://(?:[\w.-]{1,253}|\[[0-9a-fA-F:.]{2,45}\])(?::\d{1,5})?(?:/v1)?/?", re.ASCII)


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
    bits: Literal[4, 16, "auto"] = "auto"
    """4 quantises the frozen weights. 16 does not; a CPU then holds them in float32. "auto" takes 16 where they fit
    with room to sample, and otherwise 4."""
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
    sampler: str = "auto"
    """"transformers" samples without vLLM; with LoRA on a GPU, that is Unsloth's own generation. "auto" takes
    vLLM where Unsloth supports it for the model, its precision and the GPU, and otherwise says why not; "vllm" insists.
    A URL, such as "http://127.0.0.1:8000", samples from the vLLM server that `kit serve` starts."""
    sampler_timeout: Annotated[float, Field(gt=0, le=86_400)] = 180
    """Seconds that such a server may be down or silent. After that and three tries, the run is saved and stopped."""
    sampler_folder: Location | None = None
    """Where adapters are written for the server, which must see it at the same path. None: in the kit's cache."""
    chat_template: str | Path | None = None
    """A Jinja chat template, or a `Path` to one, in place of the model's."""
    processor_options: dict[str, Any] | None = None
    """Settings of a vision model's image processor, such as `{"do_image_splitting": False}`."""

    def __init__(self, name: Any = None, **fields: Any) -> None:
        super().__init__(name=name, **fields)

    @property
    def has_server(self) -> bool:
        return self.sampler not in _SAMPLERS

    @property
    def settled_bits(self) -> int:
        """For code that runs after the plan, which settles "auto"."""
        assert self.bits != "auto"
        return self.bits

    @field_validator("sampler", mode="before")
    @classmethod
    def _is_a_name_or_a_server(cls, value: Any) -> Any:
        """What was given is never quoted, since it may hold a key."""
        if value in _SAMPLERS or _is_server(value):
            return value
        raise UsageError(
            "model.sampler should be 'auto', 'vllm', 'transformers' or a URL such as http://127.0.0.1:8000, with no "
            "path, query or credentials. A server's key goes in the environment, as VLLM_API_KEY."
        )

    @model_validator(mode="after")
    def _full_tuning_is_possible(self) -> Self:
        if self.lora is None and self.bits == 4:
            raise UsageError("4-bit weights cannot be trained. With model.lora=None, set model.bits=16.")
        if self.lora is None and self.adapter:
            raise UsageError("model.adapter needs model.lora. For full tuning, start from a merged export.")
        return self


def _is_server(value: Any) -> bool:
    try:
        return isinstance(value, str) and bool(_SERVER.fullmatch(value)) and urlsplit(value).port != 0
    except ValueError:  # a port or an address that is out of range
        return False
