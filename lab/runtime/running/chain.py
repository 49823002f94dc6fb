"""Running a chain: the same cut of each job, step after step, moving only what is missing."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from time import perf_counter
from typing import NamedTuple

import pyopencl as cl

from lab.records.plan import Plan
from lab.records.trace import Chunk
from lab.runtime.jobs.binding import Binding, bind
from lab.runtime.jobs.placing import placed
from lab.runtime.jobs.refusals import refuse_unsplittable
from lab.runtime.jobs.values import step_setter
from lab.runtime.jobs.work import Chain
from lab.runtime.memory import transfer
from lab.runtime.memory.store import name_stores
from lab.runtime.recording.recorder import Call, Log, Recorder
from lab.runtime.running.device_launcher import Launcher
from lab.runtime.running.kept import kept_for
from lab.runtime.running.throttle import Pacer
from lab.runtime.scheduling.stopping import wind_down
from lab.runtime.stations.merge import merge_outputs
from lab.runtime.stations.station import Held, Station, copy_for, may_share
from lab.runtime.workers.pool import Worker, WorkerPool


class _Part(NamedTuple):
    """One device's part of one job."""

    station: Station
    chunk: Chunk
    calls: list[Call]
    setters: list[Callable[[int], None]]  # of the arguments that change with the repetition


def run_chain(chain: Chain, plan: Plan, recorder: Recorder, pool: WorkerPool) -> None:
    with kept_for(chain) as kept:
        kept.placed = kept.placed or placed(chain)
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
        self._launcher = None
        if plan.how == "device":
            Launcher.check(list(self._workers.values()))
        bindings = [bind(job, self._workers, recorder, in_chain=True) for job in chain.jobs]
        for binding in bindings if len(shares) > 1 else ():
            refuse_unsplittable(binding)
        self._stores = name_stores(
            (use.store, use.name) for b in bindings for use in b.uses if use.store
        )
        stations = {
            i: self._stations(i, worker, bindings, recorder) for i, worker in self._workers.items()
        }
        self._steps = [
            self._parts([stations[i][job] for i in shares], list(shares.values()), recorder)
            for job in range(len(bindings))
        ]
        if plan.how == "device":
            self._launcher = Launcher(
                chain, [step[0].station for step in self._steps], plan, recorder
            )
        self.is_final = all(transfer.is_final(plan.transfer, held.store, held.copy)
            for own in stations.values() for station in own for held in station.arrays)  # fmt: skip

    def _stations(
        self, index: int, worker: Worker, bindings: Sequence[Binding], recorder: Recorder
    ) -> list[Station]:
        shares = dict.fromkeys(self._stores, self._plan.how != "roundtrip")
        for binding in bindings:
            for use in binding.uses:
                assert use.store
                shares[use.store] &= may_share(binding, use, use.store)
        copies = {s: copy_for(s, worker, self._plan.transfer, shares[s], recorder) for s in shares}
        return [
            Station(
                index, worker, b, [Held(u, u.store, copies[u.store]) for u in b.uses if u.store]
            )
            for b in bindings
        ]

    @staticmethod
    def _parts(stations: list[Station], shares: list[float], recorder: Recorder) -> list[_Part]:
        geometry, parts = stations[0].binding.geometry, []
        groups = -(-geometry.total // geometry.group_size)
        edges = [min(round(upto * groups) * geometry.group_size, geometry.total)
            for upto in accumulate(shares, initial=0)]  # fmt: skip
        for station, (start, end) in zip(stations, pairwise(edges), strict=True):
            chunk = Chunk(station.index, station.index, start, end - start)
            setters = [step_setter(station.kernel, *each) for each in station.binding.steps]
            if chunk.size:
                parts.append(_Part(station, chunk, station.launches(chunk, recorder), setters))
        return parts

    def run(self, recorder: Recorder, known_to_end: bool) -> None:
        for store in self._stores:
            store.begin_run(recorder)
        logs = {index: Log(recorder, index, index) for index in self._workers}
        for part in (part for step in self._steps for part in step):
            recorder.routes.setdefault(part.chunk.device, {}).update(part.station.routes)
            part.station.binding.give_device_queue(self._plan.queue_size)
        pacer = Pacer(recorder, self._plan.timeout, known_to_end, self._width)
        recorder.prepared = perf_counter()
        try:
            if len(logs) == 1 and self._plan.how != "roundtrip":
                self._run_in_place(logs[min(logs)], pacer)
            else:
                self._run_through_host(logs, pacer, recorder)
            for store in self._stores:
                if not store.is_resident:
                    transfer.bring_home(store, 0, store.raw.size, recorder)
                    store.publish_changes(recorder)
        except BaseException as error:
            recorder.unfinished = [part.chunk for part in self._steps[0]]
            wind_down(error, self, self._workers.values(), logs.values())
            recorder.read_later(*logs.values())
            raise
        self._width = pacer.width
        recorder.chunks = list(
            {part.chunk.device: part.chunk for s in self._steps[::-1] for part in s}.values()
        )
        recorder.read_later(*logs.values())

    def _run_in_place(self, log: Log, pacer: Pacer) -> None:
        """On one device every upload is known beforehand, so the loop only launches."""
        for (part,) in self._steps:
            _upload(part, log)
            _mark_written(part)
        queue = part.station.worker.kernels
        if self._launcher:
            self._launcher.run(log, pacer)
            return
        launches = [
            (part.setters if call is part.calls[0] else (), call.enqueue, call)
            for (part,) in self._steps
            for call in part.calls
        ]
        note, waits, left = log.pending.append, self._plan.how == "wait", pacer.width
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
                    pacer.wait(event)
                if not left:
                    queue.flush()
                    pacer.window_ends(event)
                    log.settle_oldest(keep=2 * pacer.width)
                    left = pacer.width
        queue.flush()
        pacer.wait(event)

    def _run_through_host(self, logs: dict[int, Log], pacer: Pacer, recorder: Recorder) -> None:
        for repetition in range(self._repeat):
            for parts in self._steps:
                self._step(parts, repetition, logs, pacer, recorder)
            for log in logs.values():
                log.settle_oldest(keep=0)

    def _step(
        self,
        parts: list[_Part],
        repetition: int,
        logs: dict[int, Log],
        pacer: Pacer,
        recorder: Recorder,
    ) -> None:
        binding = parts[0].station.binding
        merges = not binding.has_one_memory and any(use.is_merged for use in binding.uses)
        # Everything is fetched before any kernel starts, since one may work in the host's memory.
        for part in parts:
            for held, start, end in _needed(part):
                transfer.gather_for(held.store, held.copy, start, end, recorder)
            for held in part.station.arrays if merges else ():
                if held.use.is_merged:
                    transfer.bring_home(held.store, *held.whole, recorder)
        uploads = [_upload(part, logs[part.chunk.device]) for part in parts]
        for upload in filter(None, uploads if parts[0].station.worker.device.replicas else ()):
            upload.wait()  # replicas read what the others sent
        events = []
        for part in parts:
            for set_argument in part.setters:
                set_argument(repetition)
            events += [logs[part.chunk.device].enqueue(call) for call in part.calls][-1:]
            part.station.worker.kernels.flush()
        for event in events:
            pacer.wait(event)
        for part in parts:
            _mark_written(part)
        if merges:
            merge_outputs([part.station for part in parts], binding.traits, recorder)
        for store in self._stores if self._plan.how == "roundtrip" else ():
            transfer.bring_home(store, 0, store.raw.size, recorder)
            store.forget_devices()


def _needed(part: _Part) -> list[tuple[Held, int, int]]:
    station = part.station
    return [
        (held, *station.extent(held, part.chunk))
        for held in station.arrays
        if held.use.reads or (held.use.is_merged and not station.binding.has_one_memory)
    ]


def _upload(part: _Part, log: Log) -> cl.Event | None:
    moves, worker = [], part.station.worker
    for held, start, end in _needed(part):
        transfer.gather_for(held.store, held.copy, start, end, log.recorder)
        moves += held.store.to_device(held.copy, start, end)
    return transfer.carry("upload", moves, worker, worker.kernels, log)


def _mark_written(part: _Part) -> None:
    station = part.station
    for held in station.arrays:
        if held.use.writes and (held.use.rows or station.binding.has_one_memory):
            held.store.written(held.copy, *station.extent(held, part.chunk))
