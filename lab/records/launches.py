"""What a captured program did to its buffers, as plain data from which jobs can be made."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lab.records.boxes import Box
from lab.records.trace import Sizes
from lab.records.units import Bytes

# The variables that change how a driver compiles or runs a kernel. A saved capture may name no
# other, since they go into the environment of the lab's own processes.
DRIVER_SETTING = (
    r"^(POCL_(AFFINITY|CPU_MAX_CU_COUNT|MAX_PTHREAD_COUNT|VECTORIZER_\w+|WORK_GROUP_\w+"
    r"|FULL_REPLICATION_THRESHOLD)|CL_CONFIG_(USE_VECTORIZER|CPU_(TARGET_ARCH|VECTORIZER_MODE"
    r"|TBB_NUM_WORKERS|RT_LOOP_UNROLL_FACTOR|FORCE_\w+))|DPCPP_CPU_\w+)$"
)


class ProgramText(NamedTuple):
    """A source with its headers and macros written into it. `files` are the names and texts.

    libraries: the units that were compiled by themselves, and linked with it.
    binary: if it has no source, the number of the snapshot that holds its binary or its SPIR-V.
    device: the name of the one that the binary is for.
    """

    text: str
    options: tuple[str, ...]
    files: tuple[tuple[str, str], ...]
    libraries: tuple["ProgramText", ...] = ()
    binary: int | None = None
    device: str = ""


class ImageLayout(NamedTuple):
    """kind: such as "image2d_t". The order and the channel type are OpenCL's numbers.
    sizes: they start with the width, and those of an array of images end with their count.
    """

    kind: str
    order: int
    channel_type: int
    sizes: tuple[int, ...]


class SamplerModes(NamedTuple):
    """The modes are OpenCL's numbers."""

    normalized: bool
    addressing: int
    filter: int


class View(NamedTuple):
    """Bytes of a buffer, an image, or an allocation of SVM or USM.

    Those of a sub-buffer are counted from the start of the whole, and an image's rows have no gaps.

    snapshot, result: the numbers of the snapshots of these bytes before the step, and after it.
    uploads: the parts that something other than a step had written since their last use.
    offset: of the kernel's pointer, from `start`.
    """

    buffer: int
    start: int
    end: int
    snapshot: int | None = None
    uploads: tuple[tuple[int, int], ...] = ()
    result: int | None = None
    offset: int = 0
    image: ImageLayout | None = None

    @property
    def box(self) -> Box:
        return Box(self.start, self.end)

    @property
    def bare(self) -> "View":
        """Without what differs from one time round a loop to the next."""
        return View(self.buffer, self.start, self.end, offset=self.offset, image=self.image)


# Bytes are a value, an int is so many bytes of local memory, and None is a null pointer.
Argument = View | SamplerModes | bytes | int | None


class Launch(NamedTuple):
    """name: as the timeline has it. `entry` is the kernel's name in its program, if that differs.
    refusal: why it cannot be replayed at all.
    lack: why a snapshot is missing.
    """

    name: str
    device: str
    program: int | None
    global_size: tuple[int, ...]
    local_size: Sizes
    offset: Sizes
    args: tuple[Argument, ...]
    refusal: str = ""
    lack: str = ""
    entry: str = ""


class Fill(NamedTuple):
    target: View
    pattern: bytes


class Rectangle(NamedTuple):
    """`region` is bytes in a row, rows, and slices. The pitches are for a row and for a slice."""

    region: tuple[int, int, int]
    source_pitches: tuple[int, int]
    target_pitches: tuple[int, int]


class Copy(NamedTuple):
    """With a rectangle, each view runs from its first byte to its last."""

    source: View
    target: View
    rectangle: Rectangle | None = None


Step = Launch | Fill | Copy


@dataclass
class Steps:
    """gap: why the snapshots do not suffice to replay all the steps in order, if they do not.
    settings: the program's environment variables that steer a driver.
    """

    steps: list[Step] = field(default_factory=list)
    programs: list[ProgramText] = field(default_factory=list)
    snapshots: list[Bytes] = field(default_factory=list)
    gap: str = ""
    settings: dict[str, str] = field(default_factory=dict)

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def can_be_retraced(self) -> bool:
        """Whether all the steps can be replayed, and the outcome held against the program's."""
        last = {view.buffer: (step, view) for step in self.steps for view in views_of(step)}
        used = {view.buffer for launch in self.launches for view in views_of(launch)}
        has_results = all(
            isinstance(step, Fill) or view.result is not None
            for step, view in map(last.__getitem__, used)
        )
        return has_results and not (self.gap or any(each.refusal for each in self.launches))


def views_of(step: tuple[object, ...]) -> list[View]:
    return [
        each for each in (step.args if isinstance(step, Launch) else step) if isinstance(each, View)
    ]
