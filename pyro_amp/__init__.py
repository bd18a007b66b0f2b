"""Faster SVI for Pyro, with the same posterior."""

from pyro_amp import distributed, optim
from pyro_amp._internal.params import materialize
from pyro_amp._internal.warnings import PyroAmpWarning
from pyro_amp.diagnostics import diagnose, nuts, to_arviz
from pyro_amp.functional import functional_call, override_params
from pyro_amp.jit import CompileError
from pyro_amp.launcher.patches import install, uninstall
from pyro_amp.launcher.patches import load_ipython_extension as load_ipython_extension
from pyro_amp.launcher.patches import unload_ipython_extension as unload_ipython_extension
from pyro_amp.objectives.any_loss import AmpLoss
from pyro_amp.objectives.audit import audit
from pyro_amp.objectives.elbo import AmpTraceELBO, AmpTraceEnumELBO, AmpTraceMeanFieldELBO
from pyro_amp.optim import AmpOptim
from pyro_amp.posterior.predictive import Predictive
from pyro_amp.posterior.summary import summarize
from pyro_amp.precision.keep import keep_float32
from pyro_amp.train.checkpoint.prediction import load
from pyro_amp.train.minibatches import Minibatches
from pyro_amp.train.svi import SVI

__version__ = "0.3.0"
__all__ = [
    "SVI",
    "AmpLoss",
    "AmpOptim",
    "AmpTraceELBO",
    "AmpTraceEnumELBO",
    "AmpTraceMeanFieldELBO",
    "CompileError",
    "Minibatches",
    "Predictive",
    "PyroAmpWarning",
    "audit",
    "diagnose",
    "distributed",
    "functional_call",
    "install",
    "keep_float32",
    "load",
    "materialize",
    "nuts",
    "optim",
    "override_params",
    "summarize",
    "to_arviz",
    "uninstall",
]
