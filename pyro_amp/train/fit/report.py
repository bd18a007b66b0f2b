"""What a call of `fit` did."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np
import torch

from pyro_amp.jit import CompileStatus

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_REASONS = {
    None: "is still running",
    "num_steps": "reached num_steps",
    "converged": "converged",
    "validation": "stopped, as the held-out loss no longer improved,",
    "callback": "was stopped by the callback",
    "error": "was ended by an error or an interrupt",
}


@dataclass(repr=False)
class Report:
    """What the last `fit` did. Steps are counted from its start, before any checkpoint.

    Attributes:
        reason: Why it stopped: "num_steps", "converged", "validation", "callback" or "error".
            "converged" means that the optimizer has finished, not that the guide is close to the
            posterior: `pyro_amp.diagnose` tells that.
        losses: What `fit` returns.
        skipped_steps: How many of the steps made no update.
        recoveries: The step and the cause of each return to a good state.
        rate_changes: The step and the factor of each change that `fit` made to the rates.
        held_out: The step and the value of each held-out loss.
        best_step: The step with the lowest of those, on whose state the run ends.
        seconds: The time that it took.
        compile_status: The loss's, at the end, or None for a loss of Pyro's.
    """

    reason: str | None = None
    losses: list[float] = field(default_factory=list)
    skipped_steps: int = 0
    recoveries: list[tuple[int, str]] = field(default_factory=list)
    rate_changes: list[tuple[int, float]] = field(default_factory=list)
    held_out: list[tuple[int, float]] = field(default_factory=list)
    best_step: int | None = None
    seconds: float = 0.0
    compile_status: CompileStatus | None = None

    @property
    def steps(self) -> int:
        return len(self.losses)

    def state_dict(self) -> dict:
        saved = {name: value for name, value in vars(self).items() if name != "compile_status"}
        return {**saved, "losses": torch.from_numpy(np.fromiter(self.losses, np.float64))}

    def load_state_dict(self, state: dict) -> Self:
        """Take the fields that `state` has."""
        vars(self).update({name: state[name] for name in vars(self).keys() & state.keys()})
        self.losses = (
            torch.as_tensor(self.losses, device="cpu").tolist() if len(self.losses) else []
        )
        return self

    def __repr__(self) -> str:
        rows = []
        if last := [loss for loss in self.losses[-100:] if math.isfinite(loss)]:
            rows.append(("loss", f"{np.median(last):.6g} (median of the last {len(last)})"))
        rows.append(("skipped steps", f"{self.skipped_steps:,}"))
        rows += [("recovery", f"at step {step:,}: {cause}") for step, cause in self.recoveries]
        if self.rate_changes:
            factor = math.prod(factor for _, factor in self.rate_changes)
            rows.append(("rate", f"{factor:.3g} times what it was"))
        if self.best_step is not None:
            best = dict(self.held_out)[self.best_step]
            rows.append(("held-out loss", f"{best:.6g} at best, at step {self.best_step:,}"))
        if (status := self.compile_status) is not None:
            backend = getattr(status, "backend", None) or "yes"
            rows.append(("compiled", backend if status.compiled else f"no: {status.reason}"))
        if self.reason == "converged":
            rows.append(("converged", "means that the optimizer has finished. To see whether the"))
            rows.append(("", "guide is close to the posterior, call pyro_amp.diagnose."))
        title = f"fit {_REASONS[self.reason]} after {self.steps:,} steps and {self.seconds:.1f} s"
        return "\n".join([title, *(f"  {name:<15}{text}" for name, text in rows)])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the losses and the events of the run, and return the matplotlib axes."""
        try:
            import matplotlib.pyplot as plt
        except ImportError as error:
            raise ImportError("plot needs matplotlib: run `pip install matplotlib`.") from error
        ax = ax or plt.subplots()[1]
        losses = np.ma.masked_invalid(self.losses)
        steps = np.arange(1, self.steps + 1)
        ax.plot(steps, losses, linewidth=0.5, alpha=0.4, label="loss")
        if (width := self.steps // 100) > 1:
            medians = [
                np.ma.median(each[: 100 * width].reshape(100, -1), 1) for each in (steps, losses)
            ]
            ax.plot(*medians, color="C0", label=f"median of {width}")
        if losses.count() > 100:  # The first losses, and any that exploded, would flatten the rest.
            low, high = np.quantile(losses.compressed(), [0.001, 0.95])
            ax.set_ylim(low - 0.1 * (high - low) - 1e-3, high + (high - low) + 1e-3)
        whole_height = ax.get_xaxis_transform()
        for label, events, color in (
            ("rate changed", self.rate_changes, "gray"),
            ("recovery", self.recoveries, "red"),
        ):
            if events:
                at = [step for step, _ in events]
                ax.vlines(at, 0, 1, transform=whole_height, colors=color, ls=":", label=label)
        if self.held_out:  # It is a sum over other rows, so it gets its own axis.
            right = ax.twinx()
            right.plot(*zip(*self.held_out), "o-", color="C1", markersize=3)
            right.set_ylabel("held-out loss", color="C1")
        ax.set(xlabel="step", ylabel="loss", title=repr(self).partition("\n")[0])
        ax.legend()
        return ax
