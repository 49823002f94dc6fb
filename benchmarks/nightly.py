"""Whether `splitlab report` cries wolf, and whether it catches a real slowdown."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.report import Report

_UNCHANGED, _SLOWED, _SLOWDOWN = 40, 10, 1.25
# One is bound by arithmetic and one by memory. The variable makes one of them do more work.
_CELL = f"""
import os, lab
for name, n in ("spmv", 2**20), ("mandelbrot", 2**16):
    work = {_SLOWDOWN} if os.environ["SLOWED"] == name else 1
    job = lab.workload(name, int(n * work))
    lab.keep(name, lab.compare(job, devices="cpu", policy="static", repeats=9))
"""


def alarms(report: Report) -> None:
    """Each night's baseline is the night before, so that a lucky baseline has its chance."""
    import nbformat

    from lab.reports.notebooks import Notebook
    from lab.reports.report import report as make_report

    with TemporaryDirectory() as name:
        folder, cells = Path(name), [nbformat.v4.new_code_cell(_CELL)]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "nightly.ipynb")
        notebook, last = Notebook(folder / "nightly.ipynb", "python3"), folder / "last"

        def slower_in(out: Path, baseline: Path | None, slowed: str = "") -> list[str]:
            os.environ["SLOWED"] = slowed
            rows = make_report(notebook, {}, out, baseline, 0.05).rows
            assert [row.point.status for row in rows] == ["ok", "ok"]
            report.say(f"{slowed or 'unchanged':>10}: " + " | ".join(row.line for row in rows))
            return [row.name for row in rows if row.is_slower]

        slower_in(last, None)
        false_alarms = caught = 0
        for night in range(_UNCHANGED):
            false_alarms += bool(slower_in(last, last))
            if night % (_UNCHANGED // _SLOWED) == 0:
                slowed = ("spmv", "mandelbrot")[night // (_UNCHANGED // _SLOWED) % 2]
                caught += slowed in slower_in(folder / "slowed", last, slowed)
    report.target(f"false alarms in {_UNCHANGED} reports of unchanged code", false_alarms, "≤", 1)
    report.target(f"slowdowns of 25% caught, of {_SLOWED}", caught, "≥", 9)
