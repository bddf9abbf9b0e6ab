"""The backends that run transformers' own model classes, with TRL's loss and the in-process sampler."""

from typing import TYPE_CHECKING, Any

from kit.backends.backend import RESTART, Backend, is_patched_for_gpu
from kit.backends.loading import unsloth_loader
from kit.backends.sizing import estimates
from kit.core.budget import Budget, Precision, Setup
from kit.core.shape import Shape
from kit.recipe import GRPO, Model
from kit.support.errors import KitError

if TYPE_CHECKING:
    from kit.backends.loading.saved_adapter import SavedAdapterConfig

_COMPLETION_TOKENS = 512  # attention over one prefix tree is quadratic, so larger ones are slower


class Transformers(Backend):
    """The plain backend, on a GPU or a CPU, for full tuning and encoder-decoder models, which Unsloth lacks."""

    @property
    def precision(self) -> Precision:
        return "bfloat16" if self.gpu and self.gpu.has_bfloat16 else "float32"  # T5 overflows in float16

    def refusal(self, model: Model, shape: Shape) -> str | None:
        if shape.encoder_layers and model.bits == 4:
            return "Unsloth's 4-bit loader takes no encoder-decoder model. Set model.bits=16"
        if model.lora is None and shape.is_prequantised:
            return "it is quantised, so it cannot be tuned in full. Name the unquantised repository"
        return None

    def start(self) -> None:
        if is_patched_for_gpu():
            raise KitError(
                f"This run needs plain transformers, which Unsloth has patched in this process. {RESTART} "
                "If the recipe imports Unsloth, take that line out."
            )
        super().start()

    def _largest_micro_batch(self, grpo: GRPO) -> int:
        """Whole groups, where they are short enough, so that each prompt is computed once."""
        groups = max(_COMPLETION_TOKENS // (grpo.group_size * grpo.max_new_tokens), 1)
        by_length = max(8 * _COMPLETION_TOKENS // grpo.max_new_tokens, 1)
        return min(grpo.completions_per_step, groups * grpo.group_size, by_length)

    def _estimate(self, model: Model, grpo: GRPO, shape: Shape, micro_batch: int, judges: float) -> Budget:
        return estimates.in_process(self, model, grpo, shape, micro_batch, judges)

    def _load_model(
        self, model: Model, grpo: GRPO, setup: Setup, device: Any, saved_config: "SavedAdapterConfig | None"
    ) -> tuple[Any, Any]:
        from kit.backends.loading import plain_loader

        return plain_loader.load(model, grpo, device, saved_config)


class UnslothCpu(Transformers):
    """LoRA on a CPU. Unsloth quantises the model and attaches the adapter, but has no kernels to put in."""

    def start(self) -> None:
        super().start()
        unsloth_loader.import_unsloth({"UNSLOTH_FORCE_CPU": "1"})

    def _load_model(
        self, model: Model, grpo: GRPO, setup: Setup, device: Any, saved_config: "SavedAdapterConfig | None"
    ) -> tuple[Any, Any]:
        from kit.backends.loading import plain_loader

        if plain_loader.is_multimodal(model, saved_config):  # Unsloth's CPU loader takes language models alone
            return super()._load_model(model, grpo, setup, device, saved_config)
        return unsloth_loader.load(model, grpo, setup, saved_config)
