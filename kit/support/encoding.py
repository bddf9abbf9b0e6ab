"""The encoding of a text, among those that the docs list."""

import math

_UNICODE = ("utf_8", "utf_16", "utf_32")
_UNMARKED = ("utf_16_le", "utf_16_be")


def encoding_of(sample: bytes, *code_pages: str) -> str:
    """UTF-8 when nothing fits, so that decoding then names the place of the fault."""
    if sample.isascii() and 0 not in sample:  # the import takes as long as `kit recipes`
        return "utf_8"
    from charset_normalizer import from_bytes

    # The library ranks by how much the result looks like prose, and formulas or a few words do not. So it may
    # reject no encoding for its looks, sees UTF-16 only where there are zero bytes, and cannot outrank UTF-8.
    allowed = ["utf_16", "utf_32", *_UNMARKED] if 0 in sample[:256] else [*_UNICODE, *code_pages]
    found = from_bytes(sample, cp_isolation=allowed, threshold=math.inf, preemptive_behaviour=False)
    fitting = [name for match in found for name in match.could_be_from_charset]
    return "utf_8" if "utf_8" in fitting or not fitting else fitting[0]
