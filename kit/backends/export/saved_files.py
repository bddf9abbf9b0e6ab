"""What every folder of saved weights needs: training's decoding settings, and files that others can read."""

import contextlib
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

GENERATION_FILE = "generation_config.json"
_TOKENS = ("bos_token_id", "pad_token_id")
_DECODER_TOKENS = ("decoder_start_token_id", "forced_bos_token_id")


def generation_config(base: Mapping[str, Any], stop_ids: Iterable[int], is_encoder_decoder: bool) -> dict[str, Any]:
    """Greedy, with training's stop tokens. Training used none of the base model's sampling, beams or penalties."""
    names = _TOKENS + _DECODER_TOKENS if is_encoder_decoder else _TOKENS
    tokens = {name: base[name] for name in names if base.get(name) is not None}
    return tokens | {"eos_token_id": list(stop_ids), "do_sample": False}


def finish(folder: Path, generation: Mapping[str, Any]) -> None:
    """safetensors writes for the owner alone, so its files take the mode that the umask gives an ordinary one."""
    ordinary = folder / GENERATION_FILE
    ordinary.write_text(json.dumps(generation, indent=2) + "\n")
    for file in folder.iterdir():
        if file.is_file():
            with contextlib.suppress(OSError):  # some mounted drives have no modes to set
                shutil.copymode(ordinary, file)
