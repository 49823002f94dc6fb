"""Where each memory operation of one launch may land, and where it certainly does."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from math import gcd
from typing import NamedTuple

from lab.compiler.budget import affords, half_of_the_rest
from lab.compiler.evaluator import Evaluator, Invocation
from lab.compiler.ir import Flow, Function, Operand, bits_of
from lab.compiler.linear import Form, Region, Symbol, ratio
from lab.compiler.operations import Memory, Operation
from lab.compiler.patterns import Interval, Pattern

_MOST_CASES = 32  # into which one address is taken apart
_FARTHEST = 2**62  # beyond which an address may wrap around


class Axis(NamedTuple):
    """The dimension that is cut: a work-item's id along it, its group's, and its local id."""

    dimension: int
    group_size: int
    item: Symbol
    group: Symbol
    local: Symbol


class Certain(NamedTuple):
    """The first and the last byte of a span are touched for certain. If it is dense, all are."""

    span: Interval
    is_dense: bool

    @property
    def parts(self) -> list[Interval]:
        start, end = self.span
        return [self.span] if self.is_dense else [(start, start + 1), (end - 1, end)]


@dataclass(frozen=True, eq=False)
class Touch:
    """`size` bytes at `address`, for the work-items and iterations in `region`."""

    operation: Operation
    roots: set[str]
    address: Form
    size: int
    region: Region
    exact: tuple[Form, ...] | None  # facts under which it certainly happens
    loops: frozenset[str]  # that it is in
    reads: bool  # and not merely what the same work-item has just written
    writes: bool

    def patterns(self, axis: Axis) -> list[Pattern] | None:
        """Its patterns along an axis, or None if it could be anywhere."""
        if not affords(10):
            return None
        low, high = self.region.bounds(self.address)
        if not -_FARTHEST < low <= high < _FARTHEST:
            return [] if low > high else None
        cases = _cases(self.address, self.region, axis.dimension, _MOST_CASES)
        return [p for case in cases if (p := self._pattern(*case, axis, (low, high)))]

    def certain(self, axis: Axis, first: int, end: int) -> Certain | None:
        """What groups `first` to `end` are sure to touch."""
        if self.exact is None or not all(map(_is_free, self.address.terms)) or not affords(5):
            return None
        forms = [self.address, *self.exact]
        used = {symbol for form in forms for symbol in form.terms}
        if any(isinstance(own, str) and own not in self.loops for s in used for own in s.varies):
            return None  # after its loop, a count no longer takes every value
        for division in {s.division for s in used if s.division and _is_free(s)}:
            # An id must not be taken for independent of its quotient and remainder.
            (item,) = division.dividend.terms
            parts = Form(0, {division.quotient: division.divisor, division.remainder: 1})
            if any(s.division not in (None, division) and s.varies == item.varies for s in used):
                return None
            forms = [form.replacing(item, parts) for form in (*forms, Form.of(item) - item.high)]
            if item is axis.item and division.quotient is not axis.group:
                return None
        if used & {axis.group, axis.local}:
            along, start, stop = Form.of(axis.group), first, end
        else:
            along, start, stop = Form.of(axis.item), first * axis.group_size, end * axis.group_size
        region = Region().where([-along + start, along - (stop - 1), *forms[1:]])
        return None if region.is_empty else _covered(forms[0], self.size, region)

    def _pattern(
        self, address: Form, region: Region, axis: Axis, bounds: Interval
    ) -> Pattern | None:
        low, high = region.bounds(address)
        parts = Form(0, {axis.group: axis.group_size, axis.local: 1})
        facts = [*region.facts, Form.of(axis.item) - axis.item.high]
        by_group = Region().where(fact.replacing(axis.item, parts) for fact in facts)
        if by_group.is_empty:
            return None
        linear = _without_quotients(address.replacing(axis.item, parts), by_group, axis, parts)
        slope = linear.terms.get(axis.group, 0)
        outer = Form(0, {
            symbol: factor
            for symbol, factor in linear.terms.items()
            if slope and abs(factor) > abs(slope) and address.terms.get(symbol) == factor
            if symbol is not axis.local and len(set(by_group.range(symbol))) > 1
        })  # fmt: skip
        pitch, (top, bottom) = gcd(*outer.terms.values()), region.bounds(outer)
        least, most = region.bounds(address - outer)
        if 2 * pitch <= most - least or top >= bottom:  # the rows would run into each other
            outer, pitch, top, bottom, least, most = Form(), 0, 0, 0, low, high
        top, bottom = (-(-top // pitch) * pitch, bottom // pitch * pitch) if pitch else (0, 0)
        scale = slope.denominator  # since bounds are rounded to whole numbers
        rest = (linear - outer - Form.of(axis.group) * slope) * scale
        near, far = (ratio(bound, scale) + top for bound in by_group.bounds(rest))
        first, last = by_group.bounds(Form.of(axis.group))
        return Pattern(
            groups=(first, last + 1),
            slope=slope,
            low=near,
            high=far + self.size,
            within=(least + top, most + top + self.size),
            hull=(max(low, bounds[0]), min(high, bounds[1]) + self.size),
            pitch=pitch,
            rows=(bottom - top) // pitch + 1 if pitch else 1,
        )


class Solution:
    """The touches of each array parameter, by position, in one launch.

    deciding: the positions of the scalars that they depend on.
    """

    def __init__(
        self,
        function: Function,
        flow: Flow,
        memory: Memory,
        arrays: Mapping[str, int],
        launch: Invocation,
    ) -> None:
        self.launch, self._evaluator = launch, Evaluator(function, flow, memory, launch)
        self.touches: dict[int, list[Touch]] = {position: [] for position in arrays.values()}
        for touch in _find_touches(self._evaluator, flow, memory, set(arrays)):
            for root in touch.roots & arrays.keys():
                self.touches[arrays[root]].append(touch)
        self.deciding = frozenset(self._evaluator.asked)

    def axis(self, dimension: int, group_size: int) -> Axis:
        parts = self._evaluator.group_and_local(dimension, group_size)
        return Axis(dimension, group_size, self._evaluator.ids[dimension], *parts)


def _find_touches(
    evaluator: Evaluator, flow: Flow, memory: Memory, arrays: set[str]
) -> list[Touch]:
    """Every read and write through the pointers that are named in `arrays`."""
    touches = []
    for operation in memory.operations:
        block, roots = operation.instruction.block, memory.roots(operation.pointer)
        if roots & arrays and block in flow.rank:
            with half_of_the_rest():
                if not evaluator.region(block).is_empty:
                    loops = frozenset(flow.loops[block])
                    touches.append(_touch(evaluator, operation, roots, loops))
    writes: dict[object, list[Touch]] = {}
    for touch in touches:
        if touch.writes and len(touch.roots) == 1 and not touch.operation.is_padded:
            writes.setdefault((*touch.roots, touch.address, touch.size), []).append(touch)

    def rereads(touch: Touch) -> bool:
        own = touch.operation.instruction
        earlier = writes.get((*touch.roots, touch.address, touch.size), ())
        return any(
            flow.dominates(each.block, own.block)
            and (each.block != own.block or each.position < own.position)
            for each in (write.operation.instruction for write in earlier)
        )

    touches = [replace(each, reads=each.reads and not rereads(each)) for each in touches]
    for same in writes.values():  # both branches of an `if` may write one element
        blocks = {each.operation.instruction.block for each in same}
        above = flow.common_dominator(blocks)
        is_level = all(flow.loops[block] == flow.loops[above] for block in blocks)
        if len(blocks) > 1 and is_level and flow.always_leads_to(above, blocks):
            touches.append(replace(same[0], reads=False, exact=evaluator.exact_facts(above)))
    return [each for each in touches if each.reads or each.writes]


def certain_touches(touches: list[Touch]) -> Iterator[Touch]:
    """The touches that are sure to happen.

    A clamp is taken each way. Touches that lie side by side, as a struct's fields do, become one.
    """

    def kind(touch: Touch) -> int:
        key = touch.address - touch.address.constant, touch.exact, touch.reads, touch.writes
        return numbers.setdefault(key, len(numbers))

    numbers: dict[object, int] = {}
    certain = [case for each in touches for case in _decided(each, _MOST_CASES)]
    for _, same in groupby(sorted(certain, key=lambda t: (kind(t), t.address.constant)), kind):
        run, *others = same
        for touch in others:
            if (gap := touch.address.constant - run.address.constant) <= run.size:
                run = replace(run, size=max(run.size, gap + touch.size))
            else:
                yield run
                run = touch
        yield run


def _decided(touch: Touch, most: int) -> Iterator[Touch]:
    """A certain touch for each way in which the choices that it depends on can go."""
    if touch.exact is None:
        return
    symbols = (symbol for form in (touch.address, *touch.exact) for symbol in form.terms)
    if (
        symbol := next((s for s in symbols if s.is_decided and len(s.cases) <= most), None)
    ) is None:
        yield touch
        return
    for form, facts in symbol.cases:
        address, *exact = (f.replacing(symbol, form) for f in (touch.address, *touch.exact))
        case = replace(touch, address=address.simplified(), exact=(*exact, *facts))
        yield from _decided(case, most // len(symbol.cases))


def _touch(
    evaluator: Evaluator, operation: Operation, roots: set[str], loops: frozenset[str]
) -> Touch:
    block = operation.instruction.block
    address = evaluator.value(Operand("ptr", operation.pointer))
    region, exact = evaluator.region(block), evaluator.exact_facts(block)

    def number(operand: Operand) -> Form:
        arithmetic = evaluator.arithmetic(block, bits_of(operand.type))
        return arithmetic.read(evaluator.value(operand), is_signed=False)

    if operation.first:
        address = (address + number(operation.first) * operation.size).simplified()
    if operation.length:
        count = number(operation.length)
        element = Form.of(Symbol(0, max(region.upper(count), 1), is_free=True))
        stride = number(operation.stride) if operation.stride else Form(1)
        address += evaluator.arithmetic(block, 64).multiply(stride, element) * operation.size
        region = region.where([fact := element - count + 1])
        exact = None if exact is None else (*exact, fact)
    exact = exact if len(roots) == 1 and not operation.is_padded else None
    return Touch(operation, roots, address, operation.size, region, exact, loops, *operation[3:5])


def _cases(
    address: Form, region: Region, dimension: int, most: int, tests: tuple[Form, ...] = ()
) -> list[tuple[Form, Region]]:
    """An address with each choice that depends on the dimension, such as a clamp, made each way.

    `tests` decided the last choice, and may hold further ones.
    """
    symbols = (symbol for form in (address, *tests) for symbol in form.terms)
    choices = (s for s in symbols if 0 < len(s.cases) <= most and dimension in s.varies)
    if (symbol := next(choices, None)) is None or not affords(len(region.facts)):
        return [(address, region)]
    found = []
    for form, facts in symbol.cases:
        own = Region().where([*(fact.replacing(symbol, form) for fact in region.facts), *facts])
        if not own.is_empty:
            case = address.replacing(symbol, form).simplified()
            found += _cases(
                case, own, dimension, most // len(symbol.cases), facts * bool(symbol.extreme)
            )
    return found


def _without_quotients(form: Form, region: Region, axis: Axis, parts: Form) -> Form:
    """The form with each quotient of the group id turned into a slope and a bounded rest."""
    for symbol in list(form.terms):
        division = symbol.division
        if not division or symbol is not division.quotient or symbol is axis.group:
            continue
        dividend, divisor = division.dividend.replacing(axis.item, parts), division.divisor
        if slope := dividend.terms.get(axis.group):
            low, high = region.bounds(dividend.replacing(axis.group, Form()))
            if slope % divisor:
                rest = Form(0, {Symbol(low - divisor + 1, high): ratio(1, divisor)})
            else:
                rest = Form.of(Symbol(low // divisor, high // divisor))
            form = form.replacing(symbol, Form(0, {axis.group: ratio(slope, divisor)}) + rest)
    return form


def _is_free(symbol: Symbol) -> bool:
    """An id or a count, or an id's quotient or remainder."""
    if not symbol.division:
        return symbol.is_free
    dividend = symbol.division.dividend
    first = next(iter(dividend.terms))
    return (
        dividend == Form.of(first)
        and first.is_free
        and isinstance(min(first.varies, default=""), int)
    )


def _covered(address: Form, size: int, region: Region) -> Certain | None:
    """Where the symbols take every value in their ranges, but for limits on the address itself."""

    def varying(form: Form) -> Form:
        for symbol in form.terms:
            low, high = region.range(symbol)
            form = form.replacing(symbol, Form(low)) if low == high else form
        return form

    if not all(_is_free(symbol) for fact in region.facts for symbol in fact.terms):
        return None
    address = varying(address)
    (low, high), reach, is_dense = region.box(address), size, True
    for symbol, factor in sorted(address.terms.items(), key=lambda term: abs(term[1])):
        least, most = region.range(symbol)
        is_dense &= abs(factor) <= reach
        reach += abs(factor) * (most - least)
    is_tiled = is_dense and all(factor % size == 0 for factor in address.terms.values())
    origin = low
    for fact in map(varying, region.relations):
        if region.box(fact)[1] <= 0:
            continue
        if not (is_tiled and fact.terms) or (symbol := next(iter(fact.terms))) not in address.terms:
            return None
        scale = ratio(address.terms[symbol], fact.terms[symbol])
        if (limit := address - fact * scale).terms:
            return None
        if scale > 0:
            high = min(high, origin + (limit.constant - origin) // size * size)
        else:
            low = max(low, origin - (origin - limit.constant) // size * size)
    if not -_FARTHEST < low <= high < _FARTHEST:
        return None
    return Certain((low, high + size), is_dense)
