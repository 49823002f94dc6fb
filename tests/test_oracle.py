"""A replay is held against what the captured program's own launches gave."""

import json

import numpy as np
import pyopencl as cl
import pytest
from test_captured_jobs import FIXTURES, MIX, buffer_of, queue_on

import lab

pytestmark = pytest.mark.filterwarnings(
    "ignore::pyopencl.CompilerWarning", "ignore:Pre-build attribute"
)
OWN = "the program's own result"
X = np.arange(256, dtype=np.int32)
SET = "kernel void k(global int *x) { x[get_global_id(0)] = VALUE; }"


def launched(queue, kernel):
    """What the kernel leaves in the first element of a new buffer."""
    kernel(queue, X.shape, None, memory := buffer_of(queue.context, X))
    cl.enqueue_copy(queue, x := X.copy(), memory)
    return x[0]


def replayed(captured):
    """The same of each launch as a job, which must also verify."""
    values = []
    for launch in captured.launches.itertuples():
        job = captured.job(launch.name, launch.call)
        assert OWN in repr(lab.verify(job, devices="pair"))
        lab.run(job, devices="pair", share=0.5)
        values.append(job.args[0][0])
    return values


def three_launches(**keywords):
    context, queue = queue_on()
    with lab.capture(jobs=True, **keywords) as captured:
        y, x = buffer_of(context, X), buffer_of(context, X + 1)
        for name in "mix_in", "other", "mix_in":
            kernel = cl.Kernel(cl.Program(context, MIX.replace("mix_in", name)).build(), name)
            kernel(queue, X.shape, None, y, x, np.int32(1))
    return captured


def with_another_kernel(captured, folder):
    captured.save(folder)
    document = json.loads((folder / "capture.json").read_text())
    document["programs"][1]["text"] = document["programs"][1]["text"].replace("* 3", "* 4")
    (folder / "capture.json").write_text(json.dumps(document))
    return lab.load(folder)


def test_a_replay_that_differs_is_refused_at_its_first_wrong_launch(recorder, tmp_path):
    captured = with_another_kernel(three_launches(), tmp_path)
    with pytest.raises(lab.WrongResult, match=f"{OWN}.*The program ran on cpu"):
        lab.verify(captured.job("other"), devices="pair")
    for ask in lab.run, lab.verify:
        with pytest.raises(lab.WrongResult, match=r"from launch 1 \(call 0 of other\) on"):
            ask(captured.chain(), devices="pair")
    (chain := captured.chain()).jobs[0].args[1][:] = 7
    with pytest.raises(lab.WrongResult, match="from launch 1"):
        lab.run(chain, devices="cpu")


def test_the_program_is_the_oracle_only_while_the_inputs_are_its_own():
    job = three_launches().job("other")
    assert OWN in repr(lab.verify(job, devices="pair"))
    job.args[1][200] += 1
    assert "the unsplit launch" in repr(lab.verify(job, devices="pair"))


def test_a_part_of_a_chain_starts_from_the_data_as_it_then_was(recorder):
    captured = three_launches()
    lab.run(chain := captured.chain(1, 2), devices="pair", share=0.5)
    assert np.array_equal(chain.jobs[-1].args[0], (X * 3 + X + 2) * 3 + X + 2)
    with pytest.raises(lab.LabError, match="whose rows are 0 to 2"):
        captured.chain(3)


def test_only_the_kernels_that_are_named_become_jobs(recorder):
    captured = three_launches(kernels=["other"])
    assert (captured.launches.reason == "").tolist() == [False, True, False]
    assert "not among the kernels that were asked for" in captured.summary
    assert OWN in repr(lab.verify(captured.job("other"), devices="pair"))


def test_linked_units_keep_their_own_macros_and_static_names(device, recorder):
    context, queue = queue_on([device])
    own = "static int own(void) { return N; }\n"
    main = own + "int far(void);\n" + SET.replace("VALUE", "100 * own() + far()")
    with lab.capture(jobs=True) as captured:
        units = [(main, "-DN=3"), (own + "int far(void) { return own(); }", "-DN=7")]
        parts = [cl.Program(context, text).compile([option]) for text, option in units]
        assert launched(queue, cl.link_program(context, parts).k) == 307
    assert replayed(captured) == [307]


def test_each_device_keeps_its_own_options(recorder):
    context = cl.Context(handles := [each.handle for each in lab.devices("cpu/2")])
    with lab.capture(jobs=True) as captured:
        for value, handle in enumerate(handles, 5):
            program = cl.Program(context, SET).build([f"-DVALUE={value}"], [handle])
            assert launched(cl.CommandQueue(context, handle), program.k) == value
    assert replayed(captured) == [5, 6]


def test_headers_are_kept_as_each_build_saw_them(recorder, tmp_path):
    (context, queue), header = queue_on(), tmp_path / "value.h"
    source = '#define NAME "value.h"\n#include NAME\n' + SET
    with lab.capture(jobs=True) as captured:
        for value in 11, 12:
            header.write_text(f"#define VALUE {value}\n")
            program = cl.Program(context, source).build(["-I", str(tmp_path)], cache_dir=False)
            assert launched(queue, program.k) == value
        header.unlink()
    assert (
        captured.launches.name.tolist()
        == captured.timeline.kernels.name.sort_values().tolist()
        == ["k", "k#2"]
    )
    assert replayed(captured) == [11, 12]


def test_options_keep_their_quotes_and_their_rounding(recorder):
    (context, queue), exact = queue_on(), "-cl-fp32-correctly-rounded-divide-sqrt"
    with lab.capture(jobs=True) as captured:
        assert launched(queue, cl.Program(context, SET).build(["-DVALUE='N'", exact]).k) == 78
    assert replayed(captured) == [78]
    assert exact in captured.job("k").kernel.assembled.options


def test_a_quoted_digit_means_what_the_programs_driver_made_of_it(recorder, device):
    context, queue = queue_on(device)
    with lab.capture(jobs=True) as captured:
        value = launched(queue, cl.Program(context, SET).build(["-DVALUE='7'"]).k)
    assert replayed(captured) == [value] == [7 if device.driver == "NVIDIA" else ord("7")]


def test_an_upload_that_a_backup_reads_first_is_not_lost(recorder):
    context, queue = queue_on()
    kernel = cl.Program(context, MIX).build().mix_in
    y, x, backup = (buffer_of(context, X) for _ in range(3))
    with lab.capture(jobs=True) as captured:
        for value in 5, 6:
            cl.enqueue_copy(queue, x, X * value)
            cl.enqueue_copy(queue, backup, x)
            kernel(queue, X.shape, None, y, x, np.int32(0))
    lab.run(chain := captured.chain(), devices="pair", share=0.5)
    assert np.array_equal(chain.jobs[-1].args[0], (X * 3 + X * 5) * 3 + X * 6)


def test_a_step_whose_atomics_have_no_fixed_order_runs_whole_and_is_allowed_for(recorder):
    context, queue = queue_on()
    tickets = """kernel void take(global int *n, global int *x) {
        x[atomic_inc(n)] = get_global_id(0);
    }"""
    program, size = cl.Program(context, tickets + MIX).build(), 2**18
    n, x, y = (buffer_of(context, np.zeros(count, np.int32)) for count in (1, size, size))
    with lab.capture(jobs=True) as captured:
        program.take(queue, (size,), (64,), n, x)
        program.mix_in(queue, (size,), None, y, x, np.int32(0))
    run = lab.run(chain := captured.chain(), devices="pair", share=0.5)
    assert any("take runs whole on one device" in note for note in run.notes)
    assert set(run.chunks.device) == {0, 1}
    assert np.array_equal(np.sort(chain.jobs[-1].args[0]), np.arange(size))


def test_groups_that_do_not_divide_the_range(device, recorder):
    context, queue = queue_on([device])
    source = SET.replace("VALUE", "get_local_size(0)")
    with lab.capture(jobs=True) as captured:
        try:
            kernel = cl.Program(context, source).build(["-cl-std=CL3.0"]).k
            kernel(queue, (250,), (16,), buffer_of(context, X)).wait()
        except cl.Error:
            pytest.skip("this driver allows no such groups")
    lab.run(job := captured.job("k"))
    assert job.args[0].tolist() == [16] * 240 + [10] * 10 + X[250:].tolist()


def test_groups_that_are_too_large_for_another_device_are_dropped_if_unseen(recorder):
    largest = max(lab.devices(), key=lambda each: each.handle.max_work_group_size)
    (context, queue), size = queue_on([largest]), (largest.handle.max_work_group_size,)
    with lab.capture(jobs=True) as captured:
        kernel = cl.Program(context, SET).build(["-DVALUE=4"]).k
        kernel(queue, size, size, buffer_of(context, np.zeros(size, np.int32)))
    assert replayed(captured) == [4]


@pytest.mark.parametrize("recorder", ["layer"], indirect=True)
def test_an_earlier_user_event_costs_snapshots_only_if_it_holds_up_the_queue(recorder):
    context, queue = queue_on()
    kernel, memory = cl.Program(context, SET).build(["-DVALUE=1"]).k, buffer_of(context, X)
    gate = cl.UserEvent(context)
    with lab.capture(jobs=True) as captured:
        kernel(queue, X.shape, None, memory)
        kernel(queue, X.shape, None, memory, wait_for=[gate])
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert ["user event" in each for each in captured.launches.reason] == [False, True]


def test_version_2_opens_whole_and_can_be_saved_again(tmp_path):
    lab.load(FIXTURES / "capture-v2").save(tmp_path)
    for captured in map(lab.load, (FIXTURES / "capture-v2", tmp_path)):
        assert captured.launches.name.tolist() == ["mix_in", "look_up", "mix_in"]
        assert OWN in repr(lab.verify(captured.chain(), devices="pair"))
        lab.run(chain := captured.chain(), devices="cpu")
        assert chain.jobs[-1].args[0][:4].tolist() == [149, 168, 117, 134]


@pytest.mark.parametrize(
    ("method", "barrier", "is_suspected"),
    [
        ("loopvec", "barrier(CLK_LOCAL_MEM_FENCE);", True),
        ("cbs", "barrier(CLK_LOCAL_MEM_FENCE);", False),
        ("loopvec", "", False),
    ],
)
def test_a_replay_that_differs_may_blame_pocls_barriers(method, barrier, is_suspected, monkeypatch):
    context, queue = queue_on("pocl")
    with lab.capture(jobs=True) as captured, monkeypatch.context() as patch:
        patch.setenv("POCL_WORK_GROUP_METHOD", method)
        source = SET.replace("VALUE;", f"1; {barrier}")
        launched(queue, cl.Program(context, source).build().k)
    (job := captured.job("k")).recorded.outputs[0].data.flags.writeable = True
    job.recorded.outputs[0].data[0] ^= 1
    with pytest.raises(lab.WrongResult, match="may round differently") as error:
        lab.verify(job, devices="cpu")
    assert ("POCL_WORK_GROUP_METHOD=cbs" in str(error.value)) == is_suspected
