"""Sampling with the vLLM engine that Unsloth attaches, which shares the model's weights."""

import contextlib
import math
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams

from kit.backends import memory
from kit.backends.policy import Policy
from kit.core.protocols import Decoding, Request, Sample
from kit.rendering import image_files
from kit.rendering.stop_strings import StopStrings
from kit.support.errors import UsageError


class VllmSampler:
    is_exact = False  # vLLM's kernels give slightly other numbers

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._scratch = tempfile.TemporaryDirectory()  # load_lora writes the adapter's config somewhere
        self._adapter: Any = None
        """The open session's."""

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """One waking and one copy of the adapter, so that the prefix cache keeps each episode's history."""
        if self._adapter is not None:
            yield
            return
        model = self._policy.model
        with contextlib.ExitStack() as held:
            with memory.guarded("sampling"):
                held.enter_context(_awake(model.vllm_engine))
                self._adapter = model.load_lora(self._scratch.name, load_tensors=True)
            held.callback(setattr, self, "_adapter", None)
            yield

    def sample(self, requests: Sequence[Request], decoding: Decoding, seed: int) -> list[Sample]:
        policy, model = self._policy, self._policy.model
        context = model.vllm_engine.llm_engine.model_config.max_model_len
        if (longest := max(len(request.token_ids) for request in requests)) >= context:
            raise UsageError(f"That is {longest} tokens, and this run's context is {context}. Shorten it.")
        singles = [request for request in requests for _ in range(request.copies)]
        with (
            self.session(),
            memory.guarded("sampling"),
            _seeded(seed, model.device),
            _counting_steps(model.vllm_engine.llm_engine) as steps,
        ):
            outputs = model.vllm_engine.generate(
                [prompt for request in requests for prompt in [self._prompt(request)] * request.copies],
                sampling_params=[self._parameters(request, decoding) for request in singles],
                use_tqdm=False,
                lora_request=self._adapter,  # without it vLLM samples from the base model, and says nothing
            )
            policy.memory.note()
        if any(list(out.prompt_token_ids) != request.token_ids for out, request in zip(outputs, singles, strict=True)):
            raise UsageError(
                "vLLM gave an image other tokens than the model's processor does. Set model.sampler=transformers."
            )
        strings = StopStrings(decoding.stop, policy.chat) if decoding.stop else None
        return [self._sample_of(output.outputs[0], strings, len(steps)) for output in outputs]

    def _prompt(self, request: Request) -> dict[str, Any]:
        if not (request.images and (vision := self._policy.chat.vision)):
            return {"prompt_token_ids": request.token_ids}
        return {
            "prompt_token_ids": list(request.bare_ids),
            "multi_modal_data": {"image": list(map(image_files.load, request.images))},
            "mm_processor_kwargs": dict(vision.options),
        }

    def _parameters(self, request: Request, decoding: Decoding) -> SamplingParams:
        return SamplingParams(
            max_tokens=request.max_tokens,
            temperature=decoding.temperature,
            top_p=decoding.top_p,
            top_k=decoding.top_k,
            min_p=decoding.min_p,
            repetition_penalty=decoding.repetition_penalty,
            stop_token_ids=sorted(self._policy.stop_ids),
            logit_bias=dict.fromkeys(self._policy.banned_ids, -100.0) or None,
            logprobs=0,
            stop=list(decoding.stop),
            detokenize=bool(decoding.stop),
            # A stop string may hold markers, such as [/THINK].
            skip_special_tokens=False,
            spaces_between_special_tokens=False,
        )

    def _sample_of(self, output: Any, strings: StopStrings | None, iterations: int) -> Sample:
        ids = list(output.token_ids)
        log_probs = [entry[token].logprob for token, entry in zip(ids, output.logprobs, strict=True)]
        finite = [value if math.isfinite(value) else 0.0 for value in log_probs]
        # vLLM stops late when the token that completes a string also begins a character.
        end = strings.end_of(ids) if strings else None
        return Sample(ids[:end], finite[:end], end is not None or ids[-1] in self._policy.stop_ids, iterations)


@contextlib.contextmanager
def _awake(engine: Any) -> Iterator[None]:
    core = engine.llm_engine
    stands_by = core.model_config.enable_sleep_mode
    _abort_requests(core)  # in case a second Ctrl-C cut the clean-up below short
    if stands_by:
        engine.wake_up()
    try:
        yield
    finally:
        _abort_requests(core)
        if stands_by:
            engine.sleep(level=2)  # as TRL does; Unsloth's allocator keeps the shared weights


@contextlib.contextmanager
def _counting_steps(core: Any) -> Iterator[list[None]]:
    """The engine runs in this process, so each of its steps is one pass over the batch."""
    steps: list[None] = []
    step = core.step

    def counted() -> Any:
        steps.append(None)
        return step()

    core.step = counted
    try:
        yield steps
    finally:
        del core.step


def _abort_requests(core: Any) -> None:
    """Those that Ctrl-C or an error left behind. The next call would get their outputs, or wait for them for ever."""
    core.abort_request(list(core.output_processor.request_states), internal=True)


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """A request with no seed of its own draws one from NumPy's global generator, or samples with torch's.

    Giving each request a seed would keep vLLM from its fast sampler.
    """
    numpy_state = np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        np.random.seed(seed)
        torch.manual_seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
