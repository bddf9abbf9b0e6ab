"""Two copies of the whole KV cache that transformers makes for every token, and how to do without them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_SPARE_TOKENS = 32
_GROUPED = "kit_grouped_sdpa"


class _RoomyLayer(DynamicLayer):
    """Appends into spare room, where DynamicLayer concatenates."""

    keys: torch.Tensor
    values: torch.Tensor
    _rooms: tuple[torch.Tensor, ...] = ()

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        start, end = self.keys.shape[2], self.keys.shape[2] + keys.shape[2]
        if not self._rooms or end > self._rooms[0].shape[2]:
            spare = (0, 0, 0, end - start + _SPARE_TOKENS)
            self._rooms = tuple(torch.nn.functional.pad(held, spare) for held in (self.keys, self.values))
        for room, new in zip(self._rooms, (keys, values), strict=True):
            room[:, :, start:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self._rooms)
        return self.keys, self.values

    def reorder_cache(self, rows: torch.Tensor) -> None:
        self._rooms = tuple(room[rows] for room in self._rooms or (self.keys, self.values))
        self.keys, self.values = (room[:, :, : self.keys.shape[2]] for room in self._rooms)


def make_room(cache: Any) -> None:
    for layer in getattr(cache, "layers", []):
        if type(layer) is DynamicLayer and layer.is_initialized:
            layer.__class__ = _RoomyLayer


@contextlib.contextmanager
def grouped_attention(core: Any) -> Iterator[None]:
    """Attend without copying keys. With a padding mask, SDPA repeats the keys for each head that shares them."""
    if core.config._attn_implementation != "sdpa" or core.config.is_encoder_decoder or not core.is_backend_compatible():
        yield
        return
    core.set_attn_implementation(_GROUPED)
    try:
        yield
    finally:
        core.set_attn_implementation("sdpa")


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> Any:
    rows, heads, length, width = query.shape
    if length > 1 or heads == key.shape[1]:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # For one new token, the heads that share keys can stand as that many queries of one head.
    queries = query.reshape(rows, key.shape[1], -1, width)
    output = torch.nn.functional.scaled_dot_product_attention(
        queries, key, value, attention_mask, scale=options.get("scaling")
    )
    return output.reshape(rows, 1, heads, -1), None


transformers.AttentionInterface.register(_GROUPED, _attend)
transformers.AttentionMaskInterface.register(_GROUPED, sdpa_mask)
