"""Write the parts of the docs that come from the code: `make docs`. A test fails when they are stale."""

import re
from pathlib import Path

import kit
from kit.support.listing import SHIPPED

DOCS = Path(__file__).parent
PARTS = [kit.Recipe, kit.Model, kit.Lora, kit.Data, kit.GRPO, kit.Eval, kit.WarmStart]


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
    rows = ["| command | weights | T4: peak, micro-batch | 24 GB: peak, micro-batch |", "|---|---|---|---|"]
    for name in sorted(file.stem.replace("_", "-") for file in SHIPPED.glob("*.py")):
        t4, large = (kit.plan(name, gpu=gpu).as_json() for gpu in ("t4", "4090"))
        cells = [f"{plan['verdict']}: {plan['peak_gib']:.1f}, {plan['micro_batch']}" for plan in (t4, large)]
        rows.append(f"| `make {name}` | {t4['weights_gib']:.1f} | {' | '.join(cells)} |")
    return "\n".join(rows)


def pages() -> dict[Path, str]:
    def filled(path: Path, text: str) -> str:
        block = f"<!-- generated -->\n{text}\n<!-- end -->"
        return re.sub(r"(?s)<!-- generated -->.*<!-- end -->", lambda _: block, path.read_text(encoding="utf-8"))

    return {path: filled(path, text) for path, text in [(DOCS / "fields.md", fields()), (DOCS / "recipes.md", plans())]}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
