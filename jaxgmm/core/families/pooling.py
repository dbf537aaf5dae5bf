"""Sharing a volume or a shape among components, given their variances along axes that are already chosen.

``sample_variances`` are those (K, D) variances, ``floor`` the floor along the same axes, and ``weights``
(K,).
"""

from typing import Any

from jax import Array

from jaxgmm.runtime.arrays import matmul, namespace


def pooled(
    volume: str, shape: str, sample_variances: Array, floor: Array, weights: Array, previous: Array
) -> Array:
    """The likeliest of that volume and shape. If that takes iterating, a step from ``previous``."""
    xp = namespace(sample_variances)
    if shape == "V":
        return (
            xp.maximum(sample_variances, floor)
            if volume == "V"
            else _one_volume(sample_variances, floor, weights)
        )
    if shape == "E" and volume == "V":
        volumes = volumes_for(sample_variances, floor, previous)
        shared = xp.maximum(
            _mean(weights, sample_variances / volumes), (floor / volumes).max(-2, keepdims=True)
        )
        return volumes * shared
    least = floor
    if shape == "I":
        sample_variances, least = sample_variances.mean(-1, keepdims=True), least.max(-1, keepdims=True)
    if volume == "E":
        sample_variances, least = _mean(weights, sample_variances), least.max(-2, keepdims=True)
    return xp.maximum(sample_variances, least) + xp.zeros_like(floor)


def volumes_for(sample_variances: Array, floor: Array, previous: Array) -> Array:
    """(K, 1) the likeliest multiples of the shape that the variances ``previous`` share."""
    xp = namespace(sample_variances)
    shape = xp.maximum(previous, floor).sum(-2, keepdims=True)
    return xp.maximum(_across(sample_variances / shape), (floor / shape).max(-1, keepdims=True))


def common_log_volume(log_volumes: Array, weights: Array) -> Array:
    """(1, 1) the likeliest for all, from each one's own (K, 1). A volume is a geometric mean of variances."""
    xp, top = namespace(log_volumes), log_volumes.max(-2, keepdims=True)
    return top + xp.log(_mean(weights, xp.exp(log_volumes - top)))


def _one_volume(sample_variances: Array, floor: Array, weights: Array) -> Array:
    xp = namespace(sample_variances)
    logs, least = xp.log(xp.maximum(sample_variances, floor)), xp.log(floor)
    own = _across(logs)
    logs = xp.maximum(logs + (common_log_volume(own, weights) - own), least)
    # Where the floor holds a variance up, the component's others give way, each by its distance from it.
    target = xp.maximum(common_log_volume(own, weights), _across(least).max(-2, keepdims=True))
    room = logs - least
    total = _across(room)
    return xp.exp(
        logs + (target - _across(logs)) * xp.where(total > 0, room / xp.where(total > 0, total, 1), 1)
    )


def _across(values: Any) -> Any:
    """The mean over columns. NumPy's own takes three times as long on so few numbers."""
    return values.sum(-1, keepdims=True) / values.shape[-1]


def _mean(weights: Array, values: Array) -> Array:
    return matmul(weights[..., None, :], values)
