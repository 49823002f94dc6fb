"""Sending jobs and plans to another process, even those defined in a notebook's cell."""

from io import BytesIO
from typing import Any

import cloudpickle

from lab.binding.arguments import LocalMemory
from lab.devices import selectors
from lab.memory.buffer import Resident, follow
from lab.records.errors import LabError
from lab.results.buffer import Buffer


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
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


def shipped(value: object) -> bytes:
    try:
        _Pickler(stream := BytesIO()).dump(value)
    except (TypeError, ValueError) as error:
        raise LabError(
            f"With timeout= or executor=, the job and the plan go to another process, but: "
            f"{error}. Pass a function that makes the job there."
        ) from error
    return stream.getvalue()


def _local_memory(size: int) -> object:
    return LocalMemory(size)
