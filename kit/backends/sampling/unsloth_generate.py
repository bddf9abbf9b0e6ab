"""Sampling with Unsloth's own generation: its decoding kernels and CUDA graphs, behind transformers' `generate`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from unsloth.models import _decode_graphs

from kit.backends.policy import Policy
from kit.backends.sampling.batching import Pending, waves
from kit.backends.sampling.on_device import DeviceSampler
from kit.backends.sampling.tokens import Sequences
from kit.backends.tensors import core_of, padded
from kit.core.budget import Setup
from kit.core.protocols import Request


class GenerateSampler(DeviceSampler):
    is_exact = False  # decoding and training use different kernels

    def __init__(self, policy: Policy, setup: Setup) -> None:
        super().__init__(policy)
        self._at_once = setup.max_sequences

    def _decode(self, batch: list[Pending]) -> Iterator[None]:
        """`generate` cannot be paused, so the whole batch is one piece of work. Its samples still leave as they end."""
        with _generating(self._policy.model) as core:
            for wave in waves([[pending] for pending in batch], self._at_once):
                self._generate(core, [pending.request for pending in wave], Sequences(wave, self._policy))
            self._policy.memory.note()
        yield

    def _generate(self, core: Any, wave: Sequence[Request], sequences: Sequences) -> None:
        """The kit draws each token and hands it to greedy decoding, which gives it the seed and the log-probability."""
        stop = min(self._policy.stop_ids)

        def draw(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            tokens = torch.full((len(wave),), stop, device=logits.device)
            if live := sequences.live:
                self.iterations += 1
                tokens[live] = sequences.extend(logits[live])
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

        ids, mask = padded([request.token_ids for request in wave], core.device, left=True, value=stop)
        core.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=max(request.max_tokens for request in wave),
            do_sample=False,
            use_cache=True,
            logits_processor=transformers.LogitsProcessorList([draw]),
            eos_token_id=sorted(self._policy.stop_ids),
            pad_token_id=stop,
            **self._policy.images.of([request.images for request in wave], ids),
        )


@contextlib.contextmanager
def _generating(model: Any) -> Iterator[Any]:
    """As Unsloth sets a model up for TRL's sampling, and without the model's own generation_config.json: a
    repetition penalty there, as Qwen has, would change what is sampled without a word."""
    core = core_of(model)
    shipped, core.generation_config = core.generation_config, transformers.GenerationConfig()
    model.for_inference()
    try:
        with _decode_graphs.rl_generation():
            yield core
    finally:
        core.generation_config = shipped
        _decode_graphs.release_for_training(model)
