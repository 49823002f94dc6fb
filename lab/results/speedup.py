"""How much faster one thing is than another, as far as their noise lets anyone say."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from lab.analysis.verdict import Speedup, Timing
from lab.records.errors import LabError
from lab.records.units import is_number


def speedup(before: Any, after: Any) -> Speedup:
    """How many times faster `after` is than `before`, with an interval, and in words.

    Each is a comparison, whose runs together count; a row of a sweep's table; or a list of
    seconds or of runs.
    """
    return Speedup.between(_timing_of(before), _timing_of(after))


def _timing_of(timed: Any) -> Timing:
    if isinstance(timed, pd.Series) and "median" in timed:
        if not timed["runs"]:
            raise LabError(f"That point of the sweep was not timed. {timed['message']}".rstrip())
        return Timing(timed["median"], timed["low"], timed["high"], int(timed["runs"]))
    runs = timed.samples[-1] if hasattr(timed, "together") else timed
    listed = runs if isinstance(runs, Iterable) else []
    seconds: list[Any] = [getattr(each, "wall", each) for each in listed]
    if not seconds or not all(is_number(each) and each > 0 for each in seconds):
        raise LabError(
            "lab.speedup takes comparisons, rows of a sweep's table, or lists of seconds or of "
            f"runs, and not this {type(timed).__name__}."
        )
    return Timing.of(seconds)
