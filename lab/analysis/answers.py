"""A few numbers that stand for a job's outputs, to compare between processes and in a store."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
