"""Rows to put to a model: checked, and made ready for the route that suits their size."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgmm.core.model import GMM
from jaxgmm.data import validation
from jaxgmm.data.frames import Frame
from jaxgmm.data.padding import pad, padded_length
from jaxgmm.data.tables import read_table
from jaxgmm.runtime.arrays import is_eager, is_traced
from jaxgmm.runtime.compilation import compiled
from jaxgmm.runtime.dispatch import to_device, to_host
from jaxgmm.runtime.routes import runs_on_host, scores_in_place


class Rows(NamedTuple):
    """Checked rows. ``weights`` is None if all are 1."""

    x: Any
    weights: Any

    @property
    def total_weight(self) -> Any:
        if self.weights is None:
            return len(self.x)
        return self.weights.sum() if is_traced(self.weights) else self.weights.sum(dtype=np.float64)

    def for_numpy(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        weights = np.ones(len(self.x), dtype) if self.weights is None else np.asarray(self.weights, dtype)
        with np.errstate(over="ignore"):  # callers check the range, and say what to do
            return np.asarray(self.x, dtype), weights

    def for_jax(self, dtype: np.dtype, growth: int = 4) -> tuple[Any, Any]:
        """Padded, so that many lengths share few compilations, unless JAX has them already."""
        if not isinstance(self.x, Array):
            return pad(self.x, self.weights, padded_length(len(self.x), growth), dtype)
        return self.x, np.ones(len(self.x), dtype) if self.weights is None else self.weights.astype(dtype)


def flattened(model: GMM, x: Any) -> tuple[Any, tuple[int, ...] | None]:
    """(..., D) as (N, D), and its leading shape. A table, or anything unreadable, is left as it is."""
    if isinstance(x, (list, tuple, float, int, np.number)):
        try:
            x = np.asarray(x)
        except jax.errors.TracerArrayConversionError:
            x = jnp.asarray(x)
        except ValueError:  # ragged lists are refused when they are read
            return x, None
    dims = model.num_dimensions
    if not isinstance(x, (np.ndarray, Array)) or x.ndim == 2 or x.ndim == dims == 1:
        return x, None
    if (x.shape[-1] if x.ndim else 1) != dims:
        raise ValueError(f"x must have shape (..., {dims}) for a model of {dims} columns; got {x.shape}")
    if isinstance(x, Array) and runs_on_host(x):  # a reshape would be compiled
        x = to_host(x)
    return x.reshape(math.prod(x.shape[:-1]), dims), x.shape[:-1]


def traced_rows(model: GMM, x: Any, weights: Any) -> tuple[Array, Array]:
    """Only shapes can be checked while tracing."""
    x = jnp.asarray(x, model.dtype)
    x = x[:, None] if x.ndim == 1 and model.num_dimensions == 1 else x
    if x.ndim != 2 or x.shape[1] != model.num_dimensions:
        raise ValueError(f"x must have shape (rows, {model.num_dimensions}) for this model; got {x.shape}")
    return x, traced_weights(x, weights)


def traced_weights(x: Array, weights: Any) -> Array:
    weights = jnp.ones_like(x, shape=x.shape[:1]) if weights is None else jnp.asarray(weights, x.dtype)
    if weights.shape != x.shape[:1]:
        raise ValueError(f"weights must have one entry for each of the {len(x)} rows; got {weights.shape}")
    return weights


def rows_for(
    model: GMM,
    x: Any,
    weights: Any,
    names: tuple[str, str] = ("x", "weights"),
    may_be_empty: bool = False,
    checked: bool = True,
    missing: bool | None = None,
    batch_shape: tuple[int, ...] | None = None,
) -> Rows:
    """Unless they are ``checked``, they may not be finite. Errors place a row within ``batch_shape``."""
    if is_traced((x, weights)):
        x = x if isinstance(x, Array) else _read(model, x, names[0], True, missing, batch_shape)
        return Rows(*traced_rows(model, x, weights))
    if not _is_usable_in_place(model, x, missing):
        x = _read(model, x, names[0], checked, missing, batch_shape)
    rows = Rows(x, validation.as_weights(weights, len(x), names[1]))
    if not may_be_empty and not rows.total_weight:
        raise ValueError(f"{names[0]} has no rows with weight")
    if weights is not None and 0 < rows.weights.max(initial=0) < np.finfo(model.dtype).tiny ** 0.5:
        raise ValueError(f"{names[1]} are too small for {model.dtype}; scale them up")
    return rows


def _read(
    model: GMM, x: Any, name: str, checked: bool, missing: bool | None, batch_shape: tuple[int, ...] | None
) -> np.ndarray:
    table = read_table(
        x, name, model.num_dimensions, model.columns, missing, ignore_others=True, batch_shape=batch_shape
    )
    if checked:
        table.check_finite()
    return table.rows


def _is_usable_in_place(model: GMM, x: Any, missing: bool | None) -> bool:
    """Whether the rows are checked where they lie. Only the host can name a bad one."""
    if not scores_in_place(x) or x.dtype != model.dtype:
        return False
    validation.check_table_shape(x.shape, "x", model.num_dimensions)
    with jax.core.eval_context():  # even inside a caller's trace, these rows are concrete
        return bool(_all_usable(x, missing=bool(missing)))


@compiled("missing")
def _all_usable(x: Array, missing: bool) -> Array:
    return (~jnp.isinf(x) if missing else jnp.isfinite(x)).all()


def like(model: GMM, results: Any, x: Any = None) -> Any:
    """Results in arrays of the model's kind; for a table, in NumPy's, which every table library takes."""
    if isinstance(x, Frame) and not is_traced(results):
        return np.require(results, requirements="W")
    on_host = isinstance(results, np.ndarray)
    if not on_host and is_traced(results):
        return results
    if model.xp is np and is_eager(model):
        return results if on_host else to_host(results)
    return to_device(results)
