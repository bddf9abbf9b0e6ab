"""What the docs name exists: pages, headings, commands, flags, fields, and TRL's and Unsloth's settings."""

import ast
import functools
import importlib.util
import re
from pathlib import Path

import pytest
import typer

import kit
from kit.backends.learning.grpo_config import config_arguments
from kit.cli import completion
from kit.cli.commands import app
from kit.recipe import passthrough
from kit.support.listing import SHIPPED
from tests.integration.test_task_pages import DOCS, EVERY_PAGE

each_page = pytest.mark.parametrize("page", EVERY_PAGE, ids=lambda page: str(page.relative_to(DOCS.parent)))
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
NO_LONGER_IN_TRL = {"max_prompt_length", "warmup_ratio"}


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def quoted(text):
    return re.findall(r"`([^`\n]+)`", text)


def links(page):
    found = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]+`", "", prose(page)))
    return [link.partition("#")[::2] for link in found if "://" not in link]


def anchors(page):
    """As GitHub makes them."""
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


def commands_in(page):
    scripts = [code for language, code in FENCE.findall(page.read_text(encoding="utf-8")) if language == "sh"]
    lines = [line.partition(" #")[0] for script in scripts for line in script.replace("\\\n", " ").splitlines()]
    return [each for text in [*lines, *quoted(prose(page))] for each in re.split(r" && | \| ", text)]


@each_page
def test_links_lead_somewhere(page):
    for name, anchor in links(page):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


@each_page
def test_commands_and_flags_exist(page):
    root = typer.main.get_command(app)
    targets = re.search(r"TASKS := (.*)", (DOCS.parent / "Makefile").read_text())[1].split()
    targets += [file.stem.replace("_", "-") for file in SHIPPED.glob("*.py")]
    for text in commands_in(page):
        if used := re.search(r"(?:^|\s)kit ([a-z]+)?(.*)", text):
            assert not used[1] or used[1] in root.commands, text
            command = root.commands.get(used[1], root)
            flags = {"--help", *(flag for each in command.params for flag in [*each.opts, *each.secondary_opts])}
            assert set(re.findall(r"(?<!\S)--[\w-]+", used[2].partition(" -- ")[0])) <= flags, text
        elif used := re.match(r"make((?: [a-z][\w-]*)+)", text):
            assert set(used[1].split()) <= set(targets), text


@each_page
def test_fields_exist(page):
    fields = completion.fields()
    for text in commands_in(page):
        for path in re.findall(r"(?:^|--set '?|--try '?)((?:model|data|grpo|eval|warm_start)\.[\w.]+)(?=$|=)", text):
            is_a_file = path.endswith((".json", ".jsonl", ".md", ".py"))
            assert is_a_file or path in fields or path.removeprefix("grpo.") in trl_defaults(), text


def test_every_page_and_every_recipe_is_listed():
    listed = {DOCS / name for name, _ in links(DOCS / "README.md")}
    assert set(DOCS.rglob("*.md")) - listed == {DOCS / "README.md"}
    assert {file.stem.replace("_", "-") for file in SHIPPED.glob("*.py")} <= set(quoted(prose(DOCS / "recipes.md")))


def section(title):
    return prose(DOCS / "from-trl.md").partition(f"## {title}\n")[2].partition("\n## ")[0]


def table(title):
    """For each row, what each cell has in code."""
    rows = [line.split("|")[1:-1] for line in section(title).splitlines() if line.startswith("|")][2:]
    assert rows
    return [list(map(quoted, row)) for row in rows]


def source(package, file):
    return ast.walk(ast.parse((Path(importlib.util.find_spec(package).origin).parent / file).read_bytes()))


@pytest.mark.parametrize(("title", "package", "files", "functions"), [
    ("Loading", "unsloth", ["models/loader.py", "models/llama.py"], ["from_pretrained", "get_peft_model"]),
    ("The trainer", "trl", ["trainer/grpo_trainer.py"], ["__init__"]),
])  # fmt: skip
def test_a_scripts_arguments_are_mapped_to_real_fields(title, package, files, functions):
    nodes = [node for file in files for node in source(package, file) if isinstance(node, ast.FunctionDef)]
    arguments = {argument.arg for node in nodes if node.name in functions for argument in node.args.args}
    for theirs, ours in table(title):
        assert set(theirs) <= arguments and set(ours) <= {*completion.fields(), *kit.Recipe.model_fields}


@pytest.mark.parametrize(
    ("theirs", "ours"), [(name, ours[0]) for names, ours in table("Settings with another name") for name in names]
)
def test_a_renamed_setting_is_refused_with_the_name_that_the_page_gives(theirs, ours):
    assert theirs in {*trl_defaults(), *NO_LONGER_IN_TRL}
    with pytest.raises(kit.KitError, match=f"The kit manages .*{ours}"):
        kit.GRPO(**{theirs: 1})


def test_the_settings_to_leave_out_are_refused():
    for name in (name for names, _ in table("Settings to leave out") for name in names):
        with pytest.raises(kit.KitError, match="The kit manages"):
            kit.GRPO(**{name: 1})


def test_the_settings_with_the_same_name_are_trls_and_are_taken():
    values = {"chat_template_kwargs": {}, "importance_sampling_level": "token", "report_to": "none"}
    for name in quoted(section("Settings with the same name")):
        assert name in trl_defaults()
        kit.GRPO(**{name: getattr(kit.GRPO(), name, values.get(name, 1.0))})


@functools.cache
def trl_defaults():
    """GRPOConfig's fields, from the installed source."""
    files = [("transformers", "training_args.py"), ("trl", "trainer/base_config.py"), ("trl", "trainer/grpo_config.py")]
    defaults = {}
    for node in (node for package, file in files for node in source(package, file)):
        if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Call) and isinstance(node.target, ast.Name):
            keywords = {each.arg: ast.unparse(each.value) for each in node.value.keywords}
            defaults[node.target.id] = keywords.get("default")
    return defaults


def test_the_passed_through_fields_are_trls_and_are_all_on_the_page():
    listed = {name for names, _ in table("Settings that are passed through") for name in names}
    assert listed == passthrough.ALLOWED.keys() <= trl_defaults().keys()


def test_the_defaults_that_differ():
    theirs = trl_defaults()
    ours = dict(kit.GRPO()) | config_arguments(kit.GRPO(), kit.plan("demo", gpu="t4").budget.setup, "out", on_gpu=True)
    for (name,), (in_trl,), (in_the_kit,) in table("Defaults that differ"):
        assert (theirs[name], repr(ours[name])) == (in_trl, in_the_kit)
