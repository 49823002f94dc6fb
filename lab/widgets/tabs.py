"""The tabs that a dashboard adds to its timeline."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from threading import RLock
from time import monotonic
from typing import NamedTuple

from lab.devices.guard import overlaps_so_far
from lab.experiments.exploring import Choice, Exploration, spelled, unlike
from lab.experiments.roofline import Roofline
from lab.records.errors import Stopped
from lab.records.trace import OVERLAPPED
from lab.records.tuningfolder import Attempt
from lab.records.units import joined
from lab.results.display import Shown
from lab.results.lines import annotated_html
from lab.results.sweep import Sweep
from lab.results.tuning import Tuning
from lab.widgets import panels
from lab.widgets.timeline import TimelineView

Parts = list[Shown | str]  # results, and HTML between them

DATA_CHANGED = "The job or its data has changed since then."
_REDRAW_SECONDS = 0.5
_LATER = {
    "Arrays": "The lab reads the kernel for this tab, once the work in hand is done.",
    "Source": "The lab counts what each line does, once the work in hand is done.",
    "Roofline": "The lab times each kernel and its devices' limits, once the work in hand is done.",
}
_ASKED = {
    "Sweep": "Choose a control beside the Sweep button, and press that to time all its values.",
    "Tune": "Press the Tune button to have variants of the kernel made, checked and timed.",
}
_COUNTS = (
    "Each count is of the operations of one launch. A stride is the distance between the addresses "
    "of neighbouring work-items."
)
_NO_LINES = "No line could be counted. The kernel does no work, or the lab cannot read its source."


class _Grounds(NamedTuple):
    """What a sweep or a tuning was made for."""

    version: int
    suits: Callable[[Choice], bool]


class Tabs:
    """Those in `_LATER` are filled when they are opened, and kept while they hold. Those in
    `_ASKED` are filled by their buttons, and marked when they no longer hold.
    """

    def __init__(self, view: TimelineView, exploration: Exploration) -> None:
        self._view, self._exploration, self._lock = view, exploration, RLock()
        self.sweep: Sweep | None = None
        self.tuning: Tuning | None = None
        self._parts: dict[str, Parts] = {}
        self._html: dict[str, str] = {}
        self._warnings = defaultdict[str, str](str)
        self._filled_for: dict[str, object] = {}
        self._asked_for: dict[str, _Grounds] = {}
        self._roofline: tuple[object, Roofline] | None = None
        for name, words in (_LATER | _ASKED).items():
            self._set(name, [panels.note(words)])

    @property
    def has_pictures(self) -> bool:
        return any(isinstance(part, Shown) for parts in self._parts.values() for part in parts)

    @property
    def still(self) -> Parts:
        found: Parts = []
        for name in list(self._asked_for):
            for part in self._warnings[name], *self._parts[name]:
                found.append(part)
                if isinstance(part, Sweep):  # there its own caption lists its failures
                    break
        return found

    def lacks(self, name: str, choice: Choice) -> bool:
        return name in _LATER and self._filled_for.get(name) != self._grounds(name, choice)

    def drop_outdated(self, choice: Choice) -> None:
        for name in [name for name in self._filled_for if self.lacks(name, choice)]:
            del self._filled_for[name]
            self._set(name, [panels.note(_LATER[name])])

    def fill(self, name: str, choice: Choice) -> None:
        self._set(name, [panels.note("Working on it…")])
        make = {"Arrays": self._arrays, "Source": self._source, "Roofline": self._roofs}[name]
        try:
            self._exploration.work(choice)
            self._set(name, make(choice))
        except Stopped:
            self._set(name, [panels.note("This was stopped. Press Run to fill the tab.")])
            raise
        except Exception as error:
            self._set(name, [panels.error_box(error)])
        self._filled_for[name] = self._grounds(name, choice)

    def run_sweep(self, name: str, choices: list[Choice]) -> None:
        others = [each.labels_of(lambda other: other != name) for each in choices]
        caption = panels.note(_sweep_caption(name, choices, others))
        overlaps, due, remark = overlaps_so_far(), 0.0, "This sweep was stopped before its end."

        def show(sweep: Sweep, remark: str = "") -> None:
            warnings = [remark, OVERLAPPED * (overlaps_so_far() > overlaps)]
            parts: Parts = [caption, *(panels.note(each, "warning") for each in warnings if each)]
            if any(point.samples for point in sweep.points):
                parts.append(sweep)
            elif not (remark or all(point.done for point in sweep.points)):
                parts.append(panels.note("Its chart appears once every point has been checked."))
            self._set("Sweep", parts + [panels.note(each, "warning") for each in sweep.failures])

        def changed(sweep: Sweep) -> None:
            nonlocal due
            self.sweep = sweep
            if monotonic() > due:
                show(sweep)
                due = monotonic() + _REDRAW_SECONDS

        self.sweep = None
        self._begin("Sweep", caption, lambda now: now.labels_of(lambda n: n != name) in others)
        try:
            self._exploration.sweep(name, choices, changed)
            remark = ""
        finally:
            if self.sweep:
                show(self.sweep, remark)

    def run_tuning(self, choice: Choice) -> None:
        device, labels = self._exploration.device_to_tune(choice), choice.job_labels
        made_with = f", with {spelled(labels)}" * bool(labels)
        caption = panels.note(f"Variants for {device.name}{made_with}. The times are the kernel's.")
        attempts: dict[str, Sequence[Attempt]] = {}  # by kernel

        def show(*parts: str) -> None:
            self._set("Tune", [caption, *parts, *map(panels.attempts_panel, attempts.values())])

        def tried(own: Sequence[Attempt]) -> None:
            attempts[own[0].kernel] = own
            show()

        self.tuning, grounds = None, _job_and_devices(choice)
        self._begin("Tune", caption, lambda now: _job_and_devices(now) == grounds)
        try:
            self.tuning = tuning = self._exploration.tune(choice, tried)
        except Stopped:
            show(panels.note("This tuning was stopped before its end.", "warning"))
            raise
        except Exception as error:
            show(panels.error_box(error))
        else:
            tries = tuning.record.tries
            attempts = {e.kernel: [own for own in tries if own.kernel == e.kernel] for e in tries}
            show(f'<div class="lab-tuning">{tuning._repr_html_()}</div>')

    def compare(self, choice: Choice) -> None:
        """Mark the sweep and the tuning if the controls or the job have moved on."""
        with self._lock:
            for name, (version, suits) in self._asked_for.items():
                words = DATA_CHANGED * (version != self._exploration.version)
                words = words if suits(choice) else "The controls have changed since then."
                self._warnings[name] = panels.note(f"Out of date. {words}", "warning") * bool(words)
                self._send(name)

    def redraw(self) -> None:
        for name, parts in list(self._parts.items()):
            self._set(name, parts)

    def _begin(self, name: str, caption: str, suits: Callable[[Choice], bool]) -> None:
        with self._lock:
            self._asked_for[name] = _Grounds(self._exploration.version, suits)
            self._warnings[name] = ""
        self._set(name, [caption])
        self._view.tab = name

    def _set(self, name: str, parts: Parts) -> None:
        self._parts[name], pixels = parts, self._view.pixels
        html = (p if isinstance(p, str) else panels.picture(p, pixels) for p in parts)
        self._html[name] = "".join(html)
        self._send(name)

    def _send(self, name: str) -> None:
        with self._lock:
            self._view.set_tabs({name: self._warnings[name] + self._html[name]})

    def _grounds(self, name: str, choice: Choice) -> object:
        """All that a tab's contents depend on."""
        own = choice.job_labels if name == "Arrays" else _job_and_devices(choice)
        return self._exploration.version, own

    def _arrays(self, choice: Choice) -> Parts:
        return [
            panels.note(f"What {kernel} does with each array:")
            + panels.table(rows.loc[:, (rows != "").any()].reset_index(names="array"), "words")
            for kernel, rows in self._exploration.accesses(choice).items()
        ]

    def _source(self, choice: Choice) -> Parts:
        if (lines := self._placed(choice).lines).empty:
            return [panels.note(_NO_LINES)]
        return [f'<div class="lab-source">{annotated_html(lines)}</div>', panels.note(_COUNTS)]

    def _roofs(self, choice: Choice) -> Parts:
        roofline = self._placed(choice)
        return [roofline, panels.findings_panel(roofline.explain())]

    def _placed(self, choice: Choice) -> Roofline:
        """Source and Roofline show one measurement."""
        grounds = self._grounds("Roofline", choice)
        if not (self._roofline and self._roofline[0] == grounds):
            self._roofline = grounds, self._exploration.roofline(choice)
        return self._roofline[1]


def _job_and_devices(choice: Choice) -> object:
    return choice.job_labels, choice.labels.get("devices")


def _sweep_caption(name: str, choices: list[Choice], others: list[dict[str, str]]) -> str:
    """The settings that most points had, and then those of the points that could not have them."""
    usual, exceptions = max(others, key=others.count), defaultdict[str, list[str]](list)
    for choice, own in zip(choices, others, strict=True):
        if own != usual:
            exceptions[spelled(unlike(own, usual))].append(choice.labels[name])
    rest = (f" At {name}={joined(at)}, it had {had}." for had, at in exceptions.items())
    return f"A sweep of {name}, with {spelled(usual)}.{''.join(rest)}"
