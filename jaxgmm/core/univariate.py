"""The cumulative distribution function (CDF) of a mixture over one column, and its inverse."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, lax

from jaxgmm.core.geometry import column_variances
from jaxgmm.core.model import GMM
from jaxgmm.runtime.arrays import namespace, stop_gradient, vmap, while_loop

USUAL_BISECTIONS = 60  # in float64


def cdf(model: GMM, values: Any) -> Array:
    r"""The cumulative distribution function (CDF) of a model of one column.

    .. math:: F(x) = \sum_k \pi_k \Phi \left( \frac{x - \mu_k}{\sigma_k} \right)

    Small probabilities keep their relative accuracy. For those of the upper tail, negate the model's means
    and the values.

    Args:
        model: one model, or a stack or list of S; the result then has a leading axis of S. :func:`marginal`
            gives a model of one column.
        values: numbers, of any shape. They may be infinite.

    Returns:
        The probability of each value or less, in the shape of ``values``.

    Example:
        >>> model = jaxgmm.GMM([0.5, 0.5], [[0.0], [10.0]], [[1.0], [1.0]])
        >>> print(jaxgmm.cdf(model, [0.0, 5.0, 10.0]))
        [0.25 0.5  0.75]
    """
    if model.is_stack:
        return vmap(lambda member: cdf(member, values), model)
    xp, x = model.xp, values.reshape(-1).astype(model.dtype)
    weights, means, stds = _parameters(model)
    infinite = xp.isinf(x)
    z = (xp.where(infinite, 0, x)[None] - means) / stds  # the `where` keeps gradients finite
    whole, tails = _mass_below(weights, z)
    probabilities = xp.where(infinite, (x > 0).astype(model.dtype), xp.minimum(whole + tails, 1))
    return probabilities.reshape(values.shape)


def tail_quantile(model: GMM, tails: Any, upper: Any) -> Array:
    """The values that have probabilities ``tails``, of at most a half, below them; or above if ``upper``."""
    if model.is_stack:
        return vmap(lambda member: tail_quantile(member, tails, upper), model)
    xp, shape = model.xp, tails.shape
    tails = tails.reshape(-1).astype(model.dtype)
    levels = xp.where(tails > 0, tails, 0.5)  # the others are replaced at the end
    # An upper tail is the lower tail of the mirror image.
    signs = 1 - 2 * upper.reshape(-1).astype(model.dtype)
    weights, means, stds = _parameters(model)
    means = signs[None] * means

    def excess(x: Array) -> Array:
        whole, parts = _mass_below(weights, (x[None] - means) / stds)
        return (whole - levels) + parts

    # The root lies among the components' own quantiles, which Chernoff's bound keeps within this of the mean.
    reach = stds * xp.sqrt(-2 * xp.log(levels))[None]
    roots = _root(excess, (means - reach).min(0), (means + stds).max(0), stds.min())
    roots = xp.where(tails > 0, roots, xp.where(tails == 0, -math.inf, xp.full_like(roots, math.nan)))
    return (signs * roots).reshape(shape)


def _parameters(model: GMM) -> tuple[Array, Array, Array]:
    """(K, 1) each: weights that sum to 1, means and standard deviations."""
    weights = model.weights[:, None]
    return weights / weights.sum(), model.means, model.xp.sqrt(column_variances(model))


def _mass_below(weights: Array, z: Array) -> tuple[Array, Array]:
    """The (N,) CDF at (K, N) standard scores, as two terms: the weights of the means below, and the tails.

    Between clusters far apart, their sum would round the tails away.
    """
    xp, passed = namespace(z), (z > 0).astype(z.dtype)
    signs = 1 - 2 * passed
    scaled = -signs * z / math.sqrt(2)
    if xp is np:  # which has no erfc
        tails: Any = np.fromiter(map(math.erfc, scaled.ravel()), z.dtype, z.size).reshape(z.shape) / 2
    else:
        tails = lax.erfc(scaled) / 2
    return (weights * passed).sum(0), (weights * signs * tails).sum(0)


def _root(function: Callable[[Array], Array], low: Array, high: Array, scale: Array) -> Array:
    """(N,) the zeros of an increasing elementwise function, by bisection, to rounding beside ``scale``."""
    xp, epsilon = namespace(low), np.finfo(low.dtype).eps
    low, high, scale = map(stop_gradient, (low, high, scale))

    def unfinished(bracket: tuple[Array, Array]) -> Array:
        low, high = bracket
        return (high - low > epsilon * xp.maximum(scale, abs(low))).any()

    def bisect(function: Callable[[Array], Array], low: Array) -> Array:
        def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bracket
            middle = low + (high - low) / 2
            below = function(middle) < 0
            return xp.where(below, middle, low), xp.where(below, high, middle)

        return while_loop(unfinished, halve, (low, high))[1]

    if xp is np:
        return bisect(function, low)
    # This differentiates by the implicit function theorem, and the Jacobian is diagonal.
    return lax.custom_root(function, low, bisect, lambda linear, y: y / linear(xp.ones_like(y)))
