"""Ranges of 2³¹ items or more, which drivers get wrong without a word.

NVIDIA keeps a launch's offset and size in 32 bits, and Intel's CPU compiler assumes that ids fit.
So such a range goes in launches that are short and start near 0. The rest of each one's offset
travels as the offset of the unused third dimension, and the prelude adds it back.
"""

from collections.abc import Iterator

Sizes = tuple[int, ...]

LONG = 2**31
_LOW_BITS = 20  # of an offset, which stay in the first dimension


def can_be_shortened(global_size: Sizes) -> bool:
    """Whether it is long in the first dimension, and has no third."""
    first, *others = global_size
    return first >= LONG and len(others) < 2 and all(size < LONG for size in others)


def prelude_defines(global_size: Sizes) -> str:
    if not can_be_shortened(global_size):
        return ""
    return f"#define LAB_LOW_BITS {_LOW_BITS}\n#define LAB_DIMENSIONS {len(global_size)}\n"


def shortened(offset: Sizes, size: Sizes, local: Sizes) -> Iterator[tuple[Sizes, Sizes, Sizes]]:
    """The launches that stand for one."""
    (x, y), (width, height) = (*offset, 0)[:2], (*size, 1)[:2]
    step = max(LONG // 2 // local[0], 1) * local[0]
    for start in range(x, x + width, step):
        high, low = divmod(start, 2**_LOW_BITS)
        yield (low, y, high), (min(step, x + width - start), height, 1), (*local, 1, 1)[:3]
