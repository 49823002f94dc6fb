"""How to run a job: the keywords of `lab.run`, checked."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, lru_cache, wraps
from typing import Any, Literal, TypedDict, TypeVar, cast, get_args

from lab.records.errors import LabError, listed
from lab.records.trace import Chunk
from lab.records.units import counted, is_number, whole_number

MOST_CHUNKS = 10**6
PolicyName = Literal["auto", "static", "dynamic", "guided"]
Transfer = Literal["auto", "copy", "staged", "pinned", "zero-copy"]
Drive = Literal["threads", "callbacks"]
Sharing = Literal["auto", "separate", "shared"]
How = Literal["ahead", "wait", "roundtrip", "device"]
Selector = Literal["all", "pair", "cpu", "gpu", "cpu+gpu", "cpu/2"] | str | int | object
Hook = Callable[[Chunk], object]
CHOICES = {
    "policy": get_args(PolicyName),
    "transfer": get_args(Transfer),
    "drive": get_args(Drive),
    "context": get_args(Sharing),
    "how": get_args(How),
}


class UntimedKeywords(TypedDict, total=False):
    """A plan's keywords without `timeout`, for a function that has a timeout of its own."""

    devices: Selector
    policy: PolicyName | Callable[[Any], object] | None
    share: float | Sequence[float] | None
    chunks: int | None
    transfer: Transfer | None
    depth: int | None
    drive: Drive | None
    context: Sharing | None
    on_kernel: Hook | None
    on_read: Hook | None
    how: How | None
    batch: int | None
    queue_size: int | None


class PlanKeywords(UntimedKeywords, total=False):
    """The fields of `Plan` as keywords, for editors and type checkers. None means the default."""

    timeout: float | None


class _NotGiven(str):
    """The default "all". A chain that is given no devices takes one, so it must be told apart."""


class _Implied(str):
    """A policy that follows from another keyword, and so goes when that does."""


_ALL = _NotGiven("all")


@dataclass(frozen=True)
class Plan:
    """How to run a job, a chain or a list. It checks itself, and fills in the implied policy.

    devices: "all", "pair", "cpu+gpu", "cpu/2", an index, part of a name, or a list.
    policy: "auto", "static", "dynamic", "guided", or f(state) -> items for `state.device`.
    share: the first device's fraction, or one fraction per device. Implies static.
    chunks: how many pieces in all; for a chain, in each step. Alone, it implies dynamic.
    transfer: "auto", "copy", "staged", "pinned" or "zero-copy".
    depth: chunks in flight on each device. 1 is submit, wait, repeat.
    drive: "threads" or "callbacks": how the host hears that a command is done.
    context: "auto", "separate" or "shared".
    on_kernel: f(chunk), when its kernel has ended. Its download waits for this.
    on_read: f(chunk), when its `rows` outputs are in the host's arrays.
    timeout: seconds.
    how: for a chain, "ahead", "wait", "roundtrip" or "device".
    batch: for how="device", repetitions for each parent kernel.
    queue_size: bytes of the on-device queue.
    """

    devices: Any = _ALL
    policy: PolicyName | Callable[[Any], object] = "auto"
    share: float | tuple[float, ...] | None = None
    chunks: int | None = None
    transfer: Transfer = "auto"
    depth: int | None = None
    drive: Drive = "threads"
    context: Sharing = "auto"
    on_kernel: Hook | None = None
    on_read: Hook | None = None
    timeout: float | None = None
    how: How | None = None
    batch: int | None = None
    queue_size: int | None = None

    def __post_init__(self) -> None:
        values = vars(self)
        for name, default in _DEFAULTS.items():
            if (value := values[name]) is not default:
                values[name] = default if value is None else _READERS[name](name, value)
        if self.share is not None and self.policy not in ("auto", "static"):
            raise LabError("share= fixes the split, so it needs policy='static'. Drop one.")
        if self.chunks and callable(self.policy):
            raise LabError("A policy function sizes its own chunks. Drop chunks=.")
        if self.policy == "auto" and (self.share is not None or self.chunks):
            values["policy"] = _Implied("dynamic" if self.share is None else "static")

    @property
    def names_devices(self) -> bool:
        return not isinstance(self.devices, _NotGiven)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Plan":
        """The same as `Plan(**keywords)`, with a `LabError` for a keyword that is not known."""
        for name in keywords:
            if name not in _READERS:
                raise LabError(f"A plan has no keyword {name!r}. It has {listed(_DEFAULTS)}.")
        is_simple = all(map(_is_simple, map(type, keywords.values())))
        return _simple_plan(**keywords) if is_simple else cls(**keywords)

    def keywords(self) -> dict[str, Any]:
        """The keywords that differ from the defaults: `lab.run(job, **plan.keywords())`."""
        given = {name: value for name, value in vars(self).items() if value != _DEFAULTS[name]}
        return {"devices": self.devices} | given if self.names_devices else given

    def under(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Its keywords with others laid over them. A policy that was only implied gives way."""
        is_replaced = self.policy == "dynamic" and changes.get("share") is not None
        implied = ["policy"] if isinstance(self.policy, _Implied) or is_replaced else []
        return {k: v for k, v in self.keywords().items() if k not in implied} | dict(changes)

    def shares(self, device_count: int) -> tuple[float, ...]:
        """One fraction per device."""
        if self.share is None:
            return (1 / device_count,) * device_count
        if isinstance(self.share, tuple):
            if len(self.share) != device_count:
                raise LabError(
                    f"share has {counted(len(self.share), 'fraction')} for "
                    f"{counted(device_count, 'device')}. "
                    "Give one per device, or just the first device's."
                )
            return self.share
        others = device_count - 1
        if others:
            return (self.share, *[(1 - self.share) / others] * others)
        if self.share != 1:
            raise LabError(
                f"share={self.share:g} leaves work for a second device, but the run has one. "
                "Drop share=, or choose two, such as devices='pair'."
            )
        return (1.0,)


_simple_plan = lru_cache(64, typed=True)(Plan)  # checking one takes a tenth of a tiny run
_DEFAULTS = {field.name: field.default for field in fields(Plan)}
Function = TypeVar("Function", bound=Callable[..., Any])


def takes_a_plan(function: Function) -> Function:
    """Pass a function's `plan` argument to it as keywords, and have notebooks complete those."""
    signature = inspect.signature(function)
    is_positional = signature.parameters["plan"].kind != inspect.Parameter.KEYWORD_ONLY
    place = list(signature.parameters).index("plan") if is_positional else -2

    @wraps(function)
    def wrapper(*args: Any, plan: object = None, **keywords: Any) -> Any:
        if len(args) == place + 1 or (len(args) > 1 and isinstance(args[-1], Plan)):
            if plan is not None:
                raise LabError(f"{function.__name__} was given two plans. Give one.")
            args, plan = args[:-1], args[-1]
        if not isinstance(plan, Plan | None):
            raise LabError(f"{plan!r} is not a lab.Plan. Give one, or keywords such as devices=.")
        return function(*args, **(plan.under(keywords) if plan else keywords))

    *own, _ = signature.parameters.values()
    added = [
        parameter.replace(kind=parameter.KEYWORD_ONLY, default=None)
        for name, parameter in inspect.signature(Plan).parameters.items()
        if name not in signature.parameters
    ]
    vars(wrapper)["__signature__"] = signature.replace(parameters=[*own, *added])
    return cast(Function, wrapper)


@cache
def _is_simple(kind: Any) -> bool:
    """Whether such values can be a cache's keys, and are no functions that would be kept alive."""
    return kind is str or not (
        issubclass(kind, Iterable) or "__call__" in dir(kind) or not kind.__hash__
    )


def _read_devices(_name: str, value: Any) -> Any:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else value


def _read_choice(name: str, value: Any) -> Any:
    if name == "policy" and callable(value):
        return value
    if not isinstance(value, str) or value not in CHOICES[name]:
        function = ", or a function of the scheduler's state" if name == "policy" else ""
        raise LabError(f"{name}={value!r} is not known. Choose {listed(CHOICES[name])}{function}.")
    return value


def _read_share(_name: str, value: Any) -> float | tuple[float, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str)
    parts = tuple(value) if several else (value,)
    if not all(is_number(part) and 0 <= part <= 1 for part in parts):
        raise LabError(
            f"share={value!r} is not a share. Give the first device's fraction from 0 to 1 "
            "(0.3 for 30%), or one fraction per device."
        )
    if not several:
        return float(value)
    total = float(sum(parts))
    if abs(total - 1) > 0.011:  # admits thirds typed as 0.33
        raise LabError(f"The fractions of share={value!r} add up to {total:g}. Make that 1.")
    return tuple(float(part) / total for part in parts)


def _read_count(name: str, value: Any) -> int:
    count = whole_number(value, name, least=1)
    if name == "chunks" and count > MOST_CHUNKS:
        raise LabError(f"chunks={value!r} is over the limit of {MOST_CHUNKS:,}.")
    return count


def _read_hook(name: str, value: Any) -> Any:
    if not callable(value):
        raise LabError(f"{name}={value!r} must be a function that takes a chunk.")
    return value


def _read_seconds(name: str, value: Any) -> float:
    if not is_number(value) or value <= 0:
        raise LabError(f"{name}={value!r} must be a positive number of seconds.")
    return float(value)


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "devices": _read_devices,
    "share": _read_share,
    "chunks": _read_count,
    "depth": _read_count,
    "batch": _read_count,
    "queue_size": _read_count,
    "on_kernel": _read_hook,
    "on_read": _read_hook,
    "timeout": _read_seconds,
    **dict.fromkeys(CHOICES, _read_choice),
}
