"""`kit predict`."""

import contextlib
import filecmp
import hashlib
import itertools
import json
import os
import pickle
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kit.commands.predict_journal import Answer, Journal
from kit.commands.predict_rows import Answerer
from kit.commands.run import RunLike
from kit.commands.trained_model import TrainedModel, warn
from kit.core.episodes import Row
from kit.data import writers
from kit.data.mapping.columns import expected_names
from kit.data.readers import sources, textfile
from kit.data.store import RowStore
from kit.data.usable_rows import ROWS_FOR_COLUMNS
from kit.recipe import Data
from kit.recipe.loading import RecipeLike
from kit.recipe.locations import listed_files, matches, suffix_of
from kit.report.meter import metering
from kit.rewards.definition import Reach
from kit.runs import files, outputs
from kit.support.display import Block, Shown, Table
from kit.support.errors import Interrupted, UsageError
from kit.support.log import quietly
from kit.support.strict_json import to_json

MOST_ROWS, MOST_COLUMNS = 10_000_000, 10_000
_ROWS_AT_ONCE = 1024
_MOST_REASONS = 10
_LONGEST_NAME = 230  # bytes, which leaves room for the suffixes of the journal and the partial file


@dataclass(frozen=True)
class Predictions(Shown):
    """What `kit.predict` wrote to a file."""

    out: Path
    rows: int
    errors: dict[str, int]
    """How many rows are marked, by reason."""

    def as_json(self) -> dict[str, Any]:
        return {"out": str(self.out), "rows": self.rows, "errors": [list(each) for each in self.errors.items()]}

    def _blocks(self) -> Sequence[Block]:
        marked = [[reason, f"{count:,}"] for reason, count in self.errors.items()]
        return [f"Wrote {self.rows:,} rows to {self.out}.", *([Table(["error", "rows"], marked)] if marked else [])]


class _Input:
    """A source, read once and kept on disk: a bad row stops the command before any is answered."""

    def __init__(self, data: Data, model: TrainedModel) -> None:
        self.store, self.columns = RowStore(), dict[str, None]()
        self.sample: list[Row] = []
        """The first rows, and each that has a new column."""
        digest, warnings = hashlib.sha256(), dict[str, None]()
        has_map, shape = bool(model.info.recipe.data.map), model.shape
        expected = expected_names(data) | {name.lower() for name in [*model.inputs, shape.answer] if name}
        for written, read in sources.read_verbatim(data, expected, warnings.setdefault, decodes=has_map):
            if len(self.store) < ROWS_FOR_COLUMNS or written.keys() - self.columns.keys():
                self.sample.append(read)
                self.columns |= dict.fromkeys(written)
            if len(self.store) == MOST_ROWS or len(self.columns) > MOST_COLUMNS:
                raise UsageError(f"The limit is {MOST_ROWS:,} rows and {MOST_COLUMNS:,} columns. Split the data.")
            self.store.append(both := {"written": written, "read": read})
            digest.update(json.dumps(both, skipkeys=True, default=lambda value: pickle.dumps(value).hex()).encode())
        if not self.store:
            raise UsageError("The data has no rows. Check that it is the right source and split.")
        self.digest = digest.hexdigest()
        self.added = _free_names(self.columns)
        """The names of an answer's columns."""
        if self.added != list(Answer._fields):
            warnings[f"The rows' own columns are kept, so the answers are in {', '.join(self.added)}."] = None
        for warning in warnings:
            warn(_with_flags(warning))

    def with_answers(self, journal: Journal) -> Iterator[Row]:
        for row, answer in zip(self.store, journal.answers(), strict=True):
            yield row["written"] | dict(zip(self.added, answer, strict=True))


def predict(
    run: RunLike,
    rows: Any,
    out: str | Path | None = None,
    *,
    base: bool = False,
    checkpoint: int | str | None = None,
    temperature: float | None = None,
    trust_remote_code: bool = False,
    recipe: RecipeLike | None = None,
    split: str | None = None,
    config: str | None = None,
    encoding: str | None = None,
) -> Any:
    """Answer every row, prompted as in training. Returns the same rows, with `reply`, `prediction` and `error` added.

    `rows` is any source that `Data` takes, or a `Data` that says how to read one. With `out`, a new .csv, .jsonl or
    .parquet file, they are written there, the same call goes on after an interruption, and a summary is returned.
    With `base`, the base model answers. `data.map`, tools, an environment and an agent come from `recipe`.
    `split` and `config` are a dataset's, or `config` names a workbook's sheet. `encoding` is a text file's.
    """
    data = rows if isinstance(rows, Data) else Data(rows)
    data = data.replace(split=split or data.split, config=config or data.config, encoding=encoding or data.encoding)
    path = None if out is None else _usable(out, data)
    model = TrainedModel(run, checkpoint, trust_remote_code, recipe, temperature)
    model.require_code("data.map", "tools", "environment", "agent")
    basis = _basis(model, base)  # before any of the user's code is called
    try:
        given = _read(data, model)
    except UsageError as error:
        raise UsageError(_with_flags(str(error))) from None
    answerer = Answerer(model, data.source, given.sample)
    with tempfile.TemporaryDirectory() as scratch:
        journal, is_spent = Journal(_journal_of(path or Path(scratch, "rows")), len(given.store)), False
        try:
            if changed := journal.begin(basis | {"the input": given.digest}):
                warn(f"Starting again, since the earlier answers were for another version of {' and '.join(changed)}.")
            _answer_all(model, answerer, given, journal, base)
            if path is None:
                return list(given.with_answers(journal))
            _write(path, given, journal, data)
            errors = Counter(re.split(r":| \(", answer.error)[0] for answer in journal.answers() if answer.error)
            is_spent = True
            return Predictions(path, len(given.store), dict(errors.most_common(_MOST_REASONS)))
        except KeyboardInterrupt:
            if path is None:
                raise
            done = f"{journal.done.count(1):,} of {len(given.store):,}"
            raise Interrupted(f"Stopped after {done} rows. To go on, run the same command again.") from None
        finally:
            journal.close(is_spent)


def _read(data: Data, model: TrainedModel) -> _Input:
    """Read the rows as training's were. Their file may be UTF-8 though training's was not."""
    trained = model.recipe.data
    data = data.replace(decimal=data.decimal or trained.decimal)
    if trained.encoding and not data.encoding:
        with contextlib.suppress(UsageError):
            return _Input(data, model)
        data = data.replace(encoding=trained.encoding)
    return _Input(data, model)


def _with_flags(message: str) -> str:
    """A reader's message, with this command's options in place of a recipe's fields."""
    message = message.removesuffix(" Use data.limit and data.held_out.")
    return re.sub(r"(?<![\w/])data\.(encoding|config|split)\b(?!\.\w)", r"--\1", message)


def _answer_all(model: TrainedModel, answerer: Answerer, given: _Input, journal: Journal, base: bool) -> None:
    if not (left := journal.done.count(0)):
        return
    model.load()
    waiting = ((place, given.store[place]["read"]) for place, is_done in enumerate(journal.done) if not is_done)
    with metering() as meter, quietly(), model.untrained() if base else contextlib.nullcontext():

        def note(place: int, answer: Answer) -> None:
            journal.add(place, answer)
            meter.count()

        meter.phase(f"Answering {'' if left == len(journal.done) else 'the remaining '}{left:,} rows", left)
        while batch := list(itertools.islice(waiting, _ROWS_AT_ONCE)):
            answerer.answer(batch, note)
            files.sync(journal.path)


def _basis(model: TrainedModel, base: bool) -> dict[str, str]:
    """Digests of all but the input that answers depend on."""
    weights = hashlib.sha256(b"base" * base)
    for shard in sorted(model.weights.glob("*.safetensors")):
        with shard.open("rb") as file:
            weights.update(hashlib.file_digest(file, "sha256").digest())
    info, code = model.info, model.code
    checksum = code and Reach([code.data.map, code.tools, code.environment, code.agent]).checksum
    settings = [info.recipe.as_json(), info.system_prompt, info.chat_template, model.shape, model.params, checksum]
    return {"the weights": weights.hexdigest(), "the settings": hashlib.sha256(to_json(settings).encode()).hexdigest()}


def _usable(out: str | Path, data: Data) -> Path:
    if any(len(os.fsencode(part)) > _LONGEST_NAME for part in Path(out).parts):
        raise UsageError(f"--out has a name over the limit of {_LONGEST_NAME} bytes. Shorten it.")
    path = outputs.located(out)
    if path.suffix.lower() not in writers.SUFFIXES:
        raise UsageError(f"Cannot write {path.name}. Give --out one of the suffixes {', '.join(writers.SUFFIXES)}.")
    outputs.require_usable(path, "--out")
    if any(path.resolve().is_relative_to(each.resolve()) for each in _paths_of(data.source)):
        raise UsageError(f"{path} is the input, or in its folder. Give --out another path.")
    # With its journal still there, it may be the whole result, which `_write` can tell.
    if path.is_dir() or path.is_symlink() or (path.exists() and not _journal_of(path).exists()):
        raise _taken(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _write(path: Path, given: _Input, journal: Journal, data: Data) -> None:
    for leftover in [each for each in path.parent.iterdir() if files.meant_for(each) == path.name]:
        files.remove(leftover)
    columns = [*given.columns, *given.added]
    first = next((each for each in _paths_of(data.source) if each.is_file()), None)
    with files.replacing(path) as partial:
        if path.suffix.lower() == ".jsonl":
            writers.write_jsonl(partial, given.with_answers(journal))
        elif path.suffix.lower() == ".csv":
            writers.write_csv(partial, given.with_answers(journal), columns, given.added, _is_from_excel(first))
        else:
            writers.write_parquet(partial, lambda: given.with_answers(journal), columns, _types(first, given.added))
        if path.exists() and not filecmp.cmp(path, partial, shallow=False):
            raise _taken(path)


def _types(file: Path | None, added: Sequence[str]) -> dict[str, Any]:
    import pyarrow
    import pyarrow.parquet

    fields = pyarrow.parquet.read_schema(file) if file and suffix_of(file) == ".parquet" else []
    return {field.name: field.type for field in fields} | dict.fromkeys(added, pyarrow.string())


def _is_from_excel(file: Path | None) -> bool:
    return file is not None and (suffix_of(file) == ".xlsx" or textfile.has_bom(file))


def _paths_of(source: Any) -> list[Path]:
    """The local files or folder that a source names."""
    if isinstance(source, str) and Path(source).is_dir():
        return [Path(source)]
    names = [source] if isinstance(source, str) else listed_files(source) or []
    return [Path(file) for name in names for file in matches(name)]


def _free_names(columns: dict[str, None]) -> list[str]:
    """The answer's column names. One that the rows have already gets the first free number: `reply_2`."""
    taken = {str(name).strip().lower() for name in columns}
    options = (itertools.chain([name], map(f"{name}_{{}}".format, itertools.count(2))) for name in Answer._fields)
    return [next(name for name in each if name not in taken) for each in options]


def _journal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.progress")


def _taken(path: Path) -> UsageError:
    return UsageError(f"{path} exists, and was left as it is. Delete it, or give --out another name.")
