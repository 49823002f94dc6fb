"""Do the kernels of public libraries become jobs? It needs `pip install pyFAI silx reikna`."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import numpy as np
import pyopencl as cl
import pyopencl.array

import lab
from benchmarks.report import Report

_RANDOM = np.random.default_rng(0)


def captured_kernels(report: Report, devices: str, only: Sequence[str] | None) -> None:
    """Each library runs on the last of the devices. Its kernels' first launches are verified."""
    device, outcomes = lab.devices(devices)[-1].handle, list[str]()
    with suppress(cl.Error):
        device = device.parent_device or device
    for name in only or _LIBRARIES:
        with (
            warnings.catch_warnings(action="ignore"),
            lab.capture(name, jobs=True) as captured,
            # By default PoCL gets reikna's FFT wrong, and never ends pyFAI's median filter.
            patch.dict(os.environ, POCL_WORK_GROUP_METHOD="cbs"),
        ):
            _LIBRARIES[name](cl.CommandQueue(cl.Context([device])))
        own = [_outcome(report, captured, *launch, devices) for launch in _distinct(captured)]
        report.say(f"{name}: {', '.join(f'{own.count(x)} {x}' for x in dict.fromkeys(own))}.")
        outcomes += own
    possible = [each for each in outcomes if each != "with images or SVM"]
    part = 100 * possible.count("verified") / len(possible)
    report.target(f"% of {len(possible)} kernels that verify on {devices}", part, "≥", 90)


def _distinct(captured: lab.Capture) -> list[tuple[str, int, str]]:
    """Libraries give one name to many generated kernels, so their sources tell them apart."""
    firsts: dict[object, tuple[str, int, str]] = {}
    for row, launch in zip(captured.launches.itertuples(), captured._steps.launches, strict=True):
        firsts.setdefault((row.name, launch.program), (row.name, row.call, row.reason))
    return list(firsts.values())


def _outcome(
    report: Report, captured: lab.Capture, name: str, call: int, reason: str, devices: str
) -> str:
    if "image" in reason or "SVM" in reason:
        return "with images or SVM"
    try:
        with warnings.catch_warnings(action="ignore"):
            lab.verify(captured.job(name, call), devices=devices, timeout=30)
    except lab.LabError as error:
        report.say(f"  {name}, call {call}: {type(error).__name__}: {str(error)[:400]}")
        return "not verified"
    return "verified"


def _floats(*shape: int) -> Any:
    return _RANDOM.random(shape, np.float32)


def _arrays(queue: cl.CommandQueue) -> None:
    from pyopencl import clmath, clrandom, tools

    pool = tools.MemoryPool(tools.ImmediateAllocator(queue))
    a, b = (cl.array.to_device(queue, _floats(300_000), allocator=pool) for _ in range(2))
    index = cl.array.to_device(queue, _RANDOM.permutation(a.size).astype(np.int32))
    c = (2 * a + b) / (b + 1) - a**2
    c[100:5100] += b[7:5007]
    z = a.astype(np.complex64) * (1 + 2j)
    abs(z.conj() * z).real.get()
    clmath.sin(clmath.sqrt(a)), clmath.frexp(b), a.reverse(), -a, index & 7
    cl.array.if_positive(a > b, a, cl.array.maximum(a, b))
    cl.array.arange(queue, 5000, dtype=np.int32).astype(np.float64)
    cl.array.take(a, index)
    cl.array.multi_put([a], index, a.shape)
    cl.array.concatenate([a[:1000], b[:3000]]), cl.array.diff(a)
    clrandom.rand(queue, 100_000, np.float32)
    clrandom.PhiloxGenerator(queue.context, seed=1).normal(queue, 50_000, np.float64)


def _reductions(queue: cl.CommandQueue) -> None:
    a, b = (cl.array.to_device(queue, _floats(500_000)) for _ in range(2))
    for result in (cl.array.sum(a), cl.array.dot(a, b), cl.array.max(a[50:]), (a > 2).any()):
        result.get()
    cl.array.vdot(a * 1j, b * (1 + 1j)).get()


def _scans(queue: cl.CommandQueue) -> None:
    from pyopencl import algorithm

    a = cl.array.to_device(queue, _RANDOM.integers(0, 1000, 300_000).astype(np.int32))
    cl.array.cumsum(cl.array.to_device(queue, _floats(300_000))).get()
    algorithm.copy_if(a, "ary[i] > 300")
    algorithm.partition(a, "ary[i] > 500")
    algorithm.unique(a)
    algorithm.RadixSort(queue.context, "int *keys", "keys[i]", ["keys"])(a, key_bits=4)


def _pyfai(queue: cl.CommandQueue) -> None:
    from pyFAI.integrator.azimuthal import AzimuthalIntegrator

    platform = queue.device.platform
    place = cl.get_platforms().index(platform), platform.get_devices().index(queue.device)
    geometry = {"dist": 0.1, "poni1": 0.02, "poni2": 0.02, "wavelength": 1e-10}
    integrator, image = AzimuthalIntegrator(detector="Pilatus100k", **geometry), _floats(195, 487)
    for split, algorithm in (("bbox", "csr"), ("bbox", "lut"), ("no", "histogram")):
        method = split, algorithm, "opencl", place
        integrator.integrate1d(100 * image, 200, method=method, error_model="poisson")
    integrator.integrate1d(
        (100 * image).astype(np.uint16), 300, method=("full", "csr", "opencl", place)
    )
    integrator.sigma_clip(image, npt=100, method=("no", "csr", "opencl", place))
    integrator.medfilt1d_ng(image, npt=100, method=("full", "csr", "opencl", place))


def _silx(queue: cl.CommandQueue) -> None:
    from silx.opencl import backprojection, convolution, image, linalg, medfilt, statistics

    picture, where = _floats(256, 256), {"ctx": queue.context}
    medfilt.MedianFilter2D(picture.shape, (5, 5), **where).medfilt2d(picture)
    no_textures = {"dont_use_textures": True}
    convolution.Convolution(picture.shape, _floats(9), extra_options=no_textures, **where)(picture)
    convolution.Convolution(picture.shape, _floats(5, 5), extra_options=no_textures, **where)(
        picture
    )
    statistics.Statistics(template=picture, **where).process(picture)
    algebra = linalg.LinAlg(picture.shape, **where)
    algebra.divergence(algebra.gradient(picture, return_to_host=True))
    processing = image.ImageProcessing(template=picture, **where)
    processing.normalize(picture), processing.histogram(picture, 64)
    processing.to_float((255 * picture).astype(np.uint8))
    backprojection.Backprojection((90, 128), **where).backprojection(_floats(90, 128))


def _reikna(queue: cl.CommandQueue) -> None:
    from reikna import algorithms, cluda, fft, linalg

    thread = cluda.ocl_api().Thread(queue)
    a, z = (
        thread.to_device(_floats(256, 256)),
        thread.to_device(_floats(64, 1024) * np.complex64(1j)),
    )
    plus = algorithms.predicate_sum(np.float32)
    for computation, *inputs in [
        (fft.FFT(z), z),
        (fft.FFTShift(z), z),
        (algorithms.Transpose(a), a),
        (algorithms.Reduce(a, plus), a),
        (algorithms.Scan(a, plus, max_work_group_size=256), a),
        (linalg.MatrixMul(a, a), a, a),
        (linalg.EntrywiseNorm(a), a),
    ]:
        computation.compile(thread)(thread.empty_like(computation.parameter.output), *inputs)


_LIBRARIES: dict[str, Callable[[cl.CommandQueue], None]] = {
    "arrays": _arrays, "reductions": _reductions, "scans": _scans, "pyFAI": _pyfai, "silx": _silx,
    "reikna": _reikna,
}  # fmt: skip
