"""A real, eager call, watched so closely that it can be accounted for and undone."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import OpOverload
from pyro_amp._internal.nested import find
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit.backends.costs import Work
from pyro_amp.jit.callers import accesses_grad, calling_frame, module_of
from pyro_amp.jit.devices import as_on_the_cpu
from pyro_amp.jit.host import Host
from pyro_amp.jit.padding import selects_by_mask
from pyro_amp.jit.refusal import Refusal, user_line
from pyro_amp.jit.state.changes import sort_changes, undo_in
from pyro_amp.jit.state.libraries import LibraryState
from pyro_amp.jit.state.observer import Observer, unwatchable

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_OTHER_THREAD = (
    "another thread draws from torch's global generator, which recording would rewind",
    "Give that thread a torch.Generator of its own.",
)
_USES_GRADIENTS = (
    "the step's own code calls `backward` or uses `.grad`, which a graph fills only later",
    "Use torch.autograd.grad or pyro.factor, or train with AmpLoss(Trace_ELBO()).",
)


class ObservedCall:
    """Calls `function(*args)`, with all of its effects.

    Attributes:
        result: What it returned.
        refusal: Why it is not fully understood, or None if it is.
        is_setting_up: Whether it made parameters or other state, and so says little of later calls.
        before: Undoes the call, if it is understood.
    """

    def __init__(self, function: Callable, args: tuple, host: Host) -> None:
        self.before = Sandbox(random="torch", buffers=None)
        self.operators = _OperatorLog(self.before)
        self.observer = observer = Observer(host.is_opaque)
        self.functions = _FunctionLog(self.before, observer, host)
        tables = host.table_ids()
        with as_on_the_cpu(), self.operators, self.functions, observer:
            self.result = function(*args)
        self.operators.follow_random_state()
        self.is_setting_up = tables != host.table_ids()
        try:
            self.refusal = observer.unknown or self._account(observer, args, host)
        except Exception as error:  # An odd object must not cost the user a step.
            self.refusal = unwatchable(error)
        if self.operators.met_other_draws and threading.active_count() > 1:
            self.refusal = self.refusal or Refusal(*_OTHER_THREAD)

    def _account(self, observer: Observer, args: tuple, host: Host) -> Refusal | None:
        """Work out what the call read and changed."""
        self.snapshot = host.snapshot(observer, args)
        self.libraries = LibraryState(observer)
        changes = sort_changes(self.snapshot, observer, host.is_scratch)
        undo_in(self.before, self.snapshot, observer)
        self.is_setting_up |= changes.is_setting_up
        return self.snapshot.unknown or changes.refusal

    def after(self) -> Sandbox:
        """A sandbox that redoes the call once it has been undone. Ask for it before that."""
        sandbox = Sandbox(random="torch", buffers=None)
        for tensor in self.functions.with_new_data:
            sandbox.on_roll_back(_SET_DATA, tensor, tensor.data)
        sandbox.save(self.before.saved.values())
        for link, _, new in self.snapshot.changed_links():
            sandbox.on_roll_back(link.write, new)
        return sandbox


@cache
def _makes_new_memory(func: OpOverload) -> bool:
    return not upstream.schema(func).is_mutable and "unsafe" not in func.name()


def _dense(items: Iterable) -> list[Tensor]:
    return [t for t in find(Tensor, items) if t.layout is torch.strided and not t.is_nested]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Untraced:
    """Suspends the observer for our own code, which runs three times as fast without it."""

    _this_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
    _of_thread = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
    _suspend = _of_thread(("PyThreadState_EnterTracing", ctypes.pythonapi))
    _resume = _of_thread(("PyThreadState_LeaveTracing", ctypes.pythonapi))

    def __enter__(self) -> None:
        self._suspend(self._this_thread())

    def __exit__(self, *exception: object) -> None:
        self._resume(self._this_thread())


class _OperatorLog(upstream.DispatchMode):
    """Saves lasting tensors before they are written to, and measures the call."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self.work = Work()
        self.lengths: set[int] = set()  # Of all dimensions.
        self.selects_by_mask = self.met_other_draws = self.leaves_the_cpu = False
        self._sandbox = sandbox
        self._made_here: set[int] = set()  # Addresses.
        self._random_states = [random_state.torch_state()]

    def follow_random_state(self) -> None:
        """Notice if the state has moved without a draw of ours, other than back."""
        now = random_state.torch_state()
        states = reversed(self._random_states)
        self.met_other_draws |= not any(random_state.same_torch_state(now, s) for s in states)

    def __torch_dispatch__(
        self, func: OpOverload, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        with upstream.without_function_modes(), _Untraced():
            kwargs = kwargs or {}
            if composite := upstream.composite_kernel(func):
                with self:  # Only its parts show what it writes to, and which memory is new.
                    return composite(*args, **kwargs)
            if upstream.may_write(func):
                written = _dense(upstream.written_arguments(func, args, kwargs))
                self._sandbox.save(t for t in written if _address(t) not in self._made_here)
            if draws := "nondeterministic_seeded" in upstream.tags(func):
                self.follow_random_state()
            result = func(*args, **kwargs)
            if draws:
                self._random_states.append(random_state.torch_state())
            self.selects_by_mask |= selects_by_mask(func, args)
            for tensor in () if func.is_view else _dense([result]):
                self.leaves_the_cpu |= not tensor.is_cpu
                self.lengths.update(tensor.shape)
                self.work.add(func, args, tensor.numel())
                if _makes_new_memory(func):
                    self._made_here.add(_address(tensor))
            return result


class _FunctionLog(TorchFunctionMode):
    """Notes what the dispatcher misses: `tensor.data = ...`, and others' `.grad` and `backward`."""

    def __init__(self, sandbox: Sandbox, observer: Observer, host: Host) -> None:
        super().__init__()
        self.with_new_data: list[Tensor] = []
        self._sandbox, self._observer, self._host = sandbox, observer, host

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func == _SET_DATA:
            self.with_new_data.append(args[0])
            self._sandbox.on_roll_back(_SET_DATA, args[0], args[0].data)
        elif accesses_grad(func) or func is Tensor.backward or func is torch.autograd.backward:
            frame, observer = calling_frame(sys._getframe()), self._observer
            is_foreign = not module_of(frame).startswith("pyro_amp.")
            if is_foreign and not self._host.allows_gradient_use():
                observer.unknown = observer.unknown or Refusal(*_USES_GRADIENTS, user_line(frame))
            elif is_foreign and accesses_grad(func) and args[0].is_leaf:
                observer.grad_owners[id(args[0])] = args[0]
        return func(*args, **(kwargs or {}))
