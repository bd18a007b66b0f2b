"""Programs in the styles of Pyro's examples and contrib packages, written with no thought of us.

Each builder takes a size: 1 is for tests, and `REALISTIC` is about that of Pyro's own examples.
"""

from benchmarks.programs import contrib, estimators, mixtures, sequences

REALISTIC = 8
PROGRAMS = {
    builder.__name__: builder
    for builder in (
        sequences.ragged_hmm,
        sequences.factorial_hmm,
        sequences.deep_markov,
        sequences.capture_recapture,
        mixtures.topic_model,
        mixtures.mixture_with_baselines,
        mixtures.stick_breaking,
        contrib.sparse_gp,
        contrib.forecaster,
        contrib.easy_guide,
        estimators.flow_guide,
        estimators.custom_loss,
        estimators.importance_weighted,
        estimators.tensor_monte_carlo,
    )
}
