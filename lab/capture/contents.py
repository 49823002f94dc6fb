"""Recognising data that is uploaded again, without reading all of it each time.

Every copy is known by its size and a sample of its bytes. When those recur, all of its bytes are
summed as well: the 2nd, 3rd, 5th, 9th time and so on. The data counts as unchanged only if at least
two such sums were taken and all agree.
"""

from dataclasses import dataclass, field
from zlib import crc32

import numpy as np

from lab.records.trace import OTHER_ARRAY

_FEWEST_BYTES = 2**12  # a smaller upload costs no more than any other command
_SAMPLED_WORDS = 256
_MOST_CONTENTS, _RECENT_DOWNLOADS = 10_000, 16

Sample = tuple[int, int]


@dataclass(eq=False)
class Content:
    number: int
    uploads: int = 0
    sums: list[int] = field(default_factory=list)

    @property
    def is_unchanged(self) -> bool:
        return len(self.sums) > 1 and len(set(self.sums)) == 1


class Contents:
    """It also names host arrays, so that a download and the upload of its data share a name."""

    def __init__(self) -> None:
        self._seen: dict[object, Content] = {}
        self._numbers: dict[int, int] = {}  # of the arrays, by address
        self._count = 0
        self._came_down: dict[int, Sample] = {}  # by address, what the latest downloads left there

    def downloaded(self, host: np.ndarray, has_arrived: bool) -> str:
        address = host.ctypes.data
        self._came_down.pop(address, None)
        if has_arrived and host.flags.forc:
            self._came_down[address] = _sample(host)
            if len(self._came_down) > _RECENT_DOWNLOADS:
                self._came_down.pop(next(iter(self._came_down)), None)
        return self._name(address)

    def uploaded(self, host: np.ndarray) -> tuple[str, Content | None]:
        address = host.ctypes.data
        if not host.flags.forc:
            return self._name(address), None
        sample = _sample(host)
        source = next((at for at, own in list(self._came_down.items()) if own == sample), None)
        if source is None and address in self._came_down:
            self._came_down.pop(address, None)
            self._numbers.pop(address, None)  # the host has put other data there
        name = self._name(source or address)
        if host.nbytes < _FEWEST_BYTES or not (content := self._content(sample)):
            return name, None
        if content.uploads.bit_count() == 1 and len(set(content.sums)) < 2:
            content.sums.append(int(_words(host).sum()))
        content.uploads += 1
        return name, content

    def built(self, text: str, options: str) -> Content | None:
        if content := self._content(hash((text, options))):
            content.sums = [0, 0]  # the whole of it is known
        return content

    def _content(self, key: object) -> Content | None:
        if len(self._seen) < _MOST_CONTENTS:
            self._seen.setdefault(key, Content(len(self._seen) + 1))
        return self._seen.get(key)

    def _name(self, address: int) -> str:
        if address not in self._numbers and self._count < _MOST_CONTENTS:
            self._count = self._numbers[address] = self._count + 1
        return f"array {self._numbers[address]}" if address in self._numbers else OTHER_ARRAY


def _words(host: np.ndarray) -> np.ndarray:
    return host.ravel("K").view(np.uint8)[: host.nbytes // 8 * 8].view(np.uint64)


def _sample(host: np.ndarray) -> Sample:
    words, tail = _words(host), host.ravel("K").view(np.uint8)[-8:]
    return host.nbytes, crc32(words[:: words.size // _SAMPLED_WORDS | 1].tobytes() + tail.tobytes())
