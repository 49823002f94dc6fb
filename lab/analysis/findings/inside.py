"""Findings about what goes on inside a kernel that is below its roof."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from math import ceil, prod
from typing import NamedTuple

from lab.records.counts import NEAR_THE_ROOF, CountedAccess, Placed, SourceLine, Work
from lab.records.finding import Finding, Findings
from lab.records.units import counted, format_bytes, format_seconds

_CACHE_LINE = 64
_LARGE_PART = 0.1  # of a kernel's accesses, its effort or its time
_COSTLY_PART = 0.15  # of its time
_MUCH = 0.25  # of a kernel's effort
_MANY_TIMES = 8
_MANY_LINES = 16  # fewer stay in the cache for the next work-item
_WASTEFUL = 0.75  # of the lanes or units, at most, are used
_CPU_LANES = 8  # a CPU's driver may prefer far larger groups than its vectors need
_ITEMS_FOR_A_GPU_UNIT = 256  # with fewer, it waits for each instruction's result
_MUCH_FOR_AN_ITEM = 1000  # operations, which are worth sharing out
_SHORT = 10  # launches' costs
_ROOFS = {
    "memory": ("the memory roof", "moving fewer bytes"),
    "compute": ("the compute roof", "doing fewer operations"),
    "integer": ("the integer roof", "doing fewer integer operations"),
    "special": ("the roof of special functions", "calling fewer special functions"),
    "launch": ("a launch's cost", "giving each launch more work"),
}
_FAST_MATH = "If less accuracy will do, use the native_ functions or -cl-fast-relaxed-math."
# For each kind of operation that has a usual rate: the cause, what they are, and the advice.
_COSTS = {
    "chain": (
        "chain",
        "long runs of operations that each wait for the last",
        "Keep several independent results in each work-item, such as partial sums or a float4.",
    ),
    "functions": ("special", "mathematical functions at full precision", _FAST_MATH),
    "double_functions": ("special", "mathematical functions on doubles", "Use floats if they do."),
    "roots": ("division", "divisions and square roots", f"Compute a reciprocal once. {_FAST_MATH}"),
    "divisions": (
        "division",
        "divisions of integers by a variable",
        "Make the divisor a constant, or step through the quotient and the remainder.",
    ),
    "barriers": ("barriers", "waits at a barrier", "Give a work-item more to do between barriers."),
    "local_accesses": (
        "local-memory",
        "accesses to local memory",
        "Keep what is used again in variables.",
    ),
    "atomics": ("atomics", "atomics", "Combine several values before each atomic."),
    "private_accesses": (
        "private-memory",
        "accesses to a private array, at indices that keep it out of registers,",
        "Index it by constants or by the counters of short loops.",
    ),
    "global_accesses": (
        "accesses",
        "separate accesses to global memory, even if they all hit the cache,",
        "Move several elements at once, as vload4 does, and keep what is used again in variables.",
    ),
}


class Cause(NamedTuple):
    """Something that holds a kernel below its roof."""

    cause: str
    line: SourceLine | None
    text: str
    seconds: float  # the most that mending it can save


class _Fault(NamedTuple):
    cause: str
    line: SourceLine | None
    what: str
    advice: str


def causes_of(placed: Placed) -> list[Cause]:
    """Each cause once. Faults in the code come first, and then the costliest operations."""
    found = {each.cause: each for each in _doubles(placed)}
    if placed.fraction < NEAR_THE_ROOF and not _is_short(placed):
        above = placed.seconds * (1 - placed.fraction)
        rules = _few_items, _group_size, _sums, _strided, _contention, _invariant, _rereads
        for rule in (*rules, _divergence, _conflicts, _costs):
            for fault in rule(placed):
                found.setdefault(fault.cause, _cause(fault, above))
    return list(found.values())


def explain_kernels(
    placed: Iterable[Placed],
    names_jobs: bool,
    causes: Callable[[Placed], list[Cause]] = causes_of,
) -> Findings:
    findings, said = list[Finding](), []
    for each in placed:
        who, own = (
            f"{each.job if names_jobs else each.counts.kernel} on {each.device}",
            causes(each),
        )
        findings += [Finding(c.cause, c.seconds, f"{who}: {c.text}", basis="at most") for c in own]
        said.append(_verdict(each, who, bool(own)))
    return Findings(findings, said, "")


def _cause(fault: _Fault, seconds: float) -> Cause:
    place = f", at {fault.line}" if fault.line else "."
    return Cause(fault.cause, fault.line, f"{fault.what}{place}\n  {fault.advice}", seconds)


def _is_short(placed: Placed) -> bool:
    is_launch = max(placed.limits.values()) == placed.roofs.launch
    return is_launch and placed.seconds < _SHORT * placed.roofs.launch


def _verdict(placed: Placed, who: str, has_findings: bool) -> str:
    took = f"{who} takes {format_seconds(placed.seconds)}"
    if placed.bound == "unknown":
        return f"{took}. Its operations are unknown, since {placed.counts.doubt}. Give flops=."
    roof, remedy = _ROOFS[placed.bound]
    verdict = f"{took}, and reaches {placed.fraction:.0%} of what {roof} allows."
    if has_findings:
        return verdict
    if _is_short(placed):
        return f"{verdict} It is too short for its code to matter, so give each launch more work."
    if placed.fraction >= NEAR_THE_ROOF:
        return f"{verdict} Only {remedy} can make it much quicker."
    return f"{verdict} The lab sees no cause."


def _busiest(counts: Mapping[SourceLine, float]) -> SourceLine:
    return max(counts, key=counts.__getitem__)


def _total(placed: Placed) -> Work:
    return Work.total(each.work for each in placed.counts.lines)


def _common(placed: Placed, is_at_fault: Callable[[CountedAccess], bool]) -> list[CountedAccess]:
    """The commonest global access that is at fault, if together they are a large part of all."""
    accesses = [each for each in placed.counts.accesses if not each.is_local]
    own = sorted(filter(is_at_fault, accesses), key=lambda each: -each.times)
    is_common = sum(e.times for e in own) >= _LARGE_PART * sum(e.times for e in accesses)
    return own[:1] if is_common else []


def _doubles(placed: Placed) -> Iterator[Cause]:
    counts = placed.counts
    if counts.widened and counts.doubles:
        floor = max(placed._replace(counts=counts._replace(doubles=0)).limits.values())
        what = f"{counts.doubles / (counts.flops or 1):.0%} of its operations are on doubles"
        advice = "A literal such as 0.5 is a double. Write 0.5f."
        fault = _Fault("double", counts.widened[0], f"{what}, from a float", advice)
        if floor < (1 - _LARGE_PART) * placed.seconds:
            yield _cause(fault, placed.seconds - floor)


def _strided(placed: Placed) -> Iterator[_Fault]:
    def is_far(each: CountedAccess, distance: float | None) -> bool:
        return each.kind != "atomic" and (distance or 0) >= max(_CACHE_LINE, 2 * each.size)

    def is_spread(each: CountedAccess) -> bool:
        # A core runs one work-item's loop before the next's, so there its own steps count.
        is_served = placed.kind == "cpu" and each.step is not None and each.step < _CACHE_LINE
        return is_far(each, each.apart) and not is_served

    def is_leaping(each: CountedAccess) -> bool:
        is_long = each.times >= _MANY_LINES * prod(placed.counts.global_size)
        return placed.kind == "cpu" and is_far(each, each.step) and is_long

    for each in _common(placed, is_spread):
        advice = "Let get_global_id(0) run along the array, or pass tiles through local memory."
        if each.is_scattered:
            advice = "The data decides those places, so order it to bring them together."
        what = (
            f"neighbouring work-items {each.kind} {each.array} {format_bytes(int(each.apart or 0))}"
            f" apart, and use {counted(each.size, 'byte')} of each cache line"
        )
        yield _Fault("strided", each.line, what, advice)
    for each in _common(placed, is_leaping):
        what = (
            f"each work-item {each.kind}s {each.array} in steps of "
            f"{format_bytes(int(each.step or 0))}, so each step takes another cache line"
        )
        advice = "A CPU does best if a work-item's loop runs along the array."
        yield _Fault("strided", each.line, what, advice)


def _contention(placed: Placed) -> Iterator[_Fault]:
    for each in _common(placed, lambda e: e.kind == "atomic" and e.addresses < 1 / _MANY_TIMES):
        what = f"{each.times:,.0f} atomics go to a few elements of {each.array}"
        advice = "Combine within each work-group first, in local memory."
        yield _Fault("atomics", each.line, what, advice)


def _sums(placed: Placed) -> Iterator[_Fault]:
    for each in _common(placed, lambda each: each.is_sum):
        what = f"a loop keeps its sum in {each.array}, and stores it {each.times:,.0f} times"
        advice = "Keep it in a variable and store it once, or declare the pointers restrict."
        yield _Fault("global-sum", each.line, what, advice)


def _invariant(placed: Placed) -> Iterator[_Fault]:
    total = _total(placed)
    for kind, what, advice in (
        (
            "invariant",
            "does not change inside its loop",
            "Compute it once, before the loop. The compiler may already do so, but it cannot move "
            "a load past a store unless the pointers are restrict.",
        ),
        (
            "uniform",
            "is special functions whose values are the same for every work-item",
            "Compute them once, and pass them in a table.",
        ),
    ):
        if (part := getattr(total, kind) / (total.effort or 1)) >= _MUCH:
            line = _busiest(placed.counts.by_line(kind))
            yield _Fault("invariant", line, f"about {part:.0%} of its work {what}", advice)


def _rereads(placed: Placed) -> Iterator[_Fault]:
    counts = placed.counts
    # A compiler keeps in a register what a loop reads from one place.
    reads = [e for e in counts.accesses if e.kind == "read" and not (e.is_fixed or e.is_local)]

    def traffic(each: CountedAccess) -> float:
        """A GPU serves neighbours that read one address with one access."""
        return each.times * each.size / (each.sharing if placed.kind == "gpu" else 1)

    is_common = sum(each.times for each in reads) >= _LARGE_PART * _total(placed).effort
    for each in sorted(reads, key=traffic, reverse=True):
        moved = sum(traffic(own) for own in reads if own.array == each.array)
        times = moved / (counts.read.get(each.array) or moved)
        # Not held against the time: a kernel that is slow for other reasons rereads no less.
        is_heavy = moved / placed.roofs.memory > max(placed.limits.values())
        if times >= _MANY_TIMES and is_heavy and is_common:
            what = f"each byte of {each.array} is read {times:,.0f} times"
            advice = "Let a work-item compute several outputs, or share tiles through local memory."
            yield _Fault("reread", each.line, what, advice)


def _divergence(placed: Placed) -> Iterator[_Fault]:
    total = _total(placed)
    if total.idle > total.effort:
        used = total.effort / (total.effort + total.idle)
        what = f"neighbouring work-items go different ways, so {used:.0%} of the lanes do work"
        advice = "Give neighbours the same branches, and loops of about the same length."
        yield _Fault("divergence", _busiest(placed.counts.by_line("idle")), what, advice)


def _conflicts(placed: Placed) -> Iterator[_Fault]:
    local = [each for each in placed.counts.accesses if each.is_local and placed.kind == "gpu"]
    turns = sum(each.times * max(each.conflicts, 1) for each in local)
    if turns > 2 * sum(each.times for each in local) and turns > _MUCH * _total(placed).effort:
        each = max(local, key=lambda each: each.times * (each.conflicts - 1))
        what = f"{each.conflicts:.0f} neighbouring work-items queue for one bank of {each.array}"
        yield _Fault("local-memory", each.line, what, "Pad each of its rows by one element.")


def _costs(placed: Placed) -> Iterator[_Fault]:
    """Operations that the roofs leave out or undercharge, at the rate measured for each kind."""
    counts = {kind: placed.counts.by_line(kind) for kind in placed.roofs.usual}
    seconds = {kind: sum(own.values()) / placed.roofs.usual[kind] for kind, own in counts.items()}
    # A kernel that beats one usual rate, as vector code may, is taken to beat them all alike.
    whole = max(placed.seconds, *seconds.values(), 0)
    for kind in sorted(seconds, key=lambda kind: -seconds[kind]):
        if (part := seconds[kind] / whole) > max(_COSTLY_PART, placed.fraction):
            cause, what, advice = _COSTS[kind]
            share = "most" if part > 0.9 else f"about {part:.0%}"
            what = f"at this device's usual rate, its {what} take {share} of its time"
            yield _Fault(cause, _busiest(counts[kind]), what, advice)


def _few_items(placed: Placed) -> Iterator[_Fault]:
    working, units = placed.counts.working, placed.compute_units
    enough = units * (_ITEMS_FOR_A_GPU_UNIT if placed.kind == "gpu" else 1)
    if working and working < enough and _total(placed).effort >= _MUCH_FOR_AN_ITEM * working:
        what = (
            f"most of its work falls to {counted(round(working), 'work-item')}, and this device "
            f"needs {enough:,} or more to be busy"
        )
        line = _busiest(placed.counts.by_line("effort"))
        yield _Fault("few-items", line, what, "Change the kernel so that more work-items share it.")


def _group_size(placed: Placed) -> Iterator[_Fault]:
    counts, units, lanes = placed.counts, placed.compute_units, placed.resources.group_multiple
    items, lanes = (
        prod(counts.local_size),
        min(lanes, _CPU_LANES) if placed.kind == "cpu" else lanes,
    )
    groups = prod(ceil(n / m) for n, m in zip(counts.global_size, counts.local_size, strict=True))
    warning = " Its answer may depend on the size of its groups, so the kernel must change too."
    warning *= counts.depends_on_group
    if groups <= _WASTEFUL * units:
        idle = f"{units - groups} of {units} compute units idle"
        what = f"with {counted(groups, 'work-group')}, it leaves {idle}"
        advice = "Use smaller groups, or more work-items." if items > 1 else "Use more work-items."
        yield _Fault("group-size", None, what, advice + warning)
    elif (used := items / (ceil(items / lanes) * lanes)) <= _WASTEFUL:
        what = f"a work-group of {items} uses {used:.0%} of the lanes that run it"
        yield _Fault("group-size", None, what, f"Make local_size a multiple of {lanes}.{warning}")
