"""Cutting a vector loop into stages, at its calls of special functions.

Inlined, a few of those functions need more registers than AVX2 has, and make a chain of dependent
instructions that is too long for the CPU to overlap with the next. So each runs as a loop of its
own over a strip of vectors. It is then also compiled only once, however often it is used.
"""

import re
from itertools import accumulate
from typing import NamedTuple

from pyro_amp.jit.backends.c.expressions import WITH_VECTOR_FORM

_SPECIAL_CALL = re.compile(rf"\b({'|'.join(sorted(WITH_VECTOR_FORM))})_v\(")
_VARIABLE = re.compile(r"\bv\d+\b")
_TAKE_THE_LOG = ("lgamma", "digamma")  # As a second argument, so that they can share it.


class _Variable(NamedTuple):
    c_type: str
    code: str  # An expression, or for a call, the name of the function.
    operands: list[str]
    is_call: bool  # Between two stages, for a whole strip.
    depth: int  # The first stage that can have it.
    may_repeat: bool  # It is made only of values that belong to a whole row or a whole column.


class Stage(NamedTuple):
    statements: list[str]  # For vector `k` of the strip.
    calls: list[str]  # After those, for all `count` vectors.


class Stages:
    """The variables of a loop. Each is assigned once, and equal ones are computed once.

    Unless `is_staged`, special functions are inlined, and there is one stage.
    """

    def __init__(self, is_staged: bool) -> None:
        self._is_staged = is_staged
        self._variables: dict[str, _Variable] = {}
        self._names: dict[tuple[str, ...], str] = {}

    def load(self, c_type: str, code: str, is_same_in_rows: bool) -> str:
        """The name of a variable that holds what `code` reads from memory."""
        return self._name(_Variable(c_type, code, [], False, 0, is_same_in_rows))

    def define(self, c_type: str, code: str) -> str:
        """The name of a variable that has the value of this C expression."""
        while calls := list(_SPECIAL_CALL.finditer(code)):
            call = calls[-1]  # It has no other inside it.
            nesting = accumulate((letter == "(") - (letter == ")") for letter in code[call.end() :])
            end = call.end() + list(nesting).index(-1)
            result = self._call(call[1], self.define("vec", code[call.end() : end]))
            code = code[: call.start()] + result + code[end + 1 :]
        if code in self._variables and self._variables[code].c_type == c_type:
            return code
        return self._computed(c_type, code)

    def _computed(self, c_type: str, code: str) -> str:
        operands = _VARIABLE.findall(code)
        may_repeat = bool(operands) and all(self._variables[name].may_repeat for name in operands)
        return self._name(_Variable(c_type, code, operands, False, self._depth(code), may_repeat))

    def _call(self, function: str, argument: str) -> str:
        log = self._call("log", argument) if function in _TAKE_THE_LOG else argument
        if not self._is_staged:
            return self._computed("vec", f"{function}_v({argument}, {log})")
        *_, depth, may_repeat = self._variables[argument]
        return self._name(_Variable("vec", function, [argument, log], True, depth + 1, may_repeat))

    def _name(self, variable: _Variable) -> str:
        key = variable.c_type, variable.code, *variable.operands
        name = self._names.setdefault(key, f"v{len(self._names)}")
        self._variables[name] = variable
        return name

    def _depth(self, code: str) -> int:
        return max((self._variables[name].depth for name in _VARIABLE.findall(code)), default=0)

    def _place(self, effects: list[tuple[str, int]]) -> tuple[dict[str, int], set[str]]:
        """The stage of each variable that is used, in order, and those that outlive their stage."""
        uses: dict[str, set[int]] = {name: set() for name in self._variables}
        for code, stage in effects:
            for name in _VARIABLE.findall(code):
                uses[name] |= {stage, self._depth(code)}
        stage_of, arrays = {}, set()
        for name, variable in reversed(self._variables.items()):
            if uses[name]:
                stage_of[name] = variable.depth - 1 if variable.is_call else min(uses[name])
                for operand in variable.operands:
                    uses[operand].add(stage_of[name])
                if variable.is_call:
                    arrays.update([name, *variable.operands])
                elif len(uses[name]) > 1:
                    arrays.add(name)
        return dict(reversed(stage_of.items())), arrays

    def print(self, effects: list[str], stores: list[str]) -> tuple[list[str], list[Stage]]:
        """The declarations of the arrays that pass between stages, and the stages.

        Each effect comes as early as it can. Stores come last, since they may overwrite operands.
        """
        last = max((variable.depth for variable in self._variables.values()), default=0)
        placed = [(code, self._depth(code)) for code in effects] + [(code, last) for code in stores]
        stage_of, arrays = self._place(placed)

        def indexed(code: str) -> str:
            return _VARIABLE.sub(lambda name: name[0] + "[k]" * (name[0] in arrays), code)

        declarations, stages = [], [Stage([], []) for _ in range(last + 1)]
        for name, number in stage_of.items():
            c_type, code, operands, is_call, _, may_repeat = self._variables[name]
            statements, calls = stages[number]
            if name in arrays:
                declarations.append(f"{c_type} {name}[STRIP];")
            if not is_call:
                start = "" if name in arrays else f"const {c_type} "
                statements.append(indexed(f"{start}{name} = {code};"))
                continue
            x, log = operands
            # A parameter for each batch and column, say, is the same for many rows on end.
            if may_repeat and (seen := f"vec {x}_seen[STRIP];") not in declarations:
                declarations.append(seen)
                calls.append(f"const int {x}_is_new = is_new({x}, {x}_seen, count, is_top);")
            calls.append(
                f"if ({x}_is_new) " * may_repeat + f"{code}_strip({name}, {x}, {log}, count);"
            )
        for code, number in placed:
            stages[number].statements.append(indexed(code))
        return declarations, stages
