"""Finding the best variant of one launch.

Each round tries some changes on top of the best so far, and keeps one that gains 3%:

1. The user's own variants.
2. What the lab knows and the compiler does not: `restrict` and constants. They often pay only with
   a later change, so they are kept unless they cost something.
3. Other groups and swapped dimensions; then unrolling, alignment, registers and several items, for
   as long as one gains.
4. Each number halved and doubled, for as long as one gains.
5. The changes that cost accuracy.
6. Each change is taken out again, and then each constant. One that is not missed stays out, which
   leaves fewer conditions.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from lab.analysis.verdict import Speedup
from lab.compiler.variants.draft import LOSSY, Changes, Impossible, Rewritten
from lab.experiments.measuring import Budget
from lab.experiments.tuning import moves
from lab.experiments.tuning.edits import Edited
from lab.experiments.tuning.kernels import Form, items_by_sizes
from lab.experiments.tuning.trials import Children, Example, Try
from lab.memory.mismatch import Tolerance

LOSSY_RTOL = 1e-3
_GAIN, _LARGE_GAIN = 1.03, 1.1
_CONTENDER, _MOST_CONTENDERS = 1.2, 3  # by its first run, at most so much slower than the best
_MOST_ROUNDS = 3  # of one kind
_LEAST_SERVED = 0.9  # where the range varies, a group that suits one launch may fit few others
_ROUND = Budget(0.1, fewest=3, most=12)
_WEIGHING = Budget(0.25, fewest=6, most=20)  # a change, whose worth is then told
_UNPROVEN = (
    "This launch changes nothing or gives zeros, so its data cannot show an edit to be right."
)


class Wishes(NamedTuple):
    fast_math: bool
    tolerance: Tolerance

    @property
    def most_error(self) -> float:
        """For a change that costs accuracy."""
        return LOSSY_RTOL if self.tolerance.rtol is None else self.tolerance.rtol


class Search:
    """texts: the original under the name "", and the user's variants.
    worth: for each of the best's changes, how much faster the best is than it would be without.
    lossy: the fastest that costs accuracy, with its gain over the best, unless it is the best.
    """

    def __init__(
        self,
        texts: Mapping[str, Edited],
        form: Form,
        example: Example,
        children: Children,
        wishes: Wishes,
        tell: Callable[[Sequence[Try]], object],
    ) -> None:
        self._tell = tell
        self._texts, self._steady, self._example = texts, form.steady, example
        self._items = items_by_sizes(form.uses)
        self._children, self._wishes, self._deadline = children, wishes, inf
        self.original = self.best = Try("", Changes(), texts[""].rewritten(form.steady, Changes()))
        self._tries = {("", Changes()): self.original}
        self.worth: dict[str, Speedup] = {}
        self.lossy: tuple[Try, Speedup] | None = None
        self.was_cut_short = False

    @property
    def tries(self) -> list[Try]:
        return [each for each in dict.fromkeys(self._tries.values()) if each.child]

    def start(self) -> None:
        """Check and time the original."""
        self._children.allow(None, inf)
        self._children.check([self.original], self._example, self._wishes.tolerance)
        self._children.time([self.original], self._example, Budget(0, repeats=2))
        self._seconds = self.original.seconds

    def run(self, seconds: float) -> None:
        call, device, start = self._steady.call, self._children.device, monotonic()
        self._until(start + 0.7 * seconds)
        self._try_edits()
        known = self._possible(moves.KNOWN)
        all_known = self.best.changes.also(*known)
        alone = (Changes().also(name) for name in known)
        self._round([all_known, *alone], favourite=all_known)
        # A kernel with a race gives another answer when its work-items run in another order.
        has_race = any(e.footprint and e.footprint.dependence for e in self._example.binding.usages)
        if not has_race:
            self._round(moves.shapes(self.best.changes, call, device))
        can_unroll = bool(self._try(self.best.edit, Changes(unroll=moves.UNROLLINGS[0])))
        for _ in range(_MOST_ROUNDS):
            tried = moves.loops_and_items(self.best.changes, call, device, can_unroll)
            if not self._round(each for each in tried if not (has_race and each.items)):
                break
        for _ in range(_MOST_ROUNDS * (not has_race)):
            if not self._round(moves.neighbours(self.best.changes, call, device)):
                break
        self._until(start + 0.9 * seconds)
        if self._wishes.fast_math:
            self._try_lossy()
        self._prune()
        if not self._wishes.fast_math:
            self._try_lossy()
        self._children.allow(self._seconds, inf)

    def _until(self, deadline: float) -> None:
        """What has begun may take a little longer."""
        self._deadline = deadline
        self._children.allow(self._seconds, deadline + max(1.0, 10 * self._seconds))

    def _try_edits(self) -> None:
        tries = [self._try(name, Changes()) for name in self._texts if name]
        edits = [each for each in tries if each]
        self._children.check(edits, self._example, self._wishes.tolerance, is_thorough=True)
        for each in (each for each in edits if each.is_ok and not self._example.is_telling):
            each.point.status, each.point.message = "unproven", _UNPROVEN
        self._keep_the_best([each for each in edits if each.child])

    def _possible(self, names: Iterable[str]) -> list[str]:
        changes = self.best.changes
        return [n for n in names if self._try(self.best.edit, changes.also(n))]

    def _try(self, edit: str, changes: Changes) -> Try | None:
        """Changes that come to the same text and launch are one try."""
        if (edit, changes) not in self._tries:
            try:
                own = Try(edit, changes, self._texts[edit].rewritten(self._steady, changes))
            except Impossible:
                return None
            if not edit and self._part_served(own.made) < _LEAST_SERVED:
                return None
            call = self._steady.call
            twins = (e for e in self._tries.values() if e.runnable(call) == own.runnable(call))
            self._tries[edit, changes] = next(twins, own) if not edit or changes.made else own
        return self._tries[edit, changes]

    def _part_served(self, made: Rewritten) -> float:
        """Of all the launches' work-items, those in launches whose sizes the variant fits."""
        served = (
            count
            for (sizes, local), count in self._items.items()
            if made.serves(self._steady.call._replace(global_size=sizes, local_size=local))
        )
        return sum(served) / self._items.total()

    def _checked(self, wanted: Iterable[Changes]) -> list[Try]:
        found = dict.fromkeys(self._try(self.best.edit, each) for each in wanted)
        tries = [each for each in found if each and each is not self.best]
        new = [each for each in tries if not each.child]
        if new and monotonic() < self._deadline:
            self._children.check(new, self._example, self._wishes.tolerance)
        self.was_cut_short |= not all(each.child for each in tries)
        return [each for each in tries if each.child and each.is_ok]

    def _round(self, wanted: Iterable[Changes], favourite: Changes | None = None) -> bool:
        """Returns whether there is a new best. A favourite wins unless another gains on it."""
        tries = [e for e in self._checked(filter(moves.is_modest, wanted)) if not e.point.samples]
        return self._keep_the_best(tries, favourite and self._try(self.best.edit, favourite))

    def _keep_the_best(self, tries: Sequence[Try], favourite: Try | None = None) -> bool:
        before = self.best
        self._children.glance(tries, self._example, before.seconds)
        limit = _CONTENDER * min(each.seconds for each in (before, *tries))
        close = sorted((e for e in tries if e.seconds <= limit), key=lambda each: each.seconds)
        favourites = [favourite] if favourite in tries and favourite else []
        if contenders := list(dict.fromkeys([*favourites, *close[:_MOST_CONTENDERS]])):
            self._time([before, *contenders])
            if favourite in contenders and favourite and favourite.seconds < _GAIN * before.seconds:
                self.best = favourite
            if (
                _GAIN * (fastest := min(contenders, key=lambda e: e.seconds)).seconds
                < self.best.seconds
            ):
                self.best = fastest
        return self.best is not before

    def _time(self, tries: Sequence[Try], budget: Budget = _ROUND) -> None:
        """The first is the best so far, which the deadline must not pass off as failed."""
        self._children.allow(self._seconds, inf)
        self._children.time(tries, self._example, budget, baseline=tries[0])
        self._until(self._deadline)
        self._tell(self.tries)

    def _try_lossy(self) -> None:
        best, names = self.best, self._possible(LOSSY)
        chosen = [names, *([name] for name in names)]
        tries = self._checked(best.changes.also(*own) for own in chosen)
        if not tries:
            return
        self._time([best, *tries], _WEIGHING)
        allowed = [each for each in tries if each.error <= self._wishes.most_error]
        fastest = min(allowed or tries, key=lambda each: each.seconds)
        if allowed and self._wishes.fast_math and _GAIN * fastest.seconds < best.seconds:
            self.best = fastest
        elif fastest.is_ok and best.is_ok:
            self.lossy = fastest, Speedup.of(best.point.samples, fastest.point.samples)
        for each in (each for each in tries if each not in allowed):
            each.refuse_as_inexact(self._wishes.most_error)

    def _prune(self) -> None:
        while not_missed := self._not_missed(
            {n: self.best.changes.without(n) for n in self.best.changes.made}
        ):
            if not self._adopt_if_as_fast(self.best.changes.without(*not_missed)):
                self.best = min(not_missed.values(), key=lambda each: each.seconds)
        changes, worth = self.best.changes, self.worth
        if not self.best.edit and len(constants := self.best.made.conditions.values) > 1:
            idle = self._not_missed({i: changes._replace(spared=(i,)) for i, _ in constants})
            if 0 < len(idle) < len(constants):
                self._adopt_if_as_fast(changes._replace(spared=tuple(idle)))
        self.worth = worth

    def _not_missed(self, lesser: Mapping[Any, Changes]) -> dict[Any, Try]:
        """Those forms of the best, each without something, that are not shown to be slower."""
        best, able = self.best, self._checked(lesser.values())
        if able:
            self._time([best, *able], _WEIGHING)
        tries = {key: self._try(best.edit, each) for key, each in lesser.items()}
        timed = {key: e for key, e in tries.items() if e and e in able and e.is_ok and best.is_ok}
        self.worth = {k: Speedup.of(e.point.samples, best.point.samples) for k, e in timed.items()}
        return {key: each for key, each in timed.items() if not _is_a_gain(self.worth[key])}

    def _adopt_if_as_fast(self, changes: Changes) -> bool:
        best = self.best
        for each in self._checked([changes]):
            self._time([best, each], _WEIGHING)
            if each.is_ok and not _is_a_gain(Speedup.of(each.point.samples, best.point.samples)):
                self.best = each
        return self.best is not best


def _is_a_gain(gain: Speedup) -> bool:
    """A large one counts even if its noise leaves it in doubt."""
    return gain.ratio >= (_GAIN if gain.low > 1 else _LARGE_GAIN)
