"""Making single module instances answer from a dict, and putting them back.

Each instance concerned gets a shallow copy of its `__dict__` for the length of the call. Only one
that computes attributes also gets a subclass, whose `__getattr__` answers before Pyro's does.
"""

import functools
import operator
import threading
import weakref
from collections.abc import Container
from typing import Any

from pyro.poutine.runtime import effectful
from torch import Tensor, nn
from torch.distributions import transform_to
from torch.nn.modules.lazy import LazyModuleMixin

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal._upstream import BUFFERS, PARAMETERS, PYRO_PARAMS
from pyro_amp.functional.keys import PARAMETRIZED, SAMPLED
from pyro_amp.functional.store import site_value

_ANSWERS, _THREAD = "_pyro_amp_answers", "_pyro_amp_thread"
_IN_USE = "Another thread is overriding this module. Give each thread its own copy."
_set = object.__setattr__


@effectful(type="param")
def _announce(site_name: str, *, value: Tensor, event_dim: int | None) -> Tensor:
    return value


@functools.lru_cache(maxsize=256)
def _answering_class(base: Any, properties: frozenset[str]) -> type:
    """A subclass of `base` that looks attributes up in an instance's overrides first."""

    def __getattr__(self: nn.Module, name: str) -> Any:
        answer = self.__dict__.get(_ANSWERS, {}).get(name)
        if answer is None:
            return base.__getattr__(self, name)
        value, original = answer
        if original is None or not upstream.pyro_context(self).active:
            return value
        # Handlers must still see the parameter: a plate subsamples it.
        site = ".".join(filter(None, (upstream.pyro_name(self), name)))  # type: ignore[arg-type]
        declared = upstream.pyro_params(self).get(name)
        event_dim = None if declared is None else declared[1]
        handled = _announce(site, value=site_value(value, original), event_dim=event_dim, name=site)
        return value if declared is None else handled

    members: dict[str, Any] = {"__getattr__": __getattr__, "__module__": base.__module__}
    for name in properties:  # A parametrization is a property, which comes before __getattr__.
        members[name] = property(operator.methodcaller("__getattr__", name))
    return type(base)(base.__name__, (base,), members)


class Swaps:
    """The changes that one call makes to modules."""

    def __init__(self, replaced: Container[int]) -> None:
        self._replaced = replaced  # The ids of tensors that have an override, and need no copy.
        self.thread = threading.get_ident()
        self._originals: dict[int, tuple[nn.Module, dict, type]] = {}
        self._buffer_copies: dict[int, Tensor] = {}  # By the original's id, so that ties hold.

    def _fields(self, module: nn.Module) -> dict[str, Any]:
        if id(module) not in self._originals:
            self.put_plain([(module, {})])
        return module.__dict__

    def put_plain(self, by_module: list[tuple[nn.Module, dict[str, Tensor]]]) -> None:
        """Swap the `__dict__` of modules met for the first time, with plain parameter values.

        Their buffers become copies, since nothing tells which of them a call will write to.
        """
        thread, originals = self.thread, self._originals
        for module, values in by_module:
            fields = module.__dict__
            if _THREAD in fields and fields[_THREAD] != thread:
                raise RuntimeError(_IN_USE)
            originals[id(module)] = module, fields, type(module)
            fields = fields | values
            fields[_THREAD], fields[PARAMETERS] = thread, fields[PARAMETERS] | values
            buffers = fields[BUFFERS]
            fields[BUFFERS] = {k: self._copy_of(b) for k, b in buffers.items()} if buffers else {}
            _set(module, "__dict__", fields)

    def _copy_of(self, buffer: Tensor | None) -> Tensor | None:
        if buffer is None or id(buffer) in self._replaced or nn.parameter.is_lazy(buffer):
            return buffer
        if (copy := self._buffer_copies.get(id(buffer))) is None:
            copy = self._buffer_copies[id(buffer)] = buffer.clone()
        return copy

    def protect_buffers(self, module: nn.Module) -> None:
        """Keep the call from changing those of `module`, even if it gets no override."""
        if module.__dict__[BUFFERS] and not isinstance(module, LazyModuleMixin):
            self._fields(module)

    def refuse_other_threads(self, module: nn.Module) -> None:
        """Make `module` raise if another thread calls it, which would get this one's values."""
        forward = module.forward

        def guarded(*args: object, **kwargs: object) -> object:
            if threading.get_ident() != self.thread:
                raise RuntimeError(_IN_USE)
            return forward(*args, **kwargs)

        if not isinstance(module, LazyModuleMixin):
            self._fields(module)["forward"] = guarded

    def put_parameter(
        self, module: nn.Module, name: str, value: Tensor, constrained: Tensor | None = None
    ) -> None:
        fields = self._fields(module)
        original, fields[PARAMETERS][name] = fields[PARAMETERS][name], value
        if PYRO_PARAMS not in fields:
            fields[name] = value  # Found sooner here than through nn.Module.__getattr__.
            if name in fields.get(upstream.RNN_NAMES, ()):
                _put_rnn_weight(fields, name, value)
            return
        public = name.removesuffix("_unconstrained")
        if declared := upstream.pyro_params(module).get(public):
            if constrained is None:
                constrained = transform_to(declared[0])(value)
            self._answer(module, public, constrained, original)
        else:
            self._answer(module, name, value, original)

    def put(self, module: nn.Module, kind: str, name: str, value: Tensor) -> None:
        if kind in (SAMPLED, PARAMETRIZED):
            self._answer(module, name, value, None, is_property=kind == PARAMETRIZED)
        else:
            self._fields(module)[BUFFERS][name] = value

    def _answer(
        self,
        module: nn.Module,
        name: str,
        value: Tensor,
        original: Tensor | None,
        is_property: bool = False,
    ) -> None:
        fields = self._fields(module)
        is_first = _ANSWERS not in fields
        fields[_ANSWERS] = {**fields.get(_ANSWERS, {}), name: (value, original)}
        if is_first or is_property:
            kind: type = type(module)
            properties = frozenset([name] if is_property else [])
            _set(module, "__class__", _answering_class(kind, properties))

    def undo(self) -> None:
        for module, fields, kind in self._originals.values():
            _set(module, "__dict__", fields)
            if type(module) is not kind:
                _set(module, "__class__", kind)
        self._originals.clear()


def _put_rnn_weight(fields: dict[str, Any], name: str, value: Tensor) -> None:
    """Update an RNN's own list of weights, or it would repack the caller's tensors in place."""
    index = fields[upstream.RNN_NAMES].index(name)
    for key, item in ((upstream.RNN_WEIGHTS, value), (upstream.RNN_REFS, weakref.ref(value))):
        fields[key] = [*fields[key][:index], item, *fields[key][index + 1 :]]
