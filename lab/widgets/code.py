"""The line of Python that makes a dashboard's run, in the reader's own names."""

import ast
import secrets
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from inspect import ismethod
from typing import Any

from lab.experiments.exploring import Choice, Exploration


class CodeWriter:
    """A value that is no literal goes by the variable that holds that very object.

    If no variable does, it is put in a new one. The new name has a random ending, so that a line
    which outlives its kernel fails, and cannot run something else.
    """

    def __init__(self, exploration: Exploration, namespace: dict[str, Any]) -> None:
        self._exploration, self._namespace = exploration, namespace
        self._make = exploration.make
        self.new_names: list[str] = []

    def line(self, choice: Choice) -> str:
        setting, job = self._exploration.setting(choice), self._exploration.job
        if setting.edits:
            values = setting.for_job | dict(setting.edits)
            made = f"{self._name(self._make, 'make_job')}({self._keywords(values)})"
        elif isinstance(job, partial) and ismethod(method := job.func):  # as a capture's job is
            owner = self._name(method.__self__, type(method.__self__).__name__.lower())
            given = [self._source(each, "value") for each in job.args]
            given += filter(None, [self._keywords(job.keywords | setting.parameters)])
            made = f"{owner}.{method.__name__}({', '.join(given)})"
        elif callable(job):
            made = f"{self._name(job, 'make_job')}({self._keywords(setting.parameters)})"
        else:
            made = self._name(job, "job")
        arguments = ", ".join(filter(None, [made, self._keywords(setting.plan)]))
        return f"{self._name(sys.modules['lab'], 'lab')}.run({arguments})"

    def _keywords(self, values: Mapping[str, Any]) -> str:
        return ", ".join(
            f"{name}={self._source(value, name)}"
            if name.isidentifier()
            else f"**{{{name!r}: {self._source(value, 'value')}}}"
            for name, value in values.items()
        )

    def _source(self, value: Any, role: str) -> str:
        with suppress(ValueError, SyntaxError, TypeError):
            if type(again := ast.literal_eval(repr(value))) is type(value) and again == value:
                return repr(value)
        return self._name(value, role)

    def _name(self, value: Any, role: str) -> str:
        """A variable that holds the value. IPython's own, which start with _, keep changing."""
        for name, held in list(self._namespace.items()):
            if held is value and not name.startswith("_"):
                return name
        while (name := f"{role}_{secrets.token_hex(2)}") in self._namespace:
            pass
        self._namespace[name] = value
        self.new_names.append(name)
        return name
