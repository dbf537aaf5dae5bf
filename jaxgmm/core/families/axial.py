"""What a family is; and those whose M-step fits variances along axes that it leaves as they are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jax import Array

from jaxgmm.core.backend import stop_gradient
from jaxgmm.core.geometry import diagonal_along_axes

if TYPE_CHECKING:
    from jaxgmm.core.model import GMM
    from jaxgmm.core.statistics import Stats


@dataclass(frozen=True)
class Family:
    """What a covariance family constrains, counts, measures and clamps. Its methods take stacks too.

    Attributes:
        spreads: the number of parameters in the covariances, for K components of D columns.
        within: the narrowest other family that holds all of this one's models.
        axes: whether there are any, and whose.
        equal_over: what the variances are the same for.
    """

    name: str
    spreads: Callable[[Any, int], Any]
    within: str | None
    axes: Literal["shared", "own"] | None = None
    orthogonal: bool = False
    equal_over: Literal["column", "component"] | None = None

    fits_axes = False  # whether the M-step does; a trainer learns any others

    @property
    def own_axes(self) -> bool:
        return self.axes == "own"

    @property
    def learnt_axes(self) -> bool:
        return self.axes is not None and not self.fits_axes

    @property
    def equal_axis(self) -> int | None:
        """``equal_over``, as an axis of the variances."""
        return None if self.equal_over is None else {"column": -1, "component": -2}[self.equal_over]

    @property
    def moments(self) -> str:
        """What the M-step needs measured."""
        return "diagonal"

    def axes_shape(self, means: tuple[int, ...]) -> tuple[int, ...] | None:
        return None if self.axes is None else (*means[: -1 if self.own_axes else -2], means[-1], means[-1])

    def free_parameters(self, k: Any, dims: int) -> Any:
        """How many numbers a fit chooses. Shared axes cannot add more than full covariances would."""
        excess = self.spreads(k, dims) - k * (dims * (dims + 1) // 2)
        return k - 1 + k * dims + self.spreads(k, dims) - (excess + abs(excess)) // 2

    def component_parameters(self, dims: int) -> int:
        """How many more each component brings."""
        return 1 + dims + self.spreads(2, dims) - self.spreads(1, dims)

    def rows_to_span(self, dims: int) -> int:
        """The fewest rows that give a component a covariance of its own; none, if it has none."""
        return 0 if self.equal_over == "component" else dims + 1 if self.own_axes else 2

    def maximise(self, model: GMM, stats: Stats, shift: Array, squares: Array, lowest: Array) -> GMM:
        """The model with its likeliest covariances above ``lowest``, (K, D) in the data's coordinates.

        ``shift`` and ``squares`` are the rows' means and mean squares about the old means, along the axes.
        """
        # After a long move the difference is only rounding; the next step measures it from close by.
        rounding = 4 * np.finfo(model.dtype).eps * stop_gradient(squares)
        return self.clamp(model.replace(variances=model.xp.maximum(squares - shift**2, rounding)), lowest)

    def clamp(self, model: GMM, lowest: Array) -> GMM:
        xp, variances, lowest = model.xp, model.variances, diagonal_along_axes(model, lowest)
        if self.equal_over == "column":
            variances, lowest = (
                variances.mean(-1, keepdims=True),
                xp.zeros_like(lowest) + lowest.max(-1, keepdims=True),
            )
        return model.replace(variances=xp.maximum(variances, lowest))

    def floor_shares(self, model: GMM, lowest: Array) -> Array:
        """(K, D) the floor as a share of the variance, in each direction in which ``clamp`` compares them."""
        return self.clamp(model.replace(variances=0 * model.variances), lowest).variances / model.variances
