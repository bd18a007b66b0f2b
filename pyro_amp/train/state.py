"""All that a run needs to continue, to and from a dict."""

import copy
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import pyro.infer
from torch import Tensor, nn

from pyro_amp._internal import random_state
from pyro_amp._internal._upstream import start_optimizer, stored_params, tree_map_only
from pyro_amp._internal.files import StrPath, plain
from pyro_amp._internal.messenger_guides import observed_sites, without_parameters
from pyro_amp._internal.modules import find_modules
from pyro_amp._internal.params import ParamCollector
from pyro_amp._internal.python_state import PythonState, preserved
from pyro_amp._internal.sandbox import Sandbox
from pyro_amp._internal.warnings import some_of, warn
from pyro_amp.objectives.elbo import AmpELBO
from pyro_amp.optim import AmpOptim
from pyro_amp.optim.skips import SkipCounter
from pyro_amp.train import optimizers
from pyro_amp.train.checkpoint.format import FORMAT, VERSION
from pyro_amp.train.checkpoint.prediction import ReadyToPredict, outline_guides
from pyro_amp.train.checkpoint.values import Holders, Mismatch, Restoration, gather, module_tensors

_LIVE_RUNS: "weakref.WeakSet[RunState]" = weakref.WeakSet()


class RunState:
    """Saves and loads a run. A load sets what exists at once, and `settle` sets what is lazy.

    `parts` holds the model, guide, optimizer and loss, which a user may replace between steps.
    """

    def __init__(self, parts: pyro.infer.SVI, elbo: pyro.infer.ELBO | Callable) -> None:
        if isinstance(elbo, type):
            raise TypeError(f"loss must be an instance: write loss={elbo.__name__}().")
        self.parts, self.elbo = parts, elbo
        self.steps_taken = 0
        self.params: dict[str, Tensor] = {}  # Those of the last step.
        self.restoration: Restoration | None = None  # While some loaded values are unclaimed.
        self.undo_load: Callable[[], None] | None = None  # From `load_state_dict` until `settle`.
        self._module_arguments: list[nn.Module] = []
        self._skips = SkipCounter()  # For Pyro's optimizers, which count none.
        self._loaded: dict[str, Tensor] = {}  # The store's tensors that a load has filled.
        self._source: str | None = None  # Where they came from.
        self.needs_settling = True  # Until the first step is over, and after a load.
        self._ready: ReadyToPredict | None = None  # Likewise.
        self._first_noise: dict | None = None  # The random state in which lazy parts were made.
        self._observed: set[str] = set()  # Sites that a Messenger guide has seen observed.
        _LIVE_RUNS.add(self)

    def __setstate__(self, fields: dict) -> None:
        self.__init__(fields["parts"], fields["elbo"])  # type: ignore[misc]
        vars(self).update(fields)  # An earlier release had fewer.

    @property
    def skips(self) -> SkipCounter:
        optim = self.parts.optim
        return optim.skips if isinstance(optim, AmpOptim) else self._skips

    def roots(self) -> dict[str, object]:
        """The objects from which the paths in a checkpoint start."""
        model, guide = self.parts.model, self.parts.guide
        return {"model": model, "guide": guide, "arguments": self._module_arguments}

    def modules(self) -> dict[str, nn.Module]:
        return find_modules(self.roots())

    def state_dict(self) -> dict:
        """Gather this process's state. As with torch's, the tensors are not copies."""
        holders, training = Holders(self.roots()), self._training_state()
        state = {"format": FORMAT, "version": VERSION, **gather(holders, self.params)}
        if self.restoration is not None:
            self.restoration.add_unclaimed(state)
        observed = self._observed | observed_sites(self.parts.guide)
        observed = without_parameters(observed, training["optimizer"])
        lazy = {"guides": outline_guides(holders.modules), "observed": sorted(observed)}
        return plain({**state, **lazy, "first_random": self._first_noise, **training})

    def load_state_dict(self, state: dict, source: StrPath) -> None:
        """Take all of `state`, or on an error nothing. Messages call it `source`."""
        self._source = str(source)
        if self._would_overwrite_another(state["params"]):
            gc.collect()  # An SVI that has been dropped lives on in a cycle.
            if names := self._would_overwrite_another(state["params"]):
                warn(
                    f"Loading {source} overwrites {some_of(names)}, which another SVI's guide or "
                    "model uses: Pyro has one store. To keep both, load and use each inside its "
                    "own `with pyro.get_param_store().scope():`."
                )
        earlier = self._ready
        self._undo_prediction_setup()
        try:
            self._load(state, source)
        except BaseException:
            if earlier is not None:
                self._ready = ReadyToPredict(self.state_dict(), source, self.roots())
            raise
        self._observed = set(state.get("observed", ()))
        self._first_noise = state.get("first_random") or self._first_noise
        if not self.params:
            try:
                self._ready = ReadyToPredict(state, source, self.roots())
            except ValueError:
                self.undo_load()  # type: ignore[misc]
                raise

    def _undo_prediction_setup(self) -> None:
        if self._ready is not None:
            self._ready.take_down()
            self._ready = None

    @contextmanager
    def undone_on_error(self, more_roots: Mapping[str, object]) -> Iterator[None]:
        """Take back, on an error, all that loading and settling have done inside."""
        self._undo_prediction_setup()
        fields, training = dict(vars(self)), copy.deepcopy(self._training_state())
        python = PythonState({**self.roots(), **more_roots})
        with preserved(python) as sandbox:
            sandbox.save([*stored_params().values(), *module_tensors(self.modules()).values()])
            try:
                yield
            except BaseException:
                self._undo_prediction_setup()
                self._set_training_state(training)
                vars(self).update(fields)
                raise
            sandbox.keep()

    def _would_overwrite_another(self, saved: dict[str, Tensor]) -> list[str]:
        others = [run for run in _LIVE_RUNS if not run.is_of(self.parts.guide, self._source)]
        return [
            name
            for name, leaf in stored_params().items()
            if name in saved
            and any(run.uses(name, leaf) for run in others)
            and not leaf.detach().cpu().equal(saved[name].cpu())
        ]

    def is_of(self, guide: Callable, source: str | None) -> bool:
        return self.parts.guide == guide and self._source in (None, source)

    def uses(self, name: str, leaf: Tensor) -> bool:
        return self.params.get(name) is leaf or self._loaded.get(name) is leaf

    def snapshot(self) -> dict:
        """Copy the state, for `go_back`."""
        return tree_map_only(Tensor, Tensor.clone, self.state_dict())

    def go_back(self, snapshot: dict) -> None:
        """Take an earlier state's parameters, buffers and optimizer. Noise and counts go on."""
        optim, now = self.parts.optim, self._training_state()
        stepped = list(optim.optim_objs)
        self._load({**snapshot, **now, "optimizer": snapshot["optimizer"]}, "an earlier state")
        self.skips.accept()
        if not isinstance(optim, AmpOptim):  # As ours does, so that their rates can be changed.
            for param in stepped:
                if pyro.get_param_store().param_name(param) not in snapshot["optimizer"]:
                    start_optimizer(optim, param)

    def _load(self, state: dict, source: StrPath) -> None:
        earlier = copy.deepcopy(self._training_state())
        pending = self.restoration, self.undo_load
        restoration = Restoration(state, source, self.roots(), self.params)

        def undo_load() -> None:
            self._undo_prediction_setup()
            restoration.undo()
            self._set_training_state(earlier)
            self.restoration, self.undo_load = pending

        try:
            self._set_training_state(state)
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            undo_load()
            raise ValueError(f"Cannot load {source}: {error}") from error
        self.restoration, self.undo_load = restoration, undo_load
        self.needs_settling = True
        self._loaded = {k: leaf for k, leaf in stored_params().items() if k in state["params"]}

    def settle(
        self, args: tuple, kwargs: Mapping, dry_run: Callable[[tuple, Mapping], None]
    ) -> None:
        """Finish a load, now that there are arguments with which to create lazy parameters."""
        given = (*args, *kwargs.values())
        self._module_arguments[:] = [value for value in given if isinstance(value, nn.Module)]
        restoration, undo_load, used = self.restoration, self.undo_load, self.params
        self._observed |= observed_sites(self.parts.guide) if used else set()
        if restoration is None or undo_load is None:
            self._first_noise = self._first_noise or random_state.get_state()
            self.needs_settling = not used
            return
        self._undo_prediction_setup()
        try:
            restoration.claim_existing({})
            if not (used and restoration.is_complete):
                try:
                    with (
                        Sandbox(buffers=None) as sandbox,
                        restoration,
                        ParamCollector() as collector,
                    ):
                        sandbox.save(restoration.filled.values())  # A first call may initialise.
                        if self._first_noise is not None:  # Lazy parts draw what they drew then.
                            random_state.set_torch_state(self._first_noise["torch"])
                            if not random_state.is_shared():
                                random_state.set_state(self._first_noise)
                        dry_run(args, kwargs)
                finally:
                    if restoration.mismatch is not None:
                        raise restoration.mismatch
                used = collector.params
                restoration.claim_existing(used)
        except Mismatch:
            undo_load()
            raise
        self.restoration, self.undo_load = None if restoration.is_complete else restoration, None
        self._loaded = dict(used)
        restoration.commit(used)

    def _training_state(self) -> dict:
        return {
            "optimizer": optimizers.get_state(self.parts.optim),
            "loss": self.elbo.state_dict() if isinstance(self.elbo, AmpELBO) else {},
            "tiers": self.elbo.objective.state_dict() if isinstance(self.elbo, AmpELBO) else {},
            "random": random_state.get_state(),
            "steps": self.steps_taken,
            "skipped_steps": self.skips.total,
            "skipped_in_a_row": self.skips.in_a_row,
        }

    def _set_training_state(self, state: dict) -> None:
        optimizers.replace_state(self.parts.optim, state["optimizer"])
        if state["loss"] and isinstance(self.elbo, AmpELBO):
            self.elbo.load_state_dict(state["loss"])
        if isinstance(self.elbo, AmpELBO):
            self.elbo.objective.load_state_dict(state.get("tiers", {}))
        random_state.set_state(state["random"])
        self.steps_taken, self.skips.total = state["steps"], state["skipped_steps"]
        self.skips.in_a_row = state.get("skipped_in_a_row", 0)
