"""Full covariances for clusters that have no more rows than columns, where the default fit has a closed form.

Each sample covariance is then singular, so a row is infinitely likelier in its own cluster and EM moves none.
What is left is the shrinkage after EM. It needs only the eigenvalues of the rows' small Gram matrices.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array

from jaxgmm import registry
from jaxgmm.core.init.clusters import Clusters
from jaxgmm.core.model import GMM, assemble, from_root
from jaxgmm.core.shrinkage import shrinkage
from jaxgmm.core.statistics import Stats
from jaxgmm.fitting.initialisation import first_clusters
from jaxgmm.fitting.problem import Problem
from jaxgmm.protocols import Trainer
from jaxgmm.runtime.linalg import SMALL, cholesky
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
    clusters = first_clusters(replace(problem, route=Route()))
    sizes = np.bincount(clusters.labels, minlength=problem.options.k)
    if sizes.min() == 0 or sizes.max() > problem.data.dims:
        return problem
    options = replace(problem.options, trainer=Solved(), given=(_shrunk(problem, clusters),), labels=None)
    return replace(problem, options=replace(options, max_steps=1, tolerance=None), route=Route())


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


def _shrunk(problem: Problem, clusters: Clusters) -> GMM:
    """What ``jaxgmm.shrink`` and an M-step would make of these clusters."""
    floors, weights, dims = problem.settings().floors, problem.subsample.complete[1], problem.data.dims
    members = [clusters.labels == label for label in range(problem.options.k)]
    roots = [np.sqrt(weights[own] / weights[own].sum())[:, None] * clusters.residuals[own] for own in members]

    def eigenvalues(scales: Any) -> Any:
        values = np.zeros(scales.shape)
        for own, root, scale in zip(values, roots, scales, strict=True):
            scaled, left_out = root * scale, np.count_nonzero(scale == 0)
            own[: len(root)] = np.linalg.eigvalsh(scaled @ scaled.T)[::-1]
            own[dims - left_out :] = 1
        return values

    model = assemble(clusters.counts / clusters.counts.sum(), clusters.means, clusters.variances)
    model = model.astype(np.float64)
    rows = model.weights * problem.data.independent_rows(problem.sample_size)
    intensities, targets = shrinkage(model, rows, rows, floors.columns, eigenvalues)

    kept = 1 - intensities[:, None]
    least = np.maximum(floors.directions, floors.columns - kept * model.variances)
    matrices = kept[..., None] * np.array([root.T @ root for root in roots])
    matrices[:, np.arange(dims), np.arange(dims)] += np.maximum((1 - kept) * targets, least)
    return from_root(model, cholesky(matrices).mT)
