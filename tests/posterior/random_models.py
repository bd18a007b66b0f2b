"""Random regressions and mixtures, each with one of Pyro's autoguides, for Hypothesis.

A `Program` is only a description. Each call of its methods makes fresh objects, as a new run of a
script would, and `dataclasses.replace` gives a changed program. Models broadcast, and are called
as `model(rows, x, y)`, with the batches of `Minibatches(x, y)` or with `program.data()`.
"""

from dataclasses import dataclass
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from hypothesis import strategies as st
from pyro import poutine
from pyro.distributions import constraints, transforms
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, autoguide
from pyro.infer.autoguide import init_to_median

FEATURES, GROUPS = 2, 3
# Each is given a tensor 1 of the program's dtype.
PRIORS = {
    "normal": lambda one: dist.Normal(0 * one, one),
    "student": lambda one: dist.StudentT(8 * one, one, one),
    "log_normal": lambda one: dist.LogNormal(0 * one, one / 3),
    "gamma": lambda one: dist.Gamma(4 * one, 4 * one),
    "beta": lambda one: dist.Beta(2 * one, 3 * one),
    "uniform": lambda one: dist.Uniform(-one, 2 * one),
    "dirichlet": lambda one: dist.Dirichlet(2 * one.expand(3)),
    "multivariate": lambda one: dist.MultivariateNormal(one.expand(2), one.expand(2).diag() + 0.5),
}
LIKELIHOODS = {
    "normal": lambda mean: dist.Normal(mean, 0.7),
    "laplace": lambda mean: dist.Laplace(mean, 0.7),
    "bernoulli": lambda mean: dist.Bernoulli(logits=mean),
    "poisson": lambda mean: dist.Poisson(torch.nn.functional.softplus(mean) + 0.1),
}
# Deterministic sites, from the rows' means. They depend on which rows share a batch.
ACROSS_ROWS = {
    "total": lambda mean: mean.sum(-1, keepdim=True),
    "centred": lambda mean: mean - mean.mean(-1, keepdim=True),
    "running": lambda mean: mean.cumsum(-1),
    "share": lambda mean: mean / mean.shape[-1],
}


def _guide_list(model, **options):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoDelta(poutine.block(model, expose=["weight"]), **options))
    guide.append(autoguide.AutoDiagonalNormal(poutine.block(model, hide=["weight"]), **options))
    return guide


def _callable(model, **options):
    inner = autoguide.AutoNormal(model, **options)
    return autoguide.AutoCallable(model, lambda *args: inner(*args))


def _flow(model, **options):
    flow = partial(transforms.iterated, 2, transforms.affine_autoregressive)
    return autoguide.AutoNormalizingFlow(model, flow)


def _iaf(model, **options):
    return autoguide.AutoIAFNormal(model)


def _with_discrete(model, **options):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoNormal(poutine.block(model, hide=["kind"]), **options))
    guide.append(autoguide.AutoDiscreteParallel(poutine.block(model, expose=["kind"])))
    return guide


GUIDES = {
    name: getattr(autoguide, name)
    for name in (
        *("AutoNormal", "AutoDelta", "AutoDiagonalNormal", "AutoMultivariateNormal"),
        *("AutoLowRankMultivariateNormal", "AutoLaplaceApproximation"),
        *("AutoStructured", "AutoGaussian", "AutoNormalMessenger"),
        *("AutoHierarchicalNormalMessenger", "AutoRegressiveMessenger"),
    )
} | {
    "AutoGuideList": _guide_list,
    "AutoCallable": _callable,
    "AutoNormalizingFlow": _flow,
    "AutoIAFNormal": _iaf,
    "AutoDiscreteParallel": _with_discrete,
}
SUBSAMPLING_GUIDES = ("AutoNormal", "AutoDelta")  # These take local latents in batches.
FLOAT32_GUIDES = ("AutoIAFNormal", "AutoNormalizingFlow", "AutoStructured", "AutoGaussian")


@dataclass(frozen=True)
class Program:
    guide_kind: str
    seed: int
    size: int
    dtype: torch.dtype
    global_priors: tuple[str, ...]
    group_prior: str | None  # Of a latent in a plate of its own, which rows pick from.
    local_prior: str | None
    likelihood: str
    has_param: bool
    is_mixture: bool  # Each row has an enumerated site "kind".
    gives_subsample: bool  # Whether the rows' plate knows the indices, or only their number.
    across_rows: str | None  # Which deterministic site "across" there is.

    @property
    def leaves_out_kind(self):
        return self.is_mixture and self.guide_kind != "AutoDiscreteParallel"

    def data(self):
        """The arguments for all rows."""
        generator = torch.Generator().manual_seed(self.seed)
        x = 2 * torch.randn(self.size, FEATURES, generator=generator, dtype=self.dtype)
        y = torch.randint(2, (self.size,), generator=generator).to(self.dtype)
        return torch.arange(self.size), x, y

    def elbo(self):
        """A stock loss that can train it."""
        return TraceEnum_ELBO(max_plate_nesting=1) if self.is_mixture else Trace_ELBO()

    def rows_plate(self, rows, *_):
        if self.gives_subsample:
            return pyro.plate("rows", self.size, subsample=rows, dim=-1)
        return pyro.plate("rows", len(rows), dim=-1)

    def model(self, by_bayes_rule=False):
        """With `by_bayes_rule`, "kind" has its posterior given `y` in place of its prior."""
        one, likelihood = torch.ones((), dtype=self.dtype), LIKELIHOODS[self.likelihood]

        def latent(name, prior):
            fn = PRIORS[prior](one)
            value = pyro.sample(name, fn)
            return value[..., 0] if fn.event_shape else value

        def model(rows, x, y=None):
            weight = pyro.sample("weight", dist.Normal(one.expand(FEATURES), 1.0).to_event(1))
            mean = (x * weight).sum(-1)
            for index, prior in enumerate(self.global_priors):
                mean = mean + latent(f"global_{index}", prior)
            if self.has_param:
                mean = mean * pyro.param("gain", one / 2, constraint=constraints.positive)
            if self.group_prior:
                with pyro.plate("groups", GROUPS, dim=-1):
                    mean = mean + latent("group", self.group_prior)[..., rows % GROUPS]
            if self.across_rows:
                pyro.deterministic("across", ACROSS_ROWS[self.across_rows](mean), event_dim=0)
            with self.rows_plate(rows):
                if self.local_prior:
                    mean = mean + latent("local", self.local_prior)
                if self.is_mixture:
                    logits = -one / 2
                    if by_bayes_rule and y is not None:
                        with_shift, without = likelihood(mean + 2), likelihood(mean)
                        logits = logits + with_shift.log_prob(y) - without.log_prob(y)
                    infer = {} if by_bayes_rule else {"enumerate": "parallel"}
                    mean = mean + 2 * pyro.sample(
                        "kind", dist.Bernoulli(logits=logits), infer=infer
                    )
                pyro.deterministic("mean", mean, event_dim=0)
                pyro.sample("y", likelihood(mean), obs=y)

        return model

    def guide(self, model):
        """A guide that has not run yet."""
        options = {"init_loc_fn": init_to_median}
        if self.guide_kind in SUBSAMPLING_GUIDES:
            options["create_plates"] = self.rows_plate
        if self.leaves_out_kind:
            model = poutine.block(model, hide=["kind"])
        return GUIDES[self.guide_kind](model, **options)

    def fitted(self):
        """A model and a guide, in an emptied store, whose parameters are off their first values."""
        pyro.clear_param_store()
        pyro.set_rng_seed(self.seed)
        guide = self.guide(model := self.model())
        guide(*self.data())
        with torch.no_grad():
            for _, param in pyro.get_param_store().named_parameters():
                param += 0.1 * torch.randn_like(param)
        return model, guide


@st.composite
def programs(draw, in_batches=False):
    """With `in_batches`, only programs whose guide can take a part of the rows."""
    kinds = [kind for kind in GUIDES if not (in_batches and kind == "AutoDiscreteParallel")]
    kind, priors = draw(st.sampled_from(kinds)), st.sampled_from(list(PRIORS))
    may_be_local = not in_batches or kind in SUBSAMPLING_GUIDES
    local_prior = draw(st.none() | priors) if may_be_local else None
    dtypes = [torch.float32] if kind in FLOAT32_GUIDES else [torch.float32, torch.float64]
    return Program(
        guide_kind=kind,
        seed=draw(st.integers(0, 2**20)),
        size=draw(st.sampled_from([4, 6, 8, 7])),
        dtype=draw(st.sampled_from(dtypes)),
        global_priors=tuple(draw(st.lists(priors, min_size=1, max_size=2))),
        group_prior=draw(st.none() | priors),
        local_prior=local_prior,
        likelihood=draw(st.sampled_from(list(LIKELIHOODS))),
        has_param=draw(st.booleans()),
        is_mixture=kind == "AutoDiscreteParallel" or draw(st.booleans()),
        gives_subsample=(in_batches and local_prior is not None) or draw(st.booleans()),
        across_rows=draw(st.none() | st.sampled_from(list(ACROSS_ROWS))),
    )
