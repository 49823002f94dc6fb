"""The HTML under a timeline: findings, the breakdown, tables, and the details of one span."""

import linecache
import re
import sys
from base64 import b64encode
from collections.abc import Container, Iterable, Iterator, Sequence
from html import escape
from typing import Any

import pandas as pd

from lab.analysis.breakdown import breakdown
from lab.analysis.headlines import meaning
from lab.analysis.kernels import Definition, definitions_of, kernel_table, kernels_in_words
from lab.charts.canvas import drawn_for
from lab.records.errors import message_of
from lab.records.finding import Findings
from lab.records.trace import HOST, NO_CHUNK, Trace
from lab.records.tuningfolder import Attempt
from lab.records.units import counted, format_bytes, format_seconds, time_unit
from lab.results.display import Shown

_MOST_KERNELS, _MOST_AWAITED = 40, 8
_VIA = {"queue": "before it on its queue", "event": "in its wait list", "host": "through the host"}


def note(text: str, kind: str = "note") -> str:
    return f'<p class="lab-{kind} tex2jax_ignore mathjax_ignore">{escape(text)}</p>'


def error_box(error: BaseException) -> str:
    return f'<pre class="lab-error">{escape(message_of(error))}</pre>'


def picture(result: Shown, pixels: int | None = None) -> str:
    """A result's chart. Given the room that it has, its text keeps its size."""
    with drawn_for(pixels):
        png, size = result._repr_png_()
    return image(png, size["width"], result)


def image(png: bytes, width: int, result: Shown) -> str:
    words = repr(result).partition("\n")[0]
    source = f"data:image/png;base64,{b64encode(png).decode()}"
    return f'<img class="lab-picture" src="{source}" width="{width}" alt="{escape(words)}">'


def table(rows: pd.DataFrame, kind: str = "numbers", last: Iterable[str] = ()) -> str:
    """`last` has the HTML of one more cell for each of the first rows."""

    def row(tag: str, cells: Iterable[object], more: str = "") -> str:
        own = "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells)
        return f"<tr>{own}{f'<td>{more}</td>' * bool(more)}</tr>"

    ends = iter(last)
    body = "".join(row("td", cells, next(ends, "")) for cells in rows.itertuples(index=False))
    return f'<table class="lab-table lab-{kind}">{row("th", rows.columns)}{body}</table>'


def findings_panel(findings: Findings, highlighted: int | None = None, fixes: bool = False) -> str:
    cards = []
    for number, finding in enumerate(findings):
        card = 'class="lab-finding"'
        if finding.marks:
            is_on = str(number == highlighted).lower()
            card += f' data-do="highlight" data-number="{number}" aria-pressed="{is_on}"'
            card += ' tabindex="0" title="Click to highlight what this is about"'
        button = (
            f'<button data-do="fix" data-number="{number}" class="lab-primary" '
            'title="Move the controls as this finding says">Apply fix</button>'
        )
        cards.append(
            f"<div {card}>{finding._repr_html_()}{button * bool(fixes and finding.fix)}</div>"
        )
    return "".join([*map(note, findings.preface), *cards])


def breakdown_panel(trace: Trace) -> str:
    """A bar for each device, and the same figures as a table."""
    seconds, labels = breakdown(trace), [device.label for device in trace.devices]
    if seconds.empty:
        return note("No device had a command.")
    seconds, bars = seconds.loc[:, seconds.any()], []
    for label, (_, own) in zip(labels, seconds.iterrows(), strict=True):
        parts = "".join(
            f'<span data-kind="{cause}" style="width:{each / trace.wall:.3%}" title="'
            f'{format_seconds(each)} went to {meaning(cause)}"><i>{cause} {each / trace.wall:.0%}'
            "</i></span>"
            for cause, each in own[own > 0].items()
        )
        bars.append(f'<div>{escape(label)}</div><div class="lab-stack">{parts}</div>')
    words = seconds.map(lambda each: format_seconds(each) if each else "–")
    words.insert(0, "device", labels)
    return f'<div class="lab-stacks">{"".join(bars)}</div>{table(words)}'


def kernels_panel(trace: Trace, jobs: Container[str] = ()) -> str:
    """Those of the kernels that are in `jobs` get a button."""
    if not len(rows := kernels_in_words(trace, _MOST_KERNELS)):
        return note("No kernel was timed here.")
    names = kernel_table(trace).dropna(subset="total").name[:_MOST_KERNELS] if jobs else ()
    button = '<button data-do="kernel" data-name="{}" class="lab-primary">Open</button>'
    return table(rows, last=[button.format(escape(name)) * (name in jobs) for name in names])


def attempts_panel(attempts: Sequence[Attempt]) -> str:
    """One kernel's variants, the fastest first. Those that failed come last, and say why."""
    rows = [
        (
            format_seconds(each.seconds) if each.seconds else "–",
            each.status,
            "\n".join(filter(None, [each.changes, each.message])),
        )
        for each in sorted(attempts, key=lambda e: (e.status != "ok", e.seconds or float("inf")))
    ]
    title = f"{counted(len(attempts), 'version')} of {attempts[0].kernel}, by the latest timings:"
    listing = table(pd.DataFrame(rows, columns=["one launch", "status", "changes"]), "attempts")
    return f'{note(title)}<div class="lab-scrolled">{listing}</div>'


def span_panel(trace: Trace, row: int, awaited: pd.DataFrame, prefix: str = "") -> str:
    span = trace.spans.loc[row]
    facts = "".join(
        f"<dt>{name}</dt><dd>{html}</dd>" for name, html in _facts(trace, span, awaited)
    )
    kernels = definitions_of(trace, row) if span.kind == "kernel" else {}
    source = "".join(_source(trace, found) for found in kernels.values())
    return f"<h4>{escape(prefix + _named(trace, span))}</h4><dl>{facts}</dl>{source}"


def _facts(trace: Trace, span: Any, awaited: pd.DataFrame) -> Iterator[tuple[str, str]]:
    seconds = span.end - span.start
    unit, scale = time_unit(span.start)
    digits = len(str(int(span.start / max(seconds, 1e-7)))) + 2  # enough to place it to its length
    yield "took", f"{format_seconds(seconds)}, from {span.start * scale:.{digits}g} {unit}"
    if span.bytes:
        rate = f" at {span.bytes / seconds / 1e9:.3g} GB/s" if seconds else ""
        yield "size", format_bytes(span.bytes) + rate
    if span.global_size:
        groups = f" in groups of {'×'.join(map(str, span.local_size))}" if span.local_size else ""
        yield "range", "×".join(map(str, span.global_size)) + groups
    if span.device != HOST:
        yield "waited for", "<br>".join(_waits(trace, span, awaited))
    if span.place:
        code = "" if trace.recorded else _line_at(span.place)
        yield "called at", escape(span.place) + f" <code>{escape(code)}</code>" * bool(code)


def _waits(trace: Trace, span: Any, awaited: pd.DataFrame) -> Iterator[str]:
    """What came last held it up, so that is told first."""
    lines = [(span.queued, f"the host, which enqueued it {_before(span.queued, span)}")]
    for row, each in awaited.head(_MOST_AWAITED).iterrows():
        name = escape(_named(trace, each))
        link = f'<a data-do="select" data-number="{row}" tabindex="0">{name}</a>'
        lines.append((each.end, f"{link}, {_VIA[each.via]}, which ended {_before(each.end, span)}"))
    yield from (line for _, line in sorted(lines, reverse=True))
    if len(awaited) > _MOST_AWAITED:
        yield f"and {len(awaited) - _MOST_AWAITED} that ended sooner"
    if trace.waits.empty:
        yield '<span class="lab-note">This timeline has no wait lists.</span>'


def _before(instant: float, span: Any) -> str:
    return f"{format_seconds(max(span.start - instant, 0))} before it started"


def _named(trace: Trace, span: Any) -> str:
    where = "the host" if span.device == HOST else trace.devices[span.device].label
    chunk = f" (chunk {span.chunk})" * int(span.chunk != NO_CHUNK)
    name = f" {span['name']}" if span["name"] not in ("", span.kind) else ""
    return f"{span.kind}{name} on {where}{chunk}"


def _source(trace: Trace, found: list[Definition]) -> str:
    if not found:
        why = (
            "a saved trace holds none" if trace.recorded else "it is a binary, or a macro makes it"
        )
        return note(f"This kernel's source is not known: {why}.")
    file, line, text = found[-1]
    doubt = f" It is one of {len(found)} kernels with this name." * (len(found) > 1)
    where = "its source" if file == "<source>" else file
    return note(f"From line {line} of {where}.{doubt}") + f"<pre>{escape(text)}</pre>"


def _line_at(place: str) -> str:
    file, _, line = place.rpartition(":")
    if not line.isdecimal():
        return ""
    if cell := re.fullmatch(r"In\s?\[(\d+)\]", file):
        cells = sys.modules["IPython"].get_ipython().history_manager.input_hist_raw
        lines = "".join(cells[int(cell[1]) :][:1]).split("\n")
        return "".join(lines[int(line) - 1 :][:1]).strip()
    return linecache.getline(file, int(line)).strip()
