"""How fast the Gantt chart redraws."""

import json
from functools import partial

import numpy as np
import pandas as pd

import lab
from benchmarks.race import Contestant, race
from benchmarks.report import Report
from lab.charts.canvas import new_axes, to_png
from lab.charts.frames import frame
from lab.records.trace import DeviceRecord, Trace, tidy_spans

_PIXELS = 900


def redraw(report: Report) -> None:
    for count in (100, 10**6):
        trace = _steady(count)
        kernels = json.loads(_redrawn(trace, 0, 380e-5))[1]["kinds"][0]
        assert kernels["end"] == trace.spans.end[trace.spans.start <= 380e-5].tolist()
        runners = {
            "empty figure": lambda: to_png(new_axes(1.1, managed=False).figure),
            "dashboard": partial(_redrawn, trace, 0, trace.wall),
            "dashboard, zoomed": partial(_redrawn, trace, 0, 380e-5),
            "matplotlib": lab.Timeline(trace)._repr_png_,
        }
        timings = race({name: Contestant(call, None) for name, call in runners.items()}, rounds=15)
        report.times(f"redrawing {count:,} spans", timings)
        slowest = max(timings[name].median for name in ("dashboard", "dashboard, zoomed"))
        report.target(
            f"{count:,} spans: dashboard ÷ empty figure",
            slowest / timings["empty figure"].median,
            "≤",
            0.44,
        )


def _redrawn(trace: Trace, left: float, right: float) -> str:
    """What the kernel sends to the browser after a zoom."""
    return json.dumps(frame(trace, left, right, _PIXELS))


def _steady(count: int) -> Trace:
    starts = np.arange(count) * 1e-5
    ends = starts + np.random.default_rng(0).uniform(1e-6, 9e-6, count)
    times = {"queued": starts, "submit": starts, "start": starts, "end": ends}
    words = dict.fromkeys(["lane", "kind", "name"], "kernel")
    spans = pd.DataFrame({"device": 0, **words, **times, "bytes": 0, "chunk": -1, "valid": True})
    return Trace(count * 1e-5, tidy_spans(spans), (DeviceRecord("gpu"),))
