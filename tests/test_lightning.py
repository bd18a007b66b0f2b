import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from torch.utils.data import DataLoader

from pyro_amp import AmpTraceELBO
from pyro_amp.lightning import SVIModule
from pyro_amp.optim import Adam
from tests.helpers import exhaustive, no_guide, run_python, values
from tests.lightning_runs import X, Y, build, expected_after, loader, trainer

# Lightning's advice on workers and loggers, and its use of torch's deprecated names.
pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")


@pytest.mark.parametrize("compile", [False, "strict"])
def test_trains_validates_and_logs(compile, tmp_path, no_inductor):
    expected = expected_after(5)
    module, runner = build(elbo=AmpTraceELBO(compile=compile)), trainer(tmp_path, max_steps=5)
    runner.fit(module, loader(), loader())
    torch.testing.assert_close(values(), expected)
    metrics = runner.callback_metrics
    assert metrics["val_loss"].item() == pytest.approx(
        Trace_ELBO().loss(module.model, module.guide, X, Y)
    )
    assert metrics["train_loss"] > metrics["val_loss"] and runner.global_step == 5


def test_resumes_with_optimizer_state(tmp_path):
    expected = expected_after(7)
    runner = trainer(tmp_path, max_epochs=3)
    runner.fit(build(), loader())
    path = runner.checkpoint_callback.best_model_path
    assert torch.load(path, weights_only=True)["state_dict"]["_extra_state"]["optimizer"]
    trainer(tmp_path / "again", max_epochs=7).fit(build(), loader(), loader(), ckpt_path=path)
    torch.testing.assert_close(values(), expected, rtol=0, atol=0)


def test_a_checkpoint_predicts_at_once(tmp_path):
    (runner := trainer(tmp_path, max_epochs=3)).fit(module := build(), loader())
    expected, new = module.guide.median(), build()
    parts = {"model": new.model, "guide": new.guide, "optim": new.optim, "loss": AmpTraceELBO()}
    SVIModule.load_from_checkpoint(runner.checkpoint_callback.best_model_path, **parts)
    torch.testing.assert_close(new.guide.median(), expected, rtol=0, atol=0)


def test_validation_leaves_no_held_out_rows_in_the_model(tmp_path):
    def model(x):
        seen["rows"] = x
        pyro.sample("x", dist.Normal(pyro.param("loc", torch.zeros(())), 1.0), obs=x.mean())

    seen = {}
    module = SVIModule(model, no_guide, Adam({}), AmpTraceELBO())
    loaders = (DataLoader(torch.ones(rows), batch_size=rows) for rows in (9, 2))
    trainer(tmp_path, max_epochs=2).fit(module, *loaders)
    assert len(seen["rows"]) == 9


def test_precision_is_honoured_or_refused(tmp_path):
    expected, elbo = expected_after(3), AmpTraceELBO()
    trainer(tmp_path, max_steps=3, precision="bf16-mixed").fit(build(elbo=elbo), loader())
    assert elbo.dtype is torch.bfloat16
    torch.testing.assert_close(values(), expected)  # A layer this small must stay float32.
    for precision, elbo in [("bf16-mixed", Trace_ELBO()), ("bf16-true", None), ("64-true", None)]:
        with pytest.raises(ValueError, match=r"AmpTraceELBO\(dtype"):
            trainer(tmp_path, max_steps=1, precision=precision).fit(build(elbo=elbo), loader())


@pytest.mark.parametrize("strategy", [exhaustive("ddp"), "ddp_spawn", exhaustive("ddp_notebook")])
@pytest.mark.slow
def test_two_processes_follow_one_and_hand_back(strategy, tmp_path):
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    assert "passed" in run_python(
        "-m", "tests.lightning_runs", tmp_path, strategy, timeout=200, **loopback
    )
