"""The one executor: it submits commands, waits for them, and ends a run that has failed.

A command starts as soon as it may. One that waits only for events of its own context is enqueued at
once, with those events in its wait list. One that needs the host to see something end first is
held, with all that follow it in its channel, and starts during a later wait. Copies that block go
to helper threads, so that a slow device never holds up another. Everything else, hooks included,
happens on the caller's thread.
"""

import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from queue import Empty, Queue
from time import perf_counter
from typing import NamedTuple

import pyopencl as cl

from lab.devices.events import EventLog, Recording
from lab.devices.guard import NAP_SECONDS, check_interrupt, checkpoint
from lab.devices.pool import Worker
from lab.devices.selectors import leave_a_core
from lab.devices.threads import helper
from lab.engine.commands import Channel, Command, CommandList
from lab.records.errors import LabError, RunError, RunTimeout, SplitError
from lab.records.plan import Plan

_GRACE_SECONDS = 1.0  # after a timeout, for the commands in flight to end
_MOST_EVENTS = 2**16  # left unread; each takes up to a kilobyte
_BRIEF_POLL_SECONDS = 300e-6  # when polling takes a core from a CPU device
_give_way = getattr(os, "sched_yield", lambda: None)

Outcome = tuple[int, Exception | None]  # of a command that ran on a helper thread


class Submission(NamedTuple):
    commands: CommandList
    log: EventLog
    numbers: range
    ran: dict[int, bool]  # its commands that were started off a queue, or failed: did they end?


class Submitted(NamedTuple):
    command: Command
    number: int
    repetition: int
    host_waits: list[int]
    submission: Submission


class Executor:
    """Submits the commands of one run, and waits for them. They are numbered as they come."""

    def __init__(self, plan: Plan, recording: Recording, workers: Collection[Worker]) -> None:
        self._recording, self._workers = recording, workers
        self._deadline = recording.origin + (plan.timeout or math.inf)
        self._completions = _Completions(plan.drive, workers)
        self._unread_events = 0
        self._live: dict[EventLog, Submission] = {}  # not yet seen to end
        self._arriving: Submission | None = None  # live, but none of it may have started
        self._held: dict[Channel, deque[Submitted]] = {}
        self._unstarted: set[int] = set()
        self._on_helpers: dict[int, Submitted] = {}
        self._running: dict[int, tuple[cl.Event, Channel]] = {}  # enqueued, and not yet seen to end
        self._awaited: dict[int, tuple[cl.Event, Channel]] = {}  # those that something waits for
        self._chunk_ends: dict[int, deque[list[int]]] = defaultdict(deque)  # by device
        self._drained: list[int] = []  # what the host waited for, for the trace
        self._unread: deque[EventLog] = deque()
        self._has_barrier = self._has_failed = self._is_stopping = self._is_cancelled = False

    @property
    def is_idle(self) -> bool:
        """Whether only devices have work left."""
        return not (self._held or self._on_helpers)

    def submit(
        self, commands: CommandList, repetitions: range = range(1), depth: int | None = None
    ) -> Submission:
        """Start what can start. With `depth`, a device has at most that many chunks in flight."""
        recording, first, channel = (
            self._recording,
            self._recording.command_count,
            commands.only_channel,
        )
        first_chunk = recording.chunk_count
        earlier = list(self._live.values()) if self._has_barrier else []
        log = EventLog(
            recording.phases, first, commands.owners, first_chunk, commands.chunks, repetitions
        )
        recording.command_count += len(commands.commands) * len(repetitions)
        recording.chunk_count += len(commands.chunks) * len(repetitions)
        numbers = range(first, recording.command_count)
        submission = self._live[log] = Submission(commands, log, numbers, {})
        log.waits = commands.waits
        recording.logs.append(log)
        if commands.may_compile:
            commands.may_compile = False
            recording.first_launches.update(range(first_chunk, recording.chunk_count))
        self._arriving = submission
        self._check()
        if not channel or any(each.commands.only_channel is not channel for each in earlier):
            self._drain(earlier)
            self._has_barrier = False
        self._has_barrier |= commands.needs_barrier
        if self._drained and commands.commands:
            firsts = {c.channel: first + i for i, c in reversed([*enumerate(commands.commands)])}
            recording.waits += [(n, end, True) for n in firsts.values() for end in self._drained]
            self._drained = []
        if commands.needs_host or depth or self._held:
            self._admit(submission, depth)
        else:
            self._enqueue_all(submission)
        self._arriving = None
        return submission

    def wait_for(self, *submissions: Submission) -> Submission:
        """The first of them to end."""
        while True:
            self._awaited = {}
            self._advance()
            for submission in submissions:
                if submission.log not in self._live or all(map(self._has_ended, _ends(submission))):
                    self._retire(submission)
                    return submission
            self._check()
            self._sleep()

    def drain(self) -> None:
        """Wait for everything."""
        self._drain(list(self._live.values()))

    def stop(self, error: BaseException, finishes: bool) -> bool:
        """After a failure, wait until nothing can write to the user's arrays.

        finishes: first run the commands that are held, if none has failed.
        Returns False if the grace after a timeout ran out first. A second Ctrl-C raises.
        """
        grace = _GRACE_SECONDS if isinstance(error, RunTimeout) else math.inf
        self._deadline, self._is_stopping = perf_counter() + grace, True
        try:
            if finishes and not self._has_failed:
                with suppress(LabError, cl.Error):
                    self._drain([s for s in self._live.values() if s is not self._arriving])
        finally:
            self._is_cancelled = True
        events = [event for log in self._live for event, *_ in log.events]
        while events or self._on_helpers:
            if events and events[-1].command_execution_status <= 0:
                events.pop()
                continue
            check_interrupt()
            if perf_counter() > self._deadline:
                return False
            for worker in self._workers:  # asking after a command need not send it to the device
                with suppress(cl.Error):
                    worker.flush()
            for number, failure in self._completions.sleep({}, False, 0.001):
                self._on_helpers.pop(number).submission.ran[number] = not failure
        return True

    def unfinished(self) -> Iterator[tuple[Submitted, bool]]:
        """After `stop`: the commands that did not end well, and whether each had begun."""
        for submission in self._live.values():
            _, log, numbers, ran = submission
            ended = {n: event.command_execution_status == 0 for event, _, n, *_ in log.events} | ran
            for number in numbers:
                if not ended.get(number):
                    yield _submitted(submission, number), number in ended

    def _enqueue_all(self, submission: Submission) -> None:
        """A quicker `_admit`, for commands that can all be left to the drivers."""
        commands, log, numbers, _ = submission
        earlier = map(self._running.get, range(numbers.start - commands.reach, numbers.start))
        events = [running and running[0] for running in earlier]
        note, keep, calls = log.events.append, events.append, commands.calls
        number, before = numbers.start, perf_counter()
        try:
            for repetition in log.repetitions:
                for setters, run, label, waits, flush in calls:
                    for setter in setters:
                        setter(repetition)
                    if waits:
                        event = run(wait_for=[e for back in waits if (e := events[-back])])
                    else:
                        event = run()
                    keep(event)
                    note((event, label, number, before, before := perf_counter()))
                    number += 1
                    if flush:
                        flush()
        except Exception as error:
            raise self._failure(_submitted(submission, number), error) from error
        if commands.only_channel:
            commands.only_channel.queue.flush()
        for command, entry in zip(commands.commands, log.events[-len(calls) :], strict=True):
            self._running[entry[2]] = entry[0], command.channel

    def _admit(self, submission: Submission, depth: int | None) -> None:
        number, waits, gate = submission.numbers.start, self._recording.waits, list[int]()
        for repetition in submission.log.repetitions:
            for command in submission.commands.commands:
                host_waits = [number - back for back in command.host_waits]
                if depth and command.opens:
                    device, tails = command.opens
                    ends = self._chunk_ends[device]
                    ends.append([number + ahead for ahead in tails])
                    gate = ends.popleft() if len(ends) > depth else []
                if command.is_root:
                    host_waits += gate
                    waits += [(number, other, True) for other in gate]
                submitted = Submitted(command, number, repetition, host_waits, submission)
                if command.channel in self._held or not self._start(submitted):
                    self._held.setdefault(command.channel, deque()).append(submitted)
                    self._unstarted.add(number)
                number += 1
            self._advance()

    def _advance(self) -> None:
        """Start every held command that can start."""
        has_moved = True
        while has_moved and self._held:
            has_moved = False
            for channel, held in list(self._held.items()):
                while held and self._start(held[0]):
                    self._unstarted.remove(held.popleft().number)
                    has_moved = True
                if not held:
                    del self._held[channel]

    def _start(self, submitted: Submitted) -> bool:
        command, number, repetition, host_waits, submission = submitted
        if not all(map(self._has_ended, host_waits)):
            return False
        channel, events = command.channel, []
        for back in command.waits:
            if number - back in self._unstarted:
                return False
            if running := self._running.get(number - back):
                events.append(running[0])
        if channel.place != "device":
            submission.ran[number] = False
        try:
            if channel.place == "device":
                for setter in command.setters:
                    setter(repetition)
                before = perf_counter()
                event = command.run(wait_for=events or None)
                submission.log.events.append((event, command.label, number, before, perf_counter()))
                self._running[number] = event, channel
                if command.flushes:
                    channel.queue.flush()
            elif channel.place == "helper":
                self._on_helpers[number] = submitted
                helper(channel.worker.device, channel.role).submit(
                    partial(self._help, submitted, events, self._completions.news.put)
                )
            else:
                command.run(submission.log, number)
                submission.ran[number] = True
        except BaseException as error:
            self._has_failed = True
            if isinstance(error, RunError | SplitError) or not isinstance(error, Exception):
                raise
            raise self._failure(submitted, error) from error
        return True

    def _help(
        self, submitted: Submitted, events: list[cl.Event], post: Callable[[Outcome], None]
    ) -> None:
        """Run a command that blocks its caller. This is called on a helper thread."""
        try:
            for event in events:
                event.wait()
            if self._is_cancelled:
                raise RunError("The run has ended.")
            submitted.command.run(submitted.submission.log, submitted.number)
            post((submitted.number, None))
        except Exception as error:
            post((submitted.number, error))

    def _has_ended(self, number: int) -> bool:
        if running := self._running.get(number):
            if (status := running[0].command_execution_status) > 0:
                self._awaited[number] = running
                return False
            if status < 0:
                submission = next(each for each in self._live.values() if number in each.numbers)
                error = LabError(f"a command ended with status {status}")
                raise self._failure(_submitted(submission, number), error)
            del self._running[number]
        return number not in self._unstarted and number not in self._on_helpers

    def _sleep(self) -> None:
        left = self._deadline - perf_counter()
        for number, error in self._completions.sleep(self._awaited, not self._on_helpers, left):
            submitted = self._on_helpers.pop(number)
            if error:
                raise self._failure(submitted, error) from error
            submitted.submission.ran[number] = True

    def _check(self) -> None:
        (check_interrupt if self._is_stopping else checkpoint)()
        if perf_counter() > self._deadline:
            raise RunTimeout()

    def _drain(self, submissions: list[Submission]) -> None:
        for submission in submissions:
            self.wait_for(submission)
        self._drained += [end for submission in submissions[-2:] for end in _ends(submission)]

    def _retire(self, submission: Submission) -> None:
        commands, log, numbers, _ = submission
        if self._live.pop(log, None) is None:
            return
        for number in [number for number in self._running if number in numbers]:
            del self._running[number]
        if commands.is_read_at_once:
            log.resolve()
        self._unread.append(log)
        self._unread_events += len(numbers)
        while self._unread_events > _MOST_EVENTS:
            oldest = self._unread.popleft()
            self._unread_events -= len(oldest.repetitions) * len(oldest.owners)
            oldest.resolve()

    def _failure(self, submitted: Submitted, error: Exception) -> RunError:
        self._has_failed = True
        submitted.submission.ran[submitted.number] = False
        if isinstance(error, LabError) and submitted.command.channel.place != "device":
            return RunError(str(error))
        log, name = submitted.submission.log, submitted.command.channel.worker.device.name
        own = [chunk for chunk in log.chunks() if chunk.number == log.chunk_of(submitted.number)]
        items = "".join(f" on items {c.offset} to {c.offset + c.size}" for c in own)
        return RunError(f"{name} failed{items}: {error}")


def _ends(submission: Submission) -> list[int]:
    """The commands whose end means that the whole submission has ended."""
    last = submission.numbers.stop - len(submission.commands.commands)
    return [last + position for position in submission.commands.tails]


def _submitted(submission: Submission, number: int) -> Submitted:
    commands = submission.commands.commands
    repeats, position = divmod(number - submission.numbers.start, len(commands))
    return Submitted(
        commands[position], number, submission.log.repetitions[repeats], [], submission
    )


class _Completions:
    """How the executor hears that a command has ended.

    `event.wait()` cannot be interrupted, so the caller's thread never calls it on a running
    command. It polls for a time, which is as prompt, and after that sleeps until a helper thread or
    a driver's callback wakes it. Waking costs 20 to 200 µs, so it polls for longer if it has a core
    to itself.
    """

    def __init__(self, drive: str, workers: Collection[Worker]) -> None:
        self._by_callback = drive == "callbacks"
        self._has_core = leave_a_core(tuple([worker.device for worker in workers]))
        self._news: Queue[Outcome | None] | None = None
        self._watched: set[int] = set()

    @property
    def news(self) -> Queue[Outcome | None]:
        """Made by the caller's thread at its first use, since a short run needs none."""
        # A SimpleQueue can lose its timeout, and wait for ever, if a signal lands as that expires.
        self._news = self._news or Queue()
        return self._news

    def sleep(
        self, awaited: Mapping[int, tuple[cl.Event, Channel]], is_idle: bool, longest: float
    ) -> Iterator[Outcome]:
        """Wait until one of the commands may have ended.

        is_idle: no helper thread needs the interpreter.
        """
        fresh = [number for number in awaited if number not in self._watched]
        if fresh and is_idle and not self._by_callback and (len(awaited) == 1 or self._has_core):
            give_up = perf_counter() + (NAP_SECONDS if self._has_core else _BRIEF_POLL_SECONDS)
            while perf_counter() < give_up:
                _give_way()
                for event, _ in awaited.values():
                    if event.command_execution_status <= 0:
                        return
        for number in fresh:
            self._watched.add(number)
            (event, channel), post = awaited[number], self.news.put
            if self._by_callback:  # which must not block, and so does nothing but post
                event.set_callback(cl.command_execution_status.COMPLETE, lambda _: post(None))  # noqa: B023
            else:
                waiter = helper(channel.worker.device, f"wait for {channel.role}")
                waiter.submit(partial(self._wake_after, event))
        self._watched.intersection_update(awaited)
        with suppress(Empty):
            if outcome := self.news.get(timeout=min(max(longest, 0), NAP_SECONDS)):
                yield outcome

    def _wake_after(self, event: cl.Event) -> None:
        with suppress(cl.Error):  # the executor asks for the status itself
            event.wait()
        self.news.put(None)
