"""Keeping one pass's gradients apart from those already accumulated."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pyro_amp._internal._upstream import stored_params

GRADIENT_HOOK_SETTERS = Tensor.register_hook, Tensor.register_post_accumulate_grad_hook


def leaves_of(output: Tensor) -> list[Tensor]:
    """Every tensor that `output.backward()` would give a gradient, in a repeatable order."""
    leaves = [output] if output.requires_grad and output.grad_fn is None else []
    pending, seen = [output.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if (leaf := getattr(node, "variable", None)) is not None:
                leaves.append(leaf)
            pending.extend(parent for parent, _ in node.next_functions)
    return leaves


def accumulate(leaf: Tensor, grad: Tensor) -> None:
    """Add as autograd would. `grad` is given away."""
    held = leaf.grad
    if held is None:
        leaf.grad = grad
    elif held.is_sparse:
        leaf.grad = grad + held
    else:
        held.add_(grad)


class GradientStash:
    """Sets `.grad` aside, so that what comes next can be judged, then kept or dropped."""

    def __init__(self) -> None:
        self.sums_seen: list[Tensor] = []  # See `note_overflow`.
        self._held: dict[Tensor, Tensor | None] = {}

    def hold(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if leaf not in self._held:
                self._held[leaf], leaf.grad = leaf.grad, None

    def hold_all(self, output: Tensor, modules: Iterable[nn.Module]) -> None:
        """Hold all that `output.backward()` can reach, given the modules that computed it."""
        self.hold(leaves_of(output))
        # A reentrant checkpoint hides its leaves from the graph.
        self.hold(param for module in modules for param in module.parameters(recurse=False))
        self.hold(stored_params().values())

    def reveal(self, leaf: Tensor) -> None:
        """Get ready for other code to read or set `leaf.grad`."""
        self.hold([leaf])

    def note_overflow(self, leaf: Tensor) -> None:
        """Keep a number that is finite if `leaf.grad` is, which other code may be about to clip."""
        if leaf.grad is not None:
            self.sums_seen.append(leaf.grad.sum())

    def count_as_new(self, leaves: Iterable[Tensor]) -> None:
        """Give back what has been set aside for these, which this very pass has made."""
        for leaf in leaves:
            held, self._held[leaf] = self._held.get(leaf), None
            if held is not None:
                accumulate(leaf, held)

    def include(self, leaves: Iterable[Tensor]) -> None:
        """Count the gradients of leaves that did not exist at `hold` as new."""
        for leaf in leaves:
            self._held.setdefault(leaf, None)

    def gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Each leaf that has a new gradient, with it."""
        return [(leaf, leaf.grad) for leaf in self._held if leaf.grad is not None]

    @torch.no_grad()
    def scale(self, factor: float) -> None:
        if factor != 1:
            for _, grad in self.gradients():
                grad.mul_(factor)

    def keep(self) -> None:
        for leaf, held in self._held.items():
            new, leaf.grad = leaf.grad, held
            if new is not None:
                accumulate(leaf, new)
        self._held.clear()

    def drop(self) -> None:
        for leaf, held in self._held.items():
            leaf.grad = held
        self._held.clear()
