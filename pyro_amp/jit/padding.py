"""Recording `x[mask]` in one graph, whatever the number of rows that it selects.

The selection is padded to a fixed length with copies of its first row. That length is a prime
that no other dimension has, so it is recognised wherever it turns up, in backward too. Operators
that treat each row by itself run as they are. Those that reduce or write back leave the padding
out. Any other use is refused, and the caller then records the exact length. A library may compute
with the length unseen, so the caller also records with other primes, and compares the constants.
`padded_calls.py` keeps the length from the user's code.
"""

import math
from collections.abc import Collection, Iterable
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_amp._internal import _upstream as upstream
from pyro_amp._internal._upstream import OpOverload
from pyro_amp._internal.nested import find
from pyro_amp.jit.graph import Graph
from pyro_amp.jit.recorder import Recorder
from pyro_amp.jit.refusal import Refusal

aten = torch.ops.aten
# A graph serves a range of lengths that spans this factor, or all up to a usual batch size: there
# the length swings most, and a step that tries the wrong range first takes twice as long.
_MOST_PADDING, _FEW_ROWS = 4, 512
# These treat each row by itself, as pointwise operators do.
_ROW_BY_ROW = frozenset(
    "_to_copy _unsafe_view alias binary_cross_entropy binary_cross_entropy_backward "
    "binary_cross_entropy_with_logits copy detach empty_like expand fill full_like gelu "
    "gelu_backward log_sigmoid_backward log_sigmoid_forward masked_fill new_empty_strided "
    "ones_like permute select_backward slice_backward squeeze stack t transpose "
    "unsqueeze view where zero zeros_like".split()
)
# These do if the `dim` that they work along is not padded in any operand.
_ALONG_A_DIM = frozenset(
    "_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data argmax argmin cat "
    "cummax cummin cumprod cumsum glu glu_backward kthvalue linalg_cross linalg_vector_norm "
    "logcumsumexp mean prod scatter scatter_add select sort split split_with_sizes std topk "
    "unbind var var_mean".split()
)
# Their indices may be padded anywhere, but not the dimension in which they look up.
_LOOKUPS = frozenset({"embedding", "gather", "index_select"})
_NEED_ONLY_A_DTYPE = frozenset({"new_empty", "new_full", "new_ones", "new_zeros"})
_TAKE_A_VALUE = frozenset({"fill", "full", "full_like", "masked_fill", "new_full", "scalar_tensor"})
# What a reduction or a product is not changed by.
_NEUTRAL: dict[str, float] = {
    **dict.fromkeys("addmm any bmm count_nonzero dot mm mv nansum sum".split(), 0),
    **dict.fromkeys(["embedding_dense_backward", "index_add"], 0),
    **dict.fromkeys(["_is_all_true", "all"], 1),
    "logsumexp": -math.inf,
}
# The positions of the terms, where not all operands are.
_TERMS_AT = {"addmm": [1, 2], "embedding_dense_backward": [0], "index_add": [3]}
_IGNORE_COPIES = frozenset({"amax", "amin", "max", "min"})


class _Selection(NamedTuple):
    mask: Tensor
    positions: Tensor  # As from `nonzero`, padded.
    is_real: Tensor  # For each row, whether it is not padding.
    real_rows: Tensor  # How many.
    most_rows: int  # That the graph allows.


def selects_by_mask(func: OpOverload, args: tuple) -> bool:
    """Whether the values of a mask decide the shape of this call's result, or of an operand."""
    if func is aten.nonzero.default or func is aten.masked_select.default:
        return True
    if func is not aten.index.Tensor and func not in upstream.INDEX_WRITES:
        return False
    fills = func is not aten.index.Tensor and args[2].numel() == 1
    return not fills and any(index is not None and index.dtype is torch.bool for index in args[1])


def lengths_in(graph: Graph) -> set[int]:
    return {length for op in graph.operations for value in op.results for length in value.shape}


def constants_in(graph: Graph) -> list[tuple]:
    """Each operator, with those of its arguments that are numbers to compute with, not sizes."""
    found = []
    for op in graph.operations:
        name = op.func.overloadpacket.__name__.removesuffix("_")
        takes_no_sizes = "pointwise" in upstream.tags(op.func) or name in _TAKE_A_VALUE
        kinds = (int, float) if takes_no_sizes else float
        given = *op.args, *op.kwargs.values()
        found.append((op.func, [repr(item) for item in given if isinstance(item, kinds)]))
    return found


class Padding(upstream.DispatchMode):
    """Stands between a function and its recorder, which notes each `bool(tensor)` as a check."""

    def __init__(self, recorder: Recorder, taken_lengths: Collection[int]) -> None:
        super().__init__()
        self.selections: dict[int, _Selection] = {}  # By padded length.
        self._recorder, self._taken = recorder, taken_lengths
        self._made_contiguous: set[int] = set()  # Padded lengths.

    def refuse(self, what: object) -> Refusal:
        return self._recorder.refuse(f"{what} is used on selected rows", "Use torch.where.")

    def padded_dims(self, tensor: Tensor) -> list[int]:
        return [dim for dim, length in enumerate(tensor.shape) if length in self.selections]

    def __torch_dispatch__(
        self, func: OpOverload, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        with upstream.without_function_modes():
            kwargs = kwargs or {}
            if self._recorder.is_paused:
                return func(*args, **kwargs)
            if func is aten.nonzero.default:
                return self._select(args[0]).positions.clone()
            if func is aten.index.Tensor or func in upstream.INDEX_WRITES:
                return self._index(func, *args, **kwargs)
            return self._other(func, args, kwargs)

    def _select(self, mask: Tensor) -> _Selection:
        mask = self._without_padding(mask != 0, False)
        with self._recorder.paused():
            known = next((s for s in self.selections.values() if s.mask.equal(mask)), None)
            selected = int(mask.sum())
        if known is not None and known.mask.equal(mask):
            return known
        rows = mask.sum()
        most = math.prod(s.most_rows if (s := self.selections.get(n)) else n for n in mask.shape)
        while most > _FEW_ROWS and selected <= most // _MOST_PADDING:
            most //= _MOST_PADDING
        fewest = most // _MOST_PADDING + 1 if most > _FEW_ROWS else 0
        bool((rows >= fewest) & (rows <= most))
        length = next(filter(self._is_free, count(max(most + 1, 11))))
        positions = aten.nonzero_static.default(mask, size=length, fill_value=0)
        is_real = torch.arange(length, device=mask.device) < rows
        positions = positions.where(is_real[:, None], positions[:1])
        self.selections[length] = _Selection(mask, positions, is_real, rows, most)
        return self.selections[length]

    def _is_free(self, length: int) -> bool:
        is_prime = all(length % factor for factor in range(2, math.isqrt(length) + 1))
        return is_prime and length not in self._taken and length not in self.selections

    def _is_real(self, tensor: Tensor, dim: int) -> Tensor:
        is_real = self.selections[tensor.shape[dim]].is_real.to(tensor.device)
        return is_real.view(-1, *[1] * (tensor.dim() - dim - 1))

    def _without_padding(self, tensor: Tensor, neutral: float) -> Tensor:
        for dim in self.padded_dims(tensor):
            tensor = tensor.masked_fill(~self._is_real(tensor, dim), neutral)
        return tensor

    def _with_copies(self, tensor: Tensor) -> Tensor:
        """With the last real row in all of the padding, which may by now hold anything."""
        for dim in self.padded_dims(tensor):
            last = (self.selections[tensor.shape[dim]].real_rows - 1).clamp(min=0)
            row = tensor.index_select(dim, last.view(1).to(tensor.device))
            tensor = tensor.where(self._is_real(tensor, dim), row)
        return tensor

    def _exclude_one_row(self, lengths: Iterable[int], func: OpOverload) -> None:
        """For an operator that does something else to a dimension of length 1."""
        if any(self.selections[length].real_rows == 1 for length in sorted(lengths)):
            raise self.refuse(func)

    def _index(self, func: OpOverload, x: Tensor, given: list, *rest: Tensor) -> Tensor:
        if not selects_by_mask(func, (x, given, *rest)):
            indices = given
        else:
            indices = []
            for index in given:
                is_mask = index is not None and index.dtype is torch.bool
                indices += self._select(index).positions.unbind(1) if is_mask else [index]
        moves_rows = any(
            index is not None and dim in self.padded_dims(x) and index is own
            for dim, (index, own) in enumerate(zip(indices, given))
        )
        if moves_rows and not all(i is None or i.dtype is torch.bool for i in indices):
            raise self.refuse("an index")
        padded = [i for i in indices if i is not None and i.dim() and self.padded_dims(i)]
        if not rest or not padded or padded[0].dtype is torch.bool:
            return func(x, indices, *rest)
        values, options, old = rest[0], rest[1:], aten.index.Tensor(x, indices)
        values = values.expand(old.shape)
        if options and options[0]:  # It accumulates.
            return func(x, indices, self._without_padding(values, 0), *options)
        # The padding repeats the last write, which is the one that counts; or with no rows, none.
        indices = [index if index is None else self._with_copies(index) for index in indices]
        values, old = self._with_copies(values), aten.index.Tensor(x, indices)
        for dim in self.padded_dims(old):
            values = values.where(self._is_real(old, dim)[:1], old)
        return func(x, indices, values, *options)

    def _other(self, func: OpOverload, args: tuple, kwargs: dict) -> object:
        name = func.overloadpacket.__name__.removesuffix("_")
        tensors = find(Tensor, (args, *kwargs.values()))
        lengths = {n for tensor in tensors for n in tensor.shape if n in self.selections}
        if not lengths or name in _NEED_ONLY_A_DTYPE:
            result = func(*args, **kwargs)
            is_random = "nondeterministic_seeded" in upstream.tags(func)
            if is_random and any(map(self.padded_dims, find(Tensor, [result]))):
                raise self.refuse(func)
            return result
        if name in _NEUTRAL:
            terms = _TERMS_AT.get(name, range(len(args)))
            clean = [
                self._without_padding(x, _NEUTRAL[name])
                if at in terms and isinstance(x, Tensor)
                else x
                for at, x in enumerate(args)
            ]
            if name == "embedding_dense_backward" and args[4]:  # It would count the padding.
                raise self.refuse(func)
            return func(*clean, **kwargs)
        if name in _IGNORE_COPIES or func is aten.median.default:
            bool(torch.stack([self.selections[n].real_rows for n in sorted(lengths)]).all())
            if name != "median":
                return func(self._with_copies(args[0]), *args[1:], **kwargs)
            if not args[0].is_floating_point() or self._without_padding(args[0], 0).isnan().any():
                raise self.refuse(func)
            return self._without_padding(args[0], math.nan).nanmedian()
        self._mind_a_single_row(func, name, args, kwargs, lengths)
        result = func(*args, **kwargs)
        results = find(Tensor, [result])
        keeps_rows = results and all(lengths <= set(t.shape) or not t.numel() for t in results)
        if name in ("view", "_unsafe_view"):
            keeps_rows = keeps_rows and self._outer_sizes(args[0]) == self._outer_sizes(result)
        if not keeps_rows or not self._is_row_by_row(func, name, args, kwargs, results):
            raise self.refuse(func)
        return result

    def _outer_sizes(self, tensor: Tensor) -> list[tuple[int, int]]:
        """Each padded length, with the product of those before it. A view must keep both."""
        shape = tensor.shape
        return [(shape[dim], math.prod(shape[:dim])) for dim in self.padded_dims(tensor)]

    def _mind_a_single_row(
        self, func: OpOverload, name: str, args: tuple, kwargs: dict, lengths: set[int]
    ) -> None:
        """With one row, `squeeze` drops its dimension, and `contiguous` may give a view."""
        if name == "squeeze":
            dims = find(int, args[1:]) or range(args[0].dim())
            self._exclude_one_row(lengths & {args[0].shape[dim] for dim in dims}, func)
        elif name == "clone" and kwargs.get("memory_format") is torch.contiguous_format:
            self._made_contiguous |= lengths
        elif upstream.may_write(func):
            self._exclude_one_row(lengths & self._made_contiguous, func)

    def _is_row_by_row(
        self, func: OpOverload, name: str, args: tuple, kwargs: dict, results: list[Tensor]
    ) -> bool:
        if "nondeterministic_seeded" in upstream.tags(func):
            return False
        if name in _ROW_BY_ROW or "pointwise" in upstream.tags(func):
            return True
        first, *others = find(Tensor, args)
        if name == "constant_pad_nd":  # Its amounts come in pairs, from the last dimension on.
            return max(self.padded_dims(first)) < first.dim() - len(args[1]) // 2
        if name == "slice":
            return self._padding_of(results[0]) == self._padding_of(first)
        declared = upstream.schema(func).arguments
        given = {a.name: a.default_value for a in declared} | kwargs
        given |= dict(zip((a.name for a in declared), args))
        dims = 0 if name == "embedding" else given.get("dim")
        if dims is None or not first.dim():
            return False
        if any(dim % first.dim() in self.padded_dims(first) for dim in find(int, [dims])):
            return False
        are_aligned = all(self._padding_of(other) == self._padding_of(first) for other in others)
        return name in _LOOKUPS or (name in _ALONG_A_DIM and are_aligned)

    def _padding_of(self, tensor: Tensor) -> dict[int, int]:
        return {dim: tensor.shape[dim] for dim in self.padded_dims(tensor)}
