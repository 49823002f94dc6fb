"""The one step runner. A *step* is one pass over a range: a job's, a chain's job's, or a list's.

A step is either scheduled, chunk by chunk as the devices fall free, or lowered whole and submitted
with others. The runner readies the stores first, and leaves them true however the run ends.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import cached_property, partial
from time import perf_counter
from typing import Self

from lab.devices.events import Stopwatch
from lab.devices.guard import call_user
from lab.devices.quirks import exit_without_waiting
from lab.engine.builder import Builder
from lab.engine.commands import CommandList
from lab.engine.executor import Executor, Submission, Submitted
from lab.engine.lowering import TaskLowering
from lab.engine.placement import Placement
from lab.engine.request import Request
from lab.memory import transfer
from lab.memory.store import BufferView
from lab.records.errors import RunTimeout
from lab.records.trace import Chunk
from lab.scheduling.auto import LONGEST_SECONDS
from lab.scheduling.scheduler import Cut, Part, Parts, Scheduler, State

_DEEP = 64  # chunks in flight, in a run so short that all of it may be queued at once
_SHORT_SECONDS = 1.5 * LONGEST_SECONDS  # so much work may be queued at once, and Stop still works
_MOST_KEPT = 10_000  # chunks whose commands are worth keeping for the next run


class StepRunner:
    """A context manager for one run on one placement. It is also the scheduler's backend.

    tested: an array that the host will look at, besides those that the kernels use.
    """

    def __init__(
        self, placement: Placement, request: Request, tested: BufferView | None = None
    ) -> None:
        placement.prepare(request.recording.phases, request.options.is_warm_up)
        self.placement, self.ledger, self._request, self._tested = (
            placement,
            placement.ledger,
            request,
            tested,
        )
        self._plan, self._recording = plan, recording = request.plan, request.recording
        self.executor = Executor(plan, recording, placement.workers.values())
        self.unfinished: list[tuple[Submitted, bool]] | None = None  # once a failed run is quiet
        self.is_watched = bool(plan.on_kernel or plan.on_read)
        self._lacks_clocks = len(placement.workers) > 1
        self._schedulers: dict[int, Scheduler] = {}
        self._lists: list[CommandList] | None = None  # of a step that is to be kept

    @cached_property
    def builder(self) -> Builder:
        return Builder(self.placement)

    def __enter__(self) -> Self:
        placement, recording = self.placement, self._recording
        recording.total = placement.ranges[0].total
        recording.routes = (
            recording.routes | placement.routes if recording.logs else placement.routes
        )
        recording.is_streamed, recording.kept_whole = bool(placement.streamed), placement.kept_whole
        recording.notes += [note for note in placement.notes if note not in recording.notes]
        for store in placement.proxied:
            with recording.phases.timing("stage", f"gather {store.name}", store.size):
                store.host[...] = store.array
        for task in placement.tasks:
            task.binding.give_device_queue(self._plan.queue_size)
        if placement.residents:
            self._fetch_from_other_devices()
        self.ledger.begin_run()
        if not recording.logs:
            recording.prepared = perf_counter()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self._wind_down(error)

    def run_job(
        self,
        cut: Cut,
        team: Collection[int],
        start: int = 0,
        pauses: Callable[[State], bool] | None = None,
    ) -> list[Chunk] | None:
        """A job's or a list's only step. Returns its timed chunks, unless it was only repeated."""
        plan, is_kept = self._plan, self.placement.kind == "job" and not self.is_watched
        is_kept &= (
            not callable(cut) and len(cut) <= _MOST_KEPT and self._request.options.canaries is None
        )
        if is_kept and (commands := self.ledger.known(cut)):
            self._repeat(commands)
            return None
        origin, began, self._lists = self.ledger.state, perf_counter(), [] if is_kept else None
        is_deep = plan.policy == "auto" and len(team) > 1 and not callable(cut)
        chunks = self.schedule(0, cut, 0, team, _DEEP if is_deep else None, start, pauses)
        self.finish()
        if self._lists:
            commands = CommandList.joined(self._lists)
            commands.backlog = perf_counter() - began
            self.ledger.keep(origin, cut, commands)
        return chunks

    def schedule(
        self,
        job: int,
        cut: Cut,
        repetition: int,
        team: Collection[int],
        depth: int | None = None,
        start: int = 0,
        pauses: Callable[[State], bool] | None = None,
    ) -> list[Chunk]:
        """Run one step's chunks, and submit what follows them. Nothing may be in flight."""
        plan, placement = self._plan, self.placement
        depth = plan.depth or (1 if placement.kind == "list" else depth)
        self._depths = {index: depth or placement.depth(index) for index in team}
        if job not in self._schedulers:
            self._schedulers[job] = Scheduler(
                placement.ranges[job], self._depths, len(self._request.devices)
            )
        self._repetition = range(repetition, repetition + 1)
        self._in_flight = {device: deque[tuple[Chunk, Submission]]() for device in team}
        self._stopwatches = defaultdict[int, Stopwatch](Stopwatch)
        if callable(plan.policy):
            cut = partial(call_user, "The policy", plan.policy)
        self.ledger.all_ended()
        with self.ledger.lowering():
            self._begin_step(job, None if callable(cut) or placement.kind != "chain" else cut)
            chunks = self._schedulers[job].run(self, cut, start, pauses)
            self._end_step()
        if self.builder.commands:
            self._submit(self.builder.take())
        return chunks

    def lower(self, steps: Iterable[tuple[int, Parts]]) -> None:
        """Put some whole steps in the builder, each given by its job and its cut."""
        for job, parts in steps:
            self._begin_step(job, parts)
            for part in parts:
                self._lower_chunk(Chunk(0, *part, job=job))
            self._end_step()

    def commands(self, request: Hashable, lower: Callable[[], None]) -> CommandList:
        """The commands for a request: from the ledger, or else made by `lower` with the builder."""
        commands = self.ledger.known(request)
        if commands is None:
            for windows in self.placement.windows.values():
                windows.turn = 0  # or the next repetition would differ
            with self.ledger.lowering() as origin:
                lower()
            self.ledger.keep(origin, request, commands := self.builder.take())
        return commands

    def finish(self) -> None:
        self._read_clocks()
        self.executor.drain()
        self._read_clocks()

    def elapsed(self) -> float:
        return self._request.elapsed()

    def most_items(self, part: Part) -> int:
        placement = self.placement
        windows = placement.windows.get(placement.workers[part.device].owner)
        if not windows or placement.kind == "list":
            return part.size
        return windows.most_items(placement.tasks[self.builder.job], part.offset, part.size)

    def start(self, part: Part) -> Chunk:
        where = {"job": self.builder.job, "repetition": self._repetition.start}
        self._lower_chunk(chunk := Chunk(self._recording.chunk_count, *part, **where))
        submission = self._submit(self.builder.take(), self._depths[part.device])
        self._in_flight[part.device].append((chunk, submission))
        return chunk

    def wait(self) -> Chunk:
        self._read_clocks()
        oldest = {own[0][1].log: own for own in self._in_flight.values() if own}
        ended = self.executor.wait_for(*(own[0][1] for own in oldest.values()))
        chunk, _ = oldest[ended.log].popleft()
        chunk = self._stopwatches[chunk.device].measure(chunk, ended.log.resolve())
        if self._plan.on_read:
            with self._recording.phases.timing("hook", "on_read", chunk=chunk.number):
                call_user("The on_read hook", self._plan.on_read, chunk)
        return chunk

    def _submit(self, commands: CommandList, depth: int | None = None) -> Submission:
        if self._lists is not None:
            self._lists.append(commands)
        return self.executor.submit(commands, self._repetition, depth)

    def _repeat(self, commands: CommandList) -> None:
        """Holding chunks back costs time, so it is done only if they would pile up on a device."""
        plan, placement, count = self._plan, self.placement, len(commands.chunks)
        depth = plan.depth or count
        if not plan.depth and (plan.timeout or commands.backlog > _SHORT_SECONDS):
            are_short = commands.backlog * _DEEP / count < _SHORT_SECONDS and not plan.timeout
            depth = _DEEP if are_short else max(map(placement.depth, placement.workers))
        self.executor.submit(commands, depth=depth if depth < count else None)
        submitted = perf_counter()
        self.finish()
        commands.backlog = perf_counter() - submitted

    def _begin_step(self, job: int, parts: Parts | None) -> None:
        """If `parts` is not given, any device may get any piece."""
        placement, self.builder.job = self.placement, job
        reach = dict.fromkeys(() if parts else placement.workers, (0, placement.tasks[job].total))
        for device, offset, size in parts or ():
            first, _ = reach.get(device, (offset, 0))
            reach[device] = first, offset + size - first
        for store in placement.stores if self._plan.how == "roundtrip" else ():
            store.forget_devices()
        self._open = None if placement.kind == "list" else self._lowering(job, reach)

    def _lowering(self, job: int, reach: dict[int, tuple[int, int]]) -> TaskLowering:
        delivers = self.placement.kind != "chain" or bool(self._plan.on_read)
        task, canaries = self.placement.tasks[job], self._request.options.canaries
        return TaskLowering(self.builder, task, self._recording, reach, delivers, canaries)

    def _lower_chunk(self, chunk: Chunk) -> None:
        builder, placement, (_, device, offset, size, *_) = self.builder, self.placement, chunk
        is_list, total = placement.kind == "list", placement.ranges[chunk.job].total
        is_whole = size == 1 == self._depths[device] if is_list else size == total
        overlaps = placement.streamed or placement.workers[device].device.replicas
        builder.is_serial = is_whole and not overlaps
        builder.open_chunk(chunk)
        for job in range(offset, offset + size) if is_list else ():
            whole = self._lowering(job, {device: (0, placement.tasks[job].total)})
            whole.compute(device, 0, placement.tasks[job].total)
            whole.close()
            if not self._plan.on_kernel:
                builder.collect()
        if self._open:
            self._open.compute(device, offset, size)
            # With nothing to merge, a job's whole outputs come back as part of its last chunk.
            if placement.kind == "job" and len(placement.workers) == 1 and offset + size == total:
                self._open.close()
                self._open = None
        builder.close_chunk(self._plan.on_kernel)

    def _end_step(self) -> None:
        builder, placement = self.builder, self.placement
        if self._open:
            self._open.close()
        builder.collect()
        for store in placement.stores if self._plan.how == "roundtrip" else ():
            held = store.holders(store.whole)
            builder.to_host([e for e in held if e.copy and e.copy.worker in placement.index_of])

    def _read_clocks(self) -> None:
        """Several devices' clocks are read once, when the host has nothing to do but wait."""
        if self._lacks_clocks and self.executor.is_idle:
            self._lacks_clocks = False
            for index, worker in self.placement.workers.items():
                self._recording.read_clock(index, worker.downloads)

    def _fetch_from_other_devices(self) -> None:
        """A Buffer's data may have been left on a device that this run does not use."""
        used = [(a.store, a.whole.hull) for task in self.placement.tasks for a in task.accesses]
        used += [(self._tested.store, self._tested.box)] if self._tested else []
        for extent in (e for store, box in used if store.is_resident for e in store.holders(box)):
            store, copy, box = extent
            if copy and copy.worker not in self.placement.index_of and store.current().gaps(box):
                name = f"{store.name} from {copy.worker.device.name}"
                with self._recording.phases.timing("stage", name):
                    transfer.download_now(extent)

    def _wind_down(self, error: BaseException) -> None:
        last, is_quiet = error, False
        try:
            is_quiet = self.executor.stop(error, finishes=self.placement.kind == "chain")
        except BaseException as second:
            last = second
            raise
        finally:
            unfinished = list(self.executor.unfinished())
            self._set_the_record_straight(unfinished)
            if isinstance(last, RunTimeout) and not last.args:
                last.args = (self._request.timeout_message(),)
            if is_quiet:
                self.unfinished = unfinished
            else:
                exit_without_waiting(self)
                still = "A kernel is still running, and may yet write to the arrays."
                last.args = (f"{last} {still}".lstrip(),)

    def _set_the_record_straight(self, unfinished: list[tuple[Submitted, bool]]) -> None:
        """The stores and the recording took every command that was lowered for done."""
        self.ledger.revert(
            reversed([each.command for each, _ in unfinished] + self.builder.commands)
        )
        for store in self.placement.merged:  # a device may have changed a copy that counts as good
            store.forget_devices()
        del self.builder
        unbegun = {each.number for each, has_begun in unfinished if not has_begun}
        for log, numbers in {each.submission[1:3] for each, _ in unfinished}:
            touched = {log.chunk_of(number) for number in numbers if number not in unbegun}
            lacking = {
                log.chunk_of(each.number) for each, _ in unfinished if each.number in numbers
            }
            self._recording.incomplete |= lacking
            touched &= lacking
            self._request.progress.touched += [
                chunk for chunk in log.chunks() if chunk.number in touched
            ]
