"""Drafts for tasks with a short answer: maths, choices, and questions about pictures."""

import re
from pathlib import Path
from typing import Any

from PIL import Image

from kit.data.mapping.columns import Columns, cell, path_named
from kit.data.mapping.row_images import parsed_list
from kit.recipe.loading import literal
from kit.recipe.locations import DATA_SUFFIXES, suffix_of
from kit.rewards.answers.grading import final_gold
from kit.scaffold.draft import Code, Draft
from kit.scaffold.source_head import SourceHead, most
from kit.support.errors import UsageError

IMAGE_SIDE = 640
_VISION_MODEL = "Qwen/Qwen3-VL-4B-Instruct"
_MOST_LABELS = 30
_IMAGE_NAME = re.compile(r"^data:image/|^/9j/|^iVBORw0KGgo|\.(?i:png|jpe?g|webp|gif|bmp|tiff?|avif)$")
_WITH_FORMAT = "[*rewards.bundles.format(), (rewards.{}(), 2.0)]"
_IMAGES = """def pictures(folder):
    \"\"\"Each picture's label is the name of the folder that it is in.\"\"\"
    files = sorted(Path(folder).glob("[!.]*/[!.]*"))
    return [{"image": str(file.resolve()), "prompt": QUESTION, "answer": file.parent.name} for file in files]"""


def maths(sample: SourceHead) -> Draft:
    columns = sample.prompt_and_gold("the answers")
    golds = sample.golds(columns)
    if not most(golds, final_gold):
        problem = "The golds have no final answer: one is short, boxed, or ends in a #### line."
        raise sample.refusal(problem, "--set data.answer=COLUMN, or another --task")
    draft = Draft("work through problems and mark its answer", _for_numbers(golds), columns._asdict())
    draft.grpo["max_new_tokens"] = 768
    if not sample.reader(columns).reading and not most(golds, _has_a_digit):
        draft.notes.append("Few golds hold a number. For answers in words, --task choice fits better.")
    return _with_context(draft, sample, columns)


def choice(sample: SourceHead) -> Draft:
    columns = sample.prompt_and_gold("the answers")
    return _with_context(_in_words(sample, columns), sample, columns)


def vision(sample: SourceHead) -> Draft:
    draft = _of_folders(sample) or _of_rows(sample)
    draft.model, draft.bits, draft.goal = _VISION_MODEL, 4, "answer questions about pictures"
    draft.data["max_image_side"] = IMAGE_SIDE
    return draft


def _for_numbers(golds: list[Any]) -> str:
    """The usual bundle also rewards a whole number, which must not pull against a right answer."""
    finals = filter(None, map(final_gold, golds))
    are_whole = all(re.fullmatch(r"-?[\d,]+", final) for final in finals)
    return "rewards.bundles.correctness()" if are_whole else _WITH_FORMAT.format("correctness")


def _in_words(sample: SourceHead, columns: Columns) -> Draft:
    golds, reader = sample.golds(columns), sample.reader(columns)
    if reader.reading or most(golds, lambda gold: re.fullmatch(r"\(?[A-J]\)?", str(gold))):
        return Draft("reason, and pick the right choice", _WITH_FORMAT.format("choice"), columns._asdict())
    if most(golds, lambda gold: isinstance(gold, str) and len(gold.split()) > 12):
        raise sample.refusal("There are no choices, and the golds are no short answers.", "--set data.answer=COLUMN")
    draft = Draft("reason, and give a short answer", _WITH_FORMAT.format("exact_match"), columns._asdict())
    if labels := _labels(sample, columns.answer):
        draft.data["template"] = sample.template(columns, sample.context(columns), _one_of(labels))
    return draft


def _labels(sample: SourceHead, column: str | None) -> list[str]:
    """The golds of the whole source, if they are a few that repeat. A file may be sorted by them."""
    seen: set[str] = set()
    count = 0
    for row in sample.read() if column else ():
        gold, count = cell(row, column), count + 1
        seen |= set() if gold is None else {str(gold).strip()} - {""}
        if len(seen) > _MOST_LABELS or isinstance(gold, list | dict):
            return []
    if count < 3 * len(seen):
        return []
    if seen and all(label.isdecimal() for label in seen) and not sample.data.template:
        problem = "The golds are numbers, and there are no choices to say what they stand for."
        raise sample.refusal(problem, "--set 'data.template={prompt} Answer 0 for ..., or 1 for ...'")
    return sorted(seen)


def _one_of(labels: list[str]) -> str:
    return f"Answer with one of: {', '.join(labels)}."


def _with_context(draft: Draft, sample: SourceHead, columns: Columns) -> Draft:
    context = sample.context(columns)
    if not context or draft.data.get("template") or sample.data.template:
        return draft
    if not sample.reader(columns).reading:
        draft.data["template"] = sample.template(columns, context)
    elif all(isinstance(row.get(columns.prompt), str) for row in sample.rows):  # a template would lose the choices
        parts = ", ".join(f"row.get({literal(name)})" for name in [*context, columns.prompt])
        joined = f'"\\n\\n".join(filter(None, [{parts}]))'
        draft.definitions.append(f"def with_context(row):\n    return row | {{{literal(columns.prompt)}: {joined}}}")
        draft.data["map"] = Code("with_context")
    return draft


def _of_folders(sample: SourceHead) -> Draft | None:
    """A folder for each label, and no table."""
    root = Path(sample.data.source)
    if not root.is_dir() or any(suffix_of(file) in DATA_SUFFIXES for file in root.rglob("*")):
        return None
    folder = root / "train" if (root / "train").is_dir() else root
    labels = sorted({file.parent.name for file in folder.glob("[!.]*/[!.]*") if _IMAGE_NAME.search(file.name)})
    if len(labels) < 2:
        raise UsageError(
            f"{root} has no answers. Put its pictures in a folder for each label, or add a metadata.csv with the "
            "columns file_name, question and answer."
        )
    draft = Draft("", _WITH_FORMAT.format("exact_match"), {"source": Code(f"pictures({literal(str(folder))})")})
    if folder != root and (root / "test").is_dir():
        draft.data["held_out_source"] = Code(f"pictures({literal(str(root / 'test'))})")
    draft.data["image"] = "image"
    draft.imports = ["from pathlib import Path"]
    draft.definitions = [f"QUESTION = {literal(f'What does the picture show? {_one_of(labels)}')}", _IMAGES]
    return draft


def _of_rows(sample: SourceHead) -> Draft:
    option = "--set data.image=COLUMN"
    if sample.data.image:
        image: str | None = path_named(sample.data.image, sample.rows, "data.image")
    else:
        found = sample.holding(_is_an_image)
        image = sample.named("decoded_image", "image", "images") if len(found) > 1 else None
        image = image if image in found else sample.the_one(_is_an_image, "images", option)
    if not image and not sample.holding(_shows_an_image):
        raise sample.refusal("No column holds images.", option)
    gold = sample.gold(beside=[image])
    if gold and not sample.prompt(gold, image):
        return _without_questions(sample, gold, image)
    columns = sample.prompt_and_gold("the answers", None, image)
    golds = sample.golds(columns)
    if not sample.reader(columns).reading and most(golds, _is_a_number):
        draft = Draft("", _for_numbers(golds), columns._asdict())
    else:
        draft = _in_words(sample, columns)
    draft.data["image"] = image
    return _with_context(draft, sample, columns)


def _without_questions(sample: SourceHead, gold: str, image: str | None) -> Draft:
    if sample.data.template:
        question = "" if "{prompt}" in sample.data.template else sample.data.template
    else:
        labels = [] if most(sample.cells(gold), _is_a_number) else _labels(sample, gold)
        question = f"What does the picture show? {_one_of(labels)}" if labels else ""
    if not question:
        options = "--set data.prompt=COLUMN, or one question for all: --set 'data.template=QUESTION'"
        raise sample.refusal("No column clearly holds the question.", options)
    sample.data = sample.data.replace(template=None)
    golds = sample.cells(gold)
    rewards = _for_numbers(golds) if most(golds, _is_a_number) else _WITH_FORMAT.format("exact_match")
    data = {"map": Code('lambda row: row | {"prompt": QUESTION}'), "prompt": "prompt", "answer": gold, "image": image}
    return Draft("", rewards, data, definitions=[f"QUESTION = {literal(question)}"])


def _is_an_image(value: Any) -> bool:
    first = next(iter(parsed_list(value)), None)
    if isinstance(first, dict):
        return bool(first.get("bytes") or first.get("path"))
    return isinstance(first, bytes | Image.Image) or (isinstance(first, str) and bool(_IMAGE_NAME.search(first)))


def _shows_an_image(chat: Any) -> bool:
    return isinstance(chat, list) and "'type': 'image" in repr(chat)


def _is_a_number(gold: Any) -> bool:
    return bool(re.fullmatch(r"[-$]?[\d.,/]+%?", final_gold(gold) or ""))


def _has_a_digit(gold: Any) -> bool:
    return bool(re.search(r"\d", final_gold(gold) or ""))
