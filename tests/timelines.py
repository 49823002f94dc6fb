"""Timelines constructed by hand, for the pure analysis."""

from lab.records.trace import DeviceRecord, Span, Trace, span_table


def span(device, kind, start, end, queued=None, chunk=0, size=0, name="x", lane=None):
    queued = start if queued is None else queued
    return Span(device, lane or kind, kind, name, queued, queued, start, end, size, chunk)


def trace(wall, spans, devices=2, chunks=(), **plan):
    if isinstance(devices, int):
        devices = [DeviceRecord(label) for label in "abc"[:devices]]
    return Trace(wall, span_table(spans), tuple(devices), tuple(chunks), plan=plan)
