"""Sizes past a device's, past 32 bits and past the lab's own; and input that is nonsense."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import add_job, cramped, job_of, moved, plain_launch

import lab
from lab.compiler import rewriting
from lab.records import jsonfile

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("transfer", ["auto", "copy", "staged"])
@pytest.mark.parametrize("plan", [{}, {"share": 0.3}, {"chunks": 2, "drive": "callbacks"}])
def test_rows_stream_through_windows(pair, plan, transfer):
    devices = cramped(pair, max_allocation=2**16)
    job, a, expected = add_job(100_003)
    start = a.copy()
    for _ in range(6):
        a[:] = start
        run = lab.run(job, devices=devices, transfer=transfer, **plan)
        assert np.array_equal(a, expected)
        assert run.spans.query("device >= 0").bytes.max() <= 2**16
    if transfer == "copy":
        assert moved(run, "upload") == 2 * a.nbytes


@pytest.mark.parametrize("name", ["blur", "reduce", "histogram"])
def test_windows_with_halos_local_memory_and_a_merge(pair, name):
    lab.verify(lab.workload(name, 200_000), devices=cramped(pair, max_allocation=2**16))


def test_arrays_that_fit_one_by_one_but_not_together_stream_too():
    job, a, expected = add_job(100_000)
    run = lab.run(job, devices=cramped("cpu", memory=600_000), chunks=1, transfer="copy")
    assert np.array_equal(a, expected)
    assert len(run.chunks) > 2


def test_a_driver_s_real_limit():
    script = """
import lab
device = lab.devices("pocl")[0]
job = lab.workload("fill", device.max_allocation // 4 + 1000)
for transfer in ("auto", "copy"):
    job.args[0].array[:] = 0
    lab.run(job, devices="cpu/2", transfer=transfer)
    assert (job.args[0].array == 128).all()
x = job.args[0].array
lab.run(lab.Job(job.kernel, job.global_size, [x, 1]), devices=device)
assert (x == 1).all()
scatter = lab.Kernel("kernel void k(global int *x) { x[x[get_global_id(0)]] = 1; }")
lab.run(lab.Job(scatter, job.global_size, [x]), devices=device)
"""
    environment = os.environ | {"POCL_MEMORY_LIMIT": "1"}
    child = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    # An older PoCL limits one array to less than its whole memory.
    assert re.search(r"line 13,.*(must be whole take 1 GiB|in one array)", child.stderr, re.S)


def test_a_range_past_two_to_the_32(pair):
    source = """kernel void k(global ulong *x) {
        if (get_global_id(0) % (1 << 28) == 0 || get_global_id(0) == get_global_size(0) - 1)
            x[(get_global_id(0) + (1 << 28) - 1) >> 28] = get_group_id(0) * get_local_size(0);
    }"""
    x, n = np.zeros(18, np.uint64), 2**32 + 2**20
    run = lab.run(job_of(source, n, [x], local_size=256), devices=pair, share=0.51)
    assert x.tolist() == [*range(0, n, 2**28), n - 256]
    assert run.chunks["size"].sum() == n


@pytest.mark.parametrize(
    ("size", "local", "asked"),
    [
        ((1003,), None, "0"),
        ((1200,), (12,), "get_group_id(d) * 3 + get_num_groups(d) * 5 + get_local_id(d) * 7"),
        ((300, 6), (6, 2), "get_group_id(d) * 3 + get_global_size(d) * 5 + get_global_offset(d)"),
    ],
)
def test_a_shortened_range_looks_like_the_whole(pair, size, local, asked, monkeypatch):
    monkeypatch.setattr(rewriting, "LONG", 128)
    monkeypatch.setattr(rewriting, "_LOW_BITS", 4)
    step = f"sum = sum * 31 + get_global_id(d) + {asked};"
    steps = "".join(step.replace("(d)", f"({dimension})") for dimension in range(3))
    source = f"""kernel void k(global uint *x) {{
        uint sum = get_work_dim();
        {steps}
        x[get_global_id(1) * {size[0]} + get_global_id(0)] += sum;
    }}"""
    x = np.zeros(np.prod(size), np.uint32)
    (expected,) = plain_launch(source, size, local, [x], lab.devices("cpu")[0])
    run = lab.run(job_of(source, size, [x], local_size=local, axis=0), devices=pair, share=0.5)
    assert np.array_equal(x, expected)
    assert (run.spans.kind == "kernel").sum() > 4


@pytest.mark.parametrize(
    ("driver", "cure"), [("intel", "LLVM_OPTIONS"), ("nvidia", "the first of")]
)
def test_a_long_range_that_a_driver_would_get_wrong_is_refused(driver, cure):
    job = job_of("kernel void k(global int *x) {}", (1, 2**31), [np.zeros(1, np.int32)])
    devices = [device for device in lab.devices() if device.driver.lower() == driver]
    if not devices:
        pytest.skip(f"this machine has no {driver}")
    with pytest.raises(lab.LabError, match=cure):
        lab.run(job, devices=devices[0])
    with pytest.raises(lab.LabError, match=cure):
        lab.verify(replace(job, global_size=2**31), devices=devices[0])


def test_the_lab_s_own_limits(tmp_path, monkeypatch):
    with pytest.raises(lab.LabError, match="limit of 1,000,000"):
        lab.run(add_job()[0], chunks=10**9)
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(jsonfile.LARGEST_BYTES + 1)
    with pytest.raises(lab.LabError, match="over 2 GiB"):
        lab.load(tmp_path / "huge.json")


@given(
    st.lists(st.sampled_from([*"+/*- 012²٣", "cpu", "gpu", "pair", "all", "9" * 5000])).map("".join)
    | st.text()
)
def test_any_text_is_a_selector_and_a_size_or_is_refused(text):
    with suppress(lab.LabError):
        assert len(lab.devices(text)) > 0
    with suppress(lab.LabError):
        assert lab.parse_size(text) > 0


@pytest.mark.parametrize("version", [1, 2, 3])
@settings(max_examples=60)
@given(st.data(), st.sampled_from([None, -1, 0, 1e400, "x", [], {}, [[]], 10**30]))
def test_a_trace_with_any_value_changed_reads_or_is_refused(tmp_path_factory, version, data, value):
    holder = document = json.loads((FIXTURES / f"timeline-v{version}.json").read_text())
    while True:
        key = data.draw(
            st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder)))
        )
        if (
            not isinstance(holder[key], dict | list)
            or not holder[key]
            or not data.draw(st.integers(0, 5))
        ):
            break
        holder = holder[key]
    holder[key] = value
    (path := tmp_path_factory.getbasetemp() / "changed.json").write_text(json.dumps(document))
    with suppress(lab.LabError):
        timeline = lab.load(path)
        assert repr(timeline) + repr(timeline.explain())


def test_what_format_version_1_stored_still_opens():
    timeline = lab.load(FIXTURES / "timeline-v1.json")
    assert timeline.chunks[["device", "size"]].values.tolist() == [[0, 1024], [1, 3072]]
    assert (moved(timeline, "upload"), timeline.plan["share"]) == (32768, 0.25)
    assert timeline.waits.empty
    sweep = lab.load(FIXTURES / "sweep-v1.jsonl")
    assert sorted(sweep.table[["share", "status", "runs"]].values.tolist()) == [
        [0.25, "ok", 3],
        [7, "error", 0],
    ]
    assert sweep.timeline(share=0.25).chunks["size"].tolist() == [1024, 3072]


def test_what_format_version_3_stored_still_opens():
    timeline = lab.load(FIXTURES / "timeline-v3.json")
    sizes = timeline.kernels.set_index("name")[["calls", "global_size", "local_size"]]
    assert sizes.T.to_dict("list") == {"twice": [3, (4096,), (64,)], "next": [3, (4096,), None]}
    assert (set(timeline.trace.elementwise), timeline.trace.is_window) == ({"twice", "next"}, True)
    (content,) = set(timeline.spans.query("kind == 'upload'").content)
    assert (content > 0, timeline.devices[0].compute_units) == (True, 2)


def test_what_format_version_2_stored_still_opens():
    timeline = lab.load(FIXTURES / "timeline-v2.json")
    steps = timeline.chunks.groupby(["repetition", "job"])["size"].sum()
    assert steps.to_dict() == {(0, 0): 16, (0, 1): 16}
    kinds, waits = timeline.spans.kind, timeline.waits.query("via == 'event'")
    assert ("copy", "kernel") in zip(kinds[waits.span], kinds[waits.after], strict=True)


def test_version_4_keeps_each_commands_place():
    spans = lab.load(FIXTURES / "timeline-v4.json").spans
    assert spans.place[spans.kind == "fill"].tolist() == ["mixing.py:14"]
