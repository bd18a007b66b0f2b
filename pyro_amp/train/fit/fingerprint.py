"""A fingerprint of a program: what its guide and model compute at the present parameters.

It comes from one run on fixed noise, in full precision, and has each site's value and log density.
So it covers priors, likelihoods and data, wherever they are kept.
"""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, redirect_stdout, suppress

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import Distribution, TransformedDistribution, constraints
from torch.overrides import TorchFunctionMode

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal import random_state
from pyro_amp._internal.params import runs_the_model
from pyro_amp._internal.python_state import PythonState, preserved
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.objectives.passes import without_autocast
from pyro_amp.train.checkpoint.format import encode_constraint
from pyro_amp.train.fit.sketch import Sketch, distance, is_close, sketch, sketch_data
from pyro_amp.train.state import RunState

Fact = tuple[str, Sketch]  # What kind of thing it is, and its numbers.
Arguments = tuple[tuple, Mapping]
_TOLERANCE = 3e-5
_MOST_UNNAMED = 64
_REPEATS, _MARGIN = 3, 30  # For measuring what rounding and noise can do.


def fingerprint(state: RunState, arguments: Arguments, seed: int = 0, jitter: float = 0.0) -> dict:
    """Run the program once, and leave no trace. It stops at an error, which it notes.

    Args:
        jitter: A relative amount by which to disturb the parameters.
    """
    python, log = PythonState({**state.roots(), "given": arguments}), _Log()
    if python.has_iterator:  # The run might take an item that training should get.
        return {"facts": {}, "error": "the model holds an iterator", "noise": None}
    error = None
    with (
        preserved(python) as sandbox,
        poutine.block(),
        without_autocast(),
        pyro.validation_enabled(False),
        warnings.catch_warnings(action="ignore"),
        nullcontext() if random_state.is_shared() else redirect_stdout(io.StringIO()),
    ):
        if jitter:
            _disturb(python.modules, jitter, sandbox)
        random_state.seed(seed)
        try:
            log.note_constraints(python.modules)
            with _IndexedData(python, log):
                log.run(state.parts.model, state.parts.guide, *arguments)
            log.note_data_by_row(python)
        except Exception as caught:
            error = f"{type(caught).__name__}: {caught}"
        return {"facts": log.facts, "error": error, "noise": _sample_noise(log.devices)}


def compare(
    saved: dict, state: RunState, arguments: Iterator[Arguments], kinds_only: bool = False
) -> list[str]:
    """Name what differs from a saved fingerprint by more than rounding and noise explain.

    Args:
        arguments: Gives the model's arguments, for each run.
        kinds_only: Leave out all numbers, as when the data are divided in another way.
    """
    if not saved["facts"]:
        return []
    now = fingerprint(state, next(arguments))
    there, here = saved["facts"], now["facts"]
    if now["error"] and any(" site " in key for key in there.keys() - here.keys()):
        return [] if now["noise"] is None else [f"the model's run, which fails ({now['error']})"]
    # A tensor that one of the two lacks is either unused, or shows in the sites.
    labels = [key for key in there if key in here or " site " in key]
    labels += [key for key in here if key not in there and " site " in key and not saved["error"]]
    allowed = {key: _TOLERANCE * _size(fact[1]) for key, fact in there.items()}
    is_same_noise = is_close(saved["noise"], now["noise"])

    def gap(first: Fact | None, second: Fact | None) -> float:
        if first is None or second is None or first[0] != second[0]:
            return 0.0 if first is second else math.inf
        return 0.0 if kinds_only else distance(first[1], second[1])

    def unexplained() -> list[str]:
        return [key for key in labels if gap(there.get(key), here.get(key)) > allowed.get(key, 0)]

    # Another kind of device draws other noise, and may multiply in lower precision.
    for repeat in range(1, _REPEATS + 1):
        if not unexplained():
            break
        seed, jitter = (0, 1e-6) if is_same_noise else (repeat, 1e-3)
        rerun = fingerprint(state, next(arguments), seed, repeat * jitter)
        again = rerun["facts"]
        # A run that fails says nothing of the sites that it never reached.
        for key in (key for key in labels if key in again or not rerun["error"]):
            allowed[key] = max(allowed.get(key, 0), _MARGIN * gap(here.get(key), again.get(key)))
    return [_explain(key, there.get(key), here.get(key)) for key in unexplained()]


def constraint_fact(constraint: constraints.Constraint | dict) -> Fact:
    """Describe a constraint, or its encoding in a file."""
    encoded = constraint if isinstance(constraint, dict) else encode_constraint(constraint)
    leaves = upstream.tree_leaves(encoded)
    names = [leaf.rpartition(":")[2].lstrip("_") for leaf in leaves if isinstance(leaf, str)]
    bounds = [
        x for leaf in leaves if isinstance(leaf, Tensor | int | float) for x in sketch(leaf)[2]
    ]
    return " of ".join(names), sketch(np.array(bounds))


def _size(numbers: Sketch) -> float:
    return numbers[1] + math.sqrt(math.prod(numbers[0]))


def _explain(label: str, there: Fact | None, here: Fact | None) -> str:
    if there is None or here is None:
        return f"{label} (only {'here' if there is None else 'there'})"
    if there[0] != here[0]:
        return f"{label} ({there[0]} there, {here[0]} here)"
    return label


def _disturb(modules: list[nn.Module], jitter: float, sandbox: Sandbox) -> None:
    own = (param for module in modules for param in module.parameters(recurse=False))
    for param in {*upstream.stored_params().values(), *own}:
        if param.requires_grad and not nn.parameter.is_lazy(param):
            sandbox.save([param])
            param.data.mul_(1 + jitter)


def _sample_noise(devices: set[torch.device]) -> Sketch:
    """Sketch some seeded draws, which tell whether two machines have the same generators."""
    random_state.seed_torch(0)
    draws = []
    for device in sorted({torch.device("cpu"), *devices}, key=str):
        # An accelerator's draws depend on its size only once they fill it.
        half = torch.full(
            (256 if device.type == "cpu" else 2**20,), 0.5, dtype=torch.float32, device=device
        )
        draws += [torch.randn_like(half), half.bernoulli(), torch.empty_like(half).bernoulli_(0.5)]
    return sketch(torch.cat([draw.cpu() for draw in draws]))


class _IndexedData(TorchFunctionMode):
    """Adds to `facts` the whole of each array that the program holds and takes only rows of.

    It puts stand-ins in the place of NumPy's arrays, so it belongs inside `preserved`.
    """

    def __init__(self, python: PythonState, log: "_Log") -> None:
        self._paths: dict[int, str] = {}
        self._log, self._unnamed = log, 0
        views: dict[int, _WatchedArray] = {}
        for path, (variable, value) in python.variables.items():
            if type(value) is Tensor and not value.requires_grad:
                self._paths[id(value)] = path
            elif type(value) is np.ndarray and value.dtype.kind in "biufc":
                variable.write(view := views.setdefault(id(value), value.view(_WatchedArray)))
                self._paths[id(view)], view.on_indexing = path, self._note

    def _note(self, array: Tensor | np.ndarray, index: object) -> None:
        if type(index) is int and not self._log.subsampled_sizes:
            return  # It may be a random initial value. If it is data, the sites show it.
        if path := self._paths.pop(id(array), None):
            self._log.facts[f"the tensor {path}"] = str(array.dtype), sketch(array)
        elif _takes_some_rows(array, index) and self._unnamed < _MOST_UNNAMED:
            self._unnamed += 1  # It was made in this run, perhaps from data of another type.
            label = f"table {self._unnamed} of those that the model takes rows of"
            self._log.facts[label] = str(array.dtype), sketch(array)

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if args and func in (Tensor.__getitem__, Tensor.index_select, torch.index_select):
            self._note(args[0], args[1] if func is Tensor.__getitem__ else None)
        return func(*args, **(kwargs or {}))


def _takes_some_rows(array: object, index: object) -> bool:
    is_data = type(array) is Tensor and array.dim() > 0 and not array.requires_grad
    return is_data and isinstance(index, Tensor) and index.numel() < len(array)  # type: ignore[arg-type]


class _WatchedArray(np.ndarray):
    on_indexing: Callable[[np.ndarray, object], None] | None = None

    def __getitem__(self, index: object) -> np.ndarray:
        if self.on_indexing is not None:
            self.on_indexing(self, index)
        return np.asarray(self)[index]  # type: ignore[call-overload]


class _Log(Messenger):
    """Collects the facts of one run, each under a label that a message can show."""

    def __init__(self) -> None:
        self.facts: dict[str, Fact] = {}
        self.devices: set[torch.device] = set()
        self.subsampled_sizes: set[int] = set()  # Of the plates of which a run sees only a part.
        self._role = "guide"

    def run(self, model: Callable, guide: Callable, args: tuple, kwargs: Mapping) -> None:
        if runs_the_model(guide):
            with self:
                guide(*args, **kwargs)
        else:
            with self:
                guide_trace = poutine.trace(guide).get_trace(*args, **kwargs)
                self._role = "model"
                poutine.replay(model, trace=guide_trace)(*args, **kwargs)

    def note_data_by_row(self, python: PythonState) -> None:
        """Note each list, array and table that is as long as a subsampled plate.

        There is no seeing how a model reads those, so it is taken to read them all.
        """
        for path, (_, value) in python.variables.items():
            is_table = hasattr(type(value), "__array__") and not isinstance(value, Tensor)
            shape = getattr(value, "shape", ()) if is_table else ()
            shape = (len(value),) if isinstance(value, list | tuple) else shape
            if self.subsampled_sizes.intersection(shape):
                for name, numbers in sketch_data({path: value}).items():
                    self.facts[f"the data in {name}"] = "data", numbers

    def note_constraints(self, modules: list[nn.Module]) -> None:
        """Note those of `PyroParam`s, whose param statements do not tell."""
        for module in modules:
            for name, (constraint, _) in upstream.pyro_params(module).items():
                label = f"{upstream.pyro_name(module)}.{name}".lstrip(".")  # type: ignore[arg-type]
                self._note_constraint(label, constraint)

    def _note_constraint(self, name: str, constraint: constraints.Constraint) -> None:
        with suppress(TypeError):  # It cannot be saved.
            self.facts[f"the constraint of {name!r}"] = constraint_fact(constraint)

    def _pyro_post_param(self, msg: Message) -> None:
        # The store keeps the file's constraint and dtype, whatever the statement says.
        _, *given = msg["args"] or [None]
        declared = {**dict(zip(("init_tensor", "constraint"), given)), **msg["kwargs"]}
        if declared.get("init_tensor") is not None:
            self._note_constraint(str(msg["name"]), declared.get("constraint", constraints.real))
        if isinstance(initial := declared.get("init_tensor"), Tensor):
            self.facts[f"the dtype of {msg['name']!r}"] = str(initial.dtype), sketch(0.0)

    def _pyro_post_sample(self, msg: Message) -> None:
        name, value = msg["name"], msg["value"]
        if upstream.is_deterministic(msg) or not isinstance(value, Tensor):
            return
        if site_is_subsample(msg):
            if len(value) < (size := vars(msg["fn"])["size"]):
                self.subsampled_sizes.add(size)
            return
        self.devices.add(value.device)
        what = "the data at site" if msg["is_observed"] else "the draw of site"
        self.facts[f"{what} {name!r}"] = str(value.dtype), sketch(value)
        role = "model" if msg["is_observed"] else self._role
        for owner, fn in ((role, msg["fn"]), ("model", (msg["infer"] or {}).get("prior"))):
            if isinstance(fn, Distribution | pyro.distributions.Distribution):
                self.facts[f"the {owner}'s density at site {name!r}"] = _density(fn, value, msg)


def _density(
    fn: Distribution | pyro.distributions.Distribution, value: Tensor, site: Message
) -> Fact:
    try:
        terms = scale_and_mask(fn.log_prob(value), site["scale"], site["mask"])
    except NotImplementedError:  # Some losses only sample from it.
        terms = 0.0
    while hasattr(fn, "base_dist") and not isinstance(fn, TransformedDistribution):
        fn = fn.base_dist
    return type(fn).__name__, sketch(terms)
