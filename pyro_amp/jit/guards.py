"""Checking, before every call, that nothing a graph was recorded under has changed.

The checks are written out as Python functions, since a loop over objects would cost more than a
small model's whole step. Only numbered names and the `repr` of keys enter their source.
"""

from collections.abc import Callable, Hashable, Iterator, Sized
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from types import CodeType, FunctionType, MethodType

import numpy as np
import torch
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.dict_versions import versions_of
from pyro_amp._internal.memory import writes_to_shared_memory
from pyro_amp.jit import structure
from pyro_amp.jit.host import Host
from pyro_amp.jit.numbers import Arithmetic, Term, wide_dtype
from pyro_amp.jit.recording import Recording
from pyro_amp.jit.state.changes import same_contents
from pyro_amp.jit.state.libraries import LibraryState
from pyro_amp.jit.state.links import FIELD, ITEM, MISSING, PLAIN, Link, fields_of, same_value
from pyro_amp.jit.state.snapshot import referents


@lru_cache(maxsize=32)  # New objects of the same kinds give the same source.
def _code_of(source: str) -> CodeType:
    namespace: dict[str, FunctionType] = {}
    exec(compile(source, "<pyro_amp guard>", "exec"), namespace)
    return namespace["guard"].__code__


class _Source:
    """Writes a function that returns None unless all its requirements hold."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._indent = ""
        self._namespace: dict = {}
        self._constants: dict[int, str] = {}

    def constant(self, value: object) -> str:
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self._namespace[name] = value
        return name

    def call(self, function: Callable, *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def line(self, statement: str) -> None:
        self._lines.append(self._indent + statement)

    @contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        self.line(f"if {condition}:")
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]

    def fetch(self, expression: str) -> str:
        name = f"t{len(self._lines)}"
        self.line(f"{name} = {expression}")
        return name

    def require(self, condition: str) -> None:
        self.line(f"if not ({condition}): return None")

    def equal(self, expression: str, value: object) -> None:
        self.require(f"{expression} == {self.constant(value)}")

    def same(self, expression: str, value: object) -> None:
        pinned = self.constant(value)
        if isinstance(value, PLAIN):
            self.require(f"{expression} is {pinned} or {self.call(same_value, pinned, expression)}")
        else:
            self.require(f"{expression} {'==' if isinstance(value, MethodType) else 'is'} {pinned}")

    def finish(self, parameter: str, result: str) -> Callable:
        body = "\n        ".join([*self._lines, f"return {result}"])
        source = f"def guard({parameter}):\n    try:\n        {body}\n    except Exception:\n"
        # A copy, since Python tunes each code object to the globals that it last ran with.
        return FunctionType(_code_of(source + "        return None").replace(), self._namespace)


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


def _torch_settings() -> tuple:
    """What changes a call from outside, beyond the modules and classes that it uses."""
    device = upstream.function_mode_count() and torch.get_default_device()
    hooks = any(upstream.GLOBAL_MODULE_HOOKS) and [
        key
        for table in upstream.GLOBAL_MODULE_HOOKS
        for key, hook in table.items()
        if not str(getattr(hook, "__module__", None)).startswith("pyro_amp.")
    ]
    return torch.get_default_dtype(), torch.get_num_threads(), device, hooks or None


class Guard:
    """Tells whether a graph is still up to date, and if so, fetches its inputs."""

    def __init__(
        self, args: tuple, recording: Recording, host: Host, libraries: LibraryState
    ) -> None:
        sources, arithmetic = recording.sources, recording.arithmetic
        self._paths = [source if isinstance(source, str) else None for source in sources]
        self.number_sources = arithmetic.sources
        self.number_positions = [i for i, source in enumerate(sources) if isinstance(source, Term)]
        terms = [source for source in sources if isinstance(source, Term)]
        self.number_dtypes = [wide_dtype(arithmetic.calculations[term].result) for term in terms]
        self.calculate = _write_arithmetic(arithmetic, terms)  # From numbers to their inputs.
        # Gives the tensors, and if there are changing numbers, those too.
        self._fetch = _StateWriter(recording).write(args, host, libraries)
        self.inputs_for: Callable[[tuple], list[Tensor] | None]
        self.inputs_for = self._inputs_with_numbers if self.number_sources else self._fetch

    def _inputs_with_numbers(self, args: tuple) -> list[Tensor] | None:
        if (found := self._fetch(args)) is None:
            return None
        inputs, changing = found
        if (numbers := self.calculate(changing)) is None:
            return None
        for position, number, dtype in zip(self.number_positions, numbers, self.number_dtypes):
            inputs[position] = torch.scalar_tensor(number, dtype=dtype, device="cpu")
        return inputs

    def numbers_for(self, args: tuple) -> list[float]:
        """The values of `number_sources`, for arguments that pass."""
        return self._fetch(args)[1]

    def positions_of(self, path: str) -> list[int]:
        """Which inputs the argument at `path` is."""
        return [position for position, own in enumerate(self._paths) if own == path]

    def try_replacing(self, replaced: dict[int, Tensor], args: tuple) -> bool:
        """Expect new parameters in place of those with these ids, if `args` then pass."""
        constants = self._fetch.__globals__
        earlier = {name: value for name, value in constants.items() if id(value) in replaced}
        constants.update({name: replaced[id(value)] for name, value in earlier.items()})
        if earlier and self.inputs_for(args) is not None:
            return True
        constants.update(earlier)
        return False


class _StateWriter(_Source):
    """Writes the test of the arguments, and of all Python state that a recording read."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording
        self._inputs = {id(s) if isinstance(s, Tensor) else s for s in recording.sources}
        self._tables: dict[int, str] = {}
        self._names: dict[Hashable, str] = {}  # By path or address, or for a tensor, its id.
        self._kinds: dict[str, tuple[Tensor, str]] = {}  # Conditions on tensors, not yet written.
        self._first_names: dict[int, str] = {}  # Of each tensor that is read, by its id.
        links = recording.snapshot.links.values()
        self._holders = {id(link.holder) for link, _ in links if isinstance(link.holder, Tensor)}

    def write(self, args: tuple, host: Host, libraries: LibraryState) -> Callable:
        self._arguments(args)
        for setting in (*host.settings, _torch_settings):
            self.equal(self.call(setting), setting())
        known = self.constant(libraries)
        self.require(f"{known}.versions().tobytes() == {known}.known or {known}.is_unchanged()")
        tables = self.fetch(self.call(host.tables))
        for index, table in enumerate(host.tables()):
            # Another dict with the same contents will do.
            self._tables[id(table)] = name = self.fetch(f"{tables}[{index}]")
            self.require(f"len({name}) == {len(table)}")
        self._state()
        tensors = []
        for source in self._recording.sources:
            if isinstance(source, Tensor) and id(source) not in self._names:
                self._tensor(self.constant(source), source, id(source))
            key = id(source) if isinstance(source, Tensor) else source
            tensors.append("None" if isinstance(source, Term) else self._names[key])
        self._require_kinds()
        inputs = self.fetch(f"[{', '.join(tensors)}]")
        if written := self._recording.graph.written_inputs:
            dense = [position for position, name in enumerate(tensors) if name != "None"]
            given = f"[{', '.join(tensors[position] for position in dense)}]"
            positions = self.constant([dense.index(position) for position in written])
            self.require(f"not {self.call(writes_to_shared_memory, given, positions)}")
        numbers = [self._names[source] for source in self._recording.arithmetic.sources]
        return self.finish("args", f"{inputs}, [{', '.join(numbers)}]" if numbers else inputs)

    def _arguments(self, args: tuple) -> None:
        branches: list[tuple[str, object]] = []
        given = structure.leaves("args", args, lambda *branch: branches.append(branch))
        for path, value in given.items():  # So that most other variants are out after one line.
            if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value) and value.dim():
                self.equal(f"{path}.numel()", value.numel())
                break
        for path, value in given.items():
            is_itself = isinstance(value, Tensor) and path not in self._inputs
            self._value(path, value, id(value) if is_itself else path)
        for path, value in branches:
            self.same(f"type({path})", type(value))
            if isinstance(value, list | tuple):
                self.equal(f"len({path})", len(value))
            else:
                keys = path if isinstance(value, dict) else f"{path}.__dict__"
                self.equal(f"list({keys})", list(structure.parts(value) or ()))

    def _state(self) -> None:
        recording, snapshot = self._recording, self._recording.snapshot
        written = {link.address for link, _ in recording.writes}
        constants: list[tuple[Link, object]] = []
        for address, (link, value) in snapshot.links.items():
            is_leaf = isinstance(value, (Tensor, *PLAIN)) or value is MISSING
            is_unread = not is_leaf and id(value) not in snapshot.touched
            if address in recording.scratch or (address in written and is_unread):
                continue
            is_fetched = isinstance(value, np.ndarray | np.void | Tensor)
            if is_fetched or address in recording.arithmetic.sources or not self._table_of(link):
                self._link(link, value, address in written)
            else:
                constants.append((link, value))
        for source, link in recording.arithmetic.links.items():
            if source not in self._names:  # The run has not named it, but may have used it.
                holder, key = self.constant(link.holder), self.constant(link.key)
                self._names[source] = self.fetch(link.form.format(holder, key))
        self._dicts(constants)
        sized = [pair for pair in snapshot.sizes.values() if not isinstance(pair[0], tuple | dict)]
        self._lengths(sized)
        for container, copy in snapshot.copies.values():
            if not isinstance(container, np.ndarray):
                self._contents(container, copy)
            elif id(container) not in self._names:
                self._value(self.constant(container), container, None)
        for table, keys in snapshot.orders.values():
            self.equal(f"list({self.constant(table)})", keys)
        for function, held in snapshot.caches:
            self.constant(held)  # Alive, so that their ids stay theirs.
            self.equal(self.call(referents, self.constant(function)), set(map(id, held)))

    def _table_of(self, link: Link) -> list[dict]:
        """The dict that holds this link, if there is one and it seldom changes."""
        table = fields_of(link.holder) if link.form == FIELD else link.holder
        is_global = type(table) is dict and "__name__" in table and link.form == ITEM
        is_stored = link.form in (FIELD, ITEM) and isinstance(table, dict)
        return [table] if is_stored and not is_global and id(table) not in self._tables else []

    def _dicts(self, constants: list[tuple[Link, object]]) -> None:
        """Most of the state is in dicts, which need a closer look only after one has changed."""
        sizes = self._recording.snapshot.sizes
        sized = {key: pair for key, pair in sizes.items() if key not in self._tables}
        tables = {key: table for key, (table, _) in sized.items() if isinstance(table, dict)}
        lengths = [sized[key] for key in tables]
        tables |= {id(table): table for link, _ in constants for table in self._table_of(link)}
        owners = {id(link.holder): link.holder for link, _ in constants if link.form == FIELD}
        listed = list(owners.values())
        self.equal(f"[*map(vars, {self.constant(listed)})]", list(map(vars, listed)))
        versions = self.fetch(f"{self.call(versions_of(list(tables.values())))}.tobytes()")
        known = self.constant([None])
        with self.only_if(f"{versions} != {known}[0]"):
            for link, value in constants:
                self._link(link, value)
            self._lengths(lengths)
            self.line(f"{known}[0] = {versions}")

    def _link(self, link: Link, value: object, is_written: bool = False) -> None:
        holder = self._tables.get(id(link.holder)) or self.constant(link.holder)
        expression = link.form.format(holder, self.constant(link.key))
        if value is MISSING and type(link.holder) is dict:
            self.require(f"{self.constant(link.key)} not in {holder}")
        elif value is MISSING:
            self.same(self.call(link.read), MISSING)
        elif isinstance(value, Tensor):
            self._tensor(expression, value, id(value), is_written)
        elif not link.is_fixed:
            self._value(expression, value, link.address)

    def _lengths(self, sized: list[tuple[Sized, int]]) -> None:
        if sized:
            containers, lengths = zip(*sized)
            self.equal(f"(*map(len, {self.constant(containers)}),)", lengths)

    def _contents(self, container: Sized, copy: Sized) -> None:
        if type(container) is type(copy):
            self.equal(self.constant(container), copy)
        else:
            self.require(self.call(same_contents, self.constant(container), self.constant(copy)))

    def _value(self, expression: str, value: object, source: Hashable) -> None:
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
        self, expression: str, value: Tensor, source: Hashable, is_written: bool = False
    ) -> None:
        """Any tensor of the same kind will do, unless it gets a gradient or has attributes."""
        is_input = source in self._inputs
        is_read = is_input or not is_written
        if is_read and (known := self._first_names.get(id(value))):
            self.require(f"{expression} is {known}")
            self._names.setdefault(source, known)
            return
        name = self.fetch(expression)
        if is_read:
            self._names[source] = self._first_names[id(value)] = name
        is_parameter = value.requires_grad and value.is_leaf
        is_pinned = is_parameter or id(value) in self._holders
        self.same(*((name, value) if is_pinned else (f"type({name})", type(value))))
        if torch.nn.parameter.is_lazy(value):
            return
        if is_parameter:
            for kind, hooks in zip(upstream.GRADIENT_HOOKS, upstream.gradient_hooks(value)):
                self.require(f"{'' if hooks else 'not '}{name}.{kind}")
        traits = ["shape", "dtype", "is_cpu" if value.is_cpu else "device"]
        if is_read and (value.is_leaf or is_input):
            traits.append("requires_grad")
        getter = attrgetter(*traits)
        condition = f"{self.call(getter, name)} == {self.constant(getter(value))}"
        if is_read and value.layout is torch.strided and not value.is_nested and value.dim():
            condition += f" and {name}.stride() == {self.constant(value.stride())}"
        # The memory of `z.conj()`, or of its `.imag`, holds other values than the tensor does.
        condition += (
            f" and ({name}.is_neg(), {name}.is_conj()) == {value.is_neg(), value.is_conj()}"
        )
        self._kinds[name] = value, condition

    def _require_kinds(self) -> None:
        """Also that tensors which were not one and the same have not become so."""
        if not self._kinds:
            return
        tensors, conditions = zip(*self._kinds.values())
        are_alike = self.call(upstream.likeness_test(list(tensors)), *self._kinds)
        read = ", ".join(self._first_names.values())
        are_distinct = f"len(set(map(id, [{read}]))) == {len(self._first_names)}"
        self.require(f"{are_alike} or {' and '.join(conditions)} and {are_distinct}")
        snapshot = self._recording.snapshot
        if snapshot.tensor_names:  # An attribute that was asked for may appear on any of them.
            plain = [n for key, n in self._first_names.items() if key not in self._holders]
            keys = self.call(chain, f"*map(vars, [{', '.join(plain)}])")
            self.require(self.call(snapshot.tensor_names.isdisjoint, keys))
