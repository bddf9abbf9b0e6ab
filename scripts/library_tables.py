"""Copy the tables that the kit needs from the installed Unsloth and TRL into JSON. `make lock` runs this.

Importing their modules would import torch, and Unsloth's want a GPU, so the tables are read from the source.
"""

import ast
import contextlib
import importlib.util
import json
import runpy
from pathlib import Path

KIT = Path(__file__).parents[1] / "kit"


def source(name):
    package, _, rest = name.partition("/")
    return Path(importlib.util.find_spec(package).origin).parent / rest


def parsed(name):
    return ast.parse(source(name).read_bytes())


def evaluated(statements):
    """The names that top-level statements define, leaving out those that need one of the module's imports."""
    names = {}
    for statement in statements:
        with contextlib.suppress(NameError):
            exec(compile(ast.Module([statement], []), "<table>", "exec"), names)
    return names


def constant(file, name):
    statements = [each for each in parsed(file).body if isinstance(each, ast.Assign)]
    return evaluated(each for each in statements if ast.unparse(each.targets[0]) == name)[name]


def strings_in(tree):
    return {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def skipped_by_model_type():
    """Unsloth's rule is a function, so it is tried on each name that it or transformers mentions."""
    name = "_architecture_skip_modules"
    (rule,) = [each for each in parsed("unsloth/models/vision.py").body if getattr(each, "name", "") == name]
    skipped = evaluated([rule])[name]
    model_types = strings_in(rule) | strings_in(parsed("transformers/models/auto/auto_mappings.py"))
    return {model_type: layers for model_type in sorted(model_types) if (layers := skipped([model_type]))}


def unsloth_tables():
    mappers = runpy.run_path(str(source("unsloth/models/mapper.py")))

    def lower_case(mapper):
        return {name: mapped for name, mapped in sorted(mappers[mapper].items()) if name == name.lower()}

    return {
        "in_4_bits": lower_case("FLOAT_TO_INT_MAPPER"),
        "in_16_bits": lower_case("MAP_TO_UNSLOTH_16bit") | lower_case("INT_TO_FLOAT_MAPPER"),
        "corrections": constant("unsloth/models/loader_utils.py", "BAD_MAPPINGS"),
        "never_quantised": sorted(constant("unsloth_zoo/peft_utils.py", "SKIP_QUANTIZATION_MODULES")),
        "never_quantised_by_type": skipped_by_model_type(),
        "without_vllm": sorted(constant("unsloth/models/loader.py", "VLLM_UNSUPPORTED_MODEL_TYPES")),
        "vision_in_vllm": sorted(constant("unsloth/models/vision.py", "VLLM_SUPPORTED_VLM")),
        "needs_bfloat16": sorted(constant("unsloth_zoo/model_lists.py", "FORCE_FLOAT32")),
    }


def response_templates():
    statements = parsed("trl/chat_template_utils.py").body
    names = evaluated(each for each in statements if isinstance(each, ast.Assign | ast.For))
    return {name: value for name, value in names.items() if name.endswith("_template") and isinstance(value, dict)}


FILES = {
    KIT / "backends/loading/unsloth_tables.json": unsloth_tables,
    KIT / "rendering/response_templates.json": response_templates,
}

if __name__ == "__main__":
    for path, tables in FILES.items():
        lines = (f"{json.dumps(name)}: {json.dumps(table)}" for name, table in tables().items())
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
