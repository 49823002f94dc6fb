"""Whether `splitlab report` cries wolf, and whether it catches a real slowdown."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.report import Report

_UNCHANGED, _SLOWED = 40, 10
# One is bound by memory and one by arithmetic. A slowed one is run five times in place of four.
_CELL = """
import os, lab
for name, n in ("spmv", "512Ki"), ("mandelbrot", "16Ki"):
    chain = lab.Chain([lab.workload(name, n)], 5 if os.environ["SLOWED"] == name else 4)
    lab.keep(name, lab.compare(chain, devices="cpu", policy="static", repeats=9))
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
