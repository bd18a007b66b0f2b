"""`row_wise=True`, against a stock torch optimizer for each row."""

import copy
import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.optim.clipped_adam import ClippedAdam

from pyro_amp import SVI, AmpTraceELBO, PyroAmpWarning, optim
from pyro_amp.jit.backends.c import C
from pyro_amp.jit.backends.replay import REPLAY
from pyro_amp.optim.huge_pages import use_huge_pages
from tests.conftest import use_backend
from tests.helpers import OLD_PYRO, no_guide, store

ROWS = 6
KINDS = [
    (torch.optim.Adam, {"lr": 0.1}),
    (torch.optim.Adam, {"lr": 0.1, "amsgrad": True, "weight_decay": 0.1, "betas": (0.0, 0.9)}),
    (torch.optim.AdamW, {"lr": 0.1, "weight_decay": 0.3, "maximize": True}),
    (ClippedAdam, {"lr": 0.1, "clip_norm": 0.7, "weight_decay": 0.1, "lrd": 0.9}),
    (ClippedAdam, {"lr": 0.1, **({} if OLD_PYRO else {"centered_variance": True})}),
    (torch.optim.SGD, {"lr": 0.1}),
    (torch.optim.SGD, {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    (torch.optim.SGD, {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
]


def pull(rows, targets):
    """Rows along the second dimension. The gradient is `value - target` for each pick."""
    table = pyro.param("table", lambda: torch.linspace(-1, 1, 2 * ROWS * 3).view(2, ROWS, 3))
    pyro.factor("pull", -0.5 * (table[:, rows] - targets).square().sum())


def row_by_row(kind, options, batches, limit=None):
    rows = list(torch.linspace(-1, 1, 2 * ROWS * 3).view(2, ROWS, 3).transpose(0, 1).clone())
    optimizers = [kind([row.requires_grad_()], **options) for row in rows]
    for step, (picked, targets) in enumerate(batches):
        for row in rows:
            row.grad = None
        for index, target in zip(picked.tolist(), targets.unbind(1)):
            (0.5 * (rows[index] - target).square().sum()).backward()
        if limit:
            torch.nn.utils.clip_grad_norm_(rows, limit)
        for index in set(picked.tolist()):
            if "lrd" in options:  # The rate follows the run, and not the row.
                optimizers[index].param_groups[0]["lr"] = options["lr"] * options["lrd"] ** step
            optimizers[index].step()
    return torch.stack(rows, 1).detach()


def batches(count=12):
    return [(torch.randint(ROWS - 1, (4,)), torch.randn(2, 4, 3)) for _ in range(count)]


def train(optimizer, steps, compile=False):
    svi = SVI(pull, no_guide, optimizer, AmpTraceELBO(compile=compile and "strict"))
    for batch in steps:
        before = store()["table"].detach().clone() if store() else None
        svi.step(*batch)
        others = [row for row in range(ROWS) if row not in batch[0]]
        assert before is None or store()["table"][:, others].equal(before[:, others])
    return store()["table"].detach()


@settings(max_examples=16)
@given(st.sampled_from(KINDS), st.integers(0, 1000), st.sampled_from([None, 0.5]))
def test_each_row_is_optimized_as_if_alone(kind, seed, limit):
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    steps = batches()
    found = train(optim.AmpOptim(*kind, {"clip_norm": limit}, row_wise=True), steps)
    torch.testing.assert_close(found, row_by_row(*kind, steps, limit))


@pytest.mark.parametrize("kind", KINDS)
def test_the_update_in_a_graph_is_the_same(kind, monkeypatch, device):
    use_backend(monkeypatch, C if device.type == "cpu" else REPLAY)
    steps, in_python, step = batches(), [], optim.row_wise.step
    monkeypatch.setattr(optim.row_wise, "step", lambda o: in_python.append(step(o)))
    found = train(optim.AmpOptim(*kind, {"clip_norm": 2.0}, row_wise=True), steps, compile=True)
    torch.testing.assert_close(found, row_by_row(*kind, steps, 2.0))
    assert len(in_python) == 1


def test_a_scheduler_sets_the_rate_of_all_rows():
    options = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, "milestones": [3]}
    scheduler, steps = optim.MultiStepLR({**options, "gamma": 0.0}, row_wise=True), batches()
    for batch in steps:
        found = train(scheduler, [batch])
        scheduler.step()
    torch.testing.assert_close(found, row_by_row(*KINDS[0], steps[:3]))


@pytest.mark.parametrize("kind", [KINDS[0], KINDS[3], KINDS[6]])
class TestState:
    def test_resumes_bit_for_bit(self, kind, tmp_path):
        steps, first = batches(), optim.AmpOptim(*kind, row_wise=True)
        middle = train(first, steps[:5]).clone()
        first.save(tmp_path / "state.pt")
        expected = train(first, steps[5:]).clone()
        store()["table"].data.copy_(middle)
        (second := optim.AmpOptim(*kind, row_wise=True)).load(tmp_path / "state.pt")
        assert train(second, steps[5:]).equal(expected)

    def test_dense_state_makes_every_row_as_old_as_the_parameter(self, kind):
        whole = [(torch.arange(ROWS), torch.randn(2, ROWS, 3)) for _ in range(4)]
        steps, stock = batches(), pyro.optim.PyroOptim(*kind)
        for batch in whole:
            pyro.infer.SVI(pull, no_guide, stock, pyro.infer.Trace_ELBO()).step(*batch)
        store()["table"].grad = None
        (ours := optim.AmpOptim(*kind, row_wise=True)).set_state(stock.get_state())
        torch.testing.assert_close(train(ours, steps), row_by_row(*kind, whole + steps))

    def test_a_dense_optimizer_takes_it_and_forgets_the_ages(self, kind):
        whole = [(torch.arange(ROWS), torch.randn(2, ROWS, 3)) for _ in range(8)]
        train(first := optim.AmpOptim(*kind, row_wise=True), whole[:4])
        (second := optim.AmpOptim(*kind)).set_state(first.get_state())
        torch.testing.assert_close(train(second, whole[4:]), row_by_row(*kind, whole))
        assert "row_steps" not in second.get_state()["table"]["state"][0]


def test_a_skipped_step_ages_no_row(c_backend):
    steps, adam = batches(), optim.Adam({"lr": 0.1}, row_wise=True)
    bad = steps[0][0], torch.full((2, 4, 3), torch.nan)
    with pyro.validation_enabled(False), pytest.warns(PyroAmpWarning):
        found = train(adam, [*steps[:6], bad, *steps[6:]], compile=True)
    torch.testing.assert_close(found, row_by_row(*KINDS[0], steps))


@pytest.mark.parametrize("kind", [KINDS[1], KINDS[6]])
def test_complex_rows_follow_torch(kind):
    def model(rows):
        table = pyro.param("table", torch.zeros(2, dtype=torch.cfloat))
        pyro.factor("f", -(table[rows].conj() - (3 + 1j)).abs().square().sum())

    found = []
    for optimizer in (pyro.optim.PyroOptim(*kind), optim.AmpOptim(*kind, row_wise=True)):
        pyro.clear_param_store()
        SVI(model, no_guide, optimizer, AmpTraceELBO()).fit(5, (torch.arange(2),), progress=False)
        found.append(store()["table"].detach())
    torch.testing.assert_close(*found)


def test_step_hooks_run():
    adam, calls = optim.Adam({}, row_wise=True), []
    train(adam, batches(1))
    adam.optim_objs[store()["table"]].register_step_post_hook(lambda *_: calls.append(1))
    train(adam, batches(3))
    assert len(calls) == 3


class TestUnderPyrosSVI:
    @staticmethod
    def marked(rows):
        with pyro.plate("rows", 40, subsample=rows):
            loc = pyro.param("loc", torch.ones(40), event_dim=0)
            pyro.sample("x", dist.Normal(loc, 1.0), obs=torch.zeros(len(rows)))

    def test_a_plate_tells_the_rows(self):
        adam = optim.Adam({"lr": 0.1}, row_wise=True)
        svi = pyro.infer.SVI(self.marked, no_guide, adam, pyro.infer.Trace_ELBO())
        for rows in ([0, 1], [2, 2], range(40), [3, 4]):
            svi.step(torch.tensor(rows))
        ages = adam.get_state()["loc"]["state"][0]["row_steps"]
        assert ages.tolist() == [2] * 5 + [1] * 35
        torch.testing.assert_close(store()["loc"][5:].detach(), torch.full((35,), 0.9))

    def test_a_constraint_may_add_a_dimension(self):
        def model(rows):
            start = torch.eye(2).expand(4, 4, 2, 2)
            with pyro.plate("rows", 4, subsample=rows):
                tril = pyro.param("tril", start, dist.constraints.corr_cholesky, event_dim=2)
            pyro.factor("f", tril[..., 1, 0].sum())

        adam = optim.Adam({}, row_wise=True)
        svi = pyro.infer.SVI(model, no_guide, adam, pyro.infer.Trace_ELBO())
        for rows in ([0, 1], [1, 2]):
            svi.step(torch.tensor(rows))
        assert adam.get_state()["tril"]["state"][0]["row_steps"].tolist() == [[1, 2, 1, 0]] * 4

    def test_indexing_cannot_be_seen_and_says_so(self):
        def model(rows):
            pyro.factor("f", pyro.param("loc", torch.ones(40))[rows].sum())

        adam = optim.Adam({}, row_wise=True)
        with pytest.warns(PyroAmpWarning, match="'loc'.*event_dim"):
            pyro.infer.SVI(model, no_guide, adam, pyro.infer.Trace_ELBO()).step(torch.arange(3))


def test_bad_options_name_the_fix():
    with pytest.raises(ValueError, match="needs Adam, AdamW, ClippedAdam or SGD, not RMSprop"):
        optim.RMSprop({}, row_wise=True)
    with pytest.raises(TypeError, match="True or False"):
        optim.Adam({}, row_wise="yes")
    hidden = optim.AmpOptim(lambda p, **_: torch.optim.RMSprop(p), {}, row_wise=True)
    with pytest.raises(ValueError, match="not RMSprop"):
        train(hidden, batches(1))


def test_a_copy_stays_row_wise():
    with warnings.catch_warnings(action="error"):
        assert copy.deepcopy(optim.Adam({}, row_wise=True)).row_wise


def test_huge_pages_keep_addresses_and_values():
    table = torch.randn(2**21)
    address, before = table.data_ptr(), table.clone()
    use_huge_pages([table, table[::2], table[:5], torch.empty(0), 3, None])
    assert table.data_ptr() == address and table.equal(before)
