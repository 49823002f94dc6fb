"""Ready jobs for the kernels in kernels/, each with seeded data and a numpy reference."""

from collections.abc import Callable
from math import isqrt, log2
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

from lab.binding.arguments import LocalMemory
from lab.compiler.kernel import Kernel
from lab.devices import loader, quirks, selectors
from lab.devices.discovery import discover
from lab.devices.guard import checkpoint, driver_calls
from lab.jobs.job import In, InOut, Job, Out
from lab.jobs.work import Chain, Step, Until
from lab.memory.blocks import by_block, fill_by_rows
from lab.records import progress
from lab.records.errors import LabError, listed
from lab.records.files import KERNELS
from lab.records.units import parse_size

Array = NDArray[Any]
Size = int | float | str | None
ChainName = Literal["fft", "jacobi", "stencil"]
JobName = Literal[
    "vector_add",
    "fill",
    "triad",
    "mandelbrot",
    "nbody",
    "gemm",
    "blur",
    "histogram",
    "spmv",
    "reduce",
]

_WITH_FIXED_GROUPS, _USUAL_GROUP = ("gemm", "histogram", "reduce", "jacobi"), 256


@overload
def workload(name: JobName, n: Size = None, devices: object = None) -> Job: ...
@overload
def workload(name: ChainName, n: Size = None, devices: object = None) -> Chain: ...
@overload
def workload(name: str, n: Size = None, devices: object = None) -> Job | Chain: ...
def workload(name: str, n: Size = None, devices: object = None) -> Job | Chain:
    """A job or chain of about `n` elements, or by default of a size that suits a laptop.

    devices: where it will run, if those may need smaller work-groups than "all" do.
    """
    known: dict[str, tuple[Callable[..., Job | Chain], str]] = {**WORKLOADS, **CHAINS}
    if name not in known:
        raise LabError(f"There is no workload {name!r}. Choose {listed(known)}.")
    make, default = known[name]
    size = parse_size(default if n is None else n)
    with progress.shown("workload"):
        progress.tell(f"making the data for {name}")
        return make(size, _largest_group(devices)) if name in _WITH_FIXED_GROUPS else make(size)


def _largest_group(devices: object) -> int:
    """Drivers are loaded only if they may object, so that a process can still fork afterwards."""
    may_object = any("rusticl" in library.lower() for library in loader.registered().values())
    if devices is None and not (may_object and discover()):
        return _USUAL_GROUP
    with driver_calls():
        chosen = selectors.devices("all" if devices is None else devices)
        return 1 << min(quirks.usual_group_limit(each.handle) for each in chosen).bit_length() - 1


def _kernel(name: str, options: str = "") -> Kernel:
    return Kernel.from_file(KERNELS / f"{name}.cl", options=options)


def _uniform(shape: int | tuple[int, int], seed: int) -> Array:
    return np.random.default_rng(seed).random(shape, np.float32)


def _padded(plate: Array, rows: slice, margin: int, mode: Literal["edge", "constant"]) -> Array:
    """Some rows of `np.pad(plate, margin, mode)`, with their margins."""
    first, end = max(rows.start - margin, 0), min(rows.stop + margin, len(plate))
    lacking = first - (rows.start - margin), rows.stop + margin - end
    return np.pad(plate[first:end], (lacking, (margin, margin)), mode)


def _neighbours(padded: Array, centre: Array) -> Array:
    total = centre + padded[:-2, 1:-1]
    for side in padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]:
        total += side
    return total


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def _vector_add(n: int) -> Job:
    def reference(a: Array, b: Array) -> None:
        by_block(lambda rows: np.add(a[rows], b[rows], a[rows]), len(a), a.itemsize)

    a = np.arange(n, dtype=np.int32)
    b = np.random.default_rng(0).integers(1, 1000, n, np.int32)
    return Job(_kernel("vector_add"), n, [InOut(a, rows=1), In(b, rows=1)], reference=reference)


def _fill(n: int) -> Job:
    def reference(out: Array, value: int) -> None:
        out[:] = value

    return Job(_kernel("fill"), n, [Out(np.full(n, 0, np.int32), rows=1), 128], reference=reference)


def _triad(n: int) -> Job:
    def reference(a: Array, b: Array, c: Array, scale: float) -> None:
        fill_by_rows(a, lambda rows: b[rows] + c[rows] * scale)

    inputs = [In(_uniform(n, seed), rows=1) for seed in (0, 1)]
    args = [Out(np.full(n, 0, np.float32), rows=1), *inputs, 3.0]
    return Job(_kernel("triad"), n, args, reference=reference)


def _escape_steps(c_re: Array, c_im: Array, limit: int) -> Array:
    """The steps until each point escapes, or else `limit`, or -1 if it is known never to escape.

    That is known if it lies well inside the set's heart or its largest disc, or once its orbit has
    come back to exactly where it was.
    """
    steps, square = np.full(c_re.size, -1, np.int32), c_im * c_im
    q = (c_re - 0.25) ** 2 + square
    is_inside = (q * (q + c_re - 0.25) < square / 4 - 1e-5) | ((c_re + 1) ** 2 + square < 0.0624)
    live = np.flatnonzero(~is_inside)
    c_re, c_im, done = c_re[live], c_im[live], 0
    re, im = np.zeros_like(c_re), np.zeros_like(c_im)
    while done < limit and live.size:
        length = min(max(done, 4) if done < 60 else 120, limit - done)  # 120 has many divisors
        was, stays, stayed = (re, im), np.ones(live.size, bool), np.zeros(live.size, np.uint8)
        checkpoint()
        with np.errstate(all="ignore"):  # an orbit that has escaped overflows
            for _ in range(length):
                re2, im2 = re * re, im * im
                stays &= re2 + im2 <= 4
                stayed += stays.view(np.uint8)
                re, im = re2 - im2 + c_re, 2 * re * im + c_im
        steps[live[~stays]] = done + stayed[~stays].astype(np.int32)
        goes_on, done = stays & ((re != was[0]) | (im != was[1])), done + length
        live, re, im, c_re, c_im = (each[goes_on] for each in (live, re, im, c_re, c_im))
    steps[live] = limit
    return steps


def _mandelbrot(n: int) -> Job:
    def reference(steps: Array, width: int, left: float, pixel: float, limit: int) -> None:
        c_re = left + np.arange(width, dtype=np.float32) * pixel
        c_im = np.arange(len(steps), dtype=np.float32) * pixel * 0.5

        first = min(limit, 32)  # most points need no more, and the rest are then taken together

        def first_steps(rows: slice) -> Array:
            re, im = np.meshgrid(c_re, c_im[rows])
            return _escape_steps(re.ravel(), im.ravel(), first).reshape(-1, width)

        fill_by_rows(steps, first_steps)
        y, x = np.divmod(np.flatnonzero(steps == first), width)
        rest = by_block(lambda own: _escape_steps(c_re[x[own]], c_im[y[own]], limit), len(x), 16)
        steps[y, x] = np.concatenate([np.empty(0, np.int32), *rest])
        fill_by_rows(steps, lambda rows: np.where(steps[rows] < 0, limit, steps[rows]))

    side = isqrt(n)
    args = [Out(np.full((side, side), 0, np.int32), rows=1), side, -2.0, 2.5 / side, 2000]
    return Job(_kernel("mandelbrot"), (side, side), args, axis=1, reference=reference)


def _nbody(n: int) -> Job:
    def reference(bodies: Array, pull: Array, n: int, softening: float) -> None:
        place, mass = bodies[:, :3].astype(np.float64), bodies[:, 3]
        square = (place**2).sum(axis=1)

        def fill(rows: slice) -> None:
            distance2 = square[rows, None] + square - 2 * place[rows] @ place.T + softening
            strength = mass / (distance2 * np.sqrt(distance2))
            pull[rows] = strength @ place - strength.sum(axis=1)[:, None] * place[rows]

        by_block(fill, n, 2 * n)

    args = [In(_uniform((n, 4), 0)), Out(np.full((n, 3), 0, np.float32), rows=1), n, 0.01]
    return Job(_kernel("nbody"), n, args, reference=reference)


def _gemm(n: int, most: int) -> Job:
    def reference(a: Array, b: Array, c: Array, _side: int) -> None:
        np.matmul(a, b, out=c)

    tile = min(16, 1 << isqrt(most).bit_length() - 1)
    side = _round_up(isqrt(n), tile)
    a, b = (_uniform((side, side), seed) - 0.5 for seed in (0, 1))
    args = [In(a, rows=1), In(b), Out(np.full_like(a, 0), rows=1), side]
    return Job(_kernel("gemm", f"-DTILE={tile}"), (side, side), args, axis=1, reference=reference)


def _blur(n: int) -> Job:
    radius = 2

    def reference(image: Array, blurred: Array, width: int, height: int) -> None:
        def mean(rows: slice) -> Any:
            padded, reach = _padded(image, rows, radius, "edge"), range(2 * radius + 1)
            columns: Any = sum(padded[dy : dy + rows.stop - rows.start] for dy in reach)
            return sum(columns[:, dx : dx + width] for dx in reach) / len(reach) ** 2

        fill_by_rows(blurred, mean)

    side = isqrt(n)
    image = _uniform((side, side), 0)
    args = [In(image, rows=1, halo=radius), Out(np.full_like(image, 0), rows=1), side, side]
    kernel = _kernel("blur", f"-DRADIUS={radius}")
    return Job(kernel, (side, side), args, axis=1, reference=reference)


def _histogram(n: int, most: int) -> Job:
    def reference(values: Array, bins: Array, n: int) -> None:
        counts = by_block(lambda rows: np.bincount(values[rows], minlength=256), n, 4)
        bins += np.sum(counts, axis=0, dtype=bins.dtype)

    batch, group = 32, min(128, most)
    values = np.random.default_rng(0).integers(0, 256, n, np.uint8)
    args = [In(values, rows=batch), InOut(np.zeros(256, np.uint32), merge="sum"), n]
    items = _round_up(n, batch * group) // batch
    return Job(_kernel("histogram", f"-DBATCH={batch}"), items, args, group, reference=reference)


def _spmv(n: int) -> Job:
    def reference(row_starts: Array, columns: Array, values: Array, x: Array, y: Array) -> None:
        y[:] = np.add.reduceat(values * x[columns], row_starts[:-1])

    random = np.random.default_rng(0)
    longest = 1 + (32 * np.linspace(0, 1, n) ** 2).astype(int)
    lengths = random.integers(1, longest, endpoint=True)
    row_starts = np.concatenate([[0], np.cumsum(lengths)])
    if row_starts[-1] >= 2**31:
        raise LabError(f"spmv indexes its entries with an int, and n={n} has too many. Use less.")
    entries = int(row_starts[-1])
    args = [
        In(row_starts.astype(np.int32), rows=1, halo=1),
        In(random.integers(0, n, entries, np.int32)),
        In(_uniform(entries, 1)),
        In(_uniform(n, 2)),
        Out(np.full(n, 0, np.float32), rows=1),
    ]
    return Job(_kernel("spmv"), n, args, reference=reference)


def _reduce(n: int, most: int) -> Job:
    group = min(256, most)

    def reference(values: Array, sums: Array, n: int) -> None:
        sums[:] = np.add.reduceat(values, np.arange(0, n, group))

    items = _round_up(n, group)
    sums = np.full(items // group, 0, np.float32)
    args = [In(_uniform(n, 0), rows=1), Out(sums, rows="group"), LocalMemory(4 * group), n]
    return Job(_kernel("reduce"), items, args, group, reference=reference)


def _fft(n: int) -> Chain:
    """The transform replaces the signal, which is the first job's first array."""

    def reference(source: Array, target: Array, pass_: int, pairs: int) -> None:
        length = 1 << pass_
        even, odd = source.reshape(2, -1, length)
        turned = odd * np.exp(-1j * np.pi * np.arange(length) / length)
        target.reshape(-1, 2, length)[:] = np.stack([even + turned, even - turned], axis=1)

    repeat = max(round(log2(n) / 2), 1)  # two passes each, there and back
    pairs, kernel = 4**repeat // 2, _kernel("fft")
    signal = (_uniform(4 * pairs, 0) - 0.5).view(np.complex64)
    spare = np.full_like(signal, 0)
    passes = [
        [In(signal), Out(spare), Step(lambda i: 2 * i), pairs],
        [In(spare), Out(signal), Step(lambda i: 2 * i + 1), pairs],
    ]
    return Chain([Job(kernel, pairs, args, reference=reference) for args in passes], repeat)


def _stencil(n: int) -> Chain:
    def reference(before: Array, after: Array, side: int) -> None:
        fill_by_rows(after, lambda r: 0.2 * _neighbours(_padded(before, r, 1, "edge"), before[r]))

    side, kernel = isqrt(n), _kernel("stencil")
    plates = _uniform((side, side), 0), np.full((side, side), 0, np.float32)
    steps = [[In(a, rows=1, halo=1), Out(b, rows=1), side] for a, b in (plates, plates[::-1])]
    return Chain(
        [Job(kernel, (side, side), args, axis=1, reference=reference) for args in steps], 10
    )


def _jacobi(n: int, most: int) -> Chain:
    """A solver that sweeps until the residual is a thousandth of the hottest source."""
    batch, group, diagonal = 16, min(128, most), np.float32(4.25)

    def relax(heat: Array, before: Array, after: Array, side: int, inverse: float) -> None:
        fill_by_rows(
            after, lambda r: _neighbours(_padded(before, r, 1, "constant"), heat[r]) * inverse
        )

    def residual(before: Array, after: Array, largest: Array, cells: int, diagonal: float) -> None:
        def fill(groups: slice) -> None:
            own = slice(groups.start * batch * group, groups.stop * batch * group)
            change = np.abs(after[own] - before[own])
            largest[groups] = (
                np.maximum.reduceat(change, range(0, change.size, batch * group)) * diagonal
            )

        by_block(fill, len(largest), 4 * batch * group)

    side, path, options = isqrt(n), KERNELS / "jacobi.cl", f"-DBATCH={batch}"
    heat, cells = _uniform((side, side), 0), side * side
    solution, spare = np.full_like(heat, 0), np.full_like(heat, 0)
    kernel = Kernel.from_file(path, "relax", options)
    jobs = []
    for before, after in (solution, spare), (spare, solution):
        args = [
            In(heat, rows=1),
            In(before, rows=1, halo=1),
            Out(after, rows=1),
            side,
            1 / diagonal,
        ]
        jobs.append(Job(kernel, (side, side), args, axis=1, reference=relax))

    items = _round_up(cells, batch * group) // batch
    largest = np.full(items // group, 0, np.float32)
    flat = [In(plate.reshape(-1), rows=batch) for plate in (spare, solution)]
    args = [*flat, Out(largest, rows="group"), LocalMemory(4 * group), cells, diagonal]
    jobs.append(
        Job(Kernel.from_file(path, "residual", options), items, args, group, reference=residual)
    )
    return Chain(jobs, 500, Until(largest, lambda largest: largest.max() < 1e-3, every=5))


CHAINS: dict[str, tuple[Callable[..., Chain], str]] = {
    "fft": (_fft, "1Mi"),
    "jacobi": (_jacobi, "256Ki"),
    "stencil": (_stencil, "1Mi"),
}
WORKLOADS: dict[str, tuple[Callable[..., Job], str]] = {
    "vector_add": (_vector_add, "16Mi"),
    "fill": (_fill, "16Mi"),
    "triad": (_triad, "16Mi"),
    "mandelbrot": (_mandelbrot, "64Ki"),
    "nbody": (_nbody, "8Ki"),
    "gemm": (_gemm, "256Ki"),
    "blur": (_blur, "4Mi"),
    "histogram": (_histogram, "16Mi"),
    "spmv": (_spmv, "512Ki"),
    "reduce": (_reduce, "8Mi"),
}
