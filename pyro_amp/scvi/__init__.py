"""One line that speeds up a Pyro model of scvi-tools or cell2location."""

from functools import partial
from typing import TypeVar

from scvi.model.base import PyroSampleMixin, PyroSviTrainMixin

from pyro_amp.scvi import _upstream as upstream
from pyro_amp.scvi import sampling, training

__all__ = ["accelerate"]
Model = TypeVar("Model")


def accelerate(model: Model) -> Model:
    """Make this model's `train`, `sample_posterior` and `export_posterior` use pyro_amp.

    It returns the model. No class is changed, and nothing of pyro_amp is saved with the model, so
    call this again after `load`.
    """
    kind = type(model)
    if not isinstance(model, PyroSviTrainMixin):
        raise TypeError(
            "accelerate takes an instance of a Pyro model of scvi-tools, such as Cell2location or "
            f"AmortizedLDA, not a {kind.__name__}. Models such as SCVI do not use Pyro."
        )
    hooks = vars(model)
    hooks[upstream.PLAN] = partial(training.make_plan, getattr(kind, upstream.PLAN))
    hooks[upstream.RUNNER] = partial(training.make_runner, getattr(kind, upstream.RUNNER))
    if isinstance(model, PyroSampleMixin):
        hooks[upstream.SAMPLE_IN_BATCHES] = partial(sampling.sample_in_batches, model)
    return model
