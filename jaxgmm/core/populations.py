"""Several models as one pytree."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgmm.core.backend import is_eager, is_traced
from jaxgmm.core.columns import first_names, in_order
from jaxgmm.core.compilation import keeps_float64, to_device
from jaxgmm.core.families import narrowest_holding
from jaxgmm.core.model import GMM, components_of, in_family


def stack(models: Sequence[GMM]) -> GMM:
    """One pytree with a leading axis, for scoring many models at once.

    Smaller models are padded with components of zero weight. Models of different families become
    the narrowest family that holds them all, and float64 wins over float32, so no density changes.
    Named columns are put in the first model's order.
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
    family = narrowest_holding({model.covariance for model in models}).name
    size = max(model.num_components for model in models)
    dtype = np.result_type(*{model.dtype for model in models})
    # NumPy where it can be: each new shape would cost jax.numpy a compilation.
    xp: Any = jnp if is_traced(models) else np
    padded = [_padded(in_family(jax.tree.map(xp.asarray, model), family), size) for model in models]
    stacked = jax.tree.map(lambda *leaves: xp.stack(leaves).astype(dtype), *padded)
    return stacked if xp is jnp or is_eager(models) else to_device(stacked)


def _padded(model: GMM, size: int) -> GMM:
    """The padding repeats component 0, so that it is as well conditioned as the model."""
    real = np.arange(size) < model.num_components
    padded = components_of(model, np.where(real, np.arange(size), 0))
    return padded.replace(weights=model.xp.where(real, padded.weights, 0))
