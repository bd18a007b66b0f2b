"""Saving, loading and resuming random models, with every autoguide.

For a long search, set the number of examples: `RESUME_EXAMPLES=2000 pytest <this file>`.
"""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import pyro
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from pyro_amp import SVI, AmpTraceELBO, AmpTraceEnumELBO, Minibatches
from pyro_amp.optim import Adam
from tests.helpers import values
from tests.posterior.random_models import GUIDES, Program, programs

EXAMPLES = int(os.environ.get("RESUME_EXAMPLES", 12))
STEPS = 3
pytestmark = pytest.mark.filterwarnings("ignore:.*no sample sites configured for enumeration")


def new_svi(program, seed):
    """As in a new process."""
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    model = program.model()
    elbo = AmpTraceEnumELBO(max_plate_nesting=1) if program.is_mixture else AmpTraceELBO()
    return SVI(model, program.guide(model), Adam({"lr": 0.05}), elbo)


def fit(svi, program, in_batches, steps, path=None):
    rows, x, y = program.data()
    data = {"loader": Minibatches(x, y, batch_size=4)} if in_batches else {"args": (rows, x, y)}
    return svi.fit(steps, checkpoint=path, progress=False, **data), values()


def draws(svi, program, with_y):
    rows, x, y = (data[:4] if program.gives_subsample else data for data in program.data())
    for _ in range(2):  # In its first call, a Messenger guide draws initial values too.
        pyro.set_rng_seed(0)
        trace = pyro.poutine.trace(svi.guide).get_trace(rows, x, y if with_y else None)
    return {k: site["value"] for k, site in trace.iter_stochastic_nodes() if k != "y"}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@st.composite
def runs(draw):
    """A program, another that differs in one field, and whether they train in batches."""
    in_batches = draw(st.booleans())
    program, other = draw(programs(in_batches)), draw(programs(in_batches))
    # Pyro trains no Messenger guide by enumeration, and no site with rows outside their plate.
    is_mixture = program.is_mixture and "Messenger" not in program.guide_kind
    program = replace(program, gives_subsample=in_batches, is_mixture=is_mixture, across_rows=None)
    if program.guide_kind == "AutoDiscreteParallel":  # Pyro's loss fails on it in float64.
        program = replace(program, dtype=torch.float32)
    fields = ["seed", "size", "global_priors", "group_prior", "likelihood", "has_param"]
    fields += ["dtype"] * (program.dtype is torch.float64)
    fields += ["guide_kind"] * (not (program.local_prior or program.is_mixture or other.is_mixture))
    differing = [name for name in fields if getattr(program, name) != getattr(other, name)]
    field = draw(st.sampled_from(differing or fields))
    changed = replace(program, **{field: getattr(other, field)})
    return program, changed, in_batches


def check_reruns(program, changed, in_batches, stop):
    expected = fit(new_svi(program, 0), program, in_batches, STEPS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.pt")
        fit(svi := new_svi(program, 0), program, in_batches, stop, path)
        saved, trained = path.read_bytes(), draws(svi, program, with_y=True)

        (svi := new_svi(program, 1)).load(path)
        assert_identical(draws(svi, program, with_y=False), trained)
        assert_identical(fit(new_svi(program, 2), program, in_batches, STEPS, path), expected)

        path.write_bytes(saved)
        try:
            found = fit(svi := new_svi(changed, 3), changed, in_batches, STEPS, path)
        except ValueError as error:
            assert changed != program and "These differ" in str(error)
            assert not values() and not svi.steps_taken and path.read_bytes() == saved
        else:
            assert_identical(found, fit(new_svi(changed, 0), changed, in_batches, STEPS))


@pytest.mark.timeout(0)
@settings(max_examples=EXAMPLES, phases=[Phase.generate])  # Shrinking would take minutes.
@given(runs(), st.integers(1, STEPS))
def test_a_rerun_is_the_same_run_or_is_refused(run, stop):
    check_reruns(*run, stop)


@pytest.mark.parametrize("kind", GUIDES)
def test_with_every_autoguide(kind):
    program = Program(
        guide_kind=kind,
        seed=0,
        size=4,
        dtype=torch.float32,
        global_priors=("normal",),
        group_prior=None,
        local_prior=None,
        likelihood="normal",
        has_param=False,
        is_mixture=kind == "AutoDiscreteParallel",
        gives_subsample=False,
        across_rows=None,
    )
    check_reruns(program, replace(program, global_priors=("student",)), in_batches=False, stop=2)
