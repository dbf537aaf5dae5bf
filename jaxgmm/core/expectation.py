"""The E-step, for one model or a population. Like ``densities``, it trusts its arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxgmm.core import kernel, portable
from jaxgmm.core import missing as gaps
from jaxgmm.core.backend import vmap
from jaxgmm.core.kernel import passes
from jaxgmm.core.model import GMM, check_shapes
from jaxgmm.core.shards import add_shards
from jaxgmm.core.statistics import Stats, Sums, resolve_moments


def by_fastest_pass(
    fused: Callable[..., Any] | None, plain: Callable[..., Any], model: GMM, *rows: Array, copies: int = 1
) -> Any:
    """``fused(model, *rows)`` where the kernel serves, and else ``plain`` for each model of a stack.

    ``copies`` counts the members of any ``vmap`` around the call.
    """
    check_shapes(model)  # the kernel trusts the sizes of its buffers

    def elsewhere(model: GMM, *rows: Array, copies: int = copies) -> Any:
        if not model.is_stack:
            return plain(model, *rows, copies=copies)
        if len(model.weights) == 1:  # spares vmap's tracing time
            return jax.tree.map(lambda leaf: leaf[None], elsewhere(model[0], *rows, copies=copies))
        return vmap(lambda member: elsewhere(member, *rows, copies=copies * len(model.weights)), model)

    return elsewhere(model, *rows) if fused is None else kernel.or_else(fused, elsewhere, model, *rows)


def measure(
    model: GMM, x: Array, weights: Array, moments: str | None, copies: int = 1, missing: bool = False
) -> Sums:
    """One pass. With no ``moments`` it gives only the likelihood and the weight."""
    if not missing:
        either = partial(passes.sums, moments=moments), partial(portable.sums, moments=moments)
        return by_fastest_pass(*either, model, x, weights, copies=copies)
    with_gaps = partial(by_fastest_pass, None, partial(gaps.sums, moments=moments), model, copies=copies)
    if not isinstance(x, np.ndarray) or not (whole := ~np.isnan(x).any(1)).any():
        return with_gaps(x, weights)
    sums = measure(model, x[whole], weights[whole], moments, copies)
    return sums if whole.all() else jax.tree.map(np.add, sums, with_gaps(x[~whole], weights[~whole]))


def e_step(model: GMM, x: Array, weights: Array, moments: str | None = None, missing: bool = False) -> Stats:
    sums = partial(measure, moments=resolve_moments(model, moments), missing=missing)
    return Stats(model, *add_shards(sums, model, x, weights))


def evaluate_population(models: GMM, x: Array, weights: Array, missing: bool = False) -> Array:
    sums = add_shards(partial(measure, moments=None, missing=missing), models, x, weights)
    return sums.total_log_likelihood / sums.total_weight
