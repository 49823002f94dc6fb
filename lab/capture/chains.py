"""Making a chain of a capture's steps, with a record of what the program's own steps gave.

Uploads, fills and copies become small kernels, so that they too can be split.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.capture.arrays import C_TYPES, Arrays, with_overlaps_shared
from lab.capture.replay import Contents, Made, Place, Replay, recorded_step
from lab.compiler.kernel import Kernel
from lab.jobs.job import Job
from lab.jobs.recorded import NO_RESULTS, Piece, Recorded, RecordedStep
from lab.jobs.work import Chain, signature_of
from lab.memory.elements import as_bytes, page_aligned
from lab.records.boxes import Box, Ranges
from lab.records.errors import LabError
from lab.records.files import internal_source
from lab.records.launches import Copy, Fill, Launch, Step, Steps, View, views_of

_LONG_CHAIN = 64  # steps; a loop of more is quicker to prepare and to balance as repetitions


class _Upload(NamedTuple):
    """`origin` is the byte of the buffer at which the snapshot starts."""

    target: View
    snapshot: int
    origin: int


Move = Step | _Upload


def chain_of(replay: Replay, rows: range) -> Chain:
    """`rows` are places among the launches."""
    steps, titles = _between(replay.steps, rows), _titles(replay.steps.launches)[rows.start :]
    moves = _those_that_matter(steps, replay.steps.gap)
    views = [view for step in steps for view in views_of(step)]
    used = {view.buffer for move in moves for view in views_of(move)}
    arrays = Arrays([view for view in views if view.buffer in used], replay.steps.snapshots)
    bare = list(map(_bare, moves))
    # Launches come first, since they show what types the other steps move.
    distinct = sorted(dict.fromkeys(bare), key=lambda move: not isinstance(move, Launch))
    replay.start_reading(each for each in distinct if isinstance(each, Launch))
    made = {move: _jobs_of(move, replay, arrays) for move in distinct}
    jobs = [job for move in bare for job in made[move].jobs]
    period = _period(jobs) if len(jobs) > _LONG_CHAIN else len(jobs)
    chain, record, names = Chain(jobs[:period], len(jobs) // period), _Record(), iter(titles)
    numbers = cycle(range(period))
    for move, key in zip(moves, bare, strict=True):
        own = list(islice(numbers, len(made[key].jobs)))
        contents = replay.contents(_arguments(move, replay.steps), made[key], own)
        record.add(next(names) if isinstance(move, Launch) else "", len(own), contents)
        if isinstance(move, _Upload) and (uploaded := contents[0][2]):
            record.inputs.append(uploaded._replace(position=1))
        if isinstance(move, Fill):
            record.inputs.append(Piece(own[0], 1, 0, as_bytes(made[key].jobs[0].args[1]).copy()))
    launches = replay.steps.launches[rows.start : rows.stop]
    kept = record.inputs, record.outputs(), record.steps, launches[0].device
    vars(chain).update(
        recorded=Recorded(signature_of(chain), *kept, replay.risks_barriers(launches))
    )
    return chain


def up_to(chain: Chain, row: int) -> tuple[list[Chain], Job]:
    """The parts of a whole capture's chain that lead up to a launch, and that launch's job."""
    assert chain.recorded
    steps = chain.recorded.steps
    place = [place for place, step in enumerate(steps) if step.title][row]
    count = sum(step.jobs for step in steps[:place]) + steps[place].jobs // 2
    rounds, rest = divmod(count, len(chain.jobs))
    parts = (chain.jobs, rounds), (chain.jobs[:rest], 1)
    job = replace(job := chain.jobs[rest], args=with_overlaps_shared(job.args))
    return [Chain(*part) for part in parts if all(part)], replace(job, recorded=NO_RESULTS)


class _Record:
    """Finds the arrays' first and last contents, as the chain's steps are added in order."""

    def __init__(self) -> None:
        self.steps, self.inputs = list[RecordedStep](), list[Piece]()
        self._seen = defaultdict[int, Ranges](Ranges)
        self._contents: list[tuple[View, Piece | None]] = []  # each replaces those before it

    def add(self, title: str, jobs: int, contents: Sequence[Contents]) -> None:
        self.steps.append(recorded_step(title, jobs, contents))
        for view, first, last in contents:
            fresh = self._seen[view.buffer].gaps(view.box)
            self._seen[view.buffer] = self._seen[view.buffer].plus(view.box)
            self.inputs += [_part(first, view, box) for box in fresh if first]
            # The step that changed some bytes is the one that knows their type.
            is_same = first and last and first.data.ctypes.data == last.data.ctypes.data
            for box in fresh if is_same else [view.box]:
                part = _part(last, view, box) if last else None
                self._contents.append((View(view.buffer, box.start, box.end), part))

    def outputs(self) -> list[Piece]:
        found, settled = list[Piece](), defaultdict[int, Ranges](Ranges)
        for view, piece in reversed(self._contents):
            found += [_part(piece, view, e) for e in settled[view.buffer].gaps(view.box) if piece]
            settled[view.buffer] = settled[view.buffer].plus(view.box)
        return found


def _part(piece: Piece, view: View, box: Box) -> Piece:
    """Some of a piece that holds all of the view."""
    start = box.start - view.start
    return piece._replace(start=piece.start + start, data=piece.data[start : start + box.size])


def _between(steps: Steps, rows: range) -> list[Step]:
    """Those launches, and the fills and copies that lead up to each."""
    places = [i for i, step in enumerate(steps.steps) if isinstance(step, Launch)]
    end = None if rows.stop == len(places) else places[rows.stop - 1] + 1
    return steps.steps[places[rows.start - 1] + 1 if rows.start else 0 : end]


def _titles(launches: Sequence[Launch]) -> list[str]:
    calls, titles = Counter[str](), []
    for row, launch in enumerate(launches):
        titles.append(f"launch {row} (call {calls[launch.name]} of {launch.name})")
        calls[launch.name] += 1
    return titles


def _those_that_matter(steps: Sequence[Step], gap: str) -> list[Move]:
    """An upload, a fill or a copy is left out unless its bytes can reach a launch."""
    used = {view.buffer for step in steps if isinstance(step, Launch) for view in views_of(step)}
    for step in reversed(steps):
        if isinstance(step, Copy) and step.target.buffer in used:
            used.add(step.source.buffer)
    moves, known = list[Move](), defaultdict[int, Ranges](Ranges)
    for step in steps:
        matters = isinstance(step, Launch) or (step.target.buffer in used and step.target.box.size)
        is_read = isinstance(step, Launch) or (isinstance(step, Copy) and step.rectangle)
        own = [view for view in views_of(step) if view.buffer in used]
        for view in (v for v in own if is_read or v is not getattr(step, "target", None)):
            if view.snapshot is not None:
                parts = (View(view.buffer, *part) for part in view.uploads)
                moves += [_Upload(part, view.snapshot, view.start) for part in parts]
            elif view.uploads or (matters and known[view.buffer].gaps(view.box)):
                why = getattr(step, "lack", "") or gap or "a copy's source has no snapshot"
                raise LabError(f"Some of the chain's data is missing, because {why}.")
        for view in own if matters else ():
            known[view.buffer] = known[view.buffer].plus(view.box)
        moves += [step] if matters else []
    return moves


def _bare(move: Move) -> Move:
    """The step without the details that differ from one time round a loop to the next."""

    def bare(each: Any) -> Any:
        return each.bare if isinstance(each, View) else each

    if isinstance(move, Launch):
        return move._replace(args=tuple(map(bare, move.args)), lack="")
    return type(move)(*map(bare, move))


def _arguments(move: Move, steps: Steps) -> Sequence[object]:
    """What a step has in the place of each of its job's arguments."""
    if isinstance(move, _Upload):
        end = move.origin + steps.snapshots[move.snapshot].size
        return [View(move.target.buffer, move.origin, end, result=move.snapshot)]
    return move.args if isinstance(move, Launch) else views_of(move)[::-1]


def _jobs_of(move: Move, replay: Replay, arrays: Arrays) -> Made:
    if isinstance(move, Launch):
        return _launching(replay.made(move, arrays), arrays)
    views, rectangle = views_of(move)[::-1], move.rectangle if isinstance(move, Copy) else None
    sizes = (rectangle.region[0], *rectangle[1], *rectangle[2]) if rectangle else ()
    dtype = arrays.dtype_for(views, sizes)
    own = [arrays.typed(view, dtype) for view in views]
    if isinstance(move, _Upload):
        data, start = page_aligned(move.target.box.size), move.target.start - move.origin
        data[:] = replay.steps.snapshots[move.snapshot][start : start + data.size]
        job = _moving("upload", own[0], data.view(dtype))
    elif isinstance(move, Fill):
        pattern = np.frombuffer(move.pattern * -(-dtype.itemsize // len(move.pattern)), dtype)
        job = _moving("fill", own[0], pattern.copy(), np.uint32(pattern.size))
    elif rectangle:
        (width, *counts), *both = rectangle
        pitches = [tuple(each // dtype.itemsize for each in pair) for pair in reversed(both)]
        job = _moving("copy_rect", *own, *pitches)
        job = replace(job, global_size=(width // dtype.itemsize, *counts))
    else:
        job = _moving("copy", *own)
    return Made([job], {i: Place(0, i, view) for i, view in enumerate(views)})


def _launching(made: Made, arrays: Arrays) -> Made:
    """A binary cannot move a pointer, so a view that starts inside a buffer is copied for it."""
    (job,), args = made.jobs, list(made.jobs[0].args)
    inside = [own for own in made.places.values() if arrays.starts_inside(own.view)]
    if not (job.kernel.assembled.binary and inside):
        return made
    twins = {own.view: page_aligned(own.view.box.size) for own in inside}
    for _, position, view in inside:
        args[position] = twins[view].view(args[position].dtype)
    pairs = [(arrays.typed(view, arrays.dtype_for([view])), twin) for view, twin in twins.items()]
    jobs = [_moving("copy", twin.view(own.dtype), own) for own, twin in pairs]
    jobs.append(replace(job, args=tuple(args)))
    jobs += [_moving("copy", own, twin.view(own.dtype)) for own, twin in pairs]
    places = {
        i: Place([*twins].index(own.view), 1, own.view)
        if own in inside
        else own._replace(job=len(twins))
        for i, own in made.places.items()
    }
    return Made(jobs, places)


def _period(jobs: list[Job]) -> int:
    count = len(jobs)
    return next(n for n in range(1, count + 1) if not count % n and jobs[n:] == jobs[: count - n])


def _moving(name: str, target: NDArray[Any], *others: Any) -> Job:
    return Job(_mover(name, C_TYPES[target.dtype.str[1:]]), target.size, [target, *others])


@lru_cache
def _mover(name: str, element: str) -> Kernel:
    return Kernel(internal_source("replay"), f"captured_{name}", f"-DELEMENT={element}")
