"""Showing a sweep's progress, and saving it as it goes."""

import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from time import monotonic

from tqdm import tqdm

from lab.records.points import Point, append_points

_SAVE_EVERY_SECONDS = 5.0  # for points that have not ended


def follow(
    changes: Generator[Point, None, None],
    count: int,
    path: Path | None,
    stored: Sequence[Point],
    progress: bool,
) -> None:
    """Save each of `count` points as it ends, and now and then all the others."""
    saved, saved_at = {point.place: _state(point) for point in stored}, monotonic()
    seen: dict[int, Point] = {}
    parts: dict[int, float] = {}

    def save(which: Iterable[Point]) -> None:
        news = [p for p in which if (p.samples or p.done) and saved.get(p.place) != _state(p)]
        if path and news:
            append_points(path, news)
            saved.update({point.place: _state(point) for point in news})

    shape = "sweep {percentage:3.0f}%|{bar:30}| {elapsed}"
    bar = tqdm(total=count, bar_format=shape, leave=False, disable=not progress, file=sys.stdout)
    try:
        with bar, closing(changes):
            for point in changes:
                seen[id(point)], before = point, parts.get(id(point), 0)
                if point.done:
                    save([point])
                part = 1 if point.done else 1 - 6 / (8 + len(point.samples))  # its end is unknown
                parts[id(point)] = max(part, before)
                bar.update(min(parts[id(point)] - before, count - bar.n))
                if monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                    save(seen.values())
                    saved_at = monotonic()
    finally:
        save(seen.values())


def _state(point: Point) -> object:
    return point.key, point.status, len(point.samples), point.done, point.order
