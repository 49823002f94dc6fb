"""Findings about data that moves too slowly, or too often."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from lab.analysis.breakdown import busy_seconds
from lab.analysis.findings.evidence import Evidence
from lab.records.finding import Finding
from lab.records.trace import NO_CHUNK
from lab.records.units import format_bytes, format_seconds

MOVES = ("upload", "download")
_IN_PLACE = ("auto", "zero-copy")  # on a CPU
_PINNED_GAIN = 5  # over pageable memory, on a link that has not been probed
_PAGEABLE_RATE = 12e9  # bytes a second; on such a link, a slower copy is taken to be pageable


def merge(evidence: Evidence) -> Iterator[Finding]:
    spans = evidence.host[evidence.host.kind == "merge"]
    if spans.empty:
        return
    names = list(dict.fromkeys(name.partition(" ")[2] or name for name in spans.name))
    removed = evidence.claim_all("merge")
    for device, own in evidence.commands.items():
        during = ("download", "launch")
        removed[device] += evidence.claim_within(device, during, spans.start, spans.end)
        whole = own[(own.kind == "upload") & own.name.isin(names)]
        sent = evidence.claim_within(device, ["upload"], whole.start, whole.end)
        # With slices, a device that copies still needs its own part.
        in_place = evidence.is_cpu(device) and evidence.plan.get("transfer") in _IN_PLACE
        removed[device] += sent * (1 if in_place else 1 - evidence.shares[device])
    yield Finding(
        "merge",
        evidence.saved(removed),
        f"Every device got all of {', '.join(names)}, and merging the copies took "
        f"{format_seconds(busy_seconds(spans))}. job.accesses says why. Declare rows= if each "
        "work-item does keep to its own part.",
    )


def roundtrip(evidence: Evidence) -> Iterator[Finding]:
    if evidence.plan and evidence.plan.get("how") != "roundtrip":
        return  # a run's next chunk is other data, though of the same array and size
    removed, trips, size = {}, 0, 0
    for device, own in evidence.commands.items():
        own = own.assign(gap=(own.kind == "kernel").cumsum())
        kernels = own[own.kind == "kernel"]
        between = own[own.gap.between(1, len(kernels) - 1)]
        # The Intercept Layer names the call and not the data, so there the size must do.
        between = between.assign(data=between.name.mask(between.name.str.startswith("clEnq"), ""))
        down, up = (between[between.kind == kind] for kind in ("download", "upload"))
        key = ["gap", "data", "bytes"]
        pairs = down.drop_duplicates(key).merge(up.drop_duplicates(key, keep="last"), on=key)
        pairs = pairs[pairs.end_x <= pairs.start_y]
        gaps = pairs.gap.unique()
        starts, ends = kernels.end.to_numpy()[gaps - 1], kernels.start.to_numpy()[gaps]
        during = (*MOVES, "stage", "launch", "host", "alloc")
        removed[device] = evidence.claim_within(device, during, starts, np.maximum(starts, ends))
        trips, size = trips + len(pairs), size + int(pairs.bytes.sum())
    if trips:
        amount = f" ({format_bytes(size)} in all)" if size else ""
        yield Finding(
            "roundtrip",
            evidence.saved(removed),
            f"{trips} time(s), data came down between two kernels and went straight back up"
            f"{amount}. Unless the host changes it, leave it on the device and pass the same "
            "buffer to the next kernel.",
            evidence.fix(how="ahead"),
        )


def transfer(evidence: Evidence) -> Iterator[Finding]:
    cases = {device: _transfer_case(evidence, device) for device in evidence.devices}
    for is_curable in (True, False):
        removed = {d: seconds for d, (seconds, _, cure) in cases.items() if cure == is_curable}
        # A device that waits for its link is no loss while another carries the run.
        all_wait = len(removed) == len(cases) and all(removed.values())
        if any(removed.values()) and (is_curable or all_wait):
            worst = max(removed, key=removed.__getitem__)
            wrong_route = is_curable and evidence.plan.get("transfer") != "auto"
            yield Finding(
                "transfer",
                evidence.saved(removed),
                f"{evidence.label(worst)} {_traffic(evidence, worst)}. {cases[worst][1]}",
                evidence.fix(transfer="auto") if wrong_route else {},
            )
            return


def _transfer_case(evidence: Evidence, device: int) -> tuple[float, str, bool]:
    """The seconds to be spared, the advice, and whether another route would do it."""
    moving, staging = evidence.seconds(device, *MOVES), evidence.seconds(device, "stage")
    routes = evidence.trace.devices[device].routes.values()
    if not moving:
        return 0.0, "", False
    if evidence.is_cpu(device) and evidence.plan.get("transfer") not in _IN_PLACE:
        how = "" if evidence.plan else ", through buffers made with USE_HOST_PTR"
        return moving + staging, f"It can work on the host's memory where it lies{how}.", True
    if "staged" in routes:
        return staging, "Staged copies pass through the host; pinned ones need not.", True
    if is_pageable(evidence, device):
        rate, possible = _rate(evidence, device), _possible_rate(evidence, device)
        left = rate / possible if rate and possible else 1 / _PINNED_GAIN
        advice = "The memory is pageable, and pinned would be faster."
        return moving * max(1 - left, 0), advice, True
    own = evidence.commands[device]
    busier = max(busy_seconds(own[own.kind == kind]) for kind in MOVES)
    beyond_kernel = min(busier - busy_seconds(own[own.kind == "kernel"]), moving)
    advice = "The link is the limit: keep the data on the device (lab.Buffer), or do more per byte."
    return max(beyond_kernel, 0), advice, False


def _traffic(evidence: Evidence, device: int) -> str:
    moves = _moves(evidence, device)
    rate, possible = _rate(evidence, device), _possible_rate(evidence, device)
    text = f"spent {format_seconds(busy_seconds(moves))} on transfers"
    if rate:
        limit = f" of a possible {possible / 1e9:.3g}" if possible else ""
        text += f", moving {format_bytes(int(moves.bytes.sum()))} at {rate / 1e9:.3g}{limit} GB/s"
    return text


def is_pageable(evidence: Evidence, device: int) -> bool:
    moves, routes = _moves(evidence, device), evidence.trace.devices[device].routes
    if routes:
        return bool(moves.bytes[moves.name.map(routes) == "copy"].sum() > moves.bytes.sum() / 2)
    possible = _possible_rate(evidence, device)
    return 0 < _rate(evidence, device) < (0.6 * possible if possible else _PAGEABLE_RATE)


def _moves(evidence: Evidence, device: int) -> pd.DataFrame:
    own = evidence.commands[device]
    return own[own.kind.isin(MOVES) & ((own.chunk != NO_CHUNK) | (not evidence.trace.chunks))]


def _rate(evidence: Evidence, device: int) -> float:
    moves = _moves(evidence, device)
    return float(moves.bytes.sum() / ((moves.end - moves.start).sum() or np.inf))


def _possible_rate(evidence: Evidence, device: int) -> float | None:
    return evidence.trace.devices[device].limits.get("link")
