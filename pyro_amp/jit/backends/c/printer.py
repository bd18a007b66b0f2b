"""Kernels as C source. All its text comes from this package, and all numbers from a table."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

from pyro_amp.jit.backends.c.kernels import STRIDED, Kernel, Line
from pyro_amp.jit.backends.c.statements import REDUCTIONS

_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "int",
    torch.bool: "_Bool",
}
_VECTOR_TYPES = {torch.float32: "vec", torch.bool: "mask"}
_SUFFIXES = {torch.float32: "f", torch.float64: "d"}
_NEUTRAL = {"sum": "0", "max": "-INFINITE", "min": "INFINITE"}


class _Printer:
    """View `n` has the address `p{n}`, and the value `x{n}` at the current element.

    A vector loop ends with a vector that overlaps the one before, so that it neither needs a
    second copy of its body nor reads past the end. `fresh` marks the lanes not yet done.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._types = _VECTOR_TYPES if kernel.is_vector else _TYPES
        self._variables: dict[str, str] = {}  # With their types.
        self._arguments = [f"const i64 n{loop} = *row++;" for loop in range(kernel.depth)]
        # Before the innermost loop; in it, first without side effects and then with; after it.
        self._before: list[str] = []
        self._pure: list[str] = []
        self._body: list[str] = []
        self._after: list[str] = []
        self._stores: dict[int, None] = {}
        self._is_in_place = False
        for view, step in enumerate(kernel.steps):
            if step is not None:
                self._address(view)
        for position, line in enumerate(kernel.lines):
            self._line(line, f"r{position}")
        for view in self._stores:
            self._store(view)

    def _address(self, view: int) -> None:
        kind, loops = _TYPES[self._kernel.dtypes[view]], range(self._kernel.depth)
        self._arguments.append(f"{kind} *const a{view} = ADDRESS(*row++);")
        self._arguments += [f"const i64 s{view}_{loop} = *row++;" for loop in loops]
        moves = "".join(f" + i{loop} * s{view}_{loop}" for loop in loops[:-1])
        self._before.append(f"{kind} *const p{view} = a{view}{moves};")

    def _step(self, view: int) -> str:
        step = self._kernel.steps[view]
        return f"s{view}_{self._kernel.depth - 1}" if step == STRIDED else str(step)

    def _place(self, view: int) -> str:
        return f"(p{view} + j * {self._step(view)})"

    def _access(self, verb: str, view: int, *values: str) -> str:
        """A call of one of vector.h's functions that move a vector from or to memory."""
        form = ("same", "next", "strided")[self._kernel.steps[view] or 0]
        given = ", ".join([self._place(view), self._step(view), *values])
        return f"{verb}_{form}_{_TYPES[self._kernel.dtypes[view]].lower().strip('_')}({given})"

    def _load(self, view: int) -> str:
        return self._access("load", view) if self._kernel.is_vector else f"*{self._place(view)}"

    def _assign(self, name: str, dtype: torch.dtype, value: str, is_fixed: bool = False) -> str:
        self._variables[name] = self._types[dtype]
        (self._before if is_fixed else self._pure).append(f"{name} = {value};")
        return name

    def _value(self, view: int) -> str:
        if f"x{view}" not in self._variables:
            self._is_in_place |= any(line.target == view for line in self._kernel.lines)
            is_fixed = self._kernel.steps[view] == 0
            self._assign(f"x{view}", self._kernel.dtypes[view], self._load(view), is_fixed)
        return f"x{view}"

    def _store(self, view: int) -> None:
        if not self._kernel.is_vector:
            return self._body.append(f"*{self._place(view)} = x{view};")
        value = f"x{view}"
        if self._is_in_place:  # Lanes that are done were computed from changed operands.
            value = f"blend_{self._variables[value]}(fresh, {value}, {self._load(view)})"
        self._body.append(self._access("store", view, value) + ";")

    def _prefetch(self, source: int, offsets: int) -> None:
        """Both ends of a row to come. In a large table, each row would wait for memory."""
        outer, last = self._kernel.depth - 2, self._kernel.depth - 1
        if outer >= 0 and self._kernel.steps[offsets] is not None:
            row = f"p{source} + p{offsets}[AHEAD * s{offsets}_{outer}]"
            end = f"{row} + (n{last} - 1) * {self._step(source)}"
            fetch = f"__builtin_prefetch({row}), __builtin_prefetch({end})"
            self._before.append(f"if (i{outer} + AHEAD < n{outer}) {fetch};")

    def _line(self, line: Line, name: str) -> None:
        is_vector, target = self._kernel.is_vector, line.target
        suffix = "v" if is_vector else _SUFFIXES.get(line.dtype, "i")
        operands = [
            self._place(view) if line.action == "gather" and position == 0 else self._value(view)
            for position, view in enumerate(line.operands)
        ]
        if line.action == "gather":
            self._prefetch(*line.operands)
        value = re.sub(r"(\w+)\(", rf"\1_{suffix}(", line.code).format(*operands)
        if line.action in ("store", "gather") and target is not None:
            self._assign(f"x{target}", self._kernel.dtypes[target], value)
            if self._kernel.steps[target] is not None:
                self._stores[target] = None
            return
        value = self._assign(f"{name}_term", torch.bool if target is None else line.dtype, value)
        if target is None:
            failed = f"fresh & {value} & {line.flag}" if is_vector else f"{value} * {line.flag}"
            self._body.append(f"flags |= {failed};")
        elif line.action in REDUCTIONS:
            self._reduce(line.action, target, value, name)
        else:
            sign = "=" if line.action == "put" else "+="
            self._body.append(f"{self._place(target)}[{operands[0]}] {sign} {value};")

    def _reduce(self, action: str, target: int, value: str, name: str) -> None:
        dtype, is_inner = self._kernel.dtypes[target], self._kernel.steps[target] == 0
        combine = f"{action}_{_SUFFIXES.get(dtype, 'i')}"
        if not self._kernel.is_vector:
            total = name if is_inner else f"*{self._place(target)}"
            self._body.append(f"{total} = {combine}({total}, {value});")
            if is_inner:
                self._before.append(f"{_TYPES[dtype]} {name} = *p{target};")
                self._after.append(f"*p{target} = {name};")
            return
        value = f"sel_v(fresh, {value}, {_NEUTRAL[action]})"
        if is_inner:
            self._before.append(f"vec {name} = VEC({_NEUTRAL[action]});")
            self._body.append(f"{name} = {action}_v({name}, {value});")
            self._after.append(f"*p{target} = {combine}(*p{target}, across_{action}({name}));")
        elif dtype is torch.float64:
            self._body.append(self._access("add", target, value) + ";")
        else:
            total = f"{action}_v({self._load(target)}, {value})"
            self._body.append(self._access("store", target, total) + ";")

    def source(self) -> str:
        is_vector, last = self._kernel.is_vector, self._kernel.depth - 1
        loops = [f"for (i64 i{loop} = 0; i{loop} < n{loop}; i{loop}++)" for loop in range(last)]
        if not is_vector:
            start, inner = "{ i64 j = 0;", f"for (; j < n{last}; j++) {{"
        else:  # A sum is flushed from its float32 lanes after every block.
            start = f"for (i64 done = 0, j = 0; done < n{last};) {{"
            end = f"min_i(n{last}, done + BLOCK)" if self._after else f"n{last}"
            inner = f"for (const i64 end = {end}; done < end; done += LANES) {{"
            inner += f"\nj = min_i(done, n{last} - LANES); const mask fresh = lanes_from(done - j);"
        pure = "\n".join(self._pure)
        if is_vector and re.search(r"(log|log1p|gamma)_v", pure):
            pure = f"HOPEFULLY(\n{pure}\n)"
        return "\n".join(
            [
                *self._arguments,
                "mask flags = {0};" if is_vector else "int flags = 0;",
                *(f"{kind} {variable};" for variable, kind in self._variables.items()),
                *[*loops, start, *self._before, inner, pure, *self._body, "}", *self._after, "}"],
                "return across_or(flags);" if is_vector else "return flags;",
            ]
        )


def _function(kernel: Kernel, name: str) -> str:
    if kernel.lines[0].action == "routine":
        body = f"return {kernel.lines[0].code};"
    else:
        body = _Printer(kernel).source()
    effort = "HEAVY " if kernel.is_heavy else ""
    return f"{effort}static int {name}(const i64 *row, char *const *bases) {{\n{body}\n}}"


def source(kernels: Sequence[Kernel], lanes: int) -> str:
    names = [f"kernel{number}" for number in range(len(kernels))]
    folder = Path(__file__).parent
    return "\n".join(
        [
            "#define AHEAD 24",
            f"#define LANES {lanes}",
            f"#define LANE_NUMBERS {', '.join(map(str, range(lanes)))}",
            *(
                (folder / name).read_text()
                for name in ("scalar.h", "vector.h", "special.h", "matrices.h")
            ),
            *(_function(kernel, name) for kernel, name in zip(kernels, names)),
            f"#define KERNELS {', '.join([*names, '0'])}",
            (folder / "driver.h").read_text(),
        ]
    )
