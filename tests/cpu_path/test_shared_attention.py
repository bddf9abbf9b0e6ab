"""Attention that shares a prompt, against each completion on its own."""

import pytest
import torch

from kit.backends.learning import shared_attention


@pytest.mark.parametrize("groups", [
    [(5, [2, 0, 3]), (1, [4]), (3, [0])],
    [(4, [3, 3, 3, 9, 1]), (9, [4, 5, 2, 12])],  # several runs, and completions that are too long for one
])  # fmt: skip
def test_values_and_gradients_are_those_of_separate_rows(groups, monkeypatch):
    monkeypatch.setattr(shared_attention, "_RUN_TOKENS", 6)
    tokens = sum(prompt + sum(completions) for prompt, completions in groups)
    inputs = [torch.randn(1, tokens, heads, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]

    def alone(row):
        q, k, v = (tensor[:, row].transpose(1, 2) for tensor in inputs)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(
            1, 2
        )

    parts, at = [], 0
    for length, completions in groups:
        prompt, at = list(range(at, at + length)), at + length
        parts.append(alone(prompt))
        for own in completions:
            parts.append(alone([*prompt, *range(at, at + own)])[:, length:])
            at += own
    expected = torch.cat(parts, 1)
    found = shared_attention.attend(*inputs, shared_attention.layout(groups, torch.float64, torch.device("cpu")))
    pull = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, inputs, pull), torch.autograd.grad(expected, inputs, pull))
