"""Images as the model gets them: upright, in RGB and scaled, each kept once under a name made from its pixels."""

import base64
import hashlib
import io
import os
import re
import urllib.request
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from kit.support.env_vars import cache_folder
from kit.support.errors import Dropped, UsageError

MOST_PIXELS = 64_000_000
MOST_BYTES = 64 * 2**20
MISSING, CORRUPT = "image is missing", "image cannot be read"
ENORMOUS = f"image is over {MOST_PIXELS // 10**6} megapixels or {MOST_BYTES // 2**20} MiB"
NOT_FETCHED, AMBIGUOUS = "image is a URL", "image's path fits files in several of the data's folders"
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # some of Pillow's others start a program
_IN_BASE64 = ("data:", "/9j/", "iVBORw0KGgo")  # a data URL, and how a JPEG and a PNG begin
_FETCH_SECONDS = 30


def store(value: Any, longest_side: int, homes: Sequence[Sequence[Path]] = (), may_fetch: bool = False) -> str:
    """Cache an image (a path, bytes, PIL's or datasets'), and return its name. A relative path is tried in `homes`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow's, about size and damaged metadata
        try:
            image = _prepared(_opened(value, homes, may_fetch), longest_side)
        except Dropped:
            raise
        except Image.DecompressionBombError:
            raise Dropped(ENORMOUS) from None
        except Exception:
            raise Dropped(CORRUPT) from None
    name = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:24] + ".png"
    if not path_of(name).exists():
        encoded = io.BytesIO()
        image.save(encoded, "PNG", compress_level=1)
        keep(path_of(name), encoded.getvalue())
    return name


def path_of(name: str) -> Path:
    return cache_folder() / "images" / Path(name).name


def load(name: str) -> Image.Image:
    if not path_of(name).exists():
        raise UsageError(f"The image {path_of(name)} is gone. Run the command again, which reads the data again.")
    with Image.open(path_of(name), formats=["PNG"]) as image:
        return image.convert("RGB")


def size_of(name: str) -> tuple[int, int]:
    with Image.open(path_of(name), formats=["PNG"]) as image:
        return image.size


def keep(path: Path, content: bytes) -> None:
    """Write a file atomically, since several ranks may write it at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def _opened(value: Any, homes: Sequence[Sequence[Path]], may_fetch: bool) -> Image.Image:
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, Image.Image):
        return value
    if isinstance(value, np.ndarray):
        return Image.fromarray(value)
    if value is None:
        raise Dropped(MISSING)
    if isinstance(value, str) and value.startswith(_IN_BASE64):
        value = base64.b64decode(value.rpartition(",")[2])
    elif isinstance(value, str) and re.match("(?i)https?://", value):
        value = _fetched(value, may_fetch)
    elif isinstance(value, str | os.PathLike):
        with _found(str(value), homes).open("rb") as file:
            value = file.read(MOST_BYTES + 1)
    if len(value) > MOST_BYTES:
        raise Dropped(ENORMOUS)
    return Image.open(io.BytesIO(value), formats=_FORMATS)


def _found(name: str, homes: Sequence[Sequence[Path]]) -> Path:
    name = name.strip().removeprefix("file://")
    for spelling in (name, name.replace("\\", "/")):  # a file made on Windows
        for folders in [*homes, [Path()]]:
            places = (folder / Path(spelling).expanduser() for folder in folders)
            found = {place.resolve() for place in places if os.path.isfile(place)}  # noqa: PTH113 - it never raises
            if len(found) > 1:
                raise Dropped(AMBIGUOUS)
            if found:
                return found.pop()
    raise Dropped(MISSING)


def _fetched(url: str, may_fetch: bool) -> bytes:
    """Download an image once, so that a run resumes on the same images."""
    if not may_fetch:
        raise Dropped(NOT_FETCHED)
    kept = path_of(hashlib.sha256(url.encode()).hexdigest() + ".download")
    if not kept.exists():
        try:
            with urllib.request.urlopen(url, timeout=_FETCH_SECONDS) as response:
                keep(kept, response.read(MOST_BYTES + 1))
        except OSError:
            raise Dropped(MISSING) from None
    return kept.read_bytes()


def _prepared(image: Image.Image, longest_side: int) -> Image.Image:
    if image.width * image.height > MOST_PIXELS:
        raise Dropped(ENORMOUS)
    if image.mode in ("I", "F"):
        raise Dropped("image has 32-bit values, whose range is unknown")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting it would clip nearly every value to white
        image = image.point(lambda value: value / 256)
    if image.has_transparency_data:  # on black, a drawing's black lines would vanish
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS)
    image.info.clear()
    return image
