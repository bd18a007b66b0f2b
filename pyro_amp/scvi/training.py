"""scvi-tools' training with our step, and without Lightning's loop where nothing needs it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas
import torch
from lightning.pytorch import Callback
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO
from scvi.dataloaders import DataSplitter, DeviceBackedDataSplitter
from scvi.model.base import PyroJitGuideWarmup, PyroSviTrainMixin
from scvi.module.base import PyroBaseModuleClass
from scvi.train import PyroTrainingPlan, Trainer, TrainRunner
from scvi.utils import track

from pyro_amp._internal.warnings import warn
from pyro_amp.objectives.elbo import AmpTraceELBO, AmpTraceEnumELBO, AmpTraceMeanFieldELBO
from pyro_amp.optim import Adam
from pyro_amp.scvi import _upstream as upstream
from pyro_amp.scvi.epochs import Epochs
from pyro_amp.train.svi import SVI

_ELBOS: dict[type, Callable] = {
    Trace_ELBO: AmpTraceELBO,
    TraceMeanField_ELBO: AmpTraceMeanFieldELBO,
    TraceEnum_ELBO: AmpTraceEnumELBO,
}
_ELBO_OPTIONS = (
    "num_particles max_plate_nesting vectorize_particles strict_enumeration_warning retain_graph"
)
# The runner's arguments that our loop honours. Any other, if set, needs Lightning's.
_OUR_LOOP = {"max_epochs", "accelerator", "devices", "enable_progress_bar", "log_every_n_steps"}


def make_plan(stock: Callable, module: PyroBaseModuleClass, **options: Any) -> PyroTrainingPlan:
    """scvi-tools' plan with our Adam, unless the user passed an optimizer, whose state stays."""
    plan = stock(module, **options)
    if type(plan) is PyroTrainingPlan and options.get("optim") is None:
        plan.optim = plan.svi.optim = Adam(plan.optim.pt_optim_args)
    return plan


def make_runner(stock: Callable, model: PyroSviTrainMixin, **options: Any) -> TrainRunner:
    """scvi-tools' runner, with our step, and our loop too if nothing needs Lightning's."""
    plan, splitter = options["training_plan"], options["data_splitter"]
    has_callbacks = any(type(c) is not PyroJitGuideWarmup for c in options.get("callbacks", ()))
    others = options.keys() - _OUR_LOOP - {"training_plan", "data_splitter", "callbacks"}
    runner = stock(model, **options)
    if cause := _obstacle(plan, runner.trainer):
        warn(f"Training takes scvi-tools' own path, which is slower: {cause}.")
        return runner
    if (ours := _ELBOS.get(type(plan.loss_fn))) is not None:
        settings = {name: getattr(plan.loss_fn, name) for name in _ELBO_OPTIONS.split()}
        plan.loss_fn = ours(**settings, dtype=torch.float32, compile=True)
    plan.svi = SVI(plan.svi.model, plan.svi.guide, plan.svi.optim, plan.loss_fn)
    is_plain = type(plan) is PyroTrainingPlan and _has_plain_loader(splitter)
    is_unset = all(options[name] is None or options[name] is False for name in others)
    if is_plain and is_unset and not has_callbacks and runner.trainer.logger is not None:
        runner.trainer.fit = partial(_fit, runner.trainer)
    else:
        runner.trainer.callbacks.append(_Announce())
    return runner


class _Announce(Callback):
    """Tells the compiler how long the run is, so that it uses the right back end from the start."""

    def on_train_start(self, trainer: Trainer, plan: PyroTrainingPlan) -> None:
        plan.loss_fn.objective.expect(trainer.estimated_stepping_batches - trainer.global_step)


def _obstacle(plan: PyroTrainingPlan, trainer: Trainer) -> str | None:
    loss = getattr(plan, "loss_fn", None)
    if type(plan).training_step is not PyroTrainingPlan.training_step:
        return f"{type(plan).__name__} has a training step of its own"
    if type(loss) not in _ELBOS and not hasattr(loss, "objective"):
        return f"the loss is a {type(loss).__name__}. Use Trace_ELBO, or one of pyro_amp's"
    if trainer.world_size > 1 or trainer.precision != "32-true":
        return "`strategy` or `precision` is set. Leave them out, or see DistributedSVI"
    return None


def _has_plain_loader(splitter: DataSplitter) -> bool:
    is_known = type(splitter) in (DataSplitter, DeviceBackedDataSplitter)
    is_dense = is_known and not splitter.load_sparse_tensor
    return is_dense and splitter.data_loader_kwargs.keys() <= {"batch_size"}


@torch.enable_grad()  # As Lightning does.
def _fit(
    trainer: Trainer, plan: PyroTrainingPlan, splitter: DataSplitter, ckpt_path: None = None
) -> None:
    """Stand in for `Trainer.fit`, and take the same steps on the same batches and noise."""
    device, history, steps = trainer.strategy.root_device, [], 0
    plan.to(device)
    splitter.setup("fit")
    loader = splitter.train_dataloader()
    plan.loss_fn.objective.expect(trainer.max_epochs * len(loader))
    epochs = Epochs(loader, plan.module, device)
    batches = iter(epochs)
    args, kwargs = next(iter(epochs))
    epochs.adapt(plan.module.guide)(*args, **kwargs)  # As `PyroJitGuideWarmup` does.
    model, guide = map(epochs.adapt, (plan.svi.model, plan.svi.guide))
    svi = SVI(model, guide, plan.svi.optim, plan.loss_fn)
    is_quiet = trainer.progress_bar_callback is None
    bar = track(None, "Training", is_quiet, "tqdm", total=trainer.max_epochs)
    try:
        for epoch in range(trainer.max_epochs):
            losses = []
            for args, kwargs in epochs if epoch else batches:
                if plan.use_kl_weight:
                    kwargs = {**kwargs, "kl_weight": upstream.kl_weight(plan, epoch, steps)}
                losses.append(svi.step(*args, **kwargs))
                steps += 1
            history.append(sum(losses) / len(losses))
            if not is_quiet:
                bar.set_postfix_str(f"elbo_train={history[-1]:.4g}", refresh=False)
                bar.update()
    finally:
        if not is_quiet:
            bar.close()
        table = pandas.DataFrame({"elbo_train": history}).rename_axis("epoch")
        trainer.logger.history["elbo_train"] = table
