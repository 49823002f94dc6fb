"""Choosing the work-items that stand for a whole launch, and following them.

A few work-items may do all of the work, so a blind sample can miss it. A survey first takes every
work-item through the kernel's branches and through each loop's first iteration. Warps that go the
same way make a stratum, and each stratum is sampled and weighted by itself.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.compiler import budget
from lab.compiler.dependence import Dependence
from lab.compiler.evaluator import Evaluator, Invocation
from lab.compiler.interpreter import WARP, Interpreter, Warps
from lab.compiler.reading import ParsedKernel
from lab.devices.guard import checkpoint

_WARPS, _MOST_STRATA = 256, 128
_BATCH = 1024  # warps that are surveyed at once
_SURVEY_EFFORT, _FEWEST_BATCHES = 12_000, 32  # about half a second; 2²⁰ work-items

Numbers = NDArray[np.int64]
Weights = NDArray[np.float64]


class Sample:
    """run: what the chosen work-items did, weighted up to the whole launch.
    varying: the values that may differ between work-items.
    estimated: the blocks whose visits may differ from the true ones.
    """

    def __init__(
        self, reading: ParsedKernel, launch: Invocation, arrays: Mapping[int, NDArray[Any]]
    ) -> None:
        """`arrays` are bytes, by their parameters' positions."""
        self._reading, self._launch, self._arrays = reading, launch, arrays
        self.dependence = dependence = Dependence(reading)
        self._sizes, self._local = (np.array((*each, 1, 1)[:3]) for each in launch[:2])
        self._groups = -(-self._sizes // self._local)
        self._per_group = -(-prod(self._local.tolist()) // WARP)
        self._total = prod(self._groups.tolist()) * self._per_group
        self._random = np.random.default_rng(0)
        self._surveyed = set[str]()  # branches that the strata account for in full
        self._is_complete = self._total <= _WARPS  # no warp is in doubt as to its stratum
        self.varying, parting = dependence.varying(self._settled().__contains__)
        if parting and not self._is_complete:
            numbers, weights = map(np.concatenate, zip(*self._strata(), strict=True))
        else:
            numbers, weights = self._spread(0, self._total, _WARPS)
        self.run = Interpreter(reading, dependence, launch, arrays, self._warps(numbers, weights))
        self.run.follow()
        self.estimated = set[str]()
        for block in set(parting) - self._surveyed:
            if not self._is_complete or (weights[self.run.warps_in(block)] != 1).any():
                self.estimated |= dependence.controlled(block)[0]

    def _settled(self) -> set[str]:
        """Such as the guard `i < n`, where n is the size of the range."""
        reading, found = self._reading, set[str]()
        evaluator = Evaluator(reading.function, reading.flow, reading.memory, self._launch)
        with budget.limited(), suppress(RecursionError):
            found.update(filter(evaluator.is_settled, self.dependence.branches))
        return found

    def _strata(self) -> Iterator[tuple[Numbers, Weights]]:
        """The warps that stand for each stratum. A small stratum is taken whole."""
        effort = self._survey(np.arange(min(self._total, _BATCH)))[0].effort
        room = max(_SURVEY_EFFORT // effort, _FEWEST_BATCHES) * _BATCH
        self._is_complete = self._total <= room
        end = min(room, self._total) // 4  # what differs is most often at an end of the range
        edges = [(0, end), (end, self._total - end), (self._total - end, self._total)]
        parts = (self._spread(*each, room - 2 * end) for each in edges)
        numbers, weights = map(np.concatenate, zip(*parts, strict=True))
        undecided, signatures = set[str](), []
        for start in range(0, len(numbers), _BATCH):
            checkpoint()
            run, own = self._survey(numbers[start : start + _BATCH])
            undecided |= run.guesses.keys() | run.doubtful
            signatures.append(own)
        exact, rough = (np.unique(each, return_inverse=True)[1] for each in np.hstack(signatures))
        strata = exact if exact.max() < _MOST_STRATA else rough % _MOST_STRATA
        if self._is_complete and strata is exact:
            flow = self._reading.flow
            self._surveyed = {name for name in flow.order if not flow.loops[name]} - undecided
        for stratum in range(count := strata.max() + 1):
            own, weight = numbers[strata == stratum], weights[strata == stratum]
            wanted = int(_WARPS * max(1 / count, weight.sum() / self._total))
            if len(own) <= wanted:
                yield own, weight
                continue
            # A group's first warp may do more than its others, so each place gets its share.
            order = np.argsort(own % self._per_group, kind="stable")
            places = (np.arange(wanted) + self._random.random(wanted)) * weight.sum() / wanted
            chosen = order[np.searchsorted(weight[order].cumsum(), places)]
            yield own[chosen], np.full(wanted, weight.sum() / wanted)

    def _survey(self, numbers: Numbers) -> tuple[Interpreter, NDArray[np.int64]]:
        """With two hashes for each warp: of how many enter each block, and of which are entered."""
        warps = self._warps(numbers, np.ones(len(numbers)))
        run = Interpreter(self._reading, self.dependence, self._launch, self._arrays, warps, True)
        run.follow()
        ranks = self._reading.flow.rank
        keys = np.random.default_rng(0).integers(2**48, size=len(ranks))
        signatures = np.zeros((2, len(numbers)), np.int64)
        for block, mask in run.entered.items():
            counts = np.bitwise_count(np.packbits(mask).view(np.uint32))
            signatures += keys[ranks[block]] * np.array([counts, counts > 0])
        return run, signatures

    def _spread(self, first: int, end: int, most: int) -> tuple[Numbers, Weights]:
        """Warps from all over that part of the range."""
        if end - first <= most:
            return np.arange(first, end), np.ones(end - first)
        edges = first + np.arange(most + 1) * (end - first) // most
        return self._random.integers(edges[:-1], edges[1:]), np.diff(edges).astype(float)

    def _warps(self, numbers: Numbers, weights: Weights) -> Warps:
        group, warp = np.divmod(numbers, self._per_group)
        items, places = self._local.prod(), np.arange(self._per_group * WARP).reshape(-1, WARP)
        within = np.array(np.unravel_index(places % items, self._local, order="F"))[:, warp]
        corners = np.array(np.unravel_index(group, self._groups, order="F")) * self._local[:, None]
        ids = (corners[:, :, None] + within).reshape(3, -1)
        alive = (places < items)[warp].ravel() & (ids < self._sizes[:, None]).all(axis=0)
        return Warps(ids, alive, weights)
