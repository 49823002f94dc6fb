"""What an instruction of the IR computes, for many work-items at once, and its operations.

A scalar is a numpy array with an element for each work-item, or one number if they all agree. A
vector is a list of scalars, and None is a value that cannot be known. Integers are int64, extended
by their sign, but for booleans.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from lab.compiler.ir import (
    CASTS,
    FLOAT_ARITHMETIC,
    Instruction,
    Operand,
    bits_of,
    lanes_of,
    split,
)

FLOATS = {"half": np.float16, "float": np.float32, "double": np.float64}
_BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "and": np.bitwise_and,
    "or": np.bitwise_or, "xor": np.bitwise_xor, "shl": np.left_shift, "ashr": np.right_shift,
    "lshr": np.right_shift, "udiv": np.floor_divide, "urem": np.remainder, "srem": np.fmod,
    "sdiv": lambda a, b: (a - np.fmod(a, b)) // b, "fadd": np.add, "fsub": np.subtract,
    "fmul": np.multiply, "fdiv": np.divide, "frem": np.fmod, "fneg": np.negative,
}  # fmt: skip
_RELATIONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal,
}  # fmt: skip
_BUILT_IN = {
    "min": np.minimum, "max": np.maximum, "fmin": np.fmin, "fmax": np.fmax, "clamp": np.clip,
    "abs": np.abs, "fabs": np.abs, "floor": np.floor, "ceil": np.ceil, "sqrt": np.sqrt,
    "exp": np.exp, "log": np.log, "sin": np.sin, "cos": np.cos, "pow": np.power,
    "isnan": np.isnan, "isinf": np.isinf, "isfinite": np.isfinite, "trunc": np.trunc,
    "rint": np.rint, "mul24": np.multiply, "rsqrt": lambda x: 1 / np.sqrt(x),
    **dict.fromkeys(["mad24", "mad", "fma", "fmuladd"], lambda a, b, c: a * b + c),
}  # fmt: skip
_PREFIX = re.compile(r"^(?:native_|half_|fast_|llvm\.)|\.\w+$")
_ONE_OPERATION = re.compile(
    r"a?(sin|cos|tan)(h|pi|2|2pi)?|sincos|exp(2|10|m1)?|log(2|10|1p)?|pow[nr]?|r?sqrt|cbrt|rootn"
    r"|erfc?|[lt]gamma|hypot|fmod|remainder|divide|recip|fdim|degrees|radians"
)
# For vectors of n elements: so many operations for each, and so many more.
_OPERATIONS = {
    "fmuladd": (2, 0), "fma": (2, 0), "mad": (2, 0), "mix": (3, 0), "dot": (2, -1),
    "length": (2, 0), "distance": (3, 0), "normalize": (3, 0), "cross": (0, 9),
}  # fmt: skip


def operations_of(instruction: Instruction) -> tuple[int, str]:
    """How many floating-point operations it is, and on which type."""
    if instruction.opcode not in (*FLOAT_ARITHMETIC, "call"):
        return 0, ""
    name, operands = _PREFIX.sub("", instruction.callee[0]), instruction.operands
    lanes, element = lanes_of(operands[0].type) if operands else (0, "")
    is_one = instruction.opcode != "call" or _ONE_OPERATION.fullmatch(name)
    each, more = (1, 0) if is_one else _OPERATIONS.get(name, (0, 0))
    return (each * lanes + more, element) if element in FLOATS else (0, "")


def function_of(instruction: Instruction) -> Callable[..., Any] | None:
    """What it does to each lane of its operands, if it works lane by lane and is known."""
    opcode, (name, letters) = instruction.opcode, instruction.callee
    operands = instruction.operands
    if not operands:
        return None
    given, result = lanes_of(operands[0].type)[1], lanes_of(instruction.type)[1]
    word, is_unsigned = instruction.text.partition(" ")[0], False
    function: Any
    if opcode in ("icmp", "fcmp"):
        function, is_unsigned = _RELATIONS.get(word[-2:]), word[0] == "u"
    elif opcode == "call":
        function = _BUILT_IN.get(_PREFIX.sub("", name))
        if name.startswith("is") and instruction.type[0] == "<":  # where true is -1
            return None
        function = _same if re.fullmatch(r"convert_[a-z]+\d*", name) else function
        is_unsigned = re.sub(r"^Dv\d+_", "", letters)[:1] in ("h", "t", "j", "m")
    elif opcode == "select":
        function = np.where
    elif opcode == "sext" and given == "i1":
        function = lambda value: -np.int64(value)  # noqa: E731
    elif opcode in CASTS or opcode == "freeze":
        is_reading_bits = opcode == "bitcast" and not result.startswith("ptr")
        function, is_unsigned = None if is_reading_bits else _same, opcode in ("zext", "uitofp")
    else:
        function, is_unsigned = _BINARY.get(opcode), opcode in ("lshr", "udiv", "urem")
    if not function or not (result in FLOATS or bits_of(result)):
        return None
    narrow = narrowing(result)
    if is_unsigned and given not in FLOATS:
        mask = np.uint64(2 ** bits_of(given) - 1)
        return lambda *values: narrow(function(*(np.uint64(each) & mask for each in values)))
    return lambda *values: narrow(function(*values))


def narrowing(type_: str) -> Callable[[Any], Any]:
    """What makes a number one of that type."""
    if type_ in FLOATS:
        return FLOATS[type_]
    if (bits := bits_of(type_)) == 1:
        return lambda value: np.int64(value) & 1
    spare = 64 - bits
    if spare <= 0:
        return lambda value: np.asarray(value).astype(np.int64)[()]
    return lambda value: np.asarray(value).astype(np.int64)[()] << spare >> spare


def constant(operand: Operand) -> Any:
    (lanes, element), text = lanes_of(operand.type), operand.value
    if operand.type[0] == "<":
        parts = (
            split(text[text.index("(" if text[0] == "s" else "<") + 1 : -1])
            if " " in text
            else [text]
        )
        return [constant(Operand(element, parts[i % len(parts)].split()[-1])) for i in range(lanes)]
    text = {"true": "1", "false": "0", "zeroinitializer": "0", "null": "0"}.get(text, text)
    if element in FLOATS and re.fullmatch(r"0x[\dA-F]+", text):
        return FLOATS[element](np.uint64(int(text, 16)).view(np.float64))
    if element in FLOATS and re.fullmatch(r"f0x[\dA-F]+", text):  # the bits of its own type
        size = np.dtype(FLOATS[element]).itemsize
        return np.array(int(text[1:], 16), f"u{size}").view(FLOATS[element])[()]
    if re.fullmatch(r"[-+]?\d[\d.]*(e[-+]\d+)?", text):
        return FLOATS[element](text) if element in FLOATS else np.int64(text)
    return None


def _same(value: Any) -> Any:
    return value
