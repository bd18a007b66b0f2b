"""What happened to each model, told on stderr when the process ends."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.util import Finalize

from pyro import poutine
from pyro.poutine.reparam_messenger import ReparamHandler

from pyro_amp.jit.budget import TOO_EARLY

QUIET, VERIFY = "PYRO_AMP_QUIET", "PYRO_AMP_VERIFY"
_MOST_LINES, _LONGEST_WAIT = 10, 2048
_CALLS_TO_PAY = 32  # About so many compiled calls save what a recording costs.


@dataclass
class Tally:
    """The calls of one kind that all models of one name have had."""

    calls: int = 0
    compiled: int = 0
    backends: Counter[str | None] = field(default_factory=Counter)
    backend_failure: str | None = None
    reason: str | None = None  # Why the last of the others was not.
    comparisons: int = 0
    loss_difference: float = 0.0  # The largest, as a share of stock's. So is the next.
    gradient_difference: float | None = None
    run_calls: int = 0  # Those of the latest run, which is the life of one `SVI` or ELBO.
    run_compiled: int = 0

    def start_run(self) -> int:
        """Gives how many calls to leave to Pyro: more than the last run had, if it gained nothing.

        So a program that makes many short fits does not pay for a recording in each.
        """
        wait = 0 if self.run_compiled >= _CALLS_TO_PAY else min(2 * self.run_calls, _LONGEST_WAIT)
        self.run_calls = self.run_compiled = 0
        return wait

    def describe(self, unit: str) -> str:
        text = f"{self.compiled} of {self.calls} {unit} compiled"
        for backend, count in self.backends.most_common(1):
            text += f", {'' if count == self.compiled else 'mostly '}on the {backend} back end"
            if backend == "replay" and self.backend_failure:
                text += f", because {self.backend_failure.removesuffix('.')}"
        if self.comparisons:
            text += (
                f". Comparisons with stock Pyro: {self.comparisons}. The largest relative "
                f"difference was {self.loss_difference:.1e} in the loss"
            )
        if self.gradient_difference is not None:
            text += f" and {self.gradient_difference:.1e} in the gradients"
        is_warm_up = self.compiled and self.reason == TOO_EARLY and self.calls < 2 * self.compiled
        if self.reason is not None and self.compiled < 0.9 * self.calls and not is_warm_up:
            text += f". Eager because {self.reason.removesuffix('.')}"
        return f"{text}."


tallies: dict[tuple[str, str], Tally] = {}  # By the model's name, and what is counted.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=tallies.clear)


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def name_of(model: Callable) -> str:
    while isinstance(model := poutine.unwrap(model), ReparamHandler):
        model = model.fn
    named = model if hasattr(model, "__qualname__") else type(model)
    return f"{named.__module__}.{named.__qualname__}".removeprefix("__main__.")


def tally_of(model: Callable, unit: str) -> Tally:
    if not tallies:  # Unlike `atexit`, this also runs at the end of a forked worker.
        Finalize(None, print_report, exitpriority=0)
    key = name_of(model), unit
    return tallies.get(key) or tallies.setdefault(key, Tally())


def lines() -> list[str]:
    """One for each model, those with the most calls first."""
    ordered = sorted(tallies.items(), key=lambda item: -item[1].calls)
    found = [f"pyro_amp: {name}: {tally.describe(unit)}" for (name, unit), tally in ordered]
    more = len(found) - _MOST_LINES
    return found if more <= 1 else [*found[:_MOST_LINES], f"pyro_amp: and {more} more."]


def print_report() -> None:
    """Tell of the calls since the last report."""
    if tallies and not is_set(QUIET):
        print(*lines(), sep="\n", file=sys.stderr, flush=True)
    tallies.clear()
