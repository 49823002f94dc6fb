"""Samplers, and how an array becomes an OpenCL image.

The array travels as any other does. A device copies it into an image before a launch, and back
afterwards if the kernel may have written it.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from lab.devices import quirks
from lab.records.errors import LabError, listed
from lab.records.launches import ImageLayout
from lab.records.units import counted

# Each type of parameter, with the name of its memory object and its number of sizes.
KINDS = {
    "image1d_t": ("IMAGE1D", 1), "image1d_buffer_t": ("IMAGE1D_BUFFER", 1),
    "image1d_array_t": ("IMAGE1D_ARRAY", 2), "image2d_t": ("IMAGE2D", 2),
    "image2d_array_t": ("IMAGE2D_ARRAY", 3), "image3d_t": ("IMAGE3D", 3),
}  # fmt: skip
_ORDERS = {1: "R", 2: "RG", 4: "RGBA"}
_CHANNEL_TYPES = {
    "FLOAT": "f4", "HALF_FLOAT": "f2",
    **{f"SIGNED_INT{8 * n}": f"i{n}" for n in (1, 2, 4)},
    **{f"UNSIGNED_INT{8 * n}": f"u{n}" for n in (1, 2, 4)},
    **{f"SNORM_INT{8 * n}": f"i{n}" for n in (1, 2)},
    **{f"UNORM_INT{8 * n}": f"u{n}" for n in (1, 2)},
}  # fmt: skip
_SUFFIXES = {"SIGNED": "i", "UNSIGNED": "ui"}  # of read_image, for a channel type; otherwise f
_SAMPLER_MODES = {  # OpenCL's number for the first, and their names in order
    "addressing": (0x1130, ("none", "clamp_to_edge", "clamp", "repeat", "mirrored_repeat")),
    "filter": (0x1140, ("nearest", "linear")),
}


@dataclass(frozen=True)
class Sampler:
    """A sampler argument. The values may also be pyopencl's constants.

    normalized: coordinates run from 0 to 1, and do not count pixels.
    addressing: "none", "clamp_to_edge", "clamp", "repeat" or "mirrored_repeat".
    filter: "nearest" or "linear".
    """

    normalized: bool = False
    addressing: str | int = "clamp_to_edge"
    filter: str | int = "nearest"

    def __post_init__(self) -> None:
        for key, (first, names) in _SAMPLER_MODES.items():
            given = getattr(self, key)
            own = dict(enumerate(names, first)).get(given, str(given).lower())
            if own not in names:
                raise LabError(f"{key}={given!r} is not known. Choose {listed(names)}.")
            vars(self)[key] = own
        vars(self).update(normalized=bool(self.normalized))
        if "repeat" in str(self.addressing) and not self.normalized:
            raise LabError(f"addressing={self.addressing!r} needs normalized=True.")


@lru_cache(maxsize=256)  # which also keeps it alive, as a kernel does not
def sampler_in(context: cl.Context, sampler: Sampler) -> cl.Sampler:
    modes = (
        first + names.index(getattr(sampler, k)) for k, (first, names) in _SAMPLER_MODES.items()
    )
    return cl.Sampler(context, sampler.normalized, *modes)


def new_image(context: cl.Context, layout: ImageLayout, nbytes: int) -> cl.Image:
    kind, order, channel_type, sizes = layout
    form, flags = cl.ImageFormat(order, channel_type), cl.mem_flags.READ_WRITE
    try:
        buffer = cl.Buffer(context, flags, nbytes) if "buffer" in kind else None
        described = cl._cl.ImageDescriptor()  # create_image makes arrays of rows with one row
        described.image_type = getattr(cl.mem_object_type, KINDS[kind][0])
        described.shape = (sizes[0], 1, sizes[1]) if kind == "image1d_array_t" else sizes
        described.pitches, described.buffer = (0, 0), buffer
        described.num_mip_levels = described.num_samples = 0
        return cl.Image(context, flags, form, desc=described, _through_create_image=True)
    except cl.Error as error:
        raise LabError(
            f"{context.devices[0].name.strip()} cannot make an {kind} of {sizes} pixels in "
            f"{form}: {error}."
        ) from error


def image_copy(
    queue: cl.CommandQueue, layout: ImageLayout, target: Any, source: Any, start: int = 0
) -> Callable[..., Any]:
    """The call that copies between an image and a buffer, in which it lies from byte `start`."""
    whole = {"origin": (0, 0, 0), "region": (*layout.sizes, 1, 1)[:3]}
    # pyopencl's enqueue_copy does not know images of one dimension.
    is_back = isinstance(source, cl.Image)
    enqueue = (
        cl._cl._enqueue_copy_image_to_buffer if is_back else cl._cl._enqueue_copy_buffer_to_image
    )
    copy = partial(enqueue, src=source, dest=target, offset=start, **whole)
    if layout.kind == "image1d_array_t":
        image, buffer = (source, target) if is_back else (target, source)
        copy = partial(_copy_through_the_host, image, buffer, start, is_back, whole)
    return quirks.image_command(queue, copy)


def _copy_through_the_host(
    image: cl.Image,
    buffer: cl.Buffer,
    start: int,
    is_back: bool,
    whole: dict[str, Any],
    queue: cl.CommandQueue,
    wait_for: list[cl.Event] | None = None,
) -> cl.Event:
    """NVIDIA refuses to copy from a buffer to an array of rows."""
    size, flags = prod(whole["region"]) * image.element_size, cl.map_flags.READ | cl.map_flags.WRITE
    mapped, _ = cl.enqueue_map_buffer(queue, buffer, flags, start, size, "u1", wait_for=wait_for)
    move = cl._cl._enqueue_read_image if is_back else cl._cl._enqueue_write_image
    move(queue, image, hostbuf=mapped, **whole)
    return mapped.base.release(queue)


def format_of(given: Any) -> tuple[int, int]:
    """The channel order and type of a `pyopencl.ImageFormat`, or of their names or numbers."""
    if isinstance(given, cl.ImageFormat):
        return given.channel_order, given.channel_data_type
    try:
        order, channel_type = (
            each if isinstance(each, int) else int(getattr(names, each))
            for names, each in zip((cl.channel_order, cl.channel_type), given, strict=True)
        )
    except (AttributeError, TypeError, ValueError):
        raise LabError(
            f"format={given!r} is not a pyopencl.ImageFormat, or a channel order and a channel "
            "type such as ('RGBA', 'UNORM_INT8')."
        ) from None
    return order, channel_type


def kind_of(memory_type: int) -> str:
    return next(k for k, own in KINDS.items() if getattr(cl.mem_object_type, own[0]) == memory_type)


def channel_dtype(channel_type: int) -> np.dtype[Any]:
    """Pixels whose channels are packed together count as bytes."""
    return np.dtype(_CHANNEL_TYPES.get(cl.channel_type.to_string(channel_type, "%d"), "u1"))


def layout_of(
    name: str, array: NDArray[Any], kind: str, given: tuple[int, int] | None, calls: Collection[str]
) -> ImageLayout:
    """calls: the functions that the kernel is known to call with this image."""
    if kind not in KINDS:
        raise LabError(f"Argument {name!r} needs kind=, which is one of {listed(KINDS)}.")
    count = KINDS[kind][1]
    channels = array.shape[-1] if array.ndim > count else 1
    if array.ndim - count not in (0, 1) or not array.size or not (given or channels in _ORDERS):
        raise LabError(
            f"Argument {name!r} has the shape {array.shape}, but an {kind} takes "
            f"{counted(count, 'dimension')}, and perhaps a last one of 1, 2 or 4 channels."
        )
    used = {call.partition("_image")[2].replace("h", "f") for call in calls} & {"f", "i", "ui"}
    if given is None:
        fitting = [key for key, code in _CHANNEL_TYPES.items() if code == array.dtype.str[1:]]
        if not fitting:
            raise LabError(f"Argument {name!r} holds {array.dtype}, which no image does.")
        chosen = next((each for each in fitting if used == {_suffix(each)}), fitting[0])
        given = format_of((_ORDERS[channels], chosen))
    channel_type = cl.channel_type.to_string(given[1], "%d")
    if channel_type in _CHANNEL_TYPES:
        # A driver may take either sign for the other, but never an integer for a float.
        if used and ("f" in used) != (_suffix(channel_type) == "f"):
            raise LabError(
                f"Argument {name!r} is an image of {channel_type}, for which {min(calls)} gives "
                "undefined values. Give it another dtype or format=."
            )
        if (pixel := _pixel_bytes(given)) not in (None, channels * array.itemsize):
            raise LabError(
                f"Argument {name!r} has pixels of {counted(channels * array.itemsize, 'byte')}, "
                f"but those of its format have {pixel}."
            )
    return ImageLayout(kind, *given, array.shape[:count][::-1])


def _suffix(channel_type: str) -> str:
    return _SUFFIXES.get(channel_type.partition("_")[0], "f")


def _pixel_bytes(form: tuple[int, int]) -> int | None:
    try:
        return int(cl.ImageFormat(*form).itemsize)
    except cl.Error:  # pyopencl does not know every order
        return None
