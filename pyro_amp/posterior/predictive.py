"""`Predictive`: Pyro's, with the draw recorded once and then batched."""

from collections.abc import Callable, Collection
from typing import Any, Literal

import pyro.infer
import torch
from pyro.poutine import Trace
from torch import Tensor

from pyro_amp.posterior.draw import Draw, is_data, sample_sites, values_of
from pyro_amp.posterior.sampler import Sampler


class Predictive(pyro.infer.Predictive):
    """Takes the arguments of `pyro.infer.Predictive`, and gives its sites and shapes.

    The model runs as written for one draw, so it need not broadcast; `parallel` changes nothing.

    Args:
        compile: True records the draw if there are enough draws to gain, or warns once and runs
            it eagerly. "strict" always records, and raises `CompileError` if it cannot.
    """

    def __init__(
        self,
        model: Callable,
        posterior_samples: dict[str, Tensor] | None = None,
        guide: Callable | None = None,
        num_samples: int | None = None,
        return_sites: Collection[str] | None = (),
        parallel: bool = False,
        *,
        compile: bool | Literal["strict"] = True,
    ) -> None:
        super().__init__(model, posterior_samples, guide, num_samples, return_sites, parallel)
        if self.num_samples < 1:
            raise ValueError(f"num_samples must be at least 1, not {self.num_samples}.")
        self._sampler = Sampler(compile)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The draws of each site, one to a row. The arguments go to the model and the guide."""
        trace, draws = self._draws(Draw(self.model, self.guide, args, kwargs))
        sites = sample_sites(trace)
        frames = [frame for site in sites.values() for frame in site["cond_indep_stack"]]
        nesting = max((-frame.dim for frame in frames if frame.vectorized), default=0)
        for name in draws.keys() & sites.keys():
            padding = (None,) * (nesting - len(sites[name]["fn"].batch_shape))
            draws[name] = draws[name][:, *padding]
        return draws

    def to_arviz(self, *args: Any, **kwargs: Any) -> Any:
        """Draw, and return a dataset of one chain for ArviZ, with plates as named dimensions.

        Observed data are left out. This needs `pip install arviz`.
        """
        import arviz

        trace, draws = self._draws(Draw(self.model, self.guide, args, kwargs))
        arrays, dims = {}, {}
        for name, site in sample_sites(trace).items():
            if name in draws and not is_data(site):
                arrays[name], shape = draws[name][None].cpu().numpy(), draws[name].shape[1:]
                batch_dims = len(site["fn"].batch_shape)
                plates = {batch_dims + f.dim: f for f in site["cond_indep_stack"] if f.vectorized}
                dims[name] = [
                    plates[i].name if i in plates and plates[i].size == size else f"{name}_dim_{i}"
                    for i, size in enumerate(shape)
                ]
        return arviz.dict_to_dataset(arrays, dims=dims)

    def _draws(self, draw: Draw) -> tuple[Trace, dict[str, Tensor]]:
        """The trace of one eager draw, and all draws without Pyro's padding."""
        given = {name: torch.as_tensor(v).detach() for name, v in self.posterior_samples.items()}
        trace = draw.trace({name: draws[0] for name, draws in given.items()})
        examples = values_of(trace)
        if self.return_sites:
            names = [name for name in examples if name in self.return_sites]
        else:
            left_out = {"_RETURN", *(() if self.return_sites is None else given)}
            names = [name for name in examples if name not in left_out]
        draws = {k: examples[k].new_empty(self.num_samples, *examples[k].shape) for k in names}
        start = 0
        for block in self._sampler.blocks(draw, names, self.num_samples, given) if names else ():
            end = start + len(block[names[0]])
            for name in names:
                draws[name][start:end] = block[name]
            start = end
        return trace, draws
