"""Timelines constructed by hand, for the pure analysis."""

from dataclasses import replace

from lab.records.trace import Chunk, DeviceRecord, Span, Trace, WorkRecord, span_table

CPU, GPU = DeviceRecord("cpu", "Xeon", "cpu"), DeviceRecord("gpu", "H100", "gpu")


def span(device, kind, start, end, queued=None, chunk=0, size=0, name="x", lane=None, **rest):
    queued = start if queued is None else queued
    return Span(device, lane or kind, kind, name, queued, queued, start, end, size, chunk, **rest)


def trace(wall, spans, devices=2, chunks=(), **plan):
    if isinstance(devices, int):
        devices = [DeviceRecord(label) for label in "abc"[:devices]]
    work = WorkRecord("job" if plan else "")
    return Trace(wall, span_table(spans), tuple(devices), tuple(chunks), plan=plan, work=work)


def via(route, device=GPU, **limits):
    return replace(device, routes={"x": route}, limits=limits)


def stages(up, kernel, down, rate=10**9, device=0, chunk=0):
    """One chunk, enqueued all at once."""
    kinds = {"upload": (0, up), "kernel": (up, kernel), "download": (up + kernel, down)}
    return [
        span(device, kind, at, at + took, 0, chunk, int(rate * took) * (kind != "kernel"))
        for kind, (at, took) in kinds.items()
        if took
    ]


def split(*parts, devices=2, sizes=(500, 500), **plan):
    """A static run in which each device has one chunk: its kernel's seconds, or all its stages'."""
    parts = [part if isinstance(part, tuple) else (0, part, 0) for part in parts]
    spans = [each for d, part in enumerate(parts) for each in stages(*part, device=d, chunk=d)]
    chunks = [
        Chunk(d, d, sum(sizes[:d]), sizes[d], sum(part), *part) for d, part in enumerate(parts)
    ]
    plan = {"policy": "static", "transfer": "auto"} | plan
    return trace(max(map(sum, parts)), spans, devices, chunks, **plan)
