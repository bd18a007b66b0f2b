"""The real models, with and without the one line. `make test-cell2location` has what they need."""

import copy

import pytest

scvi = pytest.importorskip("scvi")

import numpy as np  # noqa: E402
import pyro  # noqa: E402
import torch  # noqa: E402
from lightning.pytorch.callbacks import LambdaCallback  # noqa: E402
from scvi.train import LowLevelPyroTrainingPlan, PyroTrainingPlan  # noqa: E402

from benchmarks import cell2location_workload as workload  # noqa: E402
from pyro_amp import AmpTraceELBO, PyroAmpWarning  # noqa: E402
from pyro_amp.optim import Adam  # noqa: E402
from pyro_amp.scvi import accelerate  # noqa: E402
from tests.helpers import run_python, values  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore", "error::pyro_amp.PyroAmpWarning")
SIZES = {"spots": 30, "genes": 40, "types": 3}


def spatial(**options):
    return workload.build_model(**SIZES, **options)


def reference():
    return workload.build_reference(cells=50, genes=40, types=3)


def lda():
    data = workload.simulate(**SIZES, sparse=True)[0]
    scvi.model.AmortizedLDA.setup_anndata(data)
    return scvi.model.AmortizedLDA(data, n_topics=3, n_hidden=8)


@pytest.fixture(autouse=True)
def quietly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)


def trained(build, wrap, options=dict, calls=1):
    pyro.clear_param_store()
    scvi.settings.seed = 0
    model = wrap(build())
    for _ in range(calls):
        model.train(**{"max_epochs": 6, "lr": 0.02, **options()})
    # A bias before batch norm has no gradient but rounding, which Adam turns into whole steps.
    return model, {name: value for name, value in values().items() if "Layer 0.0.bias" not in name}


def assert_trains_as_stock(build, options=dict, calls=1):
    stock, expected = trained(build, lambda model: model, options, calls)
    ours, found = trained(build, accelerate, options, calls)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-3)
    assert ours.history.keys() == stock.history.keys()
    history, stock_history = ours.history["elbo_train"], stock.history["elbo_train"]
    assert history.index.equals(stock_history.index) and history.index.name == "epoch"
    np.testing.assert_allclose(history.astype(float), stock_history.astype(float), rtol=1e-4)
    assert np.array_equal(ours.train_indices, stock.train_indices)
    assert ours.is_trained and not ours.module.training
    return ours


@pytest.mark.parametrize(
    "build, options",
    [
        (spatial, dict),
        (lambda: spatial(sparse=True), lambda: {"batch_size": 20, "scale_elbo": 0.5}),
        (reference, lambda: {"batch_size": 20, "train_size": 0.8, "enable_progress_bar": False}),
    ],
)
def test_training_follows_the_stock_run_without_lightning(build, options):
    assert assert_trains_as_stock(build, options).trainer.global_step == 0


@pytest.mark.parametrize("first", [255, 256, 40_000])
def test_counts_of_any_size_reach_a_messenger_guide_unchanged(first, monkeypatch):
    def build():
        model = spatial(amortised=True)
        model.adata.X.clip(max=255, out=model.adata.X)[0, 0] = first
        return model

    def train(wrap):
        model, found = trained(build, wrap, lambda: {"batch_size": 15, "max_epochs": 3, "lr": 1e-3})
        return model.history["elbo_train"].astype(float), found

    # In the encoder, Adam turns rounding into whole steps, so only the losses can equal stock's.
    history, found = train(accelerate)
    np.testing.assert_allclose(history, train(lambda model: model)[0], rtol=1e-3)
    monkeypatch.setattr("pyro_amp.scvi.epochs.MOST_RESIDENT_BYTES", 0)
    torch.testing.assert_close(found, train(accelerate)[1], rtol=0, atol=0)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_full_batch_is_made_anew_in_each_step(in_place):
    def build():
        def noisy_arguments(batch):
            (counts, *rest), kwargs = arguments(batch)
            noise = torch.rand(counts.shape).round()
            return (counts.add_(noise) if in_place else counts + noise, *rest), kwargs

        model = spatial()
        arguments = model.module._get_fn_args_from_batch
        members = {"_get_fn_args_from_batch": staticmethod(noisy_arguments)}
        model.module.__class__ = type("Noisy", (type(model.module),), members)
        return model

    assert_trains_as_stock(build)


def test_training_learns_where_gradients_were_off():
    expected = trained(spatial, accelerate)[1]
    with torch.no_grad():
        torch.testing.assert_close(trained(spatial, accelerate)[1], expected)


def test_a_second_call_goes_on_and_big_data_are_loaded_by_the_batch(monkeypatch):
    monkeypatch.setattr("pyro_amp.scvi.epochs.MOST_RESIDENT_BYTES", 0)
    model = assert_trains_as_stock(reference, lambda: {"batch_size": 25}, calls=2)
    assert len(model.history["elbo_train"]) == 12


def test_callbacks_run_around_the_compiled_step():
    seen = []

    def note(trainer, plan):
        seen.append(getattr(plan.loss_fn, "compile_status", None))

    assert_trains_as_stock(
        reference, lambda: {"callbacks": [LambdaCallback(on_train_epoch_end=note)]}
    )
    assert seen[:6] == [None] * 6 and [status.compiled for status in seen[9:]] == [True] * 3


@pytest.mark.parametrize(
    "warm_up", [{"n_epochs_kl_warmup": 4}, {"n_epochs_kl_warmup": None, "n_steps_kl_warmup": 7}]
)
def test_amortized_lda_with_a_kl_warm_up(warm_up):
    options = {"batch_size": 15, "train_size": 1}
    model = assert_trains_as_stock(lda, lambda: {**options, "plan_kwargs": dict(warm_up)})
    assert model.get_latent_representation(n_samples=10).shape == (30, 3)


@pytest.mark.parametrize("wrap", [accelerate, lambda model: model])
def test_a_hand_built_plan_is_used(wrap):
    expected = trained(reference, lambda model: model)[1]
    scvi.settings.seed = 0
    model, optim = wrap(reference()), Adam({"lr": 0.02})
    plan = PyroTrainingPlan(model.module, loss_fn=AmpTraceELBO(compile="strict"), optim=optim)
    model.train(max_epochs=6, training_plan=plan)
    torch.testing.assert_close(values(), expected, atol=2e-3, rtol=1e-3)
    assert plan.loss_fn.compile_status.compiled and optim.get_state().keys() == expected.keys()


class OwnELBO(pyro.infer.Trace_ELBO):
    pass


def test_what_cannot_be_honoured_takes_the_stock_path():
    with pytest.warns(PyroAmpWarning, match="own path.*OwnELBO"):
        assert_trains_as_stock(reference, lambda: {"plan_kwargs": {"loss_fn": OwnELBO()}})
    model = trained(reference, accelerate)[0]
    with pytest.warns(PyroAmpWarning, match="own path.*LowLevelPyroTrainingPlan"):
        model.train(max_epochs=1, training_plan=LowLevelPyroTrainingPlan(model.module))
    with pytest.warns(PyroAmpWarning, match="own path.*'model'"):
        assert model.sample_posterior(num_samples=2, model=model.module.model)["post_sample_means"]
    with pytest.raises(TypeError, match="Pyro model of scvi-tools"):
        accelerate(model.module)


def layout(samples):
    return {key: {k: (v.shape, v.dtype) for k, v in part.items()} for key, part in samples.items()}


@pytest.mark.parametrize("build", [spatial, reference, lambda: spatial(amortised=True)])
def test_export_posterior_agrees_within_monte_carlo_error(build):
    stock, count = trained(build, lambda model: model)[0], 100
    ours = accelerate(copy.copy(stock))
    exported = [
        model.export_posterior(model.adata.copy(), {"num_samples": n, "batch_size": 20})
        for model, n in ((stock, count), (ours, 2000))
    ]
    assert exported[0].obsm.keys() == exported[1].obsm.keys()
    assert exported[0].varm.keys() == exported[1].varm.keys()
    assert layout(ours.samples) == layout(stock.samples)
    means, stds = ours.samples["post_sample_means"], ours.samples["post_sample_stds"]
    spread = {name: stds[name] + 1e-4 * abs(means[name]) for name in stds}
    # Each statistic's standard error for a normal distribution, in units of sd / sqrt(count).
    for key, error in {"means": 1, "stds": 0.71, "q05": 2.1, "q95": 2.1}.items():
        found, expected = (model.samples[f"post_sample_{key}"] for model in (ours, stock))
        scores = [(found[k] - expected[k]) / spread[k] for k in found]
        scores = np.concatenate(scores, axis=None) * count**0.5 / error
        assert scores.std() < 1.5 and abs(scores).max() < 8 and abs(scores.mean()) < 0.5


@pytest.mark.parametrize(
    "options",
    [
        {"return_samples": True, "return_sites": ["w_sf", "m_g"]},
        {"summary_fun": {"median": np.median}, "return_sites": ["w_sf"]},
        {"return_observed": True, "indices": np.arange(5, 12)},
    ],
)
def test_other_arguments_of_sample_posterior(options):
    stock = trained(spatial, lambda model: model, lambda: {"max_epochs": 1})[0]
    ours = accelerate(copy.copy(stock))
    found, expected = (model.sample_posterior(num_samples=40, **options) for model in (ours, stock))
    assert layout(found) == layout(expected)
    key = next(iter(expected))
    np.testing.assert_allclose(found[key]["w_sf"].mean(), expected[key]["w_sf"].mean(), rtol=0.05)


def test_plots_and_a_saved_model_that_opens_without_us(tmp_path):
    classes = {kind: dict(vars(kind)) for kind in type(spatial()).__mro__}
    model = trained(spatial, accelerate)[0]
    model.export_posterior(model.adata, {"num_samples": 50})
    model.plot_history(), model.plot_QC()
    model.save(tmp_path / "model", save_anndata=True)
    assert classes == {kind: dict(vars(kind)) for kind in classes}
    script = """
import sys; sys.modules["pyro_amp"] = None
import cell2location
model = cell2location.models.Cell2location.load("model")
print(len(model.history["elbo_train"]), model.module.guide.median()["w_sf"].sum().item())
"""
    epochs, total = run_python("-c", script, cwd=tmp_path).split()[-2:]
    assert epochs == "6"
    assert float(total) == pytest.approx(model.module.guide.median()["w_sf"].sum().item())
