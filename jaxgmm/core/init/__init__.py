"""Initial models, which do not depend on the columns' units or origins.

k-means partitions the rows under three scalings of the columns (``scalings.py``, ``kmeans.py``). One of
those is chosen and refined (``refinement.py``), and its clusters become the components (``clusters.py``).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgmm.core.families import Family, family_named
from jaxgmm.core.init import factors, kmeans, refinement, scalings
from jaxgmm.core.init.clusters import MANY_CLUSTERS, Clusters, Rows
from jaxgmm.core.model import GMM
from jaxgmm.runtime import arrays
from jaxgmm.runtime.arrays import namespace

METHODS = ("k-means++", "lbg")
# Of k-means, for each scaling. On twelve labelled tables, one run each lowers the mean adjusted Rand index by
# 0.007, and by 0.045 on the worst.
RUNS = (4, 2, 2)
SPARE_DIRECTIONS = 32  # principal components beyond one for each cluster

Cache = Callable[[Any, Callable[[], Any]], Any]  # from a name and the way to compute a value, that value


class Budget(NamedTuple):
    """For k-means. They are arrays, so that all budgets share a compiled program."""

    runs: Any  # (3,)
    lloyd_steps: Any


def budget_for(k: int, index: int = 0) -> Budget:
    """For a fit's initial model of that index. Later ones stop at the seeds, so that they differ.

    Over many clusters a run's luck averages out, so one a scaling will do.
    """
    runs = 1 if index or k > MANY_CLUSTERS else RUNS
    lloyd_steps = 0 if index else 6 if k > MANY_CLUSTERS else 30
    return Budget(np.full(len(RUNS), runs, np.int32), np.int32(lloyd_steps))


def trials_per_seed(k: int) -> int:
    """How many rows k-means++ tries for each seed of a fit's first model, over all its runs."""
    return int(budget_for(k).runs.sum()) * kmeans.seeding_trials(k)


def check_method(method: str) -> None:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"the start must be {' or '.join(map(repr, METHODS))}, or a GMM; got {method!r}")


def _uncached(name: Any, compute: Callable[[], Any]) -> Any:
    return compute()


def initial_model(
    key: Any,
    x: Array,
    weights: Array,
    resolutions: Array,
    budget: Budget,
    k: int,
    method: str,
    covariance: str,
    rank: int = 0,
    cached: Cache = _uncached,
    seeding: kmeans.Seeding = kmeans.greedy_kmeans_pp,
) -> GMM:
    """A model to begin EM with.

    Args:
        key: for the seeds.
        x: (N, D) rows.
        weights: (N,) their weights.
        resolutions: (D,) what the columns were rounded to.
        budget: how hard k-means tries.
        k: the number of components.
        method: "k-means++" or "lbg".
        covariance: the model's family.
        rank: its number of factors, if it has any.
        cached: may keep intermediate results, which serve other families too.
        seeding: k-means++, wherever it is to run.
    """
    rows, clusters = initial_clusters(
        key, x, weights, resolutions, budget, k, method, covariance, cached, seeding
    )
    return factors.grown(rows, clusters, rank) if rank else rows.mixture(clusters, covariance)


def initial_clusters(
    key: Any,
    x: Array,
    weights: Array,
    resolutions: Array,
    budget: Budget,
    k: int,
    method: str,
    covariance: str,
    cached: Cache,
    seeding: kmeans.Seeding,
) -> tuple[Rows, Clusters]:
    """The partition that ``initial_model`` is made from."""
    rows = cached("rows", lambda: Rows.of(x, weights, resolutions, k))
    family = _comparison_family(covariance)

    def clusters() -> Clusters:
        if k == 1:
            return rows.clusters(namespace(x).zeros(len(x), np.int32))
        if method == "lbg":
            return rows.clusters(cached("lbg", lambda: _lbg_partition(key, rows)))
        partitions = cached("partitions", lambda: _kmeans_partitions(key, rows, resolutions, budget, seeding))
        return refinement.best_clusters(rows, partitions, family)

    return rows, cached(family.name, clusters)


def from_labels(
    labels: Array, x: Array, weights: Array, resolutions: Array, *, k: int, covariance: str, rank: int
) -> GMM:
    """The mixture of the groups that (N,) labels give."""
    rows = Rows.of(x, weights, resolutions, k)
    clusters = rows.clusters(labels)
    return factors.sketched(rows, clusters, rank) if rank else rows.mixture(clusters, covariance)


def pilot_model(
    key: Any, x: Array, weights: Array, resolutions: Array, k: int, seeding: kmeans.Seeding
) -> GMM:
    """A rough diagonal model, from k-means++ seeds alone. Where they are many, each gets two trials."""
    rows = Rows.of(x, weights, resolutions, k)
    z = scalings.by_range(rows.x - rows.means[None], resolutions)
    draws = kmeans.seeding_draws(key, (), k)
    seeds = seeding(draws[:, :2] if k > MANY_CLUSTERS else draws, z, rows.weights)
    return rows.mixture(rows.clusters(kmeans.nearest(z[seeds], z)), "diag")


def _comparison_family(covariance: str) -> Family:
    """The family under which partitions are compared. There are four, so that the others can share them."""
    family = family_named(covariance)
    if family.fits_axes:
        return family_named("full" if family.own_axes else "tied")
    return family_named("spherical" if family.shape == "I" else "diag")


def _lbg_partition(key: Any, rows: Rows) -> Array:
    z = scalings.standardised(rows.x - rows.means[None], rows.variances)
    return kmeans.nearest(kmeans.lbg(key, z, rows.weights, rows.k), z)


def _kmeans_partitions(
    key: Any, rows: Rows, resolutions: Array, budget: Budget, seeding: kmeans.Seeding
) -> Array:
    """(3, N) for each scaling, the labels from its run of k-means with the least distortion."""
    scaled = scalings.all_three(rows.x, rows.weights, rows.means, rows.variances, resolutions)

    def partitions(z: Array, runs: Any, most_runs: int) -> Array:
        draws = kmeans.seeding_draws(key, (len(z), 1 if rows.k > MANY_CLUSTERS else most_runs), rows.k)
        if isinstance(runs, np.ndarray):  # compiled code keeps one shape for all budgets
            draws = draws[:, : runs.max()]
        centres = kmeans.kmeans(draws, z, rows.weights, runs, budget.lloyd_steps, seeding)
        return arrays.map(kmeans.nearest, centres, z)

    count = rows.k + SPARE_DIRECTIONS
    if scalings.has_few_columns(rows.x) or 2 * count >= rows.x.shape[1]:
        return partitions(scaled, budget.runs, max(RUNS))
    # Wide rows are searched in their principal components. Each best run then goes on in all the columns.
    projected = arrays.map(lambda z: scalings.principal_components(key, z, rows.weights, count), scaled)
    labels = partitions(projected, 2 * budget.runs - 1, 2 * max(RUNS) - 1)  # more runs are cheap there
    centres = arrays.map(rows.means_by, labels, scaled)
    every = namespace(scaled).ones((len(scaled), 1), bool)
    centres = kmeans.best_of_lloyd(centres[:, None], scaled, rows.weights, every, budget.lloyd_steps)
    return arrays.map(kmeans.nearest, centres, scaled)
