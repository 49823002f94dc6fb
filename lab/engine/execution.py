"""One run on one placement: it readies the stores, and leaves them true however the run ends."""

from collections.abc import Callable, Hashable
from functools import cached_property
from time import perf_counter
from typing import Self

from lab.devices.quirks import exit_without_waiting
from lab.devices.recorder import Recorder
from lab.engine.builder import Builder
from lab.engine.commands import CommandList
from lab.engine.executor import Executor, Submitted
from lab.engine.placement import Placement
from lab.memory import transfer
from lab.records.errors import RunTimeout
from lab.records.plan import Plan


class Execution:
    """A context manager. `total` counts the items, or a list's jobs. A chain has None."""

    def __init__(
        self, placement: Placement, plan: Plan, recorder: Recorder, total: int | None
    ) -> None:
        self.placement, self.plan, self.recorder, self._total = placement, plan, recorder, total
        self.cache = placement.cache
        self.executor = Executor(plan, recorder, placement.workers.values())
        self.unfinished: list[tuple[Submitted, bool]] | None = None  # once a failed run is quiet
        self._lacks_clocks = len(placement.workers) > 1

    @cached_property
    def builder(self) -> Builder:
        return Builder(self.placement, self._total is None or bool(self.placement.residents))

    def __enter__(self) -> Self:
        placement, recorder = self.placement, self.recorder
        recorder.routes, recorder.is_streamed = placement.routes, bool(placement.streamed)
        recorder.notes += placement.notes
        for store in placement.proxied:
            transfer.gather(store, recorder)
        for store in placement.residents:
            store.check_usable()
        for task in placement.tasks:
            task.binding.read_values()
            task.binding.give_device_queue(self.plan.queue_size)
        if placement.residents:
            self._fetch_from_other_devices()
        self.cache.begin_run()
        recorder.prepared = perf_counter()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self._wind_down(error)
        elif self.placement.residents:
            self.cache.catch_up()

    def commands(self, request: Hashable, lower: Callable[[], None]) -> CommandList:
        """The commands for a request: from the cache, or else made by `lower` with the builder."""
        commands = self.cache.follow(request)
        if commands is None:
            origin = self.cache.here()
            self.cache.catch_up()
            for windows in self.placement.windows.values():
                windows.turn = 0  # or the next repetition would differ
            lower()
            self.cache.add(origin, request, commands := self.builder.take())
        return commands

    def read_clocks(self) -> None:
        """Several devices' clocks are read once, when the host has nothing to do but wait."""
        if self._lacks_clocks and self.executor.is_idle:
            self._lacks_clocks = False
            for index, worker in self.placement.workers.items():
                self.recorder.read_clock(index, worker.downloads)

    def finish(self) -> None:
        self.read_clocks()
        self.executor.drain()
        self.read_clocks()

    def _fetch_from_other_devices(self) -> None:
        """A Buffer's data may have been left on a device that this run does not use."""
        accesses = [each for task in self.placement.tasks for each in task.accesses]
        for access in (each for each in accesses if each.store.is_resident):
            store = access.store
            for extent in store.holders(*access.whole.hull):
                is_far = extent.copy and extent.copy.worker not in self.placement.index_of
                if extent.copy and is_far and store.on_host.gaps(*extent[2:]):
                    name = f"{store.name} from {extent.copy.worker.device.name}"
                    with self.recorder.phase("stage", name):
                        transfer.download_now(extent)

    def _wind_down(self, error: BaseException) -> None:
        last, is_quiet = error, False
        try:
            is_quiet = self.executor.stop(error, finishes=self._total is None)
        except BaseException as second:
            last = second
            raise
        finally:
            unfinished = list(self.executor.unfinished())
            self._set_the_record_straight(unfinished)
            if isinstance(last, RunTimeout) and not last.args:
                last.args = (self._timeout_message(),)
            if is_quiet:
                self.unfinished = unfinished
            else:
                exit_without_waiting(self)
                still = "A kernel is still running, and may yet write to the arrays."
                last.args = (f"{last} {still}".lstrip(),)

    def _set_the_record_straight(self, unfinished: list[tuple[Submitted, bool]]) -> None:
        """The stores and the recorder took every command that was lowered for done."""
        self.cache.catch_up()
        undone = [each.command for each, _ in unfinished] + self.builder.commands
        for command in reversed(undone):
            if command.undo:
                command.undo.apply()
        for store in self.placement.merged:  # a device may have changed a copy that counts as good
            store.forget_devices()
        self.cache.hazards.restore()
        del self.builder
        unbegun = {each.number for each, has_begun in unfinished if not has_begun}
        for log, numbers in {each.submission[1:3] for each, _ in unfinished}:
            touched = {log.chunk_of(number) for number in numbers if number not in unbegun}
            lacking = {
                log.chunk_of(each.number) for each, _ in unfinished if each.number in numbers
            }
            self.recorder.incomplete |= lacking
            touched &= lacking
            self.recorder.touched += [chunk for chunk in log.chunks() if chunk.number in touched]

    def _timeout_message(self) -> str:
        passed = f"passed its timeout of {self.plan.timeout:g} s"
        if self._total is None:
            return f"The chain {passed}. Raise timeout=, or repeat less."
        done = sum(chunk.size for chunk in self.recorder.chunks)
        return (
            f"The run {passed} with {done} of {self._total} items done. Raise timeout=, or use a "
            "smaller size."
        )
