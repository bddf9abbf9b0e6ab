"""Completions' log-probabilities where Unsloth's GPU kernels do not run.

The rows of a micro-batch are laid out as one prefix tree, so whatever they share (the system prompt, a
group's prompt, the first words of its replies) is computed once, and nothing is padding.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from kit.backends.tensors import core_of, decoder_start, padded

_LOGITS_AT_ONCE = 1 << 22
# A convolution or a recurrent state would carry one branch into the next, whatever the mask says.
_MASKED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# Past any of these, attention is no longer to all that came before, or positions depend on the longest row.
_WINDOWS = ("sliding_window", "attention_chunk_size", "original_max_position_embeddings")
_PROBE = [([5, 6, 7], [8, 9, 4]), ([5, 6, 7], [8, 4]), ([5, 9], [7, 6])]

Pair = tuple[list[int], list[int]]
"""A prompt's token ids and a completion's."""


class _Tree(NamedTuple):
    tokens: list[int]
    depths: list[int]
    visible: np.ndarray
    """Which nodes each node attends to: its ancestors and itself."""
    predictors: list[int]
    """For each completion token of each row, the node that predicts it."""


class LogProbs:
    def __init__(self, network: Any) -> None:
        self._core = core = core_of(network)
        text = core.config.get_text_config()
        self._window = min(getattr(text, name, None) or float("inf") for name in _WINDOWS)
        only_attends = set(getattr(text, "layer_types", None) or ()) <= _MASKED_LAYERS
        self.can_share = not core.config.is_encoder_decoder and only_attends and self._tree_is_exact()

    def __call__(self, pairs: Sequence[Pair], temperature: float, with_entropy: bool = False) -> torch.Tensor:
        """Shape (2, tokens): each completion token's log-probability and entropy, row after row."""
        if self._core.config.is_encoder_decoder:
            return self._encoder_decoder(pairs, temperature, with_entropy)
        if self.can_share and max(len(prompt) + len(ids) for prompt, ids in pairs) <= self._window:
            return self._as_tree(pairs, temperature, with_entropy)
        return self._row_by_row(pairs, temperature, with_entropy)

    def _as_tree(self, pairs: Sequence[Pair], temperature: float, with_entropy: bool) -> torch.Tensor:
        core, tree = self._core, _tree_of(pairs)
        mask = torch.zeros(tree.visible.shape, dtype=core.dtype, device=core.device)
        mask.masked_fill_(torch.from_numpy(~tree.visible).to(core.device), torch.finfo(core.dtype).min)
        hidden = core.base_model(
            input_ids=torch.tensor([tree.tokens], device=core.device),
            position_ids=torch.tensor([tree.depths], device=core.device),
            attention_mask=mask[None, None],
            use_cache=False,
        ).last_hidden_state[0, tree.predictors]
        head = core.get_output_embeddings()

        def score(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            return _select(head(states), targets, temperature, with_entropy)

        # Each chunk's logits are made again for the backward pass, so only one chunk's exist at a time.
        size = max(_LOGITS_AT_ONCE // head.weight.shape[0], 16)
        chunks = zip(hidden.split(size), _targets(pairs, core.device).split(size), strict=True)
        return torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks], dim=1)

    def _row_by_row(self, pairs: Sequence[Pair], temperature: float, with_entropy: bool) -> torch.Tensor:
        def score(pair: Pair) -> torch.Tensor:
            prompt, ids = pair
            inputs = torch.tensor([prompt + ids[:-1]], device=self._core.device)
            logits = self._core(input_ids=inputs, use_cache=False, logits_to_keep=len(ids)).logits[0, -len(ids) :]
            return _select(logits, _targets([pair], inputs.device), temperature, with_entropy)

        return torch.cat([checkpoint(score, pair, use_reentrant=False) for pair in pairs], dim=1)

    def _encoder_decoder(self, pairs: Sequence[Pair], temperature: float, with_entropy: bool) -> torch.Tensor:
        core, start = self._core, decoder_start(self._core)
        distinct = list(dict.fromkeys(tuple(prompt) for prompt, _ in pairs))
        owners = [distinct.index(tuple(prompt)) for prompt, _ in pairs]
        inputs, mask = padded(distinct, core.device)
        encoded = core.get_encoder()(input_ids=inputs, attention_mask=mask).last_hidden_state
        written, real = padded([start + ids[:-1] for _, ids in pairs], core.device)
        real[:, : len(start) - 1] = 0
        output = core(
            encoder_outputs=(encoded[owners],), attention_mask=mask[owners], decoder_input_ids=written, use_cache=False
        )
        return _select(output.logits[real.bool()], _targets(pairs, core.device), temperature, with_entropy)

    @torch.no_grad()
    def _tree_is_exact(self) -> bool:
        """It is not for models that scale their logits, or that place tokens by anything but position ids."""
        try:
            return torch.allclose(self._as_tree(_PROBE, 1, False), self._row_by_row(_PROBE, 1, False), atol=2e-4)
        except (RuntimeError, TypeError, ValueError, AttributeError):
            return False


def _targets(pairs: Sequence[Pair], device: torch.device) -> torch.Tensor:
    return torch.tensor([token for _, ids in pairs for token in ids], device=device)


def _select(logits: torch.Tensor, targets: torch.Tensor, temperature: float, with_entropy: bool) -> torch.Tensor:
    log_probs = (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)
    chosen = log_probs.gather(1, targets[:, None])[:, 0]
    return torch.stack([chosen, -(log_probs.exp() * log_probs).sum(-1) if with_entropy else torch.zeros_like(chosen)])


def _tree_of(pairs: Sequence[Pair]) -> _Tree:
    nodes: dict[tuple[int, int], int] = {}  # (parent, token) -> node
    depths, predictors = [], []
    for prompt, ids in pairs:
        node = -1
        for depth, token in enumerate(prompt + ids[:-1]):
            if (node, token) not in nodes:
                depths.append(depth)
            node = nodes.setdefault((node, token), len(nodes))
            if depth >= len(prompt) - 1:
                predictors.append(node)
    visible = np.eye(len(nodes), dtype=bool)
    for (parent, _), node in nodes.items():
        if parent >= 0:
            visible[node] |= visible[parent]
    return _Tree([token for _, token in nodes], depths, visible, predictors)
