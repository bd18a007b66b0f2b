"""What runs low, and what does not."""

import threading

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.nn import PyroModule, PyroSample
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from pyro_amp import AmpTraceELBO, PyroAmpWarning, keep_float32
from pyro_amp.precision import devices
from tests.helpers import LOW, assert_matches_stock, loss_and_grads, no_guide, relative_error

BF16 = torch.bfloat16


class Products(TorchDispatchMode):
    """The dtypes that reach the kernels."""

    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(part in func.__name__ for part in ("mm.", "convolution.", "rnn_layer.", "_rnn.")):
            self.dtypes.append(args[0].dtype)
        return func(*args, **(kwargs or {}))


def model_of(net, forward=None, scale=1.0):
    def model(x):
        pyro.module("net", net)
        output = (forward or net)(x)
        assert output.dtype == x.dtype
        with pyro.poutine.scale(scale=scale):
            pyro.sample("y", dist.Normal(output, 1.0).to_event(), obs=torch.ones_like(output))

    return model


def products(model, *args, dtype=BF16, **options):
    with Products() as seen:
        AmpTraceELBO(dtype=dtype, **options).loss(model, no_guide, *args)
    return seen.dtypes


def mlp(*middle):
    return nn.Sequential(nn.Linear(64, 64), *middle, nn.Linear(64, 64))


def _packed(net, x):
    packed = nn.utils.rnn.pack_padded_sequence(x, [len(x)] * x.shape[1])
    return net(packed)[0].data


def _attend(net, x):
    mask = torch.full((len(x), len(x)), -1e9).triu(1)
    output, weights = net(x, x, x, attn_mask=mask)
    dist.Categorical(probs=weights).sample()
    assert torch.distributions.constraints.simplex.check(weights).all()
    return output


LAYERS = {
    "linear": (lambda: nn.Linear(64, 64, bias=False), (4, 32, 64), None),
    "pyro_linear": (lambda: PyroModule[nn.Linear](64, 64), (128, 64), None),
    "inplace": (lambda: mlp(nn.ReLU(inplace=True)), (4, 32, 64), None),
    "conv1d": (lambda: nn.Conv1d(16, 16, 3, padding="same"), (8, 16, 64), None),
    "conv2d": (
        lambda: nn.Conv2d(16, 16, 3, 2, 1, groups=2, padding_mode="reflect"),
        (4, 16, 8, 8),
        None,
    ),
    "unbatched_conv": (lambda: nn.Conv2d(16, 16, 3), (16, 12, 12), None),
    "transposed": (lambda: nn.ConvTranspose2d(16, 8, 3, 2, 1, 1), (4, 16, 8, 8), None),
    "lstm": (lambda: nn.LSTM(8, 64), (4, 16, 8), lambda net, x: net(x)[0]),
    "packed_gru": (lambda: nn.GRU(8, 64), (4, 16, 8), _packed),
    "cell": (lambda: nn.GRUCell(64, 64), (64, 64), None),
    "attention": (lambda: nn.MultiheadAttention(64, 2), (16, 8, 64), _attend),
    "transformer": (lambda: nn.TransformerEncoderLayer(64, 2, 64, dropout=0.0), (16, 8, 64), None),
}


@pytest.mark.parametrize("dtype", LOW)
@pytest.mark.parametrize("name", LAYERS)
def test_big_layers_run_low_and_give_float32(name, dtype, device):
    build, shape, forward = LAYERS[name]
    net, x = build(), torch.randn(shape)
    model = model_of(net, forward and (lambda x: forward(net, x)))
    assert set(products(model, x, dtype=dtype)) == {dtype}
    assert_matches_stock(AmpTraceELBO(dtype=dtype), model, no_guide, x, tolerance=0.03)


def test_all_else_stays_as_it_is():
    x, weight = torch.randn(128, 64), torch.randn(64, 64)
    assert products(model_of(mlp(), lambda x: x @ weight), x) == [torch.float32]
    assert products(model_of(nn.Linear(64, 2)), x.repeat(100, 1)) == [torch.float32]
    assert products(model_of(mlp()), x[:2]) == [torch.float32] * 2
    assert products(model_of(mlp().double()), x.double()) == [torch.float64] * 2
    assert products(model_of(mlp()), x, dtype=torch.float32) == [torch.float32] * 2


@pytest.mark.parametrize("autocast", ["layers", "all"])
def test_keep_float32(autocast):
    x, net = torch.randn(128, 64), mlp(nn.ReLU())

    def partly(x):
        with keep_float32():
            x = net[0](x)
        return net[2](x)

    assert products(model_of(net, partly), x, autocast=autocast) == [torch.float32, BF16]
    assert keep_float32(net[2]) is net[2]
    assert products(model_of(net), x, autocast=autocast) == [BF16, torch.float32]
    assert (
        products(model_of(keep_float32(net), partly), x, autocast=autocast) == [torch.float32] * 2
    )
    with pytest.raises(TypeError, match="with keep_float32"):
        keep_float32(partly)


def test_all_lowers_bare_products_but_no_distribution():
    def model(x):
        mean = x @ pyro.param("weight", torch.eye(8) / 2)
        pyro.sample(
            "x", dist.LowRankMultivariateNormal(mean, x[:8], torch.ones(8)).to_event(1), obs=x
        )

    x = torch.randn(16, 8)
    seen = products(model, x, autocast="all")
    assert seen[0] is BF16 and set(seen[1:]) == {torch.float32}
    assert_matches_stock(
        AmpTraceELBO(dtype=BF16, autocast="all"), model, no_guide, x, tolerance=0.05
    )


def test_a_sampled_weights_prior_runs_in_float32():
    layer, factor, seen = PyroModule[nn.Linear](64, 64), torch.randn(64, 64), []

    def prior(self):
        seen.append(factor @ factor)
        return dist.Normal(seen[-1], 1.0).to_event(2)

    layer.weight = PyroSample(prior)
    guide = pyro.infer.autoguide.AutoNormal(layer)
    with Products() as kernels:
        AmpTraceELBO(dtype=BF16).loss(layer, guide, torch.randn(128, 64))
    assert kernels.dtypes[-2:] == [torch.float32, BF16]
    assert torch.equal(seen[-1], factor @ factor)


def test_only_plain_activations_between_layers_see_low_values():
    seen = []

    class Spy(nn.Module):
        def forward(self, x):
            seen.append(x.dtype)
            return x

    hooked = nn.ReLU()
    hooked.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    narrow = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2), Spy())
    for net in (mlp(Spy()), mlp(hooked), nn.Sequential(*mlp(), nn.ReLU(), Spy()), narrow):
        pyro.clear_param_store()
        assert BF16 in products(model_of(net), torch.randn(128, 64))
    assert seen == [torch.float32] * 4


def stored_bytes(model, x, dtype):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        AmpTraceELBO(dtype=dtype).differentiable_loss(model, no_guide, x)
    return sum(storages.values())


def test_backward_stores_no_more_than_in_float32():
    net, x = (
        mlp(*[m for _ in range(4) for m in (nn.ReLU(), nn.Linear(64, 64))], nn.ReLU()),
        torch.randn(2**15, 64),
    )

    def by_hand(x):
        for module in net:
            x = module(x)
        return x

    exact = stored_bytes(model_of(net), x, torch.float32)
    assert stored_bytes(model_of(net), x, BF16) < 0.75 * exact
    assert stored_bytes(model_of(net, by_hand), x, BF16) <= 1.02 * exact


def test_many_small_calls_store_a_bounded_extra():
    layer, x = nn.Linear(256, 256), torch.randn(32, 256)

    def unrolled(x):
        for _ in range(200):
            x = layer(x).tanh()
        return x

    exact, low = (stored_bytes(model_of(layer, unrolled), x, d) for d in (torch.float32, BF16))
    assert low <= exact + 2**22


@pytest.mark.parametrize("shape", [(128, 64), (4, 32, 64)])
def test_the_backward_for_large_layers_gives_float32s_gradients(shape, device, monkeypatch):
    monkeypatch.setattr("pyro_amp.precision.policy._SPARE_BYTES", 0)
    model, x = model_of(mlp(nn.ReLU(inplace=True))), torch.randn(shape)
    grads = assert_matches_stock(AmpTraceELBO(dtype=BF16), model, no_guide, x, tolerance=0.02)
    assert relative_error(*grads) > 1e-5, "it did not run low"


@pytest.mark.parametrize("dtype", LOW)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_in_the_same_precision(reentrant, dtype):
    net, x = mlp(nn.Tanh()), torch.randn(128, 64, requires_grad=True)
    saving = model_of(net, lambda x: checkpoint(net, x, use_reentrant=reentrant))
    _, expected = loss_and_grads(AmpTraceELBO(dtype=dtype), model_of(net), no_guide, x)
    _, grads = loss_and_grads(AmpTraceELBO(dtype=dtype), saving, no_guide, x)
    assert relative_error(grads, expected) == 0
    loss = AmpTraceELBO(dtype=dtype).differentiable_loss(saving, no_guide, x)
    with Products() as seen:
        loss.backward()
    assert set(seen.dtypes) == {dtype}


def test_a_checkpoint_that_torch_has_rewritten_runs_in_float32(monkeypatch):
    monkeypatch.setattr("pyro_amp._internal._upstream.hasattr", lambda *_: False, raising=False)
    net, x = mlp(nn.Tanh()), torch.randn(128, 64)
    saving = model_of(net, lambda x: checkpoint(net, x, use_reentrant=False))
    with pytest.warns(PyroAmpWarning, match="checkpointed layers run in float32"):
        assert_matches_stock(AmpTraceELBO(dtype=BF16), saving, no_guide, x)


def test_other_threads_and_later_code_are_unaffected():
    net, x, results = mlp(), torch.randn(128, 64), []
    exact = net(x)

    def interrupt(module, args, output):
        raise KeyboardInterrupt

    def model(x):
        thread = threading.Thread(target=lambda: results.append(net(x)))
        thread.start()
        thread.join()
        with net[0].register_forward_pre_hook(lambda module, args: interrupt(module, args, None)):
            net(x)

    with pytest.raises(KeyboardInterrupt):
        AmpTraceELBO(dtype=BF16).loss_and_grads(model, no_guide, x)
    assert torch.equal(results[0], exact) and torch.equal(net(x), exact)
    assert not nn.modules.module._global_forward_pre_hooks
    assert not nn.modules.module._global_forward_hooks
    assert not torch.overrides._get_current_function_mode_stack()


def test_default_dtype_follows_the_device(monkeypatch):
    model, x = model_of(mlp()), torch.randn(128, 64)
    monkeypatch.setattr("pyro_amp.precision.policy.fast_dtype", lambda device: BF16)
    assert products(model, x, dtype=None) == [BF16] * 2
    monkeypatch.setattr("pyro_amp.precision.policy.fast_dtype", lambda device: torch.float32)
    elbo = AmpTraceELBO()
    with Products() as seen:  # A warning would be an error here.
        elbo.loss(model, no_guide, x)
    assert set(seen.dtypes) == {torch.float32}


@pytest.mark.parametrize("major, dtype", [(6, torch.float32), (7, torch.float16), (9, BF16)])
def test_choice_by_gpu_generation(monkeypatch, major, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    assert devices.fast_dtype.__wrapped__(torch.device("cuda")) is dtype


@given(
    widths=st.lists(st.sampled_from([3, 48, 96]), min_size=2, max_size=4),
    activation=st.sampled_from([nn.Tanh, nn.GELU, nn.Softplus, nn.Sigmoid]),
    likelihood=st.sampled_from(["normal", "bernoulli", "poisson", "categorical"]),
    dtype=st.sampled_from(LOW),
    plate_scale=st.sampled_from([1e-6, 1.0, 1e3, 1e6]),
    particles=st.integers(1, 2),
)
def test_generated_models_match_float32(
    widths, activation, likelihood, dtype, plate_scale, particles
):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    layers = [m for a, b in zip(widths, widths[1:]) for m in (nn.Linear(a, b), activation())]
    decoder, encoder = nn.Sequential(*layers[:-1]), nn.Linear(48, widths[0])
    family = {
        "normal": lambda h: dist.Normal(h, 1.0).to_event(1),
        "bernoulli": lambda h: dist.Bernoulli(probs=h.sigmoid()).to_event(1),
        "poisson": lambda h: dist.Poisson(h.exp()).to_event(1),
        "categorical": lambda h: dist.Categorical(probs=h.softmax(-1)),
    }[likelihood]

    def model(x, y):
        pyro.module("decoder", decoder)
        with pyro.plate("rows", len(x)), pyro.poutine.scale(scale=plate_scale):
            z = pyro.sample("z", dist.Normal(torch.zeros(widths[0]), 1.0).to_event(1))
            pyro.sample("y", family(decoder(z)), obs=y)

    def guide(x, y):
        pyro.module("encoder", encoder)
        with pyro.plate("rows", len(x)), pyro.poutine.scale(scale=plate_scale):
            pyro.sample("z", dist.Normal(encoder(x), 0.5).to_event(1))

    data = torch.randn(128, 48), family(torch.randn(128, widths[-1])).sample()
    stock, ours = pyro.infer.Trace_ELBO(particles), AmpTraceELBO(particles, dtype=dtype)
    tolerance = 0.02 if dtype is BF16 else 0.004
    assert_matches_stock(ours, model, guide, *data, stock=stock, tolerance=tolerance)
