"""`summarize`: each site's mean, sd and quantiles, without keeping its draws."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyro_amp._internal.counts import check_count
from pyro_amp._internal.params import as_arguments
from pyro_amp._internal.warnings import some_of
from pyro_amp.jit import Mode
from pyro_amp.posterior.batches import PlacedBatch, batches
from pyro_amp.posterior.draw import Draw, keeping_the_fit
from pyro_amp.posterior.sampler import Sampler
from pyro_amp.posterior.sites import Site, is_data, sample_sites
from pyro_amp.posterior.statistics import RunningStatistics, SiteSummary
from pyro_amp.posterior.stitching import Whole, random_plates, refuse_random

if TYPE_CHECKING:
    from pandas import DataFrame

# A pass takes on this many elements, or more where it would otherwise take more passes than this.
PASS_ELEMENTS, MOST_PASSES = 2**16, 8
_ROWS_SHOWN = 6


class Summary(dict[str, SiteSummary]):
    """By site, its `mean`, `sd` and `quantiles`. It prints as a table."""

    levels: tuple[float, ...] = ()

    def _header(self) -> list[str]:
        return ["mean", "sd", *(f"{100 * level:g}%" for level in self.levels)]

    def _rows(self, name: str) -> tuple[Iterator[str], Tensor]:
        mean, sd, quantiles = self[name]
        indices = product(*map(range, mean.shape))
        labels = (f"{name}{list(index)}" if index else name for index in indices)
        return labels, torch.stack([mean, sd, *quantiles], -1).view(-1, 2 + len(quantiles))

    def __repr__(self) -> str:
        table = [["", *self._header()]]
        for name in self:
            labels, numbers = self._rows(name)
            for label, row in zip(labels, numbers[:_ROWS_SHOWN].tolist()):
                table.append([label, *(f"{number:.4g}" for number in row)])
            if len(numbers) > _ROWS_SHOWN:
                table.append([f"({len(numbers) - _ROWS_SHOWN:,} more)"])
        width = max(len(row[0]) for row in table)
        lines = (row[0].ljust(width) + "".join(c.rjust(11) for c in row[1:]) for row in table)
        return "\n".join(map(str.rstrip, lines))

    def to_pandas(self) -> "DataFrame":
        """A `DataFrame` with a row for each element, such as "weight[2]". This needs pandas."""
        import pandas

        parts = (self._rows(name) for name in self)
        return pandas.concat(
            pandas.DataFrame(numbers.cpu().numpy(), list(labels), self._header())
            for labels, numbers in parts
        )


def summarize(
    model: Callable,
    guide: Callable,
    args: Sequence = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    num_samples: int = 1000,
    sites: Collection[str] | None = None,
    quantiles: Sequence[float] = (0.05, 0.95),
    loader: Iterable | None = None,
    compile: Mode = "auto",
) -> Summary:
    """The posterior's mean, sd and quantiles: `result[site].mean`, `.sd` and `.quantiles`.

    Args:
        args: Passed to the model and the guide, after the batch if there is a `loader`.
        kwargs: Passed to both too.
        num_samples: How many draws to summarise. Memory hardly depends on it.
        sites: The names wanted. By default all sites but observed data.
        quantiles: Levels from 0 to 1. Each gives a row of `result[site].quantiles`.
        loader: Batches, gone through once. Their rows are put back in the data's order.
        compile: As for `Predictive`.
    """
    args = as_arguments(args)
    levels = tuple(torch.as_tensor(quantiles, dtype=torch.float64).view(-1).tolist())
    check_count("num_samples", num_samples, 2)
    if not all(0 <= level <= 1 for level in levels):
        raise ValueError(f"quantiles must lie from 0 to 1, such as (0.05, 0.95); got {quantiles}.")

    def draw_on(batch: tuple) -> Draw:
        return Draw(model, guide, (*batch, *args), dict(kwargs or {}))

    sampler, whole = Sampler(compile), Whole(draw_on)
    with keeping_the_fit(model, guide):
        for batch in [PlacedBatch(())] if loader is None else batches(loader):
            draw, traces = draw_on(batch.args).run({})
            names = _chosen(sample_sites(traces.model), sites)
            if loader is None:
                refuse_random(random_plates(traces.model, names))
            else:
                names = whole.begin_batch(batch, traces.model, names)
            values = draw.values_of(traces)
            examples = {name: values[name] for name in names}
            del traces, values
            whole.add(statistics(sampler, draw, examples, int(num_samples), levels))
    summary = Summary(whole.result())
    summary.levels = levels
    return summary


def _chosen(found: dict[str, Site], sites: Collection[str] | None) -> list[str]:
    if sites is None:
        return [name for name, site in found.items() if not is_data(site)]
    names = [sites] if isinstance(sites, str) else list(sites)
    if unknown := [name for name in names if name not in found]:
        raise ValueError(f"The model has no site {some_of(unknown)}. It has {some_of([*found])}.")
    return names


def statistics(
    sampler: Sampler,
    draw: Draw,
    examples: Mapping[str, Tensor],
    count: int,
    levels: Sequence[float],
) -> dict[str, SiteSummary]:
    """Summarise the sites that `examples` has one draw of. Each pass draws what its part needs."""
    if names := [name for name, example in examples.items() if example.is_complex()]:
        raise ValueError(
            f"Complex numbers have no quantiles. Leave {some_of(names)} out of `sites`, and add "
            "deterministic sites for the real and imaginary parts."
        )
    parts: dict[str, list[SiteSummary]] = {name: [] for name in examples}
    for spans in _passes({name: example.numel() for name, example in examples.items()}):
        running = {
            name: RunningStatistics(examples[name].flatten()[span], count, levels)
            for name, span in spans.items()
        }
        for block in sampler.blocks(draw, {name: examples[name] for name in spans}, count, {}):
            for name, draws in block.items():
                running[name].add(draws.reshape(len(draws), examples[name].numel())[:, spans[name]])
        for name in spans:
            parts[name].append(running.pop(name).result())
    return {
        name: SiteSummary(
            *(torch.cat(p, -1).view(p[0].shape[:-1] + example.shape) for p in zip(*parts[name]))
        )
        for name, example in examples.items()
    }


def _passes(sizes: Mapping[str, int]) -> list[dict[str, slice]]:
    """The elements of all sites, laid end to end and cut into equal parts."""
    length = max(PASS_ELEMENTS, -(-sum(sizes.values()) // MOST_PASSES))
    passes: dict[int, dict[str, slice]] = {}
    start = 0
    for name, size in sizes.items():
        for index in range(start // length, (start + max(size, 1) - 1) // length + 1):
            offset = index * length - start
            passes.setdefault(index, {})[name] = slice(max(offset, 0), offset + length)
        start += size
    return list(passes.values())
