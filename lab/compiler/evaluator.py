"""What each integer and pointer of a kernel is in one launch, and which work-items reach a block.

A pointer's value is its offset in bytes from its root. A loop has a symbol that counts its
iterations, so a variable that advances by a constant step is linear in it. Values are worked out
only when an address or a condition needs them.
"""

import re
from collections.abc import Iterator, Mapping
from math import prod
from numbers import Integral
from typing import NamedTuple

import numpy as np

from lab.compiler.arithmetic import (
    ALWAYS,
    IMPOSSIBLE,
    NONLINEAR,
    UNTOLD,
    Arithmetic,
    Case,
    Condition,
    Symbols,
    limits,
    truncated,
)
from lab.compiler.budget import affords
from lab.compiler.constants import table, variable_and_offset
from lab.compiler.ir import BINARY, Flow, Function, Instruction, Operand, bits_of, lanes_of
from lab.compiler.linear import Form, Region, Symbol
from lab.compiler.operations import Memory, Operation
from lab.compiler.private import small_arrays
from lab.compiler.semantics import constant

_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_ENDLESS = 2**80  # iterations, until a loop's test shows fewer
_FROM_MEMORY, _FROM_FLOAT = "a value that is read from memory", "a float"
_IRREGULAR = "a variable that a loop changes by no fixed step"
_TOO_LONG = "more arithmetic than the lab follows"


class Invocation(NamedTuple):
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    scalars: Mapping[int, bytes]  # by position; one that is missing may have any value


class Evaluator:
    """`is_rough`: every variable of a loop is unknown, which is how the steps are found."""

    def __init__(
        self,
        function: Function,
        flow: Flow,
        memory: Memory,
        launch: Invocation,
        is_rough: bool = False,
    ) -> None:
        self._function, self._flow, self._memory, self._launch = function, flow, memory, launch
        self._rough = None if is_rough else Evaluator(function, flow, memory, launch, True)
        self.symbols = Symbols()
        self.asked: set[int] = self._rough.asked if self._rough else set()  # scalars, by position
        sizes = (*launch.global_size, 1, 1)[:3]
        self.ids = [Symbol(0, n - 1, frozenset([d]), is_free=True) for d, n in enumerate(sizes)]
        self.counters = {h: Symbol(0, _ENDLESS, frozenset([h]), is_free=True) for h in flow.bodies}
        self._positions = {each.value: i for i, each in enumerate(function.parameters)}
        self._private = small_arrays(function, memory)
        self._values: dict[tuple[str, int], Form] = {}
        self._regions: dict[str, Region] = {}
        self._conditions: dict[tuple[str, bool], Condition] = {}
        self._exact: dict[str, tuple[Form, ...] | None] = {}

    def group_and_local(self, dimension: int, size: int) -> tuple[Symbol, Symbol]:
        division = self.symbols.division(Form.of(self.ids[dimension]), size)
        return division.quotient, division.remainder

    def arithmetic(self, block: str, bits: int) -> Arithmetic:
        return Arithmetic(
            self.symbols, self.region(block), bits, frozenset(self._flow.loops[block])
        )

    def region(self, block: str) -> Region:
        """What holds for every work-item that is in the block."""
        while block not in self._regions:
            name = self._flow.order[len(self._regions)]
            ways = [self._edge(source, name) for source in self._flow.entries[name]]
            live = [way for way in ways if not way.is_empty] or ways[:1] or [Region()]
            self._regions[name] = (
                live[0] if len(live) == 1 else self._regions[self._flow.dominator[name]]
            )
            self._regions[name] = self._regions[name].where(self._bound_loop(name))
        return self._regions[block]

    def exact_facts(self, block: str) -> tuple[Form, ...] | None:
        """Facts such that every work-item and iteration that meets them is in the block."""
        for name in self._flow.order[len(self._exact) : self._flow.rank[block] + 1]:
            self._exact[name] = self._find_exact_facts(name)
        return None if block in self._flow.bodies else self._exact[block]

    def is_settled(self, block: str) -> bool:
        """Whether all the work-items that are in the block leave it the same way."""
        return sum(not self._edge(block, to).is_empty for to in self._flow.successors[block]) < 2

    def value(self, operand: Operand, lane: int = 0) -> Form:
        text, bits = operand.value, bits_of(operand.type) or 64
        if (text, lane) in self._values:
            return self._values[text, lane]
        if text in self._positions:
            form = self._parameter(self._positions[text], operand.type, lane)
        elif instruction := self._function.definitions.get(text):
            if text in self._memory.remote or not affords(3):
                return self._unknown(bits, _TOO_LONG)
            arithmetic = self.arithmetic(instruction.block, bits)
            if (text, lane) in self._values:  # a loop's test needed it
                return self._values[text, lane]
            form = self._evaluate(instruction, arithmetic, lane)
            form = form if instruction.opcode in ("sext", "zext") else truncated(form, bits)
        else:
            return self._constant(operand, bits, lane)
        self._values[text, lane] = form
        return form

    def _unknown(self, bits: int, why: str) -> Form:
        return Form.of(Symbol(*limits(bits, True), unknown=why))

    def _constant(self, operand: Operand, bits: int, lane: int) -> Form:
        if place := variable_and_offset(self._function, operand.value):
            return Form(place[1])
        known = constant(operand)
        known = known[lane % len(known)] if isinstance(known, list) else known
        if isinstance(known, Integral):
            return Form(int(known))
        return self._unknown(bits, "a variable that may not have been set")

    def _parameter(self, position: int, type_: str, lane: int) -> Form:
        if type_.startswith("ptr"):
            return Form()
        return self._scalar(position, bits_of(type_) // 8 * lane, bits_of(type_) or 64)

    def _scalar(self, position: int, offset: int, bits: int) -> Form:
        self.asked.add(position)
        raw = self._launch.scalars.get(position, b"")[offset : offset + bits // 8]
        if offset < 0 or 8 * len(raw) != bits:
            return self._unknown(bits, "an argument that changes along the chain")
        return Form(int.from_bytes(raw, "little", signed=True))

    def _evaluate(self, instruction: Instruction, arithmetic: Arithmetic, lane: int) -> Form:
        opcode = instruction.opcode
        if opcode == "phi":
            return self._phi(instruction, arithmetic, lane)
        if opcode == "alloca":
            return Form()
        if opcode in ("fptosi", "fptoui", "fcmp"):
            return arithmetic.unknown(_FROM_FLOAT)
        operands = instruction.operands

        def value(index: int) -> Form:
            return self.value(operands[index], lane)

        def cases(condition: str, if_true: Form, if_false: Form) -> Form:
            (yes, is_exact), (no, is_too) = (self._condition(condition, o) for o in (True, False))
            return arithmetic.either([(if_true, yes), (if_false, no)], is_exact and is_too)

        match opcode:
            case "zext" | "sext" if operands[0].type == "i1":
                return cases(operands[0].value, Form(1 if opcode == "zext" else -1), Form())
            case "zext" | "sext":
                narrow = self.arithmetic(instruction.block, bits_of(operands[0].type))
                return narrow.read(value(0), opcode == "sext")
            case "trunc" | "addrspacecast" | "freeze":
                return value(0)
            case "select" if operands[0].type == "i1":
                return cases(operands[0].value, value(1), value(2))
            case "getelementptr" if all(each.type[0] != "<" for each in operands[1:]):
                return self._address(instruction)
            case "extractelement" if operands[1].value.isdigit():
                return self.value(operands[0], int(operands[1].value))
            case "insertelement" if operands[2].value.isdigit():
                return self.value(operands[1]) if int(operands[2].value) == lane else value(0)
            case "shufflevector" if not (chosen := value(2)).terms:
                which, own = divmod(chosen.constant, lanes_of(operands[0].type)[0])
                return self.value(operands[which], own)
            case "load":
                return self._load(instruction, arithmetic, lane)
            case "call":
                return self._call(instruction, arithmetic, lane)
            case _ if opcode in BINARY:
                return arithmetic.binary(opcode, value(0), value(1))
        return arithmetic.unknown(_FROM_MEMORY if "ptr" in instruction.text else NONLINEAR)

    def _address(self, instruction: Instruction) -> Form:
        base, fixed, strides = self._function.strides(instruction)
        offset = self.value(base) + fixed
        for index, stride in strides:
            steps, bits = self.value(index), bits_of(index.type)
            if bits < 64:
                steps = self.arithmetic(instruction.block, bits).read(steps, True)
            offset += steps * stride
        return offset

    def _load(self, load: Instruction, arithmetic: Arithmetic, lane: int) -> Form:
        """A value from a by-value struct that nothing changes, a table or a private array."""
        memory, pointer = self._memory, load.operands[1]
        root = min(roots := memory.roots(pointer.value), default="")
        is_argument = pointer.type == "ptr" and root in self._positions
        is_followed = is_argument or root in self._private or root in self._function.variables
        is_integer = lanes_of(load.type)[1] in ("i8", "i16", "i32", "i64")
        if len(roots) > 1 or root in memory.escapes or not (is_followed and is_integer):
            return arithmetic.unknown(_FROM_MEMORY)
        writes = [e for e in memory.operations if e.writes and root in memory.roots(e.pointer)]
        offset, cases = self.value(pointer) + lane * arithmetic.bits // 8, None
        if is_argument and not (writes or offset.terms):
            return self._scalar(self._positions[root], offset.constant, arithmetic.bits)
        if root in self._private:
            found = [self._stored(each, load, offset, arithmetic) for each in writes]
            cases = None if None in found else [case for own in found for case in own or ()]
        elif not is_argument:
            cases = _entries(table(self._function, root), offset, arithmetic)
        return arithmetic.either(cases, False) if cases else arithmetic.unknown(_FROM_MEMORY)

    def _stored(
        self, write: Operation, load: Instruction, offset: Form, arithmetic: Arithmetic
    ) -> list[Case] | None:
        """What a load from a private array may find that this write left, or None if anything."""
        flow, own, size = self._flow, write.instruction, arithmetic.bits // 8
        if own.block not in flow.rank:
            return []
        if (flow.rank[own.block], own.position) > (flow.rank[load.block], load.position):
            return None if set(flow.loops[own.block]) & set(flow.loops[load.block]) else []
        if write.first or write.length or self._memory.roots(write.pointer) - self._private.keys():
            return None
        region, start = self.region(own.block), self.value(Operand("ptr", write.pointer))
        (low, high), (least, most) = region.bounds(start), arithmetic.region.bounds(offset)
        if not affords(3) or max(map(abs, (low, high, least, most))) >= 2**62:  # it may wrap
            return None
        if region.is_empty or high + write.size <= least or most + size <= low:
            return []
        if own.callee[0].startswith("llvm.mem") and not start.terms:
            raw, source = None, own.operands[1].value
            if place := variable_and_offset(self._function, source):
                raw = (table(self._function, place[0]) or b"")[place[1] :][: write.size]
            elif source == "0":
                raw = bytes(write.size)
            return _entries(raw, offset - start, arithmetic) if low % size == 0 else None
        is_whole = _is_multiple(start, size) and _is_multiple(offset, size)
        if own.opcode != "store" or own.operands[0].type != f"i{8 * size}" or not is_whole:
            return None
        value = self.value(own.operands[0])
        if not flow.loops[own.block]:
            return [(value, region.facts)]
        # It may be from any iteration, so only the part that no loop changes keeps its symbols.
        rest = Form(0, {s: factor for s, factor in value.terms.items() if not _is_lasting(s)})
        facts = tuple(fact for fact in region.facts if all(map(_is_lasting, fact.terms)))
        return [(value - rest + _any_of(*region.bounds(rest), arithmetic, rest.unknown), facts)]

    def _call(self, instruction: Instruction, arithmetic: Arithmetic, lane: int) -> Form:
        (name, letters), operands = instruction.callee, instruction.operands
        if name.startswith("get_") and (found := self._work_item(name[4:], operands)):
            return found
        is_signed = re.sub(r"^Dv\d+_", "", letters)[:1] in ("a", "c", "s", "i", "l")
        is_integer = bool(letters and operands) and all(
            o.type[-2:] != "i1" and "i" in o.type and bits_of(o.type) for o in operands
        )
        converts = re.fullmatch(r"convert_\w+?\d*(_rt.)?", name) and "_sat" not in name
        if is_integer and (converts or name in ("min", "max", "clamp", "abs", "mul24", "mad24")):
            own = self.arithmetic(instruction.block, bits_of(operands[0].type))
            a, *others = (
                own.read(self.value(o, lane * (o.type[0] == "<")), is_signed) for o in operands
            )
            if converts:
                return a
            if name == "clamp" and own.region.upper(others[0] - others[1]) <= 0:
                return own.extreme(own.extreme(a, others[0], 1), others[1], -1)
            if name in ("min", "max", "abs"):
                return own.extreme(a, others[0] if others else -a, -1 if name == "min" else 1)
            if "24" in name and all(own.fits(x, *limits(24, is_signed)) for x in (a, others[0])):
                return sum(others[1:], own.multiply(a, others[0]))
        return arithmetic.unknown(f"the result of {name or 'inline assembly'}")

    def _work_item(self, what: str, operands: list[Operand]) -> Form | None:
        sizes, local = ((*each, 1, 1)[:3] for each in self._launch[:2])
        if what == "work_dim":
            return Form(len(self._launch.global_size))
        if what in ("global_linear_id", "local_linear_id"):
            is_global = what[0] == "g"
            ids = (
                self.ids if is_global else [self.group_and_local(d, local[d])[1] for d in range(3)]
            )
            return Form(0, {ids[d]: prod((sizes if is_global else local)[:d]) for d in range(3)})
        if len(operands) != 1 or (dimension := self.value(operands[0])).terms:
            return None
        if not 0 <= (d := dimension.constant) < 3:
            return None
        group, within = self.group_and_local(d, local[d])
        symbols = {"global_id": self.ids[d], "group_id": group, "local_id": within}
        if symbol := symbols.get(what):
            return Form.of(symbol) if symbol.high else Form()
        numbers = {"global_size": sizes[d], "num_groups": sizes[d] // local[d], "global_offset": 0}
        numbers |= dict.fromkeys(["local_size", "enqueued_local_size"], local[d])
        return Form(numbers[what]) if what in numbers else None

    def _phi(self, phi: Instruction, arithmetic: Arithmetic, lane: int) -> Form:
        block, type_, flow = phi.block, phi.type, self._flow
        ways = [(v, self._edge(b, block), b) for v, b in phi.incoming if b in flow.entries[block]]
        ways = [way for way in ways if not way[1].is_empty] or ways[:1]
        cases = [(self.value(Operand(type_, v), lane), region.facts) for v, region, _ in ways]
        is_choice = bool(self._rough and ways[1:]) and block not in flow.bodies
        is_decided = is_choice and all(self._is_taken(b, block, region) for _, region, b in ways)
        start = arithmetic.either(cases, is_decided)
        if block not in flow.bodies:
            return start
        if not self._rough:
            return arithmetic.unknown(_IRREGULAR)
        before = self._rough.value(Operand(type_, phi.name), lane)
        after = [Operand(type_, v) for v, b in phi.incoming if b in flow.latches[block]]
        steps = {truncated(self._rough.value(v, lane) - before, arithmetic.bits) for v in after}
        if len(steps) == 1 and not (step := steps.pop()).terms:
            return start + Form.of(self.counters[block]) * int(step.constant)
        low, high = arithmetic.region.bounds(start)
        if (
            low >= 0
            and high <= limits(arithmetic.bits, True)[1]
            and all(self._halves(each, phi) for each in after)
        ):
            return arithmetic.between(0, high, start)
        return arithmetic.unknown(_IRREGULAR)

    def _is_taken(self, source: str, target: str, region: Region) -> bool:
        """Whether every work-item in the region goes that way."""
        exact = self._exact_edge(source, target)
        return exact is not None and all(region.upper(fact) <= 0 for fact in exact)

    def _halves(self, operand: Operand, phi: Instruction) -> bool:
        """Whether it is the phi, divided or shifted right."""
        own = self._function.definitions.get(operand.value)
        if not own or own.opcode not in ("lshr", "ashr", "udiv", "sdiv"):
            return False
        return own.operands[0].value == phi.name and own.operands[1].value.isdigit()

    def _bound_loop(self, block: str) -> Iterator[Form]:
        """Facts from a test that each iteration of a loop makes, such as `i < n`.

        While nothing has wrapped, i passed the last iteration's test, and so is now less than
        n + step. If that fits its type, then by induction nothing ever wraps.
        """
        flow, loop = self._flow, self._flow.loop_of(block)
        if (
            not loop
            or not self._rough
            or not all(flow.dominates(block, b) for b in flow.latches[loop])
        ):
            return
        branch, targets = self._function.blocks[block][-1], flow.successors[block]
        test = (
            self._function.definitions.get(branch.operands[0].value)
            if branch.opcode == "br"
            else None
        )
        stays = [self._stays_in(loop, block, target) for target in targets]
        if not test or test.opcode != "icmp" or sorted(stays) != [False, True]:
            return
        predicate = _predicate(test, stays[0])
        sign, order = predicate[:-2], predicate[-2:]
        left, right = test.operands
        for side, other, relation in (
            (left, right, order),
            (right, left, _MIRRORED.get(order, order)),
        ):
            is_signed, widening = sign != "u", self._function.definitions.get(side.value)
            if widening and widening.opcode in ("sext", "zext"):
                side, is_signed = widening.operands[0], widening.opcode == "sext"
            value, counter = self.value(side), self.counters[loop]
            step = value.terms.get(counter, 0)
            first = value.replacing(counter, Form())
            if not step or loop in first.varies:
                continue
            limit = self.arithmetic(block, bits_of(other.type)).read(self.value(other), sign != "u")
            region, direction = self._regions[block], 1 if step > 0 else -1
            least, most = limits(bits_of(side.type), is_signed)
            least = max(least, 0) if sign == "u" else least
            if relation == "ne" and abs(step) == 1 and loop not in limit.varies:
                # The counter stops only at a limit that lies ahead of it, and within its type.
                is_ahead = region.upper((first - limit) * direction) <= 0
                ends = (*region.bounds(first), *region.bounds(limit))
                if not (is_ahead and least <= min(ends) and max(ends) <= most):
                    continue
                yield (value - limit) * direction
            elif relation[0] != ("l" if step > 0 else "g"):
                continue
            low, high = region.bounds(first * direction)
            high = max(
                high,
                region.upper(limit * direction)
                - (relation != "le" and relation != "ge")
                + abs(step),
            )
            if all(least <= each * direction <= most for each in (low, high)):
                yield value * direction - high
            return

    def _stays_in(self, loop: str, source: str, target: str) -> bool:
        """`a && b` leaves its loop by way of a block that only passes on a constant."""
        first, *rest = self._function.blocks[target]
        if (
            first.opcode == "phi"
            and len(rest) == 1
            and rest[0].text.startswith(f"i1 {first.name},")
        ):
            for value, block in first.incoming:
                if block == source and value in ("true", "false"):
                    target = rest[0].operands[1 + (value == "false")].value
        return target in self._flow.bodies[loop]

    def _edge(self, source: str, target: str) -> Region:
        region = self.region(source)
        return region if region.is_empty else region.where(self._branch(source, target)[0])

    def _branch(self, source: str, target: str) -> Condition:
        last = self._function.blocks[source][-1]
        if len(self._flow.successors[source]) == 1:
            return ALWAYS
        if last.opcode == "br":
            return self._condition(last.operands[0].value, last.operands[1].value == target)
        if last.opcode != "switch":
            return UNTOLD
        subject, cases = last.operands[0], dict(re.findall(r"i\d+ (-?\d+), label (\S+)", last.text))
        value, default = self.value(subject), self._flow.successors[source][0]
        if not value.terms:
            return ALWAYS if cases.get(str(value.constant), default) == target else IMPOSSIBLE
        own = [int(number) for number, label in cases.items() if label == target]
        if len(own) != 1 or target == default:
            return UNTOLD
        return self.arithmetic(source, bits_of(subject.type)).compare("eq", value, Form(own[0]))

    def _condition(self, name: str, outcome: bool) -> Condition:
        """What follows from a boolean's being true, or false."""
        if name in ("true", "false", "0", "1"):
            return ALWAYS if (name in ("true", "1")) == outcome else IMPOSSIBLE
        if (name, outcome) not in self._conditions:
            instruction = self._function.definitions.get(name)
            found = self._find_condition(instruction, outcome) if instruction else UNTOLD
            self._conditions[name, outcome] = found
        return self._conditions[name, outcome]

    def _find_condition(self, instruction: Instruction, outcome: bool) -> Condition:
        opcode, block = instruction.opcode, instruction.block
        if opcode == "phi" and block not in self._flow.bodies:
            ways = [
                (source, own, region)
                for value, source in instruction.incoming
                if source in self._flow.rank and not (edge := self._edge(source, block)).is_empty
                if not (region := edge.where((own := self._condition(value, outcome))[0])).is_empty
            ]
            if len(ways) != 1:
                return UNTOLD if ways else IMPOSSIBLE
            source, (facts, is_exact), region = ways[0]
            exact = self._exact_edge(source, block) if is_exact and self._rough else None
            return (region.facts, False) if exact is None else ((*exact, *facts), True)
        if opcode not in ("icmp", "trunc", "xor"):
            return UNTOLD
        first, *others = instruction.operands
        if opcode == "xor":
            return (
                self._condition(first.value, not outcome) if others[0].value == "true" else UNTOLD
            )
        predicate = _predicate(instruction, outcome) if others else "ne" if outcome else "eq"
        widening = self._function.definitions.get(first.value)
        is_zero_test = predicate in ("eq", "ne") and (not others or others[0].value == "0")
        if widening and widening.opcode == "zext" and widening.text[:3] == "i1 " and is_zero_test:
            return self._condition(widening.operands[0].value, predicate == "ne")
        if first.type.startswith("ptr"):
            roots = [self._memory.roots(each.value) for each in (first, *others)]
            if roots[0] != roots[1] or len(roots[0]) != 1 or not roots[0] <= self._positions.keys():
                return UNTOLD
            predicate = predicate.replace("u", "s")
        arithmetic, value = self.arithmetic(block, bits_of(first.type)), self.value(first)
        if not others:
            return arithmetic.compare(predicate, arithmetic.binary("and", value, Form(1)), Form())
        return arithmetic.compare(predicate, value, self.value(others[0]))

    def _exact_edge(self, source: str, target: str) -> tuple[Form, ...] | None:
        self.exact_facts(source)
        before, (facts, is_exact) = self._exact[source], self._branch(source, target)
        if source in self._flow.bodies:  # the test must be one that, once false, stays false
            counter = self.counters[source]
            is_only_exit = self._flow.exits(source) == [source]
            is_exact &= is_only_exit and len(facts) == 1 and facts[0].terms.get(counter, 0) > 0
        leaves_loop = not set(self._flow.loops[source]) <= set(self._flow.loops[target])
        return (*before, *facts) if before is not None and is_exact and not leaves_loop else None

    def _find_exact_facts(self, block: str) -> tuple[Form, ...] | None:
        flow = self._flow
        if not flow.entries[block]:
            return ()
        loops = [loop for loop in flow.loops[block] if loop != block]
        above = flow.dominator[block]
        while above in flow.dominator and flow.loops[above] != loops:
            above = flow.dominator[above]
        is_level = above not in flow.bodies and flow.loops[above] == loops
        if is_level and flow.always_leads_to(above, [block]):
            return self._exact[above]
        live = [each for each in flow.entries[block] if not self._edge(each, block).is_empty]
        return self._exact_edge(live[0], block) if len(live) == 1 else None


def _entries(raw: bytes | None, offset: Form, arithmetic: Arithmetic) -> list[Case] | None:
    """The range of the numbers in those bytes that the offset may select."""
    size, (low, high) = arithmetic.bits // 8, arithmetic.region.bounds(offset)
    if not raw or len(raw) % size or not _is_multiple(offset, size):
        return None
    if max(-low, high) >= 2**62:  # it may wrap around
        low, high = 0, len(raw)
    numbers = np.frombuffer(raw, f"<i{size}")[max(low, 0) // size : max(high // size + 1, 0)]
    if not numbers.size:
        return None
    return [(_any_of(int(numbers.min()), int(numbers.max()), arithmetic), ())]


def _any_of(low: int, high: int, arithmetic: Arithmetic, why: str = "") -> Form:
    symbol = Symbol(low, high, arithmetic.loops, unknown=why or _FROM_MEMORY)
    return Form(low) if low == high else Form.of(symbol)


def _is_multiple(form: Form, size: int) -> bool:
    return all(each % size == 0 for each in (form.constant, *form.terms.values()))


def _is_lasting(symbol: Symbol) -> bool:
    """Whether it keeps one value for as long as its work-item runs."""
    return not symbol.unknown and all(isinstance(each, int) for each in symbol.varies)


def _predicate(comparison: Instruction, outcome: bool) -> str:
    word = comparison.text.partition(" ")[0]
    return word if outcome else word[:-2] + _OPPOSITE[word[-2:]]
