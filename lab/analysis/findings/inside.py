"""Findings about what goes on inside a kernel that is below its roof."""

from collections.abc import Iterable, Iterator
from math import ceil, prod

from lab.records.counts import NEAR_THE_ROOF, CountedAccess, Placed
from lab.records.finding import Finding, Findings
from lab.records.units import format_bytes, format_seconds

_CACHE_LINE = 64
_LARGE_PART = 0.1  # of a kernel's accesses, or of its time
_MANY_TIMES = 8
_WASTEFUL = 0.75  # of the lanes or units, at most, are used
_ROOFS = {"memory": "the memory roof", "compute": "the compute roof", "launch": "a launch's cost"}
_NEXT = {
    "memory": "Only moving fewer bytes can make it much quicker.",
    "compute": "Only doing fewer operations can make it much quicker.",
    "launch": "It is too short for its code to matter, so give each launch more work.",
}


def explain_kernels(placed: Iterable[Placed], names_jobs: bool) -> Findings:
    findings, said = list[Finding](), []
    for each in placed:
        who = f"{each.job if names_jobs else each.counts.kernel} on {each.device}"
        own = list(_findings(each))
        findings += [Finding(cause, s, f"{who}: {text}", basis="at most") for cause, s, text in own]
        said.append(_verdict(each, who, bool(own)))
    return Findings(findings, said, "")


def _verdict(placed: Placed, who: str, has_findings: bool) -> str:
    took = f"{who} takes {format_seconds(placed.seconds)}"
    if placed.bound == "unknown":
        return f"{took}. Its operations are unknown, since {placed.counts.doubt}. Give flops=."
    verdict = f"{took}, and reaches {placed.fraction:.0%} of what {_ROOFS[placed.bound]} allows."
    if has_findings:
        return verdict
    if placed.fraction >= NEAR_THE_ROOF or placed.bound == "launch":
        return f"{verdict} {_NEXT[placed.bound]}"
    return (
        f"{verdict} The lab sees no cause. The roofs leave out integer work, barriers and latency."
    )


def _findings(placed: Placed) -> Iterator[tuple[str, float, str]]:
    """Each saving is at most the time above the roof."""
    counts, seconds = placed.counts, placed.seconds
    if counts.widened and counts.doubles:
        floor = max(placed._replace(counts=counts._replace(doubles=0)).limits.values())
        text = (
            f"{counts.doubles / (counts.flops or 1):.0%} of its operations are on doubles, from a "
            f"float at {counts.widened[0]}\n  A literal such as 0.5 is a double. Write 0.5f."
        )
        yield from [("double", seconds - floor, text)] * (floor < (1 - _LARGE_PART) * seconds)
    if placed.fraction >= NEAR_THE_ROOF or placed.bound == "launch":
        return
    above = seconds * (1 - placed.fraction)
    total = sum(each.times for each in counts.accesses)
    common = [each for each in counts.accesses if each.times >= _LARGE_PART * total]
    common.sort(key=lambda each: -each.times)
    for cause, texts in {
        "strided": _strided(placed, common),
        "atomics": _atomics(common),
        "reread": _rereads(placed),
        "group-size": _group_size(placed),
    }.items():
        if text := next(texts, ""):
            yield cause, above, text


def _strided(placed: Placed, accesses: list[CountedAccess]) -> Iterator[str]:
    for each in accesses:
        # A core runs one work-item's loop before the next's, so there its own steps count.
        is_served = placed.kind == "cpu" and each.step is not None and each.step < _CACHE_LINE
        is_far = each.apart is not None and each.apart >= max(_CACHE_LINE, 2 * each.size)
        if is_far and each.kind != "atomic" and not is_served:
            advice = "Let get_global_id(0) run along the array, or pass tiles through local memory."
            if each.is_scattered:
                advice = "The data decides those places, so order it to bring them together."
            yield (
                f"neighbouring work-items {each.kind} {each.array} "
                f"{format_bytes(int(each.apart or 0))} apart, and use {each.size} bytes of each "
                f"cache line, at {each.line}\n  {advice}"
            )


def _atomics(accesses: list[CountedAccess]) -> Iterator[str]:
    for each in accesses:
        if each.kind == "atomic" and each.addresses < 1 / _MANY_TIMES:
            yield (
                f"{each.times:,.0f} atomics go to a few elements of {each.array}, at {each.line}\n"
                "  Combine within each work-group first, in local memory."
            )


def _rereads(placed: Placed) -> Iterator[str]:
    counts = placed.counts
    # A compiler keeps in a register what a loop reads from one place.
    reads = [each for each in counts.accesses if each.kind == "read" and each.step != 0]

    def traffic(each: CountedAccess) -> float:
        """A GPU serves neighbours that read one address with one access."""
        return each.times * each.size / (each.sharing if placed.kind == "gpu" else 1)

    for each in sorted(reads, key=traffic, reverse=True):
        moved = sum(traffic(own) for own in reads if own.array == each.array)
        times = moved / (counts.read.get(each.array) or moved)
        if times >= _MANY_TIMES and moved / placed.roofs.memory > _LARGE_PART * placed.seconds:
            yield (
                f"each byte of {each.array} is read {times:,.0f} times, as at {each.line}\n"
                "  Let a work-item compute several outputs, or share tiles through local memory."
            )


def _group_size(placed: Placed) -> Iterator[str]:
    local, multiple = placed.counts.local_size, placed.resources.group_multiple
    items, units = prod(local), placed.compute_units
    groups = prod(ceil(n / size) for n, size in zip(placed.counts.global_size, local, strict=True))
    if groups <= _WASTEFUL * units:
        text = f"its {groups} work-group(s) leave {units - groups} of {units} compute units idle."
        yield f"{text} Use smaller groups, or more work-items."
    elif (used := items / (ceil(items / multiple) * multiple)) <= _WASTEFUL:
        text = f"a work-group of {items} uses {used:.0%} of the lanes that run it."
        yield f"{text} Make local_size a multiple of {multiple}."
