"""Fast Gaussian mixtures in JAX, with trainers and scorers as plugins."""

from jaxgmm import backend
from jaxgmm.core.components import reseed, split
from jaxgmm.core.degeneracy import fitness
from jaxgmm.core.floors import clamp
from jaxgmm.core.geometry import covariances
from jaxgmm.core.m_step import expected_log_likelihood, m_step, map_step
from jaxgmm.core.model import GMM
from jaxgmm.core.population import stack
from jaxgmm.core.scatter import principal_axes, rotate
from jaxgmm.core.shrinkage import shrink, undetermined, weighted_median
from jaxgmm.core.statistics import Stats
from jaxgmm.data.tables import check_data
from jaxgmm.fitting.convergence import Termination
from jaxgmm.fitting.fit import fit, fit_stream, start
from jaxgmm.fitting.many import fit_many
from jaxgmm.fitting.online import partial_fit
from jaxgmm.fitting.results import FitInterrupted, FitResult
from jaxgmm.fitting.run import run
from jaxgmm.fitting.select import Selection, select
from jaxgmm.fitting.wrappers import Ridge
from jaxgmm.inference import (
    adapt,
    aic,
    bic,
    cdf,
    column_variances,
    component_log_probs,
    condition,
    e_step,
    evaluate_population,
    impute,
    kl_divergence,
    log_prob,
    marginal,
    moments,
    predict,
    project,
    quantile,
    responsibilities,
    sample,
)
from jaxgmm.protocols import LinearScorer, Scorer, Trainer
from jaxgmm.registry import Register, hookimpl, plugins, register_scorer, register_trainer, scorer, trainer
from jaxgmm.runtime.native import available as has_cpu_kernel
from jaxgmm.scoring import score, score_many
from jaxgmm.storage import load, save

__all__ = [
    "GMM",
    "FitInterrupted",
    "FitResult",
    "LinearScorer",
    "Register",
    "Ridge",
    "Scorer",
    "Selection",
    "Stats",
    "Termination",
    "Trainer",
    "adapt",
    "aic",
    "backend",
    "bic",
    "cdf",
    "check_data",
    "clamp",
    "column_variances",
    "component_log_probs",
    "condition",
    "covariances",
    "e_step",
    "evaluate_population",
    "expected_log_likelihood",
    "fit",
    "fit_many",
    "fit_stream",
    "fitness",
    "has_cpu_kernel",
    "hookimpl",
    "impute",
    "kl_divergence",
    "load",
    "log_prob",
    "m_step",
    "map_step",
    "marginal",
    "moments",
    "partial_fit",
    "plugins",
    "predict",
    "principal_axes",
    "project",
    "quantile",
    "register_scorer",
    "register_trainer",
    "reseed",
    "responsibilities",
    "rotate",
    "run",
    "sample",
    "save",
    "score",
    "score_many",
    "scorer",
    "select",
    "shrink",
    "split",
    "stack",
    "start",
    "trainer",
    "undetermined",
    "weighted_median",
]
