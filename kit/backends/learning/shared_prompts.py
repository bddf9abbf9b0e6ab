"""A GPU update that computes each prompt once: Unsloth's layers and fused log-probabilities, and TRL's loss.

A micro-batch is one row: a prompt, its completions, the next prompt. Only attention has to know that, and Unsloth's
layers hand it over when they are given `prefix_seg_info`. Its own kernel for that is FlexAttention, which has to be
compiled and takes blocks that are sized for newer GPUs than a T4. This one is PyTorch's SDPA.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from unsloth.utils import attention_dispatch
from unsloth_zoo.fused_losses.chunked_logprob import unsloth_chunked_logprobs

from kit.backends.learning import shared_attention
from kit.backends.learning.prefix_tree import select
from kit.backends.learning.trl_loss import TrlLoss
from kit.backends.loading.unsloth_tables import SHARE_PROMPTS
from kit.backends.policy import Policy, Weights
from kit.backends.tensors import core_of
from kit.core.budget import Setup
from kit.core.episodes import Episode
from kit.recipe import GRPO

_TOP_ROWS = 128  # tokens whose likeliest are worked on at once


def can_share_prompts(policy: Policy, grpo: GRPO, setup: Setup) -> bool:
    core, passed = core_of(policy.model), grpo.passed_through
    if core.config.model_type not in SHARE_PROMPTS or not hasattr(core.model.layers[0].self_attn, "apply_qkv"):
        return False
    rope = getattr(core.config, "rope_parameters", None) or {}
    return (
        setup.context <= (getattr(core.config, "sliding_window", None) or setup.context)
        and rope.get("rope_type") not in ("longrope", "dynamic")  # their angles depend on the row's length
        and not passed.get("entropy_coef")  # the fused kernel gives no entropy
        and passed.get("top_entropy_quantile", 1) == 1
    )


class SharedPromptLearner(TrlLoss):
    def __init__(self, policy: Policy, grpo: GRPO, setup: Setup, reference: Weights, folder: Path) -> None:
        # The libraries set checkpointing up in any case, so that it can be switched on later.
        super().__init__(policy, grpo, replace(setup, gradient_checkpointing=True), reference, folder)
        self._context, self._checkpoints = setup.context, setup.gradient_checkpointing
        self._logit_rows = max(setup.micro_batch * setup.context // 4, 128)  # 8 bytes a logit, where the plan has 2
        attention_dispatch._flex_shared_prefix_attention = shared_attention.attend

    def in_order(self, episodes: Sequence[Episode]) -> list[Episode]:
        return sorted(episodes, key=lambda episode: (episode.prompt_ids, len(episode.completion_ids)))

    def size_of(self, episodes: Sequence[Episode]) -> float:
        prompts = sum(len(group[0].prompt_ids) for group in _by_prompt(episodes))
        return (prompts + sum(len(episode.completion_ids) for episode in episodes)) / self._context

    def start_checkpointing(self) -> bool:
        was_off, self._checkpoints = not self._checkpoints, True
        return was_off

    def _forward(self, episodes: Sequence[Episode], others: torch.Tensor | None = None, top_k: int = 0) -> torch.Tensor:
        model, core = self._policy.model, core_of(self._policy.model)
        # Sampling, or a new trainer, leaves it set up in another way.
        if not model.training or bool(core.model.gradient_checkpointing) != self._checkpoints:
            model.for_training(use_gradient_checkpointing=self._checkpoints and "unsloth")

        ids: list[int] = []
        positions: list[int] = []
        predictors: list[int] = []
        lengths = []
        for group in _by_prompt(episodes):
            prompt = group[0].prompt_ids
            ids += prompt
            positions += range(len(prompt))
            last = len(ids) - 1
            for episode in group:
                read = episode.completion_ids[:-1]  # its last token predicts nothing
                predictors += [last, *range(len(ids), len(ids) + len(read))]
                positions += range(len(prompt), len(prompt) + len(read))
                ids += read
            lengths.append((len(prompt), [len(episode.completion_ids) - 1 for episode in group]))

        def sent(values: list[int]) -> torch.Tensor:
            return torch.tensor(values).to(self._device, non_blocking=True)

        head = core.get_output_embeddings()
        with self._trainer.accelerator.autocast():
            hidden = core.model(
                input_ids=sent(ids)[None],
                position_ids=sent(positions)[None],
                prefix_seg_info=shared_attention.layout(lengths, core.dtype, self._device),
                packed_seq_lengths=torch.tensor([len(ids)], dtype=torch.int32),  # or it reads the positions back
                use_cache=False,
            )[0]
            states, temperature = hidden[0].index_select(0, sent(predictors)), self._trainer.temperature
            targets = sent([token for episode in episodes for token in episode.completion_ids])
            if top_k:
                chunks = zip(states.split(_TOP_ROWS), targets[:, None].split(_TOP_ROWS), strict=True)
                return torch.cat([select(head(x), ids, temperature, top_k=top_k) for x, ids in chunks], dim=1)
            log_probs = unsloth_chunked_logprobs(
                states,
                head.weight,
                targets,
                temperature=temperature,
                lm_head_bias=getattr(head, "bias", None),
                max_rows_per_chunk=self._logit_rows,
            )
        columns = torch.stack([log_probs, torch.zeros_like(log_probs)])
        if others is None:
            return columns
        # Two tokens at one place share a normaliser, so their log-probabilities differ as their logits do.
        ids_at = torch.cat([targets[:, None], others.to(self._device)], 1)
        chunks = zip(states.split(_TOP_ROWS), ids_at.split(_TOP_ROWS), strict=True)
        logits = torch.cat([checkpoint(_logits, head, *chunk, use_reentrant=False) for chunk in chunks]) / temperature
        return torch.cat([columns, (log_probs[:, None] + logits[:, 1:] - logits[:, :1]).T])


def _logits(head: Any, states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """The logits of a few tokens at each place, in float32."""
    logits = torch.einsum("th,tkh->tk", states.float(), head.weight[ids].float())
    return logits if getattr(head, "bias", None) is None else logits + head.bias[ids]


def _by_prompt(episodes: Sequence[Episode]) -> list[list[Episode]]:
    return [list(group) for _, group in itertools.groupby(episodes, key=lambda episode: episode.prompt_ids)]
