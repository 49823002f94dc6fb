"""Whether a result has become slower than its baseline.

The runs of one measurement share a process and a minute, so they agree better than two measurements
of the same code do. One slow measurement is therefore only a suspicion. It is a slowdown if two
more are slow too, by more than those measurements differ from each other.
"""

from collections.abc import Sequence
from statistics import median

Samples = Sequence[float]

MEASUREMENTS = 3  # that must all be slow
_LEAST_DRIFT = 0.05  # between two measurements. The baseline may have been a lucky one
_LEAST_DRIFT_OF_ONE_RUN = 0.10
_MOST_DRIFT = 0.25  # so that noise cannot excuse any slowdown at all


def seems_slower(baseline: Samples, measurements: Sequence[Samples], tolerance: float) -> bool:
    """Whether the measurements so far all point to a slowdown."""
    # Other programs only ever add time, so a true slowdown shows in the fastest runs too.
    ratios = sorted(
        min(median(each) / median(baseline), min(each) / min(baseline)) for each in measurements
    )
    is_single = min(map(len, [baseline, *measurements])) < 3
    drift = _LEAST_DRIFT_OF_ONE_RUN if is_single else _LEAST_DRIFT
    if len(ratios) >= MEASUREMENTS:
        drift = min(max(drift, ratios[1] / ratios[0] - 1), _MOST_DRIFT)
    return ratios[0] > 1 + tolerance + drift
