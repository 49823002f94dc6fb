"""Which kernels took the time."""

import pandas as pd

from lab.records.trace import Sizes, Trace
from lab.records.units import format_seconds

_SIZES = ["global_size", "local_size"]
_MOST_SHOWN, _LONGEST_NAME = 5, 40


def kernel_table(trace: Trace) -> pd.DataFrame:
    """A row for each kernel, largest total first. Its sizes are those that took the most time."""
    spans = trace.spans[trace.spans.kind == "kernel"]
    seconds = (spans.end - spans.start).where(spans.valid)
    by_name = seconds.groupby(spans.name)
    table = pd.DataFrame(
        {"calls": by_name.size(), "total": by_name.sum(min_count=1), "median": by_name.median()}
    )
    table["share"] = table.total / table.total.sum()
    sized = spans[["name", *_SIZES]][spans.global_size.notna()]
    if len(sized):
        shapes = sized.groupby(list(sized), dropna=False, sort=False).ngroup()
        totals = seconds[sized.index].groupby(shapes).transform("sum")
        table = table.join(sized.loc[totals.groupby(sized.name).idxmax()].set_index("name"))
    return table.sort_values("total", ascending=False, kind="stable").reset_index()


def hot_kernels(trace: Trace) -> pd.DataFrame:
    """The top rows as text. With under two timed kernels it is empty."""
    if trace.spans.name[(trace.spans.kind == "kernel") & trace.spans.valid].nunique() < 2:
        return pd.DataFrame()
    return kernels_in_words(trace, _MOST_SHOWN)


def kernels_in_words(trace: Trace, most: int) -> pd.DataFrame:
    """About that many rows as text, and one for the rest."""
    table = kernel_table(trace).dropna(subset="total")
    count = most + (len(table) == most + 1)
    rows = [
        [
            *(shortened(row.name), row.calls, *map(format_seconds, (row.total, row.median))),
            *(f"{row.share:.0%}", *(_sizes(getattr(row, key, None)) for key in _SIZES)),
        ]
        for row in table[:count].itertuples()
    ]
    if len(rest := table[count:]):
        total, share = format_seconds(rest.total.sum()), f"{rest.share.sum():.0%}"
        rows.append([f"{len(rest)} others", rest.calls.sum(), total, "", share, "", ""])
    columns = ["kernel", "calls", "total", "median", "share", "global size", "local size"]
    shown = pd.DataFrame(rows, columns=columns).astype(str)
    return shown.loc[:, (shown != "").any()]


def as_text(table: pd.DataFrame) -> str:
    """Two spaces part the columns, as a time has one inside it."""
    widths = [1 + max(map(len, [name, *column])) for name, column in table.items()]
    return str(table.to_string(index=False, col_space=widths))


def shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def _sizes(sizes: Sizes) -> str:
    return "×".join(map(str, sizes)) if isinstance(sizes, tuple) else ""
