"""What the call stack says about a product: who asked for it, and whether it will run again."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FrameType

from torch.distributions import Distribution, Transform

from pyro_amp._internal import _upstream as upstream

PolicyMaker = Callable[[], AbstractContextManager]
_DISTRIBUTION_METHODS = frozenset(
    ["__init__", "sample", "rsample", "log_prob", "score_parts", "entropy"]
    + ["log_abs_det_jacobian", *upstream.TRANSFORM_METHODS]
)


@dataclass
class _Recompute:
    """A checkpointed function, to be run again in the precision it first ran in."""

    function: Callable
    make_policy: PolicyMaker

    def __call__(self, *args: object, **kwargs: object) -> object:
        with self.make_policy():
            return self.function(*args, **kwargs)


_RECOMPUTING = _Recompute.__call__.__code__


def _is_in_a_distribution(frame: FrameType) -> bool:
    is_method = frame.f_code.co_varnames[:1] == ("self",)
    return is_method and isinstance(frame.f_locals.get("self"), Distribution | Transform)


def ask_callers(make_policy: PolicyMaker) -> tuple[bool, bool]:
    """Whether a product may run low here, and whether it is checkpointed.

    If both, it will run low when it is recomputed too.
    """
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not _RECOMPUTING:
        # Names first: they are cheap, and reading a frame's locals keeps them alive.
        if code.co_name in _DISTRIBUTION_METHODS and _is_in_a_distribution(frame):
            return False, False
        if code.co_name in upstream.SCORING_FUNCTIONS:
            return False, False
        if code.co_qualname in upstream.CHECKPOINT_FUNCTIONS:
            frames.append(frame)
        frame = frame.f_back
    is_recomputing = frame is not None

    def wrap(function: Callable) -> Callable:
        return function if isinstance(function, _Recompute) else _Recompute(function, make_policy)

    is_wrapped = upstream.wrap_checkpoint_recomputes(frames, wrap)
    if is_wrapped is None:
        upstream.warn_moved("torch.utils.checkpoint", "checkpointed layers run in float32")
        return False, False
    is_checkpointed = is_recomputing or is_wrapped
    # Another library's checkpoint would recompute in float32, so its first pass must match.
    return is_checkpointed or not upstream.inside_custom_function(), is_checkpointed
