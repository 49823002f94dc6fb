import subprocess
import sys
import threading
import time

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from pyopencl import CommandQueue, enqueue_nd_range_kernel

import lab

pytestmark = pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")
CONTEXTS = []  # Intel forgets a context that only its queues refer to
TWICE = "kernel void twice(global int *x) { x[get_global_id(0)] *= 2; }"


def kit(device="cpu", **keywords):
    handle = lab.devices(device)[0].handle
    context = cl.Context([handle])
    CONTEXTS.append(context)
    kernel = cl.Program(context, TWICE).build(cache_dir=False).twice
    return cl.CommandQueue(context, handle, **keywords), kernel, cl.Buffer(context, 0, 4096)


def commands(timeline):
    return timeline.spans.query("device >= 0")


def test_every_kind_of_command_is_recorded_on_each_device(pair, tmp_path):
    x = np.zeros(1024, np.int32)
    with lab.capture() as captured:
        for device in lab.devices(pair):
            queue, kernel, memory = kit([device])
            other = cl.Buffer(queue.context, 0, 4096)
            with lab.span("think"):
                x[:] = 3
            cl.enqueue_fill_buffer(queue, other, np.int32(1), 0, 4096)
            cl.enqueue_copy(queue, memory, x)
            kernel(queue, x.shape, None, memory).wait()
            cl.enqueue_copy(queue, other, memory)
            mapped, _ = cl.enqueue_map_buffer(queue, other, cl.map_flags.READ, 0, 8, np.int32)
            mapped.base.release(queue)
            cl.enqueue_copy(queue, x, other)
            assert (x == 6).all()
    timeline = captured.timeline
    for _, own in commands(timeline).groupby("device"):
        assert own.kind.tolist() == ["fill", "upload", "kernel", "copy", "map", "map", "download"]
        assert own.bytes.tolist() == [4096, 4096, 0, 4096, 32, 0, 4096]
    host = timeline.spans.query("device < 0")
    assert {("build", "twice"), ("work", "think"), ("wait", "event.wait")} <= set(
        zip(host.kind, host.name, strict=True)
    )
    assert len(timeline.devices) == 2
    assert np.allclose(timeline.breakdown().sum(axis=1), timeline.wall)
    timeline.save(tmp_path / "t.json")
    assert lab.load(tmp_path / "t.json").spans.equals(timeline.spans)
    assert timeline.figure()


def test_arrays_threads_and_names_imported_beforehand():
    def work():
        queue, kernel, memory = kit()
        kernel.set_args(memory)
        queue = CommandQueue(queue.context)
        for _ in range(1000):
            enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
        queue.finish()

    with lab.capture() as captured:
        threads = [threading.Thread(target=work) for _ in range(2)]
        for thread in threads:
            thread.start()
        queue = kit()[0]
        assert isinstance(queue, cl.CommandQueue)
        assert ((cl.array.to_device(queue, np.ones(8, np.float32)) + 1).get() == 2).all()
        for thread in threads:
            thread.join()
    own = commands(captured.timeline)
    assert sorted(own.groupby("lane").size()) == [3, 1000, 1000]
    assert own.valid.all()


def test_an_older_queue_needs_profiling_and_is_told_so():
    old, profiled = kit(), kit(properties=cl.command_queue_properties.PROFILING_ENABLE)
    with pytest.warns(UserWarning, match="PROFILING_ENABLE"), lab.capture() as captured:  # noqa: PT031
        for queue, kernel, memory in (old, profiled):
            kernel(queue, (1,), None, memory)
    assert len(commands(captured.timeline)) == 1
    assert "PROFILING_ENABLE" in repr(captured.timeline)


def test_pyopencl_is_restored_after_an_exception():
    def state():
        owners = [cl, cl._cl, cl.Event, cl.CommandQueue, cl.Program, sys.modules[__name__]]
        return [dict(vars(owner)) for owner in owners]

    kit()
    before = state()
    with pytest.raises(ZeroDivisionError), lab.capture() as captured:
        kit()[1].num_args / 0
    assert state() == before
    assert "build" in set(captured.timeline.spans.kind)
    assert not kit()[0].properties


def test_nothing_blocks_that_did_not_and_what_blocked_still_does():
    x = np.zeros(1024, np.int32)
    with lab.capture() as captured:
        queue, kernel, memory = kit()
        gate = cl.UserEvent(queue.context)
        cl.enqueue_fill_buffer(queue, memory, np.int32(4), 0, 4096, wait_for=[gate])
        for _ in range(70_000):  # more events than are held until the end
            kernel(queue, (1,), None, memory)
        other_queue, _, other_memory = kit()
        cl.enqueue_fill_buffer(other_queue, other_memory, np.int32(7), 0, 4096)
        cl.enqueue_copy(other_queue, x, other_memory, is_blocking=False)  # dropped, so awaited
        assert (x == 7).all()
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert commands(captured.timeline).valid.sum() == 70_003


def test_a_compile_hidden_before_a_launch_is_found():
    source = TWICE.replace("2;", f"{time.time_ns() % 10**9};")  # new to the driver's cache
    queue, _, memory = kit(properties=cl.command_queue_properties.PROFILING_ENABLE)
    kernel = cl.Program(queue.context, source).build().twice
    with lab.capture() as captured:
        kernel(queue, (1,), None, memory).wait()
    assert captured.timeline.explain()[0].cause == "build"


def test_an_empty_capture_and_misuse():
    with lab.capture() as captured:
        with pytest.raises(lab.LabError, match="still running"):
            _ = captured.timeline
        with pytest.raises(lab.LabError, match="already running"), lab.capture():
            pass
    assert "no device command" in repr(captured.timeline)
    assert captured.timeline.explain() == []
    assert captured.timeline.figure()


SCRIPT = f"""
import sys, numpy as np, pyopencl as cl
queue = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
memory = cl.Buffer(queue.context, 0, 64)
cl.Program(queue.context, "{TWICE}").build().twice(queue, (4,), None, memory)
"""


def test_the_command_keeps_the_timeline_of_a_script_that_fails(tmp_path):
    (tmp_path / "my script.py").write_text(SCRIPT + "sys.exit(int(sys.argv[2]))")
    command = ["capture", "my script.py", "--status", "3", "--trace", "t.json"]
    child = subprocess.run(
        [sys.executable, "-m", "lab", *command], cwd=tmp_path, capture_output=True
    )
    assert child.returncode == 3
    assert commands(lab.load(tmp_path / "t.json")).name.tolist() == ["twice"]


def test_the_cell_magic():
    pytest.importorskip("IPython")
    script = f"""
from IPython import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("import lab")
shell.run_cell({"%%lab kept" + SCRIPT!r}).raise_error()
assert "twice" in set(shell.user_ns["kept"].spans.name) and "queue" in shell.user_ns
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"The cell took" in child.stdout


@pytest.mark.filterwarnings("error::pyopencl.CommandQueueUsedAfterExit")
def test_a_queue_may_end_with_its_own_with():
    with lab.capture() as captured:
        queue, kernel, memory = kit()
        with queue:
            kernel(queue, (1024,), None, memory)
    assert commands(captured.timeline).name.tolist() == ["twice"]


def test_launches_that_alternate_keep_their_queues_and_names():
    with lab.capture() as captured:
        queue, twice, memory = kit()
        other = cl.CommandQueue(queue.context)
        idle = cl.Program(queue.context, "kernel void idle(global int *x) {}").build().idle
        for where, kernel in [(queue, twice), (queue, idle), (other, idle), (other, idle)]:
            kernel(where, (1024,), None, memory).wait()
    assert commands(captured.timeline)[["lane", "name"]].values.tolist() == [
        ["queue 1", "twice"],
        ["queue 1", "idle"],
        ["queue 2", "idle"],
        ["queue 2", "idle"],
    ]
