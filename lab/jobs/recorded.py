"""What a captured program's own launches were given and gave, which a replay is held against."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lab.records.units import Bytes

OWN_RESULT = "the program's own result"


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
    possible_causes: of a replay that differs.
    is_confirmed: a run of the chain has been held against the outputs.
    """

    signature: object
    inputs: Sequence[Piece]
    outputs: Sequence[Piece]
    steps: Sequence[RecordedStep] = ()
    possible_causes: str = ""
    is_confirmed: bool = False


NO_RESULTS = Recorded(None, (), ())  # for a capture's job that has nothing to be held against
