"""Every private name of scvi-tools in use. tests/scvi_tools compares each use with stock runs."""

from collections.abc import Iterable, Sequence

import torch
from anndata import AnnData
from scvi.model._utils import parse_device_args
from scvi.model.base import PyroSampleMixin
from scvi.module.base import PyroBaseModuleClass
from scvi.train import PyroTrainingPlan
from scvi.train._trainingplans import _compute_kl_weight

# What a model looks up on itself, so that an attribute of one instance can stand in.
PLAN, RUNNER = "_training_plan_cls", "_train_runner_cls"
SAMPLE_IN_BATCHES, SAMPLE_ONE_BATCH = "_posterior_samples_minibatch", "_get_posterior_samples"


def arguments(module: PyroBaseModuleClass, batch: dict) -> tuple[tuple, dict]:
    args, kwargs = module._get_fn_args_from_batch(batch)
    return tuple(args), kwargs


def kl_weight(plan: PyroTrainingPlan, epoch: int, step: int) -> float:
    """The weight at these counts. The plan's own property reads them from Lightning's loop."""
    warm_up = plan.n_epochs_kl_warmup, plan.n_steps_kl_warmup
    return _compute_kl_weight(epoch, step, *warm_up, plan.max_kl_weight, plan.min_kl_weight)


def device(accelerator: str, index: int | str) -> torch.device:
    return parse_device_args(accelerator, index, "torch", validate_single_device=True)[2]


def loader(
    model: PyroSampleMixin,
    adata: AnnData | None,
    indices: Sequence[int] | None,
    batch_size: int | None,
) -> Iterable:
    return model._make_data_loader(model._validate_anndata(adata), indices, batch_size)


def sites(
    model: PyroSampleMixin, args: tuple, kwargs: dict, observed: bool
) -> dict[str, int | None]:
    """The sites that scvi-tools samples, each with its dimension of observations if it has one."""
    dims = model._get_obs_plate_sites(args, kwargs, observed)
    return {name: dims.get(name) for name in model._get_valid_sites(args, kwargs, observed)}
