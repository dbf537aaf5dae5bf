"""Full covariances for clusters that have no more rows than columns, where the default fit has a closed form.

Each sample covariance is then singular, so a row is infinitely likelier in its own cluster and EM moves none.
What is left is the shrinkage after EM. It needs only the eigenvalues of the rows' small Gram matrices.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array

from jaxgmm import registry
from jaxgmm.core.floors import at_column_floor
from jaxgmm.core.init.clusters import Clusters
from jaxgmm.core.model import GMM, assemble, from_root
from jaxgmm.core.shrinkage import ROWS_PER_COLUMN, SINGULAR, shrinkage
from jaxgmm.core.statistics import Stats
from jaxgmm.fitting.finishing import rows_differ
from jaxgmm.fitting.initialisation import first_clusters
from jaxgmm.fitting.precision import FLOAT64, needs_float64
from jaxgmm.fitting.problem import Problem
from jaxgmm.protocols import Trainer
from jaxgmm.runtime.linalg import SMALL, cholesky, squared_norms
from jaxgmm.runtime.routes import Route


@dataclass(frozen=True)
class Solved(Trainer):
    """Keeps its model, so that the loop only evaluates it."""

    eager = regularised = True
    moments = "diagonal"

    def objective(self, state: GMM, stats: Stats) -> Array:
        return 0 * stats.log_likelihood  # shrinkage gives up likelihood on purpose

    def step(self, key: Array, state: GMM, stats: Stats, measured: None) -> GMM:
        return state


@np.errstate(all="ignore")
def solved_if_singular(problem: Problem) -> Problem:
    """The problem, starting from its solution if that has a closed form."""
    if not _may_be_singular(problem):
        return problem
    clusters = first_clusters(problem)[1]
    sizes = np.bincount(clusters.labels, minlength=problem.options.k)
    if sizes.min() == 0 or sizes.max() > problem.data.dims:
        return problem
    diagonal = assemble(clusters.counts / clusters.counts.sum(), clusters.means, clusters.variances)
    settings = problem.settings()
    if needs_float64(problem, diagonal, settings.floors):
        return solved_if_singular(replace(problem, dtype=FLOAT64))

    lifted = at_column_floor(diagonal, settings.floors) & rows_differ(diagonal, settings)
    solved = replace(problem, lifted=np.asarray(lifted), route=Route())
    if (model := _shrunk(solved, clusters, diagonal.astype(np.float64))) is None:
        return problem
    changes: dict[str, Any] = {"trainer": Solved(), "given": (model,), "labels": None}
    return replace(solved, options=replace(problem.options, **changes, max_steps=1, tolerance=None))


def _may_be_singular(problem: Problem) -> bool:
    """It must be a plain fit on the host, and wide enough for its steps to cost more than their Python."""
    options, data = problem.options, problem.data
    if options.covariance != "full" or data.dims <= SMALL or data.summary.counted > options.k * data.dims:
        return False
    is_plain = not (options.given or options.missing or options.is_candidate or options.compiled)
    converges = options.max_steps > 0 and options.tolerance != 0 and options.restarts == 1
    is_on_host = not (data.source.streamed or data.source.on_device) and data.devices.mesh is None
    is_default = options.trainer == registry.trainer("auto") and options.floor is None
    return is_plain and converges and is_on_host and is_default


def _shrunk(problem: Problem, clusters: Clusters, model: GMM) -> GMM | None:
    """What ``jaxgmm.shrink`` and an M-step would make of these clusters; None if EM might yet move a row."""
    (x, weights), floors, dims = problem.subsample.complete, problem.settings().floors, problem.data.dims
    members = [clusters.labels == label for label in range(problem.options.k)]
    roots = [np.sqrt(weights[own] / weights[own].sum())[:, None] * clusters.residuals[own] for own in members]

    spans_other_rows = np.zeros(problem.options.k, bool)  # found with the eigenvalues, which cost the most

    def eigenvalues(scales: Any) -> Any:
        values = np.zeros(scales.shape)
        for label, (own, root, scale) in enumerate(zip(members, roots, scales, strict=True)):
            others = (x[~own] - model.means[label]) * scale
            values[label, : len(root)], leftover = _spectrum(root * scale, others)
            spans_other_rows[label] = scale.any() and leftover < SINGULAR
        return np.where(np.arange(dims) < np.count_nonzero(scales, axis=1)[:, None], values, 1)

    rows = model.weights * problem.data.independent_rows(problem.sample_size)
    intensities, targets = shrinkage(model, rows, rows, floors.columns, eigenvalues)
    # A cluster that spans another's row, as where all lie in a few dimensions, may explain it as well.
    if spans_other_rows.any() or rows.max() >= ROWS_PER_COLUMN * dims:
        return None

    kept = 1 - intensities[:, None]
    least = np.maximum(floors.directions, floors.columns - kept * model.variances)
    matrices = kept[..., None] * np.array([root.T @ root for root in roots])
    matrices[:, np.arange(dims), np.arange(dims)] += np.maximum((1 - kept) * targets, least)
    return from_root(model, cholesky(matrices).mT)


def _spectrum(root: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, float]:
    """The leading eigenvalues of ``root.T @ root``; and the least mean square that it leaves of a row."""
    values, vectors = np.linalg.eigh(root @ root.T)
    spanned = values > SINGULAR**2
    coordinates = others @ root.T @ (vectors[:, spanned] / np.sqrt(values[spanned]))
    leftovers = (squared_norms(others) - squared_norms(coordinates)) / root.shape[1]
    return values[::-1], leftovers.min(initial=np.inf)
