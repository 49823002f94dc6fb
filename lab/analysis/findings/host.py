"""Findings about devices that wait for the host."""

from collections.abc import Iterator

import pandas as pd

from lab.analysis.findings.evidence import TO_AUTO, Evidence
from lab.records.finding import Finding
from lab.records.units import format_seconds

_LONG_GAP_SECONDS = 1e-3  # more than any launch costs, so the host was doing something else
_MANY_KERNELS = 16
_EVERY_RUN_SETS_UP = ("prepare", "plan the next run")
_FEWER_WAITS = {**TO_AUTO, "depth": None}


def setup(evidence: Evidence) -> Iterator[Finding]:
    saving = evidence.saved(evidence.claim_all("setup", "alloc"))
    spans = _host(evidence, "setup", "alloc")
    if not spans.name.isin(_EVERY_RUN_SETS_UP).all():
        yield Finding(
            "setup",
            saving,
            f"Start-up took {format_seconds(saving)} of {format_seconds(evidence.trace.wall)}, "
            f"most of all {_longest(spans)}. Keep contexts, queues and buffers, or the job, and "
            "use them again: a later run does not pay this.",
        )


def build(evidence: Evidence) -> Iterator[Finding]:
    saving = evidence.saved(evidence.claim_all("build"))
    spans = _host(evidence, "build")
    if len(spans):
        at_launch = ""
        if hidden := _total(spans[spans.lane == "driver"]):
            at_launch = f" The driver did {format_seconds(hidden)} of it unasked, before a launch."
        yield Finding(
            "build",
            saving,
            f"Compiling took {format_seconds(_total(spans))} in {len(spans)} step(s), most of all "
            f"{_longest(spans)}.{at_launch} Build once, and launch once before you time: "
            "a later run does not pay this.",
        )


def hook(evidence: Evidence) -> Iterator[Finding]:
    saving = evidence.saved(evidence.claim_all("hook"))
    spans = _host(evidence, "hook")
    if len(spans):
        yield Finding(
            "hook",
            saving,
            f"Hooks took {format_seconds(_total(spans))} in {len(spans)} call(s), and no device "
            "gets new work while one runs. Have them hand their work to another thread.",
            evidence.fix(**dict.fromkeys(sorted({"on_kernel", "on_read"} & set(spans.name)))),
        )


def starved(evidence: Evidence) -> Iterator[Finding]:
    gaps = {d: evidence.unclaimed(d, ["host"]) for d in evidence.devices}
    gaps = {d: each[each.seconds > _LONG_GAP_SECONDS] for d, each in gaps.items()}
    removed = {device: evidence.claim(device, each) for device, each in gaps.items()}
    worst = max(removed, key=removed.__getitem__)
    if not removed[worst]:
        return
    advice, fix = "Prepare the next piece of work while the device is on this one.", {}
    if len(marked := _host(evidence, "work")):
        advice = f"The host's longest marked work was {_longest(marked)}. {advice}"
    if evidence.plan.get("policy", "auto") not in ("auto", "static", "dynamic", "guided"):
        advice, fix = "The policy may be slow, or hold work back.", _FEWER_WAITS
    elif evidence.plan.get("depth") == 1:
        advice, fix = "With depth=1 it waits for the host after each chunk.", {"depth": None}
    yield Finding(
        "host",
        evidence.saved(removed),
        f"{evidence.label(worst)} had nothing queued for {format_seconds(removed[worst])}, in "
        f"{len(gaps[worst])} gap(s). {advice}",
        evidence.fix(**fix),
    )


def launch(evidence: Evidence) -> Iterator[Finding]:
    kernels = pd.concat(own[own.kind == "kernel"] for own in evidence.commands.values())
    if len(kernels) < _MANY_KERNELS * len(evidence.devices):
        return
    removed = evidence.claim_all("launch", "host")
    advice, fix = "Launch fewer, larger kernels, and do not wait after each.", _FEWER_WAITS
    if evidence.plan.get("how") == "wait" and len(evidence.devices) == 1:
        fix = {"how": "ahead"}
    elif evidence.plan.get("how") or evidence.plan.get("policy") == "auto":
        advice, fix = "Give each launch more to do.", {}
    yield Finding(
        "launch",
        evidence.saved(removed),
        f"{len(kernels)} kernels ran for {format_seconds(_total(kernels) / len(kernels))} each, "
        f"and each cost {format_seconds(sum(removed.values()) / len(kernels))} of idle time. "
        f"{advice}",
        evidence.fix(**fix),
    )


def _host(evidence: Evidence, *kinds: str) -> pd.DataFrame:
    return evidence.host[evidence.host.kind.isin(kinds)]


def _total(spans: pd.DataFrame) -> float:
    return float((spans.end - spans.start).sum())


def _longest(spans: pd.DataFrame) -> str:
    by_name = (spans.end - spans.start).groupby(spans.name).sum()
    return f"“{by_name.idxmax()}” ({format_seconds(by_name.max())})"
