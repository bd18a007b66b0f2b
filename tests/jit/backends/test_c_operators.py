"""Every operator that the C back end lowers, against torch."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from pyro_amp.jit.backends.c import C, library, operators, pointwise
from pyro_amp.jit.backends.c.lowering import Lowering
from pyro_amp.jit.backends.c.statements import Call
from pyro_amp.jit.graph import Flags
from tests.jit.backends.graphs import examples, record

aten = torch.ops.aten
f32, f64, i64, i32 = torch.float32, torch.float64, torch.int64, torch.int32
EDGES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -3.0, 1e-40, 30.0, -100.0]


class Maker:
    """Tensors of one shape and dtype, or near them, in layouts chosen by a seed."""

    def __init__(self, shape, dtype, seed):
        self.shape, self.dtype, self.random = shape, dtype, random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.dim = self.random.randrange(-len(shape), len(shape)) if shape else 0

    def __call__(self, shape=None, dtype=None, edges=True):
        shape = self.shape if shape is None else shape
        x = 3 * torch.randn(shape, generator=self.generator, dtype=f64)
        dtype = dtype or self.dtype
        if edges and dtype.is_floating_point and self.random.random() < 0.7:
            chosen = self.index(len(EDGES) * 3, shape)
            x = torch.where(chosen < len(EDGES), torch.tensor(EDGES * 3, dtype=f64)[chosen], x)
        return self.laid_out(x > 0 if dtype is torch.bool else x.to(dtype))

    def laid_out(self, x):
        layout = self.random.choice(["plain", "plain", "gaps", "reversed", "expanded"])
        if layout == "gaps":
            return torch.stack([x, x], -1)[..., 1]
        if layout == "reversed":
            dims = list(reversed(range(x.dim())))
            return x.permute(dims).contiguous().permute(dims)
        if layout == "expanded" and x.dim() and x.numel():
            return x.narrow(self.random.randrange(x.dim()), 0, 1).expand(x.shape)
        return x

    def other(self, mixed=True):
        """One that broadcasts, perhaps of another dtype."""
        shape = [self.random.choice([n, n, 1]) for n in self.shape][self.random.choice([0, 0, 1]) :]
        return self(shape, self.random.choice([None] * 4 + [f32, f64, i64]) if mixed else None)

    def mask(self):
        return self(dtype=torch.bool)

    def index(self, length, shape, low=0):
        return torch.randint(low, max(length, 1), shape, generator=self.generator)

    def along(self, shape=None):
        return self.laid_out(self.index(self.shape[self.dim], shape or self.shape))

    def permutation(self):
        return self(dtype=f32, edges=False).argsort(self.dim)


def on(function, *makers):
    """A case: given a `Maker`, a function and its arguments."""
    return lambda t: (function, *(make(t) for make in makers))


def x(t):
    return t()


def tame(t):
    return t(edges=False)


def y(t):
    return t.other()


def same(t):
    return t.other(mixed=False)


def dim(t):
    return t.dim


def number(t):
    return t.random.choice([0, 1, 2, -3, 0.5, -1.5, True])


def keep(t):
    return t.random.random() < 0.5


def in_place(name):
    return lambda first, *rest: getattr(first.clone(), name)(*rest)


def product(function, left, right, *first):
    def case(t):
        sizes = {name: t.random.choice([1, 2, 3, 8, 19, 30]) for name in "bmkn"}
        shapes = [[sizes[name] for name in names] for names in (*first, left, right)]
        return function, *(t(shape, edges=False) for shape in shapes)

    return case


def solve(t):
    rows, batch = t.random.choice([1, 2, 9]), t.shape[:2]
    a = t((*batch[1:], rows, rows), edges=False) / 30 + torch.eye(rows)
    options = {name: keep(t) for name in ("upper", "left", "unitriangular")}
    y = t((*batch, *((rows, 3) if options["left"] else (3, rows))), edges=False)
    return lambda a, y: torch.linalg.solve_triangular(a, y, **options), a, y


def cholesky(t):
    """Some are not positive definite, and then only the second result means anything."""
    rows = t.random.choice([1, 3, 9])
    a = t((*t.shape[:2], rows, rows), edges=False) / 30 + torch.eye(rows)
    a = a - torch.diag_embed(5 * (t(a.shape[:-1], f32) > 5))

    def factorise(a):
        lower, info = torch.linalg.cholesky_ex(a)
        return lower.where(info[..., None, None] == 0, 0), info

    return factorise, a


def listed(t):
    """Indices for some dimensions, which may be apart, negative and broadcast."""
    shapes = [(5,), (2, 1), (), (2, 5)]
    return [
        t.index(n, t.random.choice(shapes), -n) if d == t.dim % len(t.shape) or keep(t) else None
        for d, n in enumerate(t.shape)
    ]


def put(accumulate):
    def case(t):
        target, indices = t(), listed(t)
        values = t(aten.index(target, indices).shape if accumulate else ())
        return aten.index_put, target, indices, values, accumulate

    return case


def backward(function):
    def gradient(x, weights, *rest):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            result = function(x, *rest)
            return torch.autograd.grad(result, x, result.detach() * 0 + weights.flatten()[0])[0]

    return gradient


UNARY = "abs acos asin atan ceil cos cosh digamma erf erfc exp expm1 floor lgamma log log1p neg"
UNARY += " reciprocal relu round rsqrt sgn sigmoid sign silu sin sinh sqrt tan tanh trunc isnan"
UNARY += " isinf logical_not bitwise_not clone zeros_like ones_like"
BINARY = "add sub rsub mul div pow maximum minimum clamp_min clamp_max xlogy logaddexp"
BINARY += " special_xlog1py bitwise_and bitwise_or bitwise_xor eq ne lt le gt ge logical_and"
BINARY += " logical_or"
WITH_NUMBER = "add sub rsub mul div remainder eq lt ge clamp_min xlogy full_like fill"
ELEMENTWISE = {
    **{name: on(getattr(aten, name), x) for name in UNARY.split()},
    **{name: on(getattr(aten, name), x, y) for name in BINARY.split()},
    **{f"{name} number": on(getattr(aten, name), x, number) for name in WITH_NUMBER.split()},
    **{f"{name}_": on(in_place(f"{name}_"), x, y) for name in ["add", "mul", "div", "copy", "lt"]},
    **{f"pow {n}": on(lambda x, n=n: x**n, x) for n in (0, 1, 2, 3, 0.5, -0.5, -1, -2, -3, 1.5)},
    **{f"to {kind}": on(lambda x, kind=kind: x.to(kind), tame) for kind in (f32, f64, i64, bool)},
    "of ones": on(lambda x: (1 / torch.ones_like(x), torch.ones_like(x) ** -3.0 * x), x),
    # torch's vector form gives NaN where the quotient overflows.
    "remainder": on(lambda x, y: x % y.where(y.abs() > 1e-30, 0), x, y),
    "count": on(lambda x: x % 1, x),
    "alpha": on(lambda x, y: torch.add(x, y, alpha=3), x, y),
    "addcmul": on(lambda x, y, z: torch.addcmul(x, y, z, value=2), x, y, y),
    "addcdiv_": on(lambda x, y, z: x.clone().addcdiv_(y, z, value=-0.1), x, same, same),
    "lerp": on(torch.lerp, tame, tame, same),
    "lerp_": on(in_place("lerp_"), x, same, lambda t: 0.1),
    "clamp": on(torch.clamp, x, y, y),
    "clamp numbers": on(lambda x: (x.clamp(-1, 2.5), x.clamp(max=1), x.clamp(min=0)), x),
    "where": on(torch.where, Maker.mask, x, y),
    "where number": on(torch.where, Maker.mask, number, x),
    "masked_fill": on(torch.masked_fill, x, Maker.mask, lambda t: 2),
    "softplus": on(lambda x: (F.softplus(x), F.softplus(x, 2, 3)), x),
    "softplus_backward": on(lambda g, x: aten.softplus_backward(g, x, 2, 3), x, x),
    "sigmoid_backward": on(aten.sigmoid_backward, x, x),
    "tanh_backward": on(aten.tanh_backward, x, x),
    "threshold_backward": on(aten.threshold_backward, x, x, lambda t: 0),
    "logsigmoid": on(aten.log_sigmoid_forward, x),
    "logsigmoid backward": on(backward(F.logsigmoid), tame, tame),
    "leaky_relu": on(F.leaky_relu, x),
    "entropy": on(lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none"), x, x),
    "new": on(lambda x: (x.new_zeros(3), x.new_ones(2), x.new_full((9,), 2), x.clone().zero_()), x),
    "made": on(lambda: (torch.zeros(3), torch.ones(9), torch.full((2,), 3), torch.tensor(2.5))),
}
REDUCING = {
    **{name: on(getattr(torch, name), x) for name in ["sum", "mean", "max", "min", "any", "all"]},
    **{
        f"{name} along": on(getattr(torch, name), x, dim, keep)
        for name in ["sum", "mean", "amax", "amin", "max", "min", "any", "all", "logsumexp"]
    },
    "sum of two": on(lambda x: (x.sum((0, -1)), x.sum(dtype=f64), x.any((0, -1))), x),
    **{f"norm {p}": on(lambda x, p=p: torch.linalg.vector_norm(x, p), x) for p in (1, 2, math.inf)},
    "norm along": on(lambda x, d: torch.linalg.vector_norm(x, 2, d, dtype=f64), x, dim),
    "count_nonzero": on(lambda x, d: (x.count_nonzero(), x.count_nonzero((d,))), x, dim),
    "cumsum": on(torch.cumsum, x, dim),
    "softmax": on(torch.softmax, x, dim),
    "log_softmax": on(torch.log_softmax, x, dim),
    **{
        name: on(getattr(aten, name), tame, tame, dim, lambda t: t.dtype)
        for name in ["_softmax_backward_data", "_log_softmax_backward_data"]
    },
    **{f"solve {number}": solve for number in range(4)},
    "cholesky": cholesky,
    "mm": product(torch.mm, "mk", "kn"),
    "bmm": product(torch.bmm, "bmk", "bkn"),
    "mv": product(torch.mv, "mk", "k"),
    "dot": product(torch.dot, "k", "k"),
    "addmm": product(torch.addmm, "mk", "kn", "n"),
    "addmv": product(torch.addmv, "mk", "k", "m"),
}
MOVING = {
    "index": on(aten.index, x, listed),
    "index_put": put(accumulate=False),
    "index_put adding": put(accumulate=True),
    "_index_put_impl_": on(
        lambda x, i, v: aten._index_put_impl_(x.clone(), i, v, True), x, listed, lambda t: t(())
    ),
    "put by mask": on(lambda x, m, v: x.index_put([m], v), x, Maker.mask, lambda t: t(())),
    "gather": on(torch.gather, x, dim, Maker.along),
    "index_select": on(torch.index_select, x, dim, lambda t: t.along((7,)).int()),
    "embedding": on(F.embedding, lambda t: t.index(5, t.shape), lambda t: t((5, 9))),
    "index_add": on(
        lambda x, d, i, y: x.index_add(d, i, y, alpha=2),
        *(x, dim, lambda t: t.along((t.shape[t.dim],)), x),
    ),
    "scatter": on(torch.scatter, x, dim, Maker.permutation, x),
    "scatter_ number": on(in_place("scatter_"), x, dim, Maker.along, lambda t: 1),
    "scatter_add": on(torch.scatter_add, x, dim, Maker.along, x),
    "cat": on(lambda x, y, d: torch.cat([x, y, x], d), x, lambda t: t(dtype=f32), dim),
    "of empty": on(lambda x: (torch.cat([x[:0], x]), F.pad(x[..., :0], (1, 2))), x),
    "empty slice": on(backward(lambda x: x[2:2]), tame, tame),
    "stack": on(lambda x, y, d: torch.stack([x, y], d), x, x, dim),
    "slice": on(backward(lambda x: (x[1::2], x[..., -3:])[x.dim() % 2]), tame, tame),
    "select": on(backward(lambda x, d: x.select(d, -1)), tame, tame, dim),
    "diagonal": on(backward(lambda x: x.diagonal(0, -1, 0)), tame, tame),
    "diag_embed": on(lambda x: (x.diag_embed(), x.diag_embed(-1, 0, 1)), x),
    "pad": on(lambda x: (F.pad(x, (1, 2), value=1), F.pad(x, (-1, 1))), x),
    "repeat": on(lambda x: (x.repeat(2, 1, 3), x.repeat(2, 1, 1, 2)), x),
    "flip": on(lambda x, d: x.flip(d), x, dim),
    "triangles": on(lambda x: (x.tril(), x.triu(1), x.tril(-1)), x),
    "ranges": on(lambda: (torch.arange(9), torch.arange(2, 5), torch.arange(7, -9, -2, dtype=f32))),
    "eye": on(lambda: (torch.eye(3), torch.eye(2, 9))),
    "reshaped": on(lambda x, y: (x.expand(3, *x.shape) + 1).flatten()[1:] * y.sum(), x, tame),
}
VECTOR_FUNCTIONS = ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "lgamma", "digamma"]
SHAPES = st.lists(st.sampled_from([9, 3, 1, 17, 2, 8, 0]), max_size=3).map(tuple)
DTYPES = st.sampled_from([f32, f32, f64, i64, torch.bool, i32])


def flat(result):
    return list(result) if isinstance(result, tuple) else [result]


def accepted(cases, settings):
    """Each case that torch itself accepts, with its answer."""
    for position, (name, case) in enumerate(cases.items()):
        for shape, dtype, seed in settings[name]:
            try:
                function, *args = case(Maker(shape, dtype, seed + position))
                yield name, function, args, flat(function(*args))
            except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
                continue


def assert_agrees(cases, settings):
    chosen = list(accepted(cases, settings))
    assert {name for name, *_ in chosen} == set(cases)
    graph, inputs = record(lambda: [t for _, f, args, _ in chosen for t in flat(f(*args))])
    flags, outputs = C.compile(graph).run(inputs)
    assert flags == 0
    outputs = iter(outputs)
    for name, _, args, answers in chosen:
        for expected in answers:
            torch.testing.assert_close(
                next(outputs),
                expected,
                rtol=2e-5 if expected.is_floating_point() else 0,
                atol=2e-5 if expected.is_floating_point() else 0,
                equal_nan=True,
                msg=lambda text, name=name, args=args: f"{name} of {args}: {text}",
            )


@pytest.mark.parametrize("cases", [ELEMENTWISE, REDUCING, MOVING], ids=["map", "reduce", "move"])
def test_operators_agree_with_torch(cases):
    drawn = examples(st.tuples(SHAPES, DTYPES, st.integers(0, 2**30)), 4 * len(cases))
    always = [((3, 19), f32, 0), ((2, 19), f64, 1), ((2, 3), i64, 1)][: 2 + (cases is ELEMENTWISE)]
    settings = {name: always + drawn[start :: len(cases)] for start, name in enumerate(cases)}
    assert_agrees(cases, settings)


@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.exhaustive
def test_other_widths_of_vector_agree_with_torch(lanes, monkeypatch):
    monkeypatch.setattr(library, "instructions", lambda: (lanes, ""))
    cases = ELEMENTWISE | REDUCING
    assert_agrees(
        cases, dict.fromkeys(cases, [((3, 37), f32, 0), ((3, 37), f64, 0), ((37,), i64, 0)])
    )
    test_tiled_products_agree_with_float64(f32)
    test_tiled_products_agree_with_float64(f64)
    for name in VECTOR_FUNCTIONS:
        test_vector_functions_are_accurate_over_all_of_float32(name)


def test_every_lowered_operator_has_a_case():
    cases = ELEMENTWISE | REDUCING | MOVING
    settings = dict.fromkeys(
        cases, [((3, 4), kind, seed) for kind in (f32, i64) for seed in (0, 1)]
    )
    chosen = list(accepted(cases, settings))
    graph, _ = record(lambda: [t for _, f, args, _ in chosen for t in flat(f(*args))])
    left = {id(step.op) for step in Lowering(graph, 8).operations if isinstance(step, Call)}
    lowered = {
        op.func.overloadpacket.__name__.removesuffix("_")
        for op in graph.operations
        if id(op) not in left
    }
    known = {name.partition(".")[0] for name in operators.RULES}
    assert (known | pointwise.FORMULAS.keys() | pointwise.TESTS.keys()) - lowered == set()


@pytest.mark.parametrize("name", VECTOR_FUNCTIONS)
def test_vector_functions_are_accurate_over_all_of_float32(name):
    patterns = torch.arange(-(2**31), 2**31, 30011).int().view(f32)
    x = torch.cat([patterns, torch.linspace(-110, 110, 50_001), torch.tensor(EDGES)])
    function = getattr(torch, name)
    graph, inputs = record(lambda: [function(x)])
    (result,) = C.compile(graph).run(inputs)[1]
    # The gamma functions have zeros, near which only the absolute error can be small.
    atol = 3e-7 if "gamma" in name else 1e-38 if name == "sigmoid" else 3e-45
    expected = function(x.double()).float()
    torch.testing.assert_close(result, expected, rtol=6e-7, atol=atol, equal_nan=True)


@pytest.mark.parametrize("dtype", [f32, f64], ids=str)
def test_tiled_products_agree_with_float64(dtype):
    sizes = st.tuples(*[st.sampled_from([20, 1, 2, 5, 8, 9, 33, 130, 1100])] * 3)
    pairs = []
    for (rows, terms, columns), seed in examples(st.tuples(sizes, st.integers(0, 999)), 150):
        make, batch = Maker((), f32, seed), [2] * (seed % 3 == 0)
        if rows * terms * columns < 2**22:
            shapes = (*batch, rows, terms), (*batch, terms, columns)
            pairs.append([make(shape, edges=False) for shape in shapes])
    for rows, terms in (131, 4), (131, 8), (37, 16), (38, 17), (19, 47), (9, 64), (9, 65):
        pairs.append([torch.randn(2, rows, terms + 3)[..., 3:], torch.randn(2, terms, 1)])
    pairs.append([torch.ones(60, 20), torch.ones(20).index_fill_(0, torch.tensor(14), math.inf)])
    pairs.append([torch.ones(60, 20).index_fill_(1, torch.tensor(14), math.inf), torch.ones(20)])
    pairs = [(left.to(dtype), right.to(dtype)) for left, right in pairs]
    graph, inputs = record(lambda: [left @ right for left, right in pairs])
    for result, (left, right) in zip(C.compile(graph).run(inputs)[1], pairs):
        scale = (left.abs() @ right.abs()).nan_to_num(posinf=1).max().item()
        expected = left.double() @ right.double()
        torch.testing.assert_close(
            result.double(), expected, rtol=0, atol=25 * torch.finfo(dtype).eps * scale
        )


def test_long_sums_keep_their_precision():
    x = torch.full((300_000, 9), 0.1)
    graph, inputs = record(lambda: [x.sum(), x.sum(0), x[:, 0].sum(), x[:, 0] @ x[:, 1]])
    wide = x.double()
    expected = [wide.sum(), wide.sum(0), wide[:, 0].sum(), wide[:, 0] @ wide[:, 1]]
    for result, answer in zip(C.compile(graph).run(inputs)[1], expected):
        torch.testing.assert_close(result.double(), answer, rtol=1e-6, atol=0)


def test_a_bad_index_is_flagged_and_touches_nothing_outside():
    whole, index = torch.zeros(3, 5), torch.tensor([0, 4, 2])
    row, ones = whole[1], torch.ones(3)
    uses = {
        "index": (lambda: row[index], -6),
        "gather": (lambda: row.gather(0, index), -1),
        "index_select": (lambda: row.index_select(0, index), -1),
        "index_put_": (lambda: row.index_put_([index], ones), -6),
        "index_add_": (lambda: row.index_add_(0, index, ones), -1),
        "scatter_": (lambda: row.scatter_(0, index, 1.0), -1),
    }
    for name, (use, too_low) in uses.items():
        index[1] = 4
        graph, inputs = record(lambda use=use: [use()])
        executable = C.compile(graph)
        assert executable.run(inputs)[0] == 0
        for bad in (5, too_low, 2**62, -(2**63)):
            index[1] = bad
            assert executable.run(inputs) == (Flags.BAD_INDEX, []), name
    assert not whole[0].any() and not whole[2].any()


@pytest.mark.parametrize("divide", [torch.remainder, torch.floor_divide, torch.fmod])
def test_integer_division_by_zero_is_an_error_and_no_crash(divide):
    x, y = torch.arange(5), torch.ones(5, dtype=i64)
    graph, inputs = record(lambda: [divide(x, y)])
    y.zero_()
    assert C.compile(graph).run(inputs) == (Flags.TORCH_ERROR, [])
