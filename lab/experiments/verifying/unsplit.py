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

Positions = tuple[int, ...]  # of the parameters that one array is passed to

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
    arrays: dict[Positions, Bytes]
    values: dict[int, bytes | int | Sampler | None]  # an int is that many bytes of local memory
    overrun: Collection[Positions] = ()  # the arrays that it reads slightly outside of
    images: Mapping[int, tuple[ImageLayout, bool]] = field(default_factory=dict)  # and if written

    @driver_calls()
    def launch(self, device: Device, timeout: float | None = None) -> None:
        """Run it, and read every array back in place."""
        quirks.refuse_ids_that_would_wrap(device.handle, self.global_size)
        try:
            with Activity():
                self._launch(cl.CommandQueue(context_of(device.handle)), timeout)
        except cl.Error as error:
            raise RunError(f"The unsplit launch failed on {device.name}: {error}") from error

    def _launch(self, queue: cl.CommandQueue, timeout: float | None) -> None:
        building = queue.context, self.source.text, self.source
        built = in_background(build, *building, driver=queue.device.platform.name)
        kernel, arguments = (
            cl.Kernel(first_done([built]).result(), self.name),
            OnDevice(self, queue),
        )
        arguments.give_to(kernel)
        event = cl.enqueue_nd_range_kernel(queue, kernel, self.global_size, self.local_size)
        queue.flush()
        try:
            self._wait(event, timeout)
        except (KeyboardInterrupt, RunTimeout):
            quirks.exit_without_waiting((kernel, arguments, event))
            raise
        except Stopped:
            Thread(
                target=_see_out, args=(event, (queue.context, kernel, arguments)), daemon=True
            ).start()
            raise
        for positions, raw in self.arrays.items():
            checkpoint()
            arguments.fetch(positions, raw)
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


class OnDevice:
    """A launch's arguments in a device's memory. Arrays go by their positions."""

    def __init__(self, launch: Unsplit, queue: cl.CommandQueue) -> None:
        self._launch, self._queue, context = launch, queue, queue.context
        self._device_queue = launch.source.enqueues and new_device_queue(context, queue.device)
        self._buffers, self._images = dict[Positions, cl.Buffer](), dict[int, cl.Image]()
        self._starts: dict[Positions, cl.Buffer] = {}
        for positions, raw in launch.arrays.items():
            self._buffers[positions] = _copy_of(raw, context, positions in launch.overrun)
            for position in launch.images.keys() & positions:
                self._images[position] = new_image(context, launch.images[position][0], raw.size)
            self._fill_images(positions)
        self._values = {
            position: sampler_in(context, value) if isinstance(value, Sampler) else value
            for position, value in launch.values.items()
        }

    def give_to(self, kernel: cl.Kernel) -> None:
        for positions, buffer in self._buffers.items():
            for position in positions:
                kernel.set_arg(position, self._images.get(position, buffer))
        for position, value in self._values.items():
            argument = cl.LocalMemory(value) if isinstance(value, int) else value
            if self._device_queue and kernel.get_arg_info(position, _TYPE_NAME) == "queue_t":
                argument = self._device_queue
            quirks.set_argument(kernel, position, argument)

    def restore(self, positions: Positions) -> None:
        """Put back what an array held at first, from a copy that stays on the device."""
        if positions not in self._starts:
            self._starts[positions] = _copy_of(
                self._launch.arrays[positions], self._queue.context, False
            )
        cl.enqueue_copy(self._queue, self._buffers[positions], self._starts[positions])
        self._fill_images(positions)

    def fetch(self, positions: Positions, into: Bytes) -> None:
        buffer = self._buffers[positions]
        for position in self._images.keys() & positions:
            layout, is_written = self._launch.images[position]
            if is_written:
                image_copy(self._queue, layout, buffer, self._images[position])()
        cl.enqueue_copy(self._queue, into, buffer)

    def _fill_images(self, positions: Positions) -> None:
        for position in self._images.keys() & positions:
            layout, _ = self._launch.images[position]
            image_copy(self._queue, layout, self._images[position], self._buffers[positions])()


@cache
def context_of(device: cl.Device) -> cl.Context:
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
