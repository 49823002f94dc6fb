"""What a chunk would cost under another plan.

One run cannot show everything: how much of a short command is a fixed cost, for instance, or what
the host spends on a chunk by another route. Each such question has a hopeful answer and a cautious
one, and the truth should lie between the simulations that use them.
"""

import math
from typing import NamedTuple

from lab.analysis.model.rates import MOST_FIXED, DeviceRates, Rates, StepRates, Traffic


class Schedule(NamedTuple):
    """What a plan comes to. With neither `shares` nor `chunks`, the run's own chunks are kept."""

    shares: dict[int, float] | None = None  # of each device that works, for a static split
    chunks: int | None = None  # with no shares, each goes to whichever device is free
    depth: int | None = None
    how: str | None = None
    is_replayed: bool = False  # the host need not plan each chunk
    has_best_routes: bool = False
    has_hooks: bool = False


class Fit(NamedTuple):
    """What the rates leave open, as the run itself settles it."""

    observed: Schedule
    command: float  # the host's seconds for each
    delay: float  # seconds that each chunk loses to nothing that the timeline names
    scale: float = 1.0


class ChunkCosts(NamedTuple):
    host: float
    upload: float
    kernel: float
    download: float


class CostModel:
    def __init__(self, rates: Rates, fit: Fit, schedule: Schedule, hopeful: bool) -> None:
        self._rates, self._new, self._old = rates, schedule, fit.observed
        self._pick, self._fitted_command = min if hopeful else max, fit.command
        self._devices = list(schedule.shares or rates.devices)
        self._is_alone = len(self._devices) == 1
        self._loses_partners = self._is_alone and len(rates.devices) > 1
        self._is_rerouted = schedule.has_best_routes and not self._old.has_best_routes
        self._command, self._delay, self.ends = fit.command, fit.delay, rates.lead + rates.tail
        # An enqueue takes no longer than a command needs to start on an idle queue.
        bare = min(rates.enqueue or math.inf, *(rates.devices[d].launch for d in self._devices))
        if hopeful and self._spares_the_host:
            self._command, self._delay, self.ends = min(bare, fit.command), 0.0, rates.lead
        elif self._spares_the_host and self._only_enqueues:
            self._command, self._delay = min(2 * bare, fit.command), 0.0
        elif hopeful and schedule.chunks:  # the delay may be the run's, and not each chunk's
            self._delay *= min(len(rates.steps[0].pieces) / schedule.chunks, 1)
        elif schedule.chunks and self._blocks:  # or it may be copying that no timestamp shows
            self._delay *= max(len(rates.steps[0].pieces) / schedule.chunks, 1)

    @property
    def _blocks(self) -> bool:
        """Whether copies will hold up a thread of the host's."""
        own = self._rates.devices
        return any(own[device].is_blocking for device in self._devices) and not self._is_rerouted

    @property
    def _spares_the_host(self) -> bool:
        stops_copying = self._is_rerouted and any(
            own.is_blocking or own.record.kind == "cpu" for own in self._rates.devices.values()
        )
        new, old = self._new, self._old
        is_simpler = new.is_replayed > old.is_replayed or (new.how, new.depth) != (
            old.how,
            old.depth,
        )
        return stops_copying or is_simpler or self._loses_partners

    @property
    def _only_enqueues(self) -> bool:
        """Whether the host will have nothing to plan, to copy or to wait for until the end."""
        new = self._new
        is_free = new.how is None or (new.how == "ahead" and self._is_alone)
        is_deep = not new.depth or new.depth >= (new.chunks or 1)
        return new.is_replayed and is_free and is_deep and not self._blocks

    def before_steps(self) -> dict[int, float]:
        """Each device's seconds for the uploads that no step repeats."""
        return {d: self._once(d, *self._rates.devices[d].first) for d in self._devices}

    def after_steps(self) -> dict[int, float]:
        merges = not self._is_alone and any(step.merge for step in self._rates.steps)
        last = {device: self._rates.devices[device].last for device in self._devices}
        # The time of a merge includes its downloads.
        return {d: self._once(d, Traffic() if merges else w, s) for d, (w, s) in last.items()}

    def before_step(self, step: StepRates, device: int) -> float:
        """The seconds for the whole arrays that a chain moves in each step."""
        whole = step.parts[device].whole
        if not self._repeats_copies(step):
            return 0.0
        return self._copy(device, whole, 1, whole.copies, is_merged=bool(step.merge))

    def chunk(self, step: StepRates, device: int, size: float, work: float) -> ChunkCosts:
        part, own = step.parts[device], self._rates.devices[device]
        commands = launches = 1 if self._loses_partners else part.launches / part.chunks
        growth = work * part.chunks / part.work
        if step.groups and own.record.compute_units:
            before = part.size / part.chunks
            growth *= _waves(own, step.groups * size) / _waves(own, step.groups * before)
            growth *= before / size
        least = part.fixed * launches + part.least_kernel / part.chunks * growth
        kernel = self._pick(part.kernel / part.chunks * growth, least)
        copies = [0.0, 0.0]
        for place, traffic in enumerate((part.upload, part.download)):
            if self._repeats_copies(step):
                is_halo = self._old.how not in (None, "roundtrip")
                ratio = 1 / part.chunks if is_halo else size / part.size
                count, is_merged = traffic.copies / part.chunks, bool(step.merge and self._new.how)
                copies[place] = self._copy(device, traffic, ratio, count, is_merged)
                commands += count if copies[place] else 0
        host = commands * self._command + self._new.has_hooks * self._rates.hook
        return ChunkCosts(host, copies[0], kernel + self._delay, copies[1])

    def duplex(self, device: int) -> float:
        """The part of a download's time by which it delays the uploads beside it."""
        own = self._rates.devices[device]
        if own.record.kind == "cpu" or (own.is_blocking and not self._is_rerouted):
            return 1.0
        return own.record.limits.get("duplex", self._pick(0.0, 1.0))

    def _once(self, device: int, whole: Traffic, sliced: Traffic) -> float:
        before = self._rates.steps[0].parts[device].size
        ratio = (self._new.shares or {}).get(device, before) / before
        seconds = self._copy(device, sliced, ratio, sliced.copies)
        return seconds + self._copy(device, whole, 1, whole.copies)

    def _repeats_copies(self, step: StepRates) -> bool:
        """A chain that keeps its data on the devices copies only what another device needs."""
        if self._new.how in (None, "roundtrip"):
            return True
        return not self._is_alone and (self._old.how != "roundtrip" or bool(step.merge))

    def _copy(
        self, device: int, traffic: Traffic, ratio: float, copies: float, is_merged: bool = False
    ) -> float:
        """The seconds for `ratio` times the bytes of some traffic, in so many copies."""
        if not traffic.copies:
            return 0.0
        own, how = self._rates.devices[device], self._new.how
        is_cpu, as_before = own.record.kind == "cpu", traffic.seconds * ratio
        most = own.fixed + own.is_blocking * self._fitted_command
        fixed = min(MOST_FIXED * traffic.seconds, most * traffic.copies)
        fixed_now = fixed * copies / traffic.copies
        if is_cpu and self._new.has_best_routes:
            must_copy = how == "roundtrip" or (is_merged and not self._is_alone)
            is_changed = self._is_rerouted or how != self._old.how or self._loses_partners
            if is_changed and not must_copy:
                return 0.0
        if not (self._is_rerouted and own.is_blocking):
            return self._pick(as_before, fixed_now + as_before - fixed * ratio)
        if is_cpu or not own.link:
            return self._pick(traffic.copying * ratio * is_cpu, as_before)
        pinned = traffic.bytes * ratio / own.link
        return pinned if self._only_enqueues else self._pick(pinned, pinned + fixed_now)


def _waves(own: DeviceRates, groups: float) -> float:
    """A launch with fewer work-groups than the device has compute units is no quicker for it."""
    units = own.record.compute_units
    if own.record.kind != "cpu" or groups < 1:
        return max(groups / units, 1)
    whole = round(groups)  # as real chunks are, though their mean is not
    return math.ceil(whole / units) * groups / whole
