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

from lab.devices.events import Recording
from lab.devices.guard import Activity, call_user
from lab.engine.device_launcher import Launcher, refuse_unfit_devices
from lab.engine.executor import Executor, Submission
from lab.engine.newcomers import GETTING_READY, lead_of, start_building
from lab.engine.placement import Placement
from lab.engine.request import Request
from lab.engine.setup import Setup
from lab.engine.steps import StepRunner
from lab.jobs.work import Chain, Until
from lab.records.errors import LabError, RunError
from lab.records.plan import Plan
from lab.records.trace import Chunk
from lab.scheduling.auto import LONGEST_SECONDS
from lab.scheduling.balancer import TIMED_PIECES, Balancer, Traffic
from lab.scheduling.scheduler import Parts, cut_for, in_pieces, is_fixed

_MOST_AHEAD = 4096  # commands in one submission


def run_chain(chain: Chain, setup: Setup, request: Request) -> None:
    plan, devices, recording = request.plan, request.devices, request.recording
    recording.title, balancer = chain.name, None
    if plan.policy == "auto" and len(devices) > 1:
        balancer = setup.auto if isinstance(setup.auto, Balancer) else _begin(chain, setup, request)
    done, is_over = 0, False
    try:
        while not is_over:  # more than once only if a device joins
            team = request.team
            if balancer:
                if arrived := _arrived(balancer, setup, request, 0 if not done else float("inf")):
                    setup.newcomers.admit(arrived)
                    balancer.admit(arrived)
                team = balancer.begin(done, request.elapsed())
            placement = setup.placement("chain", chain.jobs, team, request)
            refuse_chain(chain, placement, request)
            runner = StepRunner(placement, request, chain.until.view if chain.until else None)
            is_over = _ChainRun(chain, runner, setup, request).run_from(done)
            done = recording.repetitions
    finally:
        recording.notes += balancer.notes if balancer else []
    recording.title = chain.name_after(done)
    request.is_tuning |= bool(placement.unsettled)
    if balancer:
        is_warm = not (request.is_tuning or recording.has_set_up)
        request.is_tuning |= balancer.end_run(request.elapsed() / done if is_warm else None)


def refuse_chain(chain: Chain, placement: Placement, request: Request) -> None:
    if request.plan.how == "device":
        refuse_unfit_devices([request.devices[index] for index in request.team])
    if chain.until and chain.until.view.store not in placement.written:
        raise LabError("lab.Until tests an array that no job of the chain writes.")


def _begin(chain: Chain, setup: Setup, request: Request) -> Balancer:
    lead = lead_of(chain.jobs, request)
    placement = setup.placement("chain", chain.jobs, lead, request)
    totals, size = [t.total for t in placement.tasks], sum(s.size for s in placement.stores)
    others = {*range(len(request.devices))} - {*lead}
    if any(task.binding.program_variables for task in placement.tasks):
        lead, others = lead[:1], set()  # the variables would be lost if a step changed its device
    setup.auto = balancer = Balancer(request.devices, lead, totals, size)
    for index in others:
        setup.newcomers.pending[index] = start_building(chain.jobs, lead, index, request)
        balancer.teams.reasons[index] = GETTING_READY
    return balancer


def _arrived(balancer: Balancer, setup: Setup, request: Request, seconds: float) -> tuple[int, ...]:
    teams = balancer.teams
    return tuple(setup.newcomers.arrived(request, teams.lead, seconds, teams.reasons))


class _ChainRun:
    """A chain's repetitions on one placement."""

    def __init__(self, chain: Chain, runner: StepRunner, setup: Setup, request: Request) -> None:
        self._chain, self._runner, self._setup, self._request = chain, runner, setup, request
        self._plan, self._recording = request.plan, request.recording
        self._placement, self._count = runner.placement, len(chain.jobs)
        self._balancer = setup.auto if isinstance(setup.auto, Balancer) else None
        self._launcher: Launcher | None = None
        self._steps = 0  # whose commands have all been submitted
        self._ahead: deque[tuple[Submission, float]] = deque()  # with the time of submission
        self._width = 1  # repetitions in one submission

    def run_from(self, done: int) -> bool:
        """Returns whether the chain is over. If not, it has paused for a device to join."""
        runner, self._steps = self._runner, done * self._count
        if self._plan.how == "device":
            self._launcher = Launcher.of(self._chain, self._placement, self._request)
        try:
            with runner:
                is_over = self._repeat(done)
                self._deliver()
                runner.finish()
        except (RunError, KeyboardInterrupt):
            self._salvage()
            raise
        if failure := self._launcher and self._launcher.failure():
            step, message = failure
            self._request.progress.steps = step, step
            raise RunError(message)
        self._request.progress.steps = self._steps, self._steps  # for a Ctrl-C that comes just now
        return is_over

    def _repeat(self, done: int) -> bool:
        (repeat, until), balancer = (self._chain.repeat, self._chain.until), self._balancer
        request, runner, first, began = self._request, self._runner, done, perf_counter()
        is_free = is_fixed(self._plan.policy, len(request.devices)) and not runner.is_watched
        while done < repeat:
            if balancer and self._setup.newcomers.pending and done > first:
                spent = perf_counter() - began  # a test may end the chain at any time
                left = spent if until else min((repeat - done) / (done - first), 10) * spent
                if _arrived(balancer, self._setup, request, left):
                    return False
            if balancer and balancer.wants_times(done, request.elapsed()):
                self._time(balancer, done)
                done += 1
            elif not is_free:
                self._schedule(done, is_timed=False)
                done += 1
            elif self._plan.how in ("wait", "roundtrip"):
                for job in range(self._count):
                    self._submit([job], done, done + 1)
                    runner.executor.drain()
                done += 1
            else:
                stop = min(repeat, (done // until.every + 1) * until.every) if until else repeat
                done = self._submit(range(self._count), done, stop)
            self._recording.repetitions = done
            if until and done % until.every == 0 and self._is_done(until):
                return True
        if until:
            self._recording.notes.append(f"until= was not met in {repeat} repetitions")
        return True

    def _shares(self) -> Sequence[tuple[float, ...]]:
        return self._balancer.shares if self._balancer else [self._request.shares] * self._count

    def _parts(self, job: int, shares: tuple[float, ...]) -> Parts:
        cut = cut_for(self._plan.policy, shares, self._plan.chunks, self._placement.ranges[job])
        assert not callable(cut)
        return cut

    def _submit(self, jobs: Sequence[int], first: int, stop: int) -> int:
        """Submit those jobs for one or more repetitions from `first`. Returns the next."""
        runner, launcher, plan = self._runner, self._launcher, self._plan
        if launcher:
            commands = runner.commands(launcher, lambda: launcher.lower(runner.builder))
            repetitions, after = range(first, first + 1), launcher.end_after(first)
        else:
            shares = tuple(self._shares())
            steps = ((job, self._parts(job, shares[job])) for job in jobs)
            request = jobs[0], len(jobs), shares, plan.policy, plan.chunks
            commands = runner.commands(request, partial(runner.lower, steps))
            most = min(self._width, _MOST_AHEAD // len(commands.commands) + 1)
            after = min(first + most, stop) if commands.is_steady else first + 1
            repetitions = range(first, after)
        self._steps = (after - 1) * self._count + jobs[-1] + 1
        submission = runner.executor.submit(commands, repetitions, plan.depth)
        # Two submissions of some 50 ms each keep the devices busy, and a run easy to stop.
        self._ahead.append((submission, perf_counter()))
        if len(self._ahead) > 1:
            earlier, since = self._ahead.popleft()
            runner.executor.wait_for(earlier)
            each = (perf_counter() - since) / len(earlier.log.repetitions)
            self._width = int(min(max(LONGEST_SECONDS / 2 / each, 1), 8 * self._width, _MOST_AHEAD))
        return after

    def _schedule(self, repetition: int, is_timed: bool) -> list[list[Chunk]]:
        """One repetition, each step to its end. Returns their chunks, timed."""
        runner, placement, plan, steps = self._runner, self._placement, self._plan, []
        runner.executor.drain()
        for job, (whole, shares) in enumerate(zip(placement.ranges, self._shares(), strict=True)):
            is_stateful = placement.tasks[job].binding.program_variables
            cut = cut_for("static" if is_stateful else plan.policy, shares, plan.chunks, whole)
            if is_timed:  # in pieces that still fill their devices
                fills = placement.fills[job]
                counts = [
                    min(int(s * whole.total / fills.get(d, 1)), TIMED_PIECES)
                    for d, s in enumerate(shares)
                ]
                cut = in_pieces(shares, counts, whole)
            steps.append(runner.schedule(job, cut, repetition, placement.workers))
            self._steps += 1
            runner.executor.drain()
        runner.ledger.all_ended()
        return steps

    def _time(self, balancer: Balancer, repetition: int) -> None:
        request, placement = self._request, self._placement
        self._runner.executor.drain()
        began, steps = request.elapsed(), self._schedule(repetition, is_timed=True)
        request.is_tuning |= not balancer.is_settled
        with self._recording.phases.timing("setup", "plan the next repetition"):
            copies = any(set(modes.values()) - {"zero-copy"} for modes in placement.routes.values())
            traffic = [
                Traffic(
                    sum(each.store.size for each in task.accesses if each.is_sliced and copies),
                    sum(each.store.size for each in task.accesses if each.is_merged),
                )
                for task in placement.tasks
            ]
            left = range(repetition + 1, self._chain.repeat)
            balancer.learn(steps, traffic, left, began, request.elapsed())

    def _is_done(self, until: Until) -> bool:
        runner, view = self._runner, until.view
        held = partial(view.store.holders, view.box)
        runner.executor.submit(runner.commands("test", lambda: runner.builder.to_host(held())))
        runner.executor.drain()
        if self._launcher and self._launcher.failure():
            return True
        x = view.array.view()
        x.flags.writeable = False
        with self._recording.phases.timing("hook", "until"):
            return bool(call_user("The test of lab.Until", lambda x: bool(until.done(x)), x))

    def _deliver(self) -> None:
        runner, placement = self._runner, self._placement

        def lower() -> None:
            runner.builder.job = self._count
            for store in (each for each in placement.stores if each in placement.written):
                runner.builder.deliver(store, store.whole)
            runner.builder.collect()

        runner.executor.submit(runner.commands("deliver", lower))

    def _salvage(self) -> None:
        """After a failure, put in the user's arrays what the steps that ended have left."""
        runner, recording, count = self._runner, self._recording, self._count
        lost = [
            each.command.job + count * each.repetition
            for each, _ in runner.unfinished or ()
            if each.command.job < count
        ]
        ended = min([self._steps, *lost])
        chunks = [*(progress := self._request.progress).touched]
        for log in reversed(recording.logs):
            if own := [c for c in log.chunks() if c.number not in recording.incomplete]:
                chunks += own
                break
        begun = max([ended, *(chunk.repetition * count + chunk.job + 1 for chunk in chunks)])
        progress.steps = 0, max(begun, self._steps)
        if runner.unfinished is not None:
            runner.executor = Executor(Plan(), Recording(), self._placement.workers.values())
            with suppress(RunError), Activity(), recording.phases.timing("stage", "write back"):
                self._deliver()
                runner.executor.drain()
                progress.steps = ended, begun
