"""Completions' log-probabilities where Unsloth's GPU kernels do not run.

The rows of a micro-batch are laid out as one prefix tree, so whatever they share (the system prompt, a
group's prompt, the first words of its replies) is computed once, and nothing is padding.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from kit.backends.image_inputs import Files, ImageInputs
from kit.backends.tensors import core_of, decoder_start, only_attends, padded

_LOGITS_AT_ONCE = 1 << 22
# Past any of these, attention is no longer to all that came before, or positions depend on the longest row.
_WINDOWS = ("sliding_window", "attention_chunk_size", "original_max_position_embeddings")
# In these, an image's tokens are placed and attended to as any others are. Not so in Qwen's or Gemma's.
_IMAGES_FIT_A_TREE = ("idefics3", "smolvlm")

Reader = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From logits and target ids to the columns of `LogProbs`."""


class Pair(NamedTuple):
    """A prompt's token ids and a completion's."""

    prompt: list[int]
    ids: list[int]
    images: Files = ()


_PROBE = [Pair([5, 6, 7], [8, 9, 4]), Pair([5, 6, 7], [8, 4]), Pair([5, 9], [7, 6])]


class _Tree(NamedTuple):
    tokens: list[int]
    depths: list[int]
    visible: np.ndarray
    """Which nodes each node attends to: its ancestors and itself."""
    predictors: list[int]
    """For each completion token of each row, the node that predicts it."""
    images: Files
    """In the order of their tokens."""


class LogProbs:
    def __init__(self, model: Any, images: ImageInputs) -> None:
        self._core = core = core_of(model)
        self._images = images
        text = core.config.get_text_config()
        self._window = min(getattr(text, name, None) or float("inf") for name in _WINDOWS)
        self.can_share = not core.config.is_encoder_decoder and only_attends(core.config) and self._tree_is_exact()

    def __call__(
        self,
        pairs: Sequence[Pair],
        temperature: float,
        with_entropy: bool = False,
        others: torch.Tensor | None = None,
        top_k: int = 0,
    ) -> torch.Tensor:
        """A column for each completion token, row after row: its log-probability and entropy; the log-probabilities
        of the `others` at its place; and those of the `top_k` likeliest there, followed by their ids."""
        targets = _targets(pairs)
        targets = (targets if others is None else torch.cat([targets, others], 1)).to(self._core.device)
        read = functools.partial(select, temperature=temperature, with_entropy=with_entropy, top_k=top_k)
        if self._core.config.is_encoder_decoder:
            return self._encoder_decoder(pairs, targets, read)
        images_fit = self._core.config.model_type in _IMAGES_FIT_A_TREE or not any(pair.images for pair in pairs)
        if self.can_share and images_fit and max(len(pair.prompt) + len(pair.ids) for pair in pairs) <= self._window:
            return self._as_tree(pairs, targets, read)
        return self._row_by_row(pairs, targets, read)

    def _as_tree(self, pairs: Sequence[Pair], targets: torch.Tensor, read: Reader) -> torch.Tensor:
        core, tree = self._core, _tree_of(pairs)
        mask = torch.zeros(tree.visible.shape, dtype=core.dtype, device=core.device)
        mask.masked_fill_(torch.from_numpy(~tree.visible).to(core.device), torch.finfo(core.dtype).min)
        ids = torch.tensor([tree.tokens], device=core.device)
        with self._images.encoded_once([tree.images]):
            hidden = core.base_model(
                input_ids=ids,
                position_ids=torch.tensor([tree.depths], device=core.device),
                attention_mask=mask[None, None],
                use_cache=False,
                **self._images.of([tree.images], ids),
            ).last_hidden_state[0, tree.predictors]
        head = core.get_output_embeddings()

        def score(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            return read(head(states), targets)

        # Each chunk's logits are made again for the backward pass, so only one chunk's exist at a time.
        size = max(_LOGITS_AT_ONCE // head.weight.shape[0], 16)
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks], dim=1)

    def _row_by_row(self, pairs: Sequence[Pair], targets: torch.Tensor, read: Reader) -> torch.Tensor:
        def score(pair: Pair, targets: torch.Tensor) -> torch.Tensor:
            prompt, ids, images = pair
            inputs = torch.tensor([prompt + ids[:-1]], device=self._core.device)
            seen = self._images.of([images], inputs)
            with self._images.encoded_once([images]):
                output = self._core(input_ids=inputs, use_cache=False, logits_to_keep=len(ids), **seen)
            return read(output.logits[0, -len(ids) :], targets)

        rows = zip(pairs, targets.split([len(pair.ids) for pair in pairs]), strict=True)
        return torch.cat([checkpoint(score, *row, use_reentrant=False) for row in rows], dim=1)

    def _encoder_decoder(self, pairs: Sequence[Pair], targets: torch.Tensor, read: Reader) -> torch.Tensor:
        core, start = self._core, decoder_start(self._core)
        distinct = list(dict.fromkeys(tuple(pair.prompt) for pair in pairs))
        owners = [distinct.index(tuple(pair.prompt)) for pair in pairs]
        inputs, mask = padded(distinct, core.device)
        encoded = core.get_encoder()(input_ids=inputs, attention_mask=mask).last_hidden_state
        written, real = padded([start + pair.ids[:-1] for pair in pairs], core.device)
        real[:, : len(start) - 1] = 0
        output = core(
            encoder_outputs=(encoded[owners],), attention_mask=mask[owners], decoder_input_ids=written, use_cache=False
        )
        return read(output.logits[real.bool()], targets)

    @torch.no_grad()
    def _tree_is_exact(self) -> bool:
        """Whether the prefix tree is exact. Scaled logits break it, and so do positions that are not position ids."""
        probe = _PROBE, _targets(_PROBE).to(self._core.device), select
        try:
            return torch.allclose(self._as_tree(*probe), self._row_by_row(*probe), atol=2e-4)
        except (RuntimeError, TypeError, ValueError, AttributeError):
            return False


def _targets(pairs: Sequence[Pair]) -> torch.Tensor:
    return torch.tensor([token for pair in pairs for token in pair.ids])[:, None]


def select(
    logits: torch.Tensor, targets: torch.Tensor, temperature: float = 1, with_entropy: bool = False, top_k: int = 0
) -> torch.Tensor:
    log_probs = (logits.float() if temperature == 1 else logits.float() / temperature).log_softmax(-1)
    chosen, others = log_probs.gather(1, targets).tensor_split([1], dim=1)
    entropy = -(log_probs.exp() * log_probs).sum(-1, keepdim=True) if with_entropy else torch.zeros_like(chosen)
    return torch.cat([chosen, entropy, others, *(log_probs.topk(top_k) if top_k else ())], 1).T


def _tree_of(pairs: Sequence[Pair]) -> _Tree:
    nodes: dict[tuple[int, int], int] = {}  # (parent, token) -> node
    depths, predictors = [], []
    roots: dict[object, int] = {}
    shown: list[str] = []
    for prompt, ids, images in pairs:
        # The tokens of any two images are the same, so a prompt that has images shares nothing with another.
        start = (images, tuple(prompt)) if images else None
        shown += [] if start in roots else images
        node = roots.setdefault(start, -1 - len(roots))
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
    return _Tree([token for _, token in nodes], depths, visible, predictors, tuple(shown))
