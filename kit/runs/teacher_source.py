"""What `teacher.model` names: a run, an adapter or a model; and whether the student's base can serve for it."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from kit.recipe import Lora, Model
from kit.recipe.model import PROJECTIONS
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.support.errors import UsageError

_SPECIAL = ("use_rslora", "use_dora", "alpha_pattern", "rank_pattern")


class TeacherSource(NamedTuple):
    model: Model
    """Its base, with the adapter's LoRA if it has one."""
    adapter: Path | None = None

    @classmethod
    def of(cls, name: str, student: Model) -> "TeacherSource":
        """A teacher's own code runs only where the student's may."""
        folder, base = Path(name), Model(name, lora=None, trust_remote_code=student.trust_remote_code)
        if (folder / "run.json").is_file():
            run = RunFolder.open(folder)
            if not run.has_final_weights:
                raise UsageError(f"The teacher {name} has no final weights. Finish it, or name a checkpoint's folder.")
            theirs, weights = run.info().recipe.model, run.final_weights
            if not theirs.lora:
                return cls(base.replace(name=weights))
            return cls(base.replace(name=theirs.name, revision=theirs.revision, lora=theirs.lora.as_json()), weights)
        if not (folder / "adapter_config.json").is_file():
            return cls(base)
        config = files.read_json(folder / "adapter_config.json")
        is_plain = config.get("peft_type") == "LORA" and not any(map(config.get, _SPECIAL))
        if not (is_plain and config.get("base_model_name_or_path") and (folder / "adapter_model.safetensors").exists()):
            raise UsageError(f"The teacher {name} is no plain LoRA in safetensors. Merge it, and name that folder.")
        named = config["target_modules"] if isinstance(config["target_modules"], list) else []  # and not a pattern
        targets = sorted({name.rpartition(".")[2] for name in [*named, *(config.get("modules_to_save") or ())]})
        lora = Lora(rank=config["r"], alpha=config["lora_alpha"], targets=tuple(targets) if named else None)
        return cls(base.replace(name=config["base_model_name_or_path"], lora=lora), folder)

    def fits_in(self, lora: Lora | None) -> bool:
        """Whether a student's adapter has a place for each layer of the teacher's."""
        theirs = self.model.lora
        if not (theirs and lora):
            return not theirs
        return theirs.targets == lora.targets or set(theirs.targets or [""]) <= set(lora.targets or PROJECTIONS)

    @property
    def digest(self) -> str | None:
        """Of an adapter, which more training of its run would replace."""
        if not self.adapter:
            return None
        with (self.adapter / "adapter_model.safetensors").open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
