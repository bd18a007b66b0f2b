"""One full-batch gradient from chunks of a plate."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyro_amp._internal._upstream import stored_params
from pyro_amp._internal.gradients import GradientStash
from pyro_amp._internal.params import Usage, as_arguments
from pyro_amp._internal.warnings import some_of

_HINT = (
    "Give each chunk's rows to the plate as `subsample=`, with the full size, in the model and in "
    "the guide (for an autoguide, through `create_plates`)."
)


@dataclass
class ChunkSum:
    """Chunks so far. Each estimates the whole loss, so they are weighted by their share of rows."""

    plate: str
    loss: float = 0.0
    params: dict[str, Tensor] = field(default_factory=dict)
    counts: Tensor | None = None  # How often each row has been seen.

    def add(self, loss: float, usage: Usage, number: int) -> float:
        """Returns the chunk's weight."""
        if self.plate not in usage.plates:
            raise ValueError(f"The model has no plate {self.plate!r} with a size. Check the name.")
        size, rows = usage.plates[self.plate]
        rows = torch.as_tensor(rows).cpu()
        if self.counts is None:
            self.counts = torch.zeros(size, dtype=torch.int32, device="cpu")
        if size != len(self.counts):
            raise ValueError(
                f"Plate {self.plate!r} has size {size} in chunk {number}, but had "
                f"{len(self.counts)}. {_HINT}"
            )
        if (
            rows.dtype is torch.bool
            or rows.is_floating_point()
            or ((rows < 0) | (rows >= size)).any()
        ):
            raise ValueError(f"The rows of chunk {number} must be integers from 0 to {size - 1}.")
        self.counts.index_add_(0, rows.long(), self.counts.new_ones(len(rows)))
        if len(repeated := rows[self.counts[rows.long()] > 1].unique()):
            raise ValueError(
                f"Chunks overlap: chunk {number} repeats rows {some_of(repeated.tolist())} of "
                f"plate {self.plate!r}. {_HINT}"
            )
        is_shuffled_whole = len(rows) == size and not rows.long().equal(
            torch.arange(size, device="cpu")
        )
        if is_shuffled_whole and any(size in param.shape for param in usage.params.values()):
            raise ValueError(
                f"One chunk has all rows of plate {self.plate!r} in another order, and Pyro then "
                "does not reorder local parameters to match. Sort its rows, or use two chunks."
            )
        self.params.update(usage.params)
        self.loss += loss * len(rows) / size
        return len(rows) / size


def check_covered(plate: str, counts: Tensor | None) -> None:
    if counts is None:
        raise ValueError("There were no chunks. A generator can be used only once.")
    if len(missing := (counts == 0).nonzero().flatten()):
        raise ValueError(
            f"Chunks miss {len(missing)} of the {len(counts)} rows of plate {plate!r}: "
            f"{some_of(missing.tolist())}. Cover each row once (a DataLoader: drop_last=False)."
        )


def accumulate_chunks(
    chunks: Iterable,
    plate: str,
    run: Callable[[tuple], tuple[float, Usage]],
    known: Iterable[Tensor],
) -> ChunkSum:
    """Add each chunk's weighted gradients to `.grad`. `known` are parameters outside the store."""
    total, known = ChunkSum(plate), list(known)
    for number, chunk in enumerate(chunks):
        stash = GradientStash()
        stash.hold([*known, *stored_params().values(), *total.params.values()])
        try:
            loss, usage = run(as_arguments(chunk))
            stash.include(usage.params.values())
            stash.scale(total.add(loss, usage, number))
            stash.keep()
        except BaseException:
            stash.drop()
            for param in [*total.params.values(), *stored_params().values()]:
                param.grad = None
            raise
        del chunk  # Or two chunks would be alive while the next is made.
    return total
