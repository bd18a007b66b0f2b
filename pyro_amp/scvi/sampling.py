"""scvi-tools' `sample_posterior`, from batched draws that are summarised as they come."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pyro_amp._internal.warnings import some_of, warn
from pyro_amp.posterior.draw import Draw
from pyro_amp.posterior.sampler import Sampler
from pyro_amp.posterior.summary import statistics
from pyro_amp.scvi import _upstream as upstream

if TYPE_CHECKING:
    from scvi.model.base import PyroSampleMixin
    from scvi.module.base import PyroBaseModuleClass

_KEYS = [f"post_sample_{name}" for name in ("means", "stds", "q05", "q95")]
_KNOWN = {
    *("adata", "input_dl", "indices", "accelerator", "device", "batch_size", "summary_frequency"),
    *("summary_fun", "return_samples", "num_samples", "return_sites", "return_observed"),
    "show_progress",
}


def sample_in_batches(
    model: "PyroSampleMixin", /, **options: Any
) -> dict[str, dict[str, np.ndarray]]:
    """Stand in for the method that scvi-tools samples a whole data set with."""
    stock = getattr(type(model), upstream.SAMPLE_IN_BATCHES)
    if unknown := sorted(options.keys() - _KNOWN):
        warn(f"Sampling takes scvi-tools' own path, which is slower: it has {some_of(unknown)}.")
        return stock(model, **options)
    if options.get("summary_fun") is None and not options.get("return_samples"):
        return _summaries(model, **options)
    duplicate = copy.copy(model)  # Every draw is wanted, so scvi-tools' own loop gathers ours.
    setattr(duplicate, upstream.SAMPLE_ONE_BATCH, partial(_draws, model.module, Sampler()))
    return stock(duplicate, **options)


def _draws(
    module: "PyroBaseModuleClass",
    sampler: Sampler,
    args: Sequence,
    kwargs: dict,
    *,
    num_samples: int,
    return_sites: list,
    **_: object,
) -> dict[str, np.ndarray]:
    """All draws of `return_sites` for one batch."""
    draw, traces = Draw(module.model, module.guide, tuple(args), kwargs).run({})
    values = draw.values_of(traces)
    examples = {name: values[name] for name in map(str, return_sites)}
    blocks = list(sampler.blocks(draw, examples, num_samples, {}))
    return {name: torch.cat([block[name].cpu() for block in blocks]).numpy() for name in examples}


def _summaries(
    model: "PyroSampleMixin",
    *,
    num_samples: int,
    return_sites: list | None,
    return_observed: bool,
    **options: Any,
) -> dict[str, dict[str, np.ndarray]]:
    """The statistics that scvi-tools gives by default, with no draws kept."""
    model.to_device(device := upstream.device(options["accelerator"], options["device"]))
    loader = options["input_dl"]
    if loader is None:
        loader = upstream.loader(model, options["adata"], options["indices"], options["batch_size"])
    module, sampler = model.module, Sampler()
    dims: dict[str, int | None] = {}
    parts: dict[str, list[list[np.ndarray]]] = {}
    for batch in loader:
        args, kwargs = upstream.arguments(module, {k: v.to(device) for k, v in batch.items()})
        if not parts:
            with torch.no_grad():
                dims = upstream.sites(model, args, kwargs, return_observed)
        names = [name for name in dims if return_sites is None or name in return_sites]
        if not (names := [name for name in names if not parts or dims[name] is not None]):
            break
        draw, traces = Draw(module.model, module.guide, args, kwargs).run({})
        examples = {k: v for k, v in draw.values_of(traces).items() if k in names}
        del traces
        found = statistics(sampler, draw, examples, num_samples, (0.05, 0.95))
        for name, (mean, sd, quantiles) in found.items():
            sd = sd * (1 - 1 / num_samples) ** 0.5 if num_samples > 1 else 0 * mean  # As `np.std`.
            parts.setdefault(name, []).append([t.cpu().numpy() for t in (mean, sd, *quantiles)])
    results: dict[str, dict[str, np.ndarray]] = {key: {} for key in _KEYS}
    for name, batches in parts.items():
        for key, arrays in zip(_KEYS, zip(*batches)):
            is_global = dims[name] is None
            results[key][name] = arrays[0][()] if is_global else np.concatenate(arrays, dims[name])
    return results
