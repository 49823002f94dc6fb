"""Which of a sweep's points give the same answer and can be ranked, and which names matter."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lab.analysis.verdict import CLEARLY_SLOW, FEWEST_RUNS, Timing, is_beaten, leaders
from lab.records.errors import LabError
from lab.records.points import Point
from lab.records.units import parse_size

Answer = Sequence[Sequence[float]]  # for each part of each array: a sum, and its rounding

_PARTS = 32
_WEIGHTS = np.random.RandomState(0).uniform(1, 2, 1009)  # so that the order of elements counts
_ROUNDING = 1e-12  # of the sums themselves


def answer_of(outputs: Iterable[tuple[NDArray[Any], float, float]]) -> list[list[float]]:
    """`outputs` are arrays of numbers, each with its rtol and atol."""
    answer = []
    for array, rtol, atol in outputs:
        for part in np.array_split(array.ravel(), min(_PARTS, array.size) or 1):
            values = np.nan_to_num(part.astype(float), nan=0.5, posinf=1.5, neginf=-1.5)
            values *= np.resize(_WEIGHTS, part.size)
            slack = (rtol + _ROUNDING) * np.abs(values).sum() + 2 * atol * part.size
            answer.append([float(values.sum()), float(slack)])
    return answer


def agree(one: Answer, other: Answer) -> bool:
    return len(one) == len(other) and all(
        abs(ours - theirs) <= max(slack, their_slack)
        for (ours, slack), (theirs, their_slack) in zip(one, other, strict=True)
    )


def problem_of(point: Point) -> str:
    """A point that was stored without one is known by its kernel and the length of its range."""
    if point.problem or not point.trace:
        return point.problem
    return f"{point.trace().title} {sum(chunk.size for chunk in point.trace().chunks)}"


def contenders(samples: Mapping[int, Sequence[float]]) -> list[int]:
    """Those of some comparable points that none is clearly faster than.

    A point that was given up after a slow run or two is left out too, although it has no verdict.
    """
    timings = {row: Timing.of(own) for row, own in samples.items()}
    front = leaders(timings.values())
    limit = CLEARLY_SLOW * front[0].median if front[0].runs >= FEWEST_RUNS else np.inf
    return [
        row
        for row, own in timings.items()
        if not is_beaten(own, front) and (own.runs >= FEWEST_RUNS or own.low <= limit)
    ]


def dissenters(points: Sequence[Point]) -> dict[int, int]:
    """The points whose answer is not the commonest for their inputs, each with one that gave it."""
    camps = defaultdict[tuple[str, str], list[list[int]]](list)
    for row, point in enumerate(points):
        if point.status == "ok" and point.answer:
            own = camps[point.problem, point.inputs]
            if camp := next((c for c in own if agree(points[c[0]].answer, point.answer)), None):
                camp.append(row)
            else:
                own.append([row])
    found: dict[int, int] = {}
    for own in camps.values():
        largest = max(own, key=len)
        found |= {row: largest[0] for camp in own if camp is not largest for row in camp}
    return found


def effects(labels: pd.DataFrame, seconds: pd.Series, problems: pd.Series) -> pd.Series:
    """For each name, the time at its worst value over that at its best, other things being equal.

    Each value is fitted a factor of its own, so that a search's uneven sample does not mislead.
    """
    times = np.log(seconds.clip(lower=1e-9))
    names = [name for name in labels if (labels[name].groupby(problems).nunique(False) > 1).any()]
    names = [name for name in names if name != "global_size"] or names  # it follows from macros
    if not names:
        return pd.Series(dtype=float)
    values = pd.concat({name: pd.get_dummies(labels[name].map(str)) for name in names}, axis=1)
    values, times = (
        each - each.groupby(problems).transform("mean") for each in (values.astype(float), times)
    )
    fitted = pd.Series(np.linalg.lstsq(values, times)[0], values.columns).groupby(level=0)
    return np.exp(fitted.max() - fitted.min()).sort_values(ascending=False)


def in_order(points: Sequence[Point]) -> list[Point]:
    """The points in their grid's order. If that is not known, they are sorted by their numbers."""
    orders = {point.order for point in points}
    if len(orders) == len(points) and None not in orders:
        return sorted(points, key=lambda point: point.order or 0)
    names = list(dict.fromkeys(name for point in points for name in point.labels))
    ranks = [ranks_of([point.labels.get(name) for point in points]) for name in names]
    return [points[row] for row in np.lexsort(ranks[::-1])] if names else list(points)


def ranks_of(labels: Sequence[object]) -> list[int]:
    """Numbers and sizes go by their values, and any other labels after them, as they come."""
    distinct = sorted(dict.fromkeys(labels), key=lambda label: numbers_in(label) or (np.inf,))
    rank = {label: place for place, label in enumerate(distinct)}
    return [rank[label] for label in labels]


def is_quantity(label: object) -> bool:
    """Whether it is one number or size, and so no category."""
    return len(numbers_in(label)) == 1 and not isinstance(label, bool)


def numbers_in(label: object) -> tuple[float, ...]:
    """The numbers in a label such as 3, "4Mi" or "(16, 8)". Other labels have none."""
    if isinstance(label, int | float):
        return (label,)
    if isinstance(label, str) and re.fullmatch(r"[(\[][\d, ]+[)\]]", label):
        return tuple(map(int, re.findall(r"\d+", label)))
    if re.fullmatch(r"-?\d+(\.\d+)?(e-?\d+)?", str(label)):
        return (float(str(label)),)
    with suppress(LabError):
        return (parse_size(str(label)),)
    return ()
