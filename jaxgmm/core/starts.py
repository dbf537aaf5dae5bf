"""Starting models, which do not depend on the columns' units or origins."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgmm.core import partitions, scalings
from jaxgmm.core.blocks import any_in_batch, choose
from jaxgmm.core.cells import Rows
from jaxgmm.core.collapse import rows_needed
from jaxgmm.core.components import reseed
from jaxgmm.core.model import GMM, free_parameters
from jaxgmm.core.spacing import rounding_variances, weighted_rows

METHODS = ("k-means++", "lbg")
# The scaling of each run of k-means: by range, by clumps, and by clumps across slanted bands.
RUNS = (0, 1, 2, 0, 0, 0, 1, 2)
THOROUGH, QUICK = len(RUNS), len(set(RUNS))
DECISIVE = 0.5  # a gain in pooled likelihood, for each row, that needs no second opinion
MOST_EXCHANGES = 8


class Candidate(NamedTuple):
    labels: Array
    pooled: Array
    cautious: Array


def check_method(method: str) -> None:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"the start must be {' or '.join(map(repr, METHODS))}, or a GMM; got {method!r}")


@partial(jax.jit, static_argnames=("k", "method", "covariance", "coarse"))
def start(
    key: Array,
    x: Array,
    weights: Array,
    steps: Array,
    k: int,
    method: str,
    covariance: str,
    runs: Array | int = THOROUGH,
    coarse: Any = None,
) -> GMM:
    """``runs`` is how many of ``RUNS`` to make; ``coarse`` is a dtype fine enough to divide the rows in."""
    check_method(method)
    weights = weights * ((weights != 0).sum().astype(x.dtype) / weights.sum())  # so that counts are in rows
    x = weighted_rows(x, weights)
    z, spread = scalings.standardised(x, weights)
    rows = Rows(x, weights, k, spread, rounding_variances(steps, spread), coarse or x.dtype)
    if k == 1:
        labels = jnp.zeros(len(x), jnp.int32)
    elif method == "lbg":
        z = z.astype(rows.coarse)
        labels = partitions.nearest(partitions.lbg(key, z, weights.astype(z.dtype), k), z)
    else:
        scaled = [scalings.by_range(x, weights, steps), scalings.by_clumps(x, weights)]
        if scalings.has_few_columns(x):
            z = scalings.by_clumps(scalings.invariant_coordinates(z, weights), weights)
        divisions = _divide(key, jnp.stack([*scaled, z]).astype(rows.coarse), weights, k, runs)
        labels = _choose(rows, divisions, covariance)
    return reseed(rows.model(rows.statistics(rows.cells(labels), covariance)))


def _divide(key: Array, scaled: Array, weights: Array, k: int, runs: Array | int) -> Array:
    """(3, N) for each scaling, the labels from its tightest run of k-means."""
    draws, weights = partitions.seeding_draws(key, len(RUNS), k), weights.astype(scaled.dtype)

    def run(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        which = jnp.array(RUNS)[index]
        found = partitions.kmeans(draws[index], scaled[which], weights)
        tighter = found[1] < (1 - partitions.TIE) * best[1][which]
        return choose(tighter, (best[0].at[which].set(found[0]), best[1].at[which].set(found[1])), best)

    none = (
        jnp.zeros_like(scaled, shape=(len(scaled), k, scaled.shape[2])),
        jnp.full_like(scaled[:, 0, 0], jnp.inf),
    )
    return lax.map(lambda pair: partitions.nearest(*pair), (lax.fori_loop(0, runs, run, none)[0], scaled))


def _choose(rows: Rows, divisions: Array, covariance: str) -> Array:
    """The first division, unless another is clearly better; and then with its spare cells exchanged.

    On real tables a slightly likelier division is no nearer the classes, and often further: it has split off
    outliers or a repeated value. So a challenger must convince two judges, neither of which rewards collapse.
    """
    dims, total = rows.x.shape[1], rows.weights.sum()
    component = free_parameters(covariance, 2, dims) - free_parameters(covariance, 1, dims)

    def challenge(carry: tuple[Candidate, Array, Array]) -> tuple[Candidate, Array, Array]:
        best, turn, _ = carry
        exchanging = turn >= len(divisions)

        def exchange() -> tuple[Array, Array]:
            cells = rows.cells(best.labels)
            labels, moved = rows.exchanged(cells, *rows.pooled(cells)[1:])
            return labels, moved.astype(total.dtype) >= rows_needed(covariance, dims)

        def offer() -> tuple[Array, Array]:
            return divisions[jnp.minimum(turn, len(divisions) - 1)], ~exchanging

        labels, allowed = lax.cond(exchanging, exchange, offer)
        cells = rows.cells(labels)
        pooled = rows.pooled(cells)[0]
        gain = pooled - best.pooled
        promising = allowed & (gain > dims / total)
        cautious = lax.cond(
            any_in_batch(promising),
            lambda: rows.cautious_likelihood(rows.statistics(cells, covariance)),
            lambda: best.cautious,
        )
        # Chance alone is worth a component's parameters. An exchange need only show that it cost no more.
        convinced = cautious - best.cautious > jnp.where(exchanging, -component, component) / total
        wins = promising & (convinced | (~exchanging & (gain > DECISIVE)))
        return choose(wins, Candidate(labels, pooled, cautious), best), turn + 1, wins | ~exchanging

    lowest = jnp.full_like(total, -jnp.inf)
    first = Candidate(divisions[0], lowest, lowest), jnp.zeros_like(total, int), total > 0
    last_turn = len(divisions) + MOST_EXCHANGES
    return lax.while_loop(lambda carry: carry[2] & (carry[1] < last_turn), challenge, first)[0].labels
