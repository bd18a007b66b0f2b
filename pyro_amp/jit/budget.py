"""Deciding when a recording is likely to pay. It depends on counts alone, which a run saves."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor
from torch.nn.parameter import is_lazy

from pyro_amp.jit import structure
from pyro_amp.jit.backends.costs import Work
from pyro_amp.jit.refusal import Refusal

Mode = bool | Literal["auto", "strict"]
# Eager calls before the first recording. Packages try many seeds for a step or two each.
FIRST_WAIT = 2
_RUNS_TO_PAY = 24  # About so many compiled runs save what one recording costs.
_WAIT_GROWTH = 16  # For each recording beyond the first that has not paid.
_MOST_UNPAID_IF_STRICT = 12
_FIRST_RETRY, _LONGEST_RETRY = 48, 2048  # Eager calls before a refusal is looked at again.
# By default, a run that ends right after recording may lose this share of its time, plus seconds.
_SHARE_AT_RISK, _SECONDS_AT_RISK = 0.1, 0.25
_SECONDS_TO_COMPILE = 0.5
_LEAST_GAIN = 0.15  # The share of a step that compiling must be able to save.
_MOST_KINDS = 1024

TOO_EARLY = "the step has not yet run often enough for recording to pay"
KEEPS_CHANGING = Refusal(
    "the step keeps changing",
    "Use few batch shapes, make the model and guide once, pass data as tensors, and keep changing "
    "values out of `if`, `float` and shapes.",
)
GAINS_LITTLE = Refusal(
    "the step is mostly large matrix products, which compiling does not speed up",
    "Low precision does, where the hardware has it.",
)


def kind_of(args: tuple) -> str:
    """A name for calls with the same code and shapes, which is the same in every process."""
    parts = []
    for leaf in structure.first_leaves(args):
        if isinstance(leaf, Tensor):
            parts.append("?" if leaf.is_nested or is_lazy(leaf) else str(tuple(leaf.shape)))
        elif callable(leaf):
            parts.append(str(getattr(leaf, "__qualname__", type(leaf).__qualname__)))
    return " ".join(parts)


@dataclass
class Account:
    """What recording has cost and brought for one kind of call."""

    waited: int = 0  # Eager calls since the last try, or since parameters were made.
    least_wait: float = 0
    unpaid: float = 0.0  # Recordings, less what their runs have paid off.
    graphs: list[str] = field(default_factory=list)  # Digests.
    runs_counted: int = 0
    refusal: Refusal | None = None

    def wait(self, mode: Mode) -> float:
        """How many eager calls must come before the next try."""
        if mode == "strict":
            return math.inf if self.unpaid > _MOST_UNPAID_IF_STRICT else 0
        growth = _WAIT_GROWTH ** max(self.unpaid - 1, 0)
        return max(self.least_wait, FIRST_WAIT * growth)

    @property
    def has_paid(self) -> bool:
        """Whether a graph is known to be worth recording, so that it needs no further wait."""
        return bool(self.graphs) and self.unpaid < 1

    @property
    def reason_to_wait(self) -> str:
        """It is early; or a graph has been recorded, and has long served next to no call."""
        is_unused = self.unpaid > 0.5 and self.waited > _RUNS_TO_PAY
        return str(KEEPS_CHANGING) if is_unused else TOO_EARLY

    def note_refusal(self, refusal: Refusal, was_recorded: bool) -> None:
        """Try again later, and ever more rarely, in case its cause has gone."""
        first = _FIRST_RETRY * (4 if was_recorded else 1)
        self.least_wait = min(max(2 * self.least_wait, first), _LONGEST_RETRY)
        self.refusal, self.waited = refusal, 0

    def note_recording(self, digest: str) -> None:
        self.unpaid += 1
        self.graphs = [*(known for known in self.graphs[-63:] if known != digest), digest]
        self.refusal, self.waited, self.least_wait = None, 0, 0


class Budget:
    """The account of each kind of call. `runs_of` tells how often a graph has run."""

    def __init__(self, runs_of: Callable[[str], int]) -> None:
        self._runs_of = runs_of
        self._accounts: dict[str, Account] = {}

    def account(self, kind: str) -> Account:
        account = self._accounts.setdefault(kind, Account())
        if len(self._accounts) > _MOST_KINDS:
            del self._accounts[next(iter(self._accounts))]
        runs = sum(map(self._runs_of, account.graphs))
        paid = max(runs - account.runs_counted, 0) / _RUNS_TO_PAY
        account.unpaid, account.runs_counted = max(account.unpaid - paid, 0), runs
        return account

    def state_dict(self) -> dict[str, dict]:
        return {
            kind: {**vars(account), "graphs": list(account.graphs), "refusal": None}
            for kind, account in self._accounts.items()
        }

    def load_state_dict(self, state: dict[str, dict]) -> None:
        earlier, self._accounts = self._accounts, {}
        for kind, fields in state.items():
            account = self._accounts[kind] = Account(**fields)
            account.refusal = earlier[kind].refusal if kind in earlier else None


def calls_to_afford(work: Work) -> float:
    """After how many eager calls the default can afford to record one that does this work.

    Infinite if compiling would gain too little.
    """
    if not work.seconds:
        return 0
    if work.python + 0.7 * work.elementwise < _LEAST_GAIN * work.seconds:
        return math.inf
    # The operators run three more times, and their Python is slow while it is recorded.
    cost = 3 * work.seconds + 15 * work.python
    # Replay saves no arithmetic, so where that is most of a step, it earns no compiler's time.
    cost += _SECONDS_TO_COMPILE * work.elementwise / work.seconds
    return (cost - _SECONDS_AT_RISK) / (_SHARE_AT_RISK * work.seconds)
