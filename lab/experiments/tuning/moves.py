"""Which changes are worth trying next."""

from collections.abc import Iterator
from math import prod

from lab.compiler.variants.draft import Changes, Items
from lab.devices.discovery import Device
from lab.records.variants import Call, Sizes

# By whether the device is a CPU, and then by the range's dimensions. The first two suit a swap.
_GROUPS: dict[bool, list[list[Sizes]]] = {
    False: [
        [(256,), (64,), (1024,), (16,)],
        [(32, 8), (128, 1), (16, 16), (8, 32), (64, 8), (2, 64), (4, 4)],
        [(32, 4, 2), (128, 1, 1), (32, 8, 1), (8, 8, 4), (4, 4, 16)],
    ],
    True: [
        [(256,), (16,), (2048,)],
        [(16, 16), (256, 1), (64, 8), (4, 64), (1024, 4)],
        [(16, 4, 4), (256, 1, 1), (64, 8, 1), (4, 4, 16)],
    ],
}
KNOWN = ("restrict", "integers", "sizes")
UNROLLINGS = (4, 1), (16, 1), (8, 2)
_REGISTERS = 32, 64, 128
_ITEMS, _MOST_ITEMS, _MOST_COPIES = 4, 32, 256


def shapes(changes: Changes, call: Call, device: Device) -> Iterator[Changes]:
    groups = _GROUPS[device.kind == "cpu"][len(call.global_size) - 1]
    for swap in (d for d, size in enumerate(call.global_size) if size > 1 or not d):
        for group in groups[:2] if swap else groups:
            yield from _with_group(changes._replace(swap=swap), group, call, device)


def loops_and_items(
    changes: Changes, call: Call, device: Device, can_unroll: bool
) -> Iterator[Changes]:
    """Alignment and shared loops often gain little until the loops are unrolled too."""
    unrolled = changes._replace(unroll=changes.unroll or (UNROLLINGS[0] if can_unroll else None))
    needs_alignment = device.kind != "cpu"  # for its wide loads
    yield from (changes._replace(unroll=each) for each in UNROLLINGS)
    yield from map(changes.also, (*KNOWN, "required", "floats"))
    yield from (each.also("aligned") for each in (changes, unrolled) if needs_alignment)
    if device.driver == "NVIDIA":
        yield from (changes._replace(registers=each) for each in _REGISTERS)
        roomy = changes._replace(registers=_REGISTERS[-1], unroll=(_MOST_ITEMS, 1))
        yield from (roomy, roomy.also("aligned"))
    for dimension in (d for d, size in enumerate(call.global_size) if size >= 2 * _ITEMS):
        is_second = changes.jam and changes.items and changes.items.dimension != dimension
        for are_neighbours in (True, False) if dimension == changes.swap else (True,):
            items = Items(dimension, _ITEMS, are_neighbours)
            if not (is_second or changes.rows):
                yield _with_items(changes._replace(jam=False), "items", items, call)
            jammed = _with_items(
                unrolled.also("jam"), "rows" if is_second else "items", items, call
            )
            yield jammed
            yield from [jammed.also("aligned")] * (needs_alignment and are_neighbours)


def neighbours(changes: Changes, call: Call, device: Device) -> Iterator[Changes]:
    """Each number that the changes have, halved and doubled."""
    group = changes.group or _swapped(call.local_size, changes.swap)
    for dimension, size in enumerate(group):
        for own in size // 2, size * 2:
            other = (*group[:dimension], own, *group[dimension + 1 :])
            yield from _with_group(changes, other, call, device) if own else ()
    for name, items in changes.all_items.items():
        counts = (n for n in (items.each // 2, items.each * 2) if n > 1)
        yield from (_with_items(changes, name, items._replace(each=n), call) for n in counts)
    if unroll := changes.unroll:
        counts = (n for n in (unroll[0] // 2, unroll[0] * 2) if 1 < n <= _MOST_ITEMS)
        yield from (changes._replace(unroll=(n, unroll[1])) for n in counts)


def is_modest(changes: Changes) -> bool:
    """More copies of a loop's body would take many seconds to build."""
    items = prod(each.each for each in changes.all_items.values())
    return items <= _MOST_ITEMS and items * (changes.unroll or (1,))[0] <= _MOST_COPIES


def _with_items(changes: Changes, name: str, items: Items, call: Call) -> Changes:
    """The group narrows if it would no longer divide the range."""
    changes = changes._replace(items=items) if name == "items" else changes._replace(rows=items)
    group = list(changes.group or _swapped(call.local_size, changes.swap))
    left, rest = divmod(call.global_size[items.dimension], items.each)
    place = _swapped(tuple(range(len(call.global_size))), changes.swap).index(items.dimension)
    if rest or not group or not left % group[place]:
        return changes
    group[place] = _divisor(left, group[place])
    return changes._replace(group=tuple(group))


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
