"""Draws as datasets for ArviZ, with plates as named dimensions."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_amp._internal.warnings import some_of
from pyro_amp.posterior.sites import Site, plates_by_dim

if TYPE_CHECKING:
    from xarray import Dataset  # type: ignore[import-not-found, unused-ignore]

_ARVIZ_DIMS = {"chain", "draw"}


class DatasetVariable(NamedTuple):
    """Values with a row for each draw, and names for their other dimensions."""

    draws: Tensor
    dims: list[str]
    labels: Mapping[str, Tensor] = {}  # For the dimensions that are not numbered 0, 1, 2...


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = f'This needs {module}: pip install "pyro_amp[{extra}]"'
        raise ImportError(message, name=module) from error


def of_site(site: Site, draws: Tensor, has_events: bool = True) -> DatasetVariable:
    """Draws of a site's value, or without `has_events`, of a number for each of its points."""
    shape = draws.shape[1:]
    batch_dims = len(shape) - (len(site["fn"].event_shape) if has_events else 0)
    dims = [f"{site['name']}_dim_{index}" for index in range(len(shape))]
    for dim, plate in plates_by_dim(site).items():
        if -dim <= batch_dims and plate.size == shape[batch_dims + dim]:
            suffix = "_plate" if plate.name in _ARVIZ_DIMS else ""
            dims[batch_dims + dim] = plate.name + suffix
    return DatasetVariable(draws, dims)


def check_names(names: list[str]) -> None:
    if taken := sorted(_ARVIZ_DIMS.intersection(names)):
        raise ValueError(f"ArviZ keeps the name {some_of(taken)} for a dimension. Rename the site.")


def dataset(variables: Mapping[str, DatasetVariable], chains: int | None) -> "Dataset":
    """The draws, dealt to `chains` in equal runs. With None, the first draw alone, as data."""
    check_names(list(variables))
    arrays = {}
    coords: dict[str, np.ndarray] = {}
    for name, (draws, dims, labels) in variables.items():
        draws = draws.float() if draws.dtype is torch.bfloat16 else draws
        if chains is None:
            arrays[name] = dims, draws[0].numpy(force=True).copy()
        else:
            arrays[name] = (
                ["chain", "draw", *dims],
                draws.unflatten(0, (chains, -1)).numpy(force=True),
            )
        coords |= {dim: values.numpy(force=True) for dim, values in labels.items()}
    result = require("xarray", extra="arviz").Dataset(arrays, coords)
    return result.assign_coords({k: range(n) for k, n in result.sizes.items() if k not in coords})
