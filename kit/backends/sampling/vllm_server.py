"""Sampling from a vLLM server, which reads each version of the adapter from a disk that it shares."""

import contextlib
import random
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kit.backends.policy import Policy
from kit.backends.sampling.vllm_client import Client, Unavailable
from kit.backends.sampling.vllm_proof import LIKELIEST, Likeliest, Proof
from kit.backends.served import NO_IMAGES
from kit.core.budget import Precision
from kit.core.protocols import Decoding, Request, Sample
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

    def __init__(self, policy: Policy, model: Model, precision: Precision) -> None:
        """It raises unless the server proves to hold the policy's model, and to apply an adapter as it does."""
        self._policy, self._client = policy, Client(model.sampler, model.sampler_timeout)
        self._folder = Path(model.sampler_folder or cache_folder() / "adapters").resolve()
        self._adapter: str | None = None
        """The open session's name for the weights."""
        self._is_loaded = False
        self._context = self._client.retrying(self._client.base_model).context
        _remove_abandoned(self._folder)

        self._proof = Proof(policy, precision, self._context)
        with self._proof.perturbed() as expected, self.session():
            found, allowed = expected.gap(_likeliest(self._complete(self._scoring()))), expected.allowed_gap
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
        if self._adapter is not None:
            yield
            return
        name = self._adapter = f"kit-{uuid.uuid4().hex}"
        try:
            self._write(self._folder / name)
            yield
        finally:
            self._adapter, self._is_loaded = None, False
            try:
                self._client.unload(name)
            finally:
                shutil.rmtree(self._folder / name, ignore_errors=True)

    def sample(self, requests: Sequence[Request], decoding: Decoding, seed: int) -> list[Sample]:
        if any(request.images for request in requests):
            raise UsageError(NO_IMAGES)
        context = self._context
        if (longest := max(len(request.token_ids) for request in requests)) >= context:
            raise UsageError(f"That is {longest} tokens, and the server's context is {context}. Shorten it.")
        seeds = random.Random(seed)  # far apart, since vLLM counts up from a request's seed for its copies
        bodies = [self._body(request, decoding, seeds.getrandbits(62)) for request in requests]
        with self.session():
            answers = self._complete(bodies)
        strings = StopStrings(decoding.stop, self._policy.chat) if decoding.stop else None
        samples = []
        with _reading():
            for request, body, choices in zip(requests, bodies, answers, strict=True):
                copies = choices * (request.copies // body["n"])
                samples += [self._sample_of(choice, body, strings) for choice in copies]
        return samples

    def _write(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise UsageError(
                f"Cannot write adapters to {self._folder}: {error.strerror}. Set model.sampler_folder to a folder."
            ) from None
        self._policy.save(folder)

    def _body(self, request: Request, decoding: Decoding, seed: int) -> Json:
        """Every setting is stated, or the server would take the model's own."""
        return {
            "prompt": request.token_ids,
            "n": request.copies if decoding.temperature else 1,  # vLLM refuses greedy copies
            "seed": seed,
            "max_tokens": min(request.max_tokens, self._context - len(request.token_ids)),
            "temperature": decoding.temperature,
            "top_p": decoding.top_p,
            "top_k": decoding.top_k,
            "min_p": decoding.min_p,
            "repetition_penalty": decoding.repetition_penalty,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "stop_token_ids": sorted(self._policy.stop_ids),
            "ignore_eos": True,  # so that those are the only ones
            "logit_bias": {str(token): -100.0 for token in self._policy.banned_ids} or None,
            "logprobs": 0,
            "stop": list(decoding.stop),
            # A stop string may hold markers, such as [/THINK].
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }

    def _sample_of(self, choice: Json, body: Json, strings: StopStrings | None) -> Sample:
        ids, log_probs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        finite = [value if value > _NOT_FINITE else 0.0 for _, value in zip(ids, log_probs, strict=True)]
        end = strings.end_of(ids) if strings else None  # the server finds a string a token or more late
        is_finished = end is not None or ids[-1] in self._policy.stop_ids
        if not is_finished and len(ids) != body["max_tokens"]:
            raise UsageError(
                f"The server at {self._client.url} ended a completion after {len(ids)} of {body['max_tokens']} "
                f"tokens, by a limit or a stop of its own. {_FIX}"
            )
        return Sample(ids[:end], finite[:end], is_finished)

    def _complete(self, bodies: Sequence[Json]) -> list[list[Json]]:
        """Each request's choices, under the session's adapter."""
        answers: dict[int, Any] = {}

        def attempt() -> None:
            try:
                if not self._is_loaded:
                    self._load()
                wanted = {i: body | {"model": self._adapter} for i, body in enumerate(bodies) if i not in answers}
                self._ask(wanted, answers)
            except Unavailable:
                self._is_loaded = False  # it may have restarted
                raise

        self._client.retrying(attempt, progress=lambda: len(answers))
        return _choices(bodies, answers)

    def _load(self) -> None:
        """The model is checked each time, since another server may have taken this one's place."""
        assert self._adapter
        self._require_same_model(self._client.base_model().name)
        self._client.load(self._adapter, str(self._folder / self._adapter))
        self._is_loaded = True

    def _require_same_model(self, name: str) -> None:
        bodies, answers = self._scoring(), dict[int, Any]()
        self._ask({i: body | {"model": name} for i, body in enumerate(bodies)}, answers)
        found, allowed = self._proof.base.gap(_likeliest(_choices(bodies, answers))), self._proof.base.allowed_gap
        if not found <= allowed:
            raise UsageError(
                f"The server at {self._client.url} holds another model than {self._policy.repository}, or holds it in "
                f"other bits: log-probabilities differ by {found:.3f} a token, and {allowed:.3f} is allowed. {_FIX}"
            )

    def _scoring(self) -> list[Json]:
        """By the path that sampling takes. vLLM's `prompt_logprobs` is another, and can crash an engine with LoRA."""
        plain = {"logprobs": LIKELIEST, "return_tokens_as_token_ids": True, "logit_bias": None}
        return [self._body(Request(prompt, 1), Decoding(1), seed=0) | plain for prompt in self._proof.prompts]

    def _ask(self, bodies: dict[int, Json], answers: dict[int, Any]) -> None:
        self._client.complete({i: body | {"return_token_ids": True} for i, body in bodies.items()}, answers)


def _choices(bodies: Sequence[Json], answers: dict[int, Any]) -> list[list[Json]]:
    with _reading():
        found = [answers[i].json()["choices"] for i in range(len(bodies))]
        for body, choices in zip(bodies, found, strict=True):
            if [choice["prompt_token_ids"] for choice in choices] != [body["prompt"]] * body["n"]:
                raise ValueError("not the prompt that was sent")
    return found


def _likeliest(answers: list[list[Json]]) -> Likeliest:
    with _reading():
        tables = [choice["logprobs"]["top_logprobs"][0] for (choice,) in answers]
        return [{int(key.removeprefix("token_id:")): value for key, value in table.items()} for table in tables]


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
