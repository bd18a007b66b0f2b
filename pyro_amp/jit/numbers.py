"""Stand-ins for Python numbers that change between calls.

A `Number` is deliberately no `float` or `int`, so C code cannot read it unseen. Whatever it is
asked, it answers as its value would, and notes the question so that every later call asks again.
"""

import math
import operator
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from pyro_amp.jit.recorder import Recorder
from pyro_amp.jit.state.links import Link


def is_number(value: object) -> bool:
    return isinstance(value, float | int | np.floating | np.integer) and not isinstance(value, bool)


def is_float(value: object) -> bool:
    return isinstance(value, float | np.floating)


def wide_dtype(value: float) -> torch.dtype:
    return torch.float64 if is_float(value) else torch.int64


class Term(int):
    """Refers to the result of the calculation at this position."""


class Calculation(NamedTuple):
    function: Callable | None  # None reads the next of the sources.
    operands: tuple
    result: float
    must_repeat: bool  # Whether Python was shown the result. Otherwise only its type matters.


class Arithmetic:
    """What one recorded run did with its changing numbers, for the host to redo before each."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder: Recorder | None = recorder  # Until the run is over.
        self.sources: list[Hashable] = []  # Paths of arguments, and addresses.
        self.links: dict[Hashable, Link] = {}  # For each of those addresses.
        self.calculations: list[Calculation] = []
        self.inputs: dict[Term, Tensor] = {}

    def variable(self, source: Hashable, value: float) -> "Number":
        self.sources.append(source)
        return Number(value, self, self.note(None, (), value, False))

    def note(self, function: Callable | None, operands: tuple, result: float, shown: bool) -> Term:
        self.calculations.append(Calculation(function, operands, result, shown))
        return Term(len(self.calculations) - 1)


class Number:
    """A stand-in. `origin` is a term of the arithmetic, or the float64 tensor that was read."""

    __slots__ = ("arithmetic", "origin", "value")

    def __init__(self, value: float, arithmetic: Arithmetic, origin: Term | Tensor) -> None:
        self.value, self.arithmetic, self.origin = value, arithmetic, origin

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For `isinstance`.
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        return getattr(pinned(self), name) if hasattr(self.value, name) else getattr(0.0, name)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.asarray(pinned(self), *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> object:
        if method == "__call__" and not kwargs:
            return _apply(ufunc, False, *args)
        return getattr(ufunc, method)(*pinned(args), **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        return type(self.value), (pinned(self),)

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        """Its presence makes torch accept us. While recording, `Escapes` comes first."""
        return func(*map(pinned, args), **{key: pinned(v) for key, v in (kwargs or {}).items()})


def as_tensor(number: Number) -> Tensor:
    if isinstance(number.origin, Tensor):
        return number.origin
    inputs, recorder = number.arithmetic.inputs, number.arithmetic.recorder
    if number.origin not in inputs:
        with nullcontext() if recorder is None else recorder.paused():
            dtype = wide_dtype(number.value)
            inputs[number.origin] = torch.scalar_tensor(number.value, dtype=dtype, device="cpu")
    return inputs[number.origin]


def pinned(item: Any) -> Any:
    """The plain value, on which the graph then depends."""
    if type(item) in (list, tuple):
        return type(item)(map(pinned, item))
    if type(item) is not Number:
        return item
    if (recorder := item.arithmetic.recorder) is not None:
        if isinstance(item.origin, Tensor):
            recorder.pin(item.origin)
        else:
            item.arithmetic.note(operator.pos, (item.origin,), item.value, True)
    return item.value


def _apply(function: Callable, is_shown: bool, *operands: Any) -> Any:
    if any(isinstance(item, Tensor) for item in operands):
        return NotImplemented  # The tensor's own method will see to it.
    numbers = [item for item in operands if type(item) is Number]
    arithmetic = numbers[0].arithmetic
    is_read = any(isinstance(number.origin, Tensor) for number in numbers)
    is_simple = arithmetic.recorder is not None and all(map(is_number, operands))
    if not is_simple or (is_read and function not in _ON_TENSORS):
        return function(*map(pinned, operands))
    result = function(*(item.value if type(item) is Number else item for item in operands))
    if is_read:
        tensors = [as_tensor(item) if type(item) is Number else item for item in operands]
        if function is operator.truediv and isinstance(tensors[1], Tensor):
            bool(tensors[1])  # Python would raise at zero.
        origin = function(*tensors)
        return bool(origin) if is_shown else Number(result, arithmetic, origin)
    is_shown = is_shown or not is_number(result)
    terms = tuple(item.origin if type(item) is Number else item for item in operands)
    term = arithmetic.note(function, terms, result, is_shown)
    return result if is_shown else Number(result, arithmetic, term)


def taking_stand_ins(function: Callable) -> Callable:
    """A function of `math` as one that gives a stand-in for a stand-in."""

    def wrapper(*operands: object, **options: object) -> object:
        if options or Number not in map(type, operands):
            return function(*operands, **options)
        return _apply(function, False, *operands)

    return wrapper


def _define(name: str, function: Callable, is_shown: bool, is_reflected: bool = False) -> None:
    def method(*operands: object) -> object:
        return _apply(function, is_shown, *(operands[::-1] if is_reflected else operands))

    setattr(Number, f"__{name}__", method)


_BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
_BITWISE = ["and", "or", "xor", "lshift", "rshift"]
_UNARY = ["neg", "pos", "abs"]
_COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
_ON_TENSORS = {bool, *(getattr(operator, n) for n in [*_BINARY[:4], "pow", *_UNARY, *_COMPARISONS])}
for _name in [*_BINARY, *_BITWISE]:
    _define(_name, getattr(operator, f"__{_name}__"), False)
    _define(f"r{_name}", getattr(operator, f"__{_name}__"), False, is_reflected=True)
for _name in [*_UNARY, "invert", *_COMPARISONS]:
    _define(_name, getattr(operator, _name), _name in _COMPARISONS)
_function: Callable
for _function in (round, math.floor, math.ceil, math.trunc):
    _define(_function.__name__, _function, False)
for _function in (bool, int, float, complex, hash, repr, str, format, divmod, operator.index):
    _define(_function.__name__, _function, True)
_define("rdivmod", divmod, True, is_reflected=True)
