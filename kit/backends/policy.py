"""The model in training, with its tokenizer and copies of its trainable weights."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file

from kit.backends.distributed import TorchRanks
from kit.backends.export import saved_files
from kit.backends.image_inputs import ImageInputs
from kit.backends.loading import cpu_linear
from kit.backends.loading.lora_layers import has_vision
from kit.backends.loading.saved_adapter import FROZEN_FILE
from kit.backends.memory import PeakMeter, guarded, release
from kit.backends.tensors import core_of
from kit.rendering.chat_format import ChatFormat
from kit.rendering.vision import configured
from kit.support.errors import UsageError

Weights = list[torch.Tensor]
_UP = re.compile(r"\.lora_(embedding_)?B\b")


class Policy:
    def __init__(self, model: Any, processing: Any, chat: ChatFormat, ranks: TorchRanks) -> None:
        """`processing` is a multimodal model's processor, or else the tokenizer."""
        self.model, self.ranks = model, ranks
        self.processor = processing if isinstance(processing, transformers.ProcessorMixin) else None
        self.tokenizer = processing if self.processor is None else processing.tokenizer
        self._take(chat)
        self.memory = PeakMeter(ranks.device)
        self.repository: str = model.config.name_or_path
        self.has_adapter = isinstance(model, peft.PeftModel)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        ranks.broadcast_tensors(self.parameters)
        self.initial = self.copy_weights()
        _switch_off_dropout(model)
        if ranks.device.type == "cpu":
            cpu_linear.speed_up(model)

    def renewed(self, chat: ChatFormat) -> "Policy":
        """Back at its starting weights, for another run."""
        self.set_weights(self.initial)
        self.model.zero_grad()
        self._take(chat)
        return self

    def _take(self, chat: ChatFormat) -> None:
        self.chat = chat.with_backend(self.tokenizer.backend_tokenizer)
        vision = chat.vision if self.processor else None
        processor = configured(self.processor, vision.options) if vision else None
        self.images = ImageInputs(processor, core_of(self.model), self.chat.prompt_with)
        self.chat = replace(self.chat, vision=vision and replace(vision, encode=self.images.encode))

    @property
    def banned_ids(self) -> list[int]:
        """The tokens that stand for an image's or a sound's parts. In a completion they would have none behind them."""
        config, names = core_of(self.model).config, ("image_token_id", "video_token_id", "audio_token_id")
        ids = [getattr(config, name, None) for name in names if self.chat.vision]
        return [i for i in ids if i is not None and i < config.get_text_config().vocab_size]

    @property
    def stop_ids(self) -> set[int]:
        return {*self.chat.stop_ids, self.tokenizer.eos_token_id} - {None}

    def copy_weights(self) -> Weights:
        return [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]

    @torch.no_grad()
    def set_weights(self, weights: Weights) -> None:
        for parameter, value in zip(self.parameters, weights, strict=True):
            if parameter.shape == value.shape:
                parameter.copy_(value)
            else:  # a teacher's adapter, of another rank
                parameter.data = value.to(parameter, copy=True)

    @torch.no_grad()
    def perturb(self, spread: float) -> None:
        """Add seeded noise to the trainable weights that are still all 0, as half of a new adapter's are."""
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters:
            if not parameter.any():
                parameter.copy_(spread * torch.randn(parameter.shape, generator=generator))

    @contextlib.contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        """Be another model for a while. A second adapter would not do: Unsloth sends them all to vLLM."""
        current = self.copy_weights()
        try:
            self.set_weights(weights)
            yield
        finally:
            self.set_weights(current)

    def adapter_in(self, folder: Path) -> Weights:
        """Another adapter for this base, for `using`. It may have any rank and alpha, and adapt fewer layers."""
        saved = load_file(folder / "adapter_model.safetensors")
        theirs, ours = json.loads((folder / "adapter_config.json").read_bytes()), self.model.peft_config["default"]
        scale = theirs["lora_alpha"] / theirs["r"] / (ours.lora_alpha / ours.r)
        own = peft.get_peft_model_state_dict(self.model, save_embedding_layers=False)
        if unknown := saved.keys() - own.keys():
            raise UsageError(
                f"The adapter in {folder} has {min(unknown)}, which this run does not adapt. Give model.lora its "
                "targets, or merge it with `kit export --format merged` and name that folder."
            )
        by_address = {
            own[name].data_ptr(): value * scale if _UP.search(name) else value for name, value in saved.items()
        }
        return [by_address.get(p.data_ptr(), unused) for p, unused in zip(self.parameters, self.initial, strict=True)]

    def has_shapes_of(self, weights: Weights) -> bool:
        return all(ours.shape == theirs.shape for ours, theirs in zip(self.parameters, weights, strict=True))

    def park(self) -> None:
        """Move the weights to RAM, for a model that is only read, and only while `visiting`."""
        for parameter in self.model.parameters():
            parameter.data = parameter.data.cpu()
        release()

    @contextlib.contextmanager
    def visiting(self) -> Iterator[None]:
        """Copy a parked model to its device for a while. Nothing changes it, so nothing is copied back."""
        parked = [(parameter, parameter.data) for parameter in self.model.parameters()]
        try:
            with guarded("moving the teacher to the GPU"):
                for parameter, data in parked:
                    parameter.data = data.to(self.ranks.device)
            yield
        finally:
            for parameter, data in parked:
                parameter.data = data
            release()

    def as_reference(self, weights: Weights) -> contextlib.AbstractContextManager[None]:
        is_base = self.has_adapter and weights is self.initial
        return self.model.disable_adapter() if is_base else self.using(weights)

    def save(self, folder: Path) -> None:
        if self.has_adapter:
            self.model.save_pretrained(folder, save_embedding_layers=False)
        else:
            self.model.save_pretrained(folder)
            frozen = [name for name, parameter in self.model.named_parameters() if not parameter.requires_grad]
            if frozen and has_vision(self.model.config):
                (folder / FROZEN_FILE).write_text(json.dumps(frozen, indent=2) + "\n")
        base = core_of(self.model).generation_config.to_dict()
        stop_ids = dict.fromkeys([*self.chat.stop_ids, *self.stop_ids])  # the chat template's own stays first
        saved_files.finish(folder, saved_files.generation_config(base, stop_ids, self.chat.is_encoder_decoder))

    def load(self, folder: Path) -> None:
        """Take the weights in a folder. Only rank 0 needs to see it."""
        if self.ranks.rank == 0 and self.has_adapter:
            self._load_adapter(folder)
        elif self.ranks.rank == 0:
            self._load_whole(folder)
        self.ranks.broadcast_tensors(self.parameters)

    def _load_adapter(self, folder: Path) -> None:
        saved = load_file(folder / "adapter_model.safetensors")
        ours = peft.get_peft_model_state_dict(self.model, save_embedding_layers=False)
        if {name: value.shape for name, value in saved.items()} != {name: value.shape for name, value in ours.items()}:
            raise UsageError(
                f"The adapter in {folder} does not fit {self.repository} with this LoRA. "
                "Set model.name and model.lora to what it was trained with."
            )
        peft.set_peft_model_state_dict(self.model, saved)

    def _load_whole(self, folder: Path) -> None:
        saved = type(self.model).from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
        self.model.load_state_dict(saved.state_dict())


def _switch_off_dropout(model: Any) -> None:
    """The policy that is updated must be the one that sampled."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and name.endswith(("dropout", "layerdrop")):
                setattr(module, name, 0.0)
