"""A job, and the declarations of how its kernel uses each array."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from lab.compiler.kernel import Kernel
from lab.jobs.recorded import Recorded
from lab.memory.buffer import Resident
from lab.memory.images import format_of
from lab.memory.store import BufferView
from lab.records.errors import LabError, listed
from lab.records.units import counted, whole_number

if TYPE_CHECKING:
    import pandas as pd

MERGES = ("sum", "min", "max", "and", "or", "xor")


@dataclass(frozen=True, eq=False, repr=False)
class Declaration:
    """An array, and what the kernel does with it, for where the lab cannot tell.

    rows: work-item i along the axis touches only array[rows*i : rows*(i+1)]; "group" means one
        row for each work-group.
    halo: it also reads this many more rows of the array on both sides.
    merge: how the devices' copies combine, for atomics: "sum", "min", "max", "and", "or" or "xor".
    """

    array: Any  # a numpy array or a lab.Buffer
    rows: int | Literal["group"] | None = None
    halo: int = 0
    merge: str | None = None

    reads: ClassVar[bool]
    writes: ClassVar[bool]

    def __post_init__(self) -> None:
        if self.rows is not None and self.rows != "group":
            vars(self).update(rows=whole_number(self.rows, "rows (if not 'group')", least=1))
        vars(self).update(halo=whole_number(self.halo, "halo", least=0))
        if not isinstance(self.array, np.ndarray | Resident | BufferView):
            given = type(self.array).__name__
            raise LabError(
                f"lab.{type(self).__name__} takes a numpy array or a Buffer, not a {given}."
            )
        if self.halo and (self.writes or self.rows is None):
            raise LabError("halo= is for inputs with rows: lab.In(x, rows=1, halo=1).")
        if self.merge is not None and self.merge not in MERGES:
            raise LabError(f"merge={self.merge!r} is not known. Choose {listed(MERGES)}.")
        if self.merge and (self.rows or not self.writes):
            raise LabError("merge= is for outputs without rows: lab.InOut(x, merge='sum').")

    def __repr__(self) -> str:
        given = {"rows": self.rows, "halo": self.halo, "merge": self.merge}
        keywords = "".join(f", {name}={value!r}" for name, value in given.items() if value)
        return f"{type(self).__name__}({_brief(self.array)}{keywords})"


class In(Declaration):
    """An array that the kernel only reads."""

    reads, writes = True, False


class Out(Declaration):
    """An array that the kernel only writes, and writes all of."""

    reads, writes = False, True


class InOut(Declaration):
    """An array that the kernel reads and writes."""

    reads, writes = True, True


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Image(Declaration):
    """An array that a kernel takes as an image. Its last dimension may hold 1, 2 or 4 channels.

    format: a `pyopencl.ImageFormat`, or names such as ("BGRA", "UNORM_INT8"). By default it follows
        from the array, and integers are normalized if the kernel reads them as floats.
    kind: such as "image2d_t". Only a binary that does not describe its parameters needs it.
    """

    format: tuple[int, int] | None = None
    kind: str = ""

    reads, writes = True, True  # the kernel's parameter says which

    def __init__(self, array: Any, format: Any = None, kind: str = "") -> None:
        if not isinstance(array, np.ndarray | Resident | BufferView):
            given = type(array).__name__
            raise LabError(f"lab.Image takes a numpy array or a Buffer, not a {given}.")
        form = None if format is None else format_of(format)
        vars(self).update(array=array, format=form, kind=kind)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Job:
    """A kernel, its range and its arguments.

    Sizes are as in pyopencl. The range is cut on whole work-groups along dimension `axis`, which
    the lab otherwise chooses. Arrays are plain: the lab reads the kernel to find what it touches.
    `reference(*args)` is numpy code that does in place what the kernel does. A capture gives its
    jobs `recorded`, which is what the program's own launch did.
    """

    kernel: Kernel
    global_size: tuple[int, ...]
    args: tuple[Any, ...]
    local_size: tuple[int, ...] | None
    axis: int | None
    reference: Callable[..., object] | None
    recorded: Recorded | None

    is_private: ClassVar[bool] = False  # see `afresh`

    def __init__(
        self,
        kernel: Kernel,
        global_size: int | Sequence[int],
        args: Sequence[Any],
        local_size: int | Sequence[int] | None = None,
        axis: int | None = None,
        reference: Callable[..., object] | None = None,
        recorded: Recorded | None = None,
    ) -> None:
        if not isinstance(kernel, Kernel):
            raise LabError("A job's first argument is a lab.Kernel: lab.Kernel(source).")
        if not isinstance(args, list | tuple):
            raise LabError("A job's args is a list, with one entry for each kernel parameter.")
        if reference is not None and not callable(reference):
            raise LabError("reference= is a function that does in place what the kernel does.")
        vars(self).update(
            kernel=kernel,
            global_size=_sizes(global_size, "global_size"),
            args=tuple(args),
            local_size=None if local_size is None else _sizes(local_size, "local_size"),
            axis=None if axis is None else whole_number(axis, "axis", least=0),
            reference=reference,
            recorded=recorded,
        )
        self._check_range()

    @property
    def accesses(self) -> "pd.DataFrame":
        """A row for each array: what the kernel does with it, and how it moves when split.

        Where an array must go whole, `reason` and `line` say why. `attrs["axis"]` is the
        dimension along which the range is cut.
        """
        from lab.binding.accesses import accesses_of  # a layer above, so not at the top

        return accesses_of(self)

    def _check_range(self) -> None:
        dimensions = len(self.global_size)
        if self.local_size and len(self.local_size) != dimensions:
            raise LabError(
                f"local_size {self.local_size} and global_size {self.global_size} "
                "must have the same number of dimensions."
            )
        if self.axis is not None and self.axis >= dimensions:
            raise LabError(
                f"axis={self.axis}, but the range has {counted(dimensions, 'dimension')}."
            )
        has_rows = any(isinstance(arg, Declaration) and arg.rows for arg in self.args)
        if self.axis is None and dimensions > 1 and has_rows:
            raise LabError(
                "A job of several dimensions that declares rows must say which dimension they "
                "follow: axis=d, where get_global_id(d) picks the row."
            )

    def __repr__(self) -> str:
        args = ", ".join(_brief(arg) for arg in self.args)
        return f"<Job {self.kernel.title}({args}) over {self.global_size}>"


def data_of(arg: object) -> Any:
    """An argument without its declaration."""
    return arg.array if isinstance(arg, Declaration) else arg


def _brief(arg: object) -> str:
    if isinstance(arg, np.ndarray):
        return f"{arg.dtype}{list(arg.shape)}"
    if isinstance(arg, bytes):
        return f"bytes[{len(arg)}]"
    return repr(arg).partition("\n")[0]


def _sizes(value: Any, name: str) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not 1 <= len(sizes) <= 3:
        raise LabError(f"{name} has {len(sizes)} dimensions. OpenCL allows 1 to 3.")
    return tuple(whole_number(size, name, least=1) for size in sizes)
