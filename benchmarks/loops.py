"""The streaming workloads as parallel numba loops."""

from typing import Any

from numba import njit, prange


@njit(parallel=True)
def vector_add(a: Any, b: Any) -> None:
    for i in prange(a.size):
        a[i] += b[i]


@njit(parallel=True)
def fill(out: Any, value: int) -> None:
    for i in prange(out.size):
        out[i] = value


@njit(parallel=True, fastmath=True)
def triad(a: Any, b: Any, c: Any, scale: float) -> None:
    single = a.dtype.type(scale)
    for i in prange(a.size):
        a[i] = b[i] + single * c[i]
