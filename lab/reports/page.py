"""A report for people: one HTML file that needs no other, with the verdict first."""

import socket
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from lab.charts.canvas import to_pngs
from lab.charts.trend import draw_trend
from lab.devices.tables import machine
from lab.records.files import replacing
from lab.records.points import Point
from lab.records.units import counted, format_seconds
from lab.reports.rows import Row, Verdict, format_ratio, name_of, urgency
from lab.results.diff import Diff
from lab.results.display import Caption, as_html
from lab.results.timeline import Timeline

TIME, COMMIT = "@time", "@commit"  # the labels that a point gains in the history

_TEMPLATE = Path(__file__).with_name("page.html")
_MOST_PICTURES = 12


def write_page(
    verdict: Verdict, history: Sequence[Point], title: str, commit: str, path: Path
) -> None:
    rows = sorted(verdict.rows, key=urgency)
    changed = [row for row in rows if row.is_slower or row.is_faster]
    template = jinja2.Template(_TEMPLATE.read_text("utf-8"), autoescape=True, trim_blocks=True)
    page = template.render(
        title=title,
        verdict=verdict,
        rows=rows,
        changes={row.name: _before_and_after(row) for row in changed[:_MOST_PICTURES]},
        undrawn=max(len(changed) - _MOST_PICTURES, 0),
        trend=_trend(history, rows, changed),
        facts=_facts(verdict, commit),
        tolerance=next((row.speedup.margin for row in rows if row.speedup), None),
        notebooks=list(dict.fromkeys(row.page for row in verdict.rows)),
        ratio=format_ratio,
        seconds=format_seconds,
        counted=counted,
        time=lambda point: format_seconds(median(point.samples)) if point and point.samples else "",
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _before_and_after(row: Row) -> str:
    """The words are the row's. A timeline's own are of one run's wall time, and would differ."""
    if not (row.speedup and row.baseline and row.baseline.trace and row.point.trace):
        return ""
    diff = Diff(Timeline(row.baseline.trace()), Timeline(row.point.trace()), row.speedup)
    notes = ["Each timeline is of one typical run, and the times in the table are medians."]
    if row.point.objective == "kernel":
        notes = ["The timelines are of whole runs. Only their kernels count in the kernel time."]
    return _picture(diff.figure(), Caption(row.headline, [row.change, *notes], diff.notes))


def _trend(history: Sequence[Point], rows: Sequence[Row], changed: Sequence[Row]) -> str | None:
    def name(point: Point) -> str:
        labels = {key: each for key, each in point.labels.items() if key not in (TIME, COMMIT)}
        return name_of(replace(point, labels=labels))

    objectives = {row.name: row.point.objective for row in rows}
    alike = (p for p in history if p.samples and objectives.get(name(p)) == p.objective)
    entries = [(p.labels[TIME], name(p), median(p.samples)) for p in alike]
    table = pd.DataFrame(entries, columns=["time", "name", "seconds"])
    if table.time.nunique() < 2:
        return None
    commits = {point.labels[TIME]: str(point.labels.get(COMMIT, ""))[:7] for point in history}
    seconds = table.pivot_table("seconds", "time", "name").sort_index()
    seconds.index = [f"{time[:10]}\n{commits[time]}" for time in seconds.index]
    ratios = seconds / seconds.bfill().iloc[0]
    latest = ratios.ffill().iloc[-1]
    by_change = np.log(latest).abs().sort_values(ascending=False).index
    headline = (
        f"Over {len(ratios)} reports, {by_change[0]} changed most, "
        f"to {format_ratio(latest[by_change[0]])}× its time in the first."
    )
    names = list(dict.fromkeys([*(row.name for row in changed), *by_change]))
    return _picture(draw_trend(ratios, names), Caption(headline, ()))


def _facts(verdict: Verdict, commit: str) -> dict[str, str]:
    here = machine()
    drivers, before = (
        _drivers(r.point for r in verdict.rows),
        _drivers(r.baseline for r in verdict.rows),
    )
    hosts = {row.baseline.host for row in verdict.rows if row.baseline} - {socket.gethostname(), ""}
    try:
        software = f"Splitlab {version('splitlab')}, "
    except PackageNotFoundError:
        software = ""
    facts = {
        "Made": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "Commit": commit or "not in a git repository",
        "Machine": f"{socket.gethostname()}: {here['system']}, {here['cores']} cores",
        "The baseline's machine": ", ".join(sorted(hosts)),
        "Devices and drivers": drivers,
        "The baseline's devices and drivers": before if before != drivers else "",
        "Software": f"{software}pyopencl {here['pyopencl']}, Python {here['python']}",
    }
    return {name: words for name, words in facts.items() if words}


def _drivers(points: Iterable[Point | None]) -> str:
    traces = (point.trace() for point in points if point and point.trace)
    return "; ".join(sorted({f"{d.name}, {d.driver}" for each in traces for d in each.devices}))


def _picture(figure: Any, caption: Caption) -> str:
    (png,), size = to_pngs(figure, titled=[False])
    return as_html(png, size["width"], caption)
