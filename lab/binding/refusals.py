"""Jobs that the compiler shows would do harm, or give a wrong answer on several devices."""

from collections.abc import Iterator
from itertools import permutations

from lab.binding.binding import Binding
from lab.binding.usage import Usage
from lab.compiler.footprint import Overrun
from lab.compiler.patterns import reach_of
from lab.memory.store import MARGIN
from lab.records.errors import LabError, SplitError
from lab.records.units import format_bytes


def refuse_overruns(binding: Binding) -> None:
    """A read that is only slightly outside its array is given a margin instead."""
    for usage in (*binding.usages, *binding.null_usages):
        for each in sorted(usage.overruns, key=lambda each: not each.writes):
            if each.writes or each.distance > MARGIN or not usage.argument.array.size:
                raise LabError(
                    f"{binding.name} would {'write' if each.writes else 'read'} "
                    f"{_place(usage, each)}:\n    {each.line}\nCheck global_size, the scalars and "
                    "the array's dtype, or guard the kernel with `if (i < n)`."
                )


def refuse_lost_variables(binding: Binding) -> None:
    """Copies of a kernel are built as another program, which has variables of its own."""
    is_copied = binding.shift_of or any(each.device.replicas for each in binding.kernels)
    if binding.program_variables and is_copied and binding.reading and binding.reading.has_others:
        raise LabError(
            f"{binding.name} shares the program-scope variable {binding.program_variables[0]!r} "
            "with other kernels. Replicas, views that start inside a buffer and arrays that stream "
            "need a program of their own, which would not share it. Pass it as an argument."
        )


def constant_excesses(binding: Binding) -> Iterator[str]:
    """A driver need not run such a job, although many do."""
    smallest = min((each.device for each in binding.kernels), key=lambda d: d.constant_memory)
    for argument in binding.arguments:
        spaces = {binding.parameters[position].space for position in argument.positions}
        if "constant" in spaces and (size := argument.array.nbytes) > smallest.constant_memory:
            yield (
                f"{argument.name!r} is `constant` and takes {format_bytes(size)}, but "
                f"{smallest.name} promises only {format_bytes(smallest.constant_memory)}; "
                "`global const` has no such limit"
            )


def notes_on(binding: Binding, is_split: bool) -> Iterator[str]:
    """What deserves a word, but no refusal."""
    yield from constant_excesses(binding)
    if binding.unreadable and not binding.why_whole:
        yield (
            f"the lab cannot tell what {binding.name} touches, so only declarations count: "
            f"{binding.unreadable}"
        )
    for usage in binding.usages:
        name, footprint = usage.argument.name, usage.footprint
        for overrun in usage.overruns[:1]:
            yield f"{binding.name} reads {_place(usage, overrun)}: {overrun.line}"
        if usage.false_declaration:
            what, line = usage.false_declaration
            yield f"{name!r} {what}, so its declaration was set aside{f': {line}' * bool(line)}"
        if is_split and footprint and usage.reads_across and not usage.merge:
            yield (
                f"one piece may read what another writes of {name!r}, and would then see the old "
                f"value or the new: {footprint.crossing_read}"
            )


def why_unsplit(binding: Binding, has_one_memory: bool) -> str:
    """Why work that must not be refused has to run whole, or nothing if it can be split."""
    try:
        refuse_unsplittable(binding, has_one_memory)
    except SplitError as error:
        return " ".join(str(error).split())
    for usage in () if has_one_memory else binding.usages:
        if usage.writes and usage.may_have_atomics and not (usage.is_sliced or usage.merge):
            return f"It may use atomics on {usage.argument.name!r}. {way_out(usage)}"
    return ""


def refuse_unsplittable(binding: Binding, has_one_memory: bool) -> None:
    """`has_one_memory`: the devices are replicas on one, so there are no copies to merge."""
    name = binding.name
    _refuse_overlaps(binding)
    for usage in binding.usages:
        footprint = usage.footprint
        if footprint and usage.reads_across and not usage.merge and (lines := footprint.dependence):
            raise SplitError(
                f"{name} cannot be split: one piece would read what another writes of "
                f"{usage.argument.name!r}.\n    written at {lines[0]}\n    read at {lines[1]}\n"
                "OpenCL does not order work-groups. Write to a second array, or use two kernels."
            )
    if has_one_memory:
        return
    if binding.program_variables:
        raise SplitError(
            f"{name} uses the program-scope variable {binding.program_variables[0]!r}, of which "
            "each device would have its own. Pass it as an argument, or run on one device."
        )
    for usage in binding.usages:
        if usage.reads_across or (usage.writes and not usage.is_sliced):
            _refuse_atomics(name, usage)


def way_out(usage: Usage) -> str:
    """What to do about an array that several devices change."""
    name, merges = usage.argument.name, {atomic.merge for atomic in usage.atomics}
    if len(merges - {None}) > 1:
        return (
            f"The atomics on {name!r} are of several kinds, and an array has only one merge. "
            "Give each kind an array of its own, or run it on one device."
        )
    if len(merges) == 1 and (needed := merges.pop()):
        return f"Say how the copies combine: lab.InOut({name}, merge={needed!r})."
    return (
        f"If the kernel accumulates into {name!r}, say how the copies combine: "
        f"lab.InOut({name}, merge='sum'), or 'min' or 'max'. Otherwise run it on one device."
    )


def _place(usage: Usage, overrun: Overrun) -> str:
    array, side = usage.argument.array, "before the start" if overrun.byte < 0 else "past the end"
    element = f"element {overrun.byte // array.itemsize} of its {array.size} {array.dtype}"
    return f"{side} of {usage.argument.name!r}, at {element}"


def _refuse_overlaps(binding: Binding) -> None:
    def bytes_of(usage: Usage, with_reads: bool) -> tuple[int, int]:
        patterns = [*usage.writes, *(usage.reads if with_reads else ())]
        start, end = reach_of(patterns, binding.geometry.groups)
        return start + usage.argument.offset, end + usage.argument.offset

    for one, other in permutations([each for each in binding.usages if each.argument.store], 2):
        if one.argument.store is not other.argument.store:
            continue
        (a, b), (c, d) = bytes_of(one, with_reads=False), bytes_of(other, with_reads=True)
        if max(a, c) < min(b, d):
            first, second = sorted((one.argument, other.argument), key=lambda each: each.positions)
            raise SplitError(
                f"Arguments {first.name!r} and {second.name!r} overlap in one buffer, and one may "
                "be written. End each view where its part ends, or run on one device."
            )


def _refuse_atomics(kernel: str, usage: Usage) -> None:
    name, declared = usage.argument.name, usage.argument.merge
    for atomic in usage.atomics:
        if atomic.is_used:
            raise SplitError(
                f"{kernel} cannot be split. It uses what an atomic returns, or waits for another "
                "work-item, as tickets, compaction and locks do. Each device would see its own "
                f"copy of {name!r}, which no merge= can mend. Run it on one device.\n"
                f"    {atomic.line}"
            )
    # Integer atomics find a float's maximum with min where it is negative, and so the reverse.
    is_float_order = usage.argument.element.kind not in "iu" and declared in ("min", "max")
    allowed = (None, "min", "max") if is_float_order else (None, declared)
    if declared and len({atomic.dtype.itemsize for atomic in usage.atomics}) > 1:
        raise SplitError(
            f"The atomics on {name!r} are of several widths, and an array is merged by one. "
            "Give each width an array of its own, or run it on one device."
        )
    for atomic in usage.atomics if declared else ():
        if atomic.merge not in allowed:
            raise SplitError(
                f"{name!r} has merge={declared!r}, but an atomic on it needs "
                f"merge={atomic.merge!r}:\n    {atomic.line}\n{way_out(usage)}"
            )
