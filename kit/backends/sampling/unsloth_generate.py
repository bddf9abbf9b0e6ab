"""Sampling with Unsloth's own generation: its decoding kernels and CUDA graphs, behind transformers' `generate`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from unsloth.models import _decode_graphs

from kit.backends import memory
from kit.backends.policy import Policy
from kit.backends.sampling.tokens import Sequences
from kit.backends.tensors import core_of, padded
from kit.core.budget import Setup
from kit.core.protocols import Decoding, Request, Sample


class GenerateSampler:
    is_exact = False  # decoding and training use different kernels

    def __init__(self, policy: Policy, setup: Setup) -> None:
        self._policy, self._at_once = policy, setup.max_sequences

    def session(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def sample(self, requests: Sequence[Request], decoding: Decoding, seed: int) -> list[Sample]:
        policy = self._policy
        samples: list[Sample] = []
        generator = torch.Generator(policy.model.device).manual_seed(seed)
        singles = [request._replace(copies=1) for request in requests for _ in range(request.copies)]
        with memory.guarded("sampling"), _generating(policy.model) as core:
            for start in range(0, len(singles), self._at_once):
                wave = singles[start : start + self._at_once]
                sequences = Sequences(wave, decoding, policy, generator)
                self._generate(core, wave, sequences)
                samples += sequences.samples(after=samples)
            policy.memory.note()
        return samples

    def _generate(self, core: Any, wave: Sequence[Request], sequences: Sequences) -> None:
        """The kit draws each token and hands it to greedy decoding, which gives it the seed and the log-probability."""
        stop = min(self._policy.stop_ids)

        def draw(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            tokens = torch.full((len(wave),), stop, device=logits.device)
            if live := sequences.live:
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
