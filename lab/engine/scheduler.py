"""Handing out chunks to devices as they fall free.

Each device is kept `depth` chunks ahead. When one of its chunks is done the policy is asked how
much to give it next, and the chunk is cut from the front of what remains. With two devices, a
depth of 2 and eight equal chunks, A gets 0 and 2, B gets 1 and 3, and chunk 4 goes to whichever
finishes first.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from time import perf_counter

from lab.devices.guard import call_user
from lab.devices.throughput import Throughput
from lab.engine.commands import CommandList
from lab.engine.execution import Execution
from lab.engine.executor import Submission
from lab.engine.policies import Policy, State
from lab.engine.task import Task
from lab.records.errors import RunError
from lab.records.plan import MOST_CHUNKS
from lab.records.trace import Chunk
from lab.records.units import is_number

_MOST_KEPT = 10_000  # chunks whose commands are worth keeping for the next run


class Scheduler:
    """Runs one range to its end: a job's, one step's of a chain, or a list's with an item a job.

    lower: puts a chunk's commands in the execution's builder.
    depths: for each device that takes part.
    """

    def __init__(
        self,
        execution: Execution,
        lower: Callable[[Chunk], None],
        depths: Mapping[int, int],
        throughputs: Mapping[int, Throughput] | None = None,
        repetition: int = 0,
    ) -> None:
        self._execution, self._lower, self._depths = execution, lower, depths
        self._throughputs = throughputs or {device: Throughput() for device in depths}
        self._repetition = range(repetition, repetition + 1)
        self._in_flight = {device: deque[tuple[Chunk, Submission]]() for device in depths}
        self._active = list(depths)
        self._assigned = [0] * len(execution.recorder.devices)
        self._count = 0
        self.history: list[Chunk] = []  # timed, in the order that they ended
        self.lists: list[CommandList] | None = []  # all of its commands, unless they are too many

    def by_policy(self, policy: Policy, total: int, task: Task | None) -> None:
        self._run(partial(self._ask, policy, total, task))
        if left := total - sum(self._assigned):
            raise RunError(
                f"The policy left every device without work, with {left} of {total} items to go. "
                "Return more than 0 for at least one device."
            )

    def in_parts(self, chunks: Iterable[Chunk]) -> None:
        parts = {device: deque[tuple[int, int]]() for device in self._depths}
        for chunk in chunks:
            parts[chunk.device].append((chunk.offset, chunk.size))
        self._run(lambda device: parts[device].popleft() if parts[device] else None)

    def _run(self, deal: Callable[[int], tuple[int, int] | None]) -> None:
        executor, plan = self._execution.executor, self._execution.plan
        self._hand_out(deal)
        self._execution.read_clocks()
        while oldest := {own[0][1].log: own for own in self._in_flight.values() if own}:
            ended = executor.wait_for(*(own[0][1] for own in oldest.values()))
            chunk, _ = oldest[ended.log].popleft()
            chunk = self._throughputs[chunk.device].measure(chunk, ended.log.resolve())
            self.history.append(chunk)
            if plan.on_read:
                with self._execution.recorder.phase("hook", "on_read", chunk=chunk.number):
                    call_user("The on_read hook", plan.on_read, chunk)
            self._hand_out(deal)

    def _hand_out(self, deal: Callable[[int], tuple[int, int] | None]) -> None:
        """One chunk at a time to each device with room, so that none is served twice first."""
        asking = list(self._active)
        while asking:
            served = []
            for device in asking:
                if len(self._in_flight[device]) < self._depths[device] and (piece := deal(device)):
                    self._submit(device, *piece)
                    served.append(device)
            asking = served

    def _ask(
        self, policy: Policy, total: int, task: Task | None, device: int
    ) -> tuple[int, int] | None:
        offset, group = sum(self._assigned), task.group_size if task else 1
        if offset == total:
            return None
        rates: list[float | None] = [None] * len(self._assigned)
        for each, throughput in self._throughputs.items():
            rates[each] = throughput.rate
        state = State(
            device,
            total,
            total - offset,
            group,
            perf_counter() - self._execution.recorder.origin,
            self.history,
            rates,
            sorted(chunk for own in self._in_flight.values() for chunk, _ in own),
            list(self._assigned),
            list(self._active),
        )
        size = call_user("The policy", policy, state)
        if size is State.LATER:
            return None
        if not is_number(size) or size < 0:
            raise RunError(f"The policy returned {size!r}. Return a number of items, 0 or more.")
        if size == 0:
            self._active.remove(device)
            return None
        size = min(math.ceil(size / group) * group, total - offset)
        placement = self._execution.placement
        windows = placement.windows.get(placement.workers[device].owner)
        return offset, windows.most_items(task, offset, size) if windows and task else size

    def _submit(self, device: int, offset: int, size: int) -> None:
        if self._count == MOST_CHUNKS:
            raise RunError(
                f"The policy has made {MOST_CHUNKS:,} chunks, the limit. Make them larger."
            )
        self._count += 1
        self._assigned[device] += size
        builder, executor = self._execution.builder, self._execution.executor
        where = {"job": builder.job, "repetition": self._repetition.start}
        chunk = Chunk(executor.chunk_count, device, offset, size, **where)
        self._lower(chunk)
        commands = builder.take()
        self.lists = self.lists if self._count <= _MOST_KEPT else None
        if self.lists is not None:
            self.lists.append(commands)
        submission = executor.submit(commands, self._repetition, self._depths[device])
        self._in_flight[device].append((chunk, submission))
