"""The layers of an adapter, new or saved, as arguments for PEFT and Unsloth."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
from peft.tuners.lora import LoraLayer, ParamWrapper

from kit.backends.loading.lora_layers import adapted_layers, bare_modules
from kit.recipe.model import EMBEDDINGS, PROJECTIONS

_FACTOR = re.compile(r"base_model\.model\.(.+?)(?:\.base_layer)*\.lora_(?:embedding_)?A(?:\.weight)?")


@dataclass(frozen=True)
class Layers:
    modules: frozenset[str]
    """In full, as `get_submodule` takes them."""
    stacks: tuple[str, ...] = ()
    """Experts' stacked weights, by the ends of their names."""
    whole: tuple[str, ...] = ()
    """Trained without LoRA."""
    patterns: dict[str, Any] = field(default_factory=dict)
    """Ranks and alphas that differ from the rest, and whether a trained embedding and head are tied."""

    @classmethod
    def chosen(cls, model: Any, targets: Sequence[str] | None) -> "Layers":
        names, modules = adapted_layers(model, targets), bare_modules(model)
        embeddings = tuple(target for target in targets or () if target in EMBEDDINGS)
        if model.config.is_encoder_decoder:  # which PEFT loads alone, and it gives these an adapter too
            names, embeddings = names + [name for name in modules if _leaf(name) in embeddings], ()
        stacks = {re.sub(r".*\.\d+\.", "", name) for name in names if name not in modules}
        return cls(frozenset(modules.keys() & names), tuple(sorted(stacks)), embeddings)

    @classmethod
    def saved_in(cls, folder: Path) -> "Layers":
        config = json.loads((folder / "adapter_config.json").read_bytes())
        with safetensors.safe_open(folder / "adapter_model.safetensors", "numpy") as weights:
            names = {match[1] for match in map(_FACTOR.fullmatch, weights.keys()) if match}
        patterns = {key: config[key] for key in ("rank_pattern", "alpha_pattern") if config.get(key)}
        # On a GPU, Unsloth keeps a tied pair tied unless it is told otherwise, and then names only the embedding.
        is_tied = bool(config.get("ensure_weight_tying"))
        whole = tuple(config.get("modules_to_save") or ())
        whole = EMBEDDINGS if whole and is_tied else whole
        return cls(
            frozenset(name for name in names if _leaf(name) != "experts"),
            tuple(sorted(config.get("target_parameters") or ())),
            whole,
            patterns | ({"ensure_weight_tying": is_tied} if len(whole) > 1 else {}),
        )

    def are_in(self, model: Any) -> bool:
        return self.modules <= bare_modules(model).keys()

    def names(self, model: Any) -> list[str]:
        """By their last parts alone, where that selects no more. Beside experts, PEFT would take a short name
        to mean theirs too, and double their rank."""
        leaves = set(map(_leaf, self.modules))
        selected = {name for name in bare_modules(model) if _leaf(name) in leaves}
        is_ambiguous = bool(self.stacks) and not leaves.isdisjoint({"gate_proj", "up_proj", "down_proj"})
        return sorted(leaves if selected == self.modules and not is_ambiguous else self.modules)

    def arguments(self, model: Any, on_unsloth_gpu: bool = False) -> dict[str, Any]:
        """The adapter's arguments for `LoraConfig`, or for Unsloth's `get_peft_model`."""
        targets: list[str] | str = self.names(model)
        if on_unsloth_gpu and not set(targets) <= set(PROJECTIONS):
            # It filters a list by its own rule, but takes a pattern as it is.
            targets = "|".join(map(re.escape, sorted(self.modules)))
        return {
            "target_modules": targets,
            "target_parameters": list(self.stacks),
            "modules_to_save": list(self.whole) or None,
            **self.patterns,
        }

    def record_on(self, adapted: Any) -> None:
        """PEFT shortens the names that it is given, and would read its own short ones otherwise on loading."""
        adapted.peft_config["default"].target_modules = set(self.names(adapted.get_base_model()))


def modules_adapted_in(core: Any) -> set[str]:
    layers = core.named_modules()
    return {name for name, layer in layers if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper)}


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
