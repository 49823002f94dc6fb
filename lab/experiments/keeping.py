"""Marking a notebook's results for `splitlab report`."""

import socket
import sys
from importlib.util import find_spec

from lab.experiments.compare import Comparison
from lab.records.errors import LabError
from lab.records.points import Point
from lab.results.sweep import Sweep
from lab.results.timeline import Timeline

SCRAP_PREFIX = "splitlab: "


def keep(name: str, result: Comparison | Sweep | Timeline) -> None:
    """Leave a result's timings in the notebook, for the table of a report. It shows nothing."""
    if isinstance(result, Sweep):
        points = result.points
    elif isinstance(result, Comparison | Timeline):
        runs = result.samples[-1] if isinstance(result, Comparison) else [result]
        device = " + ".join(dict.fromkeys(each.name for each in runs[0].devices))
        points = [
            Point({}, host=socket.gethostname(), device=device, samples=[run.wall for run in runs])
        ]
    else:
        raise LabError(f"keep takes a run, a comparison or a sweep, not a {type(result).__name__}.")
    if "ipykernel" in sys.modules and find_spec("scrapbook"):  # or no report can be running
        import scrapbook

        scrapbook.glue(SCRAP_PREFIX + name, [{**vars(p), "trace": None} for p in points], "json")
