"""Running a chain: repetition after repetition, moving only the data that a device lacks.

Usually each device keeps a part of each job's range, so the repetitions soon lower to the same
commands, and many are submitted at once. A repetition goes through the scheduler instead, step by
step, if the host has to see its chunks: for a hook, for a policy that follows the devices' speeds,
or for `auto` to time them.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter

from lab.devices.guard import call_user
from lab.devices.recorder import Recorder
from lab.devices.throughput import Throughput
from lab.engine import policies
from lab.engine.auto import history
from lab.engine.auto.balancer import MEASURED_PIECES, Balancer, Shares
from lab.engine.auto.costs import LONGEST_SECONDS
from lab.engine.device_launcher import Launcher, refuse_unfit_devices
from lab.engine.execution import Execution
from lab.engine.executor import Executor, Submission
from lab.engine.lowering import Launch
from lab.engine.scheduler import Scheduler
from lab.engine.work_cache import Circumstances, cache_for
from lab.jobs.aliases import with_aliases_resolved
from lab.jobs.work import Chain, Until
from lab.memory.store import Extent, Store
from lab.records.errors import LabError, RunError
from lab.records.plan import Plan
from lab.records.trace import Chunk

_MOST_AHEAD = 4096  # commands in one submission


def run_chain(chain: Chain, plan: Plan, recorder: Recorder, circumstances: Circumstances) -> None:
    devices, balancer = recorder.devices, None
    with cache_for(chain) as cache:
        cache.resolved = cache.resolved or with_aliases_resolved(chain)
        recorder.title = chain.name
        if plan.how == "device":
            refuse_unfit_devices(
                [d for d, s in zip(devices, plan.shares(len(devices)), strict=True) if s]
            )
        if plan.policy == "auto" and len(devices) > 1:
            key = devices, plan.transfer, plan.context, plan.how
            if key not in cache.tuners:
                left_out = history.left_out(chain.jobs, devices, is_first_run=False)
                cache.tuners[key] = Balancer(devices, len(chain.jobs), left_out)
            balancer = cache.tuners[key]
            indices = balancer.begin_run()
        else:
            indices = tuple(i for i, share in enumerate(plan.shares(len(devices))) if share)
        placement = cache.placement(cache.resolved, indices, plan, recorder, circumstances)
        run = _ChainRun(cache.resolved, Execution(placement, plan, recorder, None), balancer)
        try:
            run.to_the_end()
        finally:
            recorder.notes += balancer.notes if balancer else []
        recorder.title = chain.name_after(recorder.repetitions)
        cache.note_run(recorder)
        recorder.is_tuning |= not placement.is_final
        if balancer:
            seconds = (perf_counter() - recorder.origin) / recorder.repetitions
            recorder.is_tuning |= balancer.end_run(seconds if recorder.was_warm else None)


class _ChainRun:
    def __init__(self, chain: Chain, execution: Execution, balancer: Balancer | None) -> None:
        self._chain, self._execution, self._balancer = chain, execution, balancer
        self._plan, self._recorder = execution.plan, execution.recorder
        self._placement, self._tasks = execution.placement, execution.placement.tasks
        plan, workers = self._plan, self._placement.workers
        self._shares: Shares = (plan.shares(len(self._recorder.devices)),) * len(self._tasks)
        is_fixed = plan.policy in ("auto", "static") or (
            plan.policy == "dynamic" and len(workers) == 1
        )
        self._chunks = plan.chunks or (16 if plan.policy == "dynamic" else None)
        self._has_parts, self._is_watched = is_fixed, bool(plan.on_kernel or plan.on_read)
        self._throughputs = [{index: Throughput() for index in workers} for _ in self._tasks]
        self._launcher: Launcher | None = None
        self._steps = 0  # whose commands have all been submitted
        self._ahead: deque[tuple[Submission, float]] = deque()  # with the time of submission
        self._width = 1  # repetitions in one submission
        (first, *others) = workers.values()
        is_whole = not (others or first.device.replicas or self._placement.streamed)
        execution.builder.is_serial = is_whole and is_fixed and (self._chunks or 1) == 1
        if chain.until and chain.until.view.store not in self._placement.written:
            raise LabError("lab.Until tests an array that no job of the chain writes.")

    def to_the_end(self) -> None:
        execution = self._execution
        if self._plan.how == "device":
            self._launcher = Launcher.of(self._chain, execution)
        try:
            with execution:
                self._repeat()
                self._deliver()
                execution.finish()
        except (RunError, KeyboardInterrupt):
            self._salvage()
            raise
        if failure := self._launcher and self._launcher.failure():
            step, message = failure
            self._recorder.steps = step, step
            raise RunError(message)
        self._recorder.steps = self._steps, self._steps  # for a Ctrl-C that comes just now

    def _repeat(self) -> None:
        (repeat, until), balancer = (self._chain.repeat, self._chain.until), self._balancer
        done = 0
        while done < repeat:
            if balancer:
                self._shares = balancer.shares
            is_timed = bool(balancer and balancer.wants_times(done))
            if is_timed or self._is_watched or not self._has_parts:
                self._execution.executor.drain()
                began = perf_counter()
                steps = [self._schedule(job, done, is_timed) for job in range(len(self._tasks))]
                done += 1
                if balancer and is_timed:
                    self._recorder.is_tuning |= not balancer.is_settled
                    with self._recorder.phase("setup", "plan the next repetition"):
                        balancer.learn(self._chain, self._placement, steps, done, began)
            elif self._plan.how in ("wait", "roundtrip"):
                for job in range(len(self._tasks)):
                    self._submit([job], done, done + 1)
                    self._execution.executor.drain()
                done += 1
            else:
                stop = min(repeat, (done // until.every + 1) * until.every) if until else repeat
                done = self._submit(range(len(self._tasks)), done, stop)
            self._recorder.repetitions = done
            if until and done % until.every == 0 and self._is_done(until):
                return
        if until:
            self._recorder.notes.append(f"until= was not met in {repeat} repetitions")

    def _submit(self, jobs: Sequence[int], first: int, stop: int) -> int:
        """Submit those jobs for one or more repetitions from `first`. Returns the next."""
        execution, launcher = self._execution, self._launcher
        if launcher:
            commands = execution.commands(launcher, partial(launcher.lower, execution))
            repetitions, after = range(first, first + 1), launcher.end_after(first)
        else:
            request = jobs[0], len(jobs), self._shares, self._chunks
            commands = execution.commands(request, partial(self._lower, jobs))
            most = min(self._width, _MOST_AHEAD // len(commands.commands) + 1)
            after = min(first + most, stop) if commands.is_steady else first + 1
            repetitions = range(first, after)
        self._steps = (after - 1) * len(self._tasks) + jobs[-1] + 1
        submission = execution.executor.submit(commands, repetitions, self._plan.depth)
        # Two submissions of some 50 ms each keep the devices busy, and a run easy to stop.
        self._ahead.append((submission, perf_counter()))
        if len(self._ahead) > 1:
            earlier, since = self._ahead.popleft()
            execution.executor.wait_for(earlier)
            each = (perf_counter() - since) / len(earlier.log.repetitions)
            self._width = int(min(max(LONGEST_SECONDS / 2 / each, 1), 8 * self._width, _MOST_AHEAD))
        return after

    def _lower(self, jobs: Sequence[int]) -> None:
        for job in jobs:
            parts = self._parts(job, self._chunks)
            launch = self._begin_step(job, parts)
            for chunk in parts:
                self._lower_chunk(launch, chunk)
            self._end_step(launch)

    def _schedule(self, job: int, repetition: int, is_timed: bool) -> list[Chunk]:
        """One step, to its end. Returns its chunks, timed."""
        execution, task, workers = self._execution, self._tasks[job], self._placement.workers
        execution.cache.catch_up()
        execution.cache.hazards.restore()  # nothing is in flight
        parts = self._parts(job, self._chunks, MEASURED_PIECES if is_timed else 1)
        launch = self._begin_step(job, parts if self._has_parts else None)
        depths = {index: self._plan.depth or self._placement.depth(index) for index in workers}
        lower = partial(self._lower_chunk, launch)
        scheduler = Scheduler(execution, lower, depths, self._throughputs[job], repetition)
        if self._has_parts:
            scheduler.in_parts(parts)
        else:
            policy = policies.of(self._plan, len(self._recorder.devices))
            scheduler.by_policy(policy, task.total, task)
        self._end_step(launch)
        execution.executor.submit(execution.builder.take(), range(repetition, repetition + 1))
        self._steps += 1
        execution.executor.drain()
        execution.cache.hazards.restore()
        return scheduler.history

    def _parts(self, job: int, chunks: int | None, least: int = 1) -> list[Chunk]:
        task = self._tasks[job]
        if task.binding.is_whole:
            chunks, least = None, 1
        found = policies.contiguous(task.total, task.group_size, self._shares[job], chunks, least)
        return [Chunk(0, *part, job=job) for part in found]

    def _begin_step(self, job: int, chunks: list[Chunk] | None) -> Launch:
        """Start to lower one step. If `chunks` is not given, any device may get any piece."""
        builder, task = self._execution.builder, self._tasks[job]
        parts = dict.fromkeys(() if chunks else self._placement.workers, (0, task.total))
        for chunk in sorted(chunks or (), key=lambda each: each.offset):
            first, _ = parts.get(chunk.device, (chunk.offset, 0))
            parts[chunk.device] = first, chunk.offset + chunk.size - first
        builder.job = job
        for store in self._placement.stores if self._plan.how == "roundtrip" else ():
            store.forget_devices()
        return Launch(builder, task, self._recorder, parts, bool(self._plan.on_read))

    def _lower_chunk(self, launch: Launch, chunk: Chunk) -> None:
        self._execution.builder.open_chunk(chunk)
        launch.compute(chunk.device, chunk.offset, chunk.size)
        self._execution.builder.close_chunk(self._plan.on_kernel)

    def _end_step(self, launch: Launch) -> None:
        launch.close()
        self._execution.builder.collect()
        for store in self._placement.stores if self._plan.how == "roundtrip" else ():
            self._execution.builder.to_host(self._reachable(store))

    def _reachable(self, store: Store) -> list[Extent]:
        """The parts of an array that this run's devices hold."""
        held = store.holders(0, store.size)
        return [each for each in held if each.copy and each.copy.worker in self._placement.index_of]

    def _is_done(self, until: Until) -> bool:
        execution, view = self._execution, until.view
        lower = lambda: execution.builder.to_host(view.store.holders(*view.span))  # noqa: E731
        execution.executor.submit(execution.commands("test", lower))
        execution.executor.drain()
        if self._placement.residents:
            execution.cache.catch_up()  # the test may look at any Buffer
        if self._launcher and self._launcher.failure():
            return True
        x = view.array.view()
        x.flags.writeable = False
        with self._recorder.phase("hook", "until"):
            return bool(call_user("The test of lab.Until", lambda x: bool(until.done(x)), x))

    def _deliver(self) -> None:
        def lower() -> None:
            builder = self._execution.builder
            builder.job = len(self._tasks)
            for store in self._placement.stores:
                if store in self._placement.written:
                    builder.deliver(store, 0, store.size)
            builder.collect()

        self._execution.executor.submit(self._execution.commands("deliver", lower))

    def _salvage(self) -> None:
        """After a failure, put in the user's arrays what the steps that ended have left."""
        execution, recorder, count = self._execution, self._recorder, len(self._tasks)
        lost = [
            each.command.job + count * each.repetition
            for each, _ in execution.unfinished or ()
            if each.command.job < count
        ]
        ended = min([self._steps, *lost])
        chunks = [*recorder.touched]
        for log in reversed(recorder.logs):
            if own := [c for c in log.chunks() if c.number not in recorder.incomplete]:
                chunks += own
                break
        begun = max([ended, *(chunk.repetition * count + chunk.job + 1 for chunk in chunks)])
        recorder.steps = 0, max(begun, self._steps)
        if execution.unfinished is not None:
            execution.executor = Executor(Plan(), Recorder(), self._placement.workers.values())
            with suppress(RunError), recorder.phase("stage", "write back"):
                self._deliver()
                execution.executor.drain()
                recorder.steps = ended, begun
            execution.cache.catch_up()
