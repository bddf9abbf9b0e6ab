"""Sampling with the vLLM engine that Unsloth attaches, which shares the model's weights."""

import dataclasses
import math
import tempfile
from collections.abc import Collection, Sequence
from typing import Any

from kit.engine import memory, ranks
from kit.engine.sampling import Decoding, Sample


class VllmSampler:
    def __init__(self, network: Any) -> None:
        self.peak_gib = 0.0
        self._network = network
        self._scratch = tempfile.TemporaryDirectory()  # load_lora writes the adapter's config somewhere

    def __call__(
        self, prompts: Sequence[list[int]], count: int, decoding: Decoding, stop_ids: Collection[int], seed: int
    ) -> list[Sample]:
        """`seed` goes unused: the engine has its own, and seeding each request takes vLLM's slow sampler."""
        from vllm import SamplingParams

        settings = dataclasses.asdict(decoding)
        settings["max_tokens"] = settings.pop("max_new_tokens")
        parameters = SamplingParams(**settings, stop_token_ids=sorted(stop_ids), logprobs=0, detokenize=False)
        engine = self._network.vllm_engine
        stands_by = engine.llm_engine.model_config.enable_sleep_mode
        if stands_by:
            engine.wake_up()
        outputs = engine.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts for _ in range(count)],
            sampling_params=parameters,
            use_tqdm=False,
            # Without this request vLLM samples from the base model, and says nothing.
            lora_request=self._network.load_lora(self._scratch.name, load_tensors=True),
        )
        self.peak_gib = memory.peak_gib(ranks.device())
        if stands_by:
            engine.sleep(level=2)  # as TRL does; Unsloth's allocator keeps the shared weights
        return [_sample(output.outputs[0]) for output in outputs]


def _sample(output: Any) -> Sample:
    log_probs = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
    return Sample(list(output.token_ids), [value if math.isfinite(value) else 0.0 for value in log_probs])
