import pytest

from pyro_amp.posterior.batched import Batched


@pytest.fixture
def batches(monkeypatch):
    """The number of draws in each batched run."""
    counts, run = [], Batched.run

    def counting(self, inputs, feeds, count):
        results = run(self, inputs, feeds, count)
        counts.append(count)
        return results

    monkeypatch.setattr(Batched, "run", counting)
    return counts
