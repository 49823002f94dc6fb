"""Small jobs that several test files use."""

import numpy as np
import pyopencl as cl

import lab

ADD = lab.Kernel(
    "kernel void add(global int *a, global const int *b)"
    "{ size_t i = get_global_id(0); a[i] += b[i]; }"
)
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
