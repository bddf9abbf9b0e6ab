"""What every backend does. The plan chooses one, and no other code asks which it is."""

import math
import os
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kit.core.budget import ROOMY, Budget, Precision, Setup
from kit.core.protocols import Learner, Sampler
from kit.core.shape import Shape
from kit.recipe import GRPO, Model
from kit.rendering.chat_format import ChatFormat
from kit.support import hub
from kit.support.env_vars import library_defaults
from kit.support.errors import KitError
from kit.support.gpu import GPU, USE_CPU

if TYPE_CHECKING:
    from kit.backends.loading.saved_adapter import SavedAdapterConfig
    from kit.backends.policy import Policy, Weights

RESTART = "Restart the notebook's kernel (in Colab, from the Runtime menu), or use a new process."


@dataclass(frozen=True)
class Backend(ABC):
    gpu: GPU | None
    world_size: int = 1
    """How many processes train, each on a device like this one."""

    sampler_name: ClassVar[str] = "transformers"
    """As `model.sampler` spells it."""
    is_unsloth_gpu: ClassVar[bool] = False
    """Whether it loads Unsloth's mirrors, and holds unquantised weights in 16 bits."""

    # Before any download.

    @property
    @abstractmethod
    def precision(self) -> Precision: ...

    def refusal(self, model: Model, shape: Shape) -> str | None:
        """Why it cannot train this model on this device, as a clause; None if it can."""
        return None

    def repository(self, model: Model) -> str:
        """The repository that this backend loads for the model's name."""
        return model.name

    def without_vllm(self) -> "Backend":
        """The backend for a second model in this process, or for weights that vLLM cannot take."""
        return self

    def optimizer(self, grpo: GRPO) -> str:
        if self.gpu:
            return grpo.optim or "adamw_8bit"
        if grpo.optim and not any(word in grpo.optim for word in ("8bit", "paged", "bnb")):
            return grpo.optim
        return "adamw_torch_fused"

    def budget(self, model: Model, grpo: GRPO, shape: Shape, judges: float = 0) -> Budget:
        """`judges` is the memory, in bytes, of the reward models that share the device."""
        if grpo.micro_batch:
            return self._estimate(model, grpo, shape, grpo.micro_batch, judges)
        size = self._largest_micro_batch(grpo)
        while True:
            budget = self._estimate(model, grpo, shape, size, judges)
            if size == 1 or budget.update_peak <= ROOMY * budget.capacity:
                return budget
            size = math.ceil(size / 2)

    # Opening the model.

    def start(self) -> None:
        """Import the training stack, in the order and with the environment that it needs."""
        os.environ.update(library_defaults())
        if self.gpu is None:
            # oneDNN and torch each keep a kernel for every shape, and a batch's shapes seldom come twice.
            for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
                os.environ.setdefault(capacity, "128")
            return
        import torch

        if not torch.cuda.is_available():
            raise KitError(
                f"There is a {self.gpu.name} (driver {self.gpu.driver}), but torch {torch.__version__} cannot "
                f"use it. `kit doctor` says why. {USE_CPU}"
            )

    def load(self, model: Model, grpo: GRPO, setup: Setup, chat: ChatFormat, like: Path | None = None) -> "Policy":
        """The policy at its starting weights. With `like`, a folder of weights, it trains the layers that those did."""
        self.start()

        from kit.backends import distributed, memory
        from kit.backends.loading.saved_adapter import SavedAdapterConfig
        from kit.backends.policy import Policy

        ranks = distributed.join(on_gpu=self.gpu is not None)
        try:
            saved_config = ranks.broadcast(SavedAdapterConfig.read(like) if like and ranks.rank == 0 else None)
            with memory.guarded("loading the model"):
                network, processing = self._load_model(model, grpo, setup, ranks.device, saved_config)
        except KitError:
            raise
        except Exception as error:
            raise hub.explain(error, "model", model.name) from error
        return Policy(network, processing, chat, ranks)

    def sampler(self, policy: "Policy", setup: Setup) -> Sampler:
        from kit.backends.sampling.in_process import InProcessSampler

        return InProcessSampler(policy, setup)

    def learner(self, policy: "Policy", grpo: GRPO, setup: Setup, reference: "Weights", folder: Path) -> Learner:
        """`reference` is the KL reference, and `folder` is where `grpo.report_to` may write."""
        from kit.backends.learning.trl_loss import TrlLearner

        return TrlLearner(policy, grpo, setup, reference, folder)

    @abstractmethod
    def _largest_micro_batch(self, grpo: GRPO) -> int: ...

    @abstractmethod
    def _estimate(self, model: Model, grpo: GRPO, shape: Shape, micro_batch: int, judges: float) -> Budget: ...

    @abstractmethod
    def _load_model(
        self, model: Model, grpo: GRPO, setup: Setup, device: Any, saved_config: "SavedAdapterConfig | None"
    ) -> tuple[Any, Any]:
        """The network, with its adapter if it has one; and its processor if it has one, or else its tokenizer."""


def is_patched_for_gpu() -> bool:
    """Whether Unsloth has put its own trainer and model classes in place, which cannot be undone."""
    if "unsloth" not in sys.modules:
        return False
    import trl

    return trl.GRPOTrainer.__name__ == "UnslothGRPOTrainer"


def located(name: str) -> str:
    """The adapter records this name, so a folder's must not depend on where the command ran."""
    return str(Path(name).resolve()) if Path(name).exists() else name
