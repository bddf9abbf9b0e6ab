"""The encoding of a text, among those that the docs list."""

import math

_WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]


def encoding_of(sample: bytes, *code_pages: str) -> str:
    """UTF-8 when nothing fits, so that decoding then names the place of the fault."""
    if sample.isascii() and 0 not in sample:  # the import takes as long as `kit recipes`
        return "utf_8"
    from charset_normalizer import from_bytes

    # The library judges by how much the result looks like prose, which formulas and single words do not. So it
    # only says which encodings fit: UTF-8 then comes first, and the right byte order is the one that gives ASCII.
    start = sample[:4096]
    allowed = _WIDE if start.count(0) > len(start) / 20 else ["utf_8", "utf_16", *code_pages]
    fitting = from_bytes(sample, cp_isolation=allowed, threshold=math.inf, preemptive_behaviour=False)
    if not fitting or any("utf_8" in match.could_be_from_charset for match in fitting):
        return "utf_8"
    return max(fitting, key=lambda match: len(str(match).encode("ascii", "ignore"))).encoding
