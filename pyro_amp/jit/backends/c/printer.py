"""Kernels as C source. All its text comes from this package, and all numbers from a table."""

import re

import torch

from pyro_amp.jit.backends.c import loops
from pyro_amp.jit.backends.c.kernels import STRIDED, Kernel, Line
from pyro_amp.jit.backends.c.stages import Stages
from pyro_amp.jit.backends.c.statements import REDUCTIONS

_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "int",
    torch.bool: "_Bool",
}
_VECTOR_TYPES = {torch.float32: "vec", torch.float64: "vec", torch.bool: "mask"}
_SUFFIXES = {torch.float32: "f", torch.float64: "d"}
_NEUTRAL = {"sum": "0", "max": "-INFINITE", "min": "INFINITE"}


class _Printer:
    """Prints the body of one kernel, in which view `n` has the address `p{n}`."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._types = _VECTOR_TYPES if kernel.is_vector else _TYPES
        self._stages = Stages(kernel.is_staged)  # What the innermost loop computes.
        self._values: dict[int, str] = {}  # The variable that each view's element is now in.
        self._arguments = [f"const i64 n{loop} = *row++;" for loop in range(kernel.depth)]
        # Before the innermost loop, its side effects other than stores, and after it.
        self._before: list[str] = []
        self._body: list[str] = []
        self._after: list[str] = []
        # In panels: before the first row of a strip, and after the last.
        self._before_rows: list[str] = []
        self._after_rows: list[str] = []
        self._stored: dict[int, None] = {}
        self._failures: dict[int, list[str]] = {}  # The conditions that raise each flag.
        self._is_in_place = False
        for view, step in enumerate(kernel.steps):
            if step is not None:
                self._address(view)
        for position, line in enumerate(kernel.lines):
            self._line(line, f"r{position}")
        for flag, conditions in self._failures.items():
            self._check(flag, f"({' | '.join(conditions)})")

    def _check(self, flag: int, failed: str) -> None:
        if self._kernel.is_vector and self._is_in_place:  # Lanes that are done have changed.
            failed += " & fresh"
        self._body.append(f"flags |= {failed} {'&' if self._kernel.is_vector else '*'} {flag};")

    def _address(self, view: int) -> None:
        kind, levels = _TYPES[self._kernel.dtypes[view]], range(self._kernel.depth)
        self._arguments.append(f"{kind} *const a{view} = ADDRESS(*row++);")
        self._arguments += [f"const i64 s{view}_{loop} = *row++;" for loop in levels]
        same = self._kernel.same_in_rows
        moving = levels[:-2] if view in same else levels[:-1]
        moves = "".join(f" + i{loop} * s{view}_{loop}" for loop in moving)
        setting_up = self._before_rows if view in same else self._before
        setting_up.append(f"{kind} *const p{view} = a{view}{moves};")
        if same and view not in same and self._kernel.steps[view] == 1:  # For the next row.
            self._body.append(f"__builtin_prefetch(p{view} + s{view}_{levels[-2]} + j);")

    def _step(self, view: int) -> str:
        step = self._kernel.steps[view]
        return f"s{view}_{self._kernel.depth - 1}" if step == STRIDED else str(step)

    def _place(self, view: int) -> str:
        return f"(p{view} + j * {self._step(view)})"

    def _access(self, verb: str, view: int, *values: str) -> str:
        """A call of one of vector.h's functions that move a vector from or to memory."""
        form = ("same", "next", "strided")[self._kernel.steps[view] or 0]
        given = ", ".join([self._place(view), self._step(view), *values])
        kind = "bool" if self._kernel.dtypes[view] is torch.bool else "real"
        return f"{verb}_{form}_{'double' if verb == 'add' else kind}({given})"

    def _load(self, view: int) -> str:
        return self._access("load", view) if self._kernel.is_vector else f"*{self._place(view)}"

    def _define(self, dtype: torch.dtype, code: str) -> str:
        return self._stages.define(self._types[dtype], code)

    def _value(self, view: int) -> str:
        if view not in self._values:
            self._is_in_place |= any(line.target == view for line in self._kernel.lines)
            dtype, load = self._kernel.dtypes[view], self._load(view)
            if self._kernel.steps[view] == 0:
                self._before.append(f"const {self._types[dtype]} x{view} = {load};")
                self._values[view] = f"x{view}"
            else:
                self._values[view] = self._stages.load(
                    self._types[dtype], load, view in self._kernel.same_in_rows
                )
        return self._values[view]

    def _store(self, view: int) -> str:
        value = self._values[view]
        if not self._kernel.is_vector:
            return f"*{self._place(view)} = {value};"
        if self._is_in_place:  # Lanes that are done were computed from changed operands.
            kind = self._types[self._kernel.dtypes[view]]
            value = f"blend_{kind}(fresh, {value}, {self._load(view)})"
        return self._access("store", view, value) + ";"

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
            self._values[target] = self._define(self._kernel.dtypes[target], value)
            if self._kernel.steps[target] is not None:
                self._stored[target] = None
            return
        value = self._define(torch.bool if target is None else line.dtype, value)
        if target is None:
            self._failures.setdefault(line.flag, []).append(value)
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
        if action == "sum" and not is_inner and target in self._kernel.same_in_rows:
            self._before_rows.append(
                f"vec {name}[STRIP]; for (i64 k = 0; k < count; k++) {name}[k] = VEC(0);"
            )
            self._body.append(f"{name}[k] += {value};")
            value, effects = f"{name}[k]", self._after_rows
        else:
            effects = self._body
        value = f"sel_v(fresh, {value}, {_NEUTRAL[action]})"
        if is_inner:
            self._before.append(f"vec {name} = VEC({_NEUTRAL[action]});")
            self._body.append(f"{name} = {action}_v({name}, {value});")
            self._after.append(f"*p{target} = {combine}(*p{target}, across_{action}({name}));")
        elif dtype is not self._kernel.real:
            effects.append(self._access("add", target, value) + ";")
        else:
            total = f"{action}_v({self._load(target)}, {value})"
            effects.append(self._access("store", target, total) + ";")

    def source(self) -> str:
        kernel = self._kernel
        arrays, stages = self._stages.print(self._body, list(map(self._store, self._stored)))
        row = loops.Row(self._before, stages, self._after)
        if kernel.same_in_rows:
            nest = loops.in_panels(kernel.depth, row, self._before_rows, self._after_rows)
        elif kernel.is_staged:
            nest = loops.in_strips(kernel.depth, row)
        else:
            nest = (loops.by_vector if kernel.is_vector else loops.by_element)(kernel.depth, row)
        if not self._failures:  # Even unused flags take the compiler time.
            return "\n".join([*self._arguments, *arrays, *nest, "return 0;"])
        start = "mask flags = {0};" if kernel.is_vector else "int flags = 0;"
        end = "return across_or(flags);" if kernel.is_vector else "return flags;"
        return "\n".join([*self._arguments, start, *arrays, *nest, end])


def function(kernel: Kernel) -> str:
    """The kernel as a C function that is named by the macro NAME."""
    if kernel.lines[0].action == "routine":
        body = f"return {kernel.lines[0].code};"
    else:
        body = _Printer(kernel).source()
    return f"{kernel.effort.name} int NAME(const i64 *row, char *const *bases) {{\n{body}\n}}"
