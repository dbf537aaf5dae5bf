"""The one model type."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

import jaxgmm.summary as summaries
from jaxgmm.core.families import FAMILIES, Family, family_named
from jaxgmm.core.families.base import redundant_axes
from jaxgmm.core.geometry import axes_of_root, covariance_roots, log_weights
from jaxgmm.runtime.arrays import is_traced, namespace, stop_gradient
from jaxgmm.runtime.dispatch import NARROWED, jitted, to_device, to_host
from jaxgmm.runtime.linalg import cholesky, diagonals, outer
from jaxgmm.runtime.platforms import is_forked
from jaxgmm.runtime.routes import runs_on_host

FIELDS = ("weights", "means", "variances", "axes", "loadings")
ALL_FIELDS = {*FIELDS, "covariance", "columns"}

# float32 serves a component whose standard deviation spans at least this many float32 steps at its mean.
RESOLVED_STEPS = 1000


@dataclass(frozen=True, init=False, eq=False, repr=False)
class GMM:
    """A Gaussian mixture: an immutable pytree.

    Component ``k`` is a diagonal Gaussian in ``(x - means[k]) @ axes``, times ``|det axes|``. So its
    precision matrix is ``axes @ diag(1 / variances[k]) @ axes.T``, and one type serves every family. In place
    of axes, a ``low-rank`` model has loadings: its covariance is ``loadings[k] @ loadings[k].T +
    diag(variances[k])``. A stack of models is the same pytree with a leading axis; ``models[i]`` takes one
    out.

    Attributes:
        weights: (K,), summing to 1. A component with zero weight takes no part.
        means: (K, D), in the data's own coordinates and units.
        variances: (K, D), along the axes.
        axes: None, (D, D) if shared, or (K, D, D).
        loadings: None, or (K, D, R) for R factors. It is passed by keyword.
        covariance: the family. Left out, it is "diag", "semi-tied", "full" or "low-rank", by the arrays
            given.
        columns: the columns' names, or None. Tables that have names are matched by them. Like the
            family, they are a static part of the pytree.
        log_weights: (K,) in a model from :meth:`from_logits`, whose pytree holds them in place of
            ``weights``. Otherwise None.

    Example:
        >>> model = jaxgmm.GMM(weights=[0.3, 0.7], means=[[0, 0], [5, 5]], variances=[[1, 1], [2, 2]])
        >>> model.num_components, model.num_dimensions, model.covariance
        (2, 2, 'diag')
    """

    weights: Array
    means: Array
    variances: Array
    axes: Array | None
    covariance: str
    columns: tuple[str, ...] | None = None
    loadings: Array | None = None

    log_weights = None
    # Of the axes and of the loadings, on a copy that is about to be used. `replace` drops them.
    known_log_determinants = known_basis = None

    def __init__(
        self,
        weights: Any,
        means: Any,
        variances: Any,
        axes: Any = None,
        covariance: str | None = None,
        columns: Iterable[str] | None = None,
        *,
        loadings: Any = None,
    ) -> None:
        optional = {name: a for name, a in (("axes", axes), ("loadings", loadings)) if a is not None}
        arrays = _in_one_dtype([weights, means, variances, *optional.values()])
        vars(self).update(axes=None, loadings=None)
        vars(self).update(zip([*FIELDS[:3], *optional], arrays, strict=True))
        if covariance is None and self.axes is None:
            covariance = "diag" if loadings is None else "low-rank"
        elif covariance is None:
            covariance = "semi-tied" if arrays[3].ndim <= arrays[1].ndim else "full"
        vars(self).update(covariance=family_named(covariance).name, columns=_as_names(columns))
        check_shapes(self)

    @classmethod
    def from_covariances(
        cls, weights: Any, means: Any, covariances: Any, columns: Iterable[str] | None = None
    ) -> GMM:
        """A model from covariance matrices. It is pure under ``jit``, ``vmap`` and ``grad``.

        Args:
            weights: (K,) summing to 1.
            means: (K, D).
            covariances: (K, D, D) positive definite matrices, or one (D, D) for all components.
            columns: the columns' names.

        Returns:
            A "full" model; or a "tied" one, from a single matrix.

        Example:
            >>> jaxgmm.GMM.from_covariances([1.0], [[0.0, 0.0]], [[2.0, 1.0], [1.0, 2.0]]).covariance
            'tied'
        """
        traced = is_traced((weights, means, covariances))
        xp: Any = jnp if traced else np
        means, matrices = xp.asarray(means), xp.asarray(covariances)
        shapes = (
            [FAMILIES[name].axes_shape(means.shape) for name in ("full", "tied")] if means.ndim > 1 else []
        )
        if matrices.shape not in shapes:
            raise ValueError(
                "means must have shape (K, D), and covariances (K, D, D) or (D, D); "
                f"got {means.shape} and {matrices.shape}"
            )
        root = cholesky(1.0 * matrices) if traced else _checked_cholesky(matrices.astype(np.float64))
        variances, axes = axes_of_root(root.mT)
        if matrices.shape == shapes[0]:
            return cls(weights, means, variances, axes, "full", columns)
        return cls(
            weights, means, xp.broadcast_to(variances[..., None, :], means.shape), axes, "tied", columns
        )

    @classmethod
    def from_logits(
        cls,
        logits: Any,
        means: Any,
        variances: Any,
        axes: Any = None,
        covariance: str | None = None,
        columns: Iterable[str] | None = None,
        *,
        loadings: Any = None,
    ) -> GMM:
        """A model whose weights are ``softmax(logits)``. It is pure under ``jit``, ``vmap`` and ``grad``.

        The model holds ``log_weights``, and derives ``weights`` from them. So its densities and their
        gradients are exact even where a weight underflows to zero. In a gradient by the whole model,
        ``log_weights`` is that by the logits, and ``weights`` means nothing. New weights, an M-step, a fit
        and a saved file hold plain weights again.

        Args:
            logits: (K,) unnormalised log-weights, or (S, K) for a stack. Minus infinity gives no weight.
            means: (K, D).
            variances: (K, D), along the axes.
            axes: None, (D, D) if shared, or (K, D, D).
            covariance: the family. Left out, it follows from the shape of ``axes``.
            columns: the columns' names.
            loadings: None, or (K, D, R) for a ``low-rank`` model.

        Returns:
            The model.

        Example:
            >>> model = jaxgmm.GMM.from_logits([0.0, -200.0], [[0.0], [50.0]], [[1.0], [1.0]])
            >>> print(model.weights, jaxgmm.log_prob(model, [50.0]).round(1))
            [1. 0.] [-200.9]
        """
        unnormalised = cls(logits, means, variances, axes, covariance, columns, loadings=loadings)
        return normalised(with_log_weights(unnormalised, unnormalised.weights))

    if not TYPE_CHECKING:  # which would otherwise accept any attribute

        def __getattr__(self, name: str) -> Array:
            """Reached only for an absent attribute, as ``weights`` is in a model that holds their logs."""
            if name != "weights":
                raise AttributeError(f"'GMM' object has no attribute {name!r}", name=name, obj=self)
            return _softmax(self.log_weights)

    def summary(self, columns: Any = None) -> summaries.Report:
        """The family, and each component's weight, means and standard deviations.

        Args:
            columns: the names or positions of those to show. By default all, up to 24; of more, the eight
                that separate the components most.

        Returns:
            A string, which shows as tables in a notebook.

        Example:
            >>> print(jaxgmm.GMM([1.0], [[0.0]], [[1.0]]).summary().splitlines()[0])
            Gaussian mixture of 1 component in 1 column
        """
        from jaxgmm.core.columns import shown_columns  # which needs this module

        return self._report(None, shown_columns(self, columns))

    def _report(self, most: int | None, shown: Any = None) -> summaries.Report:
        if summaries.is_describable(self):
            return summaries.Report.of(
                summaries.heading(self), *summaries.components(self, None, most, shown)
            )
        leaves = _flatten_with_keys(self)[0][: None if self.family.has_loadings else -1]
        shapes = (f"{key.name}={getattr(value, 'shape', value)!r}" for key, value in leaves)
        return summaries.Report.of(f"GMM({', '.join(shapes)}, covariance={self.covariance!r})")

    def __repr__(self) -> str:
        return str(self._report(summaries.BRIEF))

    def _repr_html_(self) -> str:
        return self._report(summaries.BRIEF)._repr_html_()

    @property
    def num_components(self) -> int:
        """K."""
        return self.means.shape[-2]

    @property
    def num_dimensions(self) -> int:
        """D, the number of columns."""
        return self.means.shape[-1]

    @property
    def rank(self) -> int:
        """R, the number of factors in each component; 0 unless the model is ``low-rank``."""
        return 0 if self.loadings is None else self.loadings.shape[-1]

    @property
    def is_diagonal(self) -> bool:
        """Whether it has neither axes nor loadings, so that ``variances`` are those of the columns."""
        return self.axes is None and self.loadings is None

    @property
    def dtype(self) -> np.dtype:
        """That of its arrays, and of all computation with it."""
        return self.means.dtype

    @property
    def is_stack(self) -> bool:
        """Whether it holds several models along a leading axis."""
        return self.means.ndim > 2

    @property
    def family(self) -> Family:
        """The covariance family. Its ``code`` has the letters for volume, shape and orientation."""
        return FAMILIES[self.covariance]

    @property
    def xp(self) -> Any:
        """``numpy`` or ``jax.numpy``, whichever its arrays belong to."""
        return namespace(self.means)

    @property
    def num_parameters(self) -> Any:
        """What BIC counts. Components without weight, and columns without information, have none."""
        model = self if is_traced(self) else to_host(self)
        dims = model.xp.maximum((~redundant_axes(model)).sum(-1), 1)
        # A stack pads its models' ranks with factors that have no loadings.
        used = 0 if model.loadings is None else (model.loadings != 0).any((-3, -2)).sum(-1)
        return self.family.free_parameters((model.weights > 0).sum(-1), dims, model.xp.minimum(used, dims))

    def replace(self, **changes: Any) -> GMM:
        """A copy with some fields changed.

        Args:
            **changes: the fields' new values. Arrays are taken as they are, without checks.

        Returns:
            The new model.

        Example:
            >>> model = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
            >>> model.replace(means=model.means + 2).means.tolist()
            [[2.0]]
        """
        if not changes.keys() <= ALL_FIELDS:
            raise TypeError(f"a GMM has no field {min(changes.keys() - ALL_FIELDS)!r}")
        if "columns" in changes:
            changes["columns"] = _as_names(changes["columns"])
        if "covariance" in changes:
            changes["covariance"] = family_named(changes["covariance"]).name
        if "weights" in changes:
            changes["log_weights"] = None
        model = object.__new__(GMM)
        vars(model).update(vars(self), known_log_determinants=None, known_basis=None, **changes)
        return model

    def astype(self, dtype: Any) -> GMM:
        """The same model, computing in another dtype.

        Args:
            dtype: float32 or float64. Unless JAX's 64-bit mode is on, a float64 model holds NumPy arrays.

        Returns:
            The converted model.

        Example:
            >>> model = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
            >>> model.astype("float64").dtype.name
            'float64'
        """
        narrowed = jax.dtypes.canonicalize_dtype(dtype) != np.dtype(dtype)
        cast = jax.tree.map(
            lambda a: a.astype(dtype) if isinstance(a, Tracer) else np.asarray(a, dtype), self
        )
        return cast if narrowed or self.xp is np or is_forked() else jax.device_put(cast)

    def __getitem__(self, index: Any) -> GMM:
        """A member, or several, of a stack."""
        if not self.is_stack and index is not None:
            raise TypeError("only a stack of models can be indexed; this is a single model")
        if isinstance(index, int) and not -len(self.weights) <= index < len(self.weights):
            raise IndexError(f"no model {index} in a stack of {len(self.weights)}")
        if self.xp is not np and runs_on_host(self) and not is_traced(index):  # a slice would be compiled
            return to_device(to_host(self)[to_host(index)])
        axes = None if self.axes is None else self.axes[index]
        loadings = None if self.loadings is None else self.loadings[index]
        weights, means, variances = self.weights[index], self.means[index], self.variances[index]
        model = assemble(weights, means, variances, axes, self.covariance, self.columns, loadings)
        return model if self.log_weights is None else with_log_weights(model, self.log_weights[index])


def assemble(
    weights: Any,
    means: Any,
    variances: Any,
    axes: Any = None,
    covariance: str = "diag",
    columns: Any = None,
    loadings: Any = None,
) -> GMM:
    """A model of these very arrays, unchecked: they may be NumPy's, or any of JAX's placeholders."""
    model = object.__new__(GMM)
    vars(model).update(weights=weights, means=means, variances=variances, axes=axes, loadings=loadings)
    vars(model).update(covariance=covariance, columns=columns)
    return model


def with_log_weights(model: GMM, values: Any) -> GMM:
    """A copy that holds these log-weights in place of its weights."""
    copy = model.replace(weights=None)
    del vars(copy)["weights"]
    vars(copy)["log_weights"] = values
    return copy


def normalised(model: GMM) -> GMM:
    """With log-weights, if it holds any, whose exponentials sum to 1."""
    return model if model.log_weights is None else with_log_weights(model, _log_softmax(model.log_weights))


@jitted()
def _log_softmax(logits: Array) -> Array:
    xp = namespace(logits)
    shifted = logits - stop_gradient(logits.max(-1, keepdims=True))
    return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))


@jitted()
def _softmax(logits: Array) -> Array:
    return namespace(logits).exp(_log_softmax(logits))


def _would_be_narrowed(model: GMM) -> bool:
    """Whether it needs float64, and JAX, with x64 off, would make float32 of it as an argument."""
    if getattr(model.means, "dtype", None) != np.float64 or jax.enable_x64.value:
        return False
    arrays = model.means, model.variances
    if not all(isinstance(array, np.ndarray | Array) for array in arrays) or is_traced(arrays):
        return False
    return model.means.shape == model.variances.shape and _narrowing_matters(*map(np.asarray, arrays))


def _flatten(model: GMM) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    holds_logs = "weights" not in vars(model)
    weights = model.log_weights if holds_logs else model.weights
    leaves = weights, model.means, model.variances, model.axes, model.loadings
    return leaves, (model.covariance, model.columns, _would_be_narrowed(model), holds_logs)


def _flatten_with_keys(model: GMM) -> tuple[list[Any], tuple[Any, ...]]:
    leaves, static = _flatten(model)
    names = FIELDS if "weights" in vars(model) else ("log_weights", *FIELDS[1:])
    return list(zip(map(jax.tree_util.GetAttrKey, names), leaves, strict=True)), static


def _unflatten(static: tuple[Any, ...], leaves: Any) -> GMM:
    """JAX narrows arguments between flattening and this, which is the only place where that shows."""
    covariance, columns, needs_float64, holds_logs = static
    weights, means, variances, axes, loadings = leaves
    if needs_float64 and isinstance(means, Array) and means.dtype == np.float32:
        raise ValueError(NARROWED)
    model = assemble(weights, means, variances, axes, covariance, columns, loadings)
    return with_log_weights(model, weights) if holds_logs else model


jax.tree_util.register_pytree_with_keys(GMM, _flatten_with_keys, _unflatten, _flatten)


def _as_names(columns: Iterable[str] | None) -> tuple[str, ...] | None:
    if isinstance(columns, str):
        raise ValueError(f"columns must list a name for each column; got {columns!r}")
    return None if columns is None else tuple(map(str, columns))


def _checked_cholesky(matrices: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        stds, root = np.sqrt(np.abs(diagonals(matrices))), cholesky(matrices)
    for fault, faulty in (
        ("finite", ~np.isfinite(matrices)),
        ("symmetric", np.abs(matrices - matrices.mT) > 1e-4 * outer(stds, stds)),
        ("positive definite", ~np.isfinite(root)),
    ):
        if faulty.any():
            place = "".join(f"[{index}]" for index in np.argwhere(faulty)[0][:-2])
            raise ValueError(f"covariances{place} must be {fault}")
    return root


def _in_one_dtype(values: list[Any]) -> list[Any]:
    """float32 unless x64 is on, or float32 would change the model: then it stays in NumPy's float64."""
    arrays = [value if isinstance(value, Array) else np.asarray(value) for value in values]
    if any(array.dtype.kind in "cOSUMm" for array in arrays):
        raise ValueError("a model's weights, means, variances, axes and loadings must be real numbers")
    wide = arrays[1].dtype == np.float64 or (arrays[1].dtype.kind in "iu" and arrays[2].dtype == np.float64)
    if wide and not jax.enable_x64.value and not any(isinstance(a, Tracer) for a in arrays):
        means, variances = np.asarray(arrays[1]), np.asarray(arrays[2])
        if means.shape == variances.shape and _narrowing_matters(means, variances):
            return to_device([np.array(array, np.float64) for array in arrays])
    dtype = np.float64 if wide and jax.enable_x64.value else np.float32
    arrays = [
        a.astype(dtype) if isinstance(a, Tracer) or a.dtype == dtype else np.asarray(a, dtype) for a in arrays
    ]
    return [a if isinstance(a, Array) or is_forked() else jax.device_put(a) for a in arrays]


def _narrowing_matters(means: np.ndarray, variances: np.ndarray) -> bool:
    return bool(np.any((variances > 0) & ~float32_resolves(means, variances)))


def float32_resolves(means: Any, variances: Any) -> np.ndarray:
    """For each entry, whether float32 has the range and precision for that variance at that mean."""
    step = float(np.finfo(np.float32).eps) * np.abs(means, dtype=np.float64)
    return (variances >= np.maximum((RESOLVED_STEPS * step) ** 2, 1e-24)) & (variances <= 1e30)


def check_shapes(model: GMM) -> None:
    family = family_named(model.covariance)
    weights, means = model.weights.shape, model.means.shape
    if not weights or means[:-1] != weights or model.variances.shape != means or 0 in means:
        raise ValueError(
            "weights must have shape (K,), and means and variances (K, D); "
            f"got {weights}, {means} and {model.variances.shape}"
        )
    if model.columns is not None and len(model.columns) != means[-1]:
        raise ValueError(f"columns has {len(model.columns)} names, but the means have {means[-1]} columns")
    expected = family.axes_shape(means)
    found = None if model.axes is None else model.axes.shape
    if found != expected:
        raise ValueError(f"axes of a {model.covariance!r} model must be {expected}; got {found}")
    found = None if model.loadings is None else model.loadings.shape
    has_factors = found is not None and found[:-1] == means and found[-1] > 0
    if not (has_factors if family.has_loadings else found is None):
        wanted = f"{means} and then the rank" if family.has_loadings else "None"
        raise ValueError(f"loadings of a {model.covariance!r} model must be {wanted}; got {found}")


def check_dtypes(model: GMM) -> None:
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(model)}
    if len(dtypes) > 1 or model.dtype not in (np.float32, np.float64):
        raise ValueError(
            "a model's arrays must be all float32 or all float64; "
            f"got {', '.join(sorted(map(str, dtypes)))}. Use model.astype('float32')"
        )


def in_family(model: GMM, covariance: str) -> GMM:
    """Relabel a model, or a stack, as another family; one without axes gets the identity."""
    xp, shape = model.xp, family_named(covariance).axes_shape(model.means.shape)
    if shape is None:
        return model.replace(covariance=covariance)
    axes = xp.eye(model.num_dimensions, dtype=model.dtype) if model.axes is None else model.axes
    if model.axes is not None and axes.ndim < len(shape):
        axes = axes[..., None, :, :]
    return model.replace(axes=xp.broadcast_to(axes, shape), covariance=covariance)


def from_root(model: GMM, root: Array) -> GMM:
    """The model with covariances ``U.T @ U``, from (K, D, D) upper-triangular U; K is 1 if it is tied."""
    variances, axes = axes_of_root(root)
    if model.family.one_covariance:
        variances = variances + model.xp.zeros_like(model.means)
        return model.replace(variances=variances, axes=axes[..., 0, :, :], covariance="tied")
    return model.replace(variances=variances, axes=axes, loadings=None, covariance="full")


def as_full(model: GMM) -> GMM:
    """A low-rank model's density, with whole matrices."""
    return from_root(model, model.xp.linalg.qr(covariance_roots(model))[1])


def with_rank(model: GMM, rank: int) -> GMM:
    """The density of a model without axes as a low-rank one. The factors that it gains have no loadings."""
    parts = [] if model.loadings is None else [model.loadings]
    zeros = model.xp.zeros((*model.means.shape, rank - model.rank), model.dtype)
    return model.replace(loadings=model.xp.concatenate([*parts, zeros], axis=-1), covariance="low-rank")


def components_of(model: GMM, chosen: Any) -> GMM:
    """Those at these positions, with their weights as they are."""
    axes = model.axes[chosen] if model.axes is not None and model.family.own_axes else model.axes
    loadings = None if model.loadings is None else model.loadings[chosen]
    weights, means, variances = model.weights[chosen], model.means[chosen], model.variances[chosen]
    part = assemble(weights, means, variances, axes, model.covariance, model.columns, loadings)
    return part if model.log_weights is None else with_log_weights(part, model.log_weights[chosen])


def masked(model: GMM, kept: Any) -> GMM:
    """The same components, with weight only where the (K,) flags hold."""
    if model.log_weights is None:
        return model.replace(weights=model.xp.where(kept, model.weights, 0))
    return with_log_weights(model, model.xp.where(kept, model.log_weights, -math.inf))


def held_alike(models: list[GMM]) -> list[GMM]:
    """If any holds log-weights then all do, so that they have one pytree structure."""
    if all(model.log_weights is None for model in models):
        return models
    return [with_log_weights(model, log_weights(model)) for model in models]


def check_orthogonal(axes: np.ndarray, name: str) -> None:
    if not np.allclose(axes.mT @ axes, np.eye(axes.shape[-1]), atol=1e-3):
        raise ValueError(f"{name} must be orthogonal; other shared axes make a 'semi-tied' model")
