"""From a graph's operations to statements, and to calls of torch for the rest."""

from collections.abc import Callable, Iterable
from functools import cache

import torch

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.nested import map_leaves
from pyro_amp.jit.backends.c import indexing, matrices, operators, pointwise  # noqa: F401 (rules)
from pyro_amp.jit.backends.c.statements import C_TYPES, Builder, Call, Number, Step, Unsupported
from pyro_amp.jit.backends.c.views import View, translated
from pyro_amp.jit.graph import Flags, Graph, Operation, Value

_TAKE_EMPTY = {"cat", "constant_pad_nd", "slice_backward"}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@cache
def _describe(func: upstream.OpOverload) -> tuple[str, Callable | None, dict[str, object]]:
    """An operator's name without the mark of working in place, its rule, and its defaults."""
    schema = upstream.schema(func)
    name = schema.name.removeprefix("aten::").removesuffix("_")
    rule = operators.RULES.get(f"{name}.{schema.overload_name}".removesuffix("."))
    return name, rule, {argument.name: argument.default_value for argument in schema.arguments}


def obstacle(graph: Graph) -> str | None:
    """What in this graph, if anything, a memory with offsets and strides cannot stand for."""
    outside = {value.memory for value in (*graph.inputs, *graph.outputs)}
    roots = {value.memory: value for value in graph.inputs}
    for op in (*graph.operations, *graph.effects):
        name = _describe(op.func)[0]
        if name in ("_conj", "_neg_view", "as_strided_scatter", "as_strided_copy"):
            return f"the operator {name}"
        for value in op.results:
            root = roots.setdefault(value.memory, value)
            if value is root:
                repeats = any(n > 1 and not step for n, step in zip(value.shape, value.stride))
                if repeats and value.size and name not in _UNINITIALISED:
                    return f"the overlapping result of {name}"
            elif value.size and (value.offset < 0 or View.of(value).end > View.of(root).end):
                return "a view that reaches outside its tensor"
            elif value.dtype is not root.dtype and value.memory in outside:
                return "a view of an input or output as another dtype"
    if any(check.value.dtype.is_complex for check in graph.checks):
        return "a check of complex numbers"
    if any(value.device.type != "cpu" for value in roots.values()):
        return "tensors that are not on the CPU"
    return None


class Lowering:
    """Gives `operations` and `effects` as steps.

    A result is not stored under its own number until torch or a partial write needs it there. It
    stays where its statement left it: a constant, another value, or fewer elements than it has.
    """

    def __init__(self, graph: Graph, lanes: int) -> None:
        written = {memory for op in (*graph.operations, *graph.effects) for memory in op.writes}
        self.builder = Builder(written, lanes)
        self._outside = {value.memory for value in (*graph.inputs, *graph.outputs)}
        # Two inputs may be one tensor, so even one that is never written to can change.
        self._changing = written | {value.memory for value in graph.inputs}
        self._stand_ins: dict[int, tuple[View, View]] = {}  # By memory: its layout, and where.
        self._stored: set[int] = set()
        self.roots = {value.memory: View.of(value) for value in graph.inputs}
        operations = self._lower_all(graph.operations)
        for check in graph.checks:
            self._check(*check, check.flag)
        operations += self.builder.take_steps()
        effects = self._lower_all(graph.effects)
        needed = set(self._outside)
        self.effects = _without_dead(effects, needed)
        self.operations = _without_dead(operations, needed)

    def _lower_all(self, operations: Iterable[Operation]) -> list[Step]:
        for op in operations:
            if not op.is_view:
                self._lower(op)
        return self.builder.take_steps()

    def _lower(self, op: Operation) -> None:
        results = op.results
        new = [value for value in results if value.memory == value.index]
        for value in new:
            self.roots[value.memory] = root = View.of(value)
            self.builder.sizes[value.memory] = root.end
        name, rule, defaults = _describe(op.func)
        is_empty = len(results) == 1 and 0 in results[0].shape and rule is not None
        if name in _UNINITIALISED or is_empty:
            return
        try:
            if op.is_random:
                raise Unsupported
            for value in (*op.operands, *results):
                if value.dtype not in C_TYPES or (0 in value.shape and name not in _TAKE_EMPTY):
                    raise Unsupported
            if op.writes and (len(results) != 1 or op.writes != {results[0].memory}):
                raise Unsupported
            if op.writes and (rule is not None or not self._is_whole(View.of(results[0]))):
                self._settle(op.writes)
            given = {**defaults, **dict(zip(defaults, op.args)), **op.kwargs}
            arguments = {key: map_leaves(Value, self._read, item) for key, item in given.items()}
            if rule is not None:
                made = rule(self.builder, View.of(results[0]), *arguments.values())
            elif len(results) == 1:
                made = pointwise.lower(self.builder, name, arguments, results[0].dtype)
            else:
                raise Unsupported
        except Unsupported:
            return self._leave_to_torch(op, new)
        for value, view in zip(results, made if type(made) is tuple else [made]):
            self._define(View.of(value), self.builder.cast(view, value.dtype).fit(value.shape))

    def _define(self, value: View, source: View) -> None:
        if value.memory in self._outside or source == value or not self._is_whole(value):
            self.builder.store(value, source)
        else:
            is_changing = source.memory in self._changing
            stand_in = self.builder.copy(source) if is_changing else source
            self._stand_ins[value.memory] = value, stand_in
            self._stored.discard(value.memory)

    def _is_whole(self, view: View) -> bool:
        return view == self.roots[view.memory]

    def _store(self, memory: int) -> None:
        if memory not in self._stored:
            self._stored.add(memory)
            self.builder.store(*self._stand_ins[memory])

    def _settle(self, memories: Iterable[int]) -> None:
        """From now on, these are in their own places alone."""
        for memory in sorted(filter(self._stand_ins.__contains__, memories)):
            self._store(memory)
            del self._stand_ins[memory]

    def _read(self, value: Value, keep_strides: bool = False) -> View:
        view = View.of(value)
        if value.memory not in self._stand_ins:
            return view
        if 0 not in view.shape and (found := translated(view, *self._stand_ins[value.memory])):
            if not keep_strides:
                return found
            if all(n == 1 or a == b for n, a, b in zip(view.shape, view.stride, found.stride)):
                return found._replace(stride=view.stride)
        self._store(value.memory)
        return view

    def _leave_to_torch(self, op: Operation, new: list[Value]) -> None:
        self._settle(op.writes)
        places = {value: self._read(value, keep_strides=True) for value in op.operands}
        reads = list(places.values())
        places.update((value, View.of(value)) for value in new)
        writes = [self.roots[memory] for memory in (*sorted(op.writes), *(v.memory for v in new))]
        self.builder.steps.append(Call(op, places, reads, writes))

    def _check(self, value: Value, expected: Number | None, flag: Flags) -> None:
        if not value.size:
            return
        if value.dtype not in C_TYPES:
            value = self._widened(value)
        if expected is not None:
            self.builder.check(flag, "{0} != {1}", self._read(value), expected)
        elif value.dtype.is_floating_point:
            self.builder.check(flag, "{0} - {0} != 0", self._read(value))

    def _widened(self, value: Value) -> Value:
        """A copy in a type that C has."""
        dtype = torch.float32 if value.dtype.is_floating_point else torch.int64
        place = self.builder.new(value.shape, dtype)
        wide = Value(place.memory, *place, value.device)
        self.roots[place.memory] = place
        op = Operation(torch.ops.aten.to.dtype, (value, dtype), {}, wide)
        self._leave_to_torch(op, [wide])
        return wide


def _without_dead(steps: list[Step], needed: set[int]) -> list[Step]:
    """Those that check, draw or lead to a `needed` memory, to which this adds what they read."""
    alive = []
    for step in reversed(steps):
        is_due = not step.writes or (isinstance(step, Call) and step.op.is_random)
        if is_due or not needed.isdisjoint([view.memory for view in step.writes]):
            needed.update([view.memory for view in step.reads])
            alive.append(step)
    return alive[::-1]
