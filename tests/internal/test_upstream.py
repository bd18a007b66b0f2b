"""What we assume of torch's and Pyro's private names. A failure here explains many elsewhere."""

import math
import sys
import traceback

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn
from torch.distributions import constraints
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from pyro_amp._internal import _upstream as upstream
from tests.helpers import run_python
from tests.zoo import EXAMPLES


def test_names_of_baselines_and_of_scoring_functions():
    case = EXAMPLES["mixture_with_baselines"]()
    case.loss().loss_and_grads(case.model, case.guide, *case.args)
    assert upstream.BASELINE_PREFIX + "is_outlier" in pyro.get_param_store()
    homes = pyro.infer.traceenum_elbo, pyro.infer.tracetmc_elbo, torch.distributions
    assert {name for home in homes for name in vars(home)} >= upstream.SCORING_FUNCTIONS


def test_a_tensor_counts_its_changes():
    assert upstream.version_of(torch.ones(2).add_(1).mul_(2)) == 2


def test_moving_a_module_looks_at_gradients():
    assert "grad" in upstream.MOVES_A_MODULE.co_names


def test_transforms_are_noticed():
    seen = [upstream.is_transforming()]
    torch.func.vmap(lambda x: seen.append(upstream.is_transforming()) or x)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        seen.append(upstream.is_transforming())
    assert seen == [False, True, True]


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
def test_code_that_is_run_again_is_noticed():
    def body(x):
        seen.append(upstream.is_rerun_later())
        return x.exp()

    seen, x = [], torch.ones(2, requires_grad=True)
    checkpoint(body, x, use_reentrant=False).sum().backward()
    torch.func.vmap(body)(x)
    torch.jit.trace(body, x, check_trace=False)
    body(x)
    assert seen == [True, True, True, True, False]

    # A reentrant checkpoint shows in another way: its first pass has no gradients.
    checkpoint(lambda x: seen.append(torch.is_grad_enabled()) or x.exp(), x, use_reentrant=True)
    assert seen[-1] is False


def test_importing_changes_nothing():
    script = """
import sys, warnings, pyro, pyro.contrib, pyro.infer.autoguide, torch, torch.utils.data
def members():
    watched = "pyro.", "torch.nn", "torch.optim"
    modules = [m for name, m in list(sys.modules.items()) if name.startswith(watched)]
    classes = [c for m in modules for c in list(vars(m).values()) if isinstance(c, type)]
    owners = modules + classes + [pyro, torch]
    return {(id(o), k): id(v) for o in owners for k, v in vars(o).items() if callable(v)}
before, noise = members(), torch.get_rng_state()
import pyro_amp
after = members()
assert all(after[key] == value for key, value in before.items())
assert noise.equal(torch.get_rng_state())
print([name for name in ("lightning", "torch._inductor") if name in sys.modules])
"""
    assert run_python("-c", script).strip() == "[]"


@pytest.mark.slow
def test_training_goes_on_in_a_torch_that_has_moved_every_name():
    script = """
import pkgutil, warnings, pyro, torch
def resolve_name(path):
    raise AttributeError(path)
pkgutil.resolve_name = resolve_name
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import pyro_amp
    from tests.helpers import values
    from tests.zoo import ZOO
    def train(library, elbo):
        pyro.clear_param_store(), pyro.set_rng_seed(0)
        case = ZOO["bayesian_network"]()
        optim = library.Adam({"lr": 0.1}, {"clip_norm": 3.0, "clip_value": 1.0})
        svi = pyro.infer.SVI(case.model, case.guide, optim, elbo)
        return [svi.step(*case.args) for _ in range(4)], values()
    ours = train(pyro_amp.optim, pyro_amp.AmpTraceELBO(compile=True))
torch.testing.assert_close(ours, train(pyro.optim, pyro.infer.Trace_ELBO()), rtol=1e-4, atol=1e-4)
assert not pyro_amp._internal.finite.all_finite([torch.ones(2), torch.ones(2) / 0])
print(*(w.message for w in caught if w.category is pyro_amp.PyroAmpWarning))
"""
    told = run_python("-c", script)
    assert "has changed torch._fused_adam_" in told and "Running uncompiled" in told


def test_list_kernels(device):
    tensors, found = [torch.tensor([3.0, -4.0])], torch.zeros(())
    assert upstream.foreach_norm(tensors, 2, dtype=torch.float64)[0] == 5
    upstream.foreach_clamp_min(tensors, -1.0)
    upstream.foreach_clamp_max(tensors, 1.0)
    upstream.foreach_add(tensors, torch.ones(()), alpha=1.0)
    upstream.foreach_mul(tensors, [torch.tensor(2.0)])
    upstream.flag_non_finite(tensors, found, torch.ones(()))
    assert tensors[0].tolist() == [4, 0] and not found
    upstream.flag_non_finite([torch.tensor([math.nan])], found, torch.ones(()))
    assert found
    upstream.foreach_copy(tensors, [torch.ones(2, dtype=torch.float64)])
    assert tensors[0].tolist() == [1, 1]


def test_fused_adam_leaves_counting_to_its_caller(device):
    for kernel in (upstream.fused_adam, upstream.fused_adamw):
        param, mean, square, step = torch.zeros(1), torch.zeros(1), torch.zeros(1), torch.ones(())
        options = {"lr": 1.0, "beta1": 0.5, "beta2": 0.75, "weight_decay": 0.0, "eps": 0.0}
        kernel(
            [param],
            [torch.ones(1)],
            [mean],
            [square],
            [],
            [step],
            amsgrad=False,
            maximize=False,
            **options,
        )
        assert (param, mean, square, step) == (-1, 0.5, 0.25, 1)


def test_hooks_are_seen():
    leaf, module = torch.ones(1, requires_grad=True), nn.ReLU()
    optimizer = torch.optim.SGD([leaf])

    def seen():
        hooks = upstream.gradient_hooks(leaf)
        return [
            upstream.has_forward_hooks(module),
            upstream.has_step_hooks(optimizer),
            *map(bool, hooks),
        ]

    assert not any(seen())
    module.register_forward_hook(print), optimizer.register_step_post_hook(print)
    leaf.register_hook(print), leaf.register_post_accumulate_grad_hook(print)
    assert all(seen())


def test_likeness_is_strict():
    matrix, other = torch.ones(2, 3), torch.nn.Parameter(torch.ones(()))
    are_alike = upstream.likeness_test([matrix, other])
    assert are_alike(torch.zeros(2, 3), other)
    unlike = [
        *(matrix.double(), matrix[:1], matrix[None], torch.ones(3, 2).T, matrix.to("meta")),
        *(matrix.to_sparse(), matrix.clone().requires_grad_(), None, 1.0),
        torch.nn.Parameter(matrix, requires_grad=False),
    ]
    assert not any(are_alike(tensor, other) for tensor in unlike)
    other.data = torch.ones(2)
    assert not are_alike(matrix, other)


def test_a_marked_optimizer_satisfies_its_scheduler():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)], 1.0), 1, 0.5)
    upstream.mark_stepped(scheduler.optimizer)
    scheduler.step()
    assert scheduler.get_last_lr() == [0.5]


def test_operators_can_skip_autograd():
    x = torch.ones(2, requires_grad=True)
    with upstream.without_autograd():
        y = x * 2
    assert not y.requires_grad and not y.is_inference()
    assert (x * y.add_(1)).requires_grad


def test_thread_state():
    assert not upstream.any_autocast_enabled() and isinstance(upstream.cpu_has_bfloat16(), bool)
    with torch.autocast("cpu"):
        assert upstream.any_autocast_enabled()
    with poutine.block() as handler:
        assert [handler] == upstream.HANDLER_STACK
    assert isinstance(poutine.block(print), upstream.HandlerWrapper)


def test_checkpoints_rerun_what_we_wrap():
    for reentrant in (False, True):
        events = []

        def wrap(function, events=events):
            return lambda *args: (events.append("again"), function(*args))[1]

        def body(x, events=events):
            if not events:
                events.append(upstream.inside_custom_function())
                frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
                assert upstream.wrap_checkpoint_recomputes(frames, wrap)
            return x.exp()

        checkpoint(body, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
        assert events == [reentrant, "again"]


def test_transforms_define_their_maps():
    assert vars(torch.distributions.ExpTransform).keys() >= set(upstream.TRANSFORM_METHODS)


def test_what_batched_draws_look_for(capfd):
    calls = []

    class Calls(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **(kwargs or {}))

    with Calls():
        trace = poutine.trace(lambda: pyro.deterministic("d", dist.Normal(0, 1).mean)).get_trace()
    assert upstream.validate_all in calls and upstream.is_deterministic(trace.nodes["d"])
    assert str(torch.ops.aten._unsafe_view.default) == upstream.UNSAFE_VIEW
    upstream.set_vmap_warnings(False)
    torch.vmap(lambda x: torch.ops.aten.clamp_.default(x, 0, 1))(torch.ones(2))
    upstream.set_vmap_warnings(True)
    assert not capfd.readouterr().err


def test_operators_declare_what_they_write():
    written, read = upstream.schema(torch.ops.aten.add_.Tensor).arguments[:2]
    assert written.alias_info.is_write and read.alias_info is None


def test_the_store_and_subsampling():
    leaf, rows = torch.zeros(3, requires_grad=True), torch.tensor([2])
    upstream.store_param("p", leaf, constraints.positive)
    store = pyro.get_param_store()
    assert set(vars(store)) == set(upstream.STORE_DICTS) and store.param_name(leaf) == "p"
    assert (
        upstream.stored_params()["p"] is leaf
        and upstream.stored_constraints()["p"] is constraints.positive
    )
    with pyro.plate("rows", 3, subsample=rows):
        assert upstream.subsampled_leaf(pyro.param("p", event_dim=0)) is leaf
    assert upstream.subsample_marks(leaf) == {-1: rows}
    optim = pyro.optim.SGD({})
    optim.set_state({"p": {}})
    assert upstream.waiting_state(optim) == {"p": {}}


def test_module_fields():
    module = PyroModule("name")
    module.p, module.s = (
        PyroParam(torch.ones(1), constraints.positive, 1),
        PyroSample(dist.Normal(0, 1)),
    )
    assert upstream.pyro_name(module) == "name" and not upstream.pyro_context(module).active
    assert upstream.pyro_params(module) == {"p": (constraints.positive, 1)} and list(
        upstream.pyro_samples(module)
    ) == ["s"]
    fields = {upstream.PARAMETERS, upstream.BUFFERS, upstream.MODULES, upstream.NON_PERSISTENT}
    assert (
        fields | {upstream.RNN_NAMES, upstream.RNN_WEIGHTS, upstream.RNN_REFS}
        <= vars(nn.GRU(1, 1)).keys()
    )
    choice = torch.distributions.Categorical(torch.ones(2))
    assert {*vars(choice), *vars(choice.support)} >= upstream.STORED_SHAPES
    assert vars(AutoNormal(print)).keys() >= upstream.BOOKKEEPING
    assert issubclass(nn.ConvTranspose2d, upstream.ConvBase) and issubclass(
        nn.InstanceNorm1d, upstream.NormBase
    )


def test_enumeration_tells_which_site_each_dimension_belongs_to():
    def model():
        for step in pyro.markov(range(3)):
            pyro.sample(f"z{step}", pyro.distributions.Bernoulli(0.5))

    enumerated = pyro.poutine.enum(pyro.infer.config_enumerate(model), first_available_dim=-1)
    nodes = pyro.poutine.trace(enumerated).get_trace().nodes
    sites = [nodes[f"z{step}"] for step in range(3)]
    assert list(map(upstream.own_enumerated_dim, sites)) == [-1, -2, -1]
    first, second, third = map(upstream.enumerated_dims, sites)
    assert first[-1] == second[-1] != third[-1] and second[-2] == third[-2]


def test_a_lazy_guide_keeps_its_model_and_its_sites_where_we_look():
    def model():
        z = pyro.sample("z", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("rows", 5):
            pyro.sample("y", dist.Normal(z[:2], 1.0).to_event(1), obs=torch.ones(5, 2))

    guide = pyro.infer.autoguide.AutoGaussian(model)
    assert all(callable(vars(guide)[field][0]) for field in upstream.MODEL_FIELDS)
    with upstream.pyro_context(guide):
        getattr(guide, upstream.SETUP_PROTOTYPE)()
    shapes = {name: shape for name, (_, shape) in upstream.compressed_sites(guide).items()}
    assert shapes == {"z": (3,), "y": (2,)}
    (structured := pyro.infer.autoguide.AutoStructured(model))()
    ((site, shape),) = upstream.compressed_sites(structured).values()
    assert (site["name"], site["fn"].batch_shape, shape) == ("z", (), (3,))


def test_what_a_guard_reads_of_torch_and_pyro():
    pyro.param("p", torch.ones(()), constraints.positive)
    params, constraints_by_name = upstream.store_tables()
    assert list(params) == ["p"] and constraints_by_name == {"p": constraints.positive}
    assert getattr(poutine.runtime, upstream.HANDLER_STACK_NAME) is upstream.HANDLER_STACK

    count = upstream.function_mode_count()
    with torch.device("cpu"):
        assert upstream.function_mode_count() == count + 1

    kinds = "forward_pre", "forward", "full_backward_pre", "full_backward"
    for kind, table in zip(kinds, upstream.GLOBAL_MODULE_HOOKS, strict=True):
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
            assert print in table.values()


def test_the_operators_that_a_recording_looks_for():
    class Log(upstream.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **(kwargs or {}))

    seen, x = set(), torch.ones(2)
    with Log():
        x[x > 0] = x.double().float()
        x[0].item()
    assert all(isinstance(func, upstream.OpOverload) for func in seen)
    assert {upstream.to_copy, upstream.read_scalar} <= seen and upstream.INDEX_WRITES & seen


def test_the_modules_between_a_method_and_a_function_mode():
    class Caller(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            modules = (frame.f_globals["__name__"] for frame in frames)
            return next(name for name in modules if name not in upstream.FORWARDERS)

    x = torch.ones(2)
    with Caller():
        assert 1 - x == x.sum() == __name__


def test_a_masked_distribution_keeps_its_mask():
    mask = torch.tensor([True, False])
    assert torch.equal(upstream.own_mask(dist.Normal(torch.zeros(2), 1.0).mask(mask)), mask)
    assert upstream.own_mask(dist.Normal(0.0, 1.0).mask(False)) is False


def test_only_an_operator_that_just_calls_others_has_a_composite_kernel():
    aten = torch.ops.aten
    assert upstream.composite_kernel(aten.is_nonzero.default)(torch.ones(())) is True
    assert upstream.composite_kernel(aten.add.Tensor) is None
    assert upstream.composite_kernel(aten.silu_backward.default) is None  # It has both kinds.
