"""The images that a run folder keeps, so that it can be moved: the held-out ones whole, and a thumbnail of each."""

import base64
import io
from collections.abc import Iterable
from pathlib import Path

from kit.core.episodes import Row, images_in
from kit.rendering import image_files
from kit.support.errors import UsageError

_THUMBNAIL = (160, 160)


def keep_whole(run: Path, rows: Iterable[Row]) -> None:
    for name in _names(rows):
        image_files.keep(run / "images" / name, image_files.path_of(name).read_bytes())


def restore(run: Path, rows: Iterable[Row]) -> None:
    """Copy the rows' images into this machine's cache, where the model looks for them."""
    for name in _names(rows):
        if not image_files.path_of(name).exists():
            if not (run / "images" / name).is_file():
                raise UsageError(f"{run} has lost the held-out image images/{name}. --resume writes it again.")
            image_files.keep(image_files.path_of(name), (run / "images" / name).read_bytes())


def keep_thumbnails(run: Path, rows: Iterable[Row]) -> None:
    for name in _names(rows):
        if not _thumbnail(run, name).exists():
            image, encoded = image_files.load(name), io.BytesIO()
            image.thumbnail(_THUMBNAIL)
            image.save(encoded, "JPEG", quality=80)
            image_files.keep(_thumbnail(run, name), encoded.getvalue())


def thumbnails_of(run: Path, row: Row) -> list[str]:
    """The thumbnails of a row's images, as data URLs."""
    files = (_thumbnail(run, name) for name in images_in(row["prompt"]))
    return [
        f"data:image/jpeg;base64,{base64.b64encode(file.read_bytes()).decode()}" for file in files if file.is_file()
    ]


def _thumbnail(run: Path, name: str) -> Path:
    return run / "thumbnails" / f"{Path(name).stem}.jpg"


def _names(rows: Iterable[Row]) -> set[str]:
    return {Path(name).name for row in rows for name in images_in(row["prompt"])}
