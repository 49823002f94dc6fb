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
    BINARY,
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
    "exp2": np.exp2, "log2": np.log2, "tan": np.tan, "fmod": np.fmod, "hypot": np.hypot,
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
_PLAIN = ("fadd", "fsub", "fmul", "fdim", "degrees", "radians")
_ROOTS = ("fdiv", "sqrt", "rsqrt", "length", "distance", "normalize")
_INTEGER_OPERATIONS = dict.fromkeys(["mad24", "mad_hi", "mad_sat", "clamp"], 2) | dict.fromkeys(
    ["mul24", "mul_hi", "min", "max", "abs", "abs_diff", "add_sat", "sub_sat", "hadd", "rhadd",
     "rotate", "popcount", "clz", "ctz", "bitselect"], 1,
)  # fmt: skip


def operations_of(instruction: Instruction) -> dict[str, int]:
    """How many operations of each kind it is. The kinds are fields of `records.counts.Work`."""
    opcode, callee = instruction.opcode, instruction.callee[0]
    if opcode not in (*FLOAT_ARITHMETIC, *BINARY, "call") or not instruction.operands:
        return {}
    if "barrier" in callee:
        return {"barriers": 1}
    name, operands = _PREFIX.sub("", callee) or opcode, instruction.operands
    lanes, element = lanes_of(operands[0].type)
    if element not in FLOATS:
        each = 1 if opcode in BINARY else _INTEGER_OPERATIONS.get(name, 0)
        is_division = name[1:] in ("div", "rem") and operands[1].value[0] == "%"
        is_number = bits_of(element) > 1
        return {"integer": each * lanes, "divisions": lanes * is_division} if is_number else {}
    is_one = opcode != "call" or _ONE_OPERATION.fullmatch(name)
    each, more = (1, 0) if is_one else _OPERATIONS.get(name, (0, 0))
    found = {"flops": each * lanes + more, "doubles": (each * lanes + more) * (element == "double")}
    if name in ("length", "distance", "normalize"):
        found["special"] = 1
    elif is_one and name not in _PLAIN and not (name == "fdiv" and _is_power_of_two(operands[1])):
        found["special"] = lanes
    if "special" in found and not callee.startswith(("native_", "half_", "fast_")):
        kind = "double_functions" if element == "double" else "functions"
        found["roots" if name in _ROOTS else kind] = found["special"]
    return found


def dtype_of(type_: str) -> np.dtype[Any] | None:
    if type_ in FLOATS:
        return np.dtype(FLOATS[type_])
    is_integer = type_[0] == "i" and bits_of(type_) in (8, 16, 32, 64)
    return np.dtype(f"i{bits_of(type_) // 8}") if is_integer else None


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
        if name == "rotate":
            bits, is_unsigned = bits_of(given), True
            function = lambda a, n: a << n % bits | a >> (bits - n % bits) % bits  # noqa: E731
    elif opcode == "select":
        function = np.where
    elif opcode == "sext" and given == "i1":
        function = lambda value: -np.int64(value)  # noqa: E731
    elif opcode in CASTS or opcode == "freeze":
        function, is_unsigned = _same, opcode in ("zext", "uitofp")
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


def _is_power_of_two(operand: Operand) -> bool:
    """A compiler multiplies, in place of dividing by one."""
    value = np.array(None if operand.value[0] == "%" else constant(operand))
    return value.dtype != object and bool((abs(np.frexp(value)[0]) == 0.5).all())


def _same(value: Any) -> Any:
    return value
