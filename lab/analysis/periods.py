"""Sets of periods of time."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

Times = NDArray[np.float64]


class Periods(NamedTuple):
    """Stretches of time, in order, of which none touches another."""

    starts: Times = np.empty(0)
    ends: Times = np.empty(0)

    @classmethod
    def between(cls, starts: ArrayLike, ends: ArrayLike) -> "Periods":
        """The union of periods that may overlap, or be empty."""
        starts, ends = np.ravel(starts).astype(float), np.ravel(ends).astype(float)
        starts, ends = starts[ends > starts], ends[ends > starts]
        if not len(starts):
            return cls()
        starts, ends = np.sort(starts, kind="stable"), np.sort(ends, kind="stable")
        is_apart = starts[1:] > ends[:-1]
        return cls(starts[np.append(True, is_apart)], ends[np.append(is_apart, True)])

    @classmethod
    def of(cls, spans: pd.DataFrame) -> "Periods":
        return cls.between(spans.start, spans.end)

    @property
    def seconds(self) -> float:
        return float((self.ends - self.starts).sum())

    def __or__(self, other: "Periods") -> "Periods":
        return Periods.between(*map(np.append, self, other))

    def __and__(self, other: "Periods") -> "Periods":
        edges = np.unique(np.concatenate([*self, *other]))
        is_shared = self.hold(edges[:-1]) & other.hold(edges[:-1])
        return Periods.between(edges[:-1][is_shared], edges[1:][is_shared])

    def elapsed(self, instants: ArrayLike) -> Times:
        """How many of their seconds have passed at each instant."""
        if not len(self.starts):
            return np.zeros(np.shape(instants))
        passed = np.append(0, (self.ends - self.starts).cumsum()).repeat(2)[1:-1]
        return np.asarray(np.interp(np.asarray(instants), np.ravel(self, order="F"), passed))

    def shared_with(self, starts: ArrayLike, ends: ArrayLike) -> Times:
        """How many of their seconds lie between each start and its end."""
        return self.elapsed(ends) - self.elapsed(starts)

    def hold(self, instants: ArrayLike) -> NDArray[np.bool]:
        begun = np.searchsorted(self.starts, instants, side="right")
        return np.asarray(begun > np.searchsorted(self.ends, instants, side="right"))
