"""Marking a notebook's results for `splitlab report`."""

import json
import socket
import sys
from dataclasses import replace
from importlib.util import find_spec

from lab.experiments.compare import Comparison
from lab.records.errors import LabError
from lab.records.points import LazyTrace, Point, record_of
from lab.results.sweep import Sweep
from lab.results.timeline import Timeline

SCRAP_PREFIX = "splitlab: "
_MOST_SPANS = 5000  # of the timelines that one call leaves in the notebook


def keep(name: str, result: Comparison | Sweep | Timeline) -> None:
    """Leave a result's timings and timeline in the notebook, for a report. It shows nothing."""
    if isinstance(result, Sweep):
        points = result.points
    elif isinstance(result, Comparison | Timeline):
        runs = result.samples[-1] if isinstance(result, Comparison) else [result]
        device = " + ".join(dict.fromkeys(each.name for each in runs[0].devices))
        typical = result.run if isinstance(result, Comparison) else result
        samples, trace = [run.wall for run in runs], LazyTrace(typical.trace)
        points = [Point({}, host=socket.gethostname(), device=device, samples=samples, trace=trace)]
    else:
        raise LabError(f"keep takes a run, a comparison or a sweep, not a {type(result).__name__}.")
    if "ipykernel" in sys.modules and find_spec("scrapbook"):  # or no report can be running
        import scrapbook

        most = _MOST_SPANS // max(len(points), 1)
        small = [
            p if p.trace and len(p.trace().spans) <= most else replace(p, trace=None)
            for p in points
        ]
        # Through text, since scrapbook takes lists and no tuples.
        scrapbook.glue(
            SCRAP_PREFIX + name, json.loads(json.dumps(list(map(record_of, small)))), "json"
        )
