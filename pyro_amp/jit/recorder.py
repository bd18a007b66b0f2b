"""Running a function for real while noting each tensor operation, backward ones included.

Unlike `make_fx`, this makes every tensor from outside an input, so the graph holds no data and a
cache recognises it; and it knows which values came from literals alone.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import OpOverload
from pyro_amp._internal.nested import find, map_tensors
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit.draws import RandomHistory
from pyro_amp.jit.graph import Check, Graph, Operation, Value
from pyro_amp.jit.refusal import Refusal, user_line

aten = torch.ops.aten
CONTIGUOUS = {"memory_format": torch.contiguous_format}
_LIKE = {aten.empty_like.default, aten.new_empty.default, aten.new_empty_strided.default}
_RANDOM_LIKE = {aten.randn_like.default: aten.normal_, aten.rand_like.default: aten.uniform_}


def is_recording() -> bool:
    """Whether this call is the trial from which a graph is made."""
    return any(isinstance(mode, Recorder) for mode in upstream.dispatch_modes())


class Recorder(upstream.DispatchMode):
    """Fills `graph`. Before an input is written to, it is saved in `sandbox`."""

    def __init__(self, sandbox: Sandbox | None, first_index: int = 1) -> None:
        super().__init__()
        self.graph = Graph()
        self.is_paused = False
        self.tensors: list[Tensor] = []  # One for each of the graph's inputs.
        self.refusal: Refusal | None = None
        self._sandbox = sandbox
        self._count = first_index - 1
        self._values: dict[int, tuple[weakref.ref, Value]] = {}  # By the id of the tensor.
        self._inputs: dict[int, Tensor] = {}  # By memory, as are the next three.
        self._first_bytes: dict[int, int] = {}
        self._literal: set[int] = set()
        self._moving: set[int] = set()  # What depends on a parameter or a draw.
        self._made_here: weakref.WeakKeyDictionary[UntypedStorage, Value]
        self._made_here = weakref.WeakKeyDictionary()
        self._random = RandomHistory(self.graph.operations, lambda state: self._name(state, None))

    def refuse(self, cause: str, fix: str) -> Refusal:
        """Give a refusal to raise, and remember it in case the function catches it."""
        self.refusal = self.refusal or Refusal(cause, fix, user_line())
        return self.refusal

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def follow_random_state(self) -> None:
        if not self._random.catch_up():
            raise self.refuse(
                "torch's random state was set during the step, by the model or another thread",
                "Set the seed once, before training, and give threads generators of their own.",
            )

    def is_literal(self, tensor: Tensor) -> bool:
        """Whether it is the same in every run."""
        return self.value(tensor).memory in self._literal

    def is_from_outside(self, value: Value) -> bool:
        return value.memory in self._inputs

    def alias(self, tensor: Tensor, value: Value) -> None:
        self._values[id(tensor)] = weakref.ref(tensor), value

    def value(self, tensor: Tensor) -> Value:
        if (known := self._values.get(id(tensor))) is not None and known[0]() is tensor:
            return known[1]
        self._check_plain(tensor)
        if (owner := self._made_here.get(tensor.untyped_storage())) is not None:
            view = self._name(tensor, owner.memory)  # Made unseen, as by `nn.Parameter(x)`.
            args = owner, view.shape, view.stride, tensor.storage_offset()
            self.graph.operations.append(Operation(aten.as_strided.default, args, {}, view))
            return view
        if tensor.grad_fn is not None:
            raise self.refuse(
                "the model uses a tensor that carries gradients from outside the step",
                "Compute it inside the model or guide, or detach it.",
            )
        value = self._name(tensor, None)
        self.graph.inputs.append(value)
        self.tensors.append(tensor)
        self._inputs[value.memory] = tensor
        if tensor.requires_grad:
            self._moving.add(value.memory)
        return value

    def check(self, tensor: Tensor, expected: bool | int | float | None) -> None:
        """Have every run confirm this. The copy, dropped if needless, escapes later writes."""
        if not self.is_literal(tensor):
            self.graph.checks.append(Check(self.copy_of(self.value(tensor)), expected))

    def pin(self, tensor: Tensor) -> Tensor:
        """Assume that it always holds these values, which Python or a shape depends on.

        Returns a literal with them.
        """
        if self.is_literal(tensor):
            return tensor
        if tensor.is_floating_point() and self.value(tensor).memory in self._moving:
            raise self.refuse(
                "Python code depends on a tensor's value that changes in every step",
                "Stay in torch there; or use `.item()` in place of `float()`, and only arithmetic.",
            )
        with self.paused(), upstream.without_function_modes():
            literal = self._from_python(tensor.detach().clone())
            if literal.isnan().any():
                exact = {"rtol": 0.0, "atol": 0.0, "equal_nan": True}
                self.check(self._record(aten.isclose.default, (tensor, literal), exact), True)
            else:
                self.check(self._record(aten.eq.Tensor, (tensor, literal), {}), True)
        return literal

    def copy_of(self, value: Value) -> Value:
        """A new value that holds what `value` does now. Nothing is computed."""
        self._count += 1
        stride = tuple(math.prod(value.shape[dim + 1 :]) for dim in range(len(value.shape)))
        copy = Value(self._count, self._count, 0, value.shape, stride, value.dtype, value.device)
        self.graph.operations.append(Operation(aten.clone.default, (value,), CONTIGUOUS, copy))
        return copy

    def _check_plain(self, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise self.refuse("the step uses a sparse tensor", "Use dense tensors and gradients.")

    def _name(self, tensor: Tensor, memory: int | None) -> Value:
        self._count = index = self._count + 1
        size = tensor.element_size()
        start = int(tensor.storage_offset()) * size
        memory = index if memory is None else memory
        offset = (start - self._first_bytes.setdefault(memory, start)) // size
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device
        self.alias(tensor, value := Value(index, memory, offset, *layout))
        return value

    def __torch_dispatch__(
        self, func: OpOverload, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        with upstream.without_function_modes():
            if self.is_paused:
                return func(*args, **(kwargs or {}))
            try:
                return self._dispatch(func, args, kwargs or {})
            except (RuntimeError, IndexError, ValueError):
                # Should the function catch it, it goes on in a way that these values decided.
                if func is not upstream.check_linalg_errors:
                    self.refuse(f"the model catches an error of {func}", "Test with `if` instead.")
                raise

    def _dispatch(self, func: OpOverload, args: tuple, kwargs: dict) -> object:
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if composite := upstream.composite_kernel(func):
            with self:  # Only its parts show whether it reads values, as `bool(tensor)` does.
                return composite(*args, **kwargs)
        if func is aten.lift_fresh.default:
            return self._from_python(args[0])
        if func is aten.detach.default:
            self.alias(result := func(*args), self.value(args[0]))
            return result
        if "data_dependent_output" in upstream.tags(func):
            return self._tell_python(func, args, kwargs)
        if func is upstream.check_linalg_errors:
            has_failed = self._record(aten.any.default, (args[0],), {})
            self.check(has_failed, bool(has_failed))
            return func(*args, **kwargs)
        if func.overloadpacket is upstream.assert_async:
            self.check(self._record(aten.ne.Scalar, (args[0], 0), {}), True)
            return func(*args, **kwargs)
        is_dropout = func is aten.native_dropout.default and args[2] is not False
        if is_dropout and 0 < args[1] < 1 and self._is_like_a_blank(args[0]):
            return self._dropout(*args[:2])
        if func in _RANDOM_LIKE:  # Only the shape is needed, so the draw need not wait.
            empty = self._record(aten.empty_like.default, args, kwargs)
            return self._record(_RANDOM_LIKE[func].default, (empty,), {})
        if kwargs.get("generator") is not None:
            raise self.refuse("the model has its own torch.Generator", "Use the global one.")
        return self._with_fixed_shape(func, args, kwargs)

    def _with_fixed_shape(self, func: OpOverload, args: tuple, kwargs: dict) -> object:
        """Where values decide the shape of a result, assume that they go on giving this one."""
        if func is aten.nonzero.default:
            return self._nonzero(args[0])
        if func is aten.masked_select.default:
            shape = list(torch.broadcast_tensors(*args)[0].shape)
            data, mask = (self._record(aten.expand.default, (t, shape), {}) for t in args)
            return self._with_fixed_shape(aten.index.Tensor, (data, [mask]), {})
        if func.overloadpacket.__name__.removesuffix("_") in upstream.INDEXING_BY_LIST:
            if func is aten.index.Tensor or args[2].dim():  # Else one value fills a mask.
                indices = [part for index in args[1] for part in self._positions(index)]
                args = args[0], indices, *args[2:]
        elif func is upstream.pack_sequences:
            args = args[0], self.pin(args[1]), *args[2:]
        elif "dynamic_output_shape" in upstream.tags(func) and "output_size" not in kwargs:
            args = self.pin(args[0]), *args[1:]
        return self._record(func, args, kwargs)

    def _nonzero(self, mask: Tensor) -> Tensor:
        count = self._record(aten.count_nonzero.default, (mask,), {})
        self.check(count, size := int(count))
        return self._record(aten.nonzero_static.default, (mask,), {"size": size, "fill_value": 0})

    def _positions(self, index: Tensor | None) -> list[Tensor | None]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            return [index]
        found = self._nonzero(index)
        return [self._record(aten.select.int, (found, 1, dim), {}) for dim in range(index.dim())]

    def _record(self, func: OpOverload, args: tuple, kwargs: dict) -> Any:
        """Call an operator, and add it to the graph."""
        read: set[int] = set()
        # A result that is a view or is written to belongs to the first operand in that storage.
        memories: dict[UntypedStorage, int] = {}

        def name_operand(tensor: Tensor) -> Value:
            value = self.value(tensor)
            memories.setdefault(tensor.untyped_storage(), value.memory)
            read.add(value.memory)
            return value

        named_args = map_tensors(name_operand, args)
        named_kwargs = {key: map_tensors(name_operand, item) for key, item in kwargs.items()}
        noted = func
        writes = self._note_writes(func, args, kwargs)
        if "inplace_view" in upstream.tags(func):
            name = func.overloadpacket.__name__.removesuffix("_")
            is_input = any(args[0] is tensor for tensor in self.tensors)
            if is_input or name not in ("squeeze", "unsqueeze", "t", "transpose", "as_strided"):
                raise self.refuse(f"the step uses {func}", "Make a new tensor instead.")
            overload = "int" if name == "transpose" else upstream.schema(func).overload_name
            noted = getattr(getattr(aten, name), overload or "default")
        may_draw = "nondeterministic_seeded" in upstream.tags(func)
        if may_draw:
            self.follow_random_state()
        before = random_state.torch_state() if may_draw else {}
        is_literal = not may_draw and read <= self._literal
        result = func(*args, **kwargs)
        is_random = may_draw and _has_drawn(func, before)
        if func in _LIKE:
            noted, named_args = aten.empty_strided.default, (list(result.shape), result.stride())
            named_kwargs, is_literal = {"dtype": result.dtype, "device": result.device}, True
        if func in (aten.lgamma.default, aten.digamma.default) and (args[0] < 0).any():
            self.graph.seen_negative.add(named_args[0])
        if not is_literal:
            self._literal -= writes

        def name_result(tensor: Tensor) -> Value:
            self._check_plain(tensor)
            return self._name_new(tensor, memories.get(tensor.untyped_storage()), is_literal)

        named_result = map_tensors(name_result, result)
        operation = Operation(noted, named_args, named_kwargs, named_result, writes, is_random)
        self.graph.operations.append(operation)
        if is_random:
            self._random.note(operation)
        if is_random or not self._moving.isdisjoint(memories.values()):
            self._moving.update(writes, (value.memory for value in operation.results))
        return result

    def _name_new(self, tensor: Tensor, memory: int | None, is_literal: bool) -> Value:
        value = self._name(tensor, memory)
        if memory is None:
            self._made_here[tensor.untyped_storage()] = value
            if is_literal:
                self._literal.add(value.memory)
        return value

    def _note_writes(self, func: OpOverload, args: tuple, kwargs: dict) -> frozenset[int]:
        if not upstream.may_write(func) or "inplace_view" in upstream.tags(func):
            return frozenset()
        written = find(Tensor, upstream.written_arguments(func, args, kwargs))
        writes = frozenset(self.value(tensor).memory for tensor in written)
        if self._sandbox is not None:
            self._sandbox.save(self._inputs[memory] for memory in writes if memory in self._inputs)
        return writes

    def _from_python(self, tensor: Tensor) -> Tensor:
        """A tensor just made from Python data. It may be written to, so each run makes it anew."""
        args: tuple
        options = {"dtype": tensor.dtype, "device": tensor.device}
        if tensor.numel() == 1:
            func, args = aten.full.default, (list(tensor.shape), tensor.item())
        else:
            func, args, options = aten.clone.default, (self.value(tensor.clone()),), {}
        value = self._name_new(tensor, None, is_literal=True)
        self.graph.operations.append(Operation(func, args, options, value))
        return tensor

    def _is_like_a_blank(self, x: Tensor) -> bool:
        """Whether `x` is dense and aligned in every run. CUDA's dropout mask depends on both."""
        value, is_dense = self.value(x), torch.empty_like(x, device="meta").stride() == x.stride()
        return is_dense and value.offset == 0 and not self.is_from_outside(value)

    def _dropout(self, x: Tensor, p: float) -> tuple[Tensor, Tensor]:
        """Draw the mask apart from `x`, or all that leads to `x` would stay uncompiled."""
        blank = self._record(aten.empty_like.default, (x,), {})
        mask = self._record(aten.native_dropout.default, (blank, p, True), {})[1]
        kept = self._record(aten.mul.Tensor, (x, mask), {})
        return self._record(aten.mul.Tensor, (kept, 1 / (1 - p)), {}), mask

    def _tell_python(self, func: OpOverload, args: tuple, kwargs: dict) -> bool | int | float:
        """Give Python a value that it asks for, and have every run check that it is the same."""
        answer = func(*args, **kwargs)
        if all(map(self.is_literal, find(Tensor, args))):
            return answer
        if func is aten.equal.default and args[0].shape == args[1].shape:
            self._check_all(self._record(aten.eq.Tensor, args, {}), answer)
        elif func is aten.allclose.default:
            self._check_all(self._record(aten.isclose.default, args, kwargs), answer)
        elif func is upstream.read_scalar and isinstance(answer, int):
            self.check(args[0], answer)
        elif func is not aten.equal.default:
            for tensor in find(Tensor, args):
                self.pin(tensor)
        return answer

    def _check_all(self, truths: Tensor, answer: bool) -> None:
        self.check(self._record(aten.all.default, (truths,), {}), answer)


def _has_drawn(func: OpOverload, before: dict[str, Tensor]) -> bool:
    """Attention and recurrent kernels are tagged as random also when their dropout is off."""
    has_dropout = any("dropout" in argument.name for argument in upstream.schema(func).arguments)
    return not has_dropout or not random_state.same_torch_state(before, random_state.torch_state())
