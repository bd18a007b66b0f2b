"""Whether to trust a fit, and the exact posterior for when one cannot."""

from pyro_amp.diagnostics.export import to_arviz
from pyro_amp.diagnostics.importance import Diagnosis, diagnose
from pyro_amp.diagnostics.mcmc import nuts

__all__ = ["Diagnosis", "diagnose", "nuts", "to_arviz"]
