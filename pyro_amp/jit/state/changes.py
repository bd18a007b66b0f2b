"""What a call did to Python state: what a graph can redo, and putting all of it back."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pyro_amp._internal.sandbox import Sandbox
from pyro_amp.jit import structure
from pyro_amp.jit.refusal import Refusal
from pyro_amp.jit.state.links import MISSING, PLAIN, Link
from pyro_amp.jit.state.observer import Copied, Observer
from pyro_amp.jit.state.snapshot import Snapshot


class Changes(NamedTuple):
    writes: list[tuple[Link, object]]  # Of tensors and plain values, which each run repeats.
    scratch: list[Link]  # Where a library leaves notes that only its own next call renews.
    attached: list[Link]  # Where it leaves what may lead the user's `backward` to a parameter.
    is_setting_up: bool  # Whether it made attributes or variables that were not there.
    refusal: Refusal | None  # If it did something that a graph cannot redo.


def same_contents(container: Iterable, copy: Any) -> bool:
    if isinstance(container, np.ndarray):
        return container.tobytes() == copy.tobytes()
    return (dict(container) if isinstance(container, dict) else container) == copy


def _refill(container: Any, contents: Iterable) -> None:
    if isinstance(container, dict | set):
        container.clear()
        container.update(contents)
    elif hasattr(container, "popleft"):
        container.clear()
        container.extend(contents)
    else:
        container[... if isinstance(container, np.ndarray) else slice(None)] = contents


def _can_be_redone(value: object) -> bool:
    leaves = structure.leaves("", value).values()
    return all(isinstance(leaf, (Tensor, *PLAIN)) for leaf in leaves)


def _has_history(value: object) -> bool:
    leaves = structure.leaves("", value).values()
    return any(isinstance(leaf, Tensor) and not leaf.is_leaf for leaf in leaves)


def _changed_containers(snapshot: Snapshot, observer: Observer) -> Iterable[Copied]:
    for key, copied in observer.first_contents.items():
        is_resized = key in snapshot.sizes and len(copied.container) != len(copied.contents)
        if is_resized or (key in snapshot.copies and not same_contents(*copied)):
            yield copied


def undo_in(sandbox: Sandbox, snapshot: Snapshot, observer: Observer) -> None:
    """Have `sandbox` put Python state back as it was before the call."""
    for link, old, _ in snapshot.changed_links():
        sandbox.on_roll_back(link.write, old)
    for copied in _changed_containers(snapshot, observer):
        sandbox.on_roll_back(_refill, *copied)


def sort_changes(
    snapshot: Snapshot, observer: Observer, is_scratch: Callable[[object, str], bool]
) -> Changes:
    """Sort what the call changed."""
    writes, scratch, attached, is_setting_up, refusal = [], [], [], observer.has_imported, None
    for link, old, new in snapshot.changed_links():
        name, is_users = snapshot.label(link), link.address in snapshot.used_by_user
        is_notes = not is_users and (name.startswith("_") or is_scratch(link.holder, name))
        is_setting_up |= old is MISSING
        if _has_history(new) and not is_notes:
            attached.append(link)
        if new is MISSING or (not is_users and old is not None and isinstance(old, PLAIN)):
            refusal = _changes_state(snapshot, link)
        elif is_notes:
            scratch.append(link)
        elif _can_be_redone(new):
            writes.append((link, new))
        else:
            refusal = Refusal(
                f"the model leaves a new {type(new).__name__} in {name!r}, which a graph cannot "
                "renew",
                "Keep only tensors and numbers there.",
                snapshot.lines.get(id(link.holder)),
            )
    for container, _ in _changed_containers(snapshot, observer):
        is_setting_up |= id(container) in snapshot.fields
        refusal = _changes_state(snapshot, container)
    return Changes(writes, scratch, attached, is_setting_up, refusal)


def _changes_state(snapshot: Snapshot, item: object) -> Refusal:
    return Refusal(
        f"the model changes Python state, {snapshot.label(item)!r}, each time it runs",
        "Change it in the training loop instead.",
        snapshot.lines.get(id(item)),
    )
