"""The frozen record of the keywords of `lab.run`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from lab.records.errors import LabError, listed
from lab.records.units import is_number, whole_number

MOST_CHUNKS = 10**6
CHOICES = {
    "policy": ("auto", "static", "dynamic", "guided"),
    "transfer": ("auto", "copy", "staged", "pinned", "zero-copy"),
    "drive": ("threads", "callbacks"),
    "context": ("auto", "separate", "shared"),
    "how": ("ahead", "wait", "roundtrip", "device"),
}


@dataclass(frozen=True)
class Plan:
    """How to run a job. docs/interface.md describes each keyword."""

    devices: Any = "all"
    policy: str | Callable[[Any], int] = "auto"
    share: float | tuple[float, ...] | None = None
    chunks: int | None = None
    transfer: str = "auto"
    depth: int | None = None
    drive: str = "threads"
    context: str = "auto"
    on_kernel: Callable[[Any], object] | None = None
    on_read: Callable[[Any], object] | None = None
    timeout: float | None = None
    how: str | None = None
    batch: int | None = None
    queue_size: int | None = None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Plan":
        """Check the keywords, and fill in the policy that they imply. None means the default."""
        given = {}
        for name, value in keywords.items():
            if name not in _READERS:
                raise LabError(f"A plan has no keyword {name!r}. It has {listed(_READERS)}.")
            if value is not None:
                given[name] = _READERS[name](name, value)

        policy = given.get("policy", "auto")
        if "share" in given:
            if policy not in ("auto", "static"):
                raise LabError("share= fixes the split, so it needs policy='static'. Drop one.")
            given["policy"] = "static"
        elif "chunks" in given:
            if callable(policy):
                raise LabError("A policy function sizes its own chunks. Drop chunks=.")
            given["policy"] = "dynamic" if policy == "auto" else policy
        return cls(**given)

    def keywords(self) -> dict[str, Any]:
        """The keywords that differ from the defaults: `lab.run(job, **plan.keywords())`."""
        values = {field.name: (getattr(self, field.name), field.default) for field in fields(self)}
        return {name: value for name, (value, default) in values.items() if value != default}

    def shares(self, device_count: int) -> tuple[float, ...]:
        """One fraction per device."""
        if self.share is None:
            return (1 / device_count,) * device_count
        if isinstance(self.share, tuple):
            if len(self.share) != device_count:
                raise LabError(
                    f"share has {len(self.share)} fractions for {device_count} device(s). "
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
