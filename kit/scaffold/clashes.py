"""Rows with one prompt and different golds, which a column that the model does not see tells apart."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kit.core.episodes import Row
from kit.data.mapping import prompt_template
from kit.data.mapping.columns import Columns, cell, overlap
from kit.rewards.answers.grading import final_gold
from kit.scaffold.source_head import GOLD_NAME, WORKING, SourceHead

_NOISE = 0.02  # the share of rows that may clash by slips in labelling


class _Case(NamedTuple):
    shown: str
    gold: str
    row: Row


def refuse_hidden_column(sample: SourceHead, columns: Columns, template: str | None) -> None:
    """Ask, since the column could be part of the question, or an annotator's name, or give the gold away."""
    context = sample.context(columns)
    shown = [*context, *prompt_template.paths(template or "")]
    spare = [
        name
        for name in sample.columns
        if not any(overlap(name, used) for used in [*columns, *shown] if used)
        and not (GOLD_NAME.search(name) or name.lower() in WORKING)
    ]
    # Neighbouring rows share prompts in one file, and distant ones in another.
    for rows in (sample.rows, sample.varied) if spare else ():
        reader, cases = sample.reader(columns, rows), []
        for row, question in reader.questions():
            gold = cell(row, columns.answer) if columns.answer else question.reply
            seen = [question.turns, question.listing, *(cell(row, name) for name in shown)]
            cases.append(_Case(repr(seen), final_gold(gold) or str(gold), row))
        if (clashing := _clashing(cases)) <= _NOISE * len(cases):
            continue
        telling = [
            name
            for name in spare
            if 2 * _clashing(cases, name) < clashing and not sample.respells(name, columns.answer)
        ]
        if not telling:
            continue
        name = min(telling, key=lambda name: len({str(cell(row, name)) for row in rows}))
        problem = f"Rows with the same prompt have different golds, and {name!r} tells them apart."
        if reader.reading or not prompt_template.paths(f"{{{name}}}"):  # a template would lose the choices, or the name
            raise sample.refusal(problem, f"its text to {columns.prompt!r} in the file, or take the column out")
        plain = " ".join((template or "{prompt}").split())
        if "input" not in shown and columns.prompt.lower() == "instruction" and sample.named("input"):
            plain += " {input}"
        showing, hiding = (shlex.quote(f"data.template={each}") for each in (f"{plain} ({name}: {{{name}}})", plain))
        raise sample.refusal(problem, f"--set {showing} to show it, or --set {hiding} to leave it out")


def _clashing(cases: Sequence[_Case], column: str | None = None) -> int:
    """The number of rows that share their prompt, and this column's cell, with a row of another gold."""
    golds = defaultdict(list)
    for case in cases:
        golds[case.shown, str(cell(case.row, column))].append(case.gold)
    return sum(len(group) for group in golds.values() if len(set(group)) > 1)
