import copy
import threading
import weakref

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal, AutoNormalMessenger
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn
from torch.distributions import constraints
from torch.func import grad, jacrev, vmap
from torch.nn.utils import parametrize

from pyro_amp import SVI, AmpTraceELBO, functional_call, materialize, override_params
from pyro_amp.optim import SGD
from tests.helpers import no_guide, store
from tests.zoo import regression, regression_data


class Plain(nn.Module):
    def __init__(self, children=()):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2))
        self.register_buffer("shift", torch.randn(2))
        for index, child in enumerate(children):
            setattr(self, f"child{index}", child)
        self.count = len(children)

    def forward(self, x):
        x = (x * self.weight + self.shift).tanh()
        for index in range(self.count):
            x = getattr(self, f"child{index}")(x)
        return x


class Scaled(Plain, PyroModule):
    def __init__(self, children=()):
        super().__init__(children)
        self.scale = PyroParam(torch.rand(2) + 0.5, constraints.positive)

    def forward(self, x):
        return super().forward(x) * self.scale


def build(shape, under_plain=False):
    is_pyro, children = shape[0] and not under_plain, shape[1]
    return (Scaled if is_pyro else Plain)([build(child, not is_pyro) for child in children])


def footprint(module):
    """The identity of everything that a call could leave changed."""
    parts = [
        (
            type(m),
            id(vars(m)),
            sorted(vars(m)),
            [id(t) for t in (*m._parameters.values(), *m._buffers.values())],
        )
        for m in module.modules()
    ]
    contents = [t.tolist() for t in module.state_dict().values()]
    return parts, contents, {k: id(v) for k, v in store().items()}, type(pyro.get_param_store())


trees = st.recursive(
    st.tuples(st.booleans(), st.just(())),
    lambda inner: st.tuples(st.booleans(), st.lists(inner, max_size=2)),
    max_leaves=4,
)


@given(trees, st.booleans(), st.booleans(), st.booleans(), st.booleans(), st.data())
def test_equals_a_copy_that_holds_the_values(shape, has_run, local, tied, fails, data):
    pyro.clear_param_store()
    with pyro.settings.context(module_local_params=local):
        module, x = build(shape), torch.randn(2)
        plain = [m for m in module.modules() if type(m) is Plain]
        if tied and len(plain) > 1:
            plain[-1].weight = plain[0].weight
        twin = copy.deepcopy(module)
        held = {**dict(twin.named_parameters()), **dict(twin.named_buffers())}
        raw = {
            key: torch.randn(2, requires_grad=True)
            for key in data.draw(st.sets(st.sampled_from(list(held))))
        }
        params = {}
        for key, value in sorted(raw.items()):
            held[key].data, held[key].requires_grad = value.detach().clone(), True
            if key.endswith("_unconstrained") and data.draw(st.booleans()):
                key, value = key.removesuffix("_unconstrained"), value.exp()
            params[key] = value
        with pyro.get_param_store().scope():
            expected = twin(x)
        if has_run:
            module(x)
        before, given_params = footprint(module), dict(params)
        if fails:
            with pytest.raises(RuntimeError):
                functional_call(module, params, torch.ones(3))
        actual = functional_call(module, params, (x,))
        torch.testing.assert_close(actual, expected)
        (actual.sum() + expected.sum()).backward()
        own = dict(module.named_parameters())
        for key, value in raw.items():
            torch.testing.assert_close(value.grad, held[key].grad)
            assert key not in own or own[key].grad is None
        assert footprint(module) == before
        assert all(params[key] is value and not vars(value) for key, value in given_params.items())


@pytest.mark.parametrize("local", [False, True])
def test_torch_func_transforms(local, device):
    with pyro.settings.context(module_local_params=local):
        module, x = Scaled([Plain()]), torch.randn(2)
        base = (module(x) / module.scale).detach()
        call = lambda scale: functional_call(module, {"scale": scale}, x)  # noqa: E731
        scales = torch.rand(5, 2) + 1
        torch.testing.assert_close(vmap(call)(scales), base * scales)
        torch.testing.assert_close(jacrev(call)(scales[0]), base.diag())
        raw = lambda p: functional_call(module, p, x).sum()  # noqa: E731
        grads = vmap(grad(raw))({"scale_unconstrained": scales, "child0.weight": scales * 0})
        torch.testing.assert_close(
            grads["scale_unconstrained"], module.child0.shift.tanh() * scales.exp()
        )


def test_nesting():
    module, x = Scaled(), torch.randn(2)
    one, two = torch.ones(2), torch.full((2,), 2.0)
    with override_params(module, {"scale": one, "weight": 0 * one}):
        inner = functional_call(module, {"scale": two}, x)
        outer = module(x)
    torch.testing.assert_close((outer, inner), (module.shift.tanh(), 2 * module.shift.tanh()))


def test_sampled_and_declared_attributes():
    class Declared(PyroModule):
        @PyroSample
        def noise(self):
            return dist.Normal(0.0, 1.0)

        @PyroParam(constraint=constraints.positive)
        def gain(self):
            return torch.ones(())

        def forward(self):
            return self.noise * self.gain

    module = Declared()
    assert functional_call(module, {"noise": torch.tensor(2.0), "gain": torch.tensor(3.0)}) == 6
    assert module() != module() and module.gain == 1


@pytest.mark.parametrize("local", [False, True])
def test_subsampled_parameters_stay_subsampled(local):
    def model(rows):
        with pyro.plate("rows", 5, subsample=rows):
            pyro.sample("z", dist.Normal(0.0, 1.0))

    with pyro.settings.context(module_local_params=local):
        guide = AutoNormal(model, create_plates=lambda rows: pyro.plate("rows", 5, subsample=rows))
        materialize(model, guide, (rows := torch.tensor([4, 1]),))
        for target, key in ((guide, "locs.z"), (lambda rows: guide(rows), "AutoNormal.locs.z")):
            trace = poutine.trace(functional_call).get_trace(target, {key: torch.arange(5.0)}, rows)
            assert trace.nodes["z_unconstrained"]["fn"].mean.tolist() == [4, 1]


@pytest.mark.parametrize("kind", [AutoNormal, AutoMultivariateNormal, AutoNormalMessenger])
def test_autoguides_and_elbo_modules(kind):
    data, guide = regression_data(), kind(regression)
    module = AmpTraceELBO()(regression, guide)
    with pytest.raises(ValueError, match="materialize"):
        functional_call(module, {}, data)
    materialize(regression, guide, data)
    moved = {name: p.detach() + 0.3 for name, p in guide.named_parameters()}
    with override_params(guide, moved, strict=True):
        median = guide.median(*data)["noise"]
    pyro.set_rng_seed(1)
    loss = functional_call(module, {f"guide.{name}": p for name, p in moved.items()}, data)
    guide.load_state_dict(moved)
    pyro.set_rng_seed(1)
    assert loss.item() == pytest.approx(Trace_ELBO().loss(regression, guide, *data))
    assert median == guide.median(*data)["noise"]


class TestFunctions:
    @staticmethod
    def make():
        first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        nn.init.ones_(first.weight), nn.init.ones_(second.weight)

        def model():
            pyro.module("first", first), pyro.module("second", second)
            with poutine.block():
                scale = pyro.param("scale", torch.ones(()), constraints.positive)
            return second(first(torch.ones(1)) + 1)[0] * scale

        return model

    @pytest.mark.parametrize("has_run", [False, True])
    def test_store_names(self, has_run):
        model = self.make()
        if has_run:
            model()
        before = store()
        params = {"first$$$weight": torch.tensor([[2.0]]), "scale": torch.tensor(5.0)}
        assert functional_call(model, params) == 15
        grads = grad(lambda p: functional_call(model, p))(params)
        assert (grads["first$$$weight"], grads["scale"]) == (5, 3)
        assert functional_call(model, {"scale_unconstrained": torch.zeros(())}) == 2
        with pytest.raises(KeyError, match="nearest.*'scale'"):
            functional_call(model, {"sclae": torch.ones(())})
        with pytest.raises(KeyError, match="strict.*second"):
            functional_call(model, params, strict=True)
        for key in params:
            with pytest.raises(ValueError, match="shape"):
                functional_call(model, {key: torch.ones(3)})
        assert store() == before and model() == 2

    def test_unconstrained_values_under_constrained_names_are_refused(self):
        model = self.make()
        model()
        with pytest.raises(ValueError, match="scale_unconstrained"):
            grad(lambda p: functional_call(model, p))(store())


def test_svi_trains_through_and_beside_an_override():
    module = Scaled([Plain()])

    def model():
        doubled = 2 * pyro.param("half", torch.ones(2))
        pyro.factor("f", functional_call(module, {"scale": doubled}, torch.ones(2)).sum())

    before = module.scale.detach().clone(), module.child0.weight.detach().clone()
    SVI(model, no_guide, SGD({"lr": 1.0}), AmpTraceELBO()).step()
    assert (pyro.param("half") != 1).all() and torch.equal(module.scale, before[0])
    assert (module.child0.weight != before[1]).all() and "child0$$$weight" in store()


@pytest.mark.parametrize("kind", [nn.LSTM, PyroModule[nn.GRU]])
def test_recurrent_layers(kind, device):
    module, other, x = kind(2, 3), kind(2, 3), torch.randn(4, 1, 2)
    with pyro.get_param_store().scope():
        expected = other(x)[0]
    before = module(x)[0]
    torch.testing.assert_close(
        functional_call(module, dict(other.named_parameters()), x)[0], expected
    )
    assert torch.equal(module(x)[0], before)


def test_parametrizations_take_either_value():
    layer = parametrize.register_parametrization(
        nn.Linear(1, 1, bias=False), "weight", nn.Softplus()
    )
    kind, x, value = type(layer), torch.ones(1), torch.tensor([[-1.0]])
    original = {"parametrizations.weight.original": value}
    assert functional_call(layer, {"weight": value}, x, strict=True) == -1
    assert functional_call(layer, original, x, strict=True) == nn.Softplus()(value)
    with pytest.raises(ValueError, match="only one"):
        functional_call(layer, {"weight": value, **original}, x)
    assert type(layer) is kind


def test_shared_submodules_and_running_statistics():
    norm = nn.BatchNorm1d(2)
    module, x = nn.Sequential(norm, norm), torch.randn(9, 2) + 5
    mean = torch.zeros(2)
    output = functional_call(module, {"1.weight": torch.zeros(2), "0.running_mean": mean}, x)
    assert not output.any() and mean.all()
    assert not norm.running_mean.any() and norm.num_batches_tracked == 0


def test_errors():
    module, x = Scaled([Plain(), Plain()]), torch.ones(2)
    module.child1.weight = module.child0.weight
    before = footprint(module)
    for params, error, message in [
        ({"child0.wieght": x}, KeyError, "nearest names are 'child0.weight'"),
        ({"scale": torch.ones(3)}, ValueError, r"shape \(3,\)"),
        ({"weight": 1.0}, TypeError, "must be a tensor"),
        ({"child0.weight": x, "child1.weight": 2 * x}, ValueError, "different values"),
        ({"scale": x, "scale_unconstrained": x}, ValueError, "different values"),
    ]:
        with pytest.raises(error, match=message):
            functional_call(module, params, x)
    with pytest.raises(KeyError, match="strict.*'shift'"):
        functional_call(module, dict(module.named_parameters()), x, strict=True)
    assert footprint(module) == before


def test_threads_may_override_different_modules_but_not_one():
    mine, theirs, outcomes = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False), []

    def work():
        outcomes.append(functional_call(theirs, {"weight": torch.ones(1, 1)}, torch.ones(1)).item())
        with pytest.raises(RuntimeError, match="Another thread"):
            functional_call(mine, {"weight": torch.ones(1, 1)}, torch.ones(1))
        outcomes.append("refused")

    with override_params(mine, {"weight": torch.zeros(1, 1)}):
        (thread := threading.Thread(target=work)).start()
        thread.join()
        assert mine(torch.ones(1)) == 0
    assert outcomes == [1, "refused"]


class Counting(nn.Module):
    """Writes to one buffer in place, rebinds another, and fills an empty one."""

    def __init__(self):
        super().__init__()
        for name, value in {
            "calls": torch.zeros(()),
            "last": torch.zeros(2),
            "cache": None,
        }.items():
            self.register_buffer(name, value)

    def forward(self, x):
        self.calls += 1
        self.last = self.cache = x.detach()
        return x * self.calls


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        Counting,
        PyroModule[Counting],
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)),
        lambda: nn.utils.spectral_norm(nn.Linear(2, 2)),
    ],
)
def test_no_buffer_is_left_changed(make, training, as_function):
    module, x = nn.Sequential(nn.Linear(2, 2), make()).train(training), torch.randn(2)
    twin, before, bias = copy.deepcopy(module), footprint(module), torch.zeros(2)
    twin[0].bias.data = bias
    if as_function:
        found = functional_call(lambda: pyro.module("net", module)(x), {"net$$$0.bias": bias})
    else:
        found = functional_call(module, {"0.bias": bias}, x)
    torch.testing.assert_close(found, twin(x))
    assert footprint(module) == before


def test_tied_buffers_stay_tied_and_hidden_modules_are_protected_too():
    pair = nn.Sequential(Counting(), Counting())
    pair[1].calls = pair[0].calls
    hidden = weakref.ref(pair)
    for target in (pair, lambda x: hidden()(x)):
        assert functional_call(target, {}, torch.ones(2)).tolist() == [2, 2]
        assert pair[0].calls == 0


def test_each_thread_keeps_or_forgets_its_own_parameters():
    inside, go_on = threading.Event(), threading.Event()

    def slow():
        pyro.param("forgotten", torch.ones(()))
        inside.set()
        go_on.wait(20)

    pyro.param("moved", torch.zeros(())), pyro.param("deleted", torch.zeros(()))
    (thread := threading.Thread(target=functional_call, args=(slow, {}))).start()
    inside.wait(20)
    pyro.param("made", torch.ones(()))
    pyro.get_param_store()["moved"] = torch.ones(())
    del pyro.get_param_store()["deleted"]
    functional_call(lambda: pyro.param("passing", torch.ones(())), {})
    during = set(store())
    go_on.set()
    thread.join()
    assert during == set(store()) == {"made", "moved"} and pyro.param("moved") == 1


def test_another_thread_is_not_given_the_overrides_of_a_call():
    module, errors = nn.Linear(1, 1), []

    def plain_call():
        with pytest.raises(RuntimeError, match="Another thread") as error:
            module(torch.ones(1))
        errors.append(error)

    def meanwhile(*_):
        hook.remove()
        (thread := threading.Thread(target=plain_call)).start()
        thread.join()

    hook = module.register_forward_hook(meanwhile)
    functional_call(module, {"bias": torch.zeros(1)}, torch.ones(1))
    assert errors and "forward" not in vars(module)
