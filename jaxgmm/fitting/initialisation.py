"""A problem's initial models: the caller's, and then as many more as it needs from a subsample."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxgmm.core import init
from jaxgmm.core.init import kmeans
from jaxgmm.core.init.clusters import Clusters, Rows
from jaxgmm.core.model import GMM
from jaxgmm.core.population import evaluate_population
from jaxgmm.data import imputation
from jaxgmm.data.padding import pad
from jaxgmm.data.samples import SAMPLE_ROWS, Sample, interest_beyond
from jaxgmm.data.sources import pieces
from jaxgmm.fitting.convergence import Settings
from jaxgmm.fitting.options import SAMPLE_ROWS_PER_COMPONENT
from jaxgmm.fitting.precision import FLOAT64
from jaxgmm.fitting.problem import Initialised, Problem
from jaxgmm.runtime.compilation import compiled
from jaxgmm.runtime.dispatch import to_host
from jaxgmm.runtime.random import fold_in, split

MOST_OVERFITTED = 0.1  # of the rows: on image patches and embeddings it is under 0.06
PILOT_ROWS = 1024  # enough to place the large components, which are all that a pilot is for
DIAGONAL_STEPS, TRIAL_STEPS = 8, 3  # of EM, in choosing an initial model where values are missing

_compiled_initial_model = compiled("k", "method", "covariance", "rank", effort="least")(init.initial_model)
_compiled_seeds = compiled()(kmeans.greedy_kmeans_pp)


@np.errstate(all="ignore")
def initialise(problem: Problem) -> Initialised:
    """The first initial model gets the most effort, and is the one that plain EM would begin with."""
    if _needs_whole_sample(problem):
        problem = replace(problem, may_thin=False)
    options, settings = problem.options, problem.settings()
    models = list(options.given)
    if options.labels is not None:
        models.append(_from_labels(problem, options.labels))
    first_index = problem.reruns.count("collapse") * options.num_starts  # a rerun needs other seeds
    for index in range(len(models), options.num_starts):
        models.append(_from_data(problem, settings, first_index + index))

    # The loop's keys come from the complement of the fit's, and so differ from those that seed k-means.
    keys = split(~options.key, options.restarts)

    def stacked(*leaves: Any) -> np.ndarray:
        array = np.array([np.asarray(leaf) for leaf in leaves], problem.dtype)
        return array.reshape(options.restarts, -1, *array.shape[1:])

    return Initialised(problem, settings, keys, jax.tree.map(stacked, *models))


def _needs_whole_sample(problem: Problem) -> bool:
    """Whether a thinned sample's clusters fit its noise, so that only more rows can show the real ones."""
    options = problem.options
    is_searched = options.k > 1 and len(options.given) + (options.labels is not None) < options.num_starts
    if not is_searched or problem.sample_size >= min(problem.data.summary.counted, SAMPLE_ROWS):
        return False
    rows, clusters = first_clusters(replace(problem, options=replace(options, labels=None)))
    return bool(rows.overfitted_share(clusters) > MOST_OVERFITTED)


def _cached(problem: Problem, name: Any, compute: Callable[[], Any]) -> Any:
    """For what does not depend on the family, except by the size of its subsample."""
    size = min(problem.sample_size, problem.data.summary.counted)
    return problem.data.cached((name, size, problem.options.k, problem.dtype), compute)


def _from_labels(problem: Problem, labels: np.ndarray) -> GMM:
    x, weights = map(np.concatenate, zip(*pieces(problem.data.source.parts()), strict=True))
    rows: Any = labels, *problem.data.completed((x, weights)), problem.subsample.spacing.resolutions
    return init.from_labels(
        *rows, k=problem.options.k, covariance=problem.options.covariance, rank=problem.rank
    )


def _from_data(problem: Problem, settings: Settings, index: int) -> GMM:
    options = problem.options
    observed, complete = _search_sample(problem)
    if index == 0 and options.k > 1 and options.missing and np.isnan(observed[0]).any():
        return _with_missing_values(problem, settings, observed, complete)
    return _from_sample(problem, complete, "complete", index, options.covariance)


def _search_sample(problem: Problem) -> tuple[Sample, Sample]:
    """The rows in which to look for clusters, as observed and completed."""
    if problem.is_small:
        return problem.subsample[:2]
    return _cached(problem, "importance sample", partial(_importance_sample, problem))


def _arrays(problem: Problem, sample: Sample, length: int) -> tuple[Any, Any, Any]:
    """The rows padded to ``length``, their weights and the columns' resolutions, in the problem's dtype."""
    x, weights = sample
    resolutions = problem.subsample.spacing.resolutions.astype(problem.dtype)
    return *pad(x, weights / weights.mean(), length, problem.dtype), resolutions


def _from_sample(problem: Problem, sample: Sample, sample_name: str, index: int, covariance: str) -> GMM:
    options = problem.options
    key, budget = fold_in(options.key, index), init.budget_for(options.k, index)
    static: dict[str, Any] = {"k": options.k, "method": options.method, "covariance": covariance}
    static["rank"] = problem.rank if covariance == options.covariance else 0
    if problem.route.start:
        arrays = _arrays(problem, sample, min(problem.length, problem.sample_size))
        with problem.data.devices.computing(problem.dtype), jax.enable_x64(problem.dtype == FLOAT64):
            return _compiled_initial_model(key, *arrays, budget, **static)

    arrays, cached = _arrays(problem, sample, len(sample[0])), _cache_for(problem, sample_name, index)
    return init.initial_model(key, *arrays, budget, **static, cached=cached, seeding=_seeding(problem))


def _cache_for(problem: Problem, sample_name: str, index: int) -> init.Cache:
    return lambda name, compute: _cached(problem, (name, sample_name, index), compute)


def first_clusters(problem: Problem) -> tuple[Rows, Clusters]:
    """Those that the first initial model is made from. Labels need a sample of all the rows."""
    options, sample = problem.options, _search_sample(problem)[1]
    arrays = _arrays(problem, sample, len(sample[0]))
    if options.labels is not None:
        _, weights = problem.data.source.whole()
        labels: Any = options.labels if weights is None else options.labels[weights > 0]
        rows = Rows.of(*arrays, options.k)
        return rows, rows.clusters(labels)
    key, budget = fold_in(options.key, 0), init.budget_for(options.k)
    x, weights, resolutions = arrays
    cached = _cache_for(problem, "complete", 0)
    return init.initial_clusters(
        key,
        x,
        weights,
        resolutions,
        budget,
        options.k,
        options.method,
        options.covariance,
        cached,
        _seeding(problem),
    )


def _seeding(problem: Problem) -> kmeans.Seeding:
    if not problem.route.seeding:
        return kmeans.greedy_kmeans_pp

    def on_device(draws: Any, z: Any, weights: Any) -> Any:
        # A repeated trial changes nothing, and lets the pilot share the program.
        draws = draws[:, np.arange(kmeans.seeding_trials(len(draws))) % draws.shape[1]]
        with problem.data.devices.computing(problem.dtype):
            return np.asarray(_compiled_seeds(draws, z, weights))

    return partial(kmeans.for_each_run, on_device)


def _importance_sample(problem: Problem) -> tuple[Sample, Sample]:
    """A sample, as observed and completed, that favours outlying rows, so that a rare cluster is in it."""
    x, weights = problem.subsample.complete
    stride = max(1, len(x) // max(PILOT_ROWS, SAMPLE_ROWS_PER_COMPONENT * problem.options.k))
    uniform = x[::stride], weights[::stride]
    key = fold_in(problem.options.key, 0)
    arrays = _arrays(problem, uniform, len(uniform[0]))
    pilot = init.pilot_model(key, *arrays, problem.options.k, _seeding(problem))
    interest = interest_beyond(pilot, uniform, problem.route.sampling, problem.options.missing)
    with problem.data.devices.computing(problem.dtype):
        observed = problem.data.draw(problem.sample_size, interest)
    return observed, problem.data.completed(observed)


def _with_missing_values(problem: Problem, settings: Settings, observed: Sample, complete: Sample) -> GMM:
    """The likelier of two models: from hot-deck imputations, and from those of a rough diagonal fit.

    Where whole blocks are missing, hot-deck imputation joins the halves of different clusters. That makes
    clusters, and correlations, that no observed cell contradicts until EM has run.
    """
    options, floor = problem.options, settings.floors.least_variances
    x, weights, _ = _arrays(problem, observed, len(observed[0]))

    def imputed_again() -> Sample:
        diagonal = to_host(_from_sample(problem, complete, "complete", 0, "diag"))
        rough = imputation.after_steps(diagonal, x, weights, floor, DIAGONAL_STEPS)
        return imputation.drawn_from(options.key, rough, x), observed[1]

    def trial_log_likelihood(model: GMM) -> float:
        stepped = imputation.after_steps(model, x, weights, floor, TRIAL_STEPS)
        return float(np.nan_to_num(evaluate_population(stepped, x, weights, missing=True), nan=-np.inf))

    samples = {"complete": complete, "imputed again": _cached(problem, "imputed again", imputed_again)}
    candidates = [
        _from_sample(problem, sample, name, 0, options.covariance) for name, sample in samples.items()
    ]
    return max(map(to_host, candidates), key=trial_log_likelihood)
