"""Jobs whose text shows that several devices would give a wrong answer."""

from itertools import combinations

from lab.compiler.traits import Traits
from lab.jobs.arguments import ArrayArgument
from lab.jobs.binding import Binding
from lab.records.errors import SplitError


def refuse_unsplittable(binding: Binding, has_one_memory: bool) -> None:
    """`has_one_memory`: the devices are replicas on one, so there are no copies to merge."""
    name, traits = binding.name, binding.traits
    if binding.is_whole:
        raise SplitError(f"{name} is a binary or enqueues kernels, so it runs on one device only.")
    for one, other in combinations(
        [argument for argument in binding.arguments if argument.store], 2
    ):
        (a, b), (c, d) = (binding.bytes_touched(u, 0, binding.geometry.total) for u in (one, other))
        if one.store is other.store and (one.writes or other.writes) and a < d and c < b:
            raise SplitError(
                f"Arguments {one.name!r} and {other.name!r} overlap in one buffer, and one may be "
                "written. End each view where its part ends, or run on one device."
            )
    if has_one_memory:
        return
    if traits.program_variables:
        raise SplitError(
            f"{name} uses the program-scope variable {traits.program_variables[0]!r}, of which "
            "each device would have its own. Pass it as an argument, or run on one device."
        )
    for argument in binding.arguments:
        atomics = traits.atomics_on(argument.parameters) if argument.merge else []
        if any(atomic.is_ticket for atomic in atomics):
            raise SplitError(f"{name} cannot be split. {way_out(argument, traits)}")
        needed = _merge_needed(argument, traits)
        if argument.merge and needed and needed != argument.merge and argument.element.kind in "iu":
            raise SplitError(
                f"{argument.name!r} has merge={argument.merge!r}, but the kernel's atomics on "
                f"it need merge={needed!r}."
            )


def way_out(argument: ArrayArgument, traits: Traits) -> str:
    """What to do about an array that several devices change."""
    name = argument.name
    if traits.takes_tickets:
        counters = [each.parameter for each in traits.atomics if each.is_ticket and each.parameter]
        return (
            "The kernel uses the value that a counting atomic returns, as tickets and compaction "
            f"do. Each device would count in its own copy of {[*counters, name][0]!r} and hand out "
            "the same numbers, which no merge= can mend. Run it on one device."
        )
    if needed := _merge_needed(argument, traits):
        return f"Say how the copies combine: lab.InOut({name}, merge={needed!r})."
    return (
        f"If the kernel accumulates into {name!r}, say how the copies combine: "
        f"lab.InOut({name}, merge='sum'), or 'min' or 'max'. Otherwise run it on one device."
    )


def _merge_needed(argument: ArrayArgument, traits: Traits) -> str | None:
    atomics = traits.atomics_on(argument.parameters)
    merges = {atomic.merge for atomic in atomics}
    return merges.pop() if len(merges) == 1 and any(each.parameter for each in atomics) else None
