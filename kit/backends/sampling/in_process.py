"""Sampling in this process, on transformers' cache: each prompt is read once, and finished rows leave."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight

from kit.backends.image_inputs import ImageInputs
from kit.backends.loading.cpu_linear import FixedLinear
from kit.backends.policy import Policy
from kit.backends.sampling.batching import Pending, alike, waves
from kit.backends.sampling.kv_cache import grouped_attention, make_room
from kit.backends.sampling.on_device import DeviceSampler
from kit.backends.sampling.tokens import Sequences
from kit.backends.sizing.estimates import MOST_MERGED_WEIGHTS
from kit.backends.tensors import core_of, decoder_start, padded
from kit.core.budget import Setup
from kit.core.protocols import Request


class InProcessSampler(DeviceSampler):
    def __init__(self, policy: Policy, setup: Setup) -> None:
        super().__init__(policy)
        self._setup, self._core = setup, core_of(policy.model)
        self.is_exact = setup.precision == "float32"  # in 16 bits, a cache and a whole pass round differently

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        self._is_merged = False
        with _evaluating(self._core), grouped_attention(self._core), super().session():
            yield

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        device = self._core.device
        with (
            super()._computing(),
            torch.no_grad(),
            torch.autocast(device.type, torch.bfloat16, enabled=self._setup.precision == "bfloat16"),
        ):
            yield

    def _decode(self, batch: list[Pending]) -> Iterator[None]:
        for wave in waves(alike(batch), self._setup.max_sequences):
            if not self._is_merged:  # only now is it known for how many rows to lay the weights out
                self._held.enter_context(_merged(self._core, len(wave)))
                self._is_merged = True
            yield from self._decode_wave(wave)
            yield

    def _decode_wave(self, wave: list[Pending]) -> Iterator[None]:
        core, runs, sequences = self._core, alike(wave), Sequences(wave, self._policy)
        can_pause = not core.config.is_encoder_decoder  # whose requests' tokens all go to the encoder
        if can_pause and self._is_paused:
            return sequences.pause()
        requests = [run[0].request for run in runs]
        state: _EncoderDecoder | _DecoderOnly
        if core.config.is_encoder_decoder:
            state = _EncoderDecoder(core, [request.token_ids for request in requests])
        else:
            state = _DecoderOnly(core, self._policy.images, requests)
        owners = torch.tensor([i for i, run in enumerate(runs) for _ in run], device=core.device)
        state.keep(owners)
        logits = state.logits[owners]
        while True:
            in_batch = sequences.live
            self.iterations += 1
            tokens = sequences.extend(logits)
            if not sequences.live:
                break
            yield
            if can_pause and self._is_paused:
                break
            if len(sequences.live) < len(in_batch):
                going = tokens.new_tensor([in_batch.index(row) for row in sequences.live])
                state.keep(going)
                tokens = tokens[going]
            logits = state.advance(tokens)
        self._policy.memory.note()
        return sequences.pause()


class _DecoderOnly:
    def __init__(self, core: Any, images: ImageInputs, requests: Sequence[Request]) -> None:
        self._core = core
        ids, self._mask = padded([request.token_ids for request in requests], core.device, left=True)
        files = [request.images for request in requests]
        seen, self._cache = images.of(files, ids), None
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)
        self._next = self._mask.sum(1, keepdim=True)
        if seen and hasattr(core.base_model, "get_rope_index"):  # Qwen places an image's tokens by row and column
            positions, shifts = core.base_model.get_rope_index(ids, attention_mask=self._mask, **seen)
            self._next = self._next + shifts
        with images.encoded_once(files):
            self.logits = self._forward(ids, positions, **seen)
        make_room(self._cache)

    def keep(self, rows: torch.Tensor) -> None:
        assert self._cache
        self._cache.reorder_cache(rows)
        self._mask, self._next = self._mask[rows], self._next[rows]

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        positions, self._next = self._next, self._next + 1
        return self._forward(tokens[:, None], positions)

    def _forward(self, ids: torch.Tensor, positions: torch.Tensor, **seen: torch.Tensor) -> torch.Tensor:
        output = self._core(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=positions,
            past_key_values=self._cache,
            use_cache=True,
            logits_to_keep=1,
            **seen,
        )
        self._cache = output.past_key_values
        return output.logits[:, -1]


class _EncoderDecoder:
    def __init__(self, core: Any, prompts: Sequence[list[int]]) -> None:
        self._core = core
        ids, self._mask = padded(prompts, core.device)
        self._encoded = core.get_encoder()(input_ids=ids, attention_mask=self._mask).last_hidden_state
        self._cache = None
        self.logits = self._forward(ids.new_tensor([decoder_start(core)] * len(prompts)))

    def keep(self, rows: torch.Tensor) -> None:
        assert self._cache
        self._cache.reorder_cache(rows)
        self._mask, self._encoded = self._mask[rows], self._encoded[rows]

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._forward(tokens[:, None])

    def _forward(self, ids: torch.Tensor) -> torch.Tensor:
        output = self._core(
            encoder_outputs=(self._encoded,),
            attention_mask=self._mask,
            decoder_input_ids=ids,
            past_key_values=self._cache,
            use_cache=True,
        )
        self._cache = output.past_key_values
        return output.logits[:, -1]


@contextlib.contextmanager
def _evaluating(core: Any) -> Iterator[None]:
    was_training = core.training
    core.eval()
    try:
        yield
    finally:
        core.train(was_training)


@contextlib.contextmanager
def _merged(core: Any, rows: int) -> Iterator[None]:
    """Stand a merged copy in for each adapted layer. Merging in place and undoing it would drift the base.

    Not under autocast, which would round the copy to bfloat16, and most of a small update away with it.
    """
    adapted = [
        (parent, name, layer)
        for parent in core.modules()
        for name, layer in parent.named_children()
        if isinstance(layer, LoraLayer) and isinstance(layer.base_layer, torch.nn.Linear) and not layer.disable_adapters
    ]
    size = sum(layer.in_features * layer.out_features for _, _, layer in adapted)
    if size > MOST_MERGED_WEIGHTS or torch.is_autocast_enabled(core.device.type):
        adapted = []
    try:
        for parent, name, layer in adapted:
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            base = dequantize_module_weight(layer.base_layer).to(up.dtype)
            merged = torch.addmm(base, up, down, alpha=layer.scaling["default"])
            setattr(parent, name, FixedLinear(merged, layer.base_layer.bias, rows))
        yield
    finally:
        for parent, name, layer in adapted:
            setattr(parent, name, layer)
