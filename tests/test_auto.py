"""policy="auto": on simulated devices, whose speeds are known, and on real ones."""

from dataclasses import dataclass

import numpy as np
import pytest
from jobs import add_job, job_of, unseen_spin_job

import lab
from lab.experiments.bench import warm_run
from lab.records.trace import Chunk
from lab.scheduling.auto import AutoJob
from lab.scheduling.balancer import Balancer, Traffic
from lab.scheduling.costs import Costs, DeviceCost
from lab.scheduling.scheduler import Range, Scheduler
from lab.scheduling.teams import Forecast, Teams

TOTAL, GROUP = 2**24, 256
WHOLE = Range(TOTAL, GROUP)


@dataclass
class Model:
    name: str
    seconds: float  # for the whole job alone
    kind: str = "cpu"
    gap: float = 0.0  # in each chunk, while the host wakes to make a pageable copy
    fill: int = 4 * GROUP  # a smaller chunk takes as long as one of this size
    driver = "simulated"
    compute_units = 4


class Models(list):
    @property
    def labels(self):
        return [model.name for model in self]


class Simulated:
    """Devices in simulated time, as the real scheduler's backend."""

    def __init__(self, timed):
        self._timed, self.now, self._in_flight = timed, 0.0, []

    def elapsed(self):
        return self.now

    def most_items(self, part):
        return part.size

    def start(self, part):
        chunk = self._timed(Chunk(0, *part))
        ends = [end for end, other in self._in_flight if other.device == part.device]
        self._in_flight.append((max([self.now, *ends]) + chunk.seconds, chunk))
        return chunk

    def wait(self):
        self._in_flight.sort()
        self.now, chunk = self._in_flight.pop(0)
        return chunk


def auto_for(models, data_bytes=0):
    """With every device at work from the start."""
    return AutoJob(models, tuple(range(len(models))), WHOLE, data_bytes, 300e-6)


def simulate(auto, models, work_before=lambda x: x, contention=1.0, unsettled=(), stalls=()):
    """One run, two chunks deep. Returns its seconds and its chunks.

    stalls: by device, the seconds that its first chunk loses.
    """
    chosen, stalls = auto.teams.chosen, dict(stalls)
    unsettled = {*unsettled} & {*chosen}
    working, cut = auto.cut({device: models[device].fill for device in chosen}, unsettled)

    def timed(chunk):
        model, is_shared = models[chunk.device], len(working) > 1
        work = work_before((chunk.offset + chunk.size) / TOTAL) - work_before(chunk.offset / TOTAL)
        work *= max(model.fill / chunk.size, 1)
        took = 20e-6 + work * model.seconds * (contention if is_shared else 1)
        took += stalls.pop(chunk.device, 0)
        upload, kernel = (took, 20e-6) if model.gap else (0, took)
        took += model.gap * (4 if is_shared else 1)  # a busy CPU leaves the host no core
        return chunk._replace(seconds=took, upload_seconds=upload, kernel_seconds=kernel)

    devices = Simulated(timed)
    chunks = Scheduler(WHOLE, dict.fromkeys(working, 2), len(models)).run(devices, cut)
    assert sum(chunk.size for chunk in chunks) == TOTAL
    devices.now += 300e-6 * (len(working) > 1)
    if unsettled or not auto.repeated(devices.now):
        auto.learn(chunks, None if unsettled else devices.now)
    return devices.now, chunks


def runs(count, *seconds, **keywords):
    models = Models(Model(f"device {index}", each) for index, each in enumerate(seconds))
    auto = auto_for(models, 2**30 if "contention" in keywords else 0)
    return auto, [simulate(auto, models, **keywords) for _ in range(count)]


@pytest.mark.parametrize("work_before", [lambda x: x, lambda x: x**3, lambda x: 1 - (1 - x) ** 3])
@pytest.mark.parametrize("seconds", [(0.1, 0.1), (0.05, 0.4), (3, 1, 2)])
def test_devices_end_together_wherever_the_work_lies(seconds, work_before):
    ideal = 1 / sum(1 / each for each in seconds)
    _, results = runs(20, *seconds, work_before=work_before)
    assert max(took for took, _ in results) < 1.35 * ideal
    assert results[-1][0] < 1.03 * ideal


def test_no_chunk_of_a_long_job_holds_a_device_for_long():
    for _, chunks in [*runs(3, 20, 5)[1], *runs(3, 20)[1]]:
        assert max(chunk.seconds for chunk in chunks) < 0.15


@pytest.mark.parametrize("fill", [2 * TOTAL, TOTAL, 3 * TOTAL // 4, TOTAL // 4, 1000 * GROUP])
def test_no_chunk_is_too_small_to_fill_its_device(fill):
    models = Models([Model("gpu", 0.5, "gpu", fill=fill)])
    auto = auto_for(models, 2**30)
    for _ in range(4):
        assert min(chunk.size for chunk in simulate(auto, models)[1]) >= min(fill, TOTAL)


@pytest.mark.parametrize(
    ("seconds", "contention", "reason"),
    [((9, 0.03), 1, "only 0.3%"), ((3e-4, 2e-4), 1, "too small"), ((0.05, 0.04), 2.1, "took")],
)
def test_a_device_that_does_not_help_is_dropped_with_the_reason(seconds, contention, reason):
    auto, _ = runs(20, *seconds, contention=contention)
    assert (auto.teams.chosen, auto.teams.is_trial) == ((1,), False)
    assert reason in auto.notes[0]


@pytest.mark.parametrize(
    ("seconds", "data_bytes", "rests"),
    [((0.03, 0.1), 2**31, True), ((0.03, 0.1), 2**20, False), ((0.3, 0.05), 2**31, False)],
)
def test_a_gpu_rests_while_it_is_pinned_only_if_staging_would_slow_a_faster_cpu(
    seconds, data_bytes, rests
):
    models = Models(map(Model, ["cpu", "gpu"], seconds))
    auto = auto_for(models, data_bytes)

    def devices_used(unsettled):
        return {chunk.device for chunk in simulate(auto, models, unsettled=unsettled)[1]}

    assert devices_used({1}) == {0, 1}
    assert [devices_used({1}) for _ in range(3)] == [{0} if rests else {0, 1}] * 3
    assert devices_used(()) == {0, 1}


@pytest.mark.parametrize("cpu", [0.002, 0.02, 0.05, 0.3, 20])
def test_no_run_with_a_rehearsed_cpu_is_slower_than_the_gpu_alone(cpu):
    models = Models([Model("cpu", cpu), Model("gpu", 0.04, "gpu")])
    auto = AutoJob(models, (1,), WHOLE, 2**30, 300e-6)
    simulate(auto, models)
    auto.admit({0: DeviceCost(cpu / 2, 20e-6)})  # a small sample flatters it
    seconds = [simulate(auto, models)[0] for _ in range(20)]
    assert max(seconds) < 1.2 * 0.04
    assert seconds[-1] < 1.05 / (1 / cpu + 1 / 0.04) + 300e-6


def test_a_cut_is_repeated_until_it_slows_down():
    def cut_of(models):
        return sorted(chunk[1:4] for chunk in simulate(auto, models)[1])

    auto, _ = runs(20, 0.05, 0.04)
    usual, slowed = (Models([Model("a", first), Model("b", 0.04)]) for first in (0.05, 0.08))
    assert cut_of(usual) == cut_of(usual) == cut_of(slowed) != cut_of(slowed)
    assert [simulate(auto, slowed)[0] for _ in range(12)][-1] < 1.05 / (1 / 0.08 + 1 / 0.04)


def test_one_unlucky_run_does_not_rule_a_device_out():
    teams = Teams(Models([Model("a", 0), Model("b", 0)]), (0, 1), 0)
    costs = Costs({0: DeviceCost(9e-4), 1: DeviceCost(2e-3)})
    seconds = {(0, 1): [1e-3] * 3, (0,): [3e-3, 2e-4, 2e-4]}
    teams.choose(Forecast(costs, 0))
    while teams.is_trial:
        teams.record(teams.chosen, seconds[teams.chosen].pop(0), is_settled=True)
        teams.choose(Forecast(costs, 0))
    assert teams.chosen == (0,)


@pytest.mark.parametrize(
    ("gpu", "later", "runs", "chosen"),
    [(22, 11, 7, (0, 1)), (22, 19, 5, (0,)), (12, 11, 2, (1,))],
    ids=["it wins", "it never settles", "it would slow the lead's runs"],
)
def test_a_team_is_not_judged_by_the_runs_that_find_its_cut(gpu, later, runs, chosen):
    teams = Teams(Models([Model("cpu", 0), Model("gpu", 0, "gpu")]), (1,), 0)
    forecast = Forecast(Costs({0: DeviceCost(0.013), 1: DeviceCost(0.016)}), 0)
    for team, ms in [((0,), 13), ((1,), gpu)] * 3:
        teams.record(team, ms / 1000, is_settled=True)
    times = [17, 24, 21, 18, later, later, later, later]
    teams.choose(forecast)
    while teams.is_trial:
        teams.record(teams.chosen, (ms := times.pop(0)) / 1000, is_settled=ms == 11)
        teams.choose(forecast)
    assert (teams.chosen, 8 - len(times)) == (chosen, runs)


def under_contention(factors):
    """The seconds of each run. A device alone takes 16 ms, and the two together 8 × the factor."""
    models = Models([Model("a", 0.016), Model("b", 0.016)])
    auto = auto_for(models, 2**30)
    return [simulate(auto, models, contention=factor)[0] for factor in factors]


def test_a_team_gives_way_in_a_slow_spell_and_comes_back_after_it():
    seconds = under_contention([1.5] * 20 + [3] * 8 + [1.5] * 20)
    assert seconds[27] == pytest.approx(0.016, rel=0.02)
    assert max(seconds[-12:]) < 0.0125


def test_a_team_that_stays_slow_is_tried_ever_more_seldom():
    seconds = under_contention([1.5] * 20 + [3] * 1000)
    assert sum(each > 0.017 for each in seconds[:100]) <= 15
    assert 0 < sum(each > 0.017 for each in seconds[500:]) <= 3


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize(
    ("names", "stalled"), [*(("aa", run) for run in range(6)), *(("ab", run) for run in (1, 2, 5))]
)
def test_a_cpu_that_stalled_once_keeps_its_place(names, stalled, device):
    models = Models(Model(name, 0.003) for name in names)
    auto = auto_for(models)
    for run in range(20):
        seconds, _ = simulate(auto, models, stalls={device: 0.02 * (run == stalled)})
        assert seconds < 0.0022 or run == stalled


def test_a_cpu_that_is_always_far_slower_than_its_twin_is_dropped():
    models = Models([Model("a", 30), Model("a", 0.03)])
    auto = auto_for(models)
    for _ in range(4):
        _, chunks = simulate(auto, models)
    assert {chunk.device for chunk in chunks} == {1}


def test_a_gpu_that_speeds_up_is_believed_at_once():
    staged, pinned = (Models([Model("cpu", 0.03), Model("gpu", s, "gpu")]) for s in (0.2, 0.04))
    auto = auto_for(staged)
    simulate(auto, staged)
    simulate(auto, pinned)
    assert auto.known[1].seconds < 0.05


def test_a_gpu_that_stalled_once_is_timed_again_with_chunks_that_suit_it():
    cpu = Model("cpu", 0.013)
    auto = auto_for(stalled := Models([cpu, Model("gpu", 5, "gpu")]))
    simulate(auto, stalled)
    assert not auto.is_settled
    recovered = Models([cpu, Model("gpu", 0.002, "gpu")])
    seconds = [simulate(auto, recovered)[0] for _ in range(25)]
    assert auto.is_settled
    assert seconds[-1] < 1.02 * 0.002


@pytest.mark.parametrize("gap", [2e-4, 6e-4, 1.5e-3])
@pytest.mark.parametrize("cpu", [0.008, 0.017, 0.1])
def test_a_gpu_whose_chunks_each_wait_for_the_host_ends_up_alone_with_one_chunk(cpu, gap):
    models = Models([Model("cpu", cpu), Model("gpu", 7e-4, "gpu", gap)])
    auto = auto_for(models, 2**25)
    for _ in range(20):
        _, chunks = simulate(auto, models)
    assert [chunk.device for chunk in chunks] == [1]


def test_a_chain_s_partition_follows_a_slowdown_only_once_it_is_repeated():
    balancer = Balancer(lab.devices("cpu/2"), (0, 1), [64], 0)
    balancer.begin(0, 0)

    def first_share_after(*seconds):
        halves = [Chunk(d, d, 32 * d, 32, kernel_seconds=s) for d, s in enumerate(seconds)]
        balancer.learn([halves], [Traffic()], range(1, 1000), 0, 0)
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
    job = unseen_spin_job(2**16, 200)
    first, second = (lab.run(job, devices="cpu").chunks["size"] for _ in range(2))
    assert second[0] > 8 * first[0]


def test_a_wait_for_the_host_does_not_pass_for_a_costly_part_of_the_range():
    probe = Chunk(0, 0, 0, 256, seconds=1e-3, kernel_seconds=1e-6)
    rest = Chunk(1, 0, 256, TOTAL - 256, seconds=3e-3, kernel_seconds=3e-3)
    costs = Costs({}).updated([probe, rest], TOTAL)
    assert costs.profile.work_in(0, 256, TOTAL) < 1e-3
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
