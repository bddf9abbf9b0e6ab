"""Drafts for tasks with a short answer: maths, choices, labels, and questions about pictures."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from kit.core.episodes import Row
from kit.data.mapping.columns import Columns, cell, path_named
from kit.data.mapping.row_images import parsed_list
from kit.recipe.loading import literal
from kit.recipe.locations import DATA_SUFFIXES, suffix_of
from kit.rewards.answers.grading import final_gold
from kit.rewards.builtin.matching import gold_keys
from kit.scaffold.draft import Code, Draft
from kit.scaffold.gold_forms import formed_gold
from kit.scaffold.source_head import WORKING, SourceHead, is_a_number, is_short, is_worked, most
from kit.support.errors import UsageError

IMAGE_SIDE = 640
_VISION_MODEL = "Qwen/Qwen3-VL-4B-Instruct"
_MOST_REPEATED_SPANS = 30
_IMAGE_NAME = re.compile(r"^data:image/|^/9j/|^iVBORw0KGgo|\.(?i:png|jpe?g|webp|gif|bmp|tiff?|avif)$")
_WITH_FORMAT = "[*rewards.bundles.format(), (rewards.{}(), 2.0)]"
_SAYS_NOTHING = re.compile(r"answer|label|gold|truth|target|^(?:class|out(?:put)?|response|completion|reference)$")
_ANSWERS = {
    "choice": ("pick the right choice", "letter"),
    "label": ("give the right label", "label"),
    "exact_match": ("give a short answer", "answer"),
}
_WHAT_IS_SHOWN = "What does the picture show?"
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
    draft = _for_numbers(sample, columns, columns._asdict())
    if not sample.reader(columns).reading and not most(golds, _has_a_digit):
        draft.notes.append("Few golds hold a number. For answers in words, --task choice fits better.")
    return draft


def choice(sample: SourceHead) -> Draft:
    columns = sample.prompt_and_gold("the answers")
    return _in_words(sample, columns)


def vision(sample: SourceHead) -> Draft:
    sample.has_images = True
    draft = _of_folders(sample) or _of_rows(sample)
    draft.model, draft.goal = _VISION_MODEL, "answer questions about pictures"
    draft.data["max_image_side"] = IMAGE_SIDE
    return draft


def as_text(sample: SourceHead, columns: Columns) -> list[str]:
    """A note, where numbers must be compared as text and not by value."""
    gold = formed_gold(sample, columns)
    note = f"Golds such as {gold!r} must be matched as written. If any equal value is right, use rewards.correctness()."
    return [note] if gold else []


def _for_numbers(sample: SourceHead, columns: Columns, data: dict[str, Any]) -> Draft:
    if notes := as_text(sample, columns):
        rewards = _WITH_FORMAT.format("exact_match")
    elif all(
        re.fullmatch(r"-?\d+(?:,\d{3})*", final) for final in filter(None, map(final_gold, sample.golds(columns)))
    ):
        rewards = "rewards.bundles.correctness()"  # it also rewards a whole number, which no right answer may lose by
    else:
        rewards = _WITH_FORMAT.format("correctness")
    return Draft("work through problems and mark its answer", rewards, data, notes=notes, reasons=True)


def _in_words(sample: SourceHead, columns: Columns) -> Draft:
    golds, reader, data = sample.golds(columns), sample.reader(columns), columns._asdict()
    has_working = most(golds, is_worked) or sample.named(*WORKING) not in (None, *columns)
    asked = [question.text for _, question in reader.questions()]
    are_lettered = most(golds, lambda gold: re.fullmatch(r"\(?[A-J]\)?", final_gold(gold) or ""))
    if reader.reading or (are_lettered and most(asked, lambda text: re.search(r"\bA\W.*\bB\W", text, re.DOTALL))):
        are_sums = most(asked, lambda text: len(re.findall(r"\d[\d.,]*", text)) > 1)
        return _answering(sample, "choice", data, reasons=has_working or are_sums)
    if most(golds, is_worked):
        return Draft("reason, and give a short answer", _WITH_FORMAT.format("correctness"), data, reasons=True)
    labels = sample.labels(columns.answer)
    if labels and not (len(labels) > _MOST_REPEATED_SPANS and are_spans(sample, columns)):
        # The warm start teaches a column of this name, so the reply needs a place for it.
        is_solved = sample.named("solution") not in (None, *columns)
        return _answering(sample, "label", data, _distinct(labels), reasons=is_solved)
    if not most(golds, is_short):
        problem = (
            "There are no choices, and the golds are no short answers. Free text needs rewards.rouge() or a judge."
        )
        raise sample.refusal(problem, "--set data.answer=COLUMN, or copy a recipe: kit new NAME --from qwen-qa-judge")
    return _answering(sample, "exact_match", data, reasons=has_working)


def _answering(
    sample: SourceHead, reward: str, data: dict[str, Any], labels: Sequence[str] = (), *, reasons: bool = False
) -> Draft:
    """A draft whose reply is the bare answer, unless it `reasons` first."""
    goal, noun = _ANSWERS[reward]
    if reasons or sample.reasoning:
        return Draft(f"reason, and {goal}", _WITH_FORMAT.format(reward), data, labels=list(labels), reasons=True)
    name = str(data.get("answer") or "answer").lower().replace("_", " ")
    if reward != "choice" and re.fullmatch(r"[a-z ]{3,30}", name) and not _SAYS_NOTHING.search(name):
        noun = name  # in a table of countries and capitals, nothing else says what is asked
    system = f"Reply with the {noun} alone."
    return Draft(goal, f"[rewards.{reward}()]", data | {"system": system}, labels=list(labels))


def _distinct(labels: list[str]) -> list[str]:
    """The labels, if the reward can tell them all apart."""
    if len(labels) == 1:
        raise UsageError(f"Every gold is {labels[0]!r}, so there is nothing to learn. Add rows with other labels.")
    spelt: dict[str, str] = {}
    for label in labels:
        if (first := spelt.setdefault(min(gold_keys(label), key=len), label)) != label:
            raise UsageError(
                f"The labels {first!r} and {label!r} differ only in case, spacing, quotes or a closing mark. "
                "If they are one label, spell it one way in the data. If they are two, rename one."
            )
    return labels


def are_spans(sample: SourceHead, columns: Columns) -> bool:
    """Whether the golds are copied from their rows' text."""

    def is_copied(row: Row) -> bool:
        text = " ".join(str(cell(row, name)) for name in [columns.prompt, *context])
        return bool(re.search(rf"(?<![\w.]){re.escape(str(cell(row, columns.answer)).strip())}(?!\w)", text))

    context = sample.context(columns)
    return most(sample.rows, is_copied)


def has_no_table(root: Path) -> bool:
    return root.is_dir() and not any(suffix_of(file) in DATA_SUFFIXES for file in root.rglob("*"))


def _of_folders(sample: SourceHead) -> Draft | None:
    """A folder for each label, and no table."""
    root = Path(sample.data.source)
    if not has_no_table(root):
        return None
    folder = root / "train" if (root / "train").is_dir() else root
    labels = sorted({file.parent.name for file in folder.glob("[!.]*/[!.]*") if _IMAGE_NAME.search(file.name)})
    if len(labels) < 2:
        raise UsageError(
            f"{root} has no answers. Put its pictures in a folder for each label, or add a metadata.csv with the "
            "columns file_name, question and answer."
        )
    draft = _answering(sample, "label", {"source": Code(f"pictures({literal(str(folder))})")}, _distinct(labels))
    if folder != root and (root / "test").is_dir():
        draft.data["held_out_source"] = Code(f"pictures({literal(str(root / 'test'))})")
    draft.data["image"] = "image"
    draft.imports = ["from pathlib import Path"]
    draft.definitions = [f"QUESTION = {literal(_WHAT_IS_SHOWN)}", _IMAGES]
    return draft


def _of_rows(sample: SourceHead) -> Draft:
    option = "--set data.image=COLUMN"
    if sample.data.image:
        image: str | None = path_named(sample.data.image, sample.rows, "data.image")
    else:
        found = sample.holding(is_an_image)
        image = sample.named("decoded_image", "image", "images") if len(found) > 1 else None
        image = image if image in found else sample.the_one(is_an_image, "images", option)
    if not image and not sample.holding(shows_an_image):
        raise sample.refusal("No column holds images.", option)
    gold = sample.gold(beside=[image])
    if gold and not sample.prompt(gold, image):
        return _without_questions(sample, gold, image)
    columns = sample.prompt_and_gold("the answers", None, image)
    golds = sample.golds(columns)
    if not sample.reader(columns).reading and most(golds, is_a_number):
        draft = _for_numbers(sample, columns, columns._asdict())
    else:
        draft = _in_words(sample, columns)
    draft.data["image"] = image
    return draft


def _without_questions(sample: SourceHead, gold: str, image: str | None) -> Draft:
    sample.refuse_other_golds(Columns("", gold), image)
    golds = sample.cells(gold)
    labels = [] if most(golds, is_a_number) else _distinct(sample.labels(gold))
    if sample.data.template:
        question = "" if "{prompt}" in sample.data.template else sample.data.template
    else:
        question = _WHAT_IS_SHOWN if labels else ""
    if not question:
        options = "--set data.prompt=COLUMN, or one question for all: --set 'data.template=QUESTION'"
        raise sample.refusal("No column clearly holds the question.", options)
    sample.data = sample.data.replace(template=None)
    data = {"map": Code('lambda row: row | {"prompt": QUESTION}'), "prompt": "prompt", "answer": gold, "image": image}
    if most(golds, is_a_number):
        draft = _for_numbers(sample, Columns("", gold), data)
    else:
        draft = _answering(sample, "label" if labels else "exact_match", data, labels)
    draft.definitions.append(f"QUESTION = {literal(question)}")
    return draft


def is_an_image(value: Any) -> bool:
    first = next(iter(parsed_list(value)), None)
    if isinstance(first, dict):
        return bool(first.get("bytes") or first.get("path"))
    return isinstance(first, bytes | Image.Image) or (isinstance(first, str) and bool(_IMAGE_NAME.search(first)))


def shows_an_image(chat: Any) -> bool:
    return isinstance(chat, list) and "'type': 'image" in repr(chat)


def _has_a_digit(gold: Any) -> bool:
    return bool(re.search(r"\d", final_gold(gold) or ""))
