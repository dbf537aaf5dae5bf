"""Starting models, which do not depend on the columns' units or origins."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgmm.core.components import reseed
from jaxgmm.core.degeneracy import rows_needed
from jaxgmm.core.families import Family, family_named
from jaxgmm.core.init import kmeans, scalings
from jaxgmm.core.init.clusters import Cells, Rows
from jaxgmm.core.model import GMM, in_family
from jaxgmm.core.spacing import column_moments, rounding_variances, weighted_rows
from jaxgmm.runtime import arrays
from jaxgmm.runtime.arrays import any_in_batch, choose, cond, fori_loop, namespace, set_at, while_loop

METHODS = ("k-means++", "lbg")
# The scaling of each run of k-means: by range, by clumps, and by clumps across slanted bands.
RUNS = (0, 1, 2, 0, 0, 0, 1, 2)
DECISIVE = 0.5  # a gain in pooled likelihood, for each row, that needs no second opinion
REMOTE = 10  # the same for each row that moves, where they lie some five deviations from the rest
MOST_EXCHANGES = 8


class Care(NamedTuple):
    """The most runs of k-means, steps in each, and challenges to the first division."""

    runs: Any
    steps: Any
    challenges: Any


THOROUGH = Care(*np.array([len(RUNS), 30, 2 + MOST_EXCHANGES], np.int32))
# Over many cells, a run's luck averages out.
BRISK, MANY_CELLS = Care(*np.array([3, 6, 2 + MOST_EXCHANGES], np.int32)), 20
# Careful starts are much alike, and restarts or a population need starts that differ.
ROUGH = Care(*np.array([3, 0, 2 + MOST_EXCHANGES], np.int32))
PILOT = Care(*np.array([1, 0, 0], np.int32))


def care_for(k: int, index: int = 0) -> Care:
    """For the start of that index among a fit's."""
    return ROUGH if index else BRISK if k > MANY_CELLS else THOROUGH


class Candidate(NamedTuple):
    labels: Array
    pooled: Array
    cautious: Array


def check_method(method: str) -> None:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"the start must be {' or '.join(map(repr, METHODS))}, or a GMM; got {method!r}")


def judge_for(covariance: str) -> Family:
    """The family under which divisions are compared. There are few, so that families can share a start."""
    family = family_named(covariance)
    if family.fits_axes:
        return family_named("full" if family.own_axes else "tied")
    return family_named("spherical" if family.shape == "I" else "diag")


def afresh(name: Any, make: Callable[[], Any]) -> Any:
    return make()


def start(
    key: Any,
    x: Array,
    weights: Array,
    steps: Array,
    care: Care,
    k: int,
    method: str,
    covariance: str,
    remember: Callable[[Any, Callable[[], Any]], Any] = afresh,
) -> GMM:
    """``steps`` are what the columns were rounded to. ``remember`` may keep what serves other families."""
    rows, judge = remember("rows", lambda: _rows(x, weights, steps, k)), judge_for(covariance)

    def divisions() -> Array:
        x, weights, xp = rows.x, rows.weights, namespace(rows.x)
        centred = x - rows.means[None]
        z = scalings.standardised(centred, rows.spread)
        if method == "lbg":
            return kmeans.nearest(kmeans.lbg(key, z, weights, k), z)[None]
        if scalings.has_few_columns(x):
            z = scalings.by_clumps(scalings.invariant_coordinates(z, weights), weights)
        scaled = xp.stack([scalings.by_range(centred, steps), scalings.by_clumps(x, weights), z])
        return _divide(key, scaled, weights, k, care)

    def cells() -> Cells:
        if k == 1:
            return rows.cells(namespace(x).zeros(len(x), np.int32))
        found = remember("divisions", divisions)
        return rows.cells(found[0] if len(found) == 1 else _choose(rows, found, judge, care.challenges))

    return _of_cells(rows, remember(judge.name, cells), covariance)


def from_labels(labels: Array, x: Array, weights: Array, steps: Array, *, k: int, covariance: str) -> GMM:
    rows = _rows(x, weights, steps, k)
    return _of_cells(rows, rows.cells(labels), covariance)


def _rows(x: Array, weights: Array, steps: Array, k: int) -> Rows:
    weights = weights * ((weights != 0).sum().astype(x.dtype) / weights.sum())  # so that counts are in rows
    x = weighted_rows(x, weights)
    means, spread = column_moments(x, weights)
    return Rows(x, weights, k, means, spread, rounding_variances(steps, spread))


def _of_cells(rows: Rows, cells: Cells, covariance: str) -> GMM:
    family = family_named("diag" if family_named(covariance).learnt_axes else covariance)
    return in_family(reseed(rows.model(rows.statistics(cells, family))), covariance)


def _divide(key: Array, scaled: Array, weights: Array, k: int, care: Care) -> Array:
    """(3, N) for each scaling, the labels from its tightest run of k-means."""
    xp = namespace(weights)
    draws = kmeans.seeding_draws(key, len(RUNS), k)

    def run(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        which = xp.array(RUNS)[index]
        found = kmeans.kmeans(draws[index], scaled[which], weights, care.steps)
        tighter = found[1] < (1 - kmeans.TIE) * best[1][which]
        return choose(tighter, (set_at(best[0], which, found[0]), set_at(best[1], which, found[1])), best)

    none = (
        xp.zeros_like(scaled, shape=(len(scaled), k, scaled.shape[2])),
        xp.full_like(scaled[:, 0, 0], np.inf),
    )
    return arrays.map(kmeans.nearest, fori_loop(0, care.runs, run, none)[0], scaled)


def _choose(rows: Rows, divisions: Array, family: Family, challenges: Any) -> Array:
    """The first division, unless another is clearly better; and then with its spare cells exchanged.

    On real tables a slightly likelier division is no nearer the classes, and often further: it has split off
    outliers or a repeated value. So a challenger must convince two judges, neither of which rewards collapse.
    """
    xp = namespace(rows.x)
    dims, total = rows.x.shape[1], rows.weights.sum()
    component = family.component_parameters(dims)

    def challenge(carry: tuple[Candidate, Array, Array]) -> tuple[Candidate, Array, Array]:
        best, turn, _ = carry
        exchanging = turn >= len(divisions)

        def exchange() -> tuple[Array, Array, Array]:
            cells = rows.cells(best.labels)
            return rows.exchanged(cells, *rows.pooled(cells)[1:])

        def offer() -> tuple[Array, Array, Array]:
            return divisions[xp.minimum(turn, len(divisions) - 1)], rows.weights > 0, best.labels

        labels, moved, merged = cond(exchanging, exchange, offer)
        cells = rows.cells(labels)
        pooled = rows.pooled(cells)[0]
        gain = pooled - best.pooled
        enough = (moved.sum() >= math.ceil(rows_needed(family, dims))) | ~exchanging
        promising = enough & (gain > dims / total)
        cautious = cond(
            any_in_batch(promising),
            lambda: rows.cautious_likelihood(rows.statistics(cells, family)),
            lambda: best.cautious,
        )
        # Chance alone is worth a component's parameters. For remote rows it is enough to have lost no more.
        remote = gain * total > REMOTE * xp.where(moved, rows.weights, 0).sum()
        convinced = cautious - best.cautious > xp.where(remote, -component / total, component / total)
        wins = promising & (convinced | (~exchanging & (gain > DECISIVE)))
        # Two halves of one cluster merge at no loss. Two real clusters give way only to remote rows.
        needs_spare = wins & exchanging & ~remote
        after_merging = cond(
            any_in_batch(needs_spare), lambda: rows.pooled(rows.cells(merged))[0], lambda: best.pooled
        )
        wins &= ~needs_spare | (after_merging > best.pooled - component / total)
        return choose(wins, Candidate(labels, pooled, cautious), best), turn + 1, wins | ~exchanging

    lowest = xp.full_like(total, -np.inf)
    first = Candidate(divisions[0], lowest, lowest), xp.zeros((), np.int32), total > 0
    return while_loop(lambda carry: carry[2] & (carry[1] <= challenges) & (challenges > 0), challenge, first)[
        0
    ].labels
