"""One way to show a result: as tables and notes, in a terminal or a notebook, with text kept as text."""

import html
import io
from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from kit.support.text import printable


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Note:
    text: str
    style: str = ""
    """A Rich style; HTML keeps only whether there is one."""


Block = Table | Note | str


def literal(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def number(value: float | None, spec: str = ".3f") -> str:
    return "-" if value is None else format(value, spec)


def to_rich(blocks: Sequence[Block]) -> Group:
    parts: list[RenderableType] = []
    for block in blocks:
        if isinstance(block, Table):
            table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for title in block.header:
                table.add_column(literal(title), overflow="fold")
            for row in block.rows:
                table.add_row(*map(literal, row))
            parts += [table, Text()]
        else:
            parts.append(literal(block) if isinstance(block, str) else literal(block.text, block.style))
    return Group(*parts)


def to_html(blocks: Sequence[Block]) -> str:
    def element(tag: str, text: str, style: str = "") -> str:
        css = f"white-space:pre-wrap;text-align:left;vertical-align:top;{style}"
        return f'<{tag} style="{css}">{html.escape(printable(text))}</{tag}>'

    parts = []
    for block in blocks:
        if isinstance(block, Table):
            rows = ["".join(element("th", title) for title in block.header)]
            rows += ["".join(element("td", cell) for cell in row) for row in block.rows]
            parts.append("<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>")
        elif isinstance(block, Note):
            parts.append(element("p", block.text, "font-weight:600" if block.style else ""))
        else:
            parts.append(element("p", block))
    # The classes stop MathJax from typesetting whatever sits between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


class Shown:
    """A result that prints, renders in Rich and shows in a notebook from one list of blocks."""

    def _blocks(self) -> Sequence[Block]:
        raise NotImplementedError

    def __rich__(self) -> Group:
        return to_rich(self._blocks())

    def _repr_html_(self) -> str:
        return to_html(self._blocks())

    def __str__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=110, force_jupyter=False, color_system=None).print(self)
        return text.getvalue().rstrip()


@dataclass(frozen=True)
class Page(Shown):
    """A result that is nothing but what it shows."""

    blocks: Sequence[Block]

    def _blocks(self) -> Sequence[Block]:
        return self.blocks
