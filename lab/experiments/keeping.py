"""Marking a notebook's results for `splitlab report`."""

import socket
from dataclasses import replace

from lab.experiments.compare import Comparison
from lab.records.errors import LabError
from lab.records.points import LazyTrace, Point, record_of
from lab.records.progress import notebook_shell
from lab.results.sweep import Sweep
from lab.results.timeline import Timeline

SCRAP_PREFIX, SCRAP_TYPE = "splitlab: ", "application/scrapbook.scrap.json+json"
_MOST_SPANS = 5000  # of the timelines that one call leaves in the notebook


def keep(name: str, result: Comparison | Sweep | Timeline) -> None:
    """Leave a result's timings and timeline in the notebook, for a report. It shows nothing."""
    points = _points_of(result)
    if not notebook_shell():  # then no report can be running
        return
    from IPython.display import display

    most = _MOST_SPANS // max(len(points), 1)
    small = (
        p if p.trace and len(p.trace().spans) <= most else replace(p, trace=None) for p in points
    )
    # This is what scrapbook.glue writes. Importing scrapbook would take seconds.
    name = SCRAP_PREFIX + name
    scrap = {"name": name, "data": list(map(record_of, small)), "encoder": "json", "version": 1}
    metadata = {"scrapbook": {"name": name, "data": True, "display": False}}
    display({SCRAP_TYPE: scrap}, metadata=metadata, raw=True)


def _points_of(result: Comparison | Sweep | Timeline) -> list[Point]:
    if isinstance(result, Sweep):
        return result.points
    if not isinstance(result, Comparison | Timeline):
        raise LabError(f"keep takes a run, a comparison or a sweep, not a {type(result).__name__}.")
    runs = result.samples[-1] if isinstance(result, Comparison) else [result]
    typical = result.run if isinstance(result, Comparison) else result
    device = " + ".join(dict.fromkeys(each.name for each in typical.devices))
    samples, trace = [run.wall for run in runs], LazyTrace(typical.trace)
    return [Point({}, host=socket.gethostname(), device=device, samples=samples, trace=trace)]
