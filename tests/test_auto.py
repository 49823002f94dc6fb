"""policy="auto": on simulated devices, whose speeds are known, and on real ones."""

from collections import defaultdict
from dataclasses import dataclass
from time import perf_counter
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from jobs import add_job, job_of, spin_job

import lab
from lab.engine.auto.balancer import Balancer
from lab.engine.auto.costs import Costs, Profile
from lab.engine.auto.device_sets import DeviceSets
from lab.engine.auto.tuner import Tuner
from lab.engine.scheduler import Scheduler
from lab.experiments.warmup import warm_run
from lab.records.trace import Chunk

TOTAL, GROUP = 2**24, 256


@dataclass
class Model:
    name: str
    seconds: float  # for the whole job alone
    kind: str = "cpu"
    gap: float = 0.0  # in each chunk, while the host wakes to make a pageable copy
    driver = "simulated"
    compute_units = 4


class Models(list):
    @property
    def labels(self):
        return [model.name for model in self]


class Simulated:
    """Devices in simulated time. To the real scheduler it is an execution, with all its parts."""

    plan, chunk_count, job = lab.Plan(), 0, 0

    def __init__(self, models, seconds_of):
        self.devices, self._seconds_of = models, seconds_of
        self.executor = self.recorder = self.builder = self
        workers = defaultdict(lambda: SimpleNamespace(owner=None))
        self.placement = SimpleNamespace(windows={}, workers=workers)
        self.now, self._free_at = 0.0, [0.0] * len(models)

    @property
    def origin(self):
        return perf_counter() - self.now

    def lower(self, chunk):
        self._chunk = chunk._replace(**self._seconds_of(chunk))

    def take(self):
        return self._chunk

    def submit(self, chunk, _repetitions, _depth):
        self.chunk_count += 1
        end = self._free_at[chunk.device] = (
            max(self._free_at[chunk.device], self.now) + chunk.seconds
        )
        return SimpleNamespace(log=Timed(end, chunk))

    def wait_for(self, *submissions):
        first = min(submissions, key=lambda each: each.log)
        self.now = first.log.end
        return first

    def read_clocks(self):
        pass


class Timed(NamedTuple):
    end: float
    chunk: Chunk

    def resolve(self):
        return self.chunk


def simulate(tuner, models, work_before=lambda x: x, contention=1.0, unsettled=()):
    """One run, two chunks deep. Returns its seconds and its chunks."""
    working = [device for device in tuner.sets.chosen if device not in tuner.resting(unsettled)]

    def seconds_of(chunk):
        model, is_shared = models[chunk.device], len(working) > 1
        work = work_before((chunk.offset + chunk.size) / TOTAL) - work_before(chunk.offset / TOTAL)
        took = 20e-6 + work * model.seconds * (contention if is_shared else 1)
        upload, kernel = (took, 20e-6) if model.gap else (0, took)
        took += model.gap * (4 if is_shared else 1)  # a busy CPU leaves the host no core
        return {"seconds": took, "upload_seconds": upload, "kernel_seconds": kernel}

    devices, exact = (
        Simulated(models, seconds_of),
        SimpleNamespace(rate=None, measure=lambda _, c: c),
    )
    scheduler = Scheduler(
        devices, devices.lower, dict.fromkeys(working, 2), dict.fromkeys(working, exact)
    )
    policy = tuner.policy(TOTAL, dict.fromkeys(working, 4 * GROUP))
    scheduler.by_policy(policy, TOTAL, SimpleNamespace(group_size=GROUP))
    tuner.learn(scheduler.history, TOTAL, None if unsettled else devices.now, unsettled)
    return devices.now, scheduler.history


def runs(count, *seconds, **keywords):
    models = Models(Model(f"device {index}", each) for index, each in enumerate(seconds))
    tuner = Tuner(models, {})
    tuner.data_bytes = 2**30 if "contention" in keywords else 0
    return tuner, [simulate(tuner, models, **keywords) for _ in range(count)]


@pytest.mark.parametrize("work_before", [lambda x: x, lambda x: x**3, lambda x: 1 - (1 - x) ** 3])
@pytest.mark.parametrize("seconds", [(0.1, 0.1), (0.05, 0.4), (3, 1, 2)])
def test_devices_end_together_wherever_the_work_lies(seconds, work_before):
    ideal = 1 / sum(1 / each for each in seconds)
    _, results = runs(20, *seconds, work_before=work_before)
    assert max(took for took, _ in results) < 1.35 * ideal
    assert results[-1][0] < 1.03 * ideal


def test_no_chunk_of_a_long_job_holds_a_device_for_long():
    for _, chunks in runs(3, 20, 5)[1]:
        assert max(chunk.seconds for chunk in chunks) < 0.15


@pytest.mark.parametrize(
    ("seconds", "contention", "reason"),
    [((9, 0.03), 1, "only 0.3%"), ((3e-4, 2e-4), 1, "too small"), ((0.05, 0.04), 2.1, "took")],
)
def test_a_device_that_does_not_help_is_dropped_with_the_reason(seconds, contention, reason):
    tuner, _ = runs(20, *seconds, contention=contention)
    assert (tuner.sets.chosen, tuner.sets.is_trial) == ((1,), False)
    assert reason in tuner.sets.notes[0]


@pytest.mark.parametrize(
    ("seconds", "data_bytes", "rests"),
    [((0.03, 0.1), 2**31, True), ((0.03, 0.1), 2**20, False), ((0.3, 0.05), 2**31, False)],
)
def test_a_gpu_rests_while_it_is_pinned_only_if_staging_would_slow_a_faster_cpu(
    seconds, data_bytes, rests
):
    models = Models(map(Model, ["cpu", "gpu"], seconds))
    tuner = Tuner(models, {})
    tuner.data_bytes = data_bytes

    def devices_used(unsettled):
        return {chunk.device for chunk in simulate(tuner, models, unsettled=unsettled)[1]}

    assert devices_used({1}) == {0, 1}
    assert [devices_used({1}) for _ in range(3)] == [{0} if rests else {0, 1}] * 3
    assert devices_used(()) == {0, 1}


def test_a_partition_is_repeated_only_if_it_ended_evenly():
    tuner, _ = runs(20, 0.05, 0.04)
    assert (tuner.partitions, tuner.was_even) == (True, True)
    simulate(tuner, Models([Model("slowed", 0.08), Model("as before", 0.04)]))
    assert not tuner.was_even


def test_one_unlucky_run_does_not_rule_a_device_out():
    sets = DeviceSets(Models([Model("a", 0), Model("b", 0)]), {})
    sets.try_alone([0])
    seconds = {(0, 1): [1e-3] * 3, (0,): [3e-3, 2e-4, 2e-4]}
    sets.choose()
    while sets.is_trial:
        sets.walls[sets.chosen].append(seconds[sets.chosen].pop(0))
        sets.choose()
    assert sets.chosen == (0,)


def test_a_gpu_that_stalled_once_is_timed_again_with_chunks_that_suit_it():
    cpu = Model("cpu", 0.013)
    tuner = Tuner(Models([cpu, Model("gpu", 0, "gpu")]), {})
    simulate(tuner, Models([cpu, Model("gpu", 5, "gpu")]))
    assert (tuner.sets.full, tuner.is_settled) == ((0,), False)
    recovered = Models([cpu, Model("gpu", 0.002, "gpu")])
    while not tuner.is_settled:
        simulate(tuner, recovered)
    assert tuner.sets.chosen == (1,)
    assert max(tuner.sets.walls[1,]) == pytest.approx(0.002, rel=0.02)


@pytest.mark.parametrize("gap", [2e-4, 6e-4, 1.5e-3])
@pytest.mark.parametrize("cpu", [0.008, 0.017, 0.1])
def test_a_gpu_whose_chunks_each_wait_for_the_host_ends_up_alone_with_one_chunk(cpu, gap):
    models = Models([Model("cpu", cpu), Model("gpu", 7e-4, "gpu", gap)])
    tuner = Tuner(models, {})
    tuner.data_bytes = 2**25
    for _ in range(20):
        if tuner.is_settled:  # from then on, its commands are only repeated
            break
        _, chunks = simulate(tuner, models)
    assert [chunk.device for chunk in chunks] == [1]


def test_a_chain_s_partition_follows_a_slowdown_only_once_it_is_repeated():
    chain = lab.Chain([add_job(64)[0]], 1000)
    placement = SimpleNamespace(routes={}, tasks=[SimpleNamespace(accesses=[])])
    balancer = Balancer(lab.devices("cpu/2"), 1, {})
    balancer.begin_run()

    def first_share_after(*seconds):
        halves = [Chunk(d, d, 32 * d, 32, kernel_seconds=s) for d, s in enumerate(seconds)]
        balancer.learn(chain, placement, [halves], 1, 0)
        return balancer.shares[0][0]

    timings = [(1, 1), (3, 1), (1, 1), (3, 1), (3, 1)]
    shares = [first_share_after(*each) for each in timings]
    assert shares == pytest.approx([1 / 2] * 4 + [1 / 3], abs=0.01)


def settled(job, **plan):
    warm_run(job, lab.Plan.from_keywords(plan), lambda: None)
    return [lab.run(job, **plan) for _ in range(8)]


@pytest.mark.alone
def test_a_tiny_job_ends_up_on_one_device_and_says_so(pair):
    run = settled(add_job(64)[0], devices=pair)[-1]
    assert run.chunks.device.nunique() == 1
    assert any(note.startswith("auto left out") for note in run.notes)


@pytest.mark.parametrize("transfer", ["auto", "copy", "pinned", "staged"])
@pytest.mark.parametrize("n", [1024, 2**22])
def test_a_settled_job_still_reads_new_data_and_records_a_timeline(pair, transfer, n):
    plan = {"devices": lab.devices(pair)[-1], "transfer": transfer}
    job, a, _ = add_job(n)
    settled(job, **plan)
    for value, other_plan in enumerate([{}, {}, {"chunks": 3, "transfer": "copy"}, {}, {}, {}]):
        a[:], job.args[1].array[:] = value, 7
        run = lab.run(job, **plan | other_plan)
        assert (a == value + 7).all()
        assert run.chunks["size"].sum() == n
        assert run.breakdown().kernel[0] > 0


def test_a_job_that_has_settled_on_two_devices_still_reads_new_data(pair):
    job, a, _ = add_job(2**24)
    settled(job, devices=pair)
    for value in range(12):
        a[:], job.args[1].array[:] = value, 7
        assert lab.run(job, devices=pair).chunks["size"].sum() == a.size
        assert (a == value + 7).all()


@pytest.mark.alone
def test_a_job_s_second_run_starts_from_what_the_first_learned():
    job = spin_job(2**16, 200)
    first, second = (lab.run(job, devices="cpu").chunks["size"] for _ in range(2))
    assert second[0] > 8 * first[0]


def test_a_wait_for_the_host_does_not_pass_for_a_costly_part_of_the_range():
    probe = Chunk(0, 0, 0, 256, seconds=1e-3, kernel_seconds=1e-6)
    rest = Chunk(1, 0, 256, TOTAL - 256, seconds=3e-3, kernel_seconds=3e-3)
    costs = Costs(Profile.even(TOTAL), {}).updated([probe, rest])
    assert costs.profile.work_in(probe) < 1e-3
    assert costs.devices[0].alone == pytest.approx(4e-3)


@pytest.mark.alone
def test_a_job_whose_data_has_made_it_slow_is_cut_anew():
    source = """kernel void k(global uint *out, global const uint *steps) {
        uint x = get_global_id(0);
        for (uint k = 0; k < *steps; k++) x = (x ^ (x >> 7)) * 2654435761u + k;
        out[get_global_id(0)] = x;
    }"""
    steps = np.ones(1, np.uint32)
    job = job_of(source, 2**14, [np.zeros(2**14, np.uint32), steps])
    quick = settled(job, devices="cpu")[-1]
    assert len(quick.chunks) == 1
    while lab.run(job, devices="cpu").wall < 0.3:
        steps *= 4
    assert len([lab.run(job, devices="cpu") for _ in range(3)][-1].chunks) > 1
