"""The model: what a change to a run, or to its plan, would save."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from lab.analysis.model.costs import Fit, Schedule
from lab.analysis.model.graph import Edit, Graph
from lab.analysis.model.rates import HOOKS, Rates, rates_of
from lab.analysis.model.simulation import Simulation, fitted
from lab.analysis.periods import Periods
from lab.records.plan import Plan
from lab.records.trace import Trace, model_of
from lab.scheduling.costs import Costs, DeviceCost
from lab.scheduling.scheduler import DYNAMIC_CHUNKS, is_fixed

Fix = dict[str, Any]

CHUNK_COUNTS = (1, 2, 4, 8, 16)  # worth trying, for each device
_SPLIT = ("devices", "policy", "share", "chunks")


class Saving(NamedTuple):
    """The seconds that a fix saves, by the cautious simulation and by the hopeful one."""

    least: float
    most: float

    @property
    def middle(self) -> float:
        return (self.least + self.most) / 2


class Model:
    """`startup` is what only a first run pays. Every saving is counted from a run without it."""

    def __init__(self, trace: Trace, startup: Periods) -> None:
        self._trace, self._startup, self._graph = trace, startup, Graph(trace)
        self.warm = self._graph.finish(Edit(startup)) if len(startup.starts) else trace.wall
        self._savings: dict[str, Saving] = {}

    def saved_by_edit(self, edit: Edit) -> float:
        return self.warm - self._graph.finish(edit._replace(skipped=edit.skipped | self._startup))

    def saved_by_fix(self, fix: Fix) -> Saving:
        """`fix` is keywords to lay over those of the run's plan."""
        key = repr(sorted(fix.items()))
        if key not in self._savings:
            schedules = list(self._schedules(fix))
            cautious, hopeful = (
                min(Simulation(self.rates, self._fit, each, hopeful).seconds for each in schedules)
                for hopeful in (False, True)
            )
            if {**self._trace.plan, **fix}.get("policy") == "auto" and {*_SPLIT, "transfer"} & {
                *fix
            }:
                hopeful -= (hopeful - self.rates.lead) * self.idle_part
            self._savings[key] = Saving(*sorted([self.warm - cautious, self.warm - hopeful]))
        return self._savings[key]

    def balanced(self, fix: Fix) -> dict[int, float]:
        """The static shares at which the devices would end together, under a fix."""
        schedule, devices = self._base(fix), self.rates.devices
        shares = dict.fromkeys(devices, 1 / len(devices))
        for _ in range(6):  # what a device costs depends on its share
            trial = schedule._replace(shares=shares)
            busy = Simulation(self.rates, self._fit, trial, hopeful=False).busy
            costs = Costs({d: DeviceCost(max(busy[d], 1e-9) / shares[d]) for d in devices})
            wanted = costs.balanced(list(devices))
            shares = {d: (share + 3 * wanted[d]) / 4 for d, share in shares.items()}
        return shares

    @cached_property
    def rates(self) -> Rates:
        return rates_of(self._trace, self._graph, self._startup)

    @cached_property
    def _fit(self) -> Fit:
        return fitted(self.rates, self._base({}), self.warm)

    @cached_property
    def idle_part(self) -> float:
        """The most of the work that auto could give to the devices that did none in this run."""
        records, used = self._trace.devices, self.rates.devices
        models = {model_of(records[device]) for device in used}
        idle = [record for device, record in enumerate(records) if device not in used]
        if any(each.kind != "cpu" and model_of(each) not in models for each in idle):
            return 1.0
        twins = sum(model_of(each) in models for each in idle)
        return twins / (twins + len(used))

    def _base(self, fix: Fix) -> Schedule:
        """The schedule under a fix, leaving out how the work is split."""
        plan, is_list = {**self._trace.plan, **fix}, self._trace.work.kind == "list"
        has_hooks = any(plan.get(name) for name in HOOKS)
        count = 1 if "devices" in fix else len(self._trace.devices)
        return Schedule(
            depth=plan.get("depth") or (1 if is_list else None),
            how=plan.get("how"),
            is_replayed=is_fixed(plan.get("policy"), count) and not (has_hooks or is_list),
            has_best_routes=plan.get("transfer") in ("auto", "zero-copy"),
            has_hooks=has_hooks,
        )

    def _schedules(self, fix: Fix) -> Iterator[Schedule]:
        """The one that a fixed plan comes to, or all that auto would choose among."""
        plan, base, devices = {**self._trace.plan, **fix}, self._base(fix), list(self.rates.devices)
        policy, chunks, is_list = (
            plan.get("policy"),
            plan.get("chunks"),
            self._trace.work.kind == "list",
        )
        if "devices" in fix:
            devices = [d for d in devices if self._trace.devices[d].name == fix["devices"]]
        if not {*_SPLIT} & {*fix}:
            yield base
            if policy != "auto" or "transfer" not in fix:
                return
        if is_list and policy != "static":
            yield base._replace(chunks=chunks or self.rates.steps[0].most_chunks)
        elif policy == "auto":
            shares = [{device: 1.0} for device in devices]
            for split in [*shares, *([self.balanced(fix)] if len(devices) > 1 else [])]:
                for count in (1,) if base.how else CHUNK_COUNTS:
                    yield base._replace(shares=split, chunks=count * len(split))
        elif len(devices) == 1:
            usual = DYNAMIC_CHUNKS if policy == "dynamic" else None
            yield base._replace(shares={devices[0]: 1.0}, chunks=chunks or usual)
        elif policy == "static":
            each = Plan(share=plan.get("share")).shares(len(self._trace.devices))
            yield base._replace(shares={d: each[d] for d in devices if each[d]}, chunks=chunks)
        else:
            yield base._replace(chunks=chunks or DYNAMIC_CHUNKS * len(devices))
