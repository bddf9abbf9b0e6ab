"""Sampling with the vLLM engine that Unsloth attaches, which shares the model's weights."""

import contextlib
import itertools
import math
import tempfile
from collections.abc import Iterator
from typing import Any

import vllm
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import FinishReason

from kit.backends import memory
from kit.backends.policy import Policy
from kit.backends.sampling.batching import Pending, alike
from kit.backends.sampling.on_device import DeviceSampler
from kit.core.protocols import Request, Sample
from kit.rendering import image_files
from kit.rendering.stop_strings import StopStrings
from kit.support.errors import UsageError

_request_ids = itertools.count()


class VllmSampler(DeviceSampler):
    is_exact = False  # vLLM's kernels give slightly other numbers
    linger_seconds = 0  # a request joins the running batch whenever it comes

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._llm = policy.model.vllm_engine
        self._scratch = tempfile.TemporaryDirectory()  # load_lora writes the adapter's config somewhere

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """One waking and one copy of the adapter, so that the prefix cache keeps each episode's history."""
        with super().session():
            with memory.guarded("sampling"):
                self._held.enter_context(_awake(self._llm))
                self._adapter = self._policy.model.load_lora(self._scratch.name, load_tensors=True)
            self._held.callback(delattr, self, "_adapter")
            yield

    def _decode(self, batch: list[Pending]) -> Iterator[None]:
        engine, running = self._llm.llm_engine, self._added(batch)
        while running:
            self.iterations += 1
            for output in (output for output in engine.step() if output.finished):
                request, sample = running.pop(output.request_id)
                sample.set_result(self._sample_of(output, request))
            yield
            running |= self._added(self._take())
            if self._is_paused:
                self._hand_back(running)
                break
        self._policy.memory.note()

    def _hand_back(self, running: dict[str, Pending]) -> None:
        """Abort the requests, with the tokens that they have so far. The engine itself would throw those away."""
        engine = self._llm.llm_engine
        for state in engine.output_processor.request_states.values():
            request, sample = running[state.external_req_id]
            output = state.make_request_output([], None, FinishReason.ABORT, None)
            made = self._sample_of(output, request)
            sample.set_result(made._replace(is_paused=not made.is_finished))
        _abort_requests(engine)

    def _added(self, batch: list[Pending]) -> dict[str, Pending]:
        """Add requests to the engine. Returns them by their ids."""
        engine, added = self._llm.llm_engine, {}
        for run in alike(batch):
            length, context = len(run[0].request.token_ids), engine.model_config.max_model_len
            if length >= context:
                raise UsageError(f"That is {length} tokens, and this run's context is {context}. Shorten it.")
            prompt = self._prompt(run[0].request)
            for pending in run:
                added[name := f"kit-{next(_request_ids)}"] = pending
                (rendered,) = engine.renderer.render_cmpl([dict(prompt)])
                # Without the adapter vLLM samples from the base model, and says nothing.
                engine.add_request(name, rendered, self._parameters(pending.request), lora_request=self._adapter)
        return added

    def _prompt(self, request: Request) -> dict[str, Any]:
        if not (request.images and (vision := self._policy.chat.vision)):
            return {"prompt_token_ids": request.token_ids}
        return {
            "prompt_token_ids": list(request.bare_ids),
            "multi_modal_data": {"image": list(map(image_files.load, request.images))},
            "mm_processor_kwargs": dict(vision.options),
        }

    def _parameters(self, request: Request) -> vllm.SamplingParams:
        params = request.params
        return vllm.SamplingParams(
            seed=request.seed,
            max_tokens=request.max_tokens,
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=params.top_k,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            stop_token_ids=sorted(self._policy.stop_ids),
            logit_bias=dict.fromkeys(self._policy.banned_ids, -100.0) or None,
            logprobs=0,
            output_kind=RequestOutputKind.FINAL_ONLY,
            stop=list(params.stop),
            detokenize=bool(params.stop),
            # A stop string may hold markers, such as [/THINK].
            skip_special_tokens=False,
            spaces_between_special_tokens=False,
        )

    def _sample_of(self, output: Any, request: Request) -> Sample:
        if list(output.prompt_token_ids) != request.token_ids:
            raise UsageError(
                "vLLM gave an image other tokens than the model's processor does. Set model.sampler=transformers."
            )
        (completion,), stop = output.outputs, request.params.stop
        ids = list(completion.token_ids)
        log_probs = [entry[token].logprob for token, entry in zip(ids, completion.logprobs, strict=True)]
        finite = [value if math.isfinite(value) else 0.0 for value in log_probs]
        # vLLM stops late when the token that completes a string also begins a character.
        end = StopStrings(stop, self._policy.chat).end_of(ids) if stop else None
        return Sample(ids[:end], finite[:end], end is not None or not self._policy.stop_ids.isdisjoint(ids[-1:]))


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


def _abort_requests(core: Any) -> None:
    """Abort the requests that Ctrl-C or an error left behind. The next session would get their outputs."""
    core.abort_request(list(core.output_processor.request_states), internal=True)
