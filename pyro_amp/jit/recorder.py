"""Running a step for real while noting each tensor operation, backward ones included.

Unlike `make_fx`, this makes every tensor from outside an input, so the graph holds no constants
and Inductor's cache recognises it; and it knows which values came from literals alone.
"""

import sys
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal import random_state
from pyro_amp._internal.nested import find, map_tensors
from pyro_amp.jit.refusal import Refusal, user_line
from pyro_amp.jit.tape import Tape, Value

aten = torch.ops.aten
_LIKE = {aten.empty_like.default, aten.new_empty.default, aten.new_empty_strided.default}
_RANDOM_LIKE = {aten.randn_like.default: aten.normal_, aten.rand_like.default: aten.uniform_}
_PLUMBING = ("pyro_amp.jit", "pyro_amp.precision", "torch._", "torch.overrides", "torch.utils")
_TRUSTED = ("torch.distributions", "torch.nn.functional", "pyro.")


class Origin(IntEnum):
    LITERAL = 0
    NUMBER = 1  # A Python number that the graph takes as an input.
    DATA = 2


class Recorder(upstream.DispatchMode):
    def __init__(self, numbers: list[Tensor]) -> None:
        super().__init__()
        self.tape = Tape()
        self.tensors: list[Tensor] = []  # One for each of the tape's inputs.
        self.refusal: Refusal | None = None
        self._values = WeakIdKeyDictionary()
        self._count = 0
        self._origins: dict[int, Origin] = {}
        self._numbers = set(map(id, numbers))
        self._outside: dict[Any, int] = {}
        self._originals: dict[int, tuple[Any, Any]] = {}

    def refuse(self, cause: str, fix: str) -> Refusal:
        """Remembered too, in case the model catches it."""
        self.refusal = self.refusal or Refusal(cause, fix, user_line())
        return self.refusal

    def value(self, tensor: Tensor) -> Value:
        if (known := self._values.get(tensor)) is not None:
            return known
        self._check_plain(tensor)
        if tensor.grad_fn is not None:
            raise self.refuse(
                "the model uses a tensor that carries gradients from outside the step",
                "Compute it inside the model or guide, or detach it.",
            )
        storage = tensor.untyped_storage()
        origin = Origin.NUMBER if id(tensor) in self._numbers else Origin.DATA
        value = self._name(tensor, self._outside.get(storage), origin)
        self._outside[storage] = value.memory
        self.tape.inputs.append(value)
        self.tensors.append(tensor)
        return value

    def has_seen(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and tensor in self._values

    def undo_writes(self) -> None:
        for storage, original in self._originals.values():
            storage.copy_(original)

    def _check_plain(self, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise self.refuse("the step uses a sparse tensor", "Use dense tensors and gradients.")

    def _name(self, tensor: Tensor, memory: int | None, origin: Origin) -> Value:
        self._count += 1
        memory = self._count if memory is None else memory
        self._origins[memory] = max(origin, self._origins.get(memory, origin))
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device
        value = self._values[tensor] = Value(self._count, memory, *layout)
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with upstream.without_function_modes():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:
            return self._literal(args[0])
        if func is aten.detach.default:
            result = func(*args)
            self._values[result] = self.value(args[0])
            return result
        if torch.Tag.data_dependent_output in func.tags:
            return self._tell_python(func, args, kwargs)
        if func is aten._linalg_check_errors.default:
            func(*args, **kwargs)
            self.tape.assumptions.append((self.value(args[0]), 0))
            return None
        if func is aten.native_dropout.default and args[2] is not False and 0 < args[1] < 1:
            return self._dropout(*args[:2])
        if func in _RANDOM_LIKE:  # Only the shape is needed, so the draw need not wait.
            empty = self._record(aten.empty_like.default, args, kwargs)
            return self._record(_RANDOM_LIKE[func].default, (empty,), {})
        self._check_static(func, args, kwargs)
        return self._record(func, args, kwargs)

    def _check_static(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        if func is aten.index.Tensor:
            varies = any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
        else:
            varies = torch.Tag.dynamic_output_shape in func.tags and "output_size" not in kwargs
        if varies:
            raise self.refuse(
                f"the shape of a result depends on a tensor's values, in {func}",
                "Use torch.where or poutine.mask, or select before the step.",
            )
        if kwargs.get("generator") is not None:
            raise self.refuse("the model has its own torch.Generator", "Use the global one.")

    def _record(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        operands = find(Tensor, (args, *kwargs.values()))
        named_args = map_tensors(self.value, args)
        named_kwargs = {key: map_tensors(self.value, item) for key, item in kwargs.items()}
        noted = func
        writes = self._note_writes(func, args, kwargs)
        if torch.Tag.inplace_view in func.tags:
            name = func.overloadpacket.__name__.removesuffix("_")
            if name not in ("squeeze", "unsqueeze", "t", "transpose", "as_strided"):
                raise self.refuse(f"the step uses {func}", "Make a new tensor instead.")
            noted = getattr(getattr(aten, name), upstream.schema(func).overload_name or "default")
        memories = {t.untyped_storage(): self.value(t).memory for t in operands}
        may_draw = torch.Tag.nondeterministic_seeded in func.tags
        before = random_state.torch_state() if may_draw else {}
        result = func(*args, **kwargs)
        is_random = may_draw and _draws(func, before)
        if func in _LIKE:
            noted, named_args = aten.empty_strided.default, (list(result.shape), result.stride())
            named_kwargs, memories = {"dtype": result.dtype, "device": result.device}, {}
        if func in (aten.lgamma.default, aten.digamma.default) and (args[0] < 0).any():
            self.tape.negative.add(named_args[0])
        origins = [self._origins[memory] for memory in memories.values()]
        origin = Origin.DATA if is_random else max(origins, default=Origin.LITERAL)

        def name_result(tensor: Tensor) -> Value:
            self._check_plain(tensor)
            return self._name(tensor, memories.get(tensor.untyped_storage()), origin)

        named_result = map_tensors(name_result, result)
        self.tape.add(noted, named_args, named_kwargs, named_result, writes, is_random)
        return result

    def _note_writes(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> frozenset[int]:
        if torch.Tag.inplace_view in func.tags:
            return frozenset()
        declared = upstream.schema(func).arguments
        given = {**{a.name: value for a, value in zip(declared, args)}, **kwargs}
        names = [a.name for a in declared if a.alias_info is not None and a.alias_info.is_write]
        if given.get("training") and "backward" not in str(func):  # Batch norm does not declare it.
            names += ["running_mean", "running_var"]
        writes = set()
        for tensor in find(Tensor, map(given.get, names)):
            memory, storage = self.value(tensor).memory, tensor.untyped_storage()
            writes.add(memory)
            if storage in self._outside and memory not in self._originals:
                self._originals[memory] = storage, storage.clone()
        return frozenset(writes)

    def _literal(self, tensor: Tensor) -> Tensor:
        """A tensor just made from Python data. The model may write to it, so each run copies."""
        if tensor.numel() == 1:
            func: Callable = aten.full.default
            args: tuple = (list(tensor.shape), tensor.item())
            kwargs = {"dtype": tensor.dtype, "device": tensor.device}
        else:
            constant = self.value(tensor.clone())
            self.tape.literals.add(constant)
            func, args, kwargs = aten.clone.default, (constant,), {}
        result = self._name(tensor, None, Origin.LITERAL)
        self.tape.add(func, args, kwargs, result, frozenset(), False)
        return tensor

    def _dropout(self, x: Tensor, p: float) -> tuple[Tensor, Tensor]:
        """Draw the mask apart from `x`, or all that leads to `x` would stay uncompiled."""
        blank = self._record(aten.empty_like.default, (x,), {})
        mask = self._record(aten.native_dropout.default, (blank, p, True), {})[1]
        kept = self._record(aten.mul.Tensor, (x, mask), {})
        return self._record(aten.mul.Tensor, (kept, 1 / (1 - p)), {}), mask

    def _tell_python(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        values = [self.value(t) for t in args if isinstance(t, Tensor)]
        origin = max(self._origins[value.memory] for value in values)
        answer = func(*args, **kwargs)
        if origin is Origin.LITERAL:
            return answer
        if func is aten._local_scalar_dense.default:
            # Libraries ask in order to check input, so their answers rarely change.
            is_check = isinstance(answer, int) and _asked_by_library()
            if is_check or (origin is Origin.NUMBER and isinstance(answer, bool)):
                copy = self._record(aten.clone.default, args, {})
                self.tape.assumptions.append((self.value(copy), answer))
                return answer
        raise self.refuse(
            "Python code depends on a tensor's value",
            "Use torch.where in place of `if`, and drop `.item()`, `float()` and `print`.",
        )


def _draws(func: Any, before: dict[str, Tensor]) -> bool:
    """Attention and recurrent kernels are tagged as random also when their dropout is off."""
    has_dropout = any("dropout" in argument.name for argument in upstream.schema(func).arguments)
    return not has_dropout or not random_state.same_torch_state(before, random_state.torch_state())


def _asked_by_library() -> bool:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith(_TRUSTED)
