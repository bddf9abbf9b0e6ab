"""A 95% interval for a mean of paired differences."""

import math
import statistics
from collections.abc import Sequence

_Z = statistics.NormalDist().inv_cdf(0.975)


def paired_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """Student's interval where the differences are spread out.

    Right-or-wrong scores give differences that are mostly 0, and there Student's interval is far too narrow:
    with none that changed, it has no width. So such differences get one made-up gain and one made-up loss
    first, which for 0/1 scores is Bonett and Price's adjusted interval.
    """
    differences = [new - old for old, new in zip(before, after, strict=True)]
    count, centre = len(differences), statistics.fmean(differences)
    if len({round(difference, 9) for difference in differences}) > max(count / 2, 4):
        from scipy.special import stdtrit

        half = float(stdtrit(count - 1, 0.975)) * statistics.stdev(differences) / math.sqrt(count)
        return centre - half, centre + half
    size = max(map(abs, differences)) or max(before) - min(before) or 1.0
    padded = [*differences, size, -size]
    middle, half = statistics.fmean(padded), _Z * statistics.pstdev(padded) / math.sqrt(len(padded))
    return max(min(middle - half, centre), -size), min(max(middle + half, centre), size)
