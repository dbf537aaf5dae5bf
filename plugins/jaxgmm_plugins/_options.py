"""Checks on the trainers' options."""

import numbers


def at_least(plugin: object, **bounds: float) -> None:
    """Each named option must be a number no less than its bound, and a whole one if the bound is an int."""
    for name, bound in bounds.items():
        value, whole = getattr(plugin, name), isinstance(bound, int)
        if not isinstance(value, numbers.Integral if whole else numbers.Real) or not bound <= float(value):
            kind = "whole number" if whole else "number"
            raise ValueError(f"{name} must be a {kind} of at least {bound}; got {value!r}")
