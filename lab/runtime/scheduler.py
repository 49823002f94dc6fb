"""The one scheduler: it hands out chunks, and waits on one queue of completions.

Each device is kept `depth` chunks ahead. When one of its chunks is done the policy is asked how
much to give it next, and the chunk is cut from the front of what remains. With two devices, a
depth of 2 and eight equal chunks, A gets 0 and 2, B gets 1 and 3, and chunk 4 goes to whichever
finishes first.

Policies and hooks run only here, on the caller's thread, so never at the same time. Whatever would
block (a wait, a pageable or staged copy) happens on a helper thread, which posts a notice when it
is over. So one slow device never holds up another, and Ctrl-C is always heard.
"""

import math
import threading
from collections.abc import Callable, Mapping
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter, sleep
from typing import Any, NamedTuple

import pyopencl as cl

from lab.records.errors import LabError, RunError, RunTimeout
from lab.records.plan import Plan
from lab.records.trace import Chunk
from lab.records.units import is_number
from lab.runtime.binding import Binding
from lab.runtime.pace import Pace
from lab.runtime.pipeline import Pipeline, Task
from lab.runtime.policies import Policy, State
from lab.runtime.recorder import Log, Recorder
from lab.runtime.threads import Helper, helper

_GRACE_SECONDS = 1.0  # after a timeout, for the chunks in flight to end

# Dropping an unfinished copy's event waits for it, and its memory must outlive it.
_never_finished: list[object] = []


class Notice(NamedTuple):
    task: Task
    stage: str  # "kernel": it has ended; "read": the whole chunk has
    error: Exception | None = None


class Scheduler:
    def __init__(
        self,
        pipelines: Mapping[int, Pipeline],
        binding: Binding,
        policy: Policy,
        plan: Plan,
        recorder: Recorder,
    ) -> None:
        self._pipelines, self._policy, self._plan, self._recorder = (
            pipelines,
            policy,
            plan,
            recorder,
        )
        self._total, self._group_size = binding.geometry.total, binding.geometry.group_size
        self._notices: SimpleQueue[Notice] = SimpleQueue()
        self._in_flight: dict[int, Task] = {}
        self._active = list(pipelines)
        self._assigned = [0] * len(recorder.devices)
        self._rates: list[float | None] = [None] * len(recorder.devices)
        self._next_offset = 0
        self._stopping = False
        self._helpers: set[Helper] = set()
        whole = {use.name for use in binding.uses if use.rows is None}
        self._paces = {device: Pace(whole) for device in pipelines}
        # Three stages need three chunks to overlap; a kernel alone needs only the next one queued.
        self._room = {d: plan.depth or (3 if p.copies_data else 2) for d, p in pipelines.items()}

    def run(self) -> None:
        try:
            self._hand_out()
            while self._in_flight:
                self._handle(self._next_notice())
        except BaseException as error:
            self._stop(error)
            raise
        if self._next_offset < self._total:
            raise RunError(
                f"The policy retired every device with {self._total - self._next_offset} of "
                f"{self._total} items left. Return more than 0 for at least one device."
            )

    def _hand_out(self) -> None:
        """One chunk at a time to each device with room, so that none is served twice first."""
        while ready := [device for device in self._active if self._room[device]]:
            for device in ready:
                if self._next_offset == self._total:
                    return
                if size := self._ask_policy(device):
                    self._issue(device, size)
                else:
                    self._active.remove(device)

    def _ask_policy(self, device: int) -> int:
        remaining = self._total - self._next_offset
        state = State(
            device=device,
            total=self._total,
            remaining=remaining,
            group_size=self._group_size,
            elapsed=perf_counter() - self._recorder.origin,
            history=self._recorder.chunks,
            rates=list(self._rates),
            in_flight=[task.chunk for task in self._in_flight.values()],
            assigned=list(self._assigned),
            active=list(self._active),
        )
        size = _call("The policy", self._policy, state)
        if not is_number(size) or size < 0:
            raise RunError(f"The policy returned {size!r}. Return a number of items, 0 or more.")
        groups = math.ceil(min(size, remaining) / self._group_size)
        return min(groups * self._group_size, remaining)

    def _issue(self, device: int, size: int) -> None:
        number = len(self._recorder.chunks) + len(self._in_flight)
        chunk = Chunk(number, device, self._next_offset, size)
        self._next_offset += size
        self._assigned[device] += size
        self._room[device] -= 1
        task = Task(chunk, Log(self._recorder, device, number), self._next_offset == self._total)
        self._in_flight[number] = task
        self._do(self._launch, task, "upload" if self._pipelines[device].launch_blocks else None)

    def _launch(self, task: Task) -> None:
        pipeline = self._pipelines[task.chunk.device]
        kernel = pipeline.launch(task)
        if self._plan.on_kernel or pipeline.collect_blocks(task):
            self._watch(kernel, Notice(task, "kernel"))
        else:
            self._watch(pipeline.collect(task) or kernel, Notice(task, "read"))

    def _collect(self, task: Task) -> None:
        if event := self._pipelines[task.chunk.device].collect(task):
            self._watch(event, Notice(task, "read"))
        else:
            self._notices.put(Notice(task, "read"))

    def _do(self, step: Callable[[Task], None], task: Task, role: str | None) -> None:
        """Take a step here, or on the device's helper for that role if it would block."""

        def attempt() -> None:
            try:
                if not self._stopping:
                    step(task)
            except Exception as error:
                self._notices.put(Notice(task, "read", error))

        if role is None:
            attempt()
        else:
            thread = helper(self._pipelines[task.chunk.device].worker.device, role)
            self._helpers.add(thread)
            thread.submit(attempt)

    def _watch(self, event: cl.Event, notice: Notice) -> None:
        """Post the notice when the event ends. The two drives differ in nothing else."""
        if self._plan.drive == "callbacks":
            complete = cl.command_execution_status.COMPLETE
            event.set_callback(complete, partial(_post_status, self._notices, notice))
        else:
            device = self._pipelines[notice.task.chunk.device].worker.device
            waiter = helper(device, f"wait for {notice.stage}")
            waiter.submit(partial(_wait_and_post, self._notices, notice, event))

    def _next_notice(self) -> Notice:
        timeout = self._plan.timeout
        if timeout is None:
            return self._notices.get()
        left = timeout - (perf_counter() - self._recorder.origin)
        try:
            if left > 0:
                return self._notices.get(timeout=left)
        except Empty:
            pass
        done = sum(chunk.size for chunk in self._recorder.chunks)
        raise RunTimeout(
            f"The run passed its timeout of {timeout:g} s with {done} of {self._total} items "
            "done, so the outputs are incomplete. Raise timeout=, or use a smaller size."
        )

    def _handle(self, notice: Notice) -> None:
        task, chunk = notice.task, notice.task.chunk
        pipeline = self._pipelines[chunk.device]
        if notice.error:
            raise RunError(
                f"{pipeline.worker.device.name} failed on items {chunk.offset} to "
                f"{chunk.offset + chunk.size}: {notice.error}"
            ) from notice.error
        if notice.stage == "kernel":
            self._hook("on_kernel", chunk)
            self._do(self._collect, task, "download" if pipeline.collect_blocks(task) else None)
            return

        pipeline.publish(task)
        pace = self._paces[chunk.device]
        seconds = pace.measure(chunk.size, task.log.settle())
        self._rates[chunk.device] = pace.rate
        chunk = Chunk(chunk.number, chunk.device, chunk.offset, chunk.size, seconds)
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
        """Wait until no device or helper can still write to the user's arrays."""
        self._stopping = True
        idle = [threading.Event() for _ in self._helpers]
        for thread, flag in zip(self._helpers, idle, strict=True):
            thread.submit(flag.set)
        logs = [task.log for task in self._in_flight.values()]
        give_up = perf_counter() + (_GRACE_SECONDS if isinstance(error, RunTimeout) else math.inf)
        _never_finished.append(self)
        while not all(flag.is_set() for flag in idle) or any(log.is_running() for log in logs):
            if perf_counter() > give_up:
                error.args = (f"{error} A kernel is still running, and may yet write to them.",)
                return
            sleep(0.001)
        _never_finished.remove(self)
        for log in logs:
            log.settle()


def _call(what: str, function: Callable[[Any], Any], argument: object) -> Any:
    try:
        return function(argument)
    except Exception as error:
        raise RunError(f"{what} raised {type(error).__name__}: {error}") from error


def _wait_and_post(notices: SimpleQueue[Notice], notice: Notice, event: cl.Event) -> None:
    try:
        event.wait()
    except cl.Error as error:
        notice = notice._replace(error=error)
    notices.put(notice)


def _post_status(notices: SimpleQueue[Notice], notice: Notice, status: int) -> None:
    failure = LabError(f"a command ended with status {status}") if status < 0 else None
    notices.put(notice._replace(error=failure))
