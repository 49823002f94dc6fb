"""The changes that make a variant of a kernel, each only where it is right by construction.

A change that holds only for some launches says so in the variant's conditions. The changes to the
range are in `ranges`.
"""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from lab.compiler.ir import lanes_of
from lab.compiler.rewriting import Edit
from lab.compiler.signature import built_in_type
from lab.compiler.syntax import LOOPS, Declared, Node
from lab.compiler.variants.draft import (
    MOST_REGISTERS,
    Changes,
    Draft,
    Impossible,
    KernelText,
    Rewritten,
    Steady,
)
from lab.compiler.variants.jam import jam
from lab.compiler.variants.ranges import change_range
from lab.records.units import joined
from lab.records.variants import ALIGNMENT

_NATIVE = re.compile(r"sin|cos|tan|exp(2|10)?|log(2|10)?|powr|r?sqrt")
_DOUBLE_LITERAL = re.compile(r"(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?(?![\w.])")


def rewritten(kernel: KernelText, steady: Steady, changes: Changes) -> Rewritten:
    """Raises `Impossible` unless every one of the changes can be made."""
    draft = Draft(kernel, steady)
    # Not only for restrict: PoCL assumes this of every kernel, and any edit may make that show.
    draft.require(apart=tuple(e for e in kernel.risky_pairs if e not in steady.call.overlaps))
    if changes.restrict:
        _add_restrict(draft)
    for name in "integers", "floats":
        if getattr(changes, name):
            _add_constants(draft, name, changes.spared)
    if changes.aligned:
        _add_alignment(draft)
    change_range(draft, changes)
    if changes.unroll:
        _add_unrolling(draft, *changes.unroll)
    if changes.registers:
        _add_register_limit(draft, changes.registers)
    if changes.single:
        _add_single_precision(draft)
    if changes.native:
        _add_native_functions(draft)
    if changes.relaxed:
        _add_relaxed_math(draft)
    if changes.jam:
        jam(draft)
    return draft.finished()


def _add_restrict(draft: Draft) -> None:
    """Where work-items may pass data to each other, only arrays that none writes get it."""
    kernel, reading, overlaps = draft.kernel, draft.kernel.reading, draft.steady.call.overlaps
    parameters, written, risky = kernel.parts.parameters, reading.written, kernel.risky_pairs

    def may_have_it(position: int, each: Declared) -> bool:
        is_shared = any(position in pair for pair in overlaps.intersection(risky))
        is_passed = reading.atomics[position] or (kernel.synchronises and position in written)
        if each.place is None or is_shared or is_passed or position in reading.escapes:
            return False
        is_array = kernel.code[each.place + len(each.name) :].lstrip().startswith("[")
        is_used = position in reading.alignments
        return (
            is_used
            and not is_array
            and not re.search(r"\b(__)?restrict\b|volatile", each.node.type)
        )

    chosen = {i: e for i, e in enumerate(parameters) if e.space == "__global" and may_have_it(i, e)}
    if not any(chosen.keys() & pair for pair in risky) or reading.follows_pointers:
        raise Impossible
    for position, each in chosen.items():
        if position not in written and _could_be_const(kernel, each):
            draft.edits.append(Edit(each.node.start, 0, "const "))
        draft.edits.append(Edit(each.place or 0, 0, "restrict "))
    draft.provisos.append("an array that it writes overlaps no other")
    draft.words["restrict"] = f"restrict on {joined(each.name for each in chosen.values())}"


def _could_be_const(kernel: KernelText, parameter: Declared) -> bool:
    """Only if it is just indexed, since any other use might draw a warning."""
    has_prototype = re.search(rf"\b{kernel.name}\s*\([^{{;]*;", kernel.code)
    if "const" in parameter.node.type or parameter.node.start < 0 or has_prototype:
        return False
    users = [each.user for each in kernel.references() if each.name == parameter.name]
    is_pointer = "*" in kernel.code[parameter.node.start : parameter.place]
    return is_pointer and all(
        each.kind == "ArraySubscriptExpr" and each.user.fields.get("opcode") != "&"
        for each in users
    )


def _add_alignment(draft: Draft) -> None:
    """A compiler takes a pointer to be aligned only for its own type."""
    kernel, call = draft.kernel, draft.steady.call
    doubtful = call.misaligned.union(*call.overlaps)
    chosen = {
        position: each.name
        for position, each in enumerate(kernel.parts.parameters)
        if each.space == "__global" and position not in doubtful
        if kernel.reading.alignments.get(position, ALIGNMENT) < ALIGNMENT
    }
    if not chosen:
        raise Impossible
    draft.first += [f"__builtin_assume((size_t){e} % {ALIGNMENT} == 0);" for e in chosen.values()]
    draft.require(aligned=tuple(chosen))
    draft.provisos.append(f"its arrays start at multiples of {ALIGNMENT} bytes, as buffers do")
    draft.words["aligned"] = f"{joined(chosen.values())} known to be aligned"


def _add_constants(draft: Draft, change: str, spared: Collection[int]) -> None:
    """The parameters stay, so that the host's code can."""
    kernel, function, found = draft.kernel, draft.kernel.reading.function, []
    for position, type_name in enumerate(function.parameter_types()):
        each, (ir_type, value_name) = (
            kernel.parts.parameters[position],
            function.parameters[position],
        )
        value, type_ = draft.steady.call.values.get(position), built_in_type(type_name)
        is_scalar = (
            type_ and value and len(value) == type_[0].itemsize and lanes_of(ir_type)[0] == 1
        )
        if not (type_ and value and is_scalar and position in draft.steady.values):
            continue
        number = np.frombuffer(value, type_[0])[0]
        is_wanted = (number.dtype.kind == "f") == (
            change == "floats"
        ) and value_name in function.users
        if not is_wanted or not np.isfinite(number) or type_name == "half" or position in spared:
            continue
        literal = f"{number!s}{_suffix(number)}"
        if "const" not in each.node.type:
            draft.first.append(f"{each.name} = {literal};")
        elif each.place is not None:
            draft.renamed[each.name] = given = kernel.unused_name(f"given_{each.name}")
            draft.edits.append(Edit(each.place, len(each.name), given))
            draft.first.append(f"const {type_name} {each.name} = {literal};")
        else:
            continue
        found.append((position, value, f"{each.name} = {number!s}"))
    if not found:
        raise Impossible
    draft.require(values=tuple(sorted({*draft.conditions.values, *(each[:2] for each in found)})))
    draft.provisos += [each[2] for each in found]
    draft.words[change] = (
        f"{joined(e[2] for e in found)} as {'constants' if found[1:] else 'a constant'}"
    )


def _suffix(number: Any) -> str:
    return {"f4": "f", "u4": "u", "u8": "ul", "i8": "l"}.get(number.dtype.str[1:], "")


def _add_unrolling(draft: Draft, count: int, levels: int) -> None:
    def height(loop: Node) -> int:
        return 1 + max(map(height, loop.below(*LOOPS)), default=0)

    kernel = draft.kernel
    loops = [
        (loop.start, height(loop))
        for loop in kernel.parts.statements.below(*LOOPS)
        if loop.start >= 0 and loop.user.kind != "AttributedStmt"
    ]
    if levels not in (own for _, own in loops):
        raise Impossible
    pragma = f"#pragma unroll {count}"
    draft.edits += [kernel.line_before(place, pragma) for place, own in loops if own <= levels]
    which = "inner loops" if levels == 1 else f"{levels} innermost levels of loops"
    draft.words["unroll"] = f"the {which} unrolled {count} times"


def _add_register_limit(draft: Draft, count: int) -> None:
    """Left to itself, the compiler keeps to 32 if it can, even for a small range."""
    if any(each.startswith(MOST_REGISTERS) for each in draft.kernel.source.options):
        raise Impossible
    draft.options.append(f"{MOST_REGISTERS}{count}")
    draft.words["registers"] = f"up to {count} registers for each work-item"


def _add_single_precision(draft: Draft) -> None:
    kernel, function = draft.kernel, draft.kernel.reading.function
    widens = any(each.opcode == "fpext" for each in function.instructions)
    if not widens or any("double" in each for each in function.parameter_types()):
        raise Impossible
    literals = kernel.parts.statements.below("FloatingLiteral")
    places = {each.spelling for each in literals if each.type == "double"}
    written = [_DOUBLE_LITERAL.match(kernel.code, e) for e in places if kernel.is_in_body(e)]
    draft.edits += [Edit(each.end(), 0, "f") for each in written if each]
    if not places or len(written) < len(places):  # those in macros and helpers
        draft.options.append("-cl-single-precision-constant")
    draft.words["single"] = "constants in single precision"


def _add_native_functions(draft: Draft) -> None:
    calls = {
        each.spelling: each.name
        for each in draft.kernel.references()
        if _NATIVE.fullmatch(each.name) and each.user.kind == "CallExpr"
        if each.user.type.startswith("float") and draft.kernel.is_in_body(each.spelling)
    }
    if not calls:
        raise Impossible
    draft.edits += [Edit(place, 0, "native_") for place in calls]
    draft.words["native"] = joined(f"native_{name}" for name in sorted({*calls.values()}))


def _add_relaxed_math(draft: Draft) -> None:
    option = "-cl-fast-relaxed-math"
    has_floats = re.search(r"\b(float|double|half)\b", draft.kernel.reading.function.body)
    if option in draft.kernel.source.options or not has_floats:
        raise Impossible
    draft.options.append(option)
    draft.words["relaxed"] = option
