"""Traces in the format of the OpenCL Intercept Layer."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lab


def meta(tid, name):
    return f'{{"ph":"M","name":"thread_name","pid":7,"tid":{tid},"args":{{"name":"{name}"}}}}'


def timed(tid, name, start, length, joined=None):
    args = "" if joined is None else f',"args":{{"id":{joined}}}'
    when = f'"ts":{start:.3f},"dur":{length:.3f}'
    return f'{{"ph":"X","pid":7,"tid":{tid},"name":"{name}",{when}{args}}}'


def file_of(*events):
    return (
        "[\n"
        + ",\n".join([*events, '{"ph":"M","name":"clintercept_eof","pid":7,"tid":0}'])
        + "\n]\n"
    )


GPU = "IOQ 0x55d0c0de.0.0 Some GPU (CL_DEVICE_TYPE_GPU)"
TEXT = file_of(
    '{"ph":"M","name":"process_name","pid":7,"tid":0,"args":{"name":"größe"}}',
    meta(7, "Host Thread 7"),
    meta("1.1", GPU),
    meta("2.1", "OOQ 0x55d0beef.0.0 Some GPU (CL_DEVICE_TYPE_GPU)"),
    meta("10.1", "IOQ 0x55d0f00d.1.0 Some CPU (CL_DEVICE_TYPE_CPU)"),
    timed(7, "clBuildProgram", 1000, 50_000),
    timed(7, "clEnqueueWriteBuffer", 51_000, 10, 0),
    timed(7, "clEnqueueNDRangeKernel( scale )", 51_100, 10, 1),
    timed(7, "clFinish", 51_200, 9800),
    timed("1.1", "clEnqueueWriteBuffer( 4096 bytes )", 52_000, 1000, 0),
    timed("1.1", "clEnqueueMarker", 53_000, 0, 9),
    timed("2.1", "scale", 53_000, 8000, 1),
    timed("10.1", "scale", 53_000, 8000, 2),
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "clintercept_trace.json"

    def from_bytes(data):
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return lab.load(path)

    return from_bytes


def test_queues_devices_and_calls(load):
    timeline = load(TEXT)
    assert [(d.label, d.name) for d in timeline.devices] == [
        ("gpu", "Some GPU"),
        ("cpu", "Some CPU"),
    ]
    assert timeline.wall == pytest.approx(0.06)
    on_gpu = timeline.spans.query("device == 0")
    assert on_gpu[["lane", "kind", "bytes"]].values.tolist() == [
        ["queue 1", "upload", 4096],
        ["queue 2", "kernel", 0],
    ]
    assert on_gpu.queued.tolist() == pytest.approx([0.05, 0.0501])
    startup = timeline.explain()[-1]
    assert (startup.cause, startup.seconds) == ("build", pytest.approx(0.05))
    assert "größe took 60 ms" in repr(timeline)


@pytest.mark.parametrize("tid", ["-1", '"scale"'])
def test_older_and_per_kernel_lanes(load, tid):
    timeline = load(file_of(meta(-1, GPU), timed(tid, "scale", 5, 10, 0)))
    assert (timeline.devices[0].name, timeline.spans.kind.tolist()) == ("Some GPU", ["kernel"])


def test_stages_are_one_command_and_queue_10_is_not_queue_1(load):
    stages = [("Queued", 0, 2), ("Submitted", 2, 3), ("Execution", 5, 4)]
    events = [timed("3.10", f"scale ({stage})", *when, 0) for stage, *when in stages]
    timeline = load(file_of(meta("1.1", "IOQ 0x1000.0.1 Other"), meta("10.1", GPU), *events))
    (row,) = timeline.spans[["queued", "submit", "start", "end"]].values * 1e6
    assert (timeline.devices[0].name, row.tolist()) == ("Some GPU", pytest.approx([0, 2, 5, 9]))


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: gzip.compress(text.encode())[:-12],
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16")[:-41],
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: json.dumps(json.loads(text), indent=2),
        lambda text: json.dumps({"traceEvents": json.loads(text)}),
        lambda text: text[: text.rindex("{")],
    ],
)
def test_the_same_however_it_was_saved(load, resave):
    expected = load(TEXT).spans
    assert load(resave(TEXT)).spans.equals(expected)


@given(st.integers(0, len(TEXT) - 3))
def test_a_file_cut_anywhere_gives_what_it_holds_or_a_reason(load, length):
    if length <= TEXT.index("}}", TEXT.index("4096 bytes")) + 1:
        with pytest.raises(lab.LabError):
            load(TEXT[:length])
    else:
        assert load(TEXT[:length]).notes == ("the file was cut short",)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "not complete JSON"),
        ("time,kernel\n1,2", "not complete JSON"),
        ("[]", "no OpenCL device commands"),
        (file_of(timed(7, "clFinish", 1, 1)), "CLI_ChromePerformanceTiming"),
        (file_of(timed('"main"', "paint", 1, 1)), "no OpenCL device commands"),
        (TEXT.replace('"ts":1000.000', '"ts":oops'), "line 7"),
        (TEXT.replace('"ts":1000.000', '"when":1'), "'ts' is missing"),
        (TEXT.replace('"ts":1000.000', '"ts":NaN'), "usable times"),
        (TEXT + TEXT, "Extra data"),
        (b"\x1f\x8bnot gzip at all", "damaged gzip"),
    ],
)
def test_anything_else_is_refused_with_its_cause(load, data, cause):
    with pytest.raises(lab.LabError, match=cause):
        load(data)


def test_a_wrapped_duration_is_flagged(load):
    timeline = load(TEXT.replace('"dur":1000.000', '"dur":18446744073709551.000'))
    assert (timeline.wall, (~timeline.spans.valid).sum()) == (pytest.approx(0.06), 1)


def test_the_command(tmp_path):
    (tmp_path / "t.json").write_text(TEXT, encoding="utf-8")
    command = [sys.executable, "-m", "lab", "explain", "t.json", "--plot", "g.png"]
    assert b"Paid once: build" in subprocess.run(command, cwd=tmp_path, capture_output=True).stdout
    assert (tmp_path / "g.png").read_bytes().startswith(b"\x89PNG")


TRACES = Path(__file__).parent / "traces"


def real_text(name):
    return gzip.decompress((TRACES / f"{name}.json.gz").read_bytes()).decode()


@pytest.mark.parametrize(
    ("name", "devices", "uploads", "kernels", "downloads", "waits"),
    [
        ("batches_bytes", 1, 50, 50, 50, 100),
        ("batches_default", 1, 50, 50, 50, 100),
        ("crash_default", 1, 0, 200, 0, 200),
        ("roundtrip_bytes", 1, 100, 100, 100, 201),
        ("roundtrip_default", 1, 100, 100, 100, 201),
        ("roundtrip_deviceonly", 1, 100, 100, 100, 0),
        ("serial_default", 2, 2, 10, 2, 14),
        ("serial_perkernel", 1, 2, 10, 2, 14),
        ("serial_stages", 2, 2, 10, 2, 14),
        ("zoo_default", 1, 2, 2, 1, 7),
    ],
)
def test_real_traces_hold_what_their_programs_did(
    name, devices, uploads, kernels, downloads, waits
):
    timeline = lab.load(TRACES / f"{name}.json.gz")
    counts = timeline.spans.kind.value_counts().reindex(["upload", "kernel", "download", "wait"])
    assert len(timeline.devices) == devices
    assert counts.fillna(0).tolist() == [uploads, kernels, downloads, waits]


def test_only_a_blocking_call_is_a_wait():
    zoo, maps = (lab.load(TRACES / f"{name}_default.json.gz").spans for name in ("zoo", "maps"))
    waits = set(zoo.name[zoo.kind == "wait"])
    assert "clEnqueueWriteBuffer" not in waits
    assert {"clEnqueueSVMMemcpy( blocking )", "clEnqueueMapBuffer( RW; blocking )"} <= waits
    assert (maps.kind == "kernel").sum() == 3


def test_a_program_that_only_polls_is_told_to_wait_and_not_to_set_a_variable():
    with pytest.raises(lab.LabError, match="only at a blocking call") as refusal:
        lab.load(TRACES / "nowait_default.json.gz")
    assert "CLI_" not in str(refusal.value)


@pytest.mark.parametrize(
    ("other_device", "devices"), [("Some GPU", 2), ("cpu-skylake-avx512-AMD EPYC", 1)]
)
def test_two_processes_keep_their_own_queues_devices_and_clocks(load, other_device, devices):
    first = real_text("zoo_default")
    second = first.replace("19619", "20000").replace("cpu-skylake-avx512-AMD EPYC", other_device)
    second = second.replace('"start_time":612379512', '"start_time":613379512')
    timeline = load(json.dumps(json.loads(first) + json.loads(second)))
    one, other = (own for _, own in timeline.spans.query("device >= 0").groupby("lane"))
    assert len(timeline.devices) == devices
    assert (one.lane.iloc[0], other.lane.iloc[0]) == (
        "process 19619 queue 1",
        "process 20000 queue 1",
    )
    assert other.queued.tolist() == pytest.approx((one.queued + 1).tolist())


def test_commands_that_all_last_a_nanosecond_get_no_verdict(tmp_path):
    launches = [timed("1.1", "scale", 1000 * n, 0.001, n) for n in range(1, 30)]
    (path := tmp_path / "trace.json").write_text(file_of(meta("1.1", GPU), *launches))
    assert "Unknown" in repr(lab.load(path))
    assert not lab.load(path).explain()
