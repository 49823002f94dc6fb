"""Findings on pyopencl programs that are captured as they run."""

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import lab

pytestmark = [pytest.mark.alone, pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")]
N, ROUNDS, FLAGS = 2**22, 12, cl.mem_flags
SOURCE = """
kernel void twice(global float *x) { x[get_global_id(0)] *= 2; }
kernel void sample(global const float *x, global float *y)
    { y[get_global_id(0)] = x[get_global_id(0) * 64]; }
kernel void spin(global uint *x)
    { for (int k = 0; k < 3000000; k++) x[0] = x[0] * 2654435761u ^ x[0] >> 7; }
"""


class Kit:
    def __init__(self, selector):
        self.context = cl.Context([lab.devices(selector)[-1].handle])
        self.queue = cl.CommandQueue(
            self.context, None, cl.command_queue_properties.PROFILING_ENABLE
        )
        program = cl.Program(self.context, SOURCE).build()
        self.twice, self.sample, self.spin = program.twice, program.sample, program.spin
        self.host = np.random.default_rng(0).random(N, np.float32)
        self.x, self.y = (cl.Buffer(self.context, FLAGS.READ_WRITE, 4 * N) for _ in range(2))

    def timeline(self, step):
        step()  # so that nothing is left to compile
        with lab.capture() as captured:
            for _ in range(ROUNDS):
                step()
                self.queue.finish()
        return captured.timeline

    def findings(self, step):
        return {each.cause: each for each in self.timeline(step).explain()}


@pytest.fixture(scope="module")
def kit():
    return Kit("all")


def test_a_new_buffer_from_the_last_result_is_a_round_trip_and_its_bytes_are_uploads(kit):
    def step():
        memory = cl.Buffer(kit.context, FLAGS.COPY_HOST_PTR, hostbuf=kit.host)
        kit.twice(kit.queue, (N,), None, memory)
        cl.enqueue_copy(kit.queue, kit.host, memory)

    timeline = kit.timeline(step)
    assert timeline.spans.query("kind == 'upload'").bytes.sum() == ROUNDS * kit.host.nbytes
    top = timeline.explain()[0]
    assert (top.cause, top.basis, top.is_paid_once) == ("roundtrip", "at most", False)


@pytest.mark.parametrize("changed", [None, 0, 12345])
def test_an_upload_is_a_repeat_only_if_not_one_element_has_changed(kit, changed):
    def step():
        if changed is not None:
            kit.host[changed] = np.random.default_rng().random()
        cl.enqueue_copy(kit.queue, kit.x, kit.host)
        kit.sample(kit.queue, (N // 64,), None, kit.x, kit.y)

    assert ("reupload" in kit.findings(step)) == (changed is None)


def test_a_buffer_that_is_allocated_in_a_loop(kit):
    def step():
        kit.twice(kit.queue, (4 * N,), None, cl.Buffer(kit.context, FLAGS.READ_WRITE, 16 * N))

    finding = kit.findings(step)["alloc"]
    assert not finding.is_paid_once
    assert f"{ROUNDS - 1} buffers, of 64 MiB" in finding.text


def test_a_program_that_is_built_in_a_loop(kit):
    def step():
        cl.Program(kit.context, SOURCE).build().twice(kit.queue, (64,), None, kit.x)

    top = kit.timeline(step).explain()[0]
    assert (top.cause, top.is_paid_once) == ("build", False)


def test_array_arithmetic_could_be_fused(kit):
    def step():
        return (a * b + a) * 2

    with lab.capture() as captured:
        a, b = (cl.array.to_device(kit.queue, kit.host) for _ in range(2))
        step()
        with lab.span("loop"):
            for _ in range(ROUNDS):
                step()
    assert "fuse" in [each.cause for each in captured.timeline.within("loop").explain()]


def test_a_kernel_that_reads_other_items_is_not_to_be_fused(kit):
    with lab.capture() as captured:
        program = cl.Program(kit.context, SOURCE).build()
        twice, sample = program.twice, program.sample
        for _ in range(ROUNDS):
            twice(kit.queue, (N // 64,), None, kit.x)
            sample(kit.queue, (N // 64,), None, kit.x, kit.y)
    assert captured.timeline.trace.elementwise == ("twice",)
    assert "fuse" not in [each.cause for each in captured.timeline.explain()]


def test_a_single_work_item_does_not_fill_a_device(kit):
    finding = kit.findings(lambda: kit.spin(kit.queue, (1,), (1,), kit.x))["underfilled"]
    assert "“spin”, has 1 work-item" in finding.text
