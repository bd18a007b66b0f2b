import copy
import gc
import math
import pickle
import weakref

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

from pyro_amp import AmpOptim, PyroAmpWarning, materialize, optim
from tests.helpers import OLD_PYRO, no_guide, store
from tests.zoo import regression, regression_data


def params(*names, grad=1.0):
    leaves = [pyro.param(name, lambda: torch.zeros(2)).unconstrained() for name in names]
    for leaf in leaves:
        leaf.grad = torch.full((2,), grad)
    return leaves


def test_every_public_name_is_there():
    assert set(pyro.optim.__all__) <= set(optim.__all__)
    assert all(hasattr(optim, name) for name in optim.__all__)
    adam = optim.Adam(optim_args={})
    assert isinstance(adam, pyro.optim.PyroOptim) and not hasattr(adam, "step")
    assert adam.pt_optim_constructor is torch.optim.Adam


def test_callables_get_pyros_names():
    seen = []
    (p,) = params("net$$$fc.weight")
    optim.SGD(lambda name: seen.append(name) or {})([p])
    optim.SGD(lambda m, n: seen.append((m, n)) or {}, lambda m, n: seen.append((n, m)) or {})(
        iter([p])
    )
    assert seen == ["net.fc.weight", ("net", "fc.weight"), ("fc.weight", "net")]


def test_changes_through_optim_objs_take_effect(device):
    sgd, (a, b) = optim.SGD({"lr": 1.0, "momentum": 0.5}), params("a", "b")
    sgd([a, b])
    sgd([a, b])
    sgd.optim_objs[a].param_groups[0]["lr"] = 0.0
    sgd.optim_objs[b].state.clear()
    sgd([a, b])
    assert (a[0].item(), b[0].item()) == (-2.5, -3.5)


@pytest.mark.parametrize(
    "move", [torch.Tensor.share_memory_, lambda step: setattr(step, "data", step.clone())]
)
def test_a_step_count_whose_memory_moves_goes_on_counting(move):
    adam, (p,) = optim.Adam({}), params("a")
    for _ in range(3):
        adam([p])
    move(adam.optim_objs[p].state[p]["step"])
    for _ in range(3):
        adam([p])
    assert adam.get_state()["a"]["state"][0]["step"] == 6


def test_an_unknown_class_is_stepped_tensor_by_tensor():
    class Normalised(torch.optim.SGD):
        def step(self):
            members = self.param_groups[0]["params"]
            for param in members:
                param.data -= param.grad / sum(p.grad.abs().sum() for p in members)

    a, b = params("a", "b")
    AmpOptim(Normalised, {})([a, b])
    assert a.tolist() == b.tolist() == [-0.5, -0.5]


def test_a_gradient_laid_out_unlike_its_parameter():
    sgd, p = optim.SGD({"lr": 1.0}), torch.zeros(2, 3, requires_grad=True)
    slope = torch.arange(6.0).view(2, 3)
    for grad in (slope, slope.T.contiguous().T, torch.ones(()).expand(2, 3), slope.to_sparse()):
        p.grad = grad
        sgd([p])
    assert torch.equal(p, -3 * slope - 1)


class TestSkipping:
    def test_warns_once_naming_the_parameters(self, device):
        adam, leaves = optim.Adam({}), params("good") + params("bad", grad=math.inf)
        with pytest.warns(PyroAmpWarning, match="in 'bad'") as caught:
            adam(leaves)
            adam(leaves)
        assert len(caught) == 1 and adam.skipped_steps == 2 and not leaves[0].any()

    @pytest.mark.filterwarnings("ignore:Skipped an update")
    def test_raises_after_a_run_and_can_go_on(self):
        def model(root):
            pyro.factor("f", (pyro.param("p", torch.zeros(())) + root).sqrt())

        svi = SVI(model, no_guide, optim.SGD({"lr": 1.0}, max_consecutive_skips=2), Trace_ELBO())
        svi.step(0.0)
        with pytest.raises(FloatingPointError, match="2 steps in a row.*'p'"):
            svi.step(0.0)
        svi.step(1.0)
        assert pyro.param("p").item() == 0.5

    def test_a_wrong_layout_moves_nothing(self):
        a, b = params("a", "b")
        b.grad = b.grad.to_sparse()
        with pytest.raises(ValueError, match="'b'.*SparseAdam"):
            optim.Adam({})([a, b])
        assert not a.any()


@pytest.mark.filterwarnings("ignore:Skipped an update")
class TestGradScaler:
    @staticmethod
    def step(sgd, scaler, leaves, loss):
        for leaf in leaves:
            leaf.grad = None
        scaler.scale(loss()).backward()
        sgd(leaves, grad_scaler=scaler)
        scaler.update()

    @pytest.mark.parametrize("scale", [1024.0, 2.0**-10])
    def test_unscales_then_clips(self, scale, device):
        sgd = optim.SGD({"lr": 1.0}, {"clip_value": 2.0})
        scaler = torch.amp.GradScaler(device.type, init_scale=scale)
        table = nn.Embedding(3, 1, sparse=True, _weight=torch.zeros(3, 1))
        a, unused = params("a", "unused")
        loss = lambda: a[0] + 5 * a[1] + 1.5 * table(torch.tensor([0, 0, 1])).sum()  # noqa: E731
        self.step(sgd, scaler, [a, unused, table.weight], loss)
        assert a.tolist() == [-1, -2] and table.weight.flatten().tolist() == [-2, -1.5, 0]

    def test_an_overflow_on_unscaling_is_caught(self):
        sgd, (a,) = optim.SGD({"lr": 1.0}), params("a")
        self.step(sgd, torch.amp.GradScaler("cpu", 2.0**-20), [a], lambda: (a * 1e30 * 1e10).sum())
        assert sgd.step_was_skipped and not a.any()

    def test_the_search_for_a_scale_does_not_raise_but_nan_does(self):
        sgd, (a, b) = optim.SGD({"lr": 1e-8}, max_consecutive_skips=3), params("a", "b")
        scaler = torch.amp.GradScaler("cpu")
        while not a.any():
            assert not b.any()
            self.step(sgd, scaler, [a, b], lambda: a.half().float().sum() * 1e8 + b.sum())
        assert sgd.skipped_steps == 27 and a[0].item() == pytest.approx(-1, rel=1e-3)
        with pytest.raises(FloatingPointError):
            for _ in range(166):
                self.step(sgd, scaler, [a], lambda: a.sum() * math.nan)
        assert scaler.get_scale() > 0 and a.isfinite().all()

    def test_no_gradients_and_a_disabled_scaler(self):
        sgd, (a, b) = optim.SGD({"lr": 1.0}), params("a", "b")
        self.step(sgd, torch.amp.GradScaler("cpu"), [a], b.sum)
        self.step(sgd, torch.amp.GradScaler("cpu", enabled=False), [a], a.sum)
        assert a.tolist() == [-1, -1] and sgd.skipped_steps == 0


class TestClipping:
    @pytest.mark.parametrize(
        "clip_args", [{"clip_norm": 1.0}, {"clip_norm": 3.0, "clip_value": 0.7}]
    )
    def test_per_tensor_is_pyros(self, clip_args, device):
        results = []
        for library in (pyro.optim, optim):
            pyro.clear_param_store()
            leaves = params("a", grad=0.1) + params("b", grad=4.0)
            library.SGD({"lr": 1.0}, clip_args)(leaves)
            results.append(torch.cat(leaves))
        torch.testing.assert_close(*results)

    @pytest.mark.parametrize("size", [0.01, 1.0, 1e25])
    def test_global_norm(self, size, device):
        leaves = params("a", grad=3 * size) + params("b", grad=4 * size) + params("none")
        leaves[2].grad = None
        optim.SGD({"lr": 1.0}, {"clip_global_norm": 1.0})(leaves)
        expected = -torch.tensor([3.0, 3, 4, 4, 0, 0]) * min(size, 50**-0.5)
        torch.testing.assert_close(torch.cat(leaves), expected)


@pytest.mark.parametrize(
    "make, error, message",
    [
        (lambda: optim.Adam({"learning_rate": 1}), ValueError, "no option 'learning_rate'"),
        (lambda: optim.Adam({}, {"clip_nrom": 1}), ValueError, "Did you mean 'clip_norm'"),
        (lambda: optim.Adam({}, {"clip_value": -1}), ValueError, "at least 0"),
        (lambda: optim.Adam(0.1), TypeError, "must be a dict"),
        (
            lambda: optim.Adam(lambda name: {"betaz": 1} if name == "b" else {}),
            ValueError,
            "'betas'",
        ),
        (lambda: optim.Adam(lambda name: None), TypeError, "must return a dict"),
        (lambda: optim.StepLR({"step_size": 1}), ValueError, "'optimizer'"),
        (
            lambda: optim.StepLR({"optimizer": optim.Adam, "optim_args": {}}),
            TypeError,
            "torch class",
        ),
    ],
)
def test_bad_arguments_move_nothing(make, error, message):
    a, b = params("a", "b")
    with pytest.raises(error, match=message):
        make()([a, b])
    assert not a.any()


def test_hooks_see_each_parameter_once_in_name_order_before_its_update():
    sgd, seen = optim.SGD({"lr": 1.0}), []
    sgd(params("z", "y"))
    handle = sgd.register_param_hook(lambda name, p: seen.append((name, p[0].item())))
    sgd(set(params("c", "z", "a", "b")))
    sgd(params("a"))
    handle.remove()
    sgd(params("late"))
    assert seen == [("y", -1), ("z", -1), ("a", 0), ("b", 0), ("c", 0)]


def test_materialize_creates_leaves_without_a_step():
    guide = AutoNormal(regression)
    found = materialize(regression, guide, regression_data())
    assert list(found) == sorted(store()) and len(found) == 4
    assert set(found.values()) == set(guide.parameters())
    assert all(p.is_leaf and p.grad is None for p in found.values())
    with pytest.raises(TypeError, match=r"\(x,\)"):
        materialize(regression, guide, torch.ones(2))


class TestState:
    def test_load_then_save_loses_nothing_and_pyro_reads_it(self, tmp_path):
        first, second = optim.Adam({"lr": np.float64(0.5)}), optim.Adam({})
        first(params("a"))
        first.save(tmp_path / "first")
        second.load(tmp_path / "first")
        second.save(tmp_path / "second")
        stock = pyro.optim.Adam({})
        stock.load(tmp_path / "second")
        stock(params("a"))
        assert stock.get_state()["a"]["state"][0]["step"] == 2
        assert pyro.param("a")[0].item() == pytest.approx(-1)

    @pytest.mark.parametrize("saved_options", [{}, {"centered_variance": False}])
    def test_clipped_adam_resumes_from_either_pyro_version(self, saved_options):
        stock, ours = pyro.optim.ClippedAdam({"lr": 0.1}), optim.ClippedAdam({})
        a, b = params("a", "b")
        stock([a])
        state = copy.deepcopy(stock.get_state()["a"])
        state["param_groups"][0].pop("centered_variance", None)
        state["param_groups"][0].update(saved_options)
        b.data.copy_(a)
        ours.set_state({"b": state})
        params("a", "b", grad=-3.0)
        stock([a])
        ours([b])
        torch.testing.assert_close(b, a)

    @pytest.mark.skipif(not OLD_PYRO, reason="Pyro 1.9.2 has the option")
    def test_centered_variance_is_refused_where_pyro_would_ignore_it(self):
        ours = optim.ClippedAdam({})
        ours(params("a"))
        state = ours.get_state()
        state["a"]["param_groups"][0]["centered_variance"] = True
        with pytest.raises(ValueError, match="Upgrade to Pyro"):
            ours.set_state(state)
        assert "centered_variance" not in ours.get_state()["a"]["param_groups"][0]

    def test_loaded_state_reaches_a_tensor_that_is_replaced_afterwards(self):
        adam = optim.Adam({})
        adam(params("a"))
        adam.set_state(adam.get_state())
        pyro.get_param_store()["a"] = torch.ones(2)
        adam(params("a"))
        assert adam.get_state()["a"]["state"][0]["step"] == 2

    def test_unsafe_foreign_and_misfitting_files(self, tmp_path):
        adam, sgd = optim.Adam({}), optim.SGD({"momentum": 0.5})
        adam(params("a"))
        sgd(params("a"))
        wide = adam.get_state()
        wide["a"]["state"][0]["exp_avg"] = torch.zeros(3)
        files = {
            "safe": nn.ReLU(),
            "not optimizer": {"a": 1},
            "Adam": sgd.get_state(),
            "shape": wide,
        }
        for message, content in files.items():
            torch.save(content, tmp_path / "state")
            with pytest.raises(ValueError, match=f"state.*{message}"):
                adam.load(tmp_path / "state")
        assert adam.get_state()["a"]["state"][0]["exp_avg"].tolist() == pytest.approx([0.1, 0.1])

    def test_a_failed_save_keeps_the_old_file(self, tmp_path, monkeypatch):
        def fail(value, file):
            file.write(b"half")
            raise OSError("disk full")

        (path := tmp_path / "state").write_text("old")
        monkeypatch.setattr(torch, "save", fail)
        with pytest.raises(OSError):
            optim.Adam({}).save(path)
        assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]

    def test_dead_parameters_are_let_go_and_returning_ones_keep_their_state(self):
        adam, kept = optim.Adam({}), nn.Parameter(torch.zeros(2))
        pyro.param("kept", kept)
        adam(params("dead", "kept"))
        dead = weakref.ref(store()["dead"])
        pyro.clear_param_store()
        adam(params("other"))
        gc.collect()
        assert dead() is None
        pyro.param("kept", kept)
        adam(params("kept"))
        assert adam.get_state()["kept"]["state"][0]["step"] == 2

    def test_a_scheduler_keeps_its_dict_and_misses_no_step_after_loading(self):
        options = {"optimizer": torch.optim.SGD, "optim_args": {"lr": 1.0}, "gamma": 0.5}
        schedule = optim.ExponentialLR(options)
        assert len(options) == 3 and isinstance(schedule, pyro.optim.PyroLRScheduler)
        schedule(params("a"))
        resumed = pickle.loads(pickle.dumps(schedule))
        resumed.step()
        resumed(params("a"))
        assert pyro.param("a")[0] == -1.5


def test_a_parameter_frozen_mid_run_stops():
    def model():
        pyro.sample(
            "y",
            dist.Normal(pyro.param("a", torch.zeros(())) + pyro.param("b", torch.zeros(())), 1.0),
            obs=torch.ones(()),
        )

    svi = SVI(model, no_guide, optim.Adam({"lr": 0.1}), Trace_ELBO())
    svi.step()
    store()["a"].requires_grad_(False)
    svi.step()
    assert store()["a"].item() == pytest.approx(0.1) and store()["b"] > 0.15
