"""Sampling in this process, on transformers' cache: each prompt is read once, and finished rows leave."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight

from kit.engine import memory
from kit.engine.cpu_linear import FixedLinear
from kit.engine.decoding_cache import grouped_attention, make_room
from kit.engine.logprobs import core_of, decoder_start, padded
from kit.recipe import GRPO

_ROWS_AT_ONCE = 64
_MOST_MERGED_WEIGHTS = 10**9  # past this, the merged copy costs too much memory


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, grpo: GRPO, temperature: float | None = None) -> "Decoding":
        return cls(
            grpo.max_new_tokens,
            grpo.temperature if temperature is None else temperature,
            grpo.top_p,
            grpo.top_k,
            grpo.passed_through.get("min_p") or 0.0,
            grpo.passed_through.get("repetition_penalty", 1.0),
        )


class Sample(NamedTuple):
    ids: list[int]
    log_probs: list[float]


class InProcessSampler:
    def __init__(self, network: Any, precision: str) -> None:
        self.peak_gib = 0.0
        self._core = core_of(network)
        self._mixed = precision == "bfloat16"

    def __call__(
        self, prompts: Sequence[list[int]], count: int, decoding: Decoding, stop_ids: Collection[int], seed: int
    ) -> list[Sample]:
        core, samples = self._core, []
        generator = torch.Generator(core.device).manual_seed(seed)
        per_call = max(_ROWS_AT_ONCE // count, 1)
        autocast = torch.autocast(core.device.type, torch.bfloat16, enabled=self._mixed)
        with (
            torch.no_grad(),
            autocast,
            _evaluating(core),
            grouped_attention(core),
            _merged(core, min(len(prompts), per_call) * count),
        ):
            for start in range(0, len(prompts), per_call):
                samples += _decode(core, prompts[start : start + per_call], count, decoding, stop_ids, generator)
            self.peak_gib = memory.peak_gib(core.device)
        return samples


class _DecoderOnly:
    def __init__(self, core: Any, prompts: Sequence[list[int]]) -> None:
        self._core = core
        ids, self._mask = padded(prompts, core.device, left=True)
        self._cache = None
        self.logits = self._forward(ids)
        make_room(self._cache)

    def keep(self, rows: torch.Tensor) -> None:
        assert self._cache
        self._cache.reorder_cache(rows)
        self._mask = self._mask[rows]

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._forward(tokens[:, None])

    def _forward(self, ids: torch.Tensor) -> torch.Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = self._core(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=positions,
            past_key_values=self._cache,
            use_cache=True,
            logits_to_keep=1,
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


def _decode(
    core: Any,
    prompts: Sequence[list[int]],
    count: int,
    decoding: Decoding,
    stop_ids: Collection[int],
    generator: torch.Generator,
) -> list[Sample]:
    state = (_EncoderDecoder if core.config.is_encoder_decoder else _DecoderOnly)(core, prompts)
    owners = torch.arange(len(prompts), device=core.device).repeat_interleave(count)
    state.keep(owners)
    logits = state.logits[owners]
    samples = [Sample([], []) for _ in owners]
    live = list(range(len(samples)))
    for length in range(1, decoding.max_new_tokens + 1):
        history = [prompts[row // count] + samples[row].ids for row in live] if decoding.repetition_penalty != 1 else []
        tokens, log_probs = _choose(logits.float(), decoding, history, generator)
        for row, token, log_prob in zip(live, tokens.tolist(), log_probs.tolist(), strict=True):
            samples[row].ids.append(token)
            samples[row].log_probs.append(log_prob)
        going = [i for i, row in enumerate(live) if samples[row].ids[-1] not in stop_ids]
        if not going or length == decoding.max_new_tokens:
            break
        if len(going) < len(live):
            state.keep(tokens.new_tensor(going))
            tokens, live = tokens[going], [live[i] for i in going]
        logits = state.advance(tokens)
    return samples


def _choose(
    logits: torch.Tensor, decoding: Decoding, history: list[list[int]], generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """A token for each row, and its log-probability as the update computes it: before any filter."""
    log_probs = scores = (logits / (decoding.temperature or 1.0)).log_softmax(-1)
    if history:
        penalise = transformers.RepetitionPenaltyLogitsProcessor(float(decoding.repetition_penalty))
        rows = [
            penalise(row.new_tensor([ids], dtype=torch.long), row[None])
            for row, ids in zip(logits, history, strict=True)
        ]
        scores = (torch.cat(rows) / (decoding.temperature or 1.0)).log_softmax(-1)
    if decoding.temperature == 0:
        tokens = scores.argmax(-1, keepdim=True)
    else:
        if decoding.top_k:
            scores = transformers.TopKLogitsWarper(decoding.top_k)(None, scores)
        if decoding.top_p < 1:
            scores = transformers.TopPLogitsWarper(decoding.top_p)(None, scores)
        if decoding.min_p:
            scores = transformers.MinPLogitsWarper(decoding.min_p)(None, scores)
        # One random number a row; multinomial draws one for every token of the vocabulary.
        cumulative = scores.exp().cumsum(-1)
        draws = 1 - torch.rand(len(scores), 1, generator=generator, device=scores.device)
        tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:]).clamp(max=scores.shape[1] - 1)
    return tokens[:, 0], log_probs.gather(1, tokens)[:, 0]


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
    """Stand a merged copy in for each adapted layer. Merging in place and undoing it would drift the base."""
    adapted = [
        (parent, name, layer)
        for parent in core.modules()
        for name, layer in parent.named_children()
        if isinstance(layer, LoraLayer) and isinstance(layer.base_layer, torch.nn.Linear) and not layer.disable_adapters
    ]
    if sum(layer.in_features * layer.out_features for _, _, layer in adapted) > _MOST_MERGED_WEIGHTS:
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
