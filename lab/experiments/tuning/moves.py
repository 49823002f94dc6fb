"""Which changes are worth trying next."""

from collections.abc import Iterator
from math import prod

from lab.compiler.variants.draft import Changes, Items
from lab.devices.discovery import Device
from lab.records.variants import Call, Sizes

# By whether the device is a CPU, and then by the range's dimensions. The first two suit a swap.
_GROUPS: dict[bool, list[list[Sizes]]] = {
    False: [
        [(256,), (64,), (1024,)],
        [(32, 8), (128, 1), (16, 16), (8, 32), (64, 8), (2, 64)],
        [(32, 4, 2), (128, 1, 1), (32, 8, 1), (8, 8, 4), (4, 4, 16)],
    ],
    True: [
        [(256,), (16,), (2048,)],
        [(16, 16), (256, 1), (64, 8), (4, 64), (1024, 4)],
        [(16, 4, 4), (256, 1, 1), (64, 8, 1), (4, 4, 16)],
    ],
}
_UNROLLINGS = (4, 1), (16, 1), (8, 2)
_ITEMS, _MOST_ITEMS = 4, 32


def shapes(changes: Changes, call: Call, device: Device) -> Iterator[Changes]:
    groups = _GROUPS[device.kind == "cpu"][len(call.global_size) - 1]
    for swap in (d for d, size in enumerate(call.global_size) if size > 1 or not d):
        for group in groups[:2] if swap else groups:
            yield from _with_group(changes._replace(swap=swap), group, call, device)


def loops_and_items(changes: Changes, call: Call) -> Iterator[Changes]:
    yield from (changes._replace(unroll=each) for each in _UNROLLINGS)
    yield changes._replace(required=True)
    yield changes._replace(floats=True)
    for dimension, size in enumerate(call.global_size):
        for are_neighbours in (True, False) if dimension == changes.swap else (True,):
            if size >= 2 * _ITEMS:
                own = _with_items(changes, Items(dimension, _ITEMS, are_neighbours), call)
                yield own._replace(jam=False)
                # Shared loops often gain little until they are unrolled too.
                yield own._replace(jam=True, unroll=own.unroll or _UNROLLINGS[0])


def neighbours(changes: Changes, call: Call, device: Device) -> Iterator[Changes]:
    """Each number that the changes have, halved and doubled."""
    group = changes.group or _swapped(call.local_size, changes.swap)
    for dimension, size in enumerate(group):
        for own in size // 2, size * 2:
            other = (*group[:dimension], own, *group[dimension + 1 :])
            yield from _with_group(changes, other, call, device) if own else ()
    if items := changes.items:
        counts = (n for n in (items.each // 2, items.each * 2) if 1 < n <= _MOST_ITEMS)
        yield from (_with_items(changes, items._replace(each=n), call) for n in counts)
    if unroll := changes.unroll:
        counts = (n for n in (unroll[0] // 2, unroll[0] * 2) if 1 < n <= _MOST_ITEMS)
        yield from (changes._replace(unroll=(n, unroll[1])) for n in counts)


def _with_items(changes: Changes, items: Items, call: Call) -> Changes:
    """The group narrows if it would no longer divide the range."""
    group = list(changes.group or _swapped(call.local_size, changes.swap))
    left, rest = divmod(call.global_size[items.dimension], items.each)
    place = _swapped(tuple(range(len(call.global_size))), changes.swap).index(items.dimension)
    if rest or not group or not left % group[place]:
        return changes._replace(items=items)
    group[place] = _divisor(left, group[place])
    return changes._replace(items=items, group=tuple(group))


def _divisor(size: int, most: int) -> int:
    return next(each for each in range(most, 0, -1) if size % each == 0)


def _with_group(changes: Changes, group: Sizes, call: Call, device: Device) -> Iterator[Changes]:
    """As it is, which may need the range padded, and with the nearest sides that divide it."""
    sizes = _swapped(call.global_size, changes.swap)
    clipped = tuple(map(min, group, sizes, device.handle.max_work_item_sizes))
    fitted = tuple(map(_divisor, sizes, clipped))
    for own in dict.fromkeys([clipped, fitted]):
        if prod(clipped) / 2 <= prod(own) <= device.max_group_size:
            yield changes._replace(group=own)


def _swapped(sizes: Sizes, dimension: int) -> Sizes:
    return tuple(sizes[{0: dimension, dimension: 0}.get(d, d)] for d in range(len(sizes)))
