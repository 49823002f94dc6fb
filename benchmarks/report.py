"""What the benchmarks print: times with their spread, then each target and whether it is met."""

import operator
from collections.abc import Mapping

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import lab
from benchmarks.race import Timing

_TESTS = {"≤": operator.le, "≥": operator.ge, "<": operator.lt, ">": operator.gt}


class Report:
    def __init__(self) -> None:
        self._console = Console(markup=False, width=160, soft_wrap=True)
        self._targets = _table("what", "target", "measured", "")

    def say(self, text: object) -> None:
        self._console.print(text)

    def times(self, title: str, timings: Mapping[str, Timing]) -> None:
        table = _table(title, "median", "quartiles", "runs", "")
        for name, timing in timings.items():
            low, middle, high = map(lab.format_seconds, np.percentile(timing.seconds, [25, 50, 75]))
            setting = timing.setting
            if run := timing.typical:
                shares = run.chunks.groupby("device")["size"].agg(["sum", "count"])
                setting = setting or ", ".join(
                    f"{run.devices[device].label} {items / shares['sum'].sum():.1%} in {count}"
                    for device, items, count in shares.itertuples()
                )
            table.add_row(name, middle, f"{low} – {high}", str(len(timing.seconds)), setting)
        self.say(table)

    def target(self, what: str, measured: float, test: str, limit: float) -> None:
        verdict = "met" if _TESTS[test](measured, limit) else "MISSED"
        self._targets.add_row(what, f"{test} {limit:g}", f"{measured:.3f}", verdict)

    def finish(self) -> None:
        if self._targets.rows:
            self.say(self._targets)


def _table(*headings: str) -> Table:
    return Table(*headings, box=box.MARKDOWN)
