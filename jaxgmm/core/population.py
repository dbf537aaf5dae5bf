"""Populations: several models as one pytree, and all their likelihoods from one pass over the rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgmm.core.columns import first_names, in_order
from jaxgmm.core.e_step import accumulate
from jaxgmm.core.families import narrowest_holding
from jaxgmm.core.model import GMM, as_full, components_of, held_alike, in_family, masked, with_rank
from jaxgmm.runtime.arrays import is_eager, is_traced
from jaxgmm.runtime.dispatch import keeps_float64, to_device
from jaxgmm.runtime.shards import add_shards


def evaluate_population(models: GMM, x: Any, weights: Any = None, *, missing: bool = False) -> Array:
    r"""Each model's mean log-likelihood: the fitness of a genetic algorithm's population.

    .. math:: L_s = \frac{\sum_n w_n \log p(x_n \mid \theta_s)}{\sum_n w_n}

    The E-step is mapped over the models with ``vmap``, so that they share each block of rows.

    Args:
        models: a stack or a list of S models, or a single one.
        x: (N, D) rows, as an array or a DataFrame.
        weights: (N,) how much each row counts; by default 1.
        missing: whether NaN cells are unobserved.

    Returns:
        (S,) mean log-likelihoods; a scalar for a single model.

    Example:
        >>> near, far = (jaxgmm.GMM([1.0], [[mean]], [[1.0]]) for mean in (0.0, 3.0))
        >>> print(jaxgmm.evaluate_population([near, far], [[0.0]]))
        [-0.9189 -5.4189]
    """
    on_shard = partial(accumulate, moments=None, missing=missing)
    sums = add_shards(on_shard, models, x, weights)
    return sums.total_log_likelihood / sums.total_weight


def stack(models: Sequence[GMM]) -> GMM:
    """One pytree with a leading axis, for scoring many models at once.

    No density changes. Smaller models are padded with components of zero weight, lower ranks with factors
    that have no loadings. Different families become one family that holds them all, and float64 wins over
    float32. Named columns are put in the first model's order.

    Args:
        models: S single models with the same columns.

    Returns:
        A stack, of which ``[i]`` takes model i out.

    Example:
        >>> one = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
        >>> two = jaxgmm.GMM([0.5, 0.5], [[0.0], [4.0]], [[1.0], [1.0]])
        >>> jaxgmm.stack([one, two]).weights.tolist()
        [[1.0, 0.0], [0.5, 0.5]]
    """
    return _stack(list(models))


@keeps_float64
def _stack(models: list[GMM]) -> GMM:
    if not models:
        raise ValueError("there are no models to stack")
    for index, model in enumerate(models):
        if not isinstance(model, GMM) or model.is_stack:
            raise ValueError(f"model {index} is not a single GMM; for a FitResult, pass its .model")
        if model.num_dimensions != models[0].num_dimensions:
            raise ValueError(
                f"model {index} has {model.num_dimensions} columns; model 0 has {models[0].num_dimensions}"
            )
    columns = first_names(models)
    models = [in_order(model, columns, f"model {index}") for index, model in enumerate(models)]
    size = max(model.num_components for model in models)
    dtype = np.result_type(*{model.dtype for model in models})
    # NumPy where it can be: each new shape would cost jax.numpy a compilation.
    xp: Any = jnp if is_traced(models) else np
    padded = [_padded(model, size) for model in _in_one_family(jax.tree.map(xp.asarray, models))]
    stacked = jax.tree.map(lambda *leaves: xp.stack(leaves).astype(dtype), *held_alike(padded))
    return stacked if xp is jnp or is_eager(models) else to_device(stacked)


def _in_one_family(models: list[GMM]) -> list[GMM]:
    if (rank := max(model.rank for model in models)) and all(model.axes is None for model in models):
        return [with_rank(model, rank) for model in models]
    family = narrowest_holding({model.covariance for model in models}).name
    return [in_family(as_full(model) if model.rank else model, family) for model in models]


def _padded(model: GMM, size: int) -> GMM:
    """The padding repeats component 0, so that it is as well conditioned as the model."""
    real = np.arange(size) < model.num_components
    padded = components_of(model, np.where(real, np.arange(size), 0))
    return masked(padded, real)
