"""Sampling from a vLLM server, which reads each version of the adapter from a disk that it shares."""

import asyncio
import contextlib
import shutil
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

from kit.backends.policy import Policy
from kit.backends.sampling.vllm_client import Client, Unavailable
from kit.backends.sampling.vllm_proof import LIKELIEST, Likeliest, Proof
from kit.backends.served import NO_IMAGES
from kit.core.budget import Precision
from kit.core.protocols import Request, Sample, SamplingParams
from kit.execution.scheduler import gather, run
from kit.recipe import Model
from kit.rendering.stop_strings import StopStrings
from kit.support.env_vars import cache_folder
from kit.support.errors import KitError, UsageError

_ABANDONED_SECONDS = 7 * 86_400
_NOT_FINITE = -9999.0  # as vLLM writes it in JSON
_FIX = "Start it with this recipe: kit serve RECIPE"

Json = dict[str, Any]


class ServerSampler:
    is_exact = False  # vLLM's kernels give slightly other numbers
    iterations = None

    def __init__(self, policy: Policy, model: Model, precision: Precision) -> None:
        """Raise unless the server proves to hold the policy's model, and to apply an adapter as it does."""
        self._policy, self._client = policy, Client(model.sampler, model.sampler_timeout)
        self._folder = Path(model.sampler_folder or cache_folder() / "adapters").resolve()
        self._is_loaded, self._loads, self._loading = False, 0, asyncio.Lock()
        self._context = run(self._client.retrying, self._client.base_model).context
        _remove_abandoned(self._folder)

        self._proof = Proof(policy, precision, self._context)
        with self._proof.perturbed() as expected, self.session():
            found, allowed = expected.gap(run(self._likeliest, self._complete)), expected.allowed_gap
        if not found <= allowed:
            raise UsageError(
                f"The server at {model.sampler} does not apply the adapter as the trainer does: log-probabilities "
                f"differ by {found:.3f} a token, and {allowed:.3f} is allowed. Set model.lora.targets to layers that "
                "vLLM adapts in this model, or model.sampler=auto."
            )
        print(f"With a random adapter, the server's log-probabilities are {found:.4f} off; {allowed:.4f} is allowed.")

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """No name is ever used for other weights, by this process or another. vLLM keys its prefix cache by the
        name, and refuses one that it does not know, so nothing stale can be sampled."""
        name = self._adapter = f"kit-{uuid.uuid4().hex}"
        try:
            self._write(self._folder / name)
            yield
        finally:
            self._is_loaded = False
            try:
                run(self._client.unload, name)
            finally:
                shutil.rmtree(self._folder / name, ignore_errors=True)

    async def generate(self, request: Request) -> Sample:
        if request.images:
            raise UsageError(NO_IMAGES)
        if (length := len(request.token_ids)) >= self._context:
            raise UsageError(f"That is {length} tokens, and the server's context is {self._context}. Shorten it.")
        choice = await self._complete(body := self._body(request))
        with _reading():
            return self._sample_of(choice, body)

    def pause(self) -> None:
        """A server's answer comes whole, so every sample goes on to its end."""

    def _write(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise UsageError(
                f"Cannot write adapters to {self._folder}: {error.strerror}. Set model.sampler_folder to a folder."
            ) from None
        self._policy.save(folder)

    def _body(self, request: Request) -> Json:
        """Every setting is stated, or the server would take the model's own."""
        params = request.params
        return {
            "prompt": request.token_ids,
            "n": 1,
            "seed": request.seed,
            "max_tokens": min(request.max_tokens, self._context - len(request.token_ids)),
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k,
            "min_p": params.min_p,
            "repetition_penalty": params.repetition_penalty,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "stop_token_ids": sorted(self._policy.stop_ids),
            "ignore_eos": True,  # so that those are the only ones
            "logit_bias": {str(token): -100.0 for token in self._policy.banned_ids} or None,
            "logprobs": 0,
            "return_token_ids": True,
            "stop": list(params.stop),
            # A stop string may hold markers, such as [/THINK].
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }

    def _sample_of(self, choice: Json, body: Json) -> Sample:
        ids, log_probs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        finite = [value if value > _NOT_FINITE else 0.0 for _, value in zip(ids, log_probs, strict=True)]
        # The server finds a string a token or more late.
        end = StopStrings(body["stop"], self._policy.chat).end_of(ids) if body["stop"] else None
        is_finished = end is not None or ids[-1] in self._policy.stop_ids
        if not is_finished and len(ids) != body["max_tokens"]:
            raise UsageError(
                f"The server at {self._client.url} ended a completion after {len(ids)} of {body['max_tokens']} "
                f"tokens, by a limit or a stop of its own. {_FIX}"
            )
        return Sample(ids[:end], finite[:end], is_finished)

    async def _complete(self, body: Json) -> Json:
        """A request's one choice, under the session's adapter."""

        async def attempt() -> Json:
            async with self._loading:  # one request loads it for all
                if not self._is_loaded:
                    await self._client.retrying(self._load)
            loads = self._loads
            try:
                return await self._ask(self._adapter, body)
            except Unavailable:
                self._is_loaded &= loads != self._loads  # it may have restarted, unless that has been seen to
                raise

        choice = await self._client.retrying(attempt)
        self._client.progress += 1
        return choice

    async def _load(self) -> None:
        """The model is checked each time, since another server may have taken this one's place."""
        await self._require_same_model((await self._client.base_model()).name)
        await self._client.load(self._adapter, str(self._folder / self._adapter))
        self._is_loaded, self._loads = True, self._loads + 1

    async def _require_same_model(self, name: str) -> None:
        theirs = await self._likeliest(lambda body: self._ask(name, body))
        found, allowed = self._proof.base.gap(theirs), self._proof.base.allowed_gap
        if not found <= allowed:
            raise UsageError(
                f"The server at {self._client.url} holds another model than {self._policy.repository}, or holds it in "
                f"other bits: log-probabilities differ by {found:.3f} a token, and {allowed:.3f} is allowed. {_FIX}"
            )

    async def _likeliest(self, ask: Callable[[Json], Awaitable[Json]]) -> Likeliest:
        """The likeliest tokens, by the path that sampling takes. `prompt_logprobs` can crash an engine with LoRA."""
        plain = {"logprobs": LIKELIEST, "return_tokens_as_token_ids": True, "logit_bias": None}
        bodies = [self._body(Request(prompt, SamplingParams(1), seed=0)) | plain for prompt in self._proof.prompts]
        choices = await gather(map(ask, bodies))
        with _reading():
            tables = [choice["logprobs"]["top_logprobs"][0] for choice in choices]
            return [{int(key.removeprefix("token_id:")): value for key, value in table.items()} for table in tables]

    async def _ask(self, model: str, body: Json) -> Json:
        answer = await self._client.complete(body | {"model": model})
        with _reading():
            (choice,) = answer.json()["choices"]
            if choice["prompt_token_ids"] != body["prompt"]:
                raise ValueError("not the prompt that was sent")
        return choice


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise KitError(f"The server's answer lacks the tokens or log-probabilities asked for. {_FIX}") from error


def _remove_abandoned(folder: Path) -> None:
    """A process that is killed while it samples leaves its adapter. A newer one may be another's, and in use."""
    for adapter in folder.glob("kit-" + "[0-9a-f]" * 32):
        with contextlib.suppress(OSError):
            if time.time() - adapter.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(adapter)
