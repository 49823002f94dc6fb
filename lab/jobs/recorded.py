"""What a captured program's own launches were given and gave, which a replay is held against."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lab.devices.discovery import discover
from lab.records.units import Bytes

OWN_RESULT = "the program's own result"
_PROGRAM_MAY_BE_WRONG = (
    "It may be the program's result that is wrong, since PoCL by default miscompiles some kernels "
    "with barriers. To find out, capture it again with POCL_WORK_GROUP_METHOD=cbs set. "
)


class Piece(NamedTuple):
    """Bytes of one array. `job` is the place in a chain of a job that has it as an argument."""

    job: int
    position: int
    start: int
    data: Bytes


class RecordedStep(NamedTuple):
    """title: of a launch. `jobs` is how many of a chain's stand for it."""

    title: str
    jobs: int
    before: Sequence[Piece]
    after: Sequence[Piece]


@dataclass(eq=False)
class Recorded:
    """signature: of the work as it was made, which covers all but its kernels and arrays' contents.
    outputs: the arrays' final contents, as far as the capture kept them.
    steps: in order, through all of a chain's repetitions.
    device: the name of the one that the program's first launch ran on.
    risks_barriers: it has barriers, and ran without the setting that makes PoCL's safe.
    is_confirmed: a run of the chain has been held against the outputs.
    """

    signature: object
    inputs: Sequence[Piece]
    outputs: Sequence[Piece]
    steps: Sequence[RecordedStep] = ()
    device: str = ""
    risks_barriers: bool = False
    is_confirmed: bool = False

    @property
    def possible_causes(self) -> str:
        """Of a replay that differs."""
        is_at_risk = self.risks_barriers and any(
            (each.name, each.driver) == (self.device, "PoCL") for each in discover()
        )
        return _PROGRAM_MAY_BE_WRONG * is_at_risk + (
            f"The program ran on {self.device}, and another driver may round differently. Or the "
            "kernel may depend on a race, on memory that was never written, or on something that "
            "a capture does not keep, such as a vendor's build option."
        )


NO_RESULTS = Recorded(None, (), ())  # for a capture's job that has nothing to be held against
