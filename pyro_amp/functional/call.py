"""`functional_call`, and its form as a context manager."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from pyro_amp.functional.instances import Swaps
from pyro_amp.functional.overrides import Overrides
from pyro_amp.functional.store import layered


@contextmanager
def override_params(
    module: Callable, params: Mapping[str, Tensor], *, strict: bool = False
) -> Iterator[None]:
    """Within the block, `module` uses `params` in place of its own. See `functional_call`."""
    with _overridden(module, params, strict):
        yield


@contextmanager
def _overridden(module: Callable, params: Mapping[str, Tensor], strict: bool) -> Iterator[Swaps]:
    if not callable(module) or not isinstance(params, Mapping):
        raise TypeError(
            "Expected a module or a function, and a dict of tensors by name; got a "
            f"{type(module).__name__} and a {type(params).__name__}."
        )
    overrides = Overrides(module, params, strict)
    with ExitStack() as stack:
        stack.callback(overrides.swaps.undo)
        overrides.install()
        stack.enter_context(layered(overrides.answer))
        if overrides.must_watch_modules():
            stack.enter_context(register_module_forward_pre_hook(overrides.before_module))
        if not all(map(attrgetter("requires_grad"), params.values())):
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".* was not registered in the param store because")
        yield overrides.swaps
        overrides.finish()


def functional_call(
    module: Callable,
    params: Mapping[str, Tensor],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    strict: bool = False,
) -> Any:
    """Call `module(*args, **kwargs)` with `params` in place of its own, and leave no trace.

    Args:
        module: An `nn.Module`, or a model or guide function.
        params: Tensors by name. A module takes the names of its parameters and buffers, and of
            its `PyroParam`, `PyroSample` and parametrized attributes; a function takes the names
            in the param store. A constrained parameter takes its constrained value, or the raw
            one under its name plus `_unconstrained`.
        args: A tuple of arguments, or else the single argument.
        strict: Demand a value for every parameter and buffer.
    """
    with _overridden(module, params, strict) as swaps:
        if isinstance(module, nn.Module):
            swaps.refuse_other_threads(module)
        return module(*(args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
