"""A 95% interval for a mean of paired differences."""

import math
import statistics
from collections.abc import Sequence


def span_of(scores: Sequence[float]) -> float:
    """How far such a score can move: over all that was seen, and over 0 to 1 if it lies there."""
    low, high = min(scores), max(scores)
    return 1.0 if low >= 0 and high <= 1 else max(high, 0) - min(low, 0)


def paired_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    low, high = _unbounded(before, after)
    span = span_of([*before, *after])
    return max(low, -span), min(high, span)


def _unbounded(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """Student's interval, corrected for differences that take few values.

    Right-or-wrong scores give differences that are mostly 0, and there Student's interval is far too narrow:
    with none that changed, it has no width. So such differences get one made-up gain and one made-up loss
    first, which for 0/1 scores is Bonett and Price's adjusted interval.
    """
    from scipy.special import ndtri, stdtrit

    differences = [new - old for old, new in zip(before, after, strict=True)]
    count, centre = len(differences), statistics.fmean(differences)
    if len({round(difference, 9) for difference in differences}) > max(count / 2, 5):
        half = float(stdtrit(count - 1, 0.975)) * statistics.stdev(differences) / math.sqrt(count)
        return centre - half, centre + half
    size = max(map(abs, differences)) or max(before) - min(before) or 1.0
    padded = [*differences, size, -size]
    middle, error = statistics.fmean(padded), statistics.pstdev(padded) / math.sqrt(len(padded))
    if set(differences) <= {-1, 0, 1}:
        half = float(ndtri(0.975)) * error
        return min(middle - half, centre), max(middle + half, centre)
    # Graded scores may hold larger changes than any seen, so the interval stays about the observed mean.
    half = float(stdtrit(len(padded) - 1, 0.975)) * error
    return centre - half, centre + half
