"""A text file's lines, whatever saved it."""

import codecs
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from kit.support.errors import UsageError

ROW_LIMIT = 1_000_000  # characters
Warn = Callable[[str], None]

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_BINARY = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook",
    b"\x1f\x8b": "a gzip archive",
    b"PAR1": "Parquet",
}
_CHUNK = 1 << 20


def lines(path: Path, encoding: str | None, warn: Warn, limit: int = ROW_LIMIT) -> Iterator[str]:
    """Lines that end in "\\n". None is read past the limit, so a huge one is refused at once."""
    encoding = encoding or _detect(path, warn)
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise too_long(path, number, limit)
                if not line.isascii() and re.search("[\udc80-\udcff]", line):
                    raise UsageError(
                        f"{path}, line {number}: this is not {encoding} text. "
                        "Save the file as UTF-8, or set data.encoding."
                    )
                yield line.lstrip("\ufeff").removesuffix("\x1a")  # marks left by joined or DOS files
    except LookupError:
        raise UsageError(f"data.encoding {encoding!r} is not an encoding. Try utf-8, cp1251 or gbk.") from None
    except UnicodeError as error:
        raise UsageError(f"{path} is not whole {encoding} text ({error}). Save it again as UTF-8.") from None


def too_long(path: Path | str, line: int, limit: int = ROW_LIMIT) -> UsageError:
    return UsageError(f"{path}, line {line}: the row is over the limit of {limit:,} characters. Shorten or remove it.")


def _detect(path: Path, warn: Warn) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
        for start, kind in _BINARY.items():
            if head.startswith(start):
                raise UsageError(f"{path} is {kind}, not text. Save or unpack it as CSV or JSONL.")
        for mark, encoding in _MARKS:
            if head.startswith(mark):
                return encoding
        if head.count(0) > len(head) / 20:
            return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
        file.seek(0)
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        valid = invalid = 0
        looks_foreign = False
        while chunk := file.read(_CHUNK):
            text = decoder.decode(chunk, final=len(chunk) < _CHUNK)
            if not text.isascii():
                invalid += len(re.findall("[\udc80-\udcff]", text))
                valid += len(re.findall("[^\x00-\x7f\udc80-\udcff]", text))
                looks_foreign = looks_foreign or bool(re.search(rb"[\xa1-\xff]{4}", chunk))
    if not invalid or valid >= invalid or looks_foreign:
        return "utf-8"  # a stray byte, or a script that cannot be guessed, is then refused with its line
    warn(f"{path.name} is not UTF-8, so it was read as Windows-1252. If letters look wrong, set data.encoding.")
    return "cp1252"
