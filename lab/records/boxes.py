"""Boxes of bytes: a plain span, or equal rows at a fixed distance, as a matrix's columns are.

A box is `(start, end)` or `(start, end, pitch, width)`. The second has rows of `width` bytes,
`pitch` bytes apart, of which the first begins at `start` and the last ends at `end`.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Span = tuple[int, int]
Box = tuple[int, ...]

_MOST_IN_A_ROW = 4  # spans, for `from_edges` to find their pitch


def rectangle(start: int, width: int, pitch: int, rows: int) -> Box:
    end = start + pitch * (rows - 1) + width
    return (start, end, pitch, width) if rows > 1 and width < pitch else (start, end)


def size_of(start: int, end: int, pitch: int = 0, width: int = 0) -> int:
    return ((end - start) // pitch + 1) * width if pitch else end - start


def hull_of(boxes: Iterable[Box]) -> Span:
    starts, ends = zip(*([box[:2] for box in boxes] or [(0, 0)]), strict=True)
    return min(starts), max(ends)


def spans_of(start: int, end: int, pitch: int = 0, width: int = 0) -> Iterator[Span]:
    return ((at, at + width) for at in range(start, end, pitch)) if pitch else iter([(start, end)])


def clipped(low: int, high: int, start: int, end: int, pitch: int = 0, width: int = 0) -> list[Box]:
    """The part of a box that lies from `low` to `high`."""
    if not pitch:
        start, end = max(start, low), min(end, high)
        return [(start, end)] if start < end else []
    # Where the first and the last of the rows that stay whole begin.
    first = start - min((start - low) // pitch, 0) * pitch
    last = end - width + min((high - end) // pitch, 0) * pitch
    found = [rectangle(first, width, pitch, (last - first) // pitch + 1)] if first <= last else []
    for cut in sorted({first - pitch, last + pitch}):
        found += clipped(low, high, cut, cut + width) if start <= cut < end else []
    return found


def edges_of(start: int, end: int, pitch: int, width: int) -> NDArray[np.int64]:
    """The start and the end of each row, in order."""
    return (np.arange(start, end, pitch)[:, None] + [0, width]).ravel().astype(np.int64, copy=False)


def from_edges(edges: NDArray[np.int64]) -> list[Box]:
    """The spans between alternate edges, as few boxes."""
    starts, widths = edges[::2], edges[1::2] - edges[::2]
    if len(starts) < 2:
        return [tuple(edges.tolist())] * len(starts)
    middle = (len(starts) - 1) // 2
    guesses = (starts[middle + 1 :][:_MOST_IN_A_ROW] - starts[middle]).tolist()
    pitch = max(guesses, key=lambda each: np.isin(starts + each, starts, assume_unique=True).sum())
    order = np.lexsort((starts, widths, starts % pitch))
    starts, widths = starts[order], widths[order]
    breaks = np.flatnonzero((np.diff(starts) != pitch) | (np.diff(widths) != 0)) + 1
    return sorted(
        rectangle(int(starts[first]), int(widths[first]), pitch, end - first)
        for first, end in pairwise([0, *breaks.tolist(), len(starts)])
    )
