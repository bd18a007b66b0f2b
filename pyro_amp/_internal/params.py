"""Finding the parameters that a model uses, and their names."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyro
from pyro import poutine
from pyro.nn import PyroModule
from pyro.params.param_store import param_with_module_name
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.sandbox import Sandbox


def leaf_of(value: Tensor) -> Tensor:
    """The tensor that an optimizer moves, given the value of a param site."""
    if (leaf := upstream.subsampled_leaf(value)) is not None:
        return leaf
    # With module_local_params, a plain nn.Parameter arrives without the link.
    link = getattr(value, "unconstrained", None)
    return value if link is None else link()


class ParamCollector(Messenger):
    """Gathers the unconstrained parameters used inside it, and each plate's full size and rows."""

    def __init__(self) -> None:
        self.params: dict[str, Tensor] = {}
        self.plates: dict[str, tuple[int, Tensor]] = {}

    def _process_message(self, msg: Message) -> None:
        pass

    def _postprocess_message(self, msg: Any) -> None:
        if site_is_subsample(msg):
            self.plates[msg["name"]] = msg["fn"].size, msg["value"]
        if msg["type"] != "param":
            return
        name, leaf = msg["name"], leaf_of(msg["value"])
        # A lazy parameter is first reported as a plain tensor, which its module then replaces.
        # But module-local parameters of two unrelated modules may well share a name.
        while isinstance(known := self.params.get(name), nn.Parameter) and known is not leaf:
            name += "'"
        self.params[name] = leaf


def runs_the_model(guide: Callable) -> bool:
    """Whether it is a guide that handles the model's sites, as `AutoNormalMessenger` does."""
    return isinstance(poutine.unwrap(guide), Messenger)


def run_pair(
    model: Callable, guide: Callable, args: Sequence, kwargs: Mapping[str, object]
) -> None:
    """Run the guide and then the model on its draws, as an ELBO does, but score nothing."""
    if runs_the_model(guide):
        guide(*args, **kwargs)
    else:
        guide_trace = poutine.trace(guide).get_trace(*args, **kwargs)
        poutine.replay(model, trace=guide_trace)(*args, **kwargs)


def as_arguments(args: Sequence) -> tuple:
    """`args` as a tuple. Refuses the slip of `args=x` for `args=(x,)`, which would unpack rows."""
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"Expected a tuple of the model's arguments, not a {type(args).__name__}. "
            "Write a single argument as `(x,)`."
        )
    return tuple(args)


def materialize(
    model: Callable,
    guide: Callable,
    args: Sequence = (),
    kwargs: Mapping[str, object] | None = None,
) -> dict[str, Tensor]:
    """Create lazy parameters without taking a step.

    Returns the unconstrained tensors that an optimizer should move, in the order of their names.
    Gradients and running statistics stay as they are.
    """
    args = as_arguments(args)
    with Sandbox(random=False), ParamCollector() as collector:
        run_pair(model, guide, args, kwargs or {})
    return dict(sorted(collector.params.items()))


def site_names(module: PyroModule) -> Iterator[tuple[str, Tensor]]:
    """The param-site names of what a PyroModule holds itself or in plain submodules."""
    prefix = upstream.pyro_name(module) + "." if upstream.pyro_name(module) else ""
    for name, leaf in module.named_parameters(recurse=False, remove_duplicate=False):
        constrained = name.removesuffix("_unconstrained")
        yield prefix + (constrained if constrained in upstream.pyro_params(module) else name), leaf
    for child_name, child in module.named_children():
        if not isinstance(child, PyroModule):
            for name, leaf in child.named_parameters():
                yield param_with_module_name(prefix + child_name, name), leaf


def find_names(params: Iterable[Tensor]) -> dict[int, str]:
    """Names by `id`, for those of `params` that have one."""
    store = pyro.get_param_store()
    found = {id(p): store.param_name(p) for p in params}
    if None in found.values():
        # Module-local parameters never reach the store, and a tensor has no link to its module.
        for candidate in gc.get_objects():
            if issubclass(type(candidate), PyroModule) and upstream.MODULES in vars(candidate):
                for name, leaf in site_names(candidate):
                    if found.get(id(leaf), "") is None:
                        found[id(leaf)] = name
    return {key: name for key, name in found.items() if name is not None}
