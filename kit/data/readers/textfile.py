"""A text file's lines, whatever saved it, and whether or not it is compressed."""

import codecs
import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, cast

from kit.support.errors import UsageError, one_line

ROW_LIMIT = 1_000_000  # characters
Warn = Callable[[str], None]

_PACKING_LIMIT = 500  # times its own size that a .gz file may unpack to; gzip itself stops near 1,000
_ALWAYS_UNPACKED = 64 << 20
_BINARY = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook",
    b"\x1f\x8b": "a gzip archive",
    b"PAR1": "Parquet",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


def lines(path: Path, encoding: str | None, limit: int = ROW_LIMIT, verbatim: bool = False) -> Iterator[str]:
    """Lines that end in "\\n", unless `verbatim`. None is read past the limit, so a huge one is refused at once."""
    start = _start(path)
    for signature, kind in _BINARY.items():
        if start.startswith(signature):
            raise UsageError(f"{path} is {kind}, not text. Give it its own suffix, or save it as CSV or JSONL.")
    encoding = encoding or json.detect_encoding(start)  # UTF-8, -16 or -32; a code page is never guessed
    try:
        with _opened(path) as raw, io.TextIOWrapper(raw, encoding, "surrogateescape", "" if verbatim else None) as file:
            for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise too_long(path, number, limit)
                is_wide = line.endswith("\0\n") if number == 1 else line[0] == "\0"  # half of UTF-16's line end
                if is_wide or (not line.isascii() and _UNDECODED.search(line)):
                    raise UsageError(
                        f"{path}, line {number}: this is not {encoding} text. Save the whole file as UTF-8. For a "
                        'data file, you can instead set data.encoding, such as "cp1252" for Western Windows.'
                    )
                yield line.lstrip("\ufeff").removesuffix("\x1a")  # marks left by joined or DOS files
    except LookupError:
        raise UsageError(f"data.encoding {encoding!r} is not an encoding. Try utf-8, cp1251 or gbk.") from None
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not whole {encoding} text ({error}). Save it again as UTF-8, or set data.encoding."
        ) from None


def opening(path: Path) -> str:
    """The ASCII characters at the start, which are the same in every encoding."""
    return _start(path).decode("ascii", "ignore").replace("\0", "")


def has_bom(path: Path) -> bool:
    return _start(path).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def size(path: Path) -> int:
    """A file's unpacked size in bytes. A compressed file that is damaged or over its limit is refused."""
    packed = path.stat().st_size
    if not _is_compressed(path):
        return packed
    limit = max(_ALWAYS_UNPACKED, _PACKING_LIMIT * packed)
    with _opened(path) as file:
        unpacked = file.seek(limit + 1)  # it stops at the end
    if unpacked > limit:
        raise UsageError(f"{path} unpacks to over the limit of {_PACKING_LIMIT} times its size. Unpack it first.")
    return unpacked


def too_long(path: Path | str, line: int, limit: int = ROW_LIMIT) -> UsageError:
    return UsageError(f"{path}, line {line}: the row is over the limit of {limit:,} characters. Shorten or remove it.")


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with gzip.open(path) if _is_compressed(path) else path.open("rb") as file:
            yield cast(IO[bytes], file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(
            f"{path} is not a whole gzip file ({one_line(error)}). Fetch it again, or take .gz off its name."
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _start(path: Path) -> bytes:
    with _opened(path) as file:
        return file.read(4096)
