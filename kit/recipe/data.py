"""Where a recipe's prompts come from."""

import copy
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from kit.recipe.frozen import Part
from kit.recipe.kinds import Count
from kit.recipe.locations import is_local
from kit.support.errors import UsageError


class Data(Part):
    """Where the prompts come from."""

    source: Any
    """A hub id, a file, a list of files, a glob, a folder, a Dataset, a list of rows, or a generator."""
    config: str | None = None
    """The hub dataset's configuration."""
    split: str | None = None
    """The hub dataset's split, such as "train[:1000]". None: "train"."""
    limit: Count | None = None
    """Read only this many rows of the source."""
    prompt: str | None = None
    """The column with the prompt: text, messages or ShareGPT turns. None: find it by its name."""
    answer: str | Literal[False] | None = None
    """The column with the gold; dots reach inside one. None: find it by its name. False: the data has no gold."""
    gold_is: Literal["label", "text", "index", "index_from_1", "list"] | None = None
    """How a gold names its choice; "list" if it is a list saved as text. None: tell from the rows, or stop."""
    decimal: Literal[".", ","] | None = None
    """The decimal sign of the golds. None: tell from the whole column, or stop."""
    context: tuple[str, ...] | None = None
    """The columns to show with the prompt, such as a passage. `[]`: none. None: find them by their names."""
    template: str | None = None
    """The user's turn, with `{prompt}` for the prompt and `{name}`, `{name[0]}` or `{name.key}` for other columns."""
    system: str | Path | None = None
    """The system prompt, or a `Path` to it. None: the bundle's. "": none at all."""
    example: tuple[str, str] | None = None
    """A question and a reply, shown before every prompt."""
    shorten: bool = False
    """Cut the end off a prompt that is too long, keeping the template whole. False: drop the row."""
    shuffle: bool = True
    """Whether to train in a seeded random order."""
    held_out: Annotated[int, Field(ge=0)] | None = None
    """How many prompts to keep for evaluation. None: a fifth, up to 128."""
    held_out_split: str | None = None
    """Take the held-out prompts from this split of the hub dataset, or of `held_out_source`."""
    encoding: str | None = None
    """A text file's encoding, such as cp1252. None: UTF-8, UTF-16 or UTF-32."""
    map: Callable[[dict[str, Any]], Any] | None = None
    """A function from a source's row to a row, or to None to drop it. It comes before the columns are found."""
    held_out_source: Any = None
    """Take the held-out prompts from this other source, such as a file or a hub id."""
    continue_reply: bool = False
    """Have the model continue a prompt's final assistant turn. False: that turn is taken off."""
    good_reply: str | Callable[[dict[str, Any]], Any] | None = None
    """A column, or a function of a row, with a reply that deserves full marks. The check tries the rewards on it."""
    prove: bool | Count = True
    """Drop the rows on which the reward cannot tell the gold from wrong replies. A number: try that many rows."""
    image: str | Literal[False] | None = None
    """The column with a row's image or images. None: `image` or `images`, if the model can see. False: none."""
    max_image_side: Annotated[int, Field(ge=16, le=8192)] = 1024
    """A larger image is scaled down to this many pixels on its longer side."""
    fetch_images: bool = False
    """Download images that are given by an http or https URL. False: their rows are dropped."""

    def __init__(self, source: Any = None, **fields: Any) -> None:
        super().__init__(source=source, **fields)

    @field_validator("source")
    @classmethod
    def _readable_twice(cls, source: Any) -> Any:
        if isinstance(source, Iterator):
            start = itertools.tee(source, 1)[0]
            return lambda: copy.copy(start)
        if isinstance(source, os.PathLike) or (isinstance(source, str) and source.startswith("~")):
            return str(Path(source).expanduser())
        if source is None or not (callable(source) or hasattr(source, "__iter__")):
            raise UsageError(f"Data needs a hub id, a file, a Dataset, a list or a generator; got {source!r}.")
        return source

    @field_validator("context", mode="before")
    @classmethod
    def _one_or_several(cls, names: Any) -> Any:
        return (names,) if isinstance(names, str) else tuple(names) if isinstance(names, list) else names

    @field_validator("held_out_source")
    @classmethod
    def _like_the_source(cls, source: Any) -> Any:
        return None if source is None else cls._readable_twice(source)

    def _implied_by(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        reset = ["config", "split"] if "source" in changes and is_local(changes["source"]) else []
        has_other = changes.get("held_out_source", self.held_out_source) is not None
        owner = "held_out_source" if has_other else "source"  # of held_out_split
        if owner in changes and is_local(changes[owner]):
            reset.append("held_out_split")
        return dict.fromkeys(reset)
