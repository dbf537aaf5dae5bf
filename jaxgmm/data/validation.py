"""Checks on what callers pass in. They run on the host, before any compiled code."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from jaxgmm.core.factors import with_basis
from jaxgmm.core.geometry import log_determinants
from jaxgmm.core.model import FIELDS, GMM, check_dtypes, check_orthogonal, check_shapes
from jaxgmm.runtime.arrays import is_traced
from jaxgmm.runtime.dispatch import to_host

# Models whose arrays cannot change need checking only once.
_checked: WeakKeyDictionary[GMM, GMM] = WeakKeyDictionary()


def as_numbers(values: Any, name: str, cell: Callable[[int, int], str] | None = None) -> np.ndarray:
    """A real NumPy array, without a copy where possible. ``cell`` describes a row and column of a table."""
    if isinstance(values, jax.core.Tracer):
        raise ValueError(f"{name} is being traced, and cannot be checked; under jit or vmap use jaxgmm.run")
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries; drop or fill them")
    if hasattr(values, "toarray"):
        raise ValueError(f"{name} is a sparse matrix; pass {name}.toarray()")
    array = None
    try:
        array = np.asarray(values)
        if array.dtype.kind in "OV":  # a DataFrame of mixed types, or bfloat16
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        fault = _first_odd_cell(array, cell) if array is not None and array.ndim in (1, 2) else None
        raise ValueError(f"{name} {fault or f'must be a rectangular table of numbers: {error}'}") from None
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}; convert it first")
    return array


def _first_odd_cell(array: np.ndarray, cell: Callable[[int, int], str] | None) -> str | None:
    for row, values in enumerate(array.reshape(len(array), -1)):
        for column, value in enumerate(values):
            try:
                np.float64(value)
            except (TypeError, ValueError):
                place = cell(row, column) if cell else f"row {row}"
                return f"holds {value!r} in {place}, which is not a number; convert, drop or fill it"
    return None


def check_table_shape(shape: tuple[int, ...], name: str, columns: int | None) -> None:
    if len(shape) not in (1, 2) or shape[1:] == (0,):
        raise ValueError(f"{name} must have shape (rows, columns); got {shape}")
    found = shape[1] if len(shape) == 2 else 1
    if columns is not None and found != columns:
        hint = f"; for a single row, pass {name}[None]" if shape == (columns,) else ""
        raise ValueError(f"{name} has {found} columns, but {columns} are expected{hint}")


def as_weights(weights: Any, rows: int, name: str = "weights") -> np.ndarray | None:
    if weights is None:
        return None
    array = as_numbers(weights, name)
    if array.shape != (rows,):
        raise ValueError(f"{name} must have one entry for each of the {rows} rows; got shape {array.shape}")
    if len(bad := np.flatnonzero(~(np.isfinite(array) & (array >= 0)))):
        raise ValueError(f"{name} must be finite and not negative; row {bad[0]} has {array[bad[0]]}")
    return array


def as_members(
    arrays: Any, weights: Any, keys: Sequence[Any] | None = None
) -> list[tuple[Any, Any, str, str]]:
    """Each of several arrays with its weights, and the names that errors give the two."""
    if isinstance(arrays, Mapping | str) or hasattr(arrays, "columns") or getattr(arrays, "ndim", 0) == 2:
        raise ValueError(
            f"expected a list of arrays, each of (rows, columns); got one {type(arrays).__name__}"
        )
    arrays = list(arrays)
    weights = [None] * len(arrays) if weights is None else list(weights)
    if len(weights) != len(arrays):
        raise ValueError(
            f"weights must have an entry for each of the {len(arrays)} arrays; got {len(weights)}"
        )
    members = zip(range(len(arrays)) if keys is None else keys, arrays, weights, strict=True)
    return [(x, own, f"member {key!r}", f"the weights of member {key!r}") for key, x, own in members]


def as_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} sets a shape, so under jit it must be static")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}")
    return int(value)


def as_rank(rank: Any, columns: float = math.inf) -> int | None:
    if rank is not None and as_count(rank, "rank") > columns:
        raise ValueError(f"rank must be at most the {columns} columns; got {rank}")
    return None if rank is None else int(rank)


def as_positive(value: Any, name: str) -> float:
    number = as_numbers(value, name)
    if number.ndim or not 0 < number < math.inf:
        raise ValueError(f"{name} must be a positive, finite number; got {value!r}")
    return float(number)


def as_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def as_labels(labels: Any, name: str) -> tuple[np.ndarray, int]:
    """Each label's place among the different ones, in sorted order; and how many there are."""
    array = np.asarray(labels)
    if array.ndim != 1:
        found = f"shape {array.shape}" if array.ndim else f"a {type(labels).__name__}"
        raise ValueError(f"{name} must be a method's name, a GMM, or a label for each row; got {found}")
    unlabelled = np.asarray(labels.isna()) if hasattr(labels, "isna") else (array != array) | (array == None)  # noqa: E711 (cell by cell)
    if unlabelled.any():
        raise ValueError(f"{name} has no label for row {unlabelled.argmax()}; every row needs one")
    try:
        different, places = np.unique(array, return_inverse=True)
    except TypeError:
        raise ValueError(f"the labels in {name} must be all numbers or all text") from None
    return places.astype(np.int32), len(different)


def as_key_words(key: Any) -> Any:
    """The two words of a threefry key, from an integer or a JAX key."""
    if isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    if is_traced(key):
        return key[-2:] if key.ndim else jax.random.key_data(jax.random.key(key, impl="threefry2x32"))
    words = np.asarray(key)
    if words.dtype == np.uint32 and words.shape in ((2,), (4,)):
        return words[-2:]
    if words.dtype.kind in "iu" and words.ndim == 0:
        return np.array(divmod(int(words) % 2**64, 2**32), np.uint32)
    raise ValueError(f"key must be an integer or a single JAX key; got {key!r}")


def check_model(model: Any, name: str = "model", single: bool = False) -> GMM | None:
    """That this is a mixture. Returns a copy for eager use; None if it is traced, and cannot be checked."""
    if not isinstance(model, GMM):
        hint = "; pass its .model" if hasattr(model, "model") else ""
        raise ValueError(f"{name} must be a GMM, not a {type(model).__name__}{hint}")
    if single and model.is_stack:
        raise ValueError(f"{name} must be a single model, not a stack of {len(model.weights)}")
    if (known := model if model.known_log_determinants is not None else _checked.get(model)) is not None:
        return known
    check_shapes(model)
    if is_traced(model):
        check_dtypes(jax.eval_shape(lambda model: model, model))  # as JAX will narrow them
        return None
    check_dtypes(model)
    host = to_host(model).replace(columns=None)
    _check_values(host, name)
    host = with_basis(host)
    determinants = log_determinants(host)
    if not np.isfinite(determinants).all():
        raise ValueError(f"the axes of {name} must be invertible")
    if not any(leaf.flags.writeable for leaf in jax.tree.leaves(host)):
        _checked[model] = host
    vars(host)["known_log_determinants"] = determinants  # which also marks it as checked
    return host


def _check_values(model: GMM, name: str) -> None:
    for field in FIELDS:
        if (array := getattr(model, field)) is not None and not np.isfinite(array).all():
            raise ValueError(f"the {field} of {name} are not all finite")
    if model.variances.min() <= 0:
        raise ValueError(f"the variances of {name} must be positive")
    if model.weights.min() < 0 or np.abs(model.weights.sum(-1) - 1).max() > 2e-3:
        raise ValueError(f"the weights of {name} must not be negative, and must sum to 1")
    family = model.family
    if rule := family.broken_rule(model):
        raise ValueError(f"{name} is {family.name}, so {rule}")
    if family.orthogonal:
        check_orthogonal(np.asarray(model.axes), f"the axes of {name}")
