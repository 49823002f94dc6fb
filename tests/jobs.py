"""Small jobs that several test files use."""

from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np
import pyopencl as cl

import lab

_sources = count()
ADD = lab.Kernel(
    "kernel void add(global int *a, global const int *b)"
    "{ size_t i = get_global_id(0); a[i] += b[i]; }"
)
MIX = lab.Kernel("""kernel void mix_in(global uint *x, uint value)
    { size_t i = get_global_id(0); x[i] = x[i] * 31 + value; }""")
SPIN = lab.Kernel("""
kernel void spin(global uint *out, uint steps) {
    uint x = get_global_id(0);
    for (uint k = 0; k < steps; k++) x = (x ^ (x >> 7)) * 2654435761u + k;
    out[get_global_id(0)] = x;
}""")


def add_job(n=100_000):
    """The job, its output, and what that should become."""
    a, b = np.random.default_rng(n).integers(1, 10**6, (2, n), np.int32)
    return lab.Job(ADD, n, [lab.InOut(a, rows=1), lab.In(b, rows=1)]), a, a + b


def spin_job(n=2**15, steps=2000):
    return lab.Job(SPIN, n, [lab.Out(np.zeros(n, np.uint32), rows=1), steps])


def unseen(kernel):
    """The same kernel in a source that the lab has not met. A driver's cache may have."""
    return lab.Kernel(f"{kernel.source}\n// {next(_sources)}", kernel.name, kernel.options)


def unseen_spin_job(n=2**15, steps=2000):
    return replace(spin_job(n, steps), kernel=unseen(SPIN))


def mixing(repeat, n=64):
    """A chain in which the order of every step shows, its array, and what that should become."""
    x, value = np.ones(n, np.uint32), 1
    for step in range(repeat):
        value = ((value * 31 + step) * 31 + 3 * step + 1) % 2**32
    steps = lab.STEP, lab.Step(lambda i: 3 * i + 1)
    return lab.Chain([lab.Job(MIX, n, [lab.InOut(x, rows=1), s]) for s in steps], repeat), x, value


@cache  # each such device gets a context, and a GPU has room for only so many
def cramped(selector, **limits):
    return [replace(device, **limits) for device in lab.devices(selector)]


def job_of(source, size, args, **keywords):
    return lab.Job(lab.Kernel(source), size, args, **keywords)


def plain_launch(source, size, local, args, device, options=""):
    """Copies of the arrays after one launch of the untouched source, by pyopencl alone."""
    context = cl.Context([device.handle])
    queue = cl.CommandQueue(context)
    (kernel,) = cl.Program(context, source).build(options, cache_dir=False).all_kernels()
    arrays = {i: arg.copy() for i, arg in enumerate(args) if isinstance(arg, np.ndarray)}
    memories = {
        i: cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=a) for i, a in arrays.items()
    }
    kernel(queue, size, local, *(memories.get(i, arg) for i, arg in enumerate(args)))
    for i, array in arrays.items():
        cl.enqueue_copy(queue, array, memories[i])
    return list(arrays.values())


def moved(run, kind, name=None):
    spans = run.spans
    return spans[(spans.kind == kind) & ((spans.name == name) | (name is None))].bytes.sum()


def failing(at, error, otherwise=None):
    calls = count()

    def function(_):
        if next(calls) == at:
            raise error
        return otherwise

    return function


def fail(stage, at, error, monkeypatch):
    """Have the driver refuse one upload, kernel or download."""
    name = "enqueue_nd_range_kernel" if stage == "kernel" else "enqueue_copy"
    real, check = getattr(cl, name), failing(at, error)

    def enqueue(queue, target, *args, **keywords):
        if isinstance(target, np.ndarray) == (stage == "download"):
            check(None)
        return real(queue, target, *args, **keywords)

    monkeypatch.setattr(cl, name, enqueue)
