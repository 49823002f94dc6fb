"""The timeline that a reader handles directly.

The browser draws it, and asks this side for what it lacks: the bars of a closer view, the details
of a span, or the analysis of a window. So a million spans never leave the kernel.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

import anywidget
import traitlets

from lab.analysis.findings.explain import explain
from lab.analysis.kernels import awaited_by
from lab.analysis.periods import between
from lab.charts import frames
from lab.charts.canvas import COLOURS, CRITICAL, ON_DARK
from lab.charts.lanes import Bars
from lab.records.finding import Finding, Findings
from lab.records.trace import HOST, Trace
from lab.widgets import panels

_STATIC = Path(__file__).parent / "static"
_OVERVIEW_PIXELS, _MOST_PIXELS = 1000, 4000
_LINES = {"critical": CRITICAL, "queued": "#999999"}
_OWN_TABS = ("Findings", "Breakdown", "Kernels")


class Chart(NamedTuple):
    trace: Trace
    prefix: str = ""  # of its title
    settings: str = ""  # what it was run with


class TimelineView(anywidget.AnyWidget):
    """Charts on one time axis, over tabs that are about the first of them.

    on_fix: if it is given, each finding with a fix has a button that calls it.
    on_abandoned: called when the last of its views has left the page.
    jobs: the kernels that get a button, which calls `on_kernel` with the name.
    """

    _esm = "".join((_STATIC / name).read_text("utf-8") for name in ("chart.js", "view.js"))
    _css = (_STATIC / "lab.css").read_text("utf-8")

    # The browser only reads these.
    palette = traitlets.Dict({"light": COLOURS | _LINES, "dark": ON_DARK}).tag(sync=True)
    charts = traitlets.Dict().tag(sync=True)  # `number` changes with the first chart
    window = traitlets.List(traitlets.Float()).tag(sync=True)  # its start and end, or empty
    details = traitlets.Dict().tag(sync=True)  # of the selected span
    tabs = traitlets.List(traitlets.Tuple()).tag(sync=True)  # each a name and its HTML
    stale = traitlets.Unicode().tag(sync=True)  # why the charts do not match the controls
    # It sets these.
    tab = traitlets.Unicode(_OWN_TABS[0]).tag(sync=True)
    pixels = traitlets.Int(900).tag(sync=True)  # the width of a tab

    def __init__(
        self,
        on_fix: Callable[[Finding], None] | None = None,
        on_abandoned: Callable[[], None] = lambda: None,
        jobs: Container[str] = (),
        on_kernel: Callable[[str], object] = lambda _: None,
    ) -> None:
        super().__init__()
        self._jobs, self._on_kernel = jobs, on_kernel
        self._on_fix, self._on_abandoned, self._lock = on_fix, on_abandoned, RLock()
        self.shown: Sequence[Chart] = ()
        self.whole_findings = Findings()
        self.findings = Findings()  # of the window, if one is selected
        self._part: Trace | None = None  # that window, or the whole
        self._highlighted: int | None = None
        self._marked: Sequence[Bars] = ()
        self._panels: dict[str, str] = {}
        self._number = self._views = 0
        self.on_msg(self._receive)

    def show(self, *charts: Chart, fills_tabs: bool = True) -> None:
        """The charts go out first. Without `fills_tabs`, the caller must call `fill_tabs`."""
        if charts and self.shown and charts[0].trace is self.shown[0].trace:
            with self._lock:  # what the reader has selected in it stays
                self.shown = charts
                self.details = {} if self.details.get("place") else self.details
                self._send_charts()
            return
        with self._lock, self.hold_sync():
            self.shown, self._number = charts, self._number + 1
            self.whole_findings = self.findings = Findings(nothing="Looking for findings…")
            self._marked, self.details, self.window, self._part = (), {}, [], None
            self._panels |= dict.fromkeys(_OWN_TABS, "")
            self._send_charts()
            self.highlight(None)
        if fills_tabs:
            self.fill_tabs()

    def fill_tabs(self) -> None:
        number, findings = self._number, explain(self.shown[0].trace) if self.shown else Findings()
        with self._lock:
            if number == self._number:
                self.whole_findings = findings
                self.select_window(self.window or None)

    def set_tabs(self, more: Mapping[str, str]) -> None:
        """Add or replace tabs, by their names."""
        with self._lock:
            self._panels |= more
            own = [name for name in _OWN_TABS if self.shown]
            names = [*own, *(name for name in self._panels if name not in _OWN_TABS)]
            self.tabs = [(name, self._panels.get(name, "")) for name in names]

    def frame(self, left: float, right: float, pixels: int) -> dict[str, Any]:
        pixels = min(max(pixels, 1), _MOST_PIXELS)
        lanes = [
            frames.frame(chart.trace, left, right, pixels, () if place else self._marked)
            for place, chart in enumerate(self.shown)
        ]
        return {"left": left, "right": right, "charts": lanes}

    def select(self, row: int | None, place: int = 0) -> None:
        """Show the details of a row of the spans, in the chart at that place."""
        if row is None or place >= len(self.shown):
            self.details = {}
            return
        trace, prefix, _ = self.shown[place]
        own = trace.spans.loc[[row]]
        awaited = own[:0] if own.device.iloc[0] == HOST else awaited_by(trace, row)
        self.details = {
            "row": row,
            "place": place,
            "html": panels.span_panel(trace, row, awaited, prefix),
            "own": frames.positions(trace, own),
            "awaited": frames.positions(trace, awaited),
        }

    def select_window(self, window: Sequence[float] | None) -> None:
        """Make the tabs about the time from its start to its end, or with None about the whole."""
        if not self.shown:
            self.window = []
            self.set_tabs({})
            return
        trace = self.shown[0].trace
        start, end = (max(window[0], 0), min(window[1], trace.wall)) if window else (0, 0)
        self._part = part = between(trace, start, end) if end > start else trace
        self.findings = self.whole_findings if part is trace else explain(part)
        with self.hold_sync():
            self.window = [] if part is trace else [start, end]
            self._panels["Breakdown"] = panels.breakdown_panel(part)
            self._panels["Kernels"] = panels.kernels_panel(part, self._jobs)
            self.highlight(None)

    def highlight(self, number: int | None) -> None:
        """Dim all but what one of the findings is about."""
        marks = None if number is None else self.findings[number].marks
        self._highlighted, was_marked, self._marked = number, bool(self._marked), ()
        if marks and self._part:
            offset = self.window[0] if self.window else 0
            self._marked = frames.marked_lanes(self.shown[0].trace, self._part, offset, marks)
        with self.hold_sync():
            if marks or was_marked:
                self._send_charts()
            panel = panels.findings_panel(self.findings, number, bool(self._on_fix))
            self.set_tabs({"Findings": panel})

    def _send_charts(self) -> None:
        wall = max((chart.trace.wall for chart in self.shown), default=0) or 1e-6
        self.charts = {
            "number": self._number,
            "outlines": [
                frames.outline(trace) | {"prefix": prefix, "settings": settings}
                for trace, prefix, settings in self.shown
            ],
            "overview": self.frame(0, wall, _OVERVIEW_PIXELS),
        }

    def _receive(self, _widget: Any, message: dict[str, Any], _buffers: Any) -> None:
        """Each request is answered. JupyterLab would show nothing of an error that was raised."""
        action, answer = message["do"], {"to": message.get("ticket")}
        try:
            if action in ("open", "close"):
                self._views += 1 if action == "open" else -1
                if not self._views:
                    self._on_abandoned()
            elif action == "kernel":
                self._on_kernel(message["value"])
            elif action == "fix":
                with self._lock:
                    finding = self.findings[message["value"]] if self._is_about(message) else None
                if finding and self._on_fix and not self.stale:
                    self._on_fix(finding)
            else:
                with self._lock:
                    answer |= self._act(action, message["value"]) if self._is_about(message) else {}
        except Exception as error:
            self.details = {"html": panels.error_box(error)}
        self.send(answer)

    def _is_about(self, message: dict[str, Any]) -> bool:
        """Whether the charts that the reader acted on are still the ones shown."""
        return bool(message["number"] == self._number)

    def _act(self, action: str, value: Any) -> dict[str, Any]:
        if action == "frame":
            return {"frame": self.frame(*value)}
        if action == "highlight":
            self.highlight(None if value == self._highlighted else value)
        elif action == "select":
            self.select(*value or [None])
        elif action == "window":
            self.select_window(value)
        return {}
