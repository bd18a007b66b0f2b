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
    is_call: bool
    depth: int  # The first stage that can have it.


class Stage(NamedTuple):
    statements: list[str]  # For vector `k` of the strip.
    calls: list[str]  # For all `count` vectors, after that.


class Stages:
    """The variables of a loop. Each is assigned once, and equal ones are computed once."""

    def __init__(self) -> None:
        self._variables: dict[str, _Variable] = {}
        self._names: dict[tuple[str, ...], str] = {}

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
        return self._add(c_type, code, _VARIABLE.findall(code), is_call=False)

    def _call(self, function: str, argument: str) -> str:
        log = [self._call("log", argument)] if function in _TAKE_THE_LOG else []
        return self._add("vec", function, [argument, *log], is_call=True)

    def _add(self, c_type: str, code: str, operands: list[str], is_call: bool) -> str:
        name = self._names.setdefault((c_type, code, *operands), f"v{len(self._names)}")
        depths = [self._variables[operand].depth for operand in operands]
        depth = depths[0] + 1 if is_call else max(depths, default=0)
        self._variables[name] = _Variable(c_type, code, operands, is_call, depth)
        return name

    def print(self, effects: list[str]) -> tuple[list[str], list[Stage]]:
        """The arrays that pass between stages, and the stages, of which the last has `effects`.

        A variable is computed in the first stage that needs it.
        """
        last = max((variable.depth for variable in self._variables.values()), default=0)
        uses: dict[str, set[int]] = {name: set() for name in self._variables}
        for name in _VARIABLE.findall("\n".join(effects)):
            uses[name].add(last)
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

        def indexed(code: str) -> str:
            return _VARIABLE.sub(lambda name: name[0] + "[k]" * (name[0] in arrays), code)

        declarations, stages = [], [Stage([], []) for _ in range(last + 1)]
        for name in reversed(stage_of):
            c_type, code, operands, is_call, _ = self._variables[name]
            stage = stages[stage_of[name]]
            if name in arrays:
                declarations.append(f"{c_type} {name}[STRIP];")
            if is_call:
                stage.calls.append(f"{code}_strip({name}, {operands[0]}, {operands[-1]}, count);")
            else:
                start = "" if name in arrays else f"const {c_type} "
                stage.statements.append(indexed(f"{start}{name} = {code};"))
        stages[last].statements.extend(map(indexed, effects))
        return declarations, stages
