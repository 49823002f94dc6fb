"""The Gantt chart and the breakdown as SVG: quick to draw, with a tip on each bar."""

from collections.abc import Iterable, Iterator
from html import escape
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from lab.charts.canvas import COLOURS, CRITICAL, DARK, FAINT, INK
from lab.charts.lanes import Bars, Lane, layout
from lab.records.trace import NO_CHUNK, Trace
from lab.records.units import format_bytes, format_seconds, time_unit

_WIDTH, _LEFT, _RIGHT, _ROW = 920, 130, 16, 22  # pixels
_PLOT = _WIDTH - _LEFT - _RIGHT
_SHADES = 16


def gantt_svg(trace: Trace, left: float, right: float, prefix: str = "") -> str:
    """The part from `left` to `right`, in seconds."""
    chart, parts = layout(trace), []
    for row, lane in enumerate(chart.lanes):
        top = row * _ROW
        if row and lane.device != chart.lanes[row - 1].device:
            parts.append(f'<path d="M{_LEFT} {top}h{_PLOT}" stroke="#CCC"/>')
        parts.append(_text(_LEFT - 8, top + 15, lane.label, "end"))
        for bars in lane.kinds:
            draw = _density if lane.is_dense(left, right) else _bars
            parts += draw(lane, bars, top, left, right)
        if lane.critical:
            ends = (np.array(lane.critical.joined(left, right, _PLOT)) - left) / (right - left)
            line = "".join(f"M{a:.1f} {top + 2}H{b:.1f}" for a, b in (_LEFT + ends * _PLOT).T)
            parts.append(f'<path d="{line}" stroke="{CRITICAL}" stroke-width="2"/>')
    height = len(chart.lanes) * _ROW
    legend = " ".join(
        f'<span style="color:{COLOURS[k]}">■</span>&nbsp;{k}&ensp;' for k in chart.kinds
    )
    path = f'&ensp;<span style="color:{CRITICAL}">▔</span>&nbsp;critical&nbsp;path' * chart.has_path
    return _framed(
        f"<b>{escape(prefix + chart.title)}</b><br><small>{escape(chart.subtitle)}</small>",
        [*parts, *_axis(left, right, height)],
        height + 26,
        f"<small>{legend} ▁&nbsp;queued{path}</small>{_table(chart.kernels)}",
    )


def breakdown_svg(trace: Trace) -> str:
    table, parts = layout(trace).breakdown, []
    for row, (device, seconds) in enumerate(zip(trace.devices, table.to_numpy(), strict=True)):
        parts.append(_text(_LEFT - 8, row * _ROW + 15, device.label, "end"))
        widths = seconds / trace.wall * _PLOT
        for cause, each, width, end in zip(table, seconds, widths, widths.cumsum(), strict=True):
            words = f"{cause} {format_seconds(each)}"
            if each:
                parts.append(_box(_LEFT + end - width, width, row * _ROW, cause, words, words))
    return _framed("<b>Where each device's time went</b>", parts, len(table) * _ROW, "")


def _table(table: pd.DataFrame) -> str:
    def row(cells: Iterable[str], colour: str) -> str:
        first, *others = map(escape, cells)
        rest = "".join(f'<td style="padding-left:1.5em;text-align:right">{c}</td>' for c in others)
        return f'<tr style="color:{colour}"><td>{first}</td>{rest}</tr>'

    if table.empty:
        return ""
    rows = [row(table.columns, FAINT), *(row(cells, INK) for cells in table.to_numpy())]
    return f'<table style="font-size:12px;margin-top:6px">{"".join(rows)}</table>'


def _bars(lane: Lane, bars: Bars, top: int, left: float, right: float) -> Iterator[str]:
    def x(seconds: float) -> float:
        return _LEFT + min(max((seconds - left) / (right - left), 0), 1) * _PLOT

    shown = bars.table.iloc[bars.within(left, right)]
    for row in shown.to_numpy():
        span = dict(zip(shown, row, strict=True))
        start, end = span["start"], span["end"]
        name = span["name"] if bars.kind == "work" else bars.kind
        words = f"{name} {format_seconds(end - start)}"
        tip = [f"{words}, from {format_seconds(start)}"]
        if "bytes" in span:  # idle time has no such details
            tip += _details(span)
        if lane.has_commands:
            tip.append(f"queued for {format_seconds(start - span['queued'])}")
            line = f"M{x(span['queued']):.1f} {top + 20.5}H{x(start):.1f}"
            yield f'<path d="{line}" stroke="{FAINT}"/>'
        if end >= left:
            label = "" if lane.has_commands else words
            yield _box(x(start), x(end) - x(start), top, bars.kind, "\n".join(tip), label)


def _details(span: dict[str, Any]) -> Iterator[str]:
    yield span["name"]
    if span["place"]:
        yield f"at {span['place']}"
    if span["chunk"] != NO_CHUNK:
        yield f"chunk {span['chunk']}"
    size, seconds = span["bytes"], span["end"] - span["start"]
    if size and seconds:
        yield f"{format_bytes(size)} at {size / seconds / 1e9:.3g} GB/s"


def _density(_lane: Lane, bars: Bars, top: int, left: float, right: float) -> Iterator[str]:
    shades = np.ceil(bars.busy_fractions(np.linspace(left, right, _PLOT + 1)) * _SHADES - 1e-3)
    edges = [*np.flatnonzero(np.diff(shades, prepend=-1)).tolist(), _PLOT]
    yield f'<g fill="{COLOURS[bars.kind]}" shape-rendering="crispEdges">'
    yield f"<title>{bars.kind}: too many to draw one by one, so zoom in</title>"
    for start, end in pairwise(edges):
        if shades[start] > 0:
            where = f'x="{_LEFT + start}" y="{top + 3}" width="{end - start}" height="16"'
            yield f'<rect {where} opacity="{shades[start] / _SHADES}"/>'
    yield "</g>"


def _box(x: float, width: float, top: int, kind: str, tip: str, label: str) -> str:
    edge = ' stroke="white" stroke-width="0.5"' if width > 4 else ""
    where = f'x="{x:.1f}" y="{top + 3}" width="{max(width, 0.6):.1f}" height="16"'
    box = f'<rect {where} fill="{COLOURS[kind]}"{edge}><title>{escape(tip)}</title></rect>'
    if not label or 6.5 * len(label) > width:
        return box
    return box + _text(x + width / 2, top + 15, label, "middle", "white" if kind in DARK else INK)


def _axis(left: float, right: float, top: int) -> Iterator[str]:
    unit, scale = time_unit(right)
    yield f'<path d="M{_LEFT} {top + 2}h{_PLOT}" stroke="{FAINT}"/>'
    yield _text(_LEFT - 20, top + 19, f"time ({unit})", "end", FAINT)
    for tick in MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(left * scale, right * scale):
        if left <= tick / scale <= right:
            x = _LEFT + (tick / scale - left) / (right - left) * _PLOT
            yield f'<path d="M{x:.1f} {top + 2}v4" stroke="{FAINT}"/>'
            yield _text(x, top + 19, f"{tick:.8g}", "middle")


def _text(x: float, y: int, text: str, anchor: str, colour: str = INK) -> str:
    style = f'text-anchor="{anchor}" fill="{colour}" pointer-events="none"'
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'


def _framed(heading: str, parts: list[str], height: int, footer: str) -> str:
    style = f"max-width:{_WIDTH}px;background:white;color:{INK};line-height:1.4;padding:4px 0"
    indent = f'style="margin-left:{100 * _LEFT / _WIDTH:.1f}%"'
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="{style}"><div {indent}>{heading}</div>'
        f'<svg viewBox="0 0 {_WIDTH} {height}" width="100%" font-size="12">{"".join(parts)}</svg>'
        f"<div {indent}>{footer}</div></div>"
    )
