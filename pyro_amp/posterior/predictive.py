"""`Predictive`: Pyro's, with the draw recorded once and then batched."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import pyro.infer
import torch
from pyro.poutine import Trace
from torch import Tensor

from pyro_amp._internal._upstream import tree_leaves, tree_map_only
from pyro_amp._internal.messenger_guides import as_trained
from pyro_amp.jit import Mode
from pyro_amp.posterior.datasets import dataset, of_site, require
from pyro_amp.posterior.draw import Draw, Traces, Values
from pyro_amp.posterior.sampler import Sampler, joined
from pyro_amp.posterior.sites import is_data, plates_by_dim, sample_sites

if TYPE_CHECKING:
    from xarray import Dataset  # type: ignore[import-not-found, unused-ignore]

_RETURN = "_RETURN"
_STACKABLE = (Tensor, int, float)


class Predictive(pyro.infer.Predictive):
    """Takes the arguments of `pyro.infer.Predictive`, and gives its sites and shapes.

    The model runs as written for one draw, so it need not broadcast; `parallel` changes nothing.
    Unlike Pyro's, it draws an enumerated site that the guide or the samples leave out from its
    posterior.

    Args:
        compile: "auto" records the draw if there are enough draws to gain, and runs the Python
            where it must; `PYRO_AMP_COMPILE=0` turns it off. True also warns once if it must.
            "strict" always records, and raises `CompileError` if it cannot.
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
        compile: Mode = "auto",
    ) -> None:
        super().__init__(model, posterior_samples, guide, num_samples, return_sites, parallel)
        if self.num_samples < 1:
            raise ValueError(f"num_samples must be at least 1, not {self.num_samples}.")
        self._sampler = Sampler(compile)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The draws of each site, one to a row. The arguments go to the model and the guide."""
        trace, draws = self._draws(args, kwargs)
        sites = sample_sites(trace)
        nesting = max((-dim for site in sites.values() for dim in plates_by_dim(site)), default=0)
        for name in draws.keys() & sites.keys():
            padding = (None,) * (nesting - len(sites[name]["fn"].batch_shape))
            draws[name] = draws[name][:, *padding]
        return draws

    def to_arviz(self, *args: Any, **kwargs: Any) -> "Dataset":
        """Draw, and return a dataset of one chain for ArviZ, with plates as named dimensions.

        Observed data are left out. This needs `pip install "pyro_amp[arviz]"`.
        """
        require("arviz", extra="arviz")
        trace, draws = self._draws(args, kwargs)
        sites = {k: s for k, s in sample_sites(trace).items() if k in draws and not is_data(s)}
        return dataset({name: of_site(site, draws[name]) for name, site in sites.items()}, chains=1)

    def _draws(self, args: tuple, kwargs: dict) -> tuple[Trace, Values]:
        """The model's trace in one eager draw, and all draws without Pyro's padding."""
        given = {name: torch.as_tensor(v).detach() for name, v in self.posterior_samples.items()}
        extras = _returned if _RETURN in (self.return_sites or ()) else None
        draw = Draw(self.model, self.guide, args, kwargs, extras)
        with as_trained(self.guide):
            draw, traces = draw.run({name: draws[0] for name, draws in given.items()})
            examples = draw.values_of(traces)
            returned = list(_returned(traces)) if extras else []
            if self.return_sites:
                examples = {
                    k: v for k, v in examples.items() if k in (*self.return_sites, *returned)
                }
            elif self.return_sites is not None:
                examples = {k: v for k, v in examples.items() if k not in given}
            blocks = (
                self._sampler.blocks(draw, examples, self.num_samples, given) if examples else ()
            )
            draws = joined(blocks, self.num_samples)
        if extras:
            result = traces.model.nodes[_RETURN]["value"]
            draws[_RETURN] = _with_draws(result, [draws.pop(name) for name in returned])
        return traces.model, draws


def _returned(traces: Traces) -> Values:
    """The tensors and numbers in the model's result."""
    values = {}
    for index, leaf in enumerate(tree_leaves(traces.model.nodes[_RETURN]["value"])):
        if isinstance(leaf, _STACKABLE):
            values[f"{_RETURN}[{index}]"] = torch.as_tensor(leaf).detach()
        elif not isinstance(leaf, str | None):
            raise ValueError(
                f"The model returns a {type(leaf).__name__}, whose draws cannot be stacked. Return "
                f"tensors, alone or in tuples, lists and dicts; or do not ask for {_RETURN!r}."
            )
    return values


def _with_draws(result: object, draws: list[Tensor]) -> Any:
    """`result` with all draws in place of each tensor, and of each number that varies."""
    remaining = iter(draws)

    def replace(leaf: Tensor | float) -> Tensor | float:
        found = next(remaining)
        return found if isinstance(leaf, Tensor) or (found != leaf).any() else leaf

    return tree_map_only(_STACKABLE, replace, result)
