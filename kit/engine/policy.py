"""The model in training, with its tokenizer, its sampler, and copies of its trainable weights."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file

from kit.data.chat import ChatFormat
from kit.engine import cpu_linear, memory, ranks
from kit.engine.logprobs import LogProbs
from kit.engine.sampling import Decoding, InProcessSampler, Sample
from kit.engine.setup import Setup
from kit.engine.vllm_sampling import VllmSampler
from kit.support.errors import KitError, UsageError

Weights = list[torch.Tensor]


class Policy:
    def __init__(self, network: Any, tokenizer: Any, chat: ChatFormat, setup: Setup) -> None:
        self.network, self.tokenizer = network, tokenizer
        self.has_adapter = isinstance(network, peft.PeftModel)
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.repository: str = network.config.name_or_path
        self.initial = self.copy_weights()
        self._adopt(setup, chat)
        _switch_off_dropout(network)
        if setup.card is None:
            cpu_linear.speed_up(network)
        self.log_probs = None if setup.uses_vllm else LogProbs(network)
        self._sampler = VllmSampler(network) if setup.uses_vllm else InProcessSampler(network, setup.precision)

    def renewed(self, setup: Setup, chat: ChatFormat) -> "Policy":
        self.set_weights(self.initial)
        self.network.zero_grad()
        self._adopt(setup, chat)
        return self

    @property
    def sampling_peak_gib(self) -> float:
        return self._sampler.peak_gib

    def sample(self, prompts: Sequence[list[int]], count: int, decoding: Decoding, seed: int) -> list[Sample]:
        """`count` completions of each prompt, one prompt's after another."""
        with memory.guarded("sampling"):
            return self._sampler(prompts, count, decoding, self.stop_ids, seed) if prompts else []

    def copy_weights(self) -> Weights:
        return [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]

    @torch.no_grad()
    def set_weights(self, weights: Weights) -> None:
        for parameter, value in zip(self.parameters, weights, strict=True):
            parameter.copy_(value)

    @contextlib.contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        """Be another model for a while. A second adapter would not do: Unsloth sends them all to vLLM."""
        current = self.copy_weights()
        try:
            self.set_weights(weights)
            yield
        finally:
            self.set_weights(current)

    def as_reference(self, weights: Weights) -> contextlib.AbstractContextManager[None]:
        is_base = self.has_adapter and weights is self.initial
        return self.network.disable_adapter() if is_base else self.using(weights)

    def save(self, folder: Path) -> None:
        self.network.save_pretrained(folder, **({"save_embedding_layers": False} if self.has_adapter else {}))

    def load(self, folder: Path | None) -> None:
        """Take the weights in a folder. Only the first process needs to see it."""
        if ranks.index() == 0:
            assert folder
            (self._load_adapter if self.has_adapter else self._load_whole)(folder)
        ranks.copy_from_first(self.parameters)

    def _load_adapter(self, folder: Path) -> None:
        saved = load_file(folder / "adapter_model.safetensors")
        ours = peft.get_peft_model_state_dict(self.network, save_embedding_layers=False)
        if {name: value.shape for name, value in saved.items()} != {name: value.shape for name, value in ours.items()}:
            raise UsageError(
                f"The adapter in {folder} does not fit {self.repository} with this LoRA. "
                "Set model.name and model.lora to what it was trained with."
            )
        peft.set_peft_model_state_dict(self.network, saved)

    def _load_whole(self, folder: Path) -> None:
        saved = type(self.network).from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
        self.network.load_state_dict(saved.state_dict())

    def _adopt(self, setup: Setup, chat: ChatFormat) -> None:
        self.setup = setup
        self.chat = chat = chat.with_backend(self.tokenizer.backend_tokenizer)
        self.stop_ids = {*chat.stop_ids, self.tokenizer.eos_token_id} - {None}
        if setup.uses_vllm:
            if self.tokenizer.pad_token_id in (None, *self.stop_ids):
                self.tokenizer.pad_token = _spare_token(chat, self.stop_ids)
            self.stop_ids.add(self.tokenizer.pad_token_id)


def _spare_token(chat: ChatFormat, stop_ids: set[int]) -> str:
    """Unsloth's loss finds padding by its id. Were that an end of turn, it would vanish from every prompt."""
    in_use = chat.template + "".join(map(str, chat.variables.values()))
    for token_id, token in sorted(chat.added_tokens.items(), reverse=True):
        if token.special and token_id not in stop_ids and token.content not in in_use:
            return token.content
    raise KitError("The tokenizer has no token to pad with but its end of turn. Give it a pad_token of its own.")


def _switch_off_dropout(network: Any) -> None:
    """The policy that is updated must be the one that sampled."""
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and name.endswith(("dropout", "layerdrop")):
                setattr(module, name, 0.0)
