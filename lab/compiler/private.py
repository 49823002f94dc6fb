"""The contents of a small private array, for each of the work-items that are being followed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.compiler.ir import Function
from lab.compiler.operations import Memory

_LARGEST = 1024  # bytes


def small_arrays(function: Function, memory: Memory) -> dict[str, int]:
    """The size of each private array that is small, and is used only by loads and stores."""
    arrays = (
        e for e in function.instructions if e.opcode == "alloca" and e.name not in memory.escapes
    )
    sizes = {each.name: function.layout(each.operands[0].type)[0] for each in arrays}
    return {name: size for name, size in sizes.items() if size <= _LARGEST}


class PrivateArray:
    """Values are as in `semantics`. An offset is in bytes, and a mask says who takes part."""

    def __init__(self, items: int, size: int) -> None:
        shape = items, size + -size % 8
        self._bytes, self._is_known = np.zeros(shape, np.uint8), np.zeros(shape, np.uint8)

    def load(self, offset: Any, dtype: np.dtype[Any], mask: NDArray[np.bool]) -> Any:
        if (place := self._place(offset, dtype, mask)) is None:
            return None
        if (self._is_known.view(f"i{dtype.itemsize}")[place] != -1).any():
            return None
        found = np.zeros(len(mask), dtype if dtype.kind == "f" else np.int64)
        found[mask] = own = self._bytes.view(dtype)[place]
        return found[place[0][0]] if (own == own[0]).all() else found

    def store(self, offset: Any, dtype: np.dtype[Any], mask: NDArray[np.bool], value: Any) -> None:
        if (place := self._place(offset, dtype, mask)) is None:
            self.forget()
            return
        self._is_known.view(f"i{dtype.itemsize}")[place] = 0 if value is None else -1
        if value is not None:
            self._bytes.view(dtype)[place] = np.broadcast_to(value, mask.shape)[mask].astype(dtype)

    def forget(self) -> None:
        self._is_known[:] = 0

    def _place(
        self, offset: Any, dtype: np.dtype[Any], mask: NDArray[np.bool]
    ) -> tuple[Any, Any] | None:
        if offset is None:
            return None
        own = offset[mask] if offset.ndim else offset
        is_astray = (own % dtype.itemsize != 0) | (own < 0) | (own >= self._bytes.shape[1])
        return None if is_astray.any() else (np.flatnonzero(mask), own // dtype.itemsize)
