"""LoRA on a GPU, with Unsloth's kernels and its loss. One backend samples with Unsloth, the other with vLLM."""

import importlib.util
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kit.backends.backend import RESTART, Backend, is_patched_for_gpu, located
from kit.backends.loading import unsloth_loader, unsloth_tables
from kit.backends.sizing import estimates
from kit.backends.sizing.vllm_limits import LORA_RANKS, unfit_adapter
from kit.core.budget import Budget, Precision, Setup
from kit.core.protocols import Learner, Sampler
from kit.core.shape import Shape
from kit.recipe import GRPO, Model
from kit.rendering.chat_format import ChatFormat
from kit.support import hub
from kit.support.env_vars import STANDBY
from kit.support.errors import KitError
from kit.support.gpu import GPU

if TYPE_CHECKING:
    from kit.backends.loading.saved_adapter import SavedAdapterConfig
    from kit.backends.policy import Policy, Weights

_MOST_TOKENS_AT_ONCE = 16_384  # a GPU gains nothing from larger micro-batches
# vLLM's own list, which a plan needs where vLLM is not installed. A test compares the two.
NO_FLOAT16_IN_VLLM = frozenset({"gemma2", "gemma3", "gemma3_text", "glm4"})
# Unsloth builds the model that it trains out of vLLM's, and has no rule for these families' state-space layers.
_NOT_REBUILT_FROM_VLLM = frozenset(
    {"bamba", "falcon_h1", "falcon_mamba", "granitemoehybrid", "jamba", "mamba", "mamba2", "zamba", "zamba2"}
)

# vLLM cannot hand its memory back, so a process keeps its one engine and lends it to each run in turn.
_resident: dict[str, "Policy"] = {}


@dataclass(frozen=True)
class UnslothGpu(Backend):
    """Samples with Unsloth's own generation, and needs no vLLM."""

    gpu: GPU

    is_unsloth_gpu: ClassVar[bool] = True

    @property
    def precision(self) -> Precision:
        return "bfloat16" if self.gpu.has_bfloat16 else "float16"

    def refusal(self, model: Model, shape: Shape) -> str | None:
        repository = self.repository(model)
        if model.bits != 4 or shape.is_prequantised or "bnb-4bit" in repository.lower():
            return None
        if repository.lower().endswith("-bf16") and not Path(repository).is_dir():
            return "Unsloth never quantises a repository whose name ends in -bf16. Set model.bits=16, or name another"
        if "gpt_oss" in shape.model_types and not self.gpu.has_bfloat16:
            return (
                f"its fused experts would overflow in 4 bits on the {self.gpu.name}, which has no bfloat16. "
                "Name a repository that Unsloth has quantised, such as unsloth/gpt-oss-20b-unsloth-bnb-4bit"
            )
        return None

    def repository(self, model: Model) -> str:
        """Unsloth's mirror may have a corrected template, and needs no token where the original is gated."""
        return model.name if model.revision else unsloth_tables.mirror(model.name, model.settled_bits)

    def without_vllm(self) -> Backend:
        return UnslothGpu(self.gpu, self.world_size)

    def budget(self, model: Model, grpo: GRPO, shape: Shape, judges: float = 0) -> Budget:
        checkpointed = super().budget(model, grpo, shape, judges)
        return estimates.without_checkpointing(checkpointed, grpo, shape) or checkpointed

    def environment(self) -> dict[str, str]:
        return {"UNSLOTH_DISABLE_CPU_FALLBACK": "1"}

    def loader_options(self, model: Model, setup: Setup) -> dict[str, Any]:
        """A revision is one of the named repository, so no mirror may take its place."""
        options = {"fast_inference": False, "use_exact_model_name": bool(model.revision)}
        return options | ({"offload_embedding": True} if setup.offload_embedding else {})

    def start(self) -> None:
        was_imported = "unsloth" in sys.modules
        super().start()
        unsloth_loader.import_unsloth(self.environment())
        if not is_patched_for_gpu():
            fix = f"It was imported for a CPU earlier. {RESTART}" if was_imported else "Run: kit doctor"
            raise KitError(f"Unsloth did not patch TRL's GRPOTrainer. {fix}")

    def sampler(self, policy: "Policy", setup: Setup) -> Sampler:
        from kit.backends.sampling.unsloth_generate import GenerateSampler

        return GenerateSampler(policy, setup)

    def learner(self, policy: "Policy", grpo: GRPO, setup: Setup, reference: "Weights", folder: Path) -> Learner:
        from kit.backends.learning.shared_prompts import SharedPromptLearner, can_share_prompts
        from kit.backends.learning.unsloth_loss import UnslothLearner

        if can_share_prompts(policy, grpo, setup):
            return SharedPromptLearner(policy, grpo, setup, reference, folder)
        return UnslothLearner(policy, grpo, replace(setup, gradient_checkpointing=True), reference, folder)

    def _largest_micro_batch(self, grpo: GRPO) -> int:
        return max(min(grpo.completions_per_step, _MOST_TOKENS_AT_ONCE // grpo.context), 1)

    def _estimate(self, model: Model, grpo: GRPO, shape: Shape, micro_batch: int, judges: float) -> Budget:
        return estimates.with_generate(self, model, grpo, shape, micro_batch, judges)

    def _load_model(
        self, model: Model, grpo: GRPO, setup: Setup, device: Any, saved_config: "SavedAdapterConfig | None"
    ) -> tuple[Any, Any]:
        from kit.backends import memory

        memory.release()  # an earlier run's model may be waiting for the garbage collector
        has_vision = bool(hub.model_json(self.repository(model), "config.json", model.revision).get("vision_config"))
        setup = replace(setup, gradient_checkpointing=True)  # the learner switches it off, and back on if it must
        return unsloth_loader.load(model, grpo, setup, saved_config, has_vision, **self.loader_options(model, setup))


class UnslothVllm(UnslothGpu):
    """Samples with the vLLM engine that Unsloth attaches, which shares the model's weights."""

    sampler_name: ClassVar[str] = "vllm"

    def why_not(self, model: Model, shape: Shape) -> str | None:
        """Why the model must go without vLLM, as a clause; None if it need not."""
        assert model.lora
        types, name = set(shape.model_types), next(iter(shape.model_types), model.name)
        if model.revision:
            return "vLLM ignores model.revision"
        if model.trust_remote_code:
            return "Unsloth does not run a model's own code (model.trust_remote_code) under vLLM"
        lacks_tower = shape.has_vision and not types & unsloth_tables.vision_in_vllm()
        if lacks_tower or types & (unsloth_tables.without_vllm() | _NOT_REBUILT_FROM_VLLM):
            return f"Unsloth does not run {name} models under vLLM"
        if reason := unfit_adapter(model.lora, shape, model.bits == 4 or "bnb-4bit" in self.repository(model).lower()):
            return f"vLLM {reason}"
        if shape.experts > 1 and "nemotron_h" in types:
            return "vLLM does not serve LoRA on Nemotron-H's experts"
        if not self.gpu.has_bfloat16 and (types & NO_FLOAT16_IN_VLLM or unsloth_tables.needs_bfloat16(types)):
            return f"vLLM cannot run {name} models in float16, and the {self.gpu.name} has no bfloat16"
        missing = [module for module in ("vllm", "vllm_bnb_plugin") if importlib.util.find_spec(module) is None]
        if missing and self.gpu.is_here:
            return f"{missing[0]} is not installed (install grpo-kit with its [gpu] extra)"
        return None

    def environment(self) -> dict[str, str]:
        variables = super().environment()
        variables[STANDBY] = "1"
        variables["UNSLOTH_VLLM_STANDBY_UTIL_OVERRIDE"] = "1"  # or standby would replace the planned memory share
        # Or in 16 bits it samples from round(W + sBA), which loses most of a small update. Read at each use.
        variables["UNSLOTH_VLLM_MERGED_ROLLOUT"] = "0"
        # Its sampler raises on some GPUs, and never serves a request for log-probabilities. Unsloth overwrites vLLM's
        # own switch for it.
        variables["UNSLOTH_VLLM_NO_FLASHINFER"] = "1"
        return variables

    def loader_options(self, model: Model, setup: Setup) -> dict[str, Any]:
        assert model.lora
        return {
            "fast_inference": True,
            "max_lora_rank": min(rank for rank in LORA_RANKS if rank >= model.lora.rank),
            "gpu_memory_utilization": setup.memory_share,
            "max_num_seqs": setup.max_sequences,
            "max_num_batched_tokens": setup.max_batched_tokens,
        }

    def start(self) -> None:
        if "unsloth" in sys.modules and os.environ.get(STANDBY) != "1":
            raise KitError(
                f"Unsloth was imported before the kit could set it up for vLLM. {RESTART} Then leave that import "
                f"to the kit, or set {STANDBY}=1 before it."
            )
        super().start()

    def load(self, model: Model, grpo: GRPO, setup: Setup, chat: ChatFormat, like: Path | None = None) -> "Policy":
        def key(name: str) -> str:
            return repr((located(name), model.bits, model.lora, grpo.seed))

        if not _resident:
            policy = super().load(model, grpo, setup, chat, like)
            _resident[key(model.name)] = _resident[key(policy.repository)] = policy  # a run records the latter
        held = _resident.get(key(model.name))
        if not (held and _has_layers(held, model, like) and _context_of(held.model) >= grpo.context):
            raise KitError(
                f"This process already holds a vLLM engine for another model, LoRA or seed, or a shorter context. "
                f"{RESTART}"
            )
        return held.renewed(chat)

    def sampler(self, policy: "Policy", setup: Setup) -> Sampler:
        from kit.backends.sampling.vllm_engine import VllmSampler

        return VllmSampler(policy)

    def _estimate(self, model: Model, grpo: GRPO, shape: Shape, micro_batch: int, judges: float) -> Budget:
        return estimates.with_vllm(self, model, grpo, shape, micro_batch, judges)

    def _load_model(
        self, model: Model, grpo: GRPO, setup: Setup, device: Any, saved_config: "SavedAdapterConfig | None"
    ) -> tuple[Any, Any]:
        network, processing = super()._load_model(model, grpo, setup, device, saved_config)
        # Unsloth only prints a line when it goes without either.
        if not hasattr(network, "vllm_engine"):
            raise KitError(
                f"Unsloth loaded {model.name} without vLLM. Run `kit doctor`, or set model.sampler=transformers."
            )
        if (context := _context_of(network)) < grpo.context:
            raise KitError(
                f"vLLM's context was cut to {context} tokens, and the recipe needs {grpo.context}. Close other "
                "programs on the GPU, raise model.memory_share, or take a change from `kit plan`."
            )
        return network, processing


def _context_of(network: Any) -> int:
    return int(network.vllm_engine.llm_engine.model_config.max_model_len)


def _has_layers(policy: "Policy", model: Model, like: Path | None) -> bool:
    """One recipe can mean two sets of layers, since a run keeps those that it began with."""
    from kit.backends.loading.adapters import Layers, modules_adapted_in

    assert model.lora
    core = policy.model.get_base_model()
    wanted = policy.ranks.broadcast(Layers.saved_in(like) if like and policy.ranks.rank == 0 else None)
    return (wanted or Layers.chosen(core, model.lora.targets)).modules == modules_adapted_in(core)
