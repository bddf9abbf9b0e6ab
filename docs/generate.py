"""Write the parts of the docs that come from the code: `make docs`. A test fails when they are stale."""

import re
from dataclasses import replace
from pathlib import Path

import kit
from kit.planning.choice import choose_backend
from kit.support.gpu import GPUS
from kit.support.listing import SHIPPED
from tests.support.families import FAMILIES, REHEARSED

DOCS = Path(__file__).parent
PARTS = [kit.Recipe, kit.Model, kit.Lora, kit.Data, kit.GRPO, kit.Eval, kit.WarmStart, kit.Teacher]


def fields() -> str:
    sections = []
    for part in PARTS:
        rows = []
        for name, field in part.model_fields.items():
            default = field.default
            shown = f"{type(default).__name__}()" if isinstance(default, tuple(PARTS)) else repr(default)
            meaning = " ".join((field.description or "").split())
            rows.append(f"| `{name}` | {'required' if field.is_required() else f'`{shown}`'} | {meaning} |")
        table = "\n".join(["| field | default | meaning |", "|---|---|---|", *rows])
        sections.append(f"## {part.__name__}\n\n{part.__doc__}\n\n{table}")
    return "\n\n".join(sections)


def plans() -> str:
    names, lines = sorted(file.stem.replace("_", "-") for file in SHIPPED.glob("*.py")), []
    for gpu, title in (("t4", "a T4"), ("4090", "a 24 GB GPU")):
        verdicts = {name: kit.plan(name, gpu=gpu).verdict for name in names}
        others = ", ".join(f"`{name}` ({verdict})" for name, verdict in verdicts.items() if verdict != "fits")
        lines.append(f"- On {title}, every recipe fits with room to spare{others and f', except {others}'}.")
    return "\n".join(lines)


def families() -> str:
    rows = ["| family | sampler on a T4 | on newer GPUs | rehearsed on a pretend |", "|---|---|---|---|"]
    any_shape, names = kit.plan("demo", gpu="t4").shape, {"vllm": "vLLM", "transformers": "Unsloth's"}
    for name, family in FAMILIES.items():
        shape = replace(
            any_shape, model_types=(family.model_type,), experts=family.experts, has_vision=bool(family.vision)
        )
        cells = []
        for gpu in ("t4", "4090"):
            choices = (
                choose_backend(kit.Model("a/b-bnb-4bit", bits=4), shape, GPUS[gpu]),
                choose_backend(kit.Model("a/b", bits=16), shape, GPUS[gpu]),
            )
            in_4, in_16 = (names[choice.backend.sampler_name] for choice in choices)
            cells.append(in_16 if in_4 == in_16 else f"{in_16} in 16 bits, {in_4} in 4")
        cases = [f"{case.gpu.upper()} ({names[case.sampler]})" for case in REHEARSED if case.family == name]
        rows.append(f"| {family.title} | {' | '.join(cells)} | {', '.join(cases) or 'none: the CPU only'} |")
    return "\n".join(rows)


def pages() -> dict[Path, str]:
    def filled(path: Path, text: str) -> str:
        block = f"<!-- generated -->\n{text}\n<!-- end -->"
        return re.sub(r"(?s)<!-- generated -->.*<!-- end -->", lambda _: block, path.read_text(encoding="utf-8"))

    texts = {"fields.md": fields(), "recipes.md": plans(), "new-model.md": families()}
    return {DOCS / name: filled(DOCS / name, text) for name, text in texts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
