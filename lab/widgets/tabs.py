"""The tabs that a dashboard adds to its timeline: arrays, the roofline and the sweep."""

from lab.devices.guard import overlaps_so_far
from lab.experiments.exploring import Choice, Exploration, spelled
from lab.records.errors import Stopped
from lab.records.trace import OVERLAPPED
from lab.results.display import Shown
from lab.results.sweep import Sweep
from lab.widgets import panels
from lab.widgets.timeline import TimelineView

_LATER = {
    "Arrays": "The lab reads the kernel for this tab, once the work in hand is done.",
    "Roofline": "The lab times each kernel and its devices' limits, once the work in hand is done.",
}
_NO_SWEEP = "Choose a control beside the Sweep button, and press that to time all its values."


class Tabs:
    """Arrays and Roofline are filled when they are opened, and kept while they hold."""

    def __init__(self, view: TimelineView, exploration: Exploration) -> None:
        self._view, self._exploration = view, exploration
        self._parts: dict[str, list[Shown | str]] = {}  # results, and HTML between them
        self._filled_for: dict[str, object] = {}
        self._swept: tuple[str, dict[str, str]] | None = None  # the name, and the other labels
        self._sweep_html = self._sweep_warning = ""
        self._overlaps = 0
        for name, words in _LATER.items():
            self._set(name, [panels.note(words)])
        self._set("Sweep", [panels.note(_NO_SWEEP)])

    @property
    def has_pictures(self) -> bool:
        return any(isinstance(part, Shown) for parts in self._parts.values() for part in parts)

    @property
    def still(self) -> list[Shown | str]:
        return [self._sweep_warning, *self._parts["Sweep"]] if self._swept else []

    def lacks(self, name: str, choice: Choice) -> bool:
        return name in _LATER and self._filled_for.get(name) != _grounds(name, choice)

    def drop_outdated(self, choice: Choice) -> None:
        for name in [name for name in self._filled_for if self.lacks(name, choice)]:
            del self._filled_for[name]
            self._set(name, [panels.note(_LATER[name])])

    def fill(self, name: str, choice: Choice) -> None:
        self._set(name, [panels.note("Working on it…")])
        try:
            self._set(name, self._arrays(choice) if name == "Arrays" else self._roofline(choice))
        except Stopped:
            self._set(name, [panels.note("This was stopped. Press Run to fill the tab.")])
            raise
        except Exception as error:
            self._set(name, [panels.error_box(error)])
        self._filled_for[name] = _grounds(name, choice)

    def begin_sweep(self, name: str, choice: Choice) -> None:
        self._swept = name, choice.labels_of(lambda other: other != name)
        self._overlaps = overlaps_so_far()
        self._view.tab = "Sweep"

    def show_sweep(self, sweep: Sweep, remark: str = "") -> None:
        assert self._swept
        name, others = self._swept
        parts: list[Shown | str] = [panels.note(f"A sweep of {name}, with {spelled(others)}.")]
        warnings = [remark, OVERLAPPED * (overlaps_so_far() > self._overlaps)]
        parts += [panels.note(each, "warning") for each in warnings if each]
        if any(point.samples for point in sweep.points):
            parts.append(sweep)
        elif not (remark or all(point.done for point in sweep.points)):
            parts.append(panels.note("Its chart appears once every point has been checked."))
        parts += [panels.note(each, "warning") for each in sweep.failures]
        self._set("Sweep", parts)

    def compare_sweep(self, choice: Choice) -> None:
        """Mark it if the controls have moved on."""
        name, others = self._swept or ("", None)
        is_stale = others is not None and others != choice.labels_of(lambda other: other != name)
        words = "Out of date: the controls have changed since this sweep."
        self._sweep_warning = panels.note(words, "warning") * is_stale
        self._view.set_tabs({"Sweep": self._sweep_warning + self._sweep_html})

    def redraw(self) -> None:
        for name, parts in list(self._parts.items()):
            self._set(name, parts)

    def _set(self, name: str, parts: list[Shown | str]) -> None:
        self._parts[name], pixels = parts, self._view.pixels
        html = "".join(p if isinstance(p, str) else panels.picture(p, pixels) for p in parts)
        if name == "Sweep":
            self._sweep_html, html = html, self._sweep_warning + html
        self._view.set_tabs({name: html})

    def _arrays(self, choice: Choice) -> list[Shown | str]:
        return [
            panels.note(f"What {kernel} does with each array:")
            + panels.table(rows.loc[:, (rows != "").any()].reset_index(names="array"), "words")
            for kernel, rows in self._exploration.accesses(choice).items()
        ]

    def _roofline(self, choice: Choice) -> list[Shown | str]:
        roofline = self._exploration.roofline(choice)
        return [roofline, panels.findings_panel(roofline.explain())]


def _grounds(tab: str, choice: Choice) -> object:
    """All that a tab's contents depend on."""
    return choice.job_labels, tab == "Roofline" and choice.labels.get("devices")
