"""LoRA with its sampling on a vLLM server. The trainer is Unsloth's without vLLM, on a GPU or a CPU."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kit.backends.backend import Backend
from kit.backends.plain import UnslothCpu
from kit.backends.sizing.estimates import steps_per_sample
from kit.backends.sizing.vllm_limits import unfit_adapter
from kit.backends.unsloth_gpu import UnslothGpu
from kit.core.budget import Budget, Setup
from kit.core.protocols import Sampler
from kit.core.shape import Shape
from kit.recipe import GRPO, Model
from kit.rendering.chat_format import ChatFormat
from kit.support.errors import UsageError

if TYPE_CHECKING:
    from kit.backends.policy import Policy

NO_IMAGES = "A vLLM server is sent token ids alone, so it cannot sample prompts with images. Set model.sampler=auto."
MOST_SEQUENCES = 256
"""How many `kit serve` decodes at once."""


@dataclass(frozen=True)
class Served(Backend):
    model: Model = field(kw_only=True)

    @property
    def sampler_name(self) -> str:  # type: ignore[override]
        return self.model.sampler

    def refusal(self, model: Model, shape: Shape) -> str | None:
        if reason := _why_not(model, shape):
            return f"model.sampler is a vLLM server, which {reason}. Set model.sampler=auto"
        return super().refusal(model, shape)

    def budget(self, model: Model, grpo: GRPO, shape: Shape, judges: float = 0) -> Budget:
        """The trainer's alone, which keeps no KV cache."""
        own = super().budget(model, grpo, shape, judges)
        steps = steps_per_sample(grpo, MOST_SEQUENCES // grpo.completions_per_step)
        return replace(
            own,
            setup=replace(own.setup, steps_per_sample=steps, max_sequences=MOST_SEQUENCES),
            kv_cache=0,
            kv_tokens=0,
            group_tokens=0,
            sampling_peak=own.weights + own.training_state + own.optimiser + own.other,
        )

    def load(self, model: Model, grpo: GRPO, setup: Setup, chat: ChatFormat, like: Path | None = None) -> "Policy":
        from kit.backends.sampling.vllm_client import Client

        context = Client(model.sampler, model.sampler_timeout).first_contact().context  # before the weights download
        if context < grpo.context:
            raise UsageError(
                f"The server at {model.sampler} has a context of {context:,} tokens, and the recipe needs "
                f"{grpo.context:,}. Start it with this recipe: kit serve RECIPE"
            )
        return super().load(model, grpo, setup, chat, like)

    def sampler(self, policy: "Policy", setup: Setup) -> Sampler:
        from kit.backends.sampling.vllm_server import ServerSampler

        return ServerSampler(policy, self.model, setup.precision)


@dataclass(frozen=True)
class ServedGpu(Served, UnslothGpu):
    pass


@dataclass(frozen=True)
class ServedCpu(Served, UnslothCpu):
    def without_vllm(self) -> Backend:
        return UnslothCpu(None, self.world_size)


def _why_not(model: Model, shape: Shape) -> str | None:
    if model.lora is None:
        return "takes new adapters but not the new weights of full tuning"
    if shape.encoder_layers:
        return "runs no encoder-decoder model"
    return unfit_adapter(model.lora, shape, model.bits == 4 or shape.is_stored_in_4_bits)
