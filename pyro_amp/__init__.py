"""Faster SVI for Pyro, with the same posterior."""

from pyro_amp import optim
from pyro_amp._warnings import PyroAmpWarning
from pyro_amp.compiler.refusal import CompileError
from pyro_amp.elbo import AmpTraceELBO, AmpTraceEnumELBO, AmpTraceMeanFieldELBO
from pyro_amp.params import materialize
from pyro_amp.precision.keep import keep_float32

__version__ = "0.1.0"
