"""Small things that samplers, learners and exports all need of a model and its inputs."""

from collections.abc import Sequence
from typing import Any

import torch


def core_of(model: Any) -> Any:
    """The transformers model, with any adapter still inside its layers."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def only_attends(config: Any) -> bool:
    """Whether a mask alone keeps sequences apart. A convolution or a recurrent state runs on from one into the next."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    has_state = any(name.startswith(("mamba_", "state_size", "conv_kernel")) for name in vars(text))
    return set(kinds) <= {"full_attention", "sliding_attention", "chunked_attention"} and not has_state


def decoder_start(core: Any) -> list[int]:
    """BART's decoder starts with two fixed tokens, T5's with one."""
    generation = core.generation_config
    first = generation.decoder_start_token_id
    first = core.config.decoder_start_token_id if first is None else first
    return [token for token in (first, generation.forced_bos_token_id) if token is not None]


def padded(
    rows: Sequence[Sequence[int]], device: torch.device, *, left: bool = False, value: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows as one tensor, and the mask of what is not padding."""
    lengths = torch.tensor([len(row) for row in rows])  # on the host: a GPU would be waited for three times
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    mask = mask.flip(1) if left else mask
    ids = torch.full(mask.shape, value)
    ids[mask] = torch.tensor([token for row in rows for token in row])
    return ids.to(device, non_blocking=True), mask.long().to(device, non_blocking=True)
