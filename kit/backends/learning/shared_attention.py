"""Attention over a row in which each prompt is followed by all of its completions, with PyTorch's SDPA."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_RUN_TOKENS = 512  # a masked kernel skips nothing, so longer runs would waste more than fewer calls save
_ALIGNMENT = 16  # SDPA copies a mask whose rows are not aligned, in every layer
# Not cuDNN, which builds a plan for each new length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Run(NamedTuple):
    """A prompt, or some of its completions, that attend in one call."""

    tokens: int
    is_prompt: bool
    mask: torch.Tensor | None = None
    """For the completions' queries, over the prompt's keys and their own. None: causal."""


def layout(groups: Sequence[tuple[int, Sequence[int]]], dtype: torch.dtype, device: torch.device) -> list[Run]:
    """`groups` holds each prompt's length and its completions'.

    Each run copies its prompt's keys. Runs about as long as the prompt keep those copies in proportion to the row.
    """
    runs = []
    for prompt, completions in groups:
        most = max(prompt, _RUN_TOKENS)
        filled: list[list[int]] = []
        for length in filter(None, completions):
            if not filled or sum(filled[-1]) + length > most:
                filled.append([])
            filled[-1].append(length)
        runs.append(Run(prompt, True))
        runs += [Run(sum(run), False, None if sum(run) > most else _mask(prompt, run, dtype, device)) for run in filled]
    return runs


def attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, runs: Sequence[Run], scale: float | None = None
) -> torch.Tensor:
    """All have the shape (1, tokens, heads, width), as the result has. Keys and values may have fewer heads."""
    repeats = queries.shape[2] // keys.shape[2]  # the one kernel that takes a mask, or a T4, takes no grouped heads
    whole = queries, keys.repeat_interleave(repeats, 2), values.repeat_interleave(repeats, 2)
    parts = zip(*(tensor.split([run.tokens for run in runs], 1) for tensor in whole), strict=True)
    results = []
    with sdpa_kernel(_KERNELS):
        for run, own in zip(runs, parts, strict=True):
            q, k, v = own
            if run.is_prompt:
                prompt = own
            else:
                k, v = torch.cat([prompt[1], k], 1), torch.cat([prompt[2], v], 1)
                if run.mask is None:  # the causal kernel wants a square, so the prompt's queries go in again
                    q = torch.cat([prompt[0], q], 1)
            q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
            mask = None if run.mask is None else run.mask.to(q.dtype)
            result = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, scale=scale
            )
            results.append(result.transpose(1, 2)[:, -run.tokens :])
    return torch.cat(results, 1)


def _mask(prompt: int, completions: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    owners = torch.arange(len(completions)).repeat_interleave(torch.tensor(completions)).to(device, non_blocking=True)
    width = prompt + len(owners)
    mask = torch.zeros(len(owners), width + -width % _ALIGNMENT, dtype=dtype, device=device)[:, :width]
    mask[:, prompt:].masked_fill_(~(owners[:, None] == owners).tril(), -torch.inf)
    return mask
