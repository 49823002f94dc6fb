"""Giving the arrays of a chain their stores, so that memory which its jobs share is one buffer."""

from itertools import combinations, product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from lab.jobs.values import memory_of
from lab.jobs.work import Chain, data_in, with_stand_ins, written_in
from lab.memory.elements import as_bytes
from lab.memory.regions import Region, regions
from lab.memory.store import BufferView, Store, needs_proxy
from lab.records.errors import LabError, SplitError


def with_aliases_resolved(chain: Chain) -> Chain:
    """The chain with a `BufferView` for each numpy array."""
    written, views = set(map(id, written_in(chain))), dict[int, BufferView]()
    for region in regions(data for data in data_in(chain) if isinstance(data, np.ndarray)):
        views |= _views(region, written)
    structs = [memory_of(data) for data in data_in(chain) if isinstance(data, np.void)]
    arrays = [data for data in written_in(chain) if isinstance(data, np.ndarray)]
    if any(np.shares_memory(struct, array) for struct, array in product(structs, arrays)):
        raise LabError(
            "A job takes by value a struct x[i] of an array that the chain may write. Pass "
            "x[i : i + 1], which is read again at each step, or x[i].copy(), which is not."
        )
    result: Chain = with_stand_ins(chain, views)
    return result


def _views(region: Region, written: set[int]) -> dict[int, BufferView]:
    writes = any(id(array) in written for array in region.arrays)
    if not any(needs_proxy(array, writes) for array in region.arrays):
        raw = as_strided(as_bytes(region.arrays[0]), (region.high - region.low,))
        store = Store(raw, "", writes=False)
        return {id(array): BufferView(store, array) for array in region.arrays}

    # Each goes through a compact proxy, which nothing else can point into.
    def layout(array: NDArray[Any]) -> object:
        return array.ctypes.data, array.shape, array.strides, array.dtype

    for one, other in combinations(region.arrays, 2):
        may_change = not written.isdisjoint([id(one), id(other)])
        if may_change and layout(one) != layout(other) and np.shares_memory(one, other):
            raise SplitError(
                "A strided or read-only view in this chain overlaps another of its arrays, and one "
                "may be written. Use plain slices, or the very same view."
            )
    stores = {layout(array): Store(np.atleast_1d(array), "", writes) for array in region.arrays}
    return {id(a): BufferView(stores[layout(a)], stores[layout(a)].host, a) for a in region.arrays}
