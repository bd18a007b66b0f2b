"""The stash of a separate pass, and what it does about hooks and a loss's own use of `.grad`."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal.gradients import GradientStash
from pyro_amp.jit import Refusal, is_recording


class Replacement(NamedTuple):
    """The whole `.grad`, earlier gradients included, of a leaf whose `.grad` the loss has used."""

    leaf: Tensor
    grad: Tensor | None
    is_in_place: bool  # False if the loss assigned another tensor.

    def deliver(self) -> None:
        if self.is_in_place:
            self.leaf.grad.copy_(self.grad)  # type: ignore[union-attr, arg-type]
        else:
            self.leaf.grad = self.grad


class HookHoldingStash(GradientStash):
    """A stash that also holds back gradient hooks, to run them once, on true gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.hooks: dict[Tensor, list[tuple[dict, dict]]] = {}
        self._revealed: dict[Tensor, Tensor | None] = {}  # With the copy that the loss changes.
        self._earlier: list[tuple[Tensor, Tensor]] = []
        self._versions: dict[Tensor, int] = {}  # Of the gradients that are set aside.

    def hold(self, leaves: Iterable[Tensor]) -> None:
        for leaf in self.hooks:  # A hook sees each backward pass apart.
            if leaf.grad is not None:
                self._earlier.append((leaf, leaf.grad))
                leaf.grad = None
        super().hold(leaves := [leaf for leaf in leaves if leaf not in self._revealed])
        for leaf in leaves:
            if (held := self._held[leaf]) is not None:
                self._versions.setdefault(held, upstream.version_of(held))
            for hooks in filter(None, upstream.gradient_hooks(leaf)):
                self.hooks.setdefault(leaf, []).append((hooks, hooks.copy()))
                hooks.clear()

    def reveal(self, leaf: Tensor) -> None:
        """Let `leaf.grad` be what it would be with no stash, until this one is closed."""
        if leaf in self._revealed:
            return
        self.hold([leaf])
        if leaf in self.hooks and is_recording():  # They would be in the graph, unguarded.
            raise Refusal(
                "the loss uses the `.grad` of a parameter with hooks", "Remove the hooks."
            )
        new = [grad for owner, grad in self.gradients() if owner is leaf]
        self._release_hooks(leaf)
        held = self._held[leaf]
        leaf.grad = self._revealed[leaf] = None if held is None else held.clone()
        for grad in new:
            leaf.backward(grad)

    def gradients(self) -> list[tuple[Tensor, Tensor]]:
        found = *self._earlier, *super().gradients()
        return [(leaf, grad) for leaf, grad in found if leaf not in self._revealed]

    def was_bypassed(self) -> bool:
        """Whether a gradient that is set aside has been written to, as through a flat buffer."""
        return any(upstream.version_of(held) != then for held, then in self._versions.items())

    def replacements(self) -> list[Replacement]:
        return [
            Replacement(leaf, leaf.grad, copy is not None and leaf.grad is copy)
            for leaf, copy in self._revealed.items()
        ]

    def _release_hooks(self, leaf: Tensor) -> None:
        for hooks, before in self.hooks.pop(leaf, ()):
            hooks.update(before)

    def close(self) -> None:
        for leaf in list(self.hooks):
            self._release_hooks(leaf)
        self.drop()
