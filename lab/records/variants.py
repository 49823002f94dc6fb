"""A variant of a kernel as plain data: what it takes for granted, and how it is launched."""

from collections.abc import Mapping
from typing import NamedTuple

Sizes = tuple[int, ...]
Pair = tuple[int, int]  # positions of two parameters, the lower first
ALIGNMENT = 16  # bytes, which a GPU loads at once. variants.c has the same


class Call(NamedTuple):
    """One launch, as far as a variant can depend on it. An empty local size is left to the driver.

    values: the bytes of its scalar arguments, by position.
    overlaps: the arguments that share memory.
    misaligned: the arguments that may not start at a multiple of `ALIGNMENT`.
    """

    global_size: Sizes
    local_size: Sizes
    values: Mapping[int, bytes]
    overlaps: frozenset[Pair] = frozenset()
    offset: Sizes = ()
    misaligned: frozenset[int] = frozenset()


class Conditions(NamedTuple):
    """What a launch must be like for a variant to be right. None allows anything."""

    values: tuple[tuple[int, bytes], ...] = ()
    apart: tuple[Pair, ...] = ()
    global_size: Sizes | None = None
    local_size: Sizes | None = None
    allows_offset: bool = True
    aligned: tuple[int, ...] = ()

    def hold_for(self, call: Call) -> bool:
        return (
            all(call.values.get(position) == value for position, value in self.values)
            and call.overlaps.isdisjoint(self.apart)
            and call.misaligned.isdisjoint(self.aligned)
            and self.global_size in (None, call.global_size)
            and self.local_size in (None, call.local_size)
            and (self.allows_offset or not any(call.offset))
        )


class Reshaping(NamedTuple):
    """How a variant's range follows from the original's. What is empty stays as it was.

    order: for each of its dimensions, the original's that it stands for.
    items: for each of its dimensions, how many of the original's work-items one of its own does.
    global_size: its whole range, for a variant that has only one.
    """

    order: Sizes = ()
    items: Sizes = ()
    local_size: Sizes = ()
    global_size: Sizes = ()

    def sizes_for(self, call: Call) -> tuple[Sizes, Sizes] | None:
        """The global and local size, unless they do not divide. The layer follows the same rule."""
        if not any(self):
            return call.global_size, call.local_size
        if self.global_size:
            return self.global_size, self.local_size
        if len(self.order) != len(call.global_size):
            return None
        sizes = [call.global_size[d] for d in self.order]
        units = zip(sizes, self.items, self.local_size or (1, 1, 1), strict=False)
        if any(size % (count * group) for size, count, group in units):
            return None
        return tuple(size // n for size, n in zip(sizes, self.items, strict=True)), self.local_size


class Variant(NamedTuple):
    """kernel: its name in the source.
    original: the digest of the source that it stands in for.
    text, options: all that it is built from, but for any units that the original is linked with.
    """

    kernel: str
    original: str
    device: str
    text: str
    options: tuple[str, ...]
    conditions: Conditions
    reshaping: Reshaping
    file: str = ""  # that the text was read from
