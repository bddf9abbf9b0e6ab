"""What saved weights say of how their model was loaded. Defaults may change, but a run keeps the layers it had."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kit.backends.loading.adapters import Layers
from kit.support.errors import UsageError

FROZEN_FILE = "frozen.json"


@dataclass(frozen=True)
class SavedAdapterConfig:
    folder: Path
    layers: Layers | None
    """None after full tuning."""
    is_text_only: bool
    """Whether it knew the language model alone, under the names that it has without a vision tower."""
    trained_tower: bool = False

    @classmethod
    def read(cls, folder: Path) -> "SavedAdapterConfig":
        if (folder / "adapter_config.json").exists():
            layers = Layers.saved_in(folder)
            return cls(folder, layers, any(name.startswith("model.layers.") for name in layers.modules))
        has_vision = bool(json.loads((folder / "config.json").read_bytes()).get("vision_config"))
        return cls(folder, None, not has_vision, has_vision and not (folder / FROZEN_FILE).exists())


def layers_for(model: Any, targets: tuple[str, ...] | None, saved_config: SavedAdapterConfig | None) -> Layers:
    if not (saved_config and saved_config.layers):
        return Layers.chosen(model, targets)
    if not saved_config.layers.are_in(model):
        raise UsageError(
            f"The adapter in {saved_config.folder} does not fit {model.config.name_or_path}, which lacks some of its "
            "layers here. Set model.name and model.device to what it was trained with."
        )
    return saved_config.layers
