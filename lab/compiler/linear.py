"""Integers as linear forms over symbols, and their bounds where some inequalities hold.

`a[y * width + x]` with width 100 is at byte 400·y + 4·x, whose symbols are two global ids. What is
not linear, such as a minimum or a value from memory, becomes a symbol of its own.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from lab.compiler.budget import affords

Number = Any  # an int, or a Fraction that comes of a division
_MOST_RELATIONS = 12  # that one bound tries
_MOST_NESTED = 4  # minima and maxima that one fact is taken apart through


@dataclass(eq=False)
class Symbol:
    low: int
    high: int
    varies: frozenset[int | str] = frozenset()  # with these dimensions and loops
    is_free: bool = False  # an id or a count of iterations, which takes each value in its range
    unknown: str = ""  # what it comes from, if that cannot be followed
    cases: tuple[tuple["Form", tuple["Form", ...]], ...] = ()  # it is one, whose facts then hold
    is_decided: bool = False  # and wherever a case's facts hold, it is that one
    extreme: int = 0  # -1 if it is the least of its cases, and 1 if the greatest
    division: "Division | None" = None  # of which it is the quotient or the remainder
    wraps: "tuple[Form, int] | None" = None  # it equals that form in so many low bits


class Form:
    """A constant plus a multiple of each of some symbols. As a fact, it means `form <= 0`."""

    __slots__ = ("constant", "terms")

    def __init__(self, constant: Number = 0, terms: Mapping[Symbol, Number] | None = None) -> None:
        self.constant, self.terms = constant, terms or {}

    @classmethod
    def of(cls, symbol: Symbol) -> "Form":
        return cls(0, {symbol: 1})

    def __add__(self, other: "Form | int") -> "Form":
        if not isinstance(other, Form):
            return Form(self.constant + other, self.terms)
        terms = dict(self.terms)
        for symbol, factor in other.terms.items():
            terms[symbol] = terms.get(symbol, 0) + factor
            if not terms[symbol]:
                del terms[symbol]
        return Form(self.constant + other.constant, terms)

    def __mul__(self, factor: Number) -> "Form":
        terms = {symbol: own * factor for symbol, own in self.terms.items()} if factor else {}
        return Form(self.constant * factor, terms)

    def __neg__(self) -> "Form":
        return self * -1

    def __sub__(self, other: "Form | int") -> "Form":
        return self + -other

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Form):
            return False
        return self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        return hash((self.constant, frozenset(self.terms.items())))

    @property
    def varies(self) -> frozenset[int | str]:
        return frozenset().union(*(symbol.varies for symbol in self.terms))

    @property
    def unknown(self) -> str:
        return next((symbol.unknown for symbol in self.terms if symbol.unknown), "")

    def replacing(self, symbol: Symbol, form: "Form") -> "Form":
        factor = self.terms.get(symbol)
        return self + (form - Form.of(symbol)) * factor if factor else self

    def simplified(self) -> "Form":
        """The form with each n · (a / n) + a % n written as a.

        So group id · local size + local id becomes the global id.
        """
        for symbol, factor in self.terms.items():
            if (own := symbol.division) and symbol is own.remainder:
                difference = own.dividend - Form(0, {own.quotient: own.divisor, symbol: 1})
                if self.terms.get(own.quotient) == factor * own.divisor:
                    joined: Form = self + difference * factor
                    return joined.simplified()
        return self


class Division:
    """A form divided by a positive number, rounding down."""

    def __init__(self, dividend: Form, divisor: int) -> None:
        self.dividend, self.divisor = dividend, divisor
        low, high = Region().box(dividend)
        shared: dict[str, Any] = {"unknown": dividend.unknown, "division": self}
        self.quotient = Symbol(low // divisor, high // divisor, dividend.varies, **shared)
        self.remainder = Symbol(0, divisor - 1, dividend.varies, **shared)
        excess = dividend - Form(0, {self.quotient: divisor})
        self.facts = -excess, excess - (divisor - 1)


class Region:
    """The values of the symbols for which some facts hold. Its bounds may be too wide."""

    def __init__(self) -> None:
        self.facts: tuple[Form, ...] = ()
        self.ranges: dict[Symbol, tuple[int, int]] = {}  # of the symbols that they narrow
        self.relations: tuple[Form, ...] = ()  # the facts that have several symbols
        self.is_empty = False

    def where(self, facts: Iterable[Form]) -> "Region":
        if not (facts := list(facts)) or self.is_empty:
            return self
        region = Region()
        region.facts, region.relations, region.ranges = self.facts, self.relations, {**self.ranges}
        for fact in facts:
            region._add(fact)
        return region

    def range(self, symbol: Symbol) -> tuple[int, int]:
        return self.ranges.get(symbol) or (symbol.low, symbol.high)

    def box(self, form: Form) -> tuple[Number, Number]:
        """A form's least and greatest values, from the ranges alone."""
        low = high = form.constant
        for symbol, factor in form.terms.items():
            least, most = self.range(symbol)
            low += factor * (least if factor > 0 else most)
            high += factor * (most if factor > 0 else least)
        return low, high

    def bounds(self, form: Form) -> tuple[int, int]:
        return -self.upper(-form), self.upper(form)

    def upper(self, form: Form) -> int:
        """A form is at most itself less any fact. Facts are taken off while that lowers its box."""
        best = self.box(form)[1]
        for _ in range(len(form.terms) + 1 if affords(len(form.terms)) else 0):
            terms, step = form.terms, None
            built_in = [f for s in terms if s.division for f in s.division.facts]
            for fact in (*self.relations[-_MOST_RELATIONS:], *built_in):
                for symbol, factor in terms.items():
                    own = fact.terms.get(symbol, 0)
                    if own * factor > 0 and affords(len(terms)):
                        high = self._upper_without(form, abs(own), fact, abs(factor))
                        if high < best * abs(own):
                            best, step = ratio(high, abs(own)), (fact, factor, own)
            if not step:
                break
            form -= step[0] * ratio(*step[1:])
        return int(best // 1)

    def _upper_without(self, form: Form, scale: Number, fact: Form, times: Number) -> Number:
        """The top of the box of form × scale − fact × times, which needs no fractions."""
        high, ours, theirs = form.constant * scale - fact.constant * times, form.terms, fact.terms
        for symbol in {**ours, **theirs}:
            factor = ours.get(symbol, 0) * scale - theirs.get(symbol, 0) * times
            high += factor * self.range(symbol)[factor > 0]
        return high

    def _add(self, fact: Form, depth: int = 0) -> None:
        low, high = self.box(fact)
        self.is_empty |= low > 0
        if high <= 0 or self.is_empty:
            return
        is_affordable = affords(len(fact.terms)) and depth < _MOST_NESTED
        for symbol, factor in fact.terms.items() if is_affordable else ():
            if symbol.extreme * factor > 0:  # i < min(a, b) is i < a and i < b
                for case, _ in symbol.cases:
                    self._add(fact.replacing(symbol, case), depth + 1)
                break  # they say the same, so the fact itself only serves to bound the symbol
        else:
            self.facts += (fact,)
        self.relations += (fact,) * (len(fact.terms) > 1)
        for symbol, factor in fact.terms.items():
            (least, most), room = self.range(symbol), int(-low // abs(factor))
            if room < most - least:
                self.ranges[symbol] = (least, least + room) if factor > 0 else (most - room, most)


NEVER = Form(1)  # as a fact


def ratio(a: Number, b: Number) -> Number:
    return Fraction(a, b) if a % b else a // b
