"""How many different bytes of an array the touches of a whole launch cover."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.compiler.linear import Form, Region
from lab.compiler.touches import Touch

_MOST_SPANS = 2**21  # for one array; beyond that, a touch counts from its first byte to its last
_LARGEST = 2**48  # of a term, so that sums stay exact


def bytes_touched(touches: Sequence[Touch], size: int) -> int:
    """It is never too few. Whatever the touches leave open counts as touched."""
    distinct = {(each.address, each.size, each.region.facts): each for each in touches}
    spans = [_spans(each, _MOST_SPANS // len(distinct)) for each in distinct.values()]
    if not spans:
        return 0
    starts, ends = np.hstack(spans).clip(0, size)
    order = np.argsort(starts, kind="stable")
    reach = np.maximum.accumulate(np.append(0, ends[order]))
    return int((reach[1:] - np.maximum(starts[order], reach[:-1])).clip(0).sum())


def _spans(touch: Touch, most: int) -> NDArray[np.int64]:
    """Starts and ends. Symbols with small steps widen a span, and the others repeat it."""
    low, high = (min(max(each, -_LARGEST), _LARGEST) for each in touch.region.bounds(touch.address))
    hull = np.array([[low], [high + touch.size]])
    address, region = _in_parts(touch.address, touch.region)
    if region.is_empty or _is_large(address, region):
        return hull
    relations = [each for each in region.relations if not _is_large(each, region)]
    tied = {symbol for each in relations for symbol in each.terms}
    start, width, inner, outer = address.constant, touch.size, None, []
    for symbol, factor in sorted(address.terms.items(), key=lambda term: abs(term[1])):
        least, greatest = region.range(symbol)
        if abs(factor) <= width and symbol not in tied:
            start += min(factor * least, factor * greatest)
            width += abs(factor) * (greatest - least)
        elif abs(factor) <= width and inner is None:
            inner = symbol
        else:
            outer.append(symbol)
    ranges = [range(region.range(each)[0], region.range(each)[1] + 1) for each in outer]
    if prod(map(len, ranges)) > most:
        return hull
    grid = dict(zip(outer, np.ix_(*ranges), strict=True))

    def on_the_grid(form: Form) -> Any:
        return sum(form.terms.get(symbol, 0) * values for symbol, values in grid.items())

    first, last = region.range(inner) if inner else (0, 0)
    is_made: Any = True
    for fact in relations:  # a triangle's rows differ in length
        others = {s: factor for s, factor in fact.terms.items() if s is not inner and s not in grid}
        room = -on_the_grid(fact) - region.box(Form(fact.constant, others))[0]
        if (factor := fact.terms.get(inner, 0) if inner else 0) > 0:
            last = np.minimum(last, room // factor)
        elif factor < 0:
            first = np.maximum(first, -(room // -factor))
        else:
            is_made = is_made & (room >= 0)
    factor, start = address.terms[inner] if inner else 0, start + on_the_grid(address)
    near, far = (first, last) if factor > 0 else (last, first)
    starts, ends, is_made = np.broadcast_arrays(
        start + factor * near, start + factor * far + width, is_made & (first <= last)
    )
    return np.array([starts[is_made], ends[is_made]]).clip(low, high + touch.size)


def _in_parts(address: Form, region: Region) -> tuple[Form, Region]:
    """An id is written by its quotient and remainder, if either is used, so that they agree."""
    facts = list(region.facts)
    divisions = [s.division for form in (address, *facts) for s in form.terms if s.division]
    for division in dict.fromkeys(divisions):
        item = next(iter(division.dividend.terms))
        if division.dividend == Form.of(item):
            parts = Form(0, {division.quotient: division.divisor, division.remainder: 1})
            ends = Form.of(item) - item.high, Form(item.low) - Form.of(item)
            address, *facts = (form.replacing(item, parts) for form in (address, *facts, *ends))
    return address, Region().where(facts)


def _is_large(form: Form, region: Region) -> bool:
    sizes = (abs(f) * max(1, *map(abs, region.range(s))) for s, f in form.terms.items())
    return bool(abs(form.constant) + sum(sizes) > _LARGEST)
