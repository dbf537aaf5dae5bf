"""Several models as one pytree."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgmm.core.columns import first_names, in_order
from jaxgmm.core.model import GMM
from jaxgmm.core.precision import is_traced, keeps_float64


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
    family = _common_family({model.covariance for model in models})
    size = max(model.num_components for model in models)
    dtype = np.result_type(*{model.dtype for model in models})
    # NumPy where it can be: each new shape would cost jax.numpy a compilation.
    xp: Any = jnp if is_traced(models) else np
    padded = [_padded(xp, jax.tree.map(xp.asarray, model), size, family) for model in models]
    stacked = jax.tree.map(lambda *leaves: xp.stack(leaves).astype(dtype), *padded)
    return stacked if xp is jnp else jax.device_put(stacked)


def _common_family(families: set[str]) -> str:
    if len(families) == 1:
        return min(families)
    for family, holds in (("diag", {"spherical"}), ("common-axes", {"spherical", "diag"})):
        if families <= holds | {family}:
            return family
    return "full" if "full" in families else "semi-tied"


def _padded(xp: Any, model: GMM, size: int, family: str) -> GMM:
    """The padding repeats component 0, so that it is as well conditioned as the model."""
    real = np.arange(size) < model.num_components
    origin = np.where(real, np.arange(size), 0)
    axes, dims = model.axes, model.num_dimensions
    if axes is None and family not in ("diag", "spherical"):
        axes = xp.eye(dims, dtype=model.dtype)
    if family == "full":
        axes = xp.broadcast_to(axes, (model.num_components, dims, dims))[origin]
    return model.replace(
        weights=xp.where(real, model.weights[origin], 0),
        means=model.means[origin],
        variances=model.variances[origin],
        axes=axes,
        covariance=family,
    )
