"""Evaluating a module, model or guide against a dict of tensors."""

from pyro_amp.functional.call import functional_call, override_params

__all__ = ["functional_call", "override_params"]
