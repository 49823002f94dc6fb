"""Finding where two arrays differ by more than rounding."""

from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.memory.blocks import by_block
from lab.memory.elements import as_bytes, fields_of
from lab.records.errors import LabError

# By a float's size in bytes: room for sums taken in another order, and for fused multiply-adds.
RELATIVE_TOLERANCE = {2: 1e-2, 4: 1e-4, 8: 1e-10}
_SAMPLE = 2**16


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None

    @classmethod
    def checked(cls, rtol: Any, atol: Any) -> "Tolerance":
        if not all(
            each is None or (isinstance(each, Real) and float(each) >= 0) for each in (rtol, atol)
        ):
            raise LabError("rtol and atol must be 0 or more.")
        return cls(rtol, atol)

    def relative(self, itemsize: int) -> float:
        """The rtol for floats of so many bytes."""
        return RELATIVE_TOLERANCE[itemsize] if self.rtol is None else self.rtol


class Mismatch(NamedTuple):
    first: tuple[int, ...]  # the index of the first wrong element
    wrong: int
    total: int


def find_mismatch(
    actual: NDArray[Any], expected: NDArray[Any], element: np.dtype[Any], tolerance: Tolerance
) -> Mismatch | None:
    """Both arrays are C-ordered and hold `element`s. Integers must be equal."""
    size = element.itemsize
    total = expected.nbytes // size
    pairs = []
    for field in fields_of(element):
        if not field.is_padding:
            got, wanted = (field.view(as_bytes(array), size) for array in (actual, expected))
            pairs.append((got, wanted, _filled_in(tolerance, wanted)))

    def wrong_in(block: slice) -> tuple[int, int]:
        """The first wrong element, or else the total, and how many are wrong."""
        wrong: Any = False
        for got, wanted, limits in pairs:
            if not np.array_equal(got[block], wanted[block]):
                wrong = wrong | ~_are_close(got[block], wanted[block], limits).all(axis=1)
        count = int(np.count_nonzero(wrong))
        return block.start + int(wrong.argmax()) if count else total, count

    firsts, counts = zip(*by_block(wrong_in, total, size), strict=True)
    if not (count := sum(counts)):
        return None
    first = min(firsts)
    index = np.unravel_index(first * size // expected.itemsize, expected.shape)
    return Mismatch(tuple(map(int, index)), count, total)


def largest_error(actual: NDArray[Any], expected: NDArray[Any], element: np.dtype[Any]) -> float:
    """As a part of the expected value, or of a typical one where that is larger."""
    size, errors = element.itemsize, [0.0]

    def largest_in(got: NDArray[Any], wanted: NDArray[Any], typical: float, block: slice) -> float:
        ours, theirs = got[block].astype(np.float64), wanted[block].astype(np.float64)
        differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
        with np.errstate(all="ignore"):
            parts = np.abs(ours - theirs)[differs] / np.maximum(np.abs(theirs[differs]), typical)
        return float(np.nan_to_num(parts, nan=np.inf, posinf=np.inf).max(initial=0))

    for field in (each for each in fields_of(element) if not each.is_padding):
        got, wanted = (field.view(as_bytes(array), size) for array in (actual, expected))
        errors += by_block(partial(largest_in, got, wanted, _typical(wanted)), len(wanted), size)
    return max(errors)


def _are_close(got: NDArray[Any], wanted: NDArray[Any], limits: tuple[float, float] | None) -> Any:
    return np.isclose(got, wanted, *limits, equal_nan=True) if limits else got == wanted


def _filled_in(tolerance: Tolerance, expected: NDArray[Any]) -> tuple[float, float] | None:
    """A sum that nearly cancels keeps the error of its terms, so atol follows a typical value."""
    if expected.dtype.kind != "f":
        return None
    rtol = tolerance.relative(expected.itemsize)
    return rtol, rtol * _typical(expected) if tolerance.atol is None else tolerance.atol


def _typical(values: NDArray[Any]) -> float:
    sample = np.abs(values[:: len(values) // _SAMPLE | 1].astype(np.float64))
    sample = sample[np.isfinite(sample) & (sample > 0)]
    return float(np.median(sample)) if sample.size else 0.0
