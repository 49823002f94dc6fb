"""Recognising data that is uploaded again, without reading all of it each time.

Every copy is known by its size and a sample of its bytes. When those recur, a digest is taken of
all its bytes: the 2nd, 3rd, 5th, 9th time and so on. The data counts as unchanged only if at least
two such digests were taken and all agree.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from lab.capture.programs import Built
from lab.records.trace import OTHER_ARRAY

_FEWEST_BYTES = 2**12  # a smaller upload costs no more than any other command
_SAMPLED_WORDS = 256
_MOST_CONTENTS, _RECENT_DOWNLOADS = 10_000, 16


def as_array(memory: Any) -> NDArray[Any]:
    """Any buffer, as bytes. numpy cannot read the format of some, such as a struct with a union."""
    view = memoryview(memory)
    return np.frombuffer(view, np.uint8) if view.c_contiguous else np.asarray(view)


class HostData(NamedTuple):
    """`sample` is false if the bytes are not known. `digest` may give None for the same reason."""

    address: object
    size: int
    sample: object
    digest: Callable[[], int | None]

    @classmethod
    def of(cls, memory: Any, has_arrived: bool = True) -> "HostData":
        host = memory if isinstance(memory, np.ndarray) else as_array(memory)
        if not (has_arrived and host.flags.forc) or host.dtype.hasobject:
            return cls(host.ctypes.data, host.nbytes, None, lambda: None)
        raw = np.asarray(host).ravel("K").view(np.uint8)
        words = raw[: raw.size // 8 * 8].view(np.uint64)
        sampled = words[:: words.size // _SAMPLED_WORDS | 1].tobytes() + raw[-8:].tobytes()
        return cls(host.ctypes.data, raw.size, (raw.size, crc32(sampled)), lambda: crc32(raw.data))


@dataclass(eq=False)
class Content:
    number: int
    uploads: int = 0
    digests: list[int] = field(default_factory=list)

    @property
    def is_unchanged(self) -> bool:
        return len(self.digests) > 1 and len(set(self.digests)) == 1


class Contents:
    """Tells equal data apart from changed data, and names the host's arrays.

    A download and the later upload of its data thus share a name.
    """

    def __init__(self) -> None:
        self._seen: dict[object, Content] = {}
        self._numbers: dict[object, int] = {}  # of the arrays, by address
        self._count = 0
        self._came_down: dict[object, object] = {}  # by address, the latest downloads' samples

    def downloaded(self, host: HostData) -> str:
        self._came_down.pop(host.address, None)
        if host.sample:
            self._came_down[host.address] = host.sample
            if len(self._came_down) > _RECENT_DOWNLOADS:
                self._came_down.pop(next(iter(self._came_down)), None)
        return self._name(host.address)

    def uploaded(self, host: HostData) -> tuple[str, Content | None]:
        address, size, sample, digest = host
        if not sample:
            return self._name(address), None
        source = next((at for at, own in list(self._came_down.items()) if own == sample), None)
        if source is None and address in self._came_down:
            self._came_down.pop(address, None)
            self._numbers.pop(address, None)  # the host has put other data there
        name = self._name(source or address)
        if size < _FEWEST_BYTES or not (content := self._content(sample)):
            return name, None
        is_due = content.uploads.bit_count() == 1 and len(set(content.digests)) < 2
        if is_due and (found := digest()) is not None:
            content.digests.append(found)
        content.uploads += 1
        return name, content

    def built(self, what: str, built: Built) -> Content | None:
        if content := built.has_source and self._content((what, built.identity)):
            content.digests = [0, 0]  # the whole of it is known
        return content or None

    def _content(self, key: object) -> Content | None:
        if len(self._seen) < _MOST_CONTENTS:
            self._seen.setdefault(key, Content(len(self._seen) + 1))
        return self._seen.get(key)

    def _name(self, address: object) -> str:
        if address not in self._numbers and self._count < _MOST_CONTENTS:
            self._count = self._numbers[address] = self._count + 1
        return f"array {self._numbers[address]}" if address in self._numbers else OTHER_ARRAY
