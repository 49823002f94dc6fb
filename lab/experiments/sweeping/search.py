"""Searching a grid that is too large to try whole.

A forest of regression trees learns the times of the points tried so far. The next points are those
that it hopes most of, among all the legal ones. The same times give the same next points, so a
search that resumes from a store retraces its steps.
"""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.analysis.standings import numbers_in
from lab.analysis.verdict import CLEARLY_SLOW
from lab.experiments.sweeping.transports import SCREENING_RUNS, Effort
from lab.records import progress
from lab.records.errors import LabError
from lab.records.points import Point

Measure = Callable[[Sequence[int], Effort, bool], None]  # the last: all in one place

_FEWEST_AT_ONCE, _MOST_AT_ONCE, _ROUNDS = 4, 8, 12
_FINALISTS = 5
_RANDOM_PART, _FEWEST_RANDOM, _MOST_RANDOM = 0.15, 4, 30
_TREES, _MOST_CANDIDATES = 32, 5000
_HOPE = 0.5  # standard deviations of the trees' predictions


class Search:
    def __init__(self, labels: Sequence[Mapping[str, Any]], seed: int) -> None:
        try:
            from sklearn.ensemble import ExtraTreesRegressor
        except ModuleNotFoundError as error:
            raise LabError("trials= needs scikit-learn: pip install 'splitlab[tune]'.") from error
        self._forest = ExtraTreesRegressor(_TREES, max_features=0.7, random_state=seed % 2**32)
        self._features = _features(labels)
        self._untried = random.Random(seed).sample(range(len(labels)), len(labels))

    def next(self, scores: Mapping[int, float], count: int, trials: int) -> list[int]:
        """`scores` are of the points tried: each one's time over the best, or inf if it failed."""
        chosen = self._untried[:count]
        at_random = min(max(_RANDOM_PART * trials, _FEWEST_RANDOM), _MOST_RANDOM)
        if len(scores) >= at_random and min(scores.values()) < math.inf:
            candidates, tried = self._untried[:_MOST_CANDIDATES], sorted(scores)
            self._untried = self._untried[len(candidates) :] + candidates
            # As speeds, the slow points are all alike, and the trees attend to the quick ones.
            self._forest.fit(self._features[tried], [1 / scores[index] for index in tried])
            rows = self._features[candidates]
            speeds = [tree.predict(rows, check_input=False) for tree in self._forest.estimators_]
            hopes = np.mean(speeds, axis=0) + _HOPE * np.std(speeds, axis=0)
            chosen = [candidates[place] for place in np.argsort(-hopes, kind="stable")[:count]]
        for index in chosen:
            self._untried.remove(index)
        return chosen


def search_among(
    search: Search, measure: Measure, points: Sequence[Point], trials: int, final: Effort
) -> None:
    """Try a few points at a time, briefly, and then time the best few properly."""
    # The builds and checks of those overlap, or go to several workers.
    at_once = min(max(trials // _ROUNDS, _FEWEST_AT_ONCE), _MOST_AT_ONCE)
    seconds, best = dict[int, float](), dict[str, float]()
    while len(seconds) < trials:
        scores = {i: each / best.get(points[i].problem, 1) for i, each in seconds.items()}
        chosen = search.next(scores, min(at_once, trials - len(seconds)), trials)
        limits = {problem: CLEARLY_SLOW * each for problem, each in best.items()}
        with progress.within(f"{len(seconds)} of {trials} tried"):
            measure(chosen, final._replace(screening=limits), False)
        for index in chosen:
            samples, problem = points[index].samples, points[index].problem
            # A stored finalist has more samples, which the first search had not seen by now.
            count = 1 if samples and samples[0] > limits.get(problem, math.inf) else SCREENING_RUNS
            seconds[index] = max(min(samples[:count], default=math.inf), 1e-9)
            if samples:
                best[problem] = min(best.get(problem, math.inf), seconds[index])
    _time_the_best(measure, {index: points[index] for index in sorted(seconds)}, final)


def _time_the_best(measure: Measure, tried: Mapping[int, Point], effort: Effort) -> None:
    """Go on until no point that was only screened is ranked first."""
    timed, enough = set[int](), effort.budget.repeats or SCREENING_RUNS + 1
    while True:
        ranked: dict[str, list[int]] = {}
        for index in sorted(tried, key=lambda i: median(tried[i].samples or [math.inf])):
            if tried[index].samples:
                ranked.setdefault(tried[index].problem, []).append(index)
        finalists = [
            index
            for own in ranked.values()
            if own[0] not in timed and len(tried[own[0]].samples) < enough
            for index in own[:_FINALISTS]
        ]
        if not finalists:
            return
        measure(finalists, effort, True)
        timed.update(finalists)


def _features(labels: Sequence[Mapping[str, Any]]) -> NDArray[np.float32]:
    """A column of ranks for each number in a name's labels, or else one for each of its labels."""
    columns = []
    for name in dict.fromkeys(name for each in labels for name in each):
        own = [each.get(name) for each in labels]
        numbers = {label: numbers_in(label) for label in dict.fromkeys(own)}
        if all(numbers.values()) and len(set(map(len, numbers.values()))) == 1:
            parts = list(np.array([numbers[label] for label in own]).T)
            parts += [np.prod(parts, axis=0)] * (len(parts) > 1)
            columns += [np.unique(part, return_inverse=True)[1] for part in parts]
        else:
            columns += [np.array([each == label for each in own]) for label in numbers]
    return np.ascontiguousarray(np.transpose(columns), np.float32)
