"""Training under a Lightning `Trainer`. Needs the `lightning` extra."""

import os
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import pyro
import torch
from pyro.infer import ELBO
from pyro.optim import PyroOptim
from torch import Tensor, nn

from pyro_amp._internal import pickling
from pyro_amp._internal._upstream import stored_params, tree_leaves, tree_map_only
from pyro_amp._internal.modules import eval_mode
from pyro_amp._internal.python_state import PythonState, preserved
from pyro_amp.distributed.stepper import DistributedStepper
from pyro_amp.objectives.elbo import AmpELBO
from pyro_amp.train.checkpoint import format as file_format
from pyro_amp.train.group import Group
from pyro_amp.train.state import RunState
from pyro_amp.train.stepper import Stepper

try:
    from lightning.pytorch import LightningModule
    from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
except ImportError as error:
    raise ImportError("pyro_amp.lightning needs Lightning: run `pip install lightning`.") from error

__all__ = ["SVIModule"]
Batch = Tensor | tuple | list | dict
_MIXED = {"bf16-mixed": torch.bfloat16}


class SVIModule(LightningModule):
    """Takes an SVI step on each training batch, and logs `train_loss` and `val_loss`.

    A batch that is a tuple or a list gives the model's arguments, a dict its keyword arguments,
    and anything else its one argument. Over several devices, training is data-parallel.
    """

    def __init__(
        self, model: Callable, guide: Callable, optim: PyroOptim, loss: ELBO | Callable
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        # Kept out of the module tree: DDP and `state_dict` cannot cope with lazy parameters.
        self._stepper = _new_stepper(model, guide, optim, loss)
        self._counter = nn.Parameter(torch.zeros(()))  # Lightning counts an optimizer's steps.
        self._parent_pid = os.getpid()
        self._first_batch: Batch | None = None
        self._networks: list[nn.Module] = []

    @property
    def model(self) -> Callable:
        return self._stepper.parts.model

    @property
    def guide(self) -> Callable:
        return self._stepper.parts.guide

    @property
    def optim(self) -> PyroOptim:
        return self._stepper.parts.optim

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self._counter], lr=0.0)

    def setup(self, stage: str) -> None:
        if not isinstance(self.trainer.strategy, DDPStrategy | SingleDeviceStrategy):
            raise ValueError("SVIModule runs on one device, or with a 'ddp' strategy. Choose one.")
        self._honour_precision(self.trainer.precision)
        run, is_alone = self._stepper.state, self.trainer.world_size == 1
        # The process group exists only now.
        self._stepper = Stepper(run) if is_alone else DistributedStepper(run, Group.of())

    def _honour_precision(self, precision: str) -> None:
        if precision == "32-true":
            return
        elbo, dtype = self._stepper.state.elbo, _MIXED.get(precision)
        if dtype is None or not isinstance(elbo, AmpELBO) or elbo.dtype not in (None, dtype):
            raise ValueError(
                f"Trainer(precision={precision!r}) is not safe with this loss. Leave the Trainer's "
                "precision at its default, and choose one in the loss: AmpTraceELBO(dtype=...). "
                "For float64, make the model's tensors float64."
            )
        elbo.dtype = dtype  # It lowers what is safe to lower, and turns Lightning's autocast off.

    @torch.inference_mode(False)  # `validate` runs in it, and what is made there cannot train.
    def _move_to_device(self) -> None:
        for module in self._stepper.state.modules().values():
            module.to(self.device)
        for param in stored_params().values():
            param.data = param.data.to(self.device)

    def on_fit_start(self) -> None:
        self._move_to_device()

    def on_validation_start(self) -> None:
        self._move_to_device()
        self._networks = list(self._stepper.state.modules().values())

    def training_step(self, batch: Batch, batch_index: int) -> None:
        if self._first_batch is None and os.getpid() != self._parent_pid:
            self._first_batch = tree_map_only(Tensor, Tensor.cpu, batch)
        losses, error, _ = self._stepper.run(*_arguments(batch))
        if error is not None:
            raise error
        (loss,) = losses
        self.optimizers().step()  # type: ignore[union-attr]
        self._log("train_loss", loss, batch, on_step=True)
        self.log("skipped_steps", float(self._stepper.state.skips.total), batch_size=1)

    def validation_step(self, batch: Batch, batch_index: int, dataloader_idx: int = 0) -> None:
        # A sanity check may create the parameters, and those made in inference mode cannot train.
        with torch.inference_mode(False), eval_mode(self._networks), self._leaving_nothing():
            copy = tree_map_only(Tensor, Tensor.clone, batch)
            loss = self._stepper.evaluate_loss(*_arguments(copy))
        self._log("val_loss", loss, batch, on_step=False)

    def _leaving_nothing(self) -> AbstractContextManager:
        """Put back what held-out rows change in a trained model, such as a GP's data."""
        run = self._stepper.state
        if not run.params or run.undo_load:  # Lazy parts that are made or loaded now must stay.
            return nullcontext()
        return preserved(PythonState(run.roots()), with_new_items=False)

    def _log(self, name: str, loss: float, batch: Batch, on_step: bool) -> None:
        tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.dim()]
        size = len(tensors[0]) if tensors else 1
        # All ranks have the same loss already; syncing by epoch only quiets Lightning.
        self.log(name, loss, prog_bar=True, batch_size=size, sync_dist=not on_step)

    def get_extra_state(self) -> dict:
        """Lightning puts this in checkpoints, and sends it back from a spawned worker."""
        return {**self._stepper.state.state_dict(), "batch": self._first_batch}

    def set_extra_state(self, state: dict) -> None:
        source = "the checkpoint"
        self._stepper.state.load_state_dict(file_format.check(state, source), source)
        if state.get("batch") is not None:  # With it, the parent's lazy guide can be built now.
            self._stepper.settle(*_arguments(state["batch"]))

    def on_save_checkpoint(self, checkpoint: dict) -> None:
        checkpoint["state_dict"]["_extra_state"]["batch"] = None  # Keep data out of files.

    def __getstate__(self) -> dict:
        state = super().__getstate__()
        run, state["_networks"] = state.pop("_stepper").state, []
        parts = self.model, self.guide, self.optim, run.elbo
        store = pyro.get_param_store().get_state()
        return {**state, "_packed": pickling.dumps((parts, store, run.state_dict()))}

    def __setstate__(self, state: dict) -> None:
        parts, store, run_state = pickle.loads(state.pop("_packed"))
        super().__setstate__(state)
        self._stepper = _new_stepper(*parts)
        if os.getpid() != self._parent_pid:  # A new process starts with an empty store.
            pyro.get_param_store().set_state(store)
            if run_state["params"]:
                self._stepper.state.load_state_dict(run_state, "the parent process")


def _new_stepper(
    model: Callable, guide: Callable, optim: PyroOptim, loss: ELBO | Callable
) -> Stepper:
    return Stepper(RunState(pyro.infer.SVI(model, guide, optim, loss), loss))


def _arguments(batch: Batch) -> tuple[tuple, dict]:
    if isinstance(batch, dict):
        return (), batch
    return tuple(batch) if isinstance(batch, list | tuple) else (batch,), {}
