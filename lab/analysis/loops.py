"""Patterns in what a program does over and over."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lab.records.trace import HOST, NEW_BUFFERS

_FEWEST_ROUNDS = 3
_FEWEST_ROUNDS_BY_NAME = 10  # libraries give many different programs one name


def repeated_allocations(spans: pd.DataFrame) -> pd.DataFrame:
    """The allocations of a size that is allocated round after round, but for the first round's."""
    own = spans[spans.kind == "alloc"]
    return own[_recur(spans, own, ["bytes"], _FEWEST_ROUNDS)]


def repeated_setup(spans: pd.DataFrame) -> pd.DataFrame:
    """The builds, contexts and queues that a loop makes again and again."""
    own = spans[spans.kind.isin(["build", "setup"])]
    is_known = (own.kind == "setup") | (own.content > 0)
    is_same = _recur(spans, own, ["name", "content"], _FEWEST_ROUNDS) & is_known
    return own[is_same | _recur(spans, own, ["name"], _FEWEST_ROUNDS_BY_NAME)]


def _recur(spans: pd.DataFrame, own: pd.DataFrame, key: list[str], least: int) -> pd.Series:
    """A round is the time between two launches."""
    if len(own) < least:
        return pd.Series(False, own.index)
    launches = np.sort(spans.queued[spans.kind == "kernel"].to_numpy())
    rounds = pd.Series(np.searchsorted(launches, own.start), own.index)
    alike = rounds.groupby([own[column] for column in key])
    return (alike.transform("nunique") >= least) & (rounds > alike.transform("min"))


def back_to_back(spans: pd.DataFrame) -> NDArray[np.bool]:
    """Which spans are kernels that come just before or after another kernel on their queue."""
    found, is_kernel = np.zeros(len(spans), bool), (spans.kind == "kernel").to_numpy()
    for (device, lane), rows in spans.groupby(["device", "lane"]).indices.items():
        if device != HOST and lane != NEW_BUFFERS:
            pairs = is_kernel[rows[:-1]] & is_kernel[rows[1:]]
            found[rows[:-1][pairs]] = found[rows[1:][pairs]] = True
    return found
