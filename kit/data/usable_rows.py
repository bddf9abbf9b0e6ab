"""A recipe's sources, read as prompts. The rows that cannot be used are dropped, and counted by reason."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from kit.core.episodes import Row
from kit.data import ambiguity
from kit.data.data_warnings import data_warnings
from kit.data.mapping.columns import column_names, expected_names, find_columns, first_of, optional_columns
from kit.data.mapping.messages import MEDIA
from kit.data.mapping.prompts import EMPTY, PromptMaker, sees, shape_of, system_prompt
from kit.data.mapping.questions import Reader
from kit.data.mapping.row_images import MISMATCHED
from kit.data.mapping.source_shape import SourceShape
from kit.data.readers import sources
from kit.data.tasks import SHARE
from kit.recipe import Data, Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rendering.image_files import CORRUPT, MISSING, NOT_FETCHED
from kit.support.errors import Dropped, UsageError

ROWS_FOR_COLUMNS = 20
MOST_DROPS_IN_A_ROW = 10_000  # after which a generator is taken to have nothing left
ALSO_HELD_OUT = "same prompt as a held-out row"
REMEDIES = {
    "prompt too long": "Raise grpo.max_prompt_tokens, which covers any images and tools, or set data.shorten=true.",
    "no gold": "Check data.answer.",
    "gold has no final answer": "A gold is short, boxed, or ends in a #### line; for free text, use rouge().",
    EMPTY: "Check data.prompt.",
    MEDIA: "Images need a vision model, and audio and files are not read. Take those parts out with data.map.",
    MISSING: "A relative path starts at the data file's folder. If another column has the images, set data.image.",
    CORRUPT: "An image is a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF: its path, its bytes, or a PIL image.",
    NOT_FETCHED: "To download them, set data.fetch_images=true.",
    MISMATCHED: "A prompt needs one <image> or image part for each of its row's images, or none at all.",
    ALSO_HELD_OUT: "Lower data.held_out.",
}


class UsableRows:
    def __init__(self, recipe: Recipe, chat: ChatFormat, data: Data, finish: Callable[[Row], Row]) -> None:
        self.dropped: Counter[str] = Counter()
        self.warnings: list[str] = []
        self.context: tuple[str, ...] = ()
        """The columns that are shown beside the prompt."""
        self.shape: SourceShape | None = None
        """The training source's, which is read first."""
        self._recipe, self._chat, self._data, self._finish = recipe, chat, data, finish
        self._system = system_prompt(recipe)
        self._reading: str | None = None

    def held_out(self, wanted: int) -> Iterator[Row]:
        data, source = self._data, self._data.held_out_source
        if source is None:
            yield from self._read(data, data.held_out_split)
            return
        is_same = isinstance(source, str) and isinstance(data.source, str) and source == data.source
        config = data.config if is_same else None
        other = data.replace(source=source, config=config, split=None, limit=None, held_out_split=None)
        rows = self._read(other, data.held_out_split)
        try:
            yield from itertools.islice(rows, SHARE * wanted if callable(source) else None)
        except UsageError as error:
            raise UsageError(f"data.held_out_source: {error}") from error

    def training(self) -> Iterator[Row]:
        return self._read(self._data)

    def _read(self, data: Data, split: str | None = None) -> Iterator[Row]:
        is_other = data is not self._data
        # One generator may be both sources, and it is seeded by whether it is read as the held-out one.
        read_as = data if is_other else data.replace(held_out_source=None)
        rows = sources.read(read_as, expected_names(data), self.warn, split, sees=bool(self._chat.vision))
        head = list(itertools.islice(rows, ROWS_FOR_COLUMNS))
        if not head:
            raise UsageError("The data has no rows. Check that it is the right source and split.")
        if is_other:
            data = self._for_other_columns(data, head)
        has_images = self._chat.vision and first_of([data.image or "image", "images"], head)
        needs_no_words = self._recipe.environment is not None or (has_images and (data.template or self._system))
        if needs_no_words and not data.prompt and not optional_columns(data, head).prompt:
            head = [row | {"prompt": ""} for row in head]
        columns = find_columns(data, column_names(head), head)
        reader = Reader(self._recipe, data, columns, head, self._reading)
        if len(reader.readings) > 1:  # more rows may settle how the golds name their choices
            head += itertools.islice(rows, ambiguity.ROWS)
            reader = Reader(self._recipe, data, columns, head, self._reading)
        self._reading, self.context = self._reading or reader.reading, self.context or tuple(reader.context)
        shape = shape_of(self._recipe, data, self._chat, reader)
        make = PromptMaker(self._recipe, data, self._chat, shape, reader)
        self.shape = self.shape or shape
        shown = shape.fillers | ({"tools": shape.tools} if shape.tools else {})
        shown |= {f"image {name}": name for name in shape.images}
        if not (callable(data.source) or sees(data, self._chat)):  # those are slow to read ahead
            head = [*head, *ambiguity.affordable(rows)]
            reader.settle_decimals(head)
        if self.shape is shape:  # only these are shown after training
            seen = [name for name in (shape.input, shape.history, shape.system) if name and first_of([name], head)]
            self.shape = shape.model_copy(update={"seen": seen})
        doubts = ambiguity.Doubts(self._recipe, reader, shown, head)
        for warning in [*doubts.require_one_reading(), *data_warnings(self._recipe, data, self._chat, reader, shown)]:
            self.warn(warning)
        misses = 0
        for source in itertools.chain(head, doubts.watched(rows, self.warn)):
            try:
                row = self._finish(make(source))
            except Dropped as reason:
                self.dropped[str(reason)] += 1
                if (misses := misses + 1) >= MOST_DROPS_IN_A_ROW and callable(data.source):
                    raise UsageError(f"The generator makes no usable rows: {self.losses()}") from None
            else:
                misses = 0
                yield row
        if make.shortened:
            self.warn(f"{make.shortened:,} prompts were shortened to fit grpo.max_prompt_tokens.")

    def _for_other_columns(self, data: Data, head: Sequence[Row]) -> Data:
        """Find the prompt and gold columns of a held-out source, which need not have the training source's names."""
        for field, name in (("prompt", data.prompt), ("answer", data.answer)):
            if name and not first_of([name], head):
                data = data.replace({field: None})
                found = getattr(optional_columns(data, head), field)
                self.warn(f"data.held_out_source has no column {name!r}, so its {field} is taken from {found!r}.")
        return data

    def losses(self) -> str:
        counts = ", ".join(f"{reason} ({count:,})" for reason, count in self.dropped.most_common())
        return f"{counts}. {REMEDIES.get(self.dropped.most_common(1)[0][0], '')}".rstrip()

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
