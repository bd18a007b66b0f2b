"""What a trial run did to Python state: taking it back, and sorting out what a graph can redo."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pyro_amp.jit import structure
from pyro_amp.jit.refusal import Refusal
from pyro_amp.jit.state.links import MISSING, PLAIN, Link
from pyro_amp.jit.state.observer import Observer
from pyro_amp.jit.state.snapshot import Snapshot


class Changes(NamedTuple):
    writes: list[tuple[Link, Any]]  # Of tensors and plain values, which each run repeats.
    scratch: list[Link]  # Where it leaves other objects, which only an eager run renews.
    refusal: Refusal | None
    attached: list[Link]  # Where it leaves what may lead the user's `backward` to a parameter.


def same_contents(container: Any, copy: Any) -> bool:
    if isinstance(container, np.ndarray):
        return container.tobytes() == copy.tobytes()
    return (dict(container) if isinstance(container, dict) else container) == copy


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict | set):
        container.clear()
        container.update(contents)
    elif hasattr(container, "popleft"):
        container.clear()
        container.extend(contents)
    else:
        container[... if isinstance(container, np.ndarray) else slice(None)] = contents


def _can_be_redone(value: Any) -> bool:
    leaves = structure.leaves("", value).values()
    return all(isinstance(leaf, (Tensor, *PLAIN)) for leaf in leaves)


def _has_history(value: Any) -> bool:
    leaves = structure.leaves("", value).values()
    return any(isinstance(leaf, Tensor) and not leaf.is_leaf for leaf in leaves)


def take_back(snapshot: Snapshot, observer: Observer) -> Changes:
    """Put everything back as it was before the run."""
    writes, scratch, lost, attached = [], [], [], []
    for link, old, new in snapshot.changed_links():
        is_users = link.address in snapshot.used_by_user
        if _has_history(new) or (is_users and not _can_be_redone(new)):
            attached.append(link)
        if is_users and new is not MISSING and _can_be_redone(new):
            writes.append((link, new))
        elif (
            new is MISSING
            or (is_users and id(old) in snapshot.touched)
            or isinstance(old, PLAIN)
            and old is not None
        ):
            lost.append(link)
        else:
            scratch.append(link)
    for key, (container, contents) in observer.first_contents.items():
        is_resized = key in snapshot.sizes and len(container) != len(contents)
        if is_resized or (key in snapshot.copies and not same_contents(container, contents)):
            lost.append(container)
            _refill(container, contents)
    for link, old, _ in snapshot.changed_links():
        link.write(old)
    if not lost:
        return Changes(writes, scratch, None, attached)
    refusal = Refusal(
        f"the model changes Python state, {snapshot.label(lost[-1])!r}, each time it runs",
        "Change it in the training loop instead.",
        snapshot.lines.get(id(lost[-1])),
    )
    return Changes(writes, scratch, refusal, attached)
