"""The plain launch that a split one must agree with: the source as given, whole, on one device."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from threading import Thread
from time import perf_counter, sleep
from typing import Any

import numpy as np
import pyopencl as cl

from lab.compiler.programs import build
from lab.compiler.source import Source
from lab.devices import quirks
from lab.devices.discovery import Device
from lab.devices.guard import Activity, checkpoint, driver_calls
from lab.devices.pool import new_device_queue
from lab.devices.threads import first_done, in_background
from lab.memory.images import Sampler, image_copy, new_image, sampler_in
from lab.memory.store import MARGIN
from lab.records.errors import RunError, RunTimeout, Stopped
from lab.records.launches import ImageLayout
from lab.records.units import Bytes

_TYPE_NAME = cl.kernel_arg_info.TYPE_NAME
# A timeout is for a split run. One device may be slower, and may compile again at the launch.
_SLOWER, _COMPILE_SECONDS = 10, 3.0
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Unsplit:
    """Plain data, so that it can be sent to another process."""

    source: Source
    name: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    arrays: dict[tuple[int, ...], Bytes]  # by the positions that each is passed at
    values: dict[int, bytes | int | Sampler | None]  # an int is that many bytes of local memory
    overrun: Collection[tuple[int, ...]] = ()  # the arrays that it reads slightly outside of
    images: Mapping[int, tuple[ImageLayout, bool]] = field(default_factory=dict)  # and if written

    @driver_calls()
    def launch(self, device: Device, timeout: float | None = None) -> None:
        """Run it, and read every array back in place."""
        quirks.refuse_ids_that_would_wrap(device.handle, self.global_size)
        try:
            with Activity():
                self._launch(cl.CommandQueue(_context_of(device.handle)), timeout)
        except cl.Error as error:
            raise RunError(f"The unsplit launch failed on {device.name}: {error}") from error

    def _launch(self, queue: cl.CommandQueue, timeout: float | None) -> None:
        device_queue = self.source.enqueues and new_device_queue(queue.context, queue.device)
        building = queue.context, self.source.text, self.source
        built = in_background(build, *building, driver=queue.device.platform.name)
        kernel = cl.Kernel(first_done([built]).result(), self.name)
        memories, images = {}, {}
        for positions, raw in self.arrays.items():
            memories[positions] = _copy_of(raw, queue.context, positions in self.overrun)
            for position in positions:
                memory = memories[positions]
                if position in self.images:
                    layout, is_written = self.images[position]
                    image = new_image(queue.context, layout, raw.size)
                    image_copy(queue, layout, image, memory)()
                    images[image] = image_copy(queue, layout, memory, image) if is_written else None
                    memory = image
                kernel.set_arg(position, memory)
        for position, value in self.values.items():
            argument = cl.LocalMemory(value) if isinstance(value, int) else value
            argument = sampler_in(queue.context, value) if isinstance(value, Sampler) else argument
            if device_queue and kernel.get_arg_info(position, _TYPE_NAME) == "queue_t":
                argument = device_queue
            quirks.set_argument(kernel, position, argument)
        event = cl.enqueue_nd_range_kernel(queue, kernel, self.global_size, self.local_size)
        queue.flush()
        try:
            self._wait(event, timeout)
        except (KeyboardInterrupt, RunTimeout):
            quirks.exit_without_waiting((queue, kernel, memories, images, event))
            raise
        except Stopped:
            in_use = queue.context, queue, kernel, memories, images
            Thread(target=_see_out, args=(event, in_use), daemon=True).start()
            raise
        for copy_back in filter(None, images.values()):
            copy_back()
        for positions, raw in self.arrays.items():
            checkpoint()
            cl.enqueue_copy(queue, raw, memories[positions])
        queue.finish()

    def _wait(self, event: cl.Event, timeout: float | None) -> None:
        """Wait by polling, since a stranger's kernel may never end on this device."""
        start = perf_counter()
        while event.command_execution_status > 0:
            checkpoint()
            if timeout and perf_counter() - start > _SLOWER * timeout + _COMPILE_SECONDS:
                raise RunTimeout(
                    f"Even unsplit, {self.name} is still running on "
                    f"{event.command_queue.device.name}, far past the timeout of {timeout:g} s."
                )
            sleep(min((perf_counter() - start) / 10, _POLL_SECONDS))


@cache
def _context_of(device: cl.Device) -> cl.Context:
    """Making a context on a GPU, and dropping it, can take seconds if others use the GPU."""
    return cl.Context([device])


def _copy_of(raw: Bytes, context: cl.Context, has_margin: bool) -> cl.Buffer:
    contents = np.pad(raw, MARGIN) if has_margin else raw
    memory = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=contents)
    return memory.get_sub_region(MARGIN, raw.size) if has_margin else memory


def _see_out(event: cl.Event, _in_use: object) -> None:
    """A kernel cannot be cut short. Until it ends, later runs must know that they overlap it."""
    with Activity():
        while event.command_execution_status > 0:
            sleep(_POLL_SECONDS)


def plain_values(values: dict[int, Any]) -> dict[int, bytes | int | Sampler | None]:
    return {
        position: value.size if isinstance(value, cl.LocalMemory) else value
        for position, value in values.items()
    }
