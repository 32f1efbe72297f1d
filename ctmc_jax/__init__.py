"""Solve batches of continuous-time Markov chains in JAX, and merge classifiers with them."""

from ctmc_jax._base.status import Status
from ctmc_jax._chains.edges import EdgeList
from ctmc_jax._chains.hitting import HittingTimes, absorption_probabilities, hitting_times
from ctmc_jax._chains.occupation import OccupationTimes, occupation_times
from ctmc_jax._chains.paths import Paths, sample_paths
from ctmc_jax._chains.probabilities import Probabilities
from ctmc_jax._chains.solution import Solution
from ctmc_jax._chains.stationary import stationary
from ctmc_jax._chains.transient import transient
from ctmc_jax._ensemble.columns import REST
from ctmc_jax._ensemble.combine import Combination, combine
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.evaluation.comparing import Comparison, compare
from ctmc_jax._ensemble.evaluation.explaining import Explanation, explain
from ctmc_jax._ensemble.evaluation.reliability import reliability
from ctmc_jax._ensemble.evaluation.scoring import Scores, score
from ctmc_jax._ensemble.fits.fitted import Fit
from ctmc_jax._ensemble.fits.fitting import fit
from ctmc_jax._ensemble.generator import generator
from ctmc_jax._report.comparison import comparison_table
from ctmc_jax._report.plots import plot_coverage, plot_explanation
from ctmc_jax._report.table import Table

__all__ = [
    "REST",
    "Combination",
    "Comparison",
    "Coverage",
    "EdgeList",
    "Explanation",
    "Fit",
    "HittingTimes",
    "OccupationTimes",
    "Paths",
    "Probabilities",
    "Scores",
    "Solution",
    "Status",
    "Table",
    "absorption_probabilities",
    "combine",
    "compare",
    "comparison_table",
    "explain",
    "fit",
    "generator",
    "hitting_times",
    "occupation_times",
    "plot_coverage",
    "plot_explanation",
    "reliability",
    "sample_paths",
    "score",
    "stationary",
    "transient",
]
