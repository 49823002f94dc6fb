"""What is inferred of random kernels, against what each work-group does on a real runtime."""

from random import Random

import numpy as np
import pytest
from jobs import plain_launch
from random_kernels import Writer

import lab
from lab.binding.counting import count_operations
from lab.engine.run import prepare
from lab.records.boxes import Box

pytestmark = pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")
N, ARRAYS = 600, 10
ACCESSES = {
    "writes": "#define AT(x, index) x[index] = 1\n",
    "reads": "#define AT(x, index) { volatile int seen = x[index]; }\n",
}
# Each group has a row, whose last element says that it went outside the array.
RECORDING = """
#define AT(x, index) { long at = index; x[get_group_id(AXIS) * (N + 1) + (at < 0 || at >= N ? N : at)] = 1; }
"""  # noqa: E501
RANGES = [((48,), (4,)), ((40,), (1,)), ((64,), (16,)), ((12, 10), (3, 2)), ((16, 8), (4, 1))]


def elements(boxes):
    inside = np.zeros(N, bool)
    for start, end, *_ in (row for box in boxes for row in Box(*box).spans()):
        inside[max(start, 0) // 4 : max(-(-end // 4), 0)] = True
    return inside


def check(seed, kind):
    """Returns how many arrays were found to be sliced, and how many to have a certain access."""
    random = Random(seed)
    size, local = random.choice(RANGES)
    axis = random.randrange(len(size))
    groups = size[axis] // local[axis]
    body = f"#define N {N}\n#define AXIS {axis}\n{Writer(random, len(size)).kernel(ARRAYS)}"
    data = np.array([random.randrange(N) for _ in range(16)], np.int32)
    rest = [data, *np.array([size[0] - random.randrange(4), random.randrange(1, 9), 16], np.int32)]
    rows = list(np.zeros((ARRAYS, groups, N + 1), np.int32))
    # PoCL aborts on some such control flow, so another driver is preferred.
    device = min(lab.devices(), key=lambda device: device.driver == "PoCL")
    records = plain_launch(RECORDING + body, size, local, rows + rest, device)

    arrays = list(np.zeros((ARRAYS, N), np.int32))
    job = lab.Job(lab.Kernel(ACCESSES[kind] + body), size, arrays + rest, local, axis)
    binding = prepare(job, lab.Plan(devices=device))
    assert not binding.unreadable
    sliced = certain = 0
    counts = count_operations(binding)
    for usage, record, line in zip(binding.usages, records, body.splitlines()[-ARRAYS - 1 : -1]):  # noqa: B905
        hit, footprint = record[:, :N] > 0, usage.footprint
        for first, end in [(0, groups), (1, groups - 1), *((g, g + 1) for g in range(groups))]:
            real = hit[first:end].any(axis=0)
            patterns = getattr(footprint, kind)
            may = elements(box for each in patterns for box in each.boxes(first, end))
            must = elements(part for _, sure in footprint.sure(first, end) for part in sure.parts)
            assert not (real & ~may).any(), f"groups {first} to {end} touch more: {line}"
            assert not (must & ~real).any(), f"groups {first} to {end} touch less: {line}"
        assert record[:, N].any() or not footprint.overruns, line
        counted = (counts.written if kind == "writes" else counts.read)[usage.argument.name]
        assert counted >= 4 * hit.any(axis=0).sum(), line
        if usage.is_sliced:
            own = [
                elements(box for each in usage.writes for box in each.boxes(g, g + 1))
                for g in range(groups)
            ]
            assert np.sum(own, axis=0).max() <= 1, line
        sliced += usage.is_sliced and hit.any()
        certain += bool(footprint.sure(0, groups))
    return sliced, certain


@pytest.mark.parametrize(("first_seed", "kind"), [(0, "writes"), (15, "writes"), (30, "reads")])
def test_every_access_lies_in_its_inferred_range_and_every_certain_one_happens(first_seed, kind):
    seeds = range(first_seed, first_seed + 15)
    sliced, certain = np.sum([check(seed, kind) for seed in seeds], axis=0)
    assert sliced >= 5  # or "anywhere" would pass
    assert certain >= 30
