"""Validation of the options of trainers and scorers."""

import numbers
from typing import Any

import numpy as np

from jaxgmm import backend


def at_least(plugin: object, **minimums: float) -> None:
    """Checks that each named option is no less than its minimum, and is whole if the minimum is an int."""
    for name, minimum in minimums.items():
        value = getattr(plugin, name)
        whole = isinstance(minimum, int)
        right_type = isinstance(value, numbers.Integral if whole else numbers.Real)
        if not right_type or not minimum <= float(value):
            kind = "whole number" if whole else "number"
            raise ValueError(f"{name} must be a {kind} of at least {minimum}; got {value!r}")


def freeze_array(plugin: object, name: str, positive: bool = False) -> None:
    """Validates an array option, if it is given, and stores it in a form that can be hashed."""
    if (value := getattr(plugin, name)) is None:
        return
    try:
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a number or an array of numbers; got {value!r}") from None
    if array.ndim > 2 or not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, with two axes at most; got {value!r}")
    if positive and not _is_positive(array):
        raise ValueError(f"{name} must be positive, or as a matrix symmetric and positive definite")
    object.__setattr__(plugin, name, _as_tuples(array))


def _as_tuples(array: np.ndarray) -> Any:
    """A float, a tuple of floats, or a tuple of such tuples."""
    if array.ndim == 0:
        return array.item()
    return tuple(_as_tuples(entry) for entry in array)


def _is_positive(array: np.ndarray) -> bool:
    if array.ndim < 2:
        return bool((array > 0).all())
    symmetric = array.shape == array.T.shape and np.allclose(array, array.T, atol=0)
    return symmetric and bool(np.isfinite(backend.cholesky(array)).all())


def array_option(plugin: object, name: str, default: Any) -> Any:
    """The option as an array with the shape and dtype of ``default``, which stands in for None."""
    if (value := getattr(plugin, name)) is None:
        return default
    if np.shape(value) not in ((), default.shape):
        raise ValueError(
            f"{name} must be a number or have shape {default.shape}; got shape {np.shape(value)}"
        )
    xp = backend.namespace(default)
    return xp.broadcast_to(xp.asarray(value, default.dtype), default.shape)
