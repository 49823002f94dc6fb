import ctypes
import functools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from pyopencl import CommandQueue, enqueue_nd_range_kernel
from pyopencl import CommandQueue as Queue
from pyopencl import enqueue_nd_range_kernel as launch

import lab
from lab.capture import patching, session
from lab.charts.frames import frame
from lab.devices import loader

pytestmark = [
    pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning"),
    pytest.mark.usefixtures("recorder"),
]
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


def test_every_kind_of_command_is_recorded_on_each_device(pair, recorder, tmp_path):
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
    wait = "clWaitForEvents" if recorder == "layer" else "event.wait"
    assert {("build", "twice"), ("work", "think"), ("wait", wait)} <= set(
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


def test_an_empty_capture_and_misuse(recorder):
    with lab.capture() as captured:
        with pytest.raises(lab.LabError, match="still running"):
            _ = captured.timeline
        with pytest.raises(lab.LabError, match="already running"), lab.capture():
            pass
    assert "no device command" in repr(captured.timeline)
    assert ("import lab before" in repr(captured.timeline)) == (recorder == "python")
    assert captured.timeline.explain() == []
    assert captured.timeline.figure()


SCRIPT = f"""
import sys, numpy as np, pyopencl as cl
queue = cl.CommandQueue(context := cl.Context(cl.get_platforms()[0].get_devices()[:1]))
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


def splitlab_capture(folder, *words, **variables):
    hidden = ("POCL_AFFINITY", "CUDA_DEVICE_MAX_CONNECTIONS")
    own = {name: value for name, value in os.environ.items() if name not in hidden} | variables
    command = [sys.executable, "-m", "lab", "capture", *words]
    return subprocess.run(command, cwd=folder, env=own, capture_output=True, encoding="utf-8")


def test_a_module_runs_in_its_own_environment_and_fails_with_its_own_traceback(tmp_path):
    ending = """
import os, threading, time
print(sys.argv[1:], os.environ.get("POCL_AFFINITY"), os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS"))
threading.Timer(0.2, cl.enqueue_fill_buffer, [queue, memory, np.int32(1), 0, 64]).start()
os.chdir("/")
cl.Buffer(queue.context, 0, 0)
"""
    (tmp_path / "solver.py").write_text(SCRIPT + ending)
    words = "--jobs", "out", "-m", "solver", "-m", "3", "--", "--plot"
    child = splitlab_capture(tmp_path, *words, CUDA_DEVICE_MAX_CONNECTIONS="4")
    assert child.returncode == 1
    assert child.stdout.startswith("['-m', '3', '--plot'] None 4\n")
    frames = [line for line in child.stderr.splitlines() if line.startswith("  File")]
    assert len(frames) == 1
    assert 'solver.py", line 11' in frames[0]
    captured = lab.load(tmp_path / "out")
    assert commands(captured.timeline).kind.tolist() == ["kernel", "fill"]
    assert captured.job("twice").global_size == (4,)


@pytest.mark.parametrize(
    ("words", "message"),
    [(["nothing.py"], "no file"), (["-m", "nothing"], "-m needs"), (["true", "--plot"], "needs a")],
)
def test_the_command_refuses_what_it_cannot_run(tmp_path, words, message):
    assert message in splitlab_capture(tmp_path, *words).stderr


def test_the_cell_magic_sees_earlier_queues_and_keeps_the_cells_value():
    pytest.importorskip("IPython")
    cell = "%%lab kept\n\ncl.enqueue_fill_buffer(queue, memory, np.int32(1), 0, 64)\n6 * 7"
    script = f"""
from IPython import InteractiveShell
shell = InteractiveShell.instance()
def run(cell):
    outcome = shell.run_cell(cell, store_history=True)
    outcome.raise_error()
    return outcome.result
run("import lab")
run({SCRIPT!r})
assert run({cell!r}) == 42
assert shell.user_ns["kept"].spans.query("kind == 'fill'").place.tolist() == ["In[3]:3"]
assert run("%%lab\\nx = 1") is None
assert run("%%lab\\n6 * 7;  # quiet") is None
run("import numpy, pyopencl.array; ones = pyopencl.array.to_device(queue, numpy.ones(8, 'f4'))")
run("%%lab both --jobs\\nones + ones")
assert shell.user_ns["both"].job(shell.user_ns["both"].launches["name"][0]).args
assert "--jobs" in str(shell.run_cell("kept.job('axpbyz')").error_in_exec)
run("%%lab slow\\nimport time\\ntime.sleep(0.3)\\ncl.enqueue_copy(queue, memory, np.zeros(8))")
assert shell.user_ns["slow"].explain()[0].cause == "host"
assert run("cl.CommandQueue(queue.context).properties")
run("%lab_profiling off")
assert not run("cl.CommandQueue(queue.context).properties")
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert child.returncode == 0, child.stderr.decode()
    assert b"The cell took" in child.stdout


@pytest.mark.filterwarnings("error::pyopencl.CommandQueueUsedAfterExit")
def test_a_point_that_moves_through_zeros_is_not_unchanged_data():
    queue, x = kit()[0], np.zeros(2**18)
    memory = cl.Buffer(queue.context, 0, x.nbytes)
    for moves in True, False:
        with lab.capture() as captured:
            profiled = cl.CommandQueue(queue.context)
            for step in range(12):
                x[:] = 0
                x[1 + step * moves] = 1
                cl.enqueue_copy(profiled, memory, x)
        assert (commands(captured.timeline).content > 0).any() != moves


def test_a_struct_with_a_union_can_be_uploaded_and_passed():
    either = type(
        "Either", (ctypes.Union,), {"_fields_": [("i", ctypes.c_int), ("f", ctypes.c_float)]}
    )
    value = type("Value", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_int), ("u", either)]})(
        3
    )
    value.u.i, source = 4, "kernel void k(global int2 *x, int2 by) { *x += by; }"
    with lab.capture(jobs=True) as captured:
        queue, _, memory = kit()
        cl.enqueue_copy(queue, memory, value)
        cl.Program(queue.context, source).build().k(queue, (1,), None, memory, value).wait()
    lab.run(job := captured.job("k"), devices="cpu")
    assert job.args[0][:2].tolist() == [6, 8]


def test_a_capture_runs_without_the_lab_s_settings_for_pocl():
    script = (
        "import os, lab\nlab.run(lab.workload('reduce', 1024), devices='cpu')\n"
        "with lab.capture(): assert not [each for each in os.environ if each.startswith('POCL_')]"
    )
    own = {name: value for name, value in os.environ.items() if not name.startswith("POCL_")}
    subprocess.run([sys.executable, "-c", script], env=own, check=True)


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


def test_valid_code_means_the_same_under_a_capture():
    @functools.singledispatch
    def kind_of(value):
        return "other"

    real, x = cl.Buffer, np.asfortranarray(np.arange(1024, dtype=np.int32).reshape(16, 64))
    with lab.capture() as captured:

        class Named(cl.Buffer):
            def __init__(self, context, name):
                cl.Buffer.__init__(self, context, 0, size=4096)
                self.name = name

        kind_of.register(cl.Buffer, lambda _: "buffer")
        context = kit()[0].context
        queue, named = Queue(context, properties=np.uint64(2)), Named(context, "x")
        match named:
            case cl.Buffer(name=name):
                assert (name, kind_of(named), cl.Buffer) == ("x", "buffer", real)
        cl.enqueue_copy(queue, named, memoryview(x))
        kernel = cl.Program(context, TWICE).build().twice
        kernel.set_args(named)
        launch(Queue(context), kernel, np.array([8]), [np.int32(2)]).wait()
        cl.enqueue_copy(queue, back := bytearray(4096), named)
    assert np.frombuffer(back, np.int32)[:10].tolist() == [*range(0, 1024, 128), 512, 576]
    assert commands(captured.timeline).bytes.tolist() == [4096, 0, 4096]
    assert (captured.timeline.spans.kind == "alloc").sum() == 2


@pytest.mark.parametrize("moment", ["apply", "undo"])
def test_ctrl_c_as_a_capture_starts_or_ends_is_kept_and_harms_no_later_one(monkeypatch, moment):
    before, act = (cl.enqueue_nd_range_kernel, cl.Event.wait), getattr(patching.Patches, moment)

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        act(*args)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patches.setattr(patching.Patches, moment, interrupted)
        with lab.capture():
            pass
    assert (cl.enqueue_nd_range_kernel, cl.Event.wait) == before
    with lab.capture() as captured:
        queue, kernel, memory = kit()
        kernel(queue, (1,), None, memory)
    assert len(commands(captured.timeline)) == 1
    assert (cl.enqueue_nd_range_kernel, cl.Event.wait) == before


def test_ctrl_c_as_a_capture_reads_its_last_time_leaves_none_running(monkeypatch):
    with pytest.raises(KeyboardInterrupt), monkeypatch.context() as patches, lab.capture():
        patches.setattr(session, "perf_counter", lambda: signal.raise_signal(signal.SIGINT))
    with lab.capture() as captured:
        queue, kernel, memory = kit()
        kernel(queue, (1,), None, memory)
    assert len(commands(captured.timeline)) == 1


@pytest.mark.alone
def test_each_command_has_the_users_line_in_findings_and_in_its_bar():
    x = np.ones(2**22, np.float32)
    with lab.capture() as captured:
        queue = kit()[0]
        for _ in range(12):
            line = sys._getframe().f_lineno + 1
            array = cl.array.to_device(queue, x)
            array.fill(2)
    here, timeline = f"tests/test_capture.py:{line}", captured.timeline
    places = commands(timeline).groupby("kind").place.unique()
    assert places.map(list).to_dict()["upload"] == [here]
    assert here in next(each for each in timeline.explain() if each.cause == "reupload").text
    assert here in str(frame(timeline.trace, 0, timeline.wall, 900))


@pytest.mark.filterwarnings("ignore:Pre-build attribute")
def test_images_svm_compiles_and_links_are_recorded(device):
    x, flags = np.zeros((8, 8, 4), np.float32), cl.mem_flags
    with lab.capture() as captured:
        queue = kit([device])[0]
        context, form = queue.context, cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
        image = cl.create_image(context, flags.COPY_HOST_PTR, form, (8, 8), hostbuf=x)
        cl.enqueue_copy(queue, image, x, origin=(0, 0), region=(8, 2))
        cl.enqueue_copy(
            queue, cl.Buffer(context, 0, 1024), image, offset=0, origin=(0, 0), region=(4, 2)
        )
        cl.enqueue_copy(queue, x, image, origin=(0, 0), region=(8, 4))
        one, other = (cl.SVM(cl.csvm_empty(context, 256, np.float32)) for _ in range(2))
        for target, source in [(one, x), (other, one), (x, other)]:
            cl.enqueue_copy(queue, target, source)
        cl.link_program(context, [cl.Program(context, TWICE).compile()])
    own, spans = commands(captured.timeline), captured.timeline.spans
    assert list(zip(own.kind, own.bytes, strict=True))[1:] == [
        ("upload", 256), ("copy", 128), ("download", 512),
        ("upload", 1024), ("copy", 1024), ("download", 1024),
    ]  # fmt: skip
    assert spans.query("name == 'SVM'").bytes.tolist() == [1024, 1024]
    assert {"image with COPY_HOST_PTR", "compile a program", "link twice"} <= set(spans.name)


@pytest.mark.skipif(sys.platform != "linux", reason="that driver is for Linux")
def test_captured_code_is_shown_the_driver_that_pip_installed(monkeypatch, tmp_path):
    (tmp_path / "lib").mkdir()
    (library := tmp_path / "lib" / "libintelocl.so").touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    with lab.capture():
        assert str(library) in loader.registered().values()
    assert "OCL_ICD_VENDORS" not in os.environ


def test_a_notebook_shows_a_mistake_with_the_users_own_frames_alone():
    pytest.importorskip("IPython")
    script = """
from IPython import InteractiveShell
run = lambda cell: InteractiveShell.instance().run_cell(cell, store_history=True)
run("import lab\\njob = lab.workload('fill', 64)\\ndef policy(state):\\n    return 1 / 0")
run("lab.run(job, policy=policy)")
run("lab.run(lab.Job(lab.Kernel('kernel void k() { int x }'), 1, []))")
"""
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "In[2], line 1\n    lab.run(job, policy=policy)" in shown
    assert "In[1], line 4, in policy\n    return 1 / 0" in shown
    assert "expected ';'" in shown
    assert "lab/" not in shown
    assert len(shown.splitlines()) < 16
