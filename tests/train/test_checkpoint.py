import pyro
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch import nn

from pyro_amp import SVI, AmpTraceELBO, PyroAmpWarning, materialize
from pyro_amp.optim import Adam
from tests.data.version_1 import build
from tests.helpers import ROOT, no_guide, run_python, store, values
from tests.train.runs import network, outcome, start, train
from tests.zoo import regression, regression_data

KINDS = ["autoguide", "stock", "vae", "scheduler", "float16"]


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("kinds", [KINDS, pytest.param(["compiled"], marks=pytest.mark.slow)])
def test_resumes_bit_for_bit_in_a_new_process(kinds, tmp_path):
    expected = {}
    for kind in kinds:
        svi, args = start(kind)
        train(svi, args, 6)
        svi.save(tmp_path / f"{kind}.pt")
        assert torch.load(tmp_path / f"{kind}.pt", weights_only=True)["steps"] == 6
        svi, args = start(kind)
        expected[kind] = outcome(svi, train(svi, args, 12)[6:])
    run_python("-W", "error::UserWarning", "-m", "tests.train.runs", tmp_path, *kinds)
    assert_identical({kind: torch.load(tmp_path / f"{kind}.resumed") for kind in kinds}, expected)


@pytest.mark.parametrize("kind", [*KINDS, "compiled"])
def test_goes_back_in_a_live_process(kind, tmp_path, no_inductor):
    svi, args = start(kind)
    train(svi, args, 4)
    svi.save(tmp_path / "run")
    expected = outcome(svi, train(svi, args, 6))
    svi.load(tmp_path / "run")
    assert_identical(outcome(svi, train(svi, args, 6)), expected)


def test_module_local_params(tmp_path, local_params):
    svi, args = start("autoguide")
    train(svi, args, 4)
    svi.save(tmp_path / "run")
    expected = train(svi, args, 4)
    svi, args = start("autoguide", seed=5)
    svi.load(tmp_path / "run")
    assert train(svi, args, 4) == expected


def test_values_are_usable_before_a_step_and_survive_saving_again(tmp_path):
    svi, args = start("plain")
    train(svi, args, 3)
    svi.save(tmp_path / "first")
    noise, expected = pyro.param("noise").item(), train(svi, args, 3)
    for source, target in (("first", "second"), ("second", "third")):
        svi, args = start("plain", seed=5)
        svi.load(tmp_path / source)
        assert pyro.param("noise").item() == noise
        svi.save(tmp_path / target)
    assert train(svi, args, 3) == expected


def test_a_network_made_late_inside_the_model_gets_its_values(tmp_path):
    def make():
        pyro.clear_param_store()
        nets = {}

        def model(late):
            total = pyro.param("early", torch.zeros(1))
            if late:
                total = total + pyro.module("net", nets.setdefault("net", nn.Linear(1, 1)))(
                    torch.ones(1)
                )
            pyro.factor("f", -(total - 1).square().sum())

        return SVI(model, no_guide, Adam({"lr": 0.1}), AmpTraceELBO())

    svi = make()
    svi.step(True)
    svi.save(tmp_path / "run")
    expected = [svi.step(late) for late in (False, True, True)]
    svi = make()
    svi.load(tmp_path / "run")
    with pytest.warns(PyroAmpWarning, match=r"claimed: 'net\$\$\$weight'"):
        assert [svi.step(late) for late in (False, True, True)] == expected


def test_a_file_from_a_gpu_opens_here(tmp_path):
    svi, args = start("autoguide")
    train(svi, args, 2)
    svi.save(tmp_path / "run")
    expected = train(svi, args, 2)
    state = torch.load(tmp_path / "run")
    state["devices"] = dict.fromkeys(state["devices"], "cuda:1")
    torch.save(state, tmp_path / "run")
    svi, args = start("autoguide")
    svi.load(tmp_path / "run")
    assert train(svi, args, 2) == expected


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda path: path.write_bytes(path.read_bytes()[:2000]), "cut short"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (
            lambda path: path.write_bytes((b := path.read_bytes())[:20000] + b"xxxx" + b[20004:]),
            "damaged",
        ),
        (lambda path: path.write_text("epoch,loss\n1,2\n"), "another kind"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "not written by"),
        (lambda path: torch.save({**torch.load(path), "version": 2}, path), "Upgrade"),
        (lambda path: torch.save({**torch.load(path), "loss": {"scale": 1}}, path), "state_dict"),
    ],
)
def test_a_bad_file_changes_nothing(damage, message, tmp_path):
    svi, args = start("plain")
    train(svi, args, 2)
    svi.save(path := tmp_path / "run.pt")
    expected = outcome(svi, train(svi, args, 4)[2:])
    damage(path)
    svi, args = start("plain")
    train(svi, args, 4)
    with pytest.raises(ValueError, match=f"run.pt.*{message}"):
        svi.load(path)
    assert_identical(outcome(svi, train(svi, args, 2)), expected)


def test_a_network_of_another_shape_changes_nothing(tmp_path):
    svi, args = start("plain")
    train(svi, args, 1)
    svi.save(tmp_path / "run.pt")
    pyro.clear_param_store()
    model, guide, net = network(hidden=8)
    before = {name: value.clone() for name, value in net.state_dict().items()}
    with pytest.raises(ValueError, match=r"run.pt.*shape \(64, 64\)"):
        SVI(model, guide, Adam({}), AmpTraceELBO()).load(tmp_path / "run.pt")
    assert not store()
    assert_identical(dict(net.state_dict()), before)


def test_a_lazy_guide_of_another_shape_takes_the_load_back(tmp_path):
    svi, (x, y) = start("autoguide")
    train(svi, (x, y), 3)
    svi.save(tmp_path / "run.pt")
    svi, _ = start("autoguide")
    svi.load(tmp_path / "run.pt")
    with pytest.raises(ValueError, match=r"run.pt.*locs.weight.*shape \(3,\)"):
        svi.step(x[:, :2], y)
    assert svi.steps_taken == 0 and not svi.optim.get_state()
    assert svi.guide.median()["noise"] == 1
    svi.step(x[:, :2], y)


@pytest.mark.slow
def test_a_process_killed_while_saving_leaves_a_loadable_file(tmp_path):
    script = f"""
import os, signal, time, pyro, torch, pyro_amp
def model():
    pyro.factor("f", pyro.param("p", torch.zeros(1_000_000)).sum())
svi = pyro_amp.SVI(model, lambda: None, pyro_amp.optim.SGD({{"lr": 1.0}}), pyro_amp.AmpTraceELBO())
svi.step()
svi.save(path := {str(tmp_path / "run")!r})
for attempt in range(12):
    if not (child := os.fork()):
        for _ in range(1000):
            svi.step()
            svi.save(path)
        os._exit(0)
    time.sleep(0.02 + 0.007 * attempt)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    svi.load(path)
    assert (pyro.param("p") == svi.steps_taken).all()
print(svi.steps_taken)
"""
    assert int(run_python("-c", script)) >= 1


def test_format_version_1_opens():
    """The file was written by release 0.1.0, after 3 steps. Never regenerate it."""
    svi, y, norm = build()
    svi.load(ROOT / "tests" / "data" / "version_1.pt")
    assert svi.steps_taken == 3 and norm.num_batches_tracked == 4
    assert [svi.step(y) for _ in range(2)] == pytest.approx([7.2822, 6.90264], rel=1e-5)


def test_a_state_dict_loads_into_a_fresh_lazy_guide():
    svi, args = start("autoguide")
    train(svi, args, 3)
    saved, expected = svi.guide.state_dict(), values()
    pyro.clear_param_store()
    guide = AutoNormal(regression)
    materialize(regression, guide, regression_data())
    guide.load_state_dict(saved)
    assert_identical(values(), expected)
