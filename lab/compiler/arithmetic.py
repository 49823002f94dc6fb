"""Integer operations on linear forms, for the work-items of one region.

A form need only equal the real value in that value's bits, so adding, multiplying and truncating
need no care. An operation that depends on the sign or on the high bits first calls `read`, which
proves that the form has not wrapped around, or else replaces it with an unknown.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from lab.compiler.linear import NEVER, Division, Form, Region, Symbol

Case = tuple[Form, tuple[Form, ...]]  # a value, and the facts that hold when it is the one
# The facts that follow from a condition, and whether they are all that it says.
Condition = tuple[tuple[Form, ...], bool]
ALWAYS: Condition = (), True
IMPOSSIBLE: Condition = (NEVER,), True
UNTOLD: Condition = (), False

WRAPS = "arithmetic that may wrap around"
NONLINEAR = "arithmetic that is not linear"


def limits(bits: int, is_signed: bool) -> tuple[int, int]:
    low = -(1 << bits - 1) if is_signed else 0
    return low, low + (1 << bits) - 1


def truncated(form: Form, bits: int) -> Form:
    """The simplest form with the same low bits."""
    for symbol in list(form.terms):
        if symbol.wraps and symbol.wraps[1] >= bits:
            form = form.replacing(symbol, symbol.wraps[0])
    half = 1 << bits - 1
    terms = {s: own for s, f in form.terms.items() if (own := (f + half) % (2 * half) - half)}
    return Form((form.constant + half) % (2 * half) - half, terms).simplified()


class Symbols:
    """The symbols that must be the same wherever their values are."""

    def __init__(self) -> None:
        self._divisions: dict[tuple[Form, int], Division] = {}
        self._wrapped: dict[tuple[Form, int, bool], Symbol] = {}

    def division(self, dividend: Form, divisor: int) -> Division:
        if (key := (dividend, divisor)) not in self._divisions:
            self._divisions[key] = Division(*key)
        return self._divisions[key]

    def wrapped(self, form: Form, bits: int, is_signed: bool) -> Symbol:
        new = Symbol(*limits(bits, is_signed), form.varies, unknown=form.unknown or WRAPS)
        new.wraps = form, bits
        return self._wrapped.setdefault((form, bits, is_signed), new)


@dataclass(frozen=True)
class Arithmetic:
    symbols: Symbols
    region: Region
    bits: int
    loops: frozenset[int | str]  # that the operation is in

    def unknown(self, why: str) -> Form:
        return Form.of(Symbol(*limits(self.bits, True), self.loops, unknown=why))

    def between(self, low: int, high: int, *sources: Form) -> Form:
        if low == high:
            return Form(low)
        varies = self.loops.union(*(form.varies for form in sources))
        why = next((form.unknown for form in sources if form.unknown), NONLINEAR)
        return Form.of(Symbol(low, high, varies, unknown=why))

    def fits(self, form: Form, low: int, high: int) -> bool:
        least, most = self.region.box(form)
        if least < low and self.region.upper(-form) > -low:
            return False
        return bool(most <= high or self.region.upper(form) <= high)

    def read(self, form: Form, is_signed: bool) -> Form:
        """The value itself, as a signed or an unsigned number."""
        form, own = truncated(form, self.bits), limits(self.bits, is_signed)
        for each in [form] if is_signed else [form, form + (1 << self.bits)]:
            if self.fits(each, *own):
                return each
        return Form.of(self.symbols.wrapped(form, self.bits, is_signed))

    def binary(self, opcode: str, a: Form, b: Form) -> Form:
        match opcode:
            case "add":
                return a + b
            case "sub":
                return a - b
            case "mul":
                return self.multiply(a, b)
            case "and" | "or" | "xor":
                return self._bitwise(opcode, *((b, a) if not a.terms else (a, b)))
            case "shl" | "lshr" | "ashr":
                return self._shift(opcode, a, self.read(b, False))
        is_signed = opcode[0] == "s"
        return self._divide(self.read(a, is_signed), self.read(b, is_signed), "div" in opcode)

    def multiply(self, a: Form, b: Form) -> Form:
        for one, other in (a, b), (b, a):
            low, high = self.region.box(one)
            if low == high:
                return other * int(low)
        corners = [x * y for x, y in product(self.region.bounds(a), self.region.bounds(b))]
        return self.between(min(corners), max(corners), a, b)

    def either(self, cases: Sequence[Case], is_decided: bool, extreme: int = 0) -> Form:
        live = [(*case, self.region.where(case[1])) for case in cases]
        live = [case for case in live if not case[2].is_empty]
        if len({form for form, *_ in live}) <= 1:
            return (live or cases)[0][0]
        lows, highs = zip(*(region.bounds(form) for form, _, region in live), strict=True)
        forms = [form for form, *_ in live]
        symbol = Symbol(min(lows), max(highs), self.loops.union(*(form.varies for form in forms)))
        symbol.unknown = next((form.unknown for form in forms if form.unknown), "")
        symbol.cases, symbol.extreme = tuple(case[:2] for case in live), extreme
        symbol.is_decided = is_decided
        return Form.of(symbol)

    def extreme(self, a: Form, b: Form, sign: int) -> Form:
        """The lesser for a sign of -1, and the greater for 1."""
        if self.region.upper(excess := (a - b) * sign) <= 0:
            return b
        return self.either([(a, (-excess,)), (b, (excess + 1,))], True, sign)

    def compare(self, predicate: str, a: Form, b: Form) -> Condition:
        if predicate in ("eq", "ne"):
            is_signed = not all(self.fits(each, *limits(self.bits, False)) for each in (a, b))
            difference = self.read(a, is_signed) - self.read(b, is_signed)
            if predicate == "eq":
                return (difference, -difference), True
            low, high = self.region.bounds(difference)
            if low >= 0 or high <= 0:
                return ((-difference if low >= 0 else difference) + 1,), True
            return UNTOLD
        difference = self.read(a, predicate[0] == "s") - self.read(b, predicate[0] == "s")
        return ((difference if predicate[1] == "l" else -difference) + (predicate[2] == "t"),), True

    def _floor_divide(self, a: Form, divisor: int) -> tuple[Form, Form]:
        low, high = (bound // divisor for bound in self.region.box(a))
        if low == high or divisor == 1:
            return (a, Form()) if divisor == 1 else (Form(low), a - low * divisor)
        if all(factor % divisor == 0 for factor in a.terms.values()):
            terms = {symbol: factor // divisor for symbol, factor in a.terms.items()}
            return Form(a.constant // divisor, terms), Form(a.constant % divisor)
        division = self.symbols.division(a, divisor)
        return Form.of(division.quotient), Form.of(division.remainder)

    def _divide(self, a: Form, b: Form, wants_quotient: bool) -> Form:
        (low, high), (least, most) = self.region.bounds(a), self.region.bounds(b)
        if least < 1:
            return self.unknown(a.unknown or b.unknown or NONLINEAR)
        if least == most and low >= 0:
            if not wants_quotient and high - low < 1.5 * most:  # a periodic boundary
                rests = [a - most * turn for turn in range(low // most, high // most + 1)]
                return self.either([(rest, (-rest, rest - (most - 1))) for rest in rests], True)
            return self._floor_divide(a, most)[not wants_quotient]
        if wants_quotient:
            return self.between(min(-(-low // least), 0), max(high // least, 0), a, b)
        return self.between(max(min(low, 0), 1 - most), min(max(high, 0), most - 1), a, b)

    def _shift(self, opcode: str, a: Form, count: Form) -> Form:
        least, most = self.region.bounds(count)
        if most >= self.bits:
            return self.unknown(a.unknown or count.unknown or NONLINEAR)
        if opcode == "shl":
            return self.multiply(a, self.between(1 << least, 1 << most, count))
        a = self.read(a, opcode == "ashr")
        if least == most:
            return self._floor_divide(a, 1 << most)[0]
        low, high = self.region.bounds(a)
        return self.between(min(low, 0), max(high, 0), a, count)

    def _bitwise(self, opcode: str, a: Form, b: Form) -> Form:
        mask = b.constant
        if not a.terms:
            x = a.constant
            return Form({"and": x & mask, "or": x | mask, "xor": x ^ mask}[opcode])
        if not b.terms and mask == -1:
            return {"and": a, "or": b, "xor": -a - 1}[opcode]
        if opcode == "and" and not b.terms:
            if mask >= 0 and mask & mask + 1 == 0:
                return self._floor_divide(a, mask + 1)[1]
            if mask < 0 and ~mask & -mask == 0:
                return a - self._floor_divide(a, -mask)[1]
        small = [(*self.region.bounds(one), other) for one, other in ((a, b), (b, a))]
        if not (small := [each for each in small if each[0] >= 0]):
            return self.unknown(a.unknown or b.unknown or NONLINEAR)
        _, high, other = min(small, key=lambda each: each[1])
        if opcode == "and":
            return self.between(0, high, a, b)
        reach = 1 << high.bit_length()  # only the bits below this change
        rest = self._floor_divide(other, reach)[1]
        return a + b if rest == Form() else other - rest + self.between(0, reach - 1, a, b)
