"""Every private torch and Pyro name in use, with the reason. Each has a contract test."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import chain, count
from operator import attrgetter
from pkgutil import resolve_name
from types import FrameType, SimpleNamespace
from typing import Any

import pyro
import torch
from pyro.distributions import MaskedDistribution
from pyro.distributions.constraints import Constraint
from pyro.infer.trace_elbo import _compute_log_r
from pyro.infer.traceenum_elbo import _compute_dice_elbo
from pyro.nn import PyroModule
from pyro.poutine.messenger import _bound_partial
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from pyro_amp._internal.warnings import warn


def warn_moved(what: str, effect: str) -> None:
    warn(
        f"torch {torch.__version__} has changed {what}, so {effect}. Results are not affected. "
        "Upgrade pyro_amp, or use an earlier torch."
    )


def _private(path: str, instead: Any, effect: str = "steps are slower") -> Any:
    """The object at `path` in torch, or `instead` in a release that has moved it."""
    try:
        return resolve_name(f"torch.{path}")
    except (ImportError, AttributeError):
        warn_moved(f"torch.{path}", effect)
        return instead


def _each(method: Callable) -> Callable:
    """A list kernel made of a tensor's method, whose second operand may be a list too."""

    def kernel(tensors: list[Tensor], other: Any, **options: Any) -> list[Tensor]:
        others = other if isinstance(other, list) else [other] * len(tensors)
        return [method(*pair, **options) for pair in zip(tensors, others)]

    return kernel


def _flag_non_finite(tensors: list[Tensor], found: Tensor, scale: Tensor) -> None:
    for tensor in tensors:
        found.add_(~tensor.isfinite().all())


# Pyro's own estimator terms: calling them keeps our gradients equal to Pyro's.
compute_log_r = _compute_log_r
compute_dice_elbo = _compute_dice_elbo


def particle_traces(elbo: Any, model: Callable, guide: Callable, args: tuple, kwargs: dict) -> Any:
    """What an ELBO's subclasses override to make each particle's pair of traces."""
    return elbo._get_traces(model, guide, args, kwargs)


def particle_terms(elbo: Any, model_trace: Any, guide_trace: Any) -> tuple[Any, Any]:
    """And what they override to score one."""
    return elbo._differentiable_loss_particle(model_trace, guide_trace)


# How `TraceGraph_ELBO` names its decaying averages in the param store.
BASELINE_PREFIX = "__baseline_avg_downstream_cost_"
# Where an ELBO multiplies probabilities, once its traces are made.
SCORING_FUNCTIONS = frozenset({"_compute_dice_elbo", "_compute_tmc_estimate", "kl_divergence"})

# The handlers now active: a compiled step cannot obey those it was not captured under.
HANDLER_STACK: list[Any] = _PYRO_STACK
HANDLER_STACK_NAME = "_PYRO_STACK"
# What `handler(fn)` returns; pickle cannot rebuild it unaided.
HandlerWrapper = _bound_partial

# torch.optim reaches these kernels only through Python that costs more than they do.
fused_adam = _private("_fused_adam_", None)
fused_adamw = _private("_fused_adamw_", None)
fused_sgd = _private("_fused_sgd_", None)
HAS_FUSED_UPDATES = None not in (fused_adam, fused_adamw, fused_sgd)
flag_non_finite = _private("_amp_foreach_non_finite_check_and_unscale_", _flag_non_finite)
foreach_add = _private("_foreach_add_", _each(Tensor.add_))
foreach_copy = _private("_foreach_copy_", _each(Tensor.copy_))
foreach_mul = _private("_foreach_mul_", _each(Tensor.mul_))
foreach_norm = _private("_foreach_norm", _each(torch.linalg.vector_norm))
foreach_clamp_min = _private("_foreach_clamp_min_", _each(Tensor.clamp_min_))
foreach_clamp_max = _private("_foreach_clamp_max_", _each(Tensor.clamp_max_))

# The public one is a context manager, which costs a small model's step several per cent.
set_grad_enabled = _private("_C._set_grad_enabled", torch.set_grad_enabled)

# What a subclass of `Transform` defines to map a value, and to map it back.
TRANSFORM_METHODS = ("_call", "_inverse")

# The only common bases of the convolution layers and of the layers with running statistics.
ConvBase = _private("nn.modules.conv._ConvNd", (), "convolutions run in float32")
NormBase = _private("nn.modules.batchnorm._NormBase", nn.Module)

# The operators that take a list of indices, without a last underscore.
INDEXING_BY_LIST = ("index", "index_put", "_index_put_impl")


INDEX_WRITES = frozenset(
    getattr(torch.ops.aten, name).default
    for name in ("index_put", "index_put_", "_index_put_impl_")
)
# The modules through which a tensor's method, or `backward`, passes on its way to a function mode.
FORWARDERS = ("torch.overrides", "torch._tensor", "torch.autograd")
# The code behind a module's `to`, `float` and the like, which also looks at each `.grad`.
MOVES_A_MODULE = getattr(_private("nn.Module._apply", None), "__code__", None)
# Where a distribution or its support keeps a length.
STORED_SHAPES = frozenset({"_batch_shape", "_event_shape", "_num_events", "upper_bound"})
# The type of an operator such as `aten.add.Tensor`, for annotations.
OpOverload = torch._ops.OpOverload

# Without one of these a recording fails, and the step runs eagerly.
_for_recording = partial(_private, instead=object, effect="some steps cannot be compiled")
_DispatchMode: Any = _for_recording("utils._python_dispatch.TorchDispatchMode")


class DispatchMode(_DispatchMode):
    """Recording operators, backward ones included, has no public interface."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which takes seconds.


# What `.item()`, `.to()`, a distribution's validation and a failed Cholesky are dispatched as.
read_scalar = _for_recording("ops.aten._local_scalar_dense.default")
to_copy = _for_recording("ops.aten._to_copy.default")
is_all_true = _for_recording("ops.aten._is_all_true.default")
check_linalg_errors = _for_recording("ops.aten._linalg_check_errors.default")
assert_async = _for_recording("ops.aten._assert_async")
pack_sequences = _for_recording("ops.aten._pack_padded_sequence.default")
# These read lengths or positions from a tensor's memory, so no mode sees them do it.
READS_INTEGERS_DIRECTLY = frozenset(
    [_for_recording("_pad_packed_sequence"), torch.tensor_split, Tensor.tensor_split]
    + [torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu]
)
dispatch_modes = _for_recording(
    "utils._python_dispatch._get_current_dispatch_mode_stack", instead=list
)
# Spares each operator the bookkeeping of views and versions, which `no_grad` leaves on.
without_autograd = _private("_C._AutoDispatchBelowADInplaceOrView", torch.no_grad)
without_function_modes = _for_recording("_C.DisableTorchFunction")
CAN_WATCH_OPERATORS = object not in (_DispatchMode, without_function_modes)


# What a distribution calls on the verdict about each argument.
validate_all = _private("_is_all_true", None)
# What `reshape` reaches a dispatch mode as, after a copy.
UNSAFE_VIEW = "aten._unsafe_view.default"
# Its warning goes straight to stderr, past Python's filters.
set_vmap_warnings = _private("_C._functorch._set_vmap_fallback_warning_enabled", bool)


def _tree_map_only(kind: Any, function: Callable, tree: Any) -> Any:
    return map_aggregate(tree, lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf)


def _tree_leaves(tree: Any) -> list:
    leaves: list = []
    map_aggregate(tree, leaves.append)
    return leaves


tree_map_only = _private("utils._pytree.tree_map_only", _tree_map_only)
tree_leaves = _private("utils._pytree.tree_leaves", _tree_leaves)


def compile_graph(graph: torch.fx.GraphModule, inputs: list, options: dict) -> Callable:
    """Inductor, with its caches and without Dynamo, whose guards and tracing we do not need."""
    from torch._inductor import standalone_compile  # Takes seconds to import.

    for node in graph.graph.nodes:
        if node.op == "call_method":  # The cache skips graphs whose methods lack Dynamo's mark.
            node.args[0].meta.setdefault("example_value", None)
    return standalone_compile(
        graph, inputs, dynamic_shapes="from_example_inputs", options={"config_patches": options}
    )


def inductor_has_option(name: str) -> bool:
    """Tuning options come and go between releases."""
    from torch._inductor import config

    return hasattr(config, name)


def schema(operator: Any) -> Any:
    """An operator's signature, which says what it writes to."""
    return operator._schema


@cache
def tags(operator: Any) -> frozenset[str]:
    """The names of an operator's `torch.Tag`s. Searching `operator.tags` is six times slower."""
    return frozenset(tag.name for tag in operator.tags)


@cache
def composite_kernel(operator: Any) -> Callable | None:
    """The code of an operator that only calls others; None for one with kernels of its own.

    Autograd runs that code before a mode is asked, except in inference mode and inside a mode.
    """
    composite, keys = torch.DispatchKey.CompositeImplicitAutograd, torch.DispatchKey
    if operator.namespace != "aten" or not torch._C._dispatch_has_kernel(operator.name()):
        return None
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    is_composite = has(composite) and not (has(keys.CPU) or has(keys.CUDA))
    return partial(operator._op_dk, composite) if is_composite else None


def operator_kernel(operator: Any) -> Callable:
    """Calls an operator without a Python frame in between."""
    return operator._op


@cache
def _written_names(operator: Any) -> tuple[list[str], list[str]]:
    declared = schema(operator).arguments
    written = [a.name for a in declared if a.alias_info is not None and a.alias_info.is_write]
    return [a.name for a in declared], written


@cache
def may_write(operator: Any) -> bool:
    """Whether `written_arguments` can give any. Batch norm does not declare that it writes."""
    return schema(operator).is_mutable or "batch_norm" in operator.name()


def written_arguments(operator: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that this call changes in place."""
    names, written = _written_names(operator)
    given = {**dict(zip(names, args)), **kwargs}
    if given.get("training") and "backward" not in str(operator):  # Batch norm does not declare it.
        written = [*written, "running_mean", "running_var"]
    return [given.get(name) for name in written]


def cpu_has_bfloat16() -> bool:
    """oneDNN also reports emulated bfloat16 as supported, so ask for the instructions."""
    probes = "cpu._is_avx512_bf16_supported", "cpu._is_amx_tile_supported"
    return any(_private(probe, bool, "layers may run in float32")() for probe in probes)


# Far cheaper than entering a disabled autocast for each device type at each step.
any_autocast_enabled = _private(
    "_C._is_any_autocast_enabled",
    lambda: any(map(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))),
)


# The hooks that torch runs around every module.
GLOBAL_MODULE_HOOKS = [
    _private(f"nn.modules.module._global_{kind}_hooks", {})
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]
function_mode_count = _private("_C._len_torch_function_stack", lambda: 1)


def has_forward_hooks(module: nn.Module) -> bool:
    """Hooks are the user's code, and must not be shown low-precision values."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


_GLOBAL_STEP_HOOKS = [
    _private(f"optim.optimizer._global_optimizer_{when}_hooks", True) for when in ("pre", "post")
]


_own_step_hooks = attrgetter("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def step_hooks(optimizers: Iterable[torch.optim.Optimizer]) -> list[dict]:
    """The dicts of their own and of the global hooks, which a batched update would bypass."""
    return [*_GLOBAL_STEP_HOOKS, *chain.from_iterable(map(_own_step_hooks, optimizers))]


def has_step_hooks(*optimizers: torch.optim.Optimizer) -> bool:
    return any(step_hooks(optimizers))


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """A scheduler warns unless its optimizer's own `step` ran, which batching bypasses."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


# A tensor's hooks that run before and after `.grad` is written; a graph holds only the former.
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
gradient_hooks = attrgetter(*GRADIENT_HOOKS)

version_of = attrgetter("_version")  # Counts the in-place changes to a tensor.
# Changes whenever the dict does, and takes no longer for a large one.
dict_version = _private("_C._dynamo.guards.dict_version", partial(next, count()))
_TensorGuards = _private("_C._dynamo.guards.TensorGuards", None)


def likeness_test(tensors: list[Tensor]) -> Callable[..., bool]:
    """True only for tensors of the same types, layouts, devices and `requires_grad`.

    It is one call of C for all. It may also say False, as it does for a tensor given twice.
    """
    is_plain = (type(t) in (Tensor, nn.Parameter) and t.layout is torch.strided for t in tensors)
    if _TensorGuards is None or not all(is_plain):
        return lambda *tensors: False
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


_is_forward_grad_enabled = _private("_C._is_fwd_grad_enabled", torch.is_grad_enabled)


_is_in_torch_func = _private("_C._are_functorch_transforms_active", lambda: True)


def is_transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is active; a graph obeys neither."""
    return _is_in_torch_func() or getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


_saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", lambda _: True)


def is_rerun_later() -> bool:
    """Whether this code is being traced or transformed, or is inside an activation checkpoint."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return is_traced or is_transforming() or _saved_tensor_hooks(False) is not None


def inside_custom_function() -> bool:
    """Forward-mode gradients are off exactly while an `autograd.Function` runs forward."""
    return not _is_forward_grad_enabled() and not torch.is_inference_mode_enabled()


# From torch 2.14, `checkpoint` leaves its work to the last of these.
CHECKPOINT_FUNCTIONS = ("checkpoint", "CheckpointFunction.forward", "_checkpoint_impl")


def wrap_checkpoint_recomputes(
    frames: list[FrameType], wrap: Callable[[Callable], Callable]
) -> bool | None:
    """Wrap what torch's activation checkpoints among `frames` will run again in backward.

    `checkpoint` restores autocast for its second pass, but takes no other state from outside.
    Says whether there were any; None if one of them keeps its function where we do not look.
    """
    frames = [f for f in frames if f.f_globals.get("__name__") == "torch.utils.checkpoint"]
    places = []
    for names in (frame.f_locals for frame in frames):
        generator = getattr(names.get("gen"), "gi_frame", None)
        inner = names if generator is None else generator.f_locals
        places += [(inner.get("ctx"), "run_function"), (inner.get("new_frame"), "recompute_fn")]
    places = [place for place in places if hasattr(*place)]
    if len(places) < sum(frame.f_code.co_name == "checkpoint" for frame in frames):
        return None
    for owner, attribute in places:
        setattr(owner, attribute, wrap(getattr(owner, attribute)))
    return bool(places)


# Both of the store's dicts, in one call of C.
store_tables = partial(attrgetter("_params", "_constraints"), pyro.get_param_store())


def stored_params() -> dict[str, Tensor]:
    """The store's unconstrained tensors by name, without running any transform."""
    return pyro.get_param_store()._params


def stored_constraints() -> dict[str, Constraint]:
    return pyro.get_param_store()._constraints


def store_param(name: str, leaf: Tensor, constraint: Constraint) -> None:
    """File this very tensor; the store's public setter would make a new one."""
    store = pyro.get_param_store()
    if name in store:
        store._param_to_name.pop(store._params[name], None)
    store._params[name], store._constraints[name] = leaf, constraint
    store._param_to_name[leaf] = name


def waiting_state(optim: Any) -> dict[str, Any]:
    """State loaded into a stock `PyroOptim` and not yet used, which its `get_state` omits."""
    return optim._state_waiting_to_be_consumed


def start_optimizer(optim: Any, param: Tensor) -> None:
    """Give a parameter that a stock `PyroOptim` has met a new optimizer, without a step."""
    optim.optim_objs[param] = optim._get_optim(param)


def subsample_marks(leaf: Tensor) -> dict[int, Tensor]:
    """The rows last subsampled from a parameter, which plates note for `DCTAdam`."""
    return getattr(leaf, "_pyro_subsample", {})


def is_transformed_by_dct(leaf: Tensor) -> bool:
    """`DCTAdam` pads the moments of such a parameter."""
    return hasattr(leaf, "_pyro_dct_dim")


def is_deterministic(site: Any) -> bool:
    """`pyro.deterministic` makes an observed site, and marks it so."""
    return bool(site["infer"].get("_deterministic"))


def subsampled_leaf(value: Tensor) -> Tensor | None:
    return getattr(value, "_pyro_unconstrained_param", None)


# A PyroModule offers no way to list its attributes without sampling or registering them.
def pyro_name(module: PyroModule) -> str:
    return module._pyro_name


def pyro_params(module: nn.Module) -> dict[str, tuple[Constraint, int | None]]:
    return module.__dict__.get(PYRO_PARAMS, {})


def pyro_samples(module: nn.Module) -> dict[str, Any]:
    return module.__dict__.get("_pyro_samples", {})


def pyro_context(module: nn.Module) -> Any:
    return module.__dict__["_pyro_context"]


# Keys of `vars(module)`. The public iterators are too slow for per-call use, and drop ties.
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
NON_PERSISTENT = "_non_persistent_buffers_set"
# Every PyroModule has this field, and no other module does.
PYRO_PARAMS = "_pyro_params"
# An RNN keeps a second list of its weights.
RNN_NAMES, RNN_WEIGHTS, RNN_REFS = "_flat_weights_names", "_flat_weights", "_flat_weight_refs"
# What Pyro's modules and handlers note down during a run, as opposed to their settings.
BOOKKEEPING = frozenset({"_pyro_context", "_prototype_frames"})
# The dicts in which the param store keeps everything.
STORE_DICTS = ("_params", "_param_to_name", "_constraints")
# What `dist.mask(...)` was given, and the key under which enumeration names a site's dimensions.
mask_of = attrgetter("_mask")
DIM_TO_SYMBOL = "_dim_to_symbol"


def enumerated_dims(site: Any) -> dict[int, int]:
    """The id of the enumerated site behind each dimension, since `pyro.markov` reuses them."""
    return site["infer"].get("_dim_to_id", {})


def own_enumerated_dim(site: Any) -> int | None:
    """The dimension along which an enumerated site's value lists its support."""
    return site["infer"].get("_enumerate_dim")


def own_mask(distribution: MaskedDistribution) -> Tensor | bool:
    """What was passed to `.mask()`."""
    return distribution._mask


# Keys of `vars(guide)` for a lazy guide: each holds its model in a tuple, out of the module tree.
MODEL_FIELDS = ("_model", "_original_model")
# The method with which such a guide runs its model and makes its parameters.
SETUP_PROTOTYPE = "_setup_prototype"


def compressed_sites(guide: nn.Module) -> dict[str, tuple[dict, torch.Size]]:
    """What `AutoGaussian` or `AutoStructured` keeps of each site, with its event shape."""
    fields, found = vars(guide), {}
    sites = dict(fields.get("_factors") or fields.get("_sorted_sites", ()))
    for name, shape in fields.get("_batch_shapes", {}).items() if sites else ():
        fn = SimpleNamespace(support=sites[name]["fn"].support, batch_shape=shape)
        sites[name] = {**sites.pop(name), "fn": fn, "is_observed": False}  # In the model's order.
    for name, site in sites.items():
        if site["is_observed"]:  # Only its size is kept, times that of some plates.
            merged = set(site["cond_indep_stack"]) - fields["_plates"][name]
            size = fields["_event_numel"][name] // torch.Size(f.size for f in merged).numel()
            found[name] = site, torch.Size([size])
        else:
            transform = torch.distributions.biject_to(site["fn"].support)
            found[name] = site, transform.forward_shape(fields["_unconstrained_event_shapes"][name])
    return found
