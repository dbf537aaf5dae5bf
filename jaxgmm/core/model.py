"""The one model type."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# How many more dimensions a family's axes have than its weights; None where it has no axes.
AXES_RANK = {"diag": None, "spherical": None, "common-axes": 1, "semi-tied": 1, "tied": 1, "full": 2}
FIELDS = ("weights", "means", "variances", "axes")
STATIC = ("covariance", "columns")

# float32 serves a component whose deviation spans at least this many float32 steps at its mean.
RESOLVED_STEPS = 1000


@dataclass(frozen=True, init=False, eq=False)
class GMM:
    """A Gaussian mixture: an immutable pytree.

    Component ``k`` is a diagonal Gaussian in ``(x - means[k]) @ axes``, times ``|det axes|``.
    A stack of models is the same pytree with a leading axis; ``models[i]`` takes one out.

    Attributes:
        weights: (K,), summing to 1. A component with zero weight takes no part.
        means: (K, D), in the data's own coordinates and units.
        variances: (K, D), along the axes.
        axes: None, (D, D) if shared, or (K, D, D).
        covariance: the family. Left out, it is "diag", "semi-tied" or "full", by the shape of ``axes``.
        columns: the columns' names, or None. Tables that have names are matched by them.
    """

    weights: Array
    means: Array
    variances: Array
    axes: Array | None
    covariance: str
    columns: tuple[str, ...] | None = None

    def __init__(
        self,
        weights: Any,
        means: Any,
        variances: Any,
        axes: Any = None,
        covariance: str | None = None,
        columns: Iterable[str] | None = None,
    ) -> None:
        arrays = _in_one_dtype([weights, means, variances] + ([] if axes is None else [axes]))
        if covariance is None:
            shared = axes is not None and arrays[3].ndim <= arrays[1].ndim
            covariance = "diag" if axes is None else "semi-tied" if shared else "full"
        vars(self).update(dict(zip(FIELDS, [*arrays, None], strict=False)), covariance=covariance)
        vars(self).update(columns=_as_names(columns))
        check_shapes(self)

    @property
    def num_components(self) -> int:
        return self.means.shape[-2]

    @property
    def num_dimensions(self) -> int:
        return self.means.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.means.dtype

    @property
    def is_stack(self) -> bool:
        return self.weights.ndim > 1

    def replace(self, **changes: Any) -> GMM:
        """A copy with some fields changed, taken as they are."""
        if unknown := set(changes) - {*FIELDS, *STATIC}:
            raise TypeError(f"a GMM has no field {min(unknown)!r}")
        if "columns" in changes:
            changes["columns"] = _as_names(changes["columns"])
        return _assemble(**(vars(self) | changes))

    def astype(self, dtype: Any) -> GMM:
        """The same model, computing in another dtype."""
        on_host = jax.dtypes.canonicalize_dtype(dtype) != np.dtype(dtype)
        return jax.tree.map(lambda leaf: np.asarray(leaf, dtype) if on_host else leaf.astype(dtype), self)

    def __getitem__(self, index: Any) -> GMM:
        """A member, or several, of a stack."""
        if not self.is_stack and index is not None:
            raise TypeError("only a stack of models can be indexed; this is a single model")
        if isinstance(index, int) and not -len(self.weights) <= index < len(self.weights):
            raise IndexError(f"no model {index} in a stack of {len(self.weights)}")
        return jax.tree.map(lambda leaf: leaf[index], self)


def _assemble(**fields: Any) -> GMM:
    """Skips the constructor: JAX fills pytrees with all sorts of placeholders."""
    model = object.__new__(GMM)
    vars(model).update(fields)
    return model


def _static(model: GMM) -> tuple[Any, ...]:
    return model.covariance, model.columns


jax.tree_util.register_pytree_with_keys(
    GMM,
    lambda model: ([(jax.tree_util.GetAttrKey(n), getattr(model, n)) for n in FIELDS], _static(model)),
    lambda static, leaves: _assemble(**dict(zip(FIELDS + STATIC, (*leaves, *static), strict=True))),
    lambda model: ((model.weights, model.means, model.variances, model.axes), _static(model)),
)


def _as_names(columns: Iterable[str] | None) -> tuple[str, ...] | None:
    if isinstance(columns, str):
        raise ValueError(f"columns must list a name for each column; got {columns!r}")
    return None if columns is None else tuple(map(str, columns))


def _in_one_dtype(values: list[Any]) -> list[Any]:
    """float32 unless x64 is on, or float32 would change the model: then it stays in NumPy's float64."""
    arrays = [value if isinstance(value, Array) else np.asarray(value) for value in values]
    if any(array.dtype.kind in "cOSUMm" for array in arrays):
        raise ValueError("a model's weights, means, variances and axes must be real numbers")
    wide = arrays[1].dtype == np.float64 or (arrays[1].dtype.kind in "iu" and arrays[2].dtype == np.float64)
    if wide and not jax.enable_x64.value and not any(isinstance(a, jax.core.Tracer) for a in arrays):
        means, variances = np.asarray(arrays[1]), np.asarray(arrays[2])
        if means.shape == variances.shape and _narrowing_matters(means, variances):
            return [np.asarray(array, np.float64) for array in arrays]
    dtype = np.float64 if wide and jax.enable_x64.value else np.float32
    return [a.astype(dtype) if isinstance(a, Array) else jax.device_put(a.astype(dtype)) for a in arrays]


def _narrowing_matters(means: np.ndarray, variances: np.ndarray) -> bool:
    return bool(np.any((variances > 0) & ~float32_resolves(means, variances)))


def float32_resolves(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """For each entry, whether float32 has the range and precision for that variance at that mean."""
    step = float(np.finfo(np.float32).eps) * np.abs(means, dtype=np.float64)
    return (variances >= np.maximum((RESOLVED_STEPS * step) ** 2, 1e-24)) & (variances <= 1e30)


def check_family(covariance: str) -> None:
    if not isinstance(covariance, str) or covariance not in AXES_RANK:
        raise ValueError(f"covariance must be one of {', '.join(AXES_RANK)}; got {covariance!r}")


def check_shapes(model: GMM) -> None:
    check_family(model.covariance)
    weights, means = model.weights.shape, model.means.shape
    if not weights or means[:-1] != weights or model.variances.shape != means or 0 in means:
        raise ValueError(
            "weights must have shape (K,), and means and variances (K, D); "
            f"got {weights}, {means} and {model.variances.shape}"
        )
    if model.columns is not None and len(model.columns) != means[-1]:
        raise ValueError(f"columns has {len(model.columns)} names, but the means have {means[-1]} columns")
    rank = AXES_RANK[model.covariance]
    expected = None if rank is None else (*weights[: len(weights) + rank - 2], means[-1], means[-1])
    found = None if model.axes is None else model.axes.shape
    if found != expected:
        raise ValueError(f"axes of a {model.covariance!r} model must be {expected}; got {found}")


def check_dtypes(model: GMM) -> None:
    dtypes = {str(leaf.dtype) for leaf in jax.tree.leaves(model)}
    if dtypes not in ({"float32"}, {"float64"}):
        raise ValueError(
            f"a model's arrays must be all float32 or all float64; got {', '.join(sorted(dtypes))}. "
            "Use model.astype('float32')"
        )


def in_family(model: GMM, covariance: str) -> GMM:
    """Relabel a model, or a stack, as another family; one without axes gets the identity."""
    check_family(covariance)
    rank, dims = AXES_RANK[covariance], model.num_dimensions
    if rank is None:
        return model.replace(covariance=covariance)
    axes = jnp.eye(dims, dtype=model.dtype) if model.axes is None else model.axes
    if rank == 2 and AXES_RANK[model.covariance] == 1:
        axes = axes[..., None, :, :]
    shape = (*model.weights.shape[: model.weights.ndim + rank - 2], dims, dims)
    return model.replace(axes=jnp.broadcast_to(axes, shape), covariance=covariance)


def free_parameters(covariance: str, k: Any, dims: int) -> Any:
    """How many numbers a fit of this family chooses."""
    symmetric = dims * (dims + 1) // 2
    spreads = {
        "spherical": k,
        "diag": k * dims,
        "tied": symmetric,
        "full": k * symmetric,
        "common-axes": k * dims + symmetric - dims,
        "semi-tied": k * dims + dims * dims - dims,
    }[covariance]
    excess = spreads - k * symmetric  # shared axes cannot add more than full covariances would
    return k - 1 + k * dims + spreads - excess * (excess > 0)
