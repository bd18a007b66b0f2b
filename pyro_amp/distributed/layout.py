"""Which parameters all ranks share, and which are split along the sharded plate."""

import difflib
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from pyro.infer.autoguide import AutoContinuous, AutoGaussian, AutoStructured
from pyro.params.param_store import normalize_param_name
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor, nn

from pyro_amp._internal._upstream import stored_params
from pyro_amp._internal.params import ParamCollector
from pyro_amp._internal.warnings import some_of, warn
from pyro_amp.train.group import Group


def _frame(site: Message, plate: str | None) -> CondIndepStackFrame | None:
    """The frame of `plate`, if the site lies in it."""
    return next((frame for frame in site["cond_indep_stack"] if frame.name == plate), None)


class GlobalShare(Messenger):
    """Scales the sites outside a plate, which every rank scores, so that they add up to once."""

    def __init__(self, plate: str, ranks: int) -> None:
        self.plate, self.share = plate, 1 / ranks

    def _pyro_sample(self, msg: Message) -> None:
        if _frame(msg, self.plate) is None:
            msg["scale"] = msg["scale"] * self.share


def _observes_fixed_data(site: Message) -> bool:
    if site["type"] != "sample" or not site["is_observed"] or site["mask"] is False:
        return False
    is_subsampled = any(f.full_size not in (None, f.size) for f in site["cond_indep_stack"])
    value = site["value"]
    return isinstance(value, Tensor) and not value.requires_grad and not is_subsampled


class Probe(ParamCollector):
    """Collects parameters, the sharded plate's size on this rank, and their axes along it."""

    def __init__(self, plate: str | None) -> None:
        super().__init__()
        self._plate = plate
        self.rows: int | None = None
        self.plate_names: set[str] = set()
        self.axes: dict[str, int] = {}
        self.global_data: dict[str, tuple[int, float]] = {}  # A fingerprint for each site.

    def _postprocess_message(self, msg: Any) -> None:
        super()._postprocess_message(msg)
        self.plate_names.update(frame.name for frame in msg["cond_indep_stack"])
        frame = _frame(msg, self._plate)
        if frame is None and self._plate is not None and _observes_fixed_data(msg):
            data = msg["value"]
            self.global_data[msg["name"]] = data.numel(), data.nansum().item()
        if frame is None or frame.dim is None:
            return
        self.rows = frame.full_size or frame.size
        if msg["type"] == "param" and (event_dim := msg["kwargs"].get("event_dim")) is not None:
            axis = msg["value"].dim() + frame.dim - event_dim
            if axis >= 0:
                self.axes[msg["name"]] = axis


class _Description(NamedTuple):
    """What a rank tells the others about a parameter."""

    shape: tuple[int, ...]
    dtype: str
    declared_axis: int | None


def refuse_joint_guides(modules: Iterable[nn.Module], plate: str) -> None:
    """Raise if an autoguide packs a site of `plate` into parameters that cannot be split."""
    for module in modules:
        if isinstance(module, AutoContinuous | AutoGaussian | AutoStructured):
            trace = module.prototype_trace
            for name, site in trace.iter_stochastic_nodes() if trace is not None else ():
                if _frame(site, plate) is not None:
                    raise ValueError(
                        f"{type(module).__name__} packs site {name!r} into parameters that cannot "
                        f"be split along plate {plate!r}. Use AutoNormal or AutoDelta for the "
                        "sites in that plate, if need be in an AutoGuideList."
                    )


class Layout:
    """The parameters that the ranks have agreed on, in name order."""

    def __init__(self, group: Group, plate: str | None, named_local: Collection[str]) -> None:
        self._group, self._plate, self._named_local = group, plate, named_local
        self.params: dict[str, Tensor] = {}
        self.local_axes: dict[str, int] = {}
        self.rows: list[int] = []  # The plate's size on each rank.
        self.is_agreed = False

    def knows(self, params: dict[str, Tensor]) -> bool:
        return all(self.params.get(name) is param for name, param in params.items())

    def check_plate(self, probe: Probe) -> None:
        if self._plate is not None and (probe.rows is None or probe.rows < 1):
            raise ValueError(
                f"shard_plate is {self._plate!r}, but the model has no vectorised plate of that "
                f"name with a size. Its plates are: {sorted(probe.plate_names)}."
            )

    def extend(self, probe: Probe, also: dict[str, Tensor]) -> None:
        """Agree on the parameters that are new, and give global ones the first rank's values."""
        seen = {**also, **probe.params}
        new = {name: p for name, p in sorted(seen.items()) if self.params.get(name) is not p}
        described = {
            name: _Description(tuple(p.shape), str(p.dtype), probe.axes.get(name))
            for name, p in new.items()
        }
        views = self._group.exchange((probe.rows, described, probe.global_data))
        self.rows, reports, global_data = map(list, zip(*views))
        _check_same_names(reports)
        _check_same_data(global_data, self._plate)
        if not self.is_agreed:
            self._check_named_local(list(new))
        axes = {name: self._axis(name, [report[name] for report in reports]) for name in new}
        for name, axis in axes.items():
            self.local_axes.pop(name, None)
            if axis is None:
                self._group.copy_from_first(new[name])
            else:
                self.local_axes[name] = axis
        stored = stored_params()
        alive = {name: p for name, p in self.params.items() if stored.get(name, p) is p}
        self.params = dict(sorted({**alive, **new}.items()))
        self.is_agreed = True

    def _is_named_local(self, name: str) -> bool:
        return name in self._named_local or normalize_param_name(name) in self._named_local

    def _check_named_local(self, names: list[str]) -> None:
        spellings = {*names, *map(normalize_param_name, names)}
        for name in sorted(set(self._named_local) - spellings):
            others = sorted(spellings - set(self._named_local))
            if nearest := difflib.get_close_matches(name, others, n=1):
                raise ValueError(
                    f"local_params has {name!r}, which is unknown. Is it {nearest[0]!r}?"
                )
            warn(f"local_params has {name!r}, which is not yet one of {some_of(names)}.")

    def _axis(self, name: str, views: list[_Description]) -> int | None:
        """The axis along which `name` is split, or None if it is global."""
        shapes = [view.shape for view in views]
        if len({view.dtype for view in views}) > 1:
            raise ValueError(
                f"The ranks disagree on the dtype of {name!r}: {[v.dtype for v in views]}."
            )
        fitting = [
            axis
            for axis in range(len(shapes[0]) if self._plate is not None else 0)
            if all(
                shape == (*shapes[0][:axis], rows, *shapes[0][axis + 1 :])
                for shape, rows in zip(shapes, self.rows)
            )
        ]
        if views[0].declared_axis in fitting:
            return views[0].declared_axis
        if self._is_named_local(name):
            if not fitting:
                raise ValueError(
                    f"{name!r} is in local_params, so one axis must have each rank's number of "
                    f"rows, {self.rows}, and the others must agree; but its shapes are {shapes}."
                )
            return fitting[0]
        if len(set(shapes)) > 1:
            raise ValueError(
                f"The ranks disagree on the shape of {name!r}: {shapes}. If it has an entry for "
                "each row of a sharded plate, name it in local_params."
            )
        if fitting and self._group.size > 1 and self.rows[0] > 1:
            warn(
                f"{name!r} is treated as global, but has an axis as long as plate {self._plate!r}. "
                "If it has an entry for each row, name it in local_params."
            )
        return None


def _check_same_data(fingerprints: list[dict[str, tuple[int, float]]], plate: str | None) -> None:
    for name, (size, total) in fingerprints[0].items():
        others = [view.get(name, (size, total)) for view in fingerprints]
        if not all(n == size and math.isclose(t, total, rel_tol=1e-5) for n, t in others):
            warn(
                f"Site {name!r} is outside plate {plate!r}, so the ranks' terms are averaged, but "
                "its data differs between them. If it observes this rank's rows, the posterior "
                "will be too wide: move it into that plate."
            )


def _check_same_names(reports: list[dict[str, _Description]]) -> None:
    everyone = set().union(*reports)
    for rank, report in enumerate(reports):
        if missing := sorted(everyone - report.keys()):
            raise ValueError(
                f"The ranks disagree on parameter names: {some_of(missing)} appeared on another "
                f"rank but not on rank {rank}. Create each parameter on all ranks in the same step."
            )
