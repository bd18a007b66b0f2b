"""Checking, before every step, that nothing a graph was recorded under has changed.

The checks are written out as one Python function, since a loop over objects would cost more than
a small model's whole step. That function also fetches the graph's inputs.
"""

from collections.abc import Callable, Hashable
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp.jit import structure
from pyro_amp.jit.numbers import as_input, is_number
from pyro_amp.jit.recording import Host, Recording
from pyro_amp.jit.snapshot import VALUES, address, same_value

# From a call's arguments to the graph's inputs, or to None if the graph is out of date.
Guard = Callable[[tuple], list[Tensor] | None]


class _Writer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._namespace: dict[str, Any] = {}
        self._constants: dict[int, str] = {}
        self.inputs: dict[Hashable, str] = {}  # How to fetch each source, tensors by their id.

    def constant(self, value: Any) -> str:
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self._namespace[name] = value
        return name

    def require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return None")

    def _fetch(self, expression: str) -> str:
        name = f"t{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def same(self, expression: str, value: Any) -> None:
        pinned = self.constant(value)
        if isinstance(value, VALUES):
            equal = self.constant(same_value)
            self.require(f"{expression} is {pinned} or {equal}({pinned}, {expression})")
        else:
            self.require(f"{expression} {'==' if isinstance(value, MethodType) else 'is'} {pinned}")

    def equal(self, expression: str, value: Any) -> None:
        self.require(f"{expression} == {self.constant(value)}")

    def array(self, expression: str, value: np.ndarray) -> None:
        self.equal(f"({expression}.shape, {expression}.dtype)", (value.shape, value.dtype))
        self.equal(f"{expression}.tobytes()", value.tobytes())

    def number(self, expression: str, value: Any, source: Hashable) -> None:
        name = self._fetch(expression)
        self.same(f"type({name})", type(value))
        self.inputs[source] = f"{self.constant(as_input)}({name})"

    def tensor(self, expression: str, value: Tensor, source: Hashable) -> None:
        """Any tensor of the same kind will do, except where the gradient must find this one."""
        if source in self.inputs:
            self.require(f"{expression} is {self.inputs[source]}")
            return
        name = self.inputs[source] = self._fetch(expression)
        if value.requires_grad:
            self.same(name, value)
            for kind, hooks in zip(upstream.GRADIENT_HOOKS, upstream.gradient_hooks(value)):
                self.require(f"{'' if hooks else 'not '}{name}.{kind}")
        else:
            self.require(f"type({name}) is {self.constant(type(value))}")
        if torch.nn.parameter.is_lazy(value):
            return
        self.require(
            f"{name}.requires_grad is {value.requires_grad}"
            f" and {name}.dtype is {self.constant(value.dtype)}"
            f" and {name}.shape == {self.constant(value.shape)}"
        )
        if value.is_cpu:
            self.require(f"{name}.is_cpu")
        else:
            self.equal(f"{name}.device", value.device)
        if value.layout is torch.strided:
            self.equal(f"{name}.stride()", value.stride())

    def finish(self, results: list[str]) -> Guard:
        body = "\n        ".join([*self._lines, f"return [{', '.join(results)}]"])
        errors = "LookupError, AttributeError, TypeError, ValueError, RuntimeError"
        source = (
            "def guard(args):\n"
            f"    try:\n        {body}\n    except ({errors}):\n        return None\n"
        )
        exec(compile(source, "<pyro_amp guards>", "exec"), self._namespace)
        return self._namespace.pop("guard")


def _guard_arguments(writer: _Writer, args: tuple, recording: Recording) -> None:
    def branch(path: str, value: Any) -> None:
        writer.same(f"type({path})", type(value))
        if isinstance(value, dict):
            writer.equal(f"list({path})", list(value))
        elif isinstance(value, list | tuple):
            writer.equal(f"len({path})", len(value))

    for path, value in structure.leaves("args", args, branch).items():
        if isinstance(value, Tensor):
            writer.tensor(path, value, id(value) if value.requires_grad else path)
        elif path in recording.variables and is_number(value):
            writer.number(path, value, path)
        elif isinstance(value, np.ndarray):
            writer.array(path, value)
        else:
            writer.same(path, value)


def _guard_state(writer: _Writer, recording: Recording) -> None:
    snapshot = recording.snapshot
    for link in snapshot.links:
        expression = link.form.format(writer.constant(link.holder), writer.constant(link.key))
        if isinstance(link.value, Tensor):
            writer.tensor(expression, link.value, id(link.value))
        elif address(link) in recording.variables:
            writer.number(expression, link.value, address(link))
        elif not link.is_fixed:
            writer.same(expression, link.value)
    for container, contents in snapshot.containers:
        name = writer.constant(container)
        if isinstance(container, np.ndarray):
            writer.array(name, contents)
        elif isinstance(container, set):
            writer.equal(name, contents)
        else:
            writer.require(f"len({name}) == {len(contents)}")
    for holder in snapshot.objects:  # A new attribute may hide the class's, or be a mark of ours.
        if not isinstance(holder, ModuleType):
            writer.require(f"len({writer.constant(holder)}.__dict__) == {len(vars(holder))}")


def write_guard(args: tuple, recording: Recording, host: Host) -> Guard:
    writer = _Writer()
    _guard_arguments(writer, args, recording)
    for settings in (host.settings, torch.get_default_dtype, torch.get_num_threads):
        writer.equal(f"{writer.constant(settings)}()", settings())
    for index, table in enumerate(host.tables()):
        writer.same(f"{writer.constant(host.tables)}()[{index}]", table)
    _guard_state(writer, recording)
    results = []
    for source in recording.sources:
        if isinstance(source, Tensor):
            if id(source) not in writer.inputs:
                writer.tensor(writer.constant(source), source, id(source))
            source = id(source)
        results.append(writer.inputs[source])
    return writer.finish(results)
