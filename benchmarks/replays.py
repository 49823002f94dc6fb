"""Whether the replays of random programs give what the programs did, and what making one costs."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from random import Random
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import pyopencl as cl

import lab
from benchmarks.report import Report
from lab.devices.discovery import Device
from lab.memory.elements import page_aligned

RECORDERS = ("layer", "python")
_SIZE = 512  # ints in each buffer
_HALF = 4 * _SIZE // 2  # bytes
_SOURCE = """
kernel void mix_in(global uint *y, global const uint *x, uint k) {
    int i = get_global_id(0);
    y[i] = y[i] * 3 + x[i] + k + BIAS;
}
kernel void mirror(global uint *y, global const uint *x, uint k) {
    y[get_global_id(0)] ^= x[get_global_size(0) - 1 - get_global_id(0) + get_global_offset(0)] + k;
}
kernel void tally(global uint *y, global const uint *x, uint k) {
    atomic_add(y + x[get_global_id(0)] % 7, k);
}
kernel void look_up(global uint *y, read_only image1d_buffer_t x) {
    y[get_global_id(0)] += read_imageui(x, (int)get_global_id(0)).y;
}"""
_WRITES = ("upload", "fill", "copy", "map", "rect_upload", "rect_copy", "renew", "in_host_memory")


def recording_with(recorder: str) -> AbstractContextManager[object]:
    """The Python recorder is otherwise used only where there is no layer."""
    hidden = patch("lab.capture.session.layer_in_process", lambda: None)
    return hidden if recorder == "python" else nullcontext()


def random_programs(report: Report, devices: str, count: int = 1000) -> None:
    for recorder in RECORDERS:
        found = Counter(outcome(seed, recorder, devices) for seed in range(count))
        report.say(f"Recorded by {recorder}: {dict(found)}.")
        report.target(f"{recorder}: silently wrong, of {count:,}", found["wrong"], "≤", 0)


def making_a_chain(report: Report, launches: int = 300) -> None:
    """Each launch has a scalar of its own, so that no two are one job."""
    with lab.capture(jobs=True) as captured:
        program = _Program(lab.devices("cpu")[0], Random(0), has_layer=False)
        for _ in range(launches):
            program.launch()
    assert len(captured.launches) == launches
    start = perf_counter()
    chain = captured.chain()
    made = perf_counter()
    lab.run(chain, devices="cpu")
    ratio = (made - start) / (perf_counter() - made)
    report.target(f"making a chain of {launches} launches ÷ running it once", ratio, "≤", 2)


def outcome(seed: int, recorder: str, devices: str) -> str:
    """It is "right", "refused" or "wrong", by the program's own download of its result."""
    random = Random(seed)
    with recording_with(recorder), lab.capture(jobs=True) as captured:
        result = _Program(random.choice(lab.devices()), random, recorder == "layer").run()
    try:
        lab.run(chain := captured.chain(), devices=devices, share=0.5)
    except lab.LabError:
        return "refused"
    return "right" if np.array_equal(chain.jobs[-1].args[0], result) else "wrong"


@cache
def _built(device: Device) -> tuple[cl.Context, list[cl.Program]]:
    context = cl.Context([device.handle])
    return context, [cl.Program(context, _SOURCE).build([f"-DBIAS={e}"]) for e in ("1", "'7'")]


class _Program:
    """Random steps on three buffers. A last few launches mix all of them into the first."""

    def __init__(self, device: Device, random: Random, has_layer: bool) -> None:
        self._context, self._programs = _built(device)
        self._queue, self._random, self._has_layer = (
            cl.CommandQueue(self._context),
            random,
            has_layer,
        )
        self._buffers = [self._new_buffer() for _ in range(3)]
        self._parts: list[cl.Buffer] = []  # NVIDIA's driver can crash if one goes early
        self._has_svm = has_layer and device.handle.svm_capabilities

    def run(self) -> Any:
        steps = ["launch"] * 5 + [*_WRITES, "through_image"]
        steps += ["from_image"] * self._has_layer + ["through_svm"] * bool(self._has_svm)
        for name in self._random.choices(steps, k=self._random.randrange(14)):
            self._random.shuffle(self._buffers)
            getattr(self, name)()
        for source in self._buffers[1:]:
            self._kernel("mix_in")(
                self._queue, (_SIZE,), None, self._buffers[0], source, np.uint32(0)
            )
        cl.enqueue_copy(self._queue, result := self._data(), self._buffers[0])
        return result

    def launch(self) -> None:
        kernel = self._kernel(self._random.choice(["mix_in", "mirror", "tally"]))
        args = self._target(), self._buffers[1], self._data(1)[0]
        offset = (self._random.choice([0, 0, 8]),)
        kernel(self._queue, (self._count(),), None, *args, global_offset=offset)

    def upload(self) -> None:
        cl.enqueue_copy(self._queue, self._target(), self._data(self._count()), dst_offset=12)

    def fill(self) -> None:
        pattern = np.uint16(self._count())
        cl.enqueue_fill_buffer(self._queue, self._target(), pattern, 2, 2 * self._count())

    def copy(self) -> None:
        ends = self._target(), self._buffers[1]
        cl.enqueue_copy(self._queue, *ends, byte_count=4 * self._count(), src_offset=12)

    def map(self) -> None:
        where = self._target(), cl.map_flags.WRITE, 0, self._count(), "u4"
        mapped, _ = cl.enqueue_map_buffer(self._queue, *where)
        mapped[:] = self._data(mapped.size)
        mapped.base.release(self._queue)

    def rect_upload(self) -> None:
        shape = {"buffer_origin": (4, 1), "host_origin": (0, 0), "buffer_pitches": (64,)}
        cl.enqueue_copy(self._queue, self._target(), self._data(), region=(8, 3), **shape)

    def rect_copy(self) -> None:
        shape = {"src_origin": (8, 2), "dst_origin": (4, 1), "region": (12, self._count() % 9 + 1)}
        pitches = {"src_pitches": (32,), "dst_pitches": (64,)}
        target, is_old_pocl = self._target(), "PoCL 5" in self._queue.device.platform.version
        target = self._buffers[0] if is_old_pocl else target  # it crashes on a sub-buffer
        cl.enqueue_copy(self._queue, target, self._buffers[1], **shape, **pitches)

    def renew(self) -> None:
        self._queue.finish()  # it may own the host memory that earlier commands use
        self._buffers[0] = self._new_buffer()

    def in_host_memory(self) -> None:
        """With no map, as programs do on a device that shares the host's memory."""
        self._queue.finish()
        if (memory := self._buffers[0].hostbuf) is not None:
            memory[self._count()] += 1

    def through_image(self) -> None:
        image = self._image_of(self._buffers[0])  # of a type that enqueue_copy does not know
        cl._cl._enqueue_write_image(self._queue, image, (0,), (_SIZE // 8,), self._data())

    def from_image(self) -> None:
        args = self._target(), self._image_of(self._buffers[1])
        self._kernel("look_up")(self._queue, (_SIZE // 4,), None, *args)
        self._queue.finish()

    def through_svm(self) -> None:
        """NVIDIA takes no buffer for an argument that has been a pointer, so it is two kernels."""
        shared = cl.csvm_empty(self._context, _SIZE, "u4")
        first, second = self._kernel("mix_in"), self._kernel("mix_in")
        cl.enqueue_copy(self._queue, cl.SVM(shared), self._data())
        inside, size = cl.SVM(shared[self._count() :]), (self._count(),)
        first(self._queue, size, None, inside, self._buffers[1], np.uint32(1))
        second(self._queue, (_SIZE,), None, self._buffers[0], cl.SVM(shared), np.uint32(2)).wait()

    def _kernel(self, name: str) -> cl.Kernel:
        return cl.Kernel(self._random.choice(self._programs), name)

    def _target(self) -> cl.Buffer:
        self._parts.append(self._buffers[0].get_sub_region(_HALF, _HALF))
        return self._random.choice([self._buffers[0], self._parts[-1]])

    def _image_of(self, buffer: cl.Buffer) -> cl.Image:
        form = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNSIGNED_INT32)
        return cl.create_image(self._context, 0, form, (_SIZE // 4,), buffer=buffer)

    def _new_buffer(self) -> cl.Buffer:
        flags = self._random.choice([cl.mem_flags.COPY_HOST_PTR, cl.mem_flags.USE_HOST_PTR])
        (data := page_aligned(4 * _SIZE).view(np.uint32))[:] = self._data()
        return cl.Buffer(self._context, flags, hostbuf=data)

    def _data(self, count: int = _SIZE) -> Any:
        return np.frombuffer(self._random.randbytes(4 * count), np.uint32).copy()

    def _count(self) -> int:
        return self._random.randint(1, _SIZE // 2 - 8)
