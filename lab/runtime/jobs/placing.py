"""Giving the arrays of a chain their stores, so that memory which its jobs share is one buffer."""

from itertools import combinations
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from lab.records.errors import SplitError
from lab.runtime.arrays.elements import as_bytes
from lab.runtime.arrays.regions import Region, regions
from lab.runtime.jobs.work import Chain, data_in, with_stand_ins, written_in
from lab.runtime.memory.store import Place, Store, needs_proxy


def placed(chain: Chain) -> Chain:
    """The chain with a `Place` for each numpy array."""
    written, places = set(map(id, written_in(chain))), dict[int, Place]()
    for region in regions(data for data in data_in(chain) if isinstance(data, np.ndarray)):
        places |= _places(region, written)
    result: Chain = with_stand_ins(chain, places)
    return result


def _places(region: Region, written: set[int]) -> dict[int, Place]:
    writes = any(id(array) in written for array in region.arrays)
    if not any(needs_proxy(array, writes) for array in region.arrays):
        raw = as_strided(as_bytes(region.arrays[0]), (region.high - region.low,))
        store = Store(raw, "", writes=False)
        return {id(array): Place(store, array) for array in region.arrays}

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
    return {id(a): Place(stores[layout(a)], stores[layout(a)].host, a) for a in region.arrays}
