"""Checking, before every call, that nothing a graph was recorded under has changed.

The checks are written out as Python functions, since a loop over objects would cost more than a
small model's whole step. Only numbered names and the `repr` of keys enter their source.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from operator import attrgetter, itemgetter
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp.jit import structure
from pyro_amp.jit.numbers import Arithmetic, Term, wide_dtype
from pyro_amp.jit.recording import Host, Recording
from pyro_amp.jit.state.changes import same_contents
from pyro_amp.jit.state.links import FIELD, PLAIN, same_value
from pyro_amp.jit.state.snapshot import referents


class _Source:
    """A function that returns None unless all its requirements hold."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._namespace: dict[str, Any] = {}
        self._constants: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self._namespace[name] = value
        return name

    def call(self, function: Callable, *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def fetch(self, expression: str) -> str:
        name = f"t{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return None")

    def equal(self, expression: str, value: Any) -> None:
        self.require(f"{expression} == {self.constant(value)}")

    def same(self, expression: str, value: Any) -> None:
        pinned = self.constant(value)
        if isinstance(value, PLAIN):
            self.require(f"{expression} is {pinned} or {self.call(same_value, pinned, expression)}")
        else:
            self.require(f"{expression} {'==' if isinstance(value, MethodType) else 'is'} {pinned}")

    def finish(self, parameter: str, result: str) -> Callable:
        body = "\n        ".join([*self._lines, f"return {result}"])
        source = f"def guard({parameter}):\n    try:\n        {body}\n    except Exception:\n"
        exec(compile(source + "        return None", "<pyro_amp guard>", "exec"), self._namespace)
        return self._namespace.pop("guard")


def _write_arithmetic(arithmetic: Arithmetic, terms: list[Term]) -> Callable[[list], list | None]:
    source, names, count = _Source(), [], 0  # type: ignore[var-annotated]
    for function, operands, result, must_repeat in arithmetic.calculations:
        if function is None:
            expression, count = f"numbers[{count}]", count + 1
        else:
            given = [names[v] if isinstance(v, Term) else source.constant(v) for v in operands]
            expression = source.call(function, *given)
        names.append(name := source.fetch(expression))
        if must_repeat:
            source.same(name, result)
        else:
            source.same(f"type({name})", type(result))
    for term in terms:
        if isinstance(arithmetic.calculations[term].result, int):
            source.require(f"abs({names[term]}) < 2**63")
    return source.finish("numbers", f"[{', '.join(names[term] for term in terms)}]")


def _is_equal_only_if_alike(value: Any) -> bool:
    is_empty = type(value) in (dict, OrderedDict, set) and not value
    return is_empty or type(value) in (bool, str) or type(value).__eq__ is object.__eq__


class Guard:
    """From a call's arguments to the graph's inputs, or to None if the graph is out of date."""

    def __init__(self, args: tuple, recording: Recording, host: Host) -> None:
        sources = recording.sources
        self.number_sources = recording.arithmetic.sources
        self.number_positions = [i for i, source in enumerate(sources) if isinstance(source, Term)]
        terms = [sources[position] for position in self.number_positions]
        self.number_dtypes = [
            wide_dtype(recording.arithmetic.calculations[t].result) for t in terms
        ]
        # The first gives the tensors and the changing numbers; the second, the numbers' inputs.
        self.fetch: Callable = _StateWriter(recording).write(args, host)
        self.calculate = _write_arithmetic(recording.arithmetic, terms)

    def __call__(self, args: tuple) -> list[Tensor] | None:
        if (found := self.fetch(args)) is None:
            return None
        inputs, changing = found
        if not changing and not self.number_positions:
            return inputs
        if (numbers := self.calculate(changing)) is None:
            return None
        for position, number, dtype in zip(self.number_positions, numbers, self.number_dtypes):
            inputs[position] = torch.scalar_tensor(number, dtype=dtype, device="cpu")
        return inputs


class _StateWriter(_Source):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording
        self._inputs = {id(s) if isinstance(s, Tensor) else s for s in recording.sources}
        self._tables: dict[int, str] = {}
        self._names: dict[Hashable, str] = {}  # By path or address, or for a tensor, its id.
        self._kinds: dict[str, tuple[Tensor, str]] = {}  # Conditions on tensors, not yet written.

    def write(self, args: tuple, host: Host) -> Callable[[tuple], tuple[list, list] | None]:
        self._arguments(args)
        self._require_kinds()  # Variants mostly differ in these, so they come early.
        for settings in (host.settings, torch.get_default_dtype, torch.get_num_threads):
            self.equal(self.call(settings), settings())
        tables = self.fetch(self.call(host.tables))
        for index, table in enumerate(host.tables()):
            # Another dict with the same contents will do.
            self._tables[id(table)] = name = self.fetch(f"{tables}[{index}]")
            self.require(f"len({name}) == {len(table)}")
        self._state()
        tensors = []
        for source in self._recording.sources:
            if isinstance(source, Tensor):
                if id(source) not in self._names:
                    self._tensor(self.constant(source), source, id(source))
                source = id(source)
            tensors.append("None" if isinstance(source, Term) else self._names[source])
        self._require_kinds()
        numbers = [self._names[source] for source in self._recording.arithmetic.sources]
        return self.finish("args", f"[{', '.join(tensors)}], [{', '.join(numbers)}]")

    def _arguments(self, args: tuple) -> None:
        branches: list[tuple[str, Any]] = []
        given = structure.leaves("args", args, lambda *branch: branches.append(branch))
        for path, value in given.items():  # So that most other variants are out after one line.
            if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value) and value.dim():
                self.equal(f"{path}.shape", value.shape)
                break
        for path, value in given.items():
            is_data = isinstance(value, Tensor) and not value.requires_grad
            self._value(
                path, value, path if is_data or not isinstance(value, Tensor) else id(value)
            )
        for path, value in branches:
            self.same(f"type({path})", type(value))
            if isinstance(value, list | tuple):
                self.equal(f"len({path})", len(value))
            else:
                keys = path if isinstance(value, dict) else f"{path}.__dict__"
                self.equal(f"list({keys})", list(structure.parts(value) or ()))

    def _state(self) -> None:
        recording, snapshot = self._recording, self._recording.snapshot
        fields: dict[int, tuple[Any, dict]] = {}
        written = {link.address for link, _ in recording.writes}
        for address, (link, value) in snapshot.links.items():
            is_unread = id(value) not in snapshot.touched and not isinstance(
                value, (Tensor, *PLAIN)
            )
            if address in recording.scratch or (address in written and is_unread):
                continue
            holder = self._tables.get(id(link.holder)) or self.constant(link.holder)
            expression = link.form.format(holder, self.constant(link.key))
            if isinstance(value, Tensor):
                self._tensor(expression, value, id(value), address in written)
            elif link.form == FIELD and _is_equal_only_if_alike(value):
                fields.setdefault(id(link.holder), (link.holder, {}))[1][link.key] = value
            elif not link.is_fixed:
                self._value(expression, value, address)
        for owner, values in fields.values():  # Most links, so they get the quickest test.
            getter = itemgetter(*values)
            self.equal(self.call(getter, f"{self.constant(owner)}.__dict__"), getter(values))
        for source, link in recording.arithmetic.links.items():
            if source not in self._names:  # The run has not named it, but may have used it.
                holder, key = self.constant(link.holder), self.constant(link.key)
                self._names[source] = self.fetch(link.form.format(holder, key))
        sized = [pair for key, pair in snapshot.sizes.items() if key not in self._tables]
        sized = [pair for pair in sized if not isinstance(pair[0], tuple)]
        containers = self.constant([container for container, _ in sized])
        self.equal(f"list(map(len, {containers}))", [size for _, size in sized])
        for container, copy in snapshot.copies.values():
            if not isinstance(container, np.ndarray):
                self.require(self.call(same_contents, *map(self.constant, (container, copy))))
            elif id(container) not in self._names:
                self._value(self.constant(container), container, None)
        for table, keys in snapshot.orders.values():
            self.equal(f"list({self.constant(table)})", keys)
        for function, held in snapshot.caches:
            self.constant(held)  # Alive, so that their ids stay theirs.
            self.equal(self.call(referents, self.constant(function)), set(map(id, held)))

    def _value(self, expression: str, value: Any, source: Hashable) -> None:
        if isinstance(value, Tensor):
            self._tensor(expression, value, source)
        elif source in self._recording.arithmetic.sources:
            self._names[source] = self.fetch(expression)
        elif isinstance(value, np.void):  # A row of a structured array, which can change.
            self.equal(f"{expression}.tobytes()", value.tobytes())
        elif isinstance(value, np.ndarray):
            name = self._names[id(value)] = self.fetch(expression)
            self.equal(
                f"(type({name}), {name}.shape, {name}.dtype)",
                (type(value), value.shape, value.dtype),
            )
            if (copy := self._recording.snapshot.copies.get(id(value))) is not None:
                self.equal(f"{name}.tobytes()", copy[1].tobytes())
        else:
            self.same(expression, value)

    def _tensor(
        self, expression: str, value: Tensor, source: Any, is_written: bool = False
    ) -> None:
        """Any tensor of the same kind will do, except where a gradient must find this one."""
        is_input = source in self._inputs
        if source in self._names and (is_input or not is_written):
            self.require(f"{expression} is {self._names[source]}")
            return
        name = self.fetch(expression)
        if is_input or not is_written:
            self._names[source] = name
        is_parameter = value.requires_grad and value.is_leaf
        self.same(*((name, value) if is_parameter else (f"type({name})", type(value))))
        if torch.nn.parameter.is_lazy(value):
            return
        if is_parameter:
            for kind, hooks in zip(upstream.GRADIENT_HOOKS, upstream.gradient_hooks(value)):
                self.require(f"{'' if hooks else 'not '}{name}.{kind}")
        traits = ["shape", "dtype", "is_cpu" if value.is_cpu else "device"]
        if is_input or (value.is_leaf and not is_written):
            traits.append("requires_grad")
        getter = attrgetter(*traits)
        condition = f"{self.call(getter, name)} == {self.constant(getter(value))}"
        if is_input and value.dim():
            condition += f" and {name}.stride() == {self.constant(value.stride())}"
        self._kinds[name] = value, condition

    def _require_kinds(self) -> None:
        if self._kinds:
            tensors, conditions = zip(*self._kinds.values())
            are_alike = self.call(upstream.likeness_test(list(tensors)), *self._kinds)
            self.require(f"{are_alike} or {' and '.join(conditions)}")
            self._kinds = {}
