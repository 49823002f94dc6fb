"""What a captured program did to its buffers, as plain data from which jobs can be made."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lab.records.trace import Sizes
from lab.records.units import Bytes


class ProgramText(NamedTuple):
    """A source with its headers and macros written into it. `files` are the names and texts."""

    text: str
    options: tuple[str, ...]
    files: tuple[tuple[str, str], ...]


class View(NamedTuple):
    """Bytes of a buffer. Those of a sub-buffer are counted from the start of the whole.

    snapshot: the number of the one that holds these bytes as they were before the command.
    uploads: the parts that the host had written since the last command that used them.
    """

    buffer: int
    start: int
    end: int
    snapshot: int | None = None
    uploads: tuple[tuple[int, int], ...] = ()


Argument = View | bytes | int | None  # a buffer, a value, bytes of local memory, or a null pointer


class Launch(NamedTuple):
    """refusal: why it cannot be replayed at all. lack: why a snapshot is missing."""

    name: str
    device: str
    program: int | None
    global_size: tuple[int, ...]
    local_size: Sizes
    offset: Sizes
    args: tuple[Argument, ...]
    refusal: str = ""
    lack: str = ""


class Fill(NamedTuple):
    target: View
    pattern: bytes


class Copy(NamedTuple):
    source: View
    target: View


Step = Launch | Fill | Copy


@dataclass
class Steps:
    """gap: why the snapshots do not suffice to replay the steps in order, if they do not."""

    steps: list[Step] = field(default_factory=list)
    programs: list[ProgramText] = field(default_factory=list)
    snapshots: list[Bytes] = field(default_factory=list)
    gap: str = ""

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


def views_of(step: Step) -> list[View]:
    return [
        each for each in (step.args if isinstance(step, Launch) else step) if isinstance(each, View)
    ]
