"""95% intervals for a mean of paired differences: over prompts, and over seeds as well."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

BySeed = Sequence[Sequence[float]]
"""For each seed, the scores of the same prompts."""


def span_of(scores: Sequence[float]) -> float:
    """The range of a score: over all that was seen, and over 0 to 1 if it lies there."""
    low, high = min(scores), max(scores)
    return 1.0 if low >= 0 and high <= 1 else max(high, 0) - min(low, 0)


def paired_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    low, high = _unbounded(before, after)
    span = span_of([*before, *after])
    return max(low, -span), min(high, span)


def interval_over_seeds(before: BySeed, after: BySeed, same_runs: bool) -> tuple[float, float]:
    """The interval over prompts for the seeds' average, widened by how far the seeds disagree.

    `same_runs` says that each row of `after` is the run of that row of `before`, as for a gain.
    """
    old, new = np.array(before, dtype=float), np.array(after, dtype=float)
    centre = float(new.mean() - old.mean())
    low, high = _unbounded(old.mean(axis=0).tolist(), new.mean(axis=0).tolist())
    margin = _margin_of_seeds([new - old] if same_runs else [old, new])
    span = span_of([*old.flat, *new.flat])
    return max(centre - math.hypot(centre - low, margin), -span), min(centre + math.hypot(high - centre, margin), span)


def _margin_of_seeds(samples: Sequence[np.ndarray]) -> float:
    """Welch's margin for the seeds' means, less the noise of single replies, which the prompts' interval holds."""
    from scipy.special import stdtrit

    variance = noise = weight = 0.0
    for scores in samples:
        seeds, prompts = scores.shape
        if seeds == 1:
            continue
        of_mean = scores.mean(axis=1).var(ddof=1) / seeds
        variance += of_mean
        weight += of_mean**2 / (seeds - 1)
        residuals = scores - scores.mean(axis=0) - scores.mean(axis=1, keepdims=True) + scores.mean()
        noise += (residuals**2).sum() / ((seeds - 1) * max(prompts - 1, 1)) / scores.size
    if variance <= noise or not weight:
        return 0.0
    return float(stdtrit(variance**2 / weight, 0.975)) * math.sqrt(variance - noise)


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
