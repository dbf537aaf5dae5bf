"""The pass over the data without the kernel, on any device, in the cheapest form that is accurate."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
from jax import Array

from jaxgmm.core.backend import any_in_batch, cond, namespace, stop_gradient
from jaxgmm.core.blocks import block_rows, map_blocks
from jaxgmm.core.forms import Direct, Expanded, Form, Mixed, exponentiate
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Sums

T = TypeVar("T")

# The most of Expanded.reaches that a component may have in that form.
EXPANDED_REACH = {np.dtype(np.float32): 2048.0, np.dtype(np.float64): 2.0**16}
# Multiplications in a direct pass beyond which a second form, and a third, repay their compilation.
WORTH_EXPANDING, WORTH_MIXING = 2**19, 2**25
MIXED_SHARE = 8  # one component in so many
PROBE_ROWS = 512


def data_centre(x: Array, weights: Array) -> Array:
    """Roughly the data's mean. A population shares it, and so its features, in one wide product."""
    stride = max(1, -(-len(x) // PROBE_ROWS))
    xp, counted = namespace(x), (weights[::stride] != 0)[:, None]
    return stop_gradient(xp.where(counted, x[::stride], 0).sum(0) / xp.maximum(counted.sum(dtype=x.dtype), 1))


def _in_best_form(run: Callable[[Form], T], model: GMM, centre: Array, moments: str | None, rows: int) -> T:
    direct, (k, dims) = Direct(model, centre, moments), model.means.shape
    pairwise = direct.own_axes or moments == "full"
    work = rows * k * dims * (dims if pairwise or moments == "scatter" else 1)
    # Products of every pair of columns repay their cost only when enough components share them.
    if work < WORTH_EXPANDING or (pairwise and dims > 8 * k):
        return run(direct)
    expanded, few = Expanded(model, centre, moments), k // MIXED_SHARE
    tight = (expanded.reaches > EXPANDED_REACH[model.dtype]).sum()

    def with_tight_ones() -> T:
        if work < WORTH_MIXING or not few:
            return run(direct)
        return cond(any_in_batch(tight > few), partial(run, direct), lambda: run(Mixed(expanded, few)))

    return cond(any_in_batch(tight > 0), with_tight_ones, partial(run, expanded))


def sums(model: GMM, x: Array, weights: Array, moments: str | None, copies: int) -> Sums:
    """``copies`` is how many models run side by side under ``vmap``: blocks shrink to match."""
    return _in_best_form(
        lambda form: form.sums(x, weights, copies), model, data_centre(x, weights), moments, len(x)
    )


def model_centre(model: GMM) -> Array:
    """Where rows are scored one by one, no row may move the centre and so the others' rounding."""
    return stop_gradient((model.weights[..., None] * model.means).sum(-2))


def for_each_row(reduce: Callable[[Array], Array], model: GMM, x: Array, copies: int = 1) -> Array:
    """``reduce`` takes a block's (K, B) log(weight * density) to an array with B rows."""

    def run(form: Form) -> Array:
        return map_blocks(
            lambda rows: reduce(form.in_order(form.log_joint(rows.T)[0])), x, block_rows(copies * form.width)
        )

    return _in_best_form(run, model, model_centre(model), None, len(x))


def log_densities(log_joint: Array) -> Array:
    return exponentiate(log_joint)[2]


def responsibilities(log_joint: Array) -> Array:
    shares, totals, _ = exponentiate(log_joint)
    return (shares / totals[None]).T


def labels(log_joint: Array) -> Array:
    """In the rows' dtype, as the kernel gives them; -1 for a row that has no finite density."""
    finite = log_joint.max(0) > np.finfo(log_joint.dtype).min / 4
    return namespace(log_joint).where(finite, log_joint.argmax(0), -1).astype(log_joint.dtype)
