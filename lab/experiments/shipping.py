"""Sending jobs and plans to another process, even those defined in a notebook's cell.

Pickle would give each numpy view a memory of its own. So arrays travel beside the pickle, with how
they lie in memory, and slices of one array arrive as slices of one array.
"""

import pickle
from io import BytesIO
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from lab.binding.arguments import LocalMemory
from lab.devices import selectors
from lab.memory.buffer import Resident, follow
from lab.memory.elements import Layout, clusters
from lab.records.errors import LabError
from lab.results.buffer import Buffer

# Any other subclass has more to it than its memory.
_KINDS = {
    np.ndarray: np.ndarray,
    np.memmap: np.ndarray,
    np.recarray: np.recarray,
    np.matrix: np.matrix,
}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: BytesIO) -> None:
        super().__init__(stream)
        self.arrays: dict[int, NDArray[Any]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _KINDS and value.size and not value.dtype.hasobject:
            self.arrays[id(value)] = value
            return id(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, LocalMemory):
            return _local_memory, (value.size,)
        if isinstance(value, Resident):
            if value.whole is None:
                return Buffer, (value.snapshot(),)
            return follow, (value.path, value.whole)
        if address := selectors.address_of(value):
            return selectors.at_address, address
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, arrays: dict[int, NDArray[Any]]) -> None:
        super().__init__(BytesIO(data))
        self._arrays = arrays

    def persistent_load(self, key: int) -> NDArray[Any]:
        return self._arrays[key]


def shipped(value: object) -> bytes:
    try:
        (pickler := _Pickler(stream := BytesIO())).dump(value)
    except (TypeError, ValueError) as error:
        raise LabError(
            f"With timeout= or executor=, the job and the plan go to another process, but: "
            f"{error}. Pass a function that makes the job there."
        ) from error
    memories = [
        (
            Layout.of(cluster),
            [(id(a), _KINDS[type(a)], a.flags.writeable, np.asarray(a)) for a in cluster.arrays],
        )
        for cluster in clusters(pickler.arrays.values())
    ]
    return pickle.dumps((stream.getvalue(), memories))


def unpacked(cargo: bytes) -> Any:
    (data, memories), arrays = pickle.loads(cargo), {}
    for layout, members in memories:
        for twin, (key, kind, is_writeable, contents) in zip(
            layout.allocate(), members, strict=True
        ):
            twin[...] = contents
            arrays[key] = twin.view(kind)
            arrays[key].flags.writeable = is_writeable
    return _Unpickler(data, arrays).load()


def _local_memory(size: int) -> object:
    return LocalMemory(size)
