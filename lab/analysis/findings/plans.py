"""Rules about the plan of one of the lab's own runs. Each proposes keywords to change.

`done` is the keywords that other rules have already changed. Where a rule could choose among
several values, it asks the model which is best.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lab.analysis.findings.evidence import Evidence, seconds_of
from lab.analysis.findings.transfers import traffic
from lab.analysis.model.model import CHUNK_COUNTS, Fix, Model
from lab.analysis.model.rates import HOOKS, MOVES, SLOW_ROUTES
from lab.records.plan import CHOICES
from lab.records.trace import Trace, model_of
from lab.records.units import counted, format_seconds

_TO_AUTO: Fix = {"policy": "auto", "share": None, "chunks": None}
_SLIGHT = 0.03  # of a time: the model cannot tell smaller differences apart
_WORTH_SHARING = 0.8  # of the time alone. Devices slow each other, which one run cannot show
_UNEVEN = 1.25  # the cost of an item in one device's part, over that in another's
_LEAST_SHARE = 0.03


class Change(NamedTuple):
    """is_safe: whatever the model cannot know, it does not make the run slower.
    also: the causes of the changes that it is made of.
    """

    cause: str
    text: str
    fix: Fix
    is_safe: bool = False
    also: tuple[str, ...] = ()


class PlanRules:
    def __init__(self, evidence: Evidence, model: Model) -> None:
        self._evidence, self._model, self._trace = evidence, model, evidence.trace
        self._plan, self._kind = self._trace.plan, self._trace.work.kind
        self._devices, self._step = model.rates.devices, model.rates.steps[0]

    def settings(self) -> list[Change]:
        """Changes to keywords other than those of the split."""
        return [*self._hook(), *self._how(), *self._transfer(), *self._depth()]

    def splits(self, done: Fix) -> Iterator[Change]:
        """Changes to the devices, their shares and the chunks."""
        plan, working = {**self._plan, **done}, self._working(done)
        is_auto = plan.get("policy") == "auto"
        if plan.get("how") == "device":
            return
        if not (is_auto or self._trace.work.is_streamed):
            yield from self._fewer_chunks(done)
        if len(working) > 1 and (alone := self._alone(done)):
            yield alone
        elif not is_auto:
            yield from self._more_chunks(done)
            yield from self._balance(done) if len(working) > 1 else self._idle_devices()

    def _hook(self) -> Iterator[Change]:
        spans = self._evidence.host[self._evidence.host.name.isin(HOOKS)]
        if len(spans):
            text = (
                f"Hooks took {format_seconds(seconds_of(spans))} in {counted(len(spans), 'call')}, "
                "and no device gets new work while one runs. Have them hand their work to another "
                "thread."
            )
            yield Change("hook", text, dict.fromkeys(sorted(set(spans.name))), is_safe=True)

    def _how(self) -> Iterator[Change]:
        steps = self._model.rates.repetitions * len(self._model.rates.steps)
        if self._plan.get("how") == "roundtrip":
            text = f"The data came down and went back up between the {steps} steps. Leave it there."
            yield Change("roundtrip", text, {"how": "ahead"}, is_safe=True)
        elif self._plan.get("how") == "wait":
            text = f"The host waited after each of the {steps} steps. Let it enqueue ahead."
            yield Change("launch", text, {"how": "ahead"}, is_safe=True)

    def _transfer(self) -> Iterator[Change]:
        if self._plan.get("transfer") in ("auto", "zero-copy", None):
            return
        cases = {}
        for device in self._devices:
            record, own = self._trace.devices[device], self._evidence.on(device)
            routes, moves = set(record.routes.values()), own[own.kind.isin(MOVES)]
            if record.kind == "cpu":
                advice = "It can work on the host's memory where it lies."
            elif self._trace.work.is_streamed or not routes & set(SLOW_ROUTES):
                continue
            elif "staged" in routes:
                advice = "Staged copies pass through the host, and pinned ones do not."
            else:
                advice = "The memory is pageable, and pinned memory is faster."
            if len(moves):
                text = f"{record.label} {traffic(self._evidence, device, moves)}. {advice}"
                cases[text] = seconds_of(moves)
        if cases:
            text = max(cases, key=cases.__getitem__)
            yield Change("transfer", text, {"transfer": "auto"}, is_safe=True)

    def _depth(self) -> Iterator[Change]:
        depth, most = self._plan.get("depth"), max(p.chunks for p in self._step.parts.values())
        if self._kind == "list":
            if (depth or 1) == 1 and self._could_overlap({}):
                text = "Each job's copies waited for the job before it. Keep two in flight."
                yield Change("no-overlap", text, {"depth": 2})
        elif depth == 1 and most > 1 and self._could_overlap({}):
            text = "With depth=1, a device's uploads, kernels and downloads take turns."
            yield Change("no-overlap", text, {"depth": None})
        elif depth and (depth < most or (depth == 1 and self._plan.get("how") == "ahead")):
            often = f"every {depth} chunks" if depth > 1 else "each chunk"
            text = f"With depth={depth}, a device waits for the host after {often}."
            yield Change("host", text, {"depth": None})

    def _fewer_chunks(self, done: Fix) -> Iterator[Change]:
        policy, devices = {**self._plan, **done}.get("policy"), len(self._working(done))
        kernels, chunks = self._evidence.kernels, len(self._trace.chunks)
        each = format_seconds((kernels.end - kernels.start).median())
        text = f"The run had {chunks} chunks, whose kernels took {each} each."
        if policy not in CHOICES["policy"]:
            pace = format_seconds(self._model.warm / chunks)
            text += f" Its policy, which handed one out every {pace}, is slow or holds work back."
            yield Change("host", text, _TO_AUTO)
        elif self._kind != "list" and self._chunks(done) > devices:
            text += " The host and the driver spend time on each."
            if policy != "static" and devices > 1:
                yield Change("launch", f"{text} Let auto size them.", _TO_AUTO)
            else:
                fewer = self._with_chunks(done, range(self._chunks(done)))
                yield Change("launch", f"{text} Use fewer.", self._best(done, fewer))

    def _more_chunks(self, done: Fix) -> Iterator[Change]:
        is_fixed = {**self._plan, **done}.get("policy") == "static" or len(self._working(done)) == 1
        more = self._with_chunks(done, range(self._chunks(done) + 1, self._step.most_chunks + 1))
        if more and is_fixed and self._kind == "job" and self._could_overlap(done):
            deep = {"depth": None} if self._plan.get("depth") else {}
            fix = self._best(done, [each | deep for each in more])
            text = "Uploads, kernels and downloads take turns."
            yield Change("no-overlap", f"{text} In {fix['chunks']} chunks they run at once.", fix)

    def _alone(self, done: Fix) -> Change | None:
        may_cut = self._kind == "job" and not self._trace.work.is_streamed
        options = [
            (device, only(self._trace, device) | {"policy": "static", "chunks": count})
            for count in ([None, *CHUNK_COUNTS[1:]] if may_cut else [None])
            for device in self._devices
        ]
        fix = self._best(done, [fix for _, fix in options])
        best, label = next(device for device, own in options if own is fix), self._evidence.label
        why, rest = "sharing the work saves too little", 1 - self._model.balanced(done)[best]
        is_worth_sharing = self._left(done | _TO_AUTO) < _WORTH_SHARING * self._left(done | fix)
        if is_worth_sharing and rest >= _LEAST_SHARE:
            return None
        if rest < 3 * _LEAST_SHARE:
            others = " and ".join(label(device) for device in self._devices if device != best)
            why = f"{others} could do only about {max(rest, 0.01):.0%} of the work"
        return Change("no-gain", f"Use {label(best)} alone: {why}.", fix)

    def _balance(self, done: Fix) -> Iterator[Change]:
        busy = sorted((seconds_of(self._evidence.on(d)), d) for d in self._devices)
        (least, first), (most, last), label = busy[0], busy[-1], self._evidence.label
        text = (
            f"{label(first)} was busy for {format_seconds(least)}, and {label(last)} for "
            f"{format_seconds(most)}."
        )
        is_static = {**self._plan, **done}.get("policy") == "static"
        if not is_static or self._kind == "list" or self._is_uneven():
            if most > (1 + 3 * _SLIGHT) * least:
                yield Change("imbalance", f"{text} Let auto balance them.", _TO_AUTO)
            return
        found = self._model.balanced(done)
        shares = [round(float(found.get(d, 0)), 2) for d in range(len(self._trace.devices))]
        shares[shares.index(max(shares))] = round(max(shares) + 1 - sum(shares), 2)
        if min(found.values()) >= _LEAST_SHARE:
            parts = " and ".join(f"{label(d)} {shares[d]:.0%}" for d in self._devices)
            fix = {"share": shares[0] if len(shares) == 2 else tuple(shares)}
            yield Change("imbalance", f"{text} Give {parts} of the work.", fix)
        else:
            yield Change("imbalance", f"{text} Let auto balance them.", _TO_AUTO)

    def _idle_devices(self) -> Iterator[Change]:
        if len(self._devices) == 1 and self._model.idle_part and self._step.most_chunks > 1:
            idle = [d.label for i, d in enumerate(self._trace.devices) if i not in self._devices]
            text = f"{' and '.join(idle)} got no work. Let auto time it, and use it if it helps."
            yield Change("imbalance", text, _TO_AUTO, is_safe=True)

    def _is_uneven(self) -> bool:
        """Whether the cost of an item varies along the range, so that no share is sure to fit."""
        models = {model_of(own.record) for own in self._devices.values()}
        costs = ([p.work / p.size for p in step.parts.values()] for step in self._model.rates.steps)
        return len(models) < len(self._devices) and any(max(c) > _UNEVEN * min(c) for c in costs)

    def _could_overlap(self, done: Fix) -> bool:
        """Whether a device with a link of its own has copies that could run beside its kernels."""
        for device in self._working(done):
            own, part = self._devices[device], self._step.parts[device]
            is_free = own.record.kind != "cpu" and ("transfer" in done or not own.is_blocking)
            if is_free and part.upload.copies + part.download.copies:
                return not self._trace.work.is_streamed
        return False

    def _working(self, done: Fix) -> list[int]:
        if "devices" in done:
            return [d for d in self._devices if self._trace.devices[d].name == done["devices"]]
        share = done.get("share")
        return [d for d in self._devices if not isinstance(share, tuple) or share[d]]

    def _chunks(self, done: Fix) -> int:
        """How many a step has."""
        if "chunks" in done:
            return int(done["chunks"] or len(self._working(done)))
        return len(self._step.pieces)

    def _with_chunks(self, done: Fix, allowed: range) -> list[Fix]:
        static = {} if {**self._plan, **done}.get("policy") == "static" else {"policy": "static"}
        counts = (count * len(self._working(done)) for count in CHUNK_COUNTS)
        return [{**static, "chunks": count} for count in counts if count in allowed]

    def _left(self, fix: Fix) -> float:
        return self._model.warm - self._model.saved_by_fix(fix).middle

    def _best(self, done: Fix, fixes: Iterable[Fix]) -> Fix:
        """The first that is about as good as any."""
        left = [(self._left(done | fix), fix) for fix in fixes]
        least = min(seconds for seconds, _ in left)
        return next(fix for seconds, fix in left if seconds <= least + _SLIGHT * abs(least))


def only(trace: Trace, device: int) -> Fix:
    """The keywords for one of a run's devices alone: by its name, if that is sure to pick it."""
    record = trace.devices[device]
    is_unique = sum(each.name == record.name for each in trace.devices) == 1
    if is_unique and record.kind == "gpu" and not set(record.name) & set("+*/"):
        return {"devices": record.name, "share": None}
    shares = tuple(float(index == device) for index in range(len(trace.devices)))
    return {"policy": "static", "share": shares}
