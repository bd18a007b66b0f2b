"""A resume accounts for data and state that the model holds outside of tensors."""

import numpy as np
import pandas
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

from pyro_amp import SVI, AmpTraceELBO, PyroAmpWarning, optim

READERS = {
    "an array": (np.array, lambda held, rows: torch.from_numpy(held)[rows]),
    "a list": (list, lambda held, rows: torch.tensor([held[row] for row in rows])),
    "a table": (
        lambda values: pandas.DataFrame({"y": values}),
        lambda held, rows: torch.tensor(held["y"].iloc[rows.numpy()].to_numpy()),
    ),
}


def start(model, optimizer=optim.Adam):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    return SVI(model, AutoNormal(model), optimizer({"lr": 0.05}), AmpTraceELBO())


@pytest.mark.parametrize(
    "kind, has_plate", [*((kind, True) for kind in READERS), ("an array", False)]
)
def test_a_change_outside_the_batch_is_refused(kind, has_plate, tmp_path):
    def fit(steps, last):
        def model(rows):
            centre = pyro.sample("centre", dist.Normal(0.0, 1.0))
            with pyro.plate("rows", 100, subsample=rows) if has_plate else pyro.plate("rows", 2):
                pyro.sample("y", dist.Normal(centre, 1.0), obs=read(held, rows))

        held = make([0.0] * 99 + [last])
        return start(model).fit(steps, loader=batches, checkpoint=tmp_path / "run")

    (make, read), batches = READERS[kind], list(torch.arange(100).split(2))
    fit(3, 1.0)
    assert len(fit(6, 1.0)) == 6
    with pytest.raises(ValueError, match="other data"):
        fit(9, 50.0)


@pytest.mark.parametrize("kind", ["list", "array"])
def test_what_a_callback_keeps_for_the_model_comes_back(kind, tmp_path):
    def fit(steps, path=None):
        def model():
            is_late = (len(history) if kind == "list" else count[0]) >= 10
            pyro.sample("z", dist.Normal(50.0 * is_late, 1.0))

        def note(step, loss):
            history.append(loss)
            count[0] += 1

        history, count = [], np.zeros(1)
        return start(model).fit(steps, callback=note, checkpoint=path)

    fit(6, tmp_path / "run")
    assert fit(13, tmp_path / "run") == fit(13)


def test_another_optimizer_that_takes_the_state_is_not_passed_over(tmp_path):
    def model():
        pyro.sample("z", dist.Normal(0.0, 1.0))

    start(model).fit(3, checkpoint=tmp_path / "run")
    with pytest.warns(PyroAmpWarning, match="began with .*Adam.*AdamW"):
        start(model, optim.AdamW).fit(6, checkpoint=tmp_path / "run")
