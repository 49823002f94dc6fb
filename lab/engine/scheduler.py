"""The one scheduler: it hands out chunks, and waits on one queue of completions.

Each device is kept `depth` chunks ahead. When one of its chunks is done the policy is asked how
much to give it next, and the chunk is cut from the front of what remains. With two devices, a
depth of 2 and eight equal chunks, A gets 0 and 2, B gets 1 and 3, and chunk 4 goes to whichever
finishes first.

Policies and hooks run only here, on the caller's thread, so never at the same time. A step that
would block (a pageable or staged copy) is taken on a helper thread, so that one slow device never
holds up another.
"""

import math
from collections.abc import Callable, Mapping
from queue import Empty
from time import perf_counter
from typing import Any

from lab.devices.recorder import Log, Recorder
from lab.devices.threads import Helper, helper
from lab.engine import drives
from lab.engine.drives import Notice
from lab.engine.pipeline import PipelineLike, Task
from lab.engine.policies import Policy, State
from lab.engine.stopping import wind_down
from lab.jobs.geometry import Geometry
from lab.records.errors import RunError, RunTimeout
from lab.records.plan import MOST_CHUNKS, Plan
from lab.records.trace import Chunk
from lab.records.units import is_number


class Scheduler:
    def __init__(
        self,
        pipelines: Mapping[int, PipelineLike],
        geometry: Geometry,
        policy: Policy,
        plan: Plan,
        depth: int | None,
        recorder: Recorder,
        known_to_end: bool,
    ) -> None:
        """`known_to_end`: the job has run before, so a wait need not be open to Ctrl-C."""
        self._pipelines, self._policy = pipelines, policy
        self._plan, self._recorder = plan, recorder
        self._total, self._group_size = geometry.total, geometry.group_size
        self._may_be_direct = known_to_end and not (plan.timeout or plan.on_kernel or plan.on_read)
        self._drive: drives.Threads
        self._is_direct = False
        self._in_flight: dict[int, Task] = {}
        self._active = list(pipelines)
        self._assigned = [0] * len(recorder.devices)
        self._rates: list[float | None] = [None] * len(recorder.devices)
        self._room = {d: depth or pipeline.depth for d, pipeline in pipelines.items()}
        self._next_offset = 0
        self._stopping = False
        self._helpers: set[Helper] = set()

    def run(self) -> None:
        try:
            self._hand_out()
            if self._is_direct:  # the host is idle now, and no blocking copy can hold it up
                self._read_clocks()
            while self._in_flight:
                self._handle(self._next_notice())
            if not self._is_direct:
                self._read_clocks()
        except BaseException as error:
            self._stop(error)
            raise
        if self._next_offset < self._total:
            raise RunError(
                f"The policy left every device without work, with {self._total - self._next_offset}"
                f" of {self._total} items to go. Return more than 0 for at least one device."
            )

    def _read_clocks(self) -> None:
        if len(self._pipelines) > 1:
            for device, pipeline in self._pipelines.items():
                self._recorder.read_clock(device, pipeline.worker.downloads)

    def _hand_out(self) -> None:
        """One chunk at a time to each device with room, so that none is served twice first."""
        asking = self._active
        while self._next_offset < self._total and asking:
            served = []
            for device in [device for device in asking if self._room[device]]:
                if self._next_offset < self._total and self._serve(device):
                    served.append(device)
            asking = served

    def _serve(self, device: int) -> bool:
        remaining = self._total - self._next_offset
        state = State(
            device,
            self._total,
            remaining,
            self._group_size,
            perf_counter() - self._recorder.origin,
            self._recorder.chunks,
            list(self._rates),
            [task.chunk for task in self._in_flight.values()],
            list(self._assigned),
            list(self._active),
        )
        size = _call("The policy", self._policy, state)
        if size is State.LATER:
            return False
        if not is_number(size) or size < 0:
            raise RunError(f"The policy returned {size!r}. Return a number of items, 0 or more.")
        if size == 0:
            self._active.remove(device)
            return False
        most = min(self._pipelines[device].most_items or remaining, remaining)
        self._issue(device, min(math.ceil(size / self._group_size) * self._group_size, most))
        return True

    def _issue(self, device: int, size: int) -> None:
        number = len(self._recorder.chunks) + len(self._in_flight)
        if number == MOST_CHUNKS:
            raise RunError(
                f"The policy has made {MOST_CHUNKS:,} chunks, the limit. Make them larger."
            )
        pipeline = self._pipelines[device]
        chunk = Chunk(number, device, self._next_offset, size)
        self._next_offset += size
        self._assigned[device] += size
        self._room[device] -= 1
        is_last = self._next_offset == self._total
        if number == 0:
            self._choose_drive(only_chunk=is_last)
        task = Task(chunk, pipeline.worker, Log(self._recorder, device, number), is_last)
        self._in_flight[number] = task
        self._take(self._launch, task, "upload" if pipeline.launch_blocks else None)

    def _choose_drive(self, only_chunk: bool) -> None:
        if self._plan.drive == "callbacks":
            self._drive = drives.Callbacks()
            return
        self._is_direct = self._may_be_direct and (
            only_chunk or not any(pipeline.blocks_midway for pipeline in self._pipelines.values())
        )
        self._drive = drives.Direct() if self._is_direct else drives.Threads()

    def _launch(self, task: Task) -> Notice:
        pipeline = self._pipelines[task.chunk.device]
        kernel = pipeline.launch(task)
        if not self._is_direct and (self._plan.on_kernel or pipeline.collect_blocks(task)):
            return Notice(task, "kernel", kernel)
        return Notice(task, "read", pipeline.collect(task) or kernel)

    def _collect(self, task: Task) -> Notice:
        return Notice(task, "read", self._pipelines[task.chunk.device].collect(task))

    def _take(self, step: Callable[[Task], Notice], task: Task, role: str | None) -> None:
        """Take a step here, or on the device's helper for that role."""

        def attempt() -> None:
            try:
                if not self._stopping:
                    self._drive.expect(step(task))
            except Exception as error:
                self._drive.expect(Notice(task, "read", error=error))

        if role is None or self._is_direct:
            attempt()
        else:
            worker = task.worker.owner if role == "upload" else task.worker  # whose queue it is
            thread = helper(worker.device, role)
            self._helpers.add(thread)
            thread.submit(attempt)

    def _next_notice(self) -> Notice:
        self._recorder.check_stop()
        timeout = self._plan.timeout
        left = None if timeout is None else timeout - (perf_counter() - self._recorder.origin)
        race_is_over = len(self._pipelines) == 1 or self._next_offset == self._total
        try:
            if left is None or left > 0:
                return self._drive.next(left, race_is_over)
        except Empty:
            pass
        done = sum(chunk.size for chunk in self._recorder.chunks)
        raise RunTimeout(
            f"The run passed its timeout of {timeout:g} s with {done} of {self._total} items "
            "done. Raise timeout=, or use a smaller size."
        )

    def _handle(self, notice: Notice) -> None:
        task, chunk = notice.task, notice.task.chunk
        pipeline = self._pipelines[chunk.device]
        if notice.error:
            raise RunError(
                f"{task.worker.device.name} failed on items {chunk.offset} to "
                f"{chunk.offset + chunk.size}: {notice.error}"
            ) from notice.error
        if notice.stage == "kernel":
            self._hook("on_kernel", chunk)
            self._take(self._collect, task, "download" if pipeline.collect_blocks(task) else None)
            return

        chunk = pipeline.finish(task)
        self._rates[chunk.device] = pipeline.pace.rate
        self._recorder.chunks.append(chunk)
        del self._in_flight[chunk.number]
        self._room[chunk.device] += 1
        self._hook("on_read", chunk)
        self._hand_out()

    def _hook(self, name: str, chunk: Chunk) -> None:
        if hook := getattr(self._plan, name):
            with self._recorder.phase("hook", name, chunk=chunk.number):
                _call(f"The {name} hook", hook, chunk)

    def _stop(self, error: BaseException) -> None:
        self._stopping = True
        self._recorder.unfinished = [task.chunk for task in self._in_flight.values()]
        logs = [task.log for task in self._in_flight.values()]
        workers = [pipeline.worker for pipeline in self._pipelines.values()]
        wind_down(error, self, workers, logs, self._helpers)
        for log in logs:
            log.settle()


def _call(what: str, function: Callable[[Any], Any], argument: object) -> Any:
    try:
        return function(argument)
    except Exception as error:
        raise RunError(f"{what} raised {type(error).__name__}: {error}") from error
