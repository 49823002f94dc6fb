"""What each line of a kernel's source does, as a table and as annotated source."""

import html
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lab.records.counts import CountedAccess, Placed, SourceLine

_KINDS = {  # each column's field of `Work`
    "flops": "flops", "integer": "integer", "special": "special", "indexing": "indexing",
    "global": "global_accesses", "global_stride": "", "local": "local_accesses", "local_stride": "",
    "private": "private_accesses", "atomics": "atomics", "barriers": "barriers",
}  # fmt: skip
_COLUMNS = ["job", "device", "file", "line", "text", *_KINDS]


class Lines(pd.DataFrame):  # type: ignore[misc]
    """A plain DataFrame but for how it shows. What is derived from it is a plain one."""

    def __repr__(self) -> str:
        return annotated_text(self) if self._is_as_made() else str(super().__repr__())

    def _repr_html_(self) -> Any:
        return annotated_html(self) if self._is_as_made() else super()._repr_html_()

    def _is_as_made(self) -> bool:
        return list(self.columns) == _COLUMNS and not self.empty


def lines_of(placed: Sequence[Placed]) -> Lines:
    rows = [(each.job, each.device, *row) for each in placed for row in _rows(each)]
    return Lines(rows, columns=_COLUMNS)


def annotated_text(lines: pd.DataFrame) -> str:
    """The rows of `roofline.lines`, with each line's counts before it."""
    parts = []
    for title, rows in _listings(lines):
        widths = [max(len(row[i]) for row in rows) for i in range(len(rows[0]) - 1)]
        texts = ("  ".join([*map(str.rjust, row, widths), row[-1]]).rstrip() for row in rows)
        parts.append("\n".join([title, *texts]))
    return "\n\n".join(parts)


def annotated_html(lines: pd.DataFrame) -> str:
    """The same for a notebook, a dashboard or a report."""

    def cells(tag: str, row: list[str]) -> str:
        *counts, text = map(html.escape, row)
        own = "".join(f'<{tag} style="text-align:right">{each}</{tag}>' for each in counts)
        style = "text-align:left;white-space:pre;font-family:monospace"
        return f'<tr>{own}<{tag} style="{style}">{text}</{tag}></tr>'

    tables = (
        f"<p><b>{html.escape(title)}</b></p><table><thead>{cells('th', head)}</thead>"
        f"<tbody>{''.join(cells('td', row) for row in rows)}</tbody></table>"
        for title, (head, *rows) in _listings(lines)
    )
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(tables)}</div>'


def _rows(placed: Placed) -> Iterator[tuple[object, ...]]:
    for line, work, unknown in placed.counts.lines:
        counts = {
            name: float("nan") if kind in unknown else float(round(getattr(work, kind)))
            for name, kind in _KINDS.items()
            if kind
        }
        if any(counts.values()):
            for space in ("global", "local"):
                counts[f"{space}_stride"] = _stride(placed.counts.accesses, line, space == "local")
            yield *line, *(counts[name] for name in _KINDS)


def _stride(accesses: Sequence[CountedAccess], line: SourceLine, is_local: bool) -> float:
    """The widest of the line's accesses."""
    own = (each.apart for each in accesses if (each.line, each.is_local) == (line, is_local))
    return max((apart for apart in own if apart is not None), default=float("nan"))


def _listings(lines: pd.DataFrame) -> Iterator[tuple[str, list[list[str]]]]:
    """A title, and a head and rows of cells. Devices whose counts agree share a listing."""
    for (job, file), own in lines.groupby(["job", "file"], sort=False):
        devices: dict[tuple[tuple[str, ...], ...], list[str]] = {}
        for device, rows in own.groupby("device", sort=False):
            columns = [
                [name.rpartition("_")[2], *(_cell(name, value) for value in rows[name])]
                for name in [*_KINDS, "line", "text"]
            ]
            shown = [each for each in columns[:-1] if any(each[1:])] + columns[-1:]
            devices.setdefault(tuple(zip(*shown, strict=True)), []).append(device)
        for cells, names in devices.items():
            yield f"{job} on {' and '.join(names)}, in {file}", list(map(list, cells))


def _cell(column: str, value: Any) -> str:
    if pd.isna(value):
        return "?" if _KINDS.get(column) else ""
    if column in ("line", "text"):
        return str(value if column == "text" else int(value))
    if "stride" in column:
        return f"{value:,.0f} B"
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 0.9995 * size:
            return f"{value / size:.3g}{unit}"
    return f"{value:.0f}" if value else ""
