"""Running a chain: the same cut of each job, step after step, moving only what is missing."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

import pyopencl as cl

from lab.devices.pool import Worker, WorkerPool
from lab.devices.recorder import Call, Log, Recorder
from lab.engine.device_launcher import Launcher, refuse_unfit_devices
from lab.engine.kept import kept_for
from lab.engine.merge import merge_outputs
from lab.engine.policies import apportion
from lab.engine.station import Held, Station, copy_for, may_share
from lab.engine.stopping import wind_down
from lab.engine.throttle import Throttle
from lab.jobs.aliases import with_aliases_resolved
from lab.jobs.binding import Binding, bind
from lab.jobs.refusals import refuse_unsplittable
from lab.jobs.values import step_setter
from lab.jobs.work import Chain
from lab.memory import transfer
from lab.memory.store import name_stores
from lab.records.plan import Plan
from lab.records.trace import Chunk


class _Part(NamedTuple):
    """One device's part of one job."""

    station: Station
    chunk: Chunk
    calls: list[Call]
    setters: list[Callable[[int], None]]  # of the arguments that change with the repetition

    def gather(self, recorder: Recorder) -> None:
        self.station.gather(self.station.inputs, self.chunk, recorder)

    def upload(self, log: Log) -> cl.Event | None:
        moves, worker = self.station.uploads(self.station.inputs, self.chunk), self.station.worker
        return transfer.carry("upload", moves, worker, worker.kernels, log)

    def mark_written(self) -> None:
        self.station.mark_written(self.station.outputs, self.chunk)


def run_chain(chain: Chain, plan: Plan, recorder: Recorder, pool: WorkerPool) -> None:
    with kept_for(chain) as kept:
        kept.placed = kept.placed or with_aliases_resolved(chain)
        recorder.title = chain.name
        setting = recorder.devices, plan, pool
        runner = kept.last.pop(setting, None) or _Runner(kept.placed, plan, recorder, pool)
        kept.last.clear()
        runner.run(recorder, kept.has_run)
        kept.has_run = True
        if runner.is_final:
            kept.last[setting] = runner


class _Runner:
    def __init__(self, chain: Chain, plan: Plan, recorder: Recorder, pool: WorkerPool) -> None:
        self._repeat, self._plan, self._width = chain.repeat, plan, 2
        shares = {i: share for i, share in enumerate(plan.shares(len(recorder.devices))) if share}
        self._workers = pool.workers({i: recorder.devices[i] for i in shares}, plan, recorder)
        if plan.how == "device":
            refuse_unfit_devices([worker.device for worker in self._workers.values()])
        bindings = [bind(job, self._workers, recorder, in_chain=True) for job in chain.jobs]
        if len(shares) > 1:
            for binding in bindings:
                refuse_unsplittable(binding)
        arguments = [argument for binding in bindings for argument in binding.arguments]
        self._stores = name_stores(
            (argument.store, argument.name) for argument in arguments if argument.store
        )
        by_worker = [self._stations(i, w, bindings, recorder) for i, w in self._workers.items()]
        by_job = list(zip(*by_worker, strict=True))
        self._steps = [_parts(stations, list(shares.values()), recorder) for stations in by_job]
        self._launcher = None
        if plan.how == "device":
            self._launcher = Launcher(chain, by_worker[0], plan, recorder)
        self.is_final = all(each.is_final(plan.transfer) for own in by_worker for each in own)

    def _stations(
        self, index: int, worker: Worker, bindings: Sequence[Binding], recorder: Recorder
    ) -> list[Station]:
        shares = dict.fromkeys(self._stores, self._plan.how != "roundtrip")
        for binding in bindings:
            for argument in binding.arguments:
                assert argument.store
                shares[argument.store] &= may_share(binding, argument, argument.store)
        copies = {s: copy_for(s, worker, self._plan.transfer, shares[s], recorder) for s in shares}
        stations = []
        for binding in bindings:
            arrays = [
                Held(argument, argument.store, copies[argument.store])
                for argument in binding.arguments
                if argument.store
            ]
            stations.append(Station(index, worker, binding, arrays))
        return stations

    def run(self, recorder: Recorder, known_to_end: bool) -> None:
        for store in self._stores:
            store.begin_run(recorder)
        logs = {index: Log(recorder, index, index) for index in self._workers}
        for part in (part for step in self._steps for part in step):
            recorder.routes.setdefault(part.chunk.device, {}).update(part.station.routes)
            part.station.binding.give_device_queue(self._plan.queue_size)
        throttle = Throttle(recorder, self._plan.timeout, known_to_end, self._width)
        recorder.prepared = perf_counter()
        try:
            if len(logs) == 1 and self._plan.how != "roundtrip":
                self._run_in_place(logs[min(logs)], throttle)
            else:
                self._run_through_host(logs, throttle, recorder)
            for store in self._stores:
                if not store.is_resident:
                    transfer.bring_home(store, 0, store.raw.size, recorder)
                    store.publish_changes(recorder)
        except BaseException as error:
            recorder.unfinished = [part.chunk for part in self._steps[0]]
            wind_down(error, self, self._workers.values(), logs.values())
            recorder.read_later(*logs.values())
            raise
        self._width = throttle.width
        firsts = {part.chunk.device: part.chunk for step in self._steps[::-1] for part in step}
        recorder.chunks = list(firsts.values())
        recorder.read_later(*logs.values())

    def _run_in_place(self, log: Log, throttle: Throttle) -> None:
        """On one device every upload is known beforehand, so the loop only launches."""
        for (part,) in self._steps:
            part.gather(log.recorder)
            part.upload(log)
            part.mark_written()
        queue = part.station.worker.kernels
        if self._launcher:
            self._launcher.run(log, throttle)
            return
        launches = [
            (part.setters if call is part.calls[0] else (), call.enqueue, call)
            for (part,) in self._steps
            for call in part.calls
        ]
        note, waits, left = log.pending.append, self._plan.how == "wait", throttle.width
        for repetition in range(self._repeat):
            for setters, enqueue, call in launches:
                for set_argument in setters:
                    set_argument(repetition)
                before = perf_counter()
                event = enqueue()
                note((event, call, before, perf_counter()))
                left -= 1
                if waits:
                    queue.flush()
                    throttle.wait(event)
                if not left:
                    queue.flush()
                    throttle.window_ends(event)
                    log.settle_oldest(keep=2 * throttle.width)
                    left = throttle.width
        queue.flush()
        throttle.wait(event)

    def _run_through_host(
        self, logs: dict[int, Log], throttle: Throttle, recorder: Recorder
    ) -> None:
        for repetition in range(self._repeat):
            for parts in self._steps:
                self._step(parts, repetition, logs, throttle, recorder)
            for log in logs.values():
                log.settle_oldest(keep=0)

    def _step(
        self,
        parts: list[_Part],
        repetition: int,
        logs: dict[int, Log],
        throttle: Throttle,
        recorder: Recorder,
    ) -> None:
        binding = parts[0].station.binding
        merges = not binding.has_one_memory and any(
            argument.is_merged for argument in binding.arguments
        )
        # Everything is fetched before any kernel starts, since one may work in the host's memory.
        for part in parts:
            part.gather(recorder)
            for held in part.station.arrays:
                if merges and held.argument.is_merged:
                    transfer.bring_home(held.store, *held.whole, recorder)
        uploads = [part.upload(logs[part.chunk.device]) for part in parts]
        for part, upload in zip(parts, uploads, strict=True):
            if upload and part.station.worker.device.replicas:
                upload.wait()  # replicas read what the others sent
        events = []
        for part in parts:
            for set_argument in part.setters:
                set_argument(repetition)
            events += [logs[part.chunk.device].enqueue(call) for call in part.calls][-1:]
            part.station.worker.kernels.flush()
        for event in events:
            throttle.wait(event)
        for part in parts:
            part.mark_written()
        if merges:
            merge_outputs([part.station for part in parts], binding.traits, recorder)
        if self._plan.how == "roundtrip":
            for store in self._stores:
                transfer.bring_home(store, 0, store.raw.size, recorder)
                store.forget_devices()


def _parts(stations: Sequence[Station], shares: list[float], recorder: Recorder) -> list[_Part]:
    geometry, parts, offset = stations[0].binding.geometry, [], 0
    groups = apportion(-(-geometry.total // geometry.group_size), shares)
    for station, count in zip(stations, groups, strict=True):
        size = min(count * geometry.group_size, geometry.total - offset)
        if size:
            chunk = Chunk(station.index, station.index, offset, size)
            setters = [step_setter(station.kernel, *each) for each in station.binding.steps]
            parts.append(_Part(station, chunk, station.launches(chunk, recorder), setters))
        offset += size
    return parts
