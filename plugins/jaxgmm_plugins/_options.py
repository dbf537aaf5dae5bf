"""Checks on the trainers' options."""

import numbers
from typing import Any

import numpy as np

from jaxgmm import backend


def at_least(plugin: object, **bounds: float) -> None:
    """Each named option must be a number no less than its bound, and a whole one if the bound is an int."""
    for name, bound in bounds.items():
        value, whole = getattr(plugin, name), isinstance(bound, int)
        if not isinstance(value, numbers.Integral if whole else numbers.Real) or not bound <= float(value):
            kind = "whole number" if whole else "number"
            raise ValueError(f"{name} must be a {kind} of at least {bound}; got {value!r}")


def fix_numbers(plugin: object, name: str, positive: bool = False) -> None:
    """Makes the option, if it is given, a number or nested tuples of them, which can be hashed."""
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
    listed = array.tolist()
    object.__setattr__(
        plugin,
        name,
        tuple(map(tuple, listed)) if array.ndim == 2 else tuple(listed) if array.ndim else listed,
    )


def _is_positive(array: np.ndarray) -> bool:
    if array.ndim < 2:
        return bool((array > 0).all())
    symmetric = array.shape == array.T.shape and np.allclose(array, array.T, atol=0)
    return symmetric and bool(np.isfinite(backend.cholesky(array)).all())


def for_columns(plugin: object, name: str, default: Any) -> Any:
    """The option as an array like ``default``; that itself, if the option is None."""
    if (value := getattr(plugin, name)) is None:
        return default
    if np.shape(value) not in ((), default.shape):
        raise ValueError(
            f"{name} must be a number or have shape {default.shape}; got shape {np.shape(value)}"
        )
    xp = backend.namespace(default)
    return xp.broadcast_to(xp.asarray(value, default.dtype), default.shape)
