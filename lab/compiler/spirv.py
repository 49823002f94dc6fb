"""Giving a kernel in SPIR-V more parameters, so that a captured launch of it can be a job."""

from collections.abc import Iterator, Sequence

import numpy as np

from lab.records.errors import LabError

# The numbers of the instructions, storage classes and capabilities, from the specification.
_NAME, _ENTRY_POINT, _CAPABILITY, _TYPE_INT, _TYPE_POINTER, _TYPE_FUNCTION = 5, 15, 17, 21, 32, 33
_CONSTANT, _FUNCTION, _PARAMETER, _VARIABLE, _STORE, _PTR_ACCESS_CHAIN = 43, 54, 55, 59, 62, 67
_COPY_MEMORY, _DECORATE, _CAST_TO_GENERIC, _BITCAST, _LABEL = 63, 71, 121, 124, 248
_GLOBAL, _PRIVATE, _GENERIC, _INT64, _GENERIC_POINTER, _INT8, _LINKAGE = 5, 7, 8, 11, 38, 39, 41
_HEADER_WORDS, _BOUND = 5, 3

Instruction = list[int]  # its number, and then its operands


def with_shifts(spirv: bytes, name: str, shifted: Sequence[int]) -> bytes:
    """The kernel takes one more `long` for each `shifted` parameter: the bytes to move it by."""
    kernel = _Kernel(spirv, name)
    for position in shifted:
        parameter = kernel.parameters[position]
        _, type_, old = parameter
        parameter[2] = kernel.renamed(old)
        moved = kernel.moved(parameter[2], type_, kernel.add_parameter(kernel.long))
        kernel.start.append([_BITCAST, type_, old, moved])
    return kernel.module()


def with_pointers(spirv: bytes, name: str, places: Sequence[tuple[int, int]]) -> bytes:
    """The kernel takes one more pointer for each place, and first writes its address there.

    A place is the position of a struct that is passed by value, and a byte in that struct.
    """
    kernel = _Kernel(spirv, name)
    copies = {position: kernel.copy_of(position) for position in dict(places)}
    for position, offset in places:
        type_ = kernel.declared(_TYPE_POINTER, _GLOBAL, kernel.byte)
        pointer = kernel.add_parameter(type_)
        if kernel.has(_GENERIC_POINTER):  # in the type that the kernel reads, so it can be traced
            type_ = kernel.declared(_TYPE_POINTER, _GENERIC, kernel.byte)
            pointer = kernel.computed(_CAST_TO_GENERIC, type_, pointer)
        member = kernel.moved(
            copies[position], kernel.parameters[position][1], kernel.constant(offset)
        )
        member = kernel.computed(_BITCAST, kernel.declared(_TYPE_POINTER, _PRIVATE, type_), member)
        kernel.start.append([_STORE, member, pointer])
    return kernel.module()


class _Kernel:
    """One kernel of a module, as it is being edited. `start` goes before its own code."""

    def __init__(self, spirv: bytes, name: str) -> None:
        words = np.frombuffer(spirv, "<u4").tolist()
        self._header, every = words[:_HEADER_WORDS], list(_instructions(words))
        spelled = np.frombuffer(name.encode().ljust(len(name) // 4 * 4 + 4, b"\0"), "<u4").tolist()
        entries = (each for each in every if each[0] == _ENTRY_POINT)
        own = next((e[2] for e in entries if e[3 : 3 + len(spelled)] == spelled), None)
        functions = [place for place, each in enumerate(every) if each[0] == _FUNCTION]
        if (first := next((place for place in functions if every[place][2] == own), None)) is None:
            raise LabError(f"the SPIR-V has no kernel {name}")
        label = next(place for place in range(first, len(every)) if every[place][0] == _LABEL)
        self._declarations, self._earlier = every[: functions[0]], every[functions[0] : first]
        # A kernel may only wrap a function of its own name, which a driver would then use instead.
        self._declarations = [
            each
            for each in self._declarations
            if each[1:2] == [own] or not _is_naming(each, spelled)
        ]
        self._function, self._body = every[first], every[label:]
        self.parameters = [each for each in every[first:label] if each[0] == _PARAMETER]
        self.start: list[Instruction] = []
        self._declarations[:0] = [[_CAPABILITY, e] for e in (_INT64, _INT8) if not self.has(e)]
        self.byte, self.long = (self.declared(_TYPE_INT, bits, 0) for bits in (8, 64))

    def declared(self, opcode: int, *operands: int) -> int:
        """A type, which is added unless the module has it."""
        for each in self._declarations:
            if each[0] == opcode and tuple(each[2:]) == operands:
                return each[1]
        self._declarations.append([opcode, new := self._new_id(), *operands])
        return new

    def constant(self, number: int) -> int:
        self._declarations.append([_CONSTANT, self.long, new := self._new_id(), number, 0])
        return new

    def storage_of(self, type_: int) -> int | None:
        return next((e[2] for e in self._declarations if e[:2] == [_TYPE_POINTER, type_]), None)

    def has(self, capability: int) -> bool:
        return [_CAPABILITY, capability] in self._declarations

    def copy_of(self, position: int) -> int:
        """A variable that stands in for a struct parameter from here on."""
        _, type_, old = parameter = self.parameters[position]
        if self.storage_of(type_) != _PRIVATE:
            raise LabError(f"parameter {position} is not a struct")
        parameter[2] = self.renamed(old)
        self._body.insert(1, [_VARIABLE, type_, old, _PRIVATE])
        self.start.append([_COPY_MEMORY, old, parameter[2]])
        return old

    def add_parameter(self, type_: int) -> int:
        self.parameters.append([_PARAMETER, type_, new := self._new_id()])
        return new

    def renamed(self, old: int) -> int:
        """A new id, which takes over the name and the decorations of the old."""
        new = self._new_id()
        for each in self._declarations:
            if each[0] in (_NAME, _DECORATE) and each[1] == old:
                each[1] = new
        return new

    def computed(self, opcode: int, type_: int, *operands: int) -> int:
        self.start.append([opcode, type_, new := self._new_id(), *operands])
        return new

    def moved(self, pointer: int, type_: int, distance: int) -> int:
        """A pointer to bytes, so many further on."""
        to_bytes = self.declared(_TYPE_POINTER, self.storage_of(type_) or 0, self.byte)
        cast = self.computed(_BITCAST, to_bytes, pointer)
        return self.computed(_PTR_ACCESS_CHAIN, to_bytes, cast, distance)

    def module(self) -> bytes:
        types = (each[1] for each in self.parameters)
        self._function[4] = self.declared(_TYPE_FUNCTION, self._function[1], *types)
        # A function's variables must come first.
        code = next(i for i, each in enumerate(self._body) if each[0] not in (_LABEL, _VARIABLE))
        every = [*self._declarations, *self._earlier, self._function, *self.parameters]
        every += [*self._body[:code], *self.start, *self._body[code:]]
        words = [word for each in every for word in (len(each) << 16 | each[0], *each[1:])]
        return np.array([*self._header, *words], "<u4").tobytes()

    def _new_id(self) -> int:
        self._header[_BOUND] += 1
        return int(self._header[_BOUND] - 1)


def _is_naming(instruction: Instruction, spelled: list[int]) -> bool:
    opcode, rest = instruction[0], instruction[2:]
    return (opcode, rest) == (_NAME, spelled) or (opcode, rest[:-1]) == (
        _DECORATE,
        [_LINKAGE, *spelled],
    )


def _instructions(words: list[int]) -> Iterator[Instruction]:
    place = _HEADER_WORDS
    while place < len(words):
        length, opcode = divmod(words[place], 2**16)
        yield [opcode, *words[place + 1 : place + length]]
        place += length or len(words)
