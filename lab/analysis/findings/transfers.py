"""Findings about data that moves too slowly, or too often."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from lab.analysis.findings.evidence import Evidence, Proposal, seconds_of
from lab.analysis.model.graph import Edit
from lab.analysis.model.rates import MOVES
from lab.analysis.periods import Periods
from lab.records.trace import NEW_BUFFERS, OTHER_ARRAY
from lab.records.units import counted, format_bytes, format_seconds, times

_SPECIFIC: tuple[str, ...] = ("roundtrip", "reupload", "merge")
_LARGE_BYTES = 2**20  # a smaller copy says little of the link's rate
_PAGEABLE_RATE = 12e9  # bytes a second; on a link that is not probed, a slower copy may be pageable
_ALIKE = 4  # copies of unknown size may be of one array if their times differ by less


def roundtrip(evidence: Evidence) -> Iterator[Proposal]:
    pairs = pd.concat(_trips(evidence.on(device)) for device in evidence.devices)
    if pairs.empty:
        return
    if pairs.bytes.all():
        what = f"data came down between two kernels and went back up ({_amount(pairs)} in all)"
    else:
        what = (
            "a download between two kernels was followed by an upload about as long (the file "
            "gives no sizes, so it may have been other data)"
        )
    text = (
        f"{times(len(pairs))}, {what}. Unless the host changes it, leave it on the device and "
        "pass the same buffer to the next kernel."
    )
    trips = evidence.commands.loc[np.sort(np.append(pairs.row_x, pairs.row_y))]
    yield Proposal("roundtrip", text, evidence.without(trips))


def _trips(own: pd.DataFrame) -> pd.DataFrame:
    """Each download, `row_x`, whose data was uploaded again, `row_y`, before the next kernel."""
    is_kernel = own.kind == "kernel"
    gap = is_kernel.cumsum()
    moves = own[own.kind.isin(MOVES) & gap.between(1, is_kernel.sum() - 1)]
    moves = moves[moves.name != OTHER_ARRAY]
    # The Intercept Layer names the call and not the data, so there the size must do.
    data, _ = moves.name.mask(moves.name.str.startswith("clEnq"), "").factorize()
    table = moves[["start", "end", "bytes"]].assign(
        gap=gap[moves.index], data=data, row=moves.index
    )
    key, is_up = ["gap", "data", "bytes"], moves.kind == "upload"
    down, up = table[~is_up].drop_duplicates(key), table[is_up].drop_duplicates(key, keep="last")
    pairs = down.merge(up, on=key)
    pairs = pairs[pairs.start_x <= pairs.start_y]
    ratio = (pairs.end_x - pairs.start_x) / (pairs.end_y - pairs.start_y)
    return pairs[(pairs.bytes > 0) | (1 / _ALIKE < ratio.median() < _ALIKE)]


def reupload(evidence: Evidence) -> Iterator[Proposal]:
    sent = evidence.commands[evidence.commands.content > 0]
    again = sent[sent.duplicated(["device", "content"])]
    if again.empty:
        return
    trips = pd.concat(_trips(evidence.on(device)) for device in evidence.devices)
    if len(again := again[~again.index.isin(trips.row_y)]):
        text = (
            f"{counted(len(again), 'upload')} sent {_amount(again)} of data that had not changed "
            "since an earlier one. Upload it once and keep the buffer. If a kernel overwrites "
            "that, restore it from a second buffer on the device."
        )
        yield Proposal("reupload", text, evidence.without(again))


def merge(evidence: Evidence) -> Iterator[Proposal]:
    spans, commands = evidence.host_spans("merge"), evidence.commands
    if spans.empty:
        return
    names = list(dict.fromkeys(name.partition(" ")[2] or name for name in spans.name))
    moves = commands[commands.kind.isin(MOVES) & commands.name.isin(names)]
    # With slices a CPU works in place, and any other device still needs its own part.
    parts = [(each.kind != "cpu") / len(evidence.devices) for each in evidence.trace.devices]
    text = (
        f"Every device got all of {', '.join(names)}, and merging the copies took "
        f"{format_seconds(seconds_of(spans))}. job.accesses says why. Declare rows= if each "
        "work-item does keep to its own part."
    )
    yield Proposal("merge", text, Edit(Periods.of(spans), moves.device.map(parts.__getitem__)))


def no_overlap(evidence: Evidence) -> Iterator[Proposal]:
    for device in evidence.devices:
        own = _in_the_loop(evidence, device)
        own = own[own.kind.isin([*MOVES, "kernel"])]
        if evidence.trace.devices[device].kind != "gpu" or own.kind.nunique() < 2:
            continue  # a CPU copies with the cores that compute
        stages = {
            kind: seconds_of(own[own.kind == kind]) for kind in ("upload", "kernel", "download")
        }
        if seconds_of(own) > 0.9 * sum(stages.values()):
            up, kernel, down = map(format_seconds, stages.values())
            text = (
                f"On {evidence.label(device)}, uploads, kernels and downloads took turns ({up}, "
                f"{kernel} and {down}). In pieces, from pinned memory and with a queue for each "
                "stage, they would run at once."
            )
            hidden = own.index[own.kind != max(stages, key=stages.__getitem__)]
            yield Proposal("no-overlap", text, Edit(scaled=pd.Series(0.0, hidden)), _SPECIFIC)


def transfer(evidence: Evidence) -> Iterator[Proposal]:
    """What is left to say of a device's copies, when nothing more specific explains them."""
    for device in evidence.devices:
        record, moves = evidence.trace.devices[device], _in_the_loop(evidence, device)
        if (moves := moves[moves.kind.isin(MOVES)]).empty:
            continue
        text, yields_to = f"{record.label} {traffic(evidence, device, moves)}.", _SPECIFIC
        large, link = moves[moves.bytes >= _LARGE_BYTES], link_of(evidence, device)
        edit, stages = evidence.without(moves), evidence.host_spans("stage")
        if not evidence.is_program:
            edit, yields_to = Edit(scaled=edit.scaled), ()
        if "staged" in record.routes.values() and not evidence.trace.work.is_streamed:
            advice = "Staged copies pass through the host. Later runs pin the arrays that they may."
            edit = Edit(Periods.of(stages))
        elif record.kind == "cpu" and evidence.is_program:
            advice = "It can work on the host's memory where it lies, through USE_HOST_PTR buffers."
            edit = Edit(Periods.of(moves), edit.scaled)  # a map takes the place of each call
        elif (
            record.kind == "gpu"
            and evidence.is_program
            and 0 < _rate(large) < (0.6 * link if link else _PAGEABLE_RATE)
        ):
            advice = "That is the rate of pageable memory, and pinned (ALLOC_HOST_PTR) is faster."
            if link and not (large.lane == NEW_BUFFERS).any():
                edit = Edit(scaled=(large.bytes / link / (large.end - large.start)).clip(upper=1))
        elif record.kind == "cpu":
            continue
        else:
            where = "" if evidence.is_program else " (lab.Buffer)"
            advice = f"Keep the data on the device{where}, or do more with each byte."
            yields_to = (*_SPECIFIC, "no-overlap")
        yield Proposal("transfer", f"{text} {advice}", edit, yields_to)


def traffic(evidence: Evidence, device: int, moves: pd.DataFrame) -> str:
    """Words to follow a device's label."""
    text = f"spent {format_seconds(seconds_of(moves))} on transfers"
    if rate := _rate(moves):
        link = link_of(evidence, device)
        text += f", moving {_amount(moves)} at {rate / 1e9:.1f} GB/s"
        text += f", where the probe reached {link / 1e9:.1f}" if link else ""
    return text


def link_of(evidence: Evidence, device: int) -> float | None:
    """The probed rate of its link."""
    return evidence.trace.devices[device].limits.get("link")


def _in_the_loop(evidence: Evidence, device: int) -> pd.DataFrame:
    """A program that loops pays only once for its first uploads and its last downloads."""
    own, kernels = evidence.on(device), evidence.kernels
    if not evidence.is_program or len(kernels) < 3 * kernels.name.nunique() or kernels.empty:
        return own
    return own[own.start.between(kernels.start.iloc[0], kernels.start.iloc[-1])]


def _rate(moves: pd.DataFrame) -> float:
    return float(moves.bytes.sum() / ((moves.end - moves.start).sum() or np.inf))


def _amount(moves: pd.DataFrame) -> str:
    return format_bytes(int(moves.bytes.sum()))
