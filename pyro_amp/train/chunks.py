"""One full-batch gradient from chunks of a plate."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from pyro.poutine.indep_messenger import IndepMessenger
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor

from pyro_amp._internal._upstream import stored_params
from pyro_amp._internal.params import as_arguments
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import some_of
from pyro_amp.objectives.result import StepResult

_PLATE_MODULES = SubsampleMessenger.__module__, IndepMessenger.__module__
_HINT = (
    "Give each chunk's rows to the plate as `subsample=`, with the full size, in the model and in "
    "the guide (for an autoguide, through `create_plates`)."
)


@contextmanager
def explaining_empty_data(what: str) -> Iterator[None]:
    """Turn the obscure error of a plate without rows into a clear one."""
    try:
        yield
    except (ZeroDivisionError, AssertionError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_in_plate = frame.f_globals.get("__name__") in _PLATE_MODULES
        if not (is_in_plate and "zero" in str(error)):
            raise
        raise ValueError(
            f"{what} gives a plate no rows. Leave empty ones out, or split the data into fewer."
        ) from error


class ChunkSum:
    """Sums chunks, each of which estimates the whole loss, weighted by their share of the rows."""

    def __init__(self, plate: str) -> None:
        self.plate = plate
        self.counts = torch.zeros(0, dtype=torch.int32, device="cpu")  # Of each row's visits.

    def add_all(
        self, chunks: Iterable, gradients: Callable[..., StepResult], outer: Sandbox
    ) -> StepResult:
        """Add each chunk's weighted gradients to `.grad`, where `outer` can take them back."""
        loss, params, number = 0.0, dict[str, Tensor](), 0
        for chunk in chunks:
            with Sandbox(random=False, buffers=None) as sandbox:
                sandbox.gradients.hold([*stored_params().values(), *params.values()])
                with explaining_empty_data(f"Chunk {number}"):
                    result = gradients(as_arguments(chunk), {}, self.plate)
                params.update(result.params)
                for holder in (sandbox, outer):
                    holder.gradients.include(params.values())
                weight = self._count_rows(result, number)
                sandbox.gradients.scale(weight)
                sandbox.keep()
            loss, number = loss + result.loss * weight, number + 1
            del chunk  # Or two chunks would be alive while the next is made.
        return StepResult([loss], params)

    def _count_rows(self, result: StepResult, number: int) -> float:
        """Note which rows the chunk had, and give its weight."""
        if self.plate not in result.plates:
            raise ValueError(f"The model has no plate {self.plate!r} with a size. Check the name.")
        size, given = result.plates[self.plate]
        given = torch.as_tensor(given).cpu()
        if number == 0:
            self.counts = self.counts.new_zeros(size)
        if size != len(self.counts):
            raise ValueError(
                f"Plate {self.plate!r} has size {size} in chunk {number}, but had "
                f"{len(self.counts)}. {_HINT}"
            )
        rows = given.long()
        is_integer = not (given.dtype is torch.bool or given.is_floating_point())
        if not is_integer or ((rows < 0) | (rows >= size)).any():
            raise ValueError(f"The rows of chunk {number} must be integers from 0 to {size - 1}.")
        self.counts.index_add_(0, rows, self.counts.new_ones(len(rows)))
        if len(repeated := rows[self.counts[rows] > 1].unique()):
            raise ValueError(
                f"Chunks overlap: chunk {number} repeats rows {some_of(repeated.tolist())} of "
                f"plate {self.plate!r}. {_HINT}"
            )
        is_shuffled_whole = len(rows) == size and (rows.diff() < 0).any()
        if is_shuffled_whole and any(size in param.shape for param in result.params.values()):
            raise ValueError(
                f"One chunk has all rows of plate {self.plate!r} in another order, and Pyro then "
                "does not reorder local parameters to match. Sort its rows, or use two chunks."
            )
        return len(rows) / size

    def check_covered(self) -> None:
        if not len(self.counts):
            raise ValueError("There were no chunks. A generator can be used only once.")
        if missing := (self.counts == 0).nonzero().flatten().tolist():
            raise ValueError(
                f"Chunks miss {len(missing)} of the {len(self.counts)} rows of plate "
                f"{self.plate!r}: {some_of(missing)}. Cover each row once (a DataLoader: "
                "drop_last=False)."
            )
