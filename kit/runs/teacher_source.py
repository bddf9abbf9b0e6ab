"""What `teacher.model` names: a run, an adapter or a model; and whether the student's base can serve for it."""

import contextlib
import hashlib
from pathlib import Path
from typing import NamedTuple

from kit.recipe import Lora, Model
from kit.recipe.model import PROJECTIONS
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.runs.outputs import run_owning
from kit.runs.records import ModelRecord
from kit.support.env_vars import cache_folder
from kit.support.errors import UsageError, did_you_mean
from kit.support.hub import PROCESSOR_FILES, model_file

_SPECIAL = ("use_rslora", "use_dora", "alpha_pattern", "rank_pattern")


class TeacherSource(NamedTuple):
    model: Model
    """Its base, with the adapter's LoRA if it has one."""
    weights: Path | None = None
    """The folder of its adapter, or of a run's fully tuned weights."""
    run: RunFolder | None = None
    """The run that trained it."""

    @classmethod
    def of(cls, name: str, student: Model) -> "TeacherSource":
        """A teacher's own code runs only where the student's may."""
        folder, base = Path(name), Model(name, lora=None, trust_remote_code=student.trust_remote_code)
        if owner := folder if (folder / "run.json").is_file() else folder.exists() and run_owning(folder):
            run = RunFolder.open(owner)
            theirs, weights = run.info().recipe.model, run.final_weights if owner is folder else folder
            if not any(weights.glob("*.safetensors")):
                raise UsageError(
                    f"The teacher {name} holds no weights. Name a finished run, or one of its checkpoints."
                )
            if not theirs.lora:
                return cls(base.replace(name=_with_tokenizer(weights, theirs)), weights, run)
            return cls(
                base.replace(name=theirs.name, revision=theirs.revision, lora=theirs.lora.as_json()), weights, run
            )
        if (
            not folder.exists()
            and folder.parent != Path()
            and (runs := [str(file.parent) for file in folder.parent.glob("*/run.json")])
        ):
            raise UsageError(f"There is no teacher {name}. {did_you_mean(name, runs)}")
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
    def adapter(self) -> Path | None:
        return self.weights if self.model.lora else None

    @property
    def digest(self) -> str | None:
        """Of trained weights, which more training would replace."""
        digest = hashlib.sha256()
        for shard in sorted(self.weights.glob("*.safetensors")) if self.weights else ():
            with shard.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()[:16] if self.weights else None


def _with_tokenizer(weights: Path, base: ModelRecord) -> Path:
    """A folder of links that loads as a model: a run keeps its weights without the tokenizer."""
    folder = cache_folder() / "teachers" / hashlib.sha256(bytes(weights.resolve())).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    of_the_base = (model_file(base.name, name, base.revision) for name in PROCESSOR_FILES)
    for file in [*weights.iterdir(), *filter(None, of_the_base)]:
        with contextlib.suppress(FileExistsError):
            (folder / file.name).symlink_to(file.resolve())
    return folder
