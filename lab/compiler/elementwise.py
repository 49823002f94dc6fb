"""Whether a kernel is elementwise, and so could be fused with its neighbours."""

from functools import lru_cache

from lab.compiler.clang import Unreadable, compile_source, inlined, translated
from lab.compiler.ir import NAMES, Flow, Function
from lab.compiler.operations import Memory
from lab.compiler.source import Source
from lab.records.errors import LabError

_ID_CALLS = ("get_global_id", "get_local_id", "get_group_id", "get_global_linear_id")


@lru_cache(maxsize=256)
def is_elementwise(source: Source, name: str) -> bool:
    """Each work-item uses one index for every array, and loops only to stride over the range.

    A kernel that cannot be read is not.
    """
    try:
        module = translated(source.binary) if source.is_spirv else compile_source(source.text, [])
        function = Function(inlined(module, name), name)
        return _keeps_to_one_index(function)
    except (LabError, LookupError, Unreadable, ValueError):
        return False


def _keeps_to_one_index(function: Function) -> bool:
    memory, flow, varying = Memory(function), Flow(function), _varying(function)
    arrays = {each.value for each in function.parameters if "addrspace" in each.type}
    if "addrspace(3)" in function.body or arrays & memory.escapes.keys():
        return False
    indices = set()
    for operation in memory.operations:
        if memory.roots(operation.pointer) & arrays:
            own = _indices(function, operation.pointer, varying)
            if operation.atomic or operation.length or (operation.writes and not own):
                return False
            indices |= {own} if own else set()
    if len(indices) != 1 or any(name not in function.definitions for name in min(indices)):
        return False
    headers = {function.definitions[name].block for name in min(indices)}
    return flow.bodies.keys() <= headers


def _varying(function: Function) -> set[str]:
    """The values that may differ from one work-item to the next."""
    pending = [each.name for each in function.instructions if each.callee[0] in _ID_CALLS]
    found = set(pending)
    while pending:
        fresh = {user.name for user in function.users.get(pending.pop(), ()) if user.name} - found
        found |= fresh
        pending += fresh
    return found


def _indices(function: Function, value: str, varying: set[str]) -> tuple[str, ...]:
    """The varying values that an address is made of, seen through casts."""
    if value not in varying:
        return ()
    made = function.definitions[value]
    if made.opcode not in ("getelementptr", "bitcast", "addrspacecast", "sext", "zext", "trunc"):
        return (value,)
    return tuple(i for name in NAMES.findall(made.text) for i in _indices(function, name, varying))
