"""Every name of `pyro.optim`, with batched updates that are whole or absent."""

import sys as _sys

import torch.optim as _torch
from pyro.optim import adagrad_rmsprop, clipped_adam, dct_adam, multi  # noqa: F401
from pyro.optim.optim import is_scheduler as is_scheduler
from torch.optim import lr_scheduler as _schedulers

from pyro_amp.optim.amp_optim import AmpOptim
from pyro_amp.optim.factory import factory as _factory
from pyro_amp.optim.horovod import HorovodOptimizer as HorovodOptimizer
from pyro_amp.optim.lr_scheduler import PyroLRScheduler

PyroOptim = AmpOptim

# The other submodules of `pyro.optim`: four are Pyro's own, and two hold names that are all here.
optim = pytorch_optimizers = _sys.modules[__name__]
for _name in (
    "adagrad_rmsprop",
    "clipped_adam",
    "dct_adam",
    "multi",
    "optim",
    "pytorch_optimizers",
):
    _sys.modules[f"{__name__}.{_name}"] = globals()[_name]

AdagradRMSProp = _factory(AmpOptim, adagrad_rmsprop.AdagradRMSProp)
ClippedAdam = _factory(AmpOptim, clipped_adam.ClippedAdam)
DCTAdam = _factory(AmpOptim, dct_adam.DCTAdam)

ASGD = _factory(AmpOptim, _torch.ASGD)
Adadelta = _factory(AmpOptim, _torch.Adadelta)
Adafactor = _factory(AmpOptim, _torch.Adafactor)
Adagrad = _factory(AmpOptim, _torch.Adagrad)
Adam = _factory(AmpOptim, _torch.Adam)
AdamW = _factory(AmpOptim, _torch.AdamW)
Adamax = _factory(AmpOptim, _torch.Adamax)
Muon = _factory(AmpOptim, _torch.Muon)
NAdam = _factory(AmpOptim, _torch.NAdam)
RAdam = _factory(AmpOptim, _torch.RAdam)
RMSprop = _factory(AmpOptim, _torch.RMSprop)
Rprop = _factory(AmpOptim, _torch.Rprop)
SGD = _factory(AmpOptim, _torch.SGD)
SparseAdam = _factory(AmpOptim, _torch.SparseAdam)

ChainedScheduler = _factory(PyroLRScheduler, _schedulers.ChainedScheduler)
ConstantLR = _factory(PyroLRScheduler, _schedulers.ConstantLR)
CosineAnnealingLR = _factory(PyroLRScheduler, _schedulers.CosineAnnealingLR)
CosineAnnealingWarmRestarts = _factory(PyroLRScheduler, _schedulers.CosineAnnealingWarmRestarts)
CyclicLR = _factory(PyroLRScheduler, _schedulers.CyclicLR)
ExponentialLR = _factory(PyroLRScheduler, _schedulers.ExponentialLR)
LRScheduler = _factory(PyroLRScheduler, _schedulers.LRScheduler)
LambdaLR = _factory(PyroLRScheduler, _schedulers.LambdaLR)
LinearLR = _factory(PyroLRScheduler, _schedulers.LinearLR)
MultiStepLR = _factory(PyroLRScheduler, _schedulers.MultiStepLR)
MultiplicativeLR = _factory(PyroLRScheduler, _schedulers.MultiplicativeLR)
OneCycleLR = _factory(PyroLRScheduler, _schedulers.OneCycleLR)
PolynomialLR = _factory(PyroLRScheduler, _schedulers.PolynomialLR)
ReduceLROnPlateau = _factory(PyroLRScheduler, _schedulers.ReduceLROnPlateau)
SequentialLR = _factory(PyroLRScheduler, _schedulers.SequentialLR)
StepLR = _factory(PyroLRScheduler, _schedulers.StepLR)
_LRScheduler = LRScheduler

__all__ = [name for name in dir() if name[0].isupper()] + ["_LRScheduler", "multi"]
