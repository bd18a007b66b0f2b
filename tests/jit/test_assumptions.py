"""A value that Python reads is an assumption: the graph holds to it, and a miss is never wrong."""

import math
import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import pyro_amp
from pyro_amp import AmpTraceELBO, PyroAmpWarning
from tests.helpers import no_guide, values

CONSTRUCTS = {}


def construct(function):
    """Each gives a tensor from a parameter, a row of data and a row of small integers."""
    CONSTRUCTS[function.__name__] = function
    return function


@construct
def assertion(w, x, n):
    assert n.max() <= len(x) and (n > 0).all()
    return w * x


@construct
def longest_sequence(w, x, n):
    return sum((w * x[t]).sin() * (t < n) for t in range(n.max()))


@construct
def branch_on_any(w, x, n):
    return w * x if (n > 3).any() else w + x


@construct
def branch_on_a_float(w, x, n):
    return w * x if (x.mean() * (n.max() - 3.5)).item() > 0 else w + x


@construct
def number_of_groups(w, x, n):
    return torch.zeros(int(n.max()) + 1).index_add(0, n, w * x)


@construct
def boolean_index(w, x, n):
    return (w * x)[n > 1].cumsum(0)


@construct
def assignment_by_mask(w, x, n):
    result = w * x
    result[n > 1] = w[n > 1].exp()
    return result


@construct
def list_indexed_by_a_tensor(w, x, n):
    return [None, w, w * x, w + x, w - x][n[0]]


@construct
def tensor_of_tensors(w, x, n):
    return w[:2] * torch.tensor([x.sum(), w.max().detach()])


@construct
def float_back_into_arithmetic(w, x, n):
    return w * x / (1 + w.abs().max().item() ** 2)


@construct
def float_through_math(w, x, n):
    return w * x * math.sqrt(n.float().mean())


@construct
def distinct_values(w, x, n):
    return torch.stack([(w * x)[n == group].sum() for group in n.unique()])


@construct
def lists_of_sizes(w, x, n):
    return torch.cat([(w * x)[:size] for size in n.tolist()])


@construct
def packed_sequences(w, x, n):
    packed = pack_padded_sequence(torch.outer(x, w), n, batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(packed._replace(data=packed.data.cumsum(0)))[0]


@construct
def cholesky_with_jitter(w, x, n):
    """As GPyTorch does it: try, look at the status, and add to the diagonal."""
    matrix = torch.diag(w.square() + 10 * (3.5 - n.max()))
    factor, status = torch.linalg.cholesky_ex(matrix)
    if torch.any(status):
        factor = torch.linalg.cholesky(matrix + 6 * torch.eye(len(w)))
    return factor @ x


def batches():
    """Two rows of integers that make Python go different ways, and new floats each time."""
    first, second = torch.tensor([3, 2, 1, 1]), torch.tensor([2, 4, 2, 1])
    return [(torch.rand(4) + 0.1, n.clone()) for n in (first, first, second, first, second, second)]


def run(make_model, data, elbo):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    svi = pyro.infer.SVI(make_model(), no_guide, pyro_amp.optim.SGD({"lr": 0.003}), elbo)
    return [svi.step(*batch) for batch in data], values()


def follows_stock(make_model, data, compile="strict"):
    ours = AmpTraceELBO(compile=compile)
    found, expected = run(make_model, data, ours), run(make_model, data, Trace_ELBO())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    return ours.compile_status


def model_of(name):
    def model(x, n):
        mean = CONSTRUCTS[name](pyro.param("w", torch.linspace(0.2, 0.8, 4)), x, n)
        pyro.factor("fit", dist.Normal(mean, 1.0).log_prob(torch.randn(())).sum())

    return model


@pytest.mark.parametrize(
    "tier", ["no_inductor", pytest.param("c_backend", marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("name", CONSTRUCTS)
def test_each_construct_compiles_and_follows_its_values(name, tier, request):
    request.getfixturevalue(tier)
    status = follows_stock(lambda: model_of(name), batches())
    assert status.compiled and status.compilations <= 2


def test_a_float_that_moves_with_the_parameters_cannot_go_through_math(no_inductor):
    def model():
        w = pyro.param("w", torch.tensor(2.0))
        pyro.factor("fit", -w * math.sqrt(w.item()))

    with pytest.warns(PyroAmpWarning, match="changes in every step .*test_assumptions.py"):
        assert not follows_stock(lambda: model, [()] * 5, compile=True).compiled


def test_an_assertion_still_fails(c_backend):
    elbo, model, (x, n) = AmpTraceELBO(compile="strict"), model_of("assertion"), batches()[0]
    for _ in range(2):
        elbo.loss_and_grads(model, no_guide, x, n)
    with pytest.raises(AssertionError):
        elbo.loss_and_grads(model, no_guide, x, n + 5)
    elbo.loss_and_grads(model, no_guide, x, n)
    assert elbo.compile_status.compiled


def test_a_recurrent_network_over_packed_sequences(c_backend):
    def make_model():
        rnn = nn.GRU(1, 3, batch_first=True)

        def model(x, n):
            rows = torch.outer(x, x).unsqueeze(-1)
            packed = pack_padded_sequence(rows, n, batch_first=True, enforce_sorted=False)
            pyro.factor("fit", -(pyro.module("rnn", rnn)(packed)[1] - 1).square().sum())

        return model

    assert follows_stock(make_model, batches()).compilations == 2


def test_many_batch_sizes_all_stay_compiled(no_inductor):
    data = [(torch.rand(rows),) for rows in range(20, 50)] * 2

    def model(x):
        pyro.factor("fit", -(pyro.param("w", torch.tensor(0.1)) - x).square().sum())

    assert follows_stock(lambda: model, data).compilations == 30


def test_a_model_that_misses_all_the_time_ends_up_eager_with_one_warning(no_inductor):
    def model(x):
        kept = x[: int(len(x) * torch.rand(()).mul(5000).floor().long() // 5000)]
        pyro.factor("fit", -(pyro.param("w", torch.tensor(0.1)) - kept).square().sum() / 100)

    with warnings.catch_warnings(record=True, action="always") as caught:
        status = follows_stock(lambda: model, [(torch.rand(5000),)] * 60, compile=True)
    assert [warning.category for warning in caught] == [PyroAmpWarning]
    assert not status.compiled and "keeps changing" in status.reason
    assert status.compilations <= 4
