"""What a family is; and those whose M-step fits variances along axes that it leaves as they are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from jax import Array

from jaxgmm.core.families.pooling import pooled
from jaxgmm.core.geometry import diagonal_along_axes, log_volumes
from jaxgmm.runtime.arrays import any_in_batch, cond, stop_gradient

if TYPE_CHECKING:
    from jaxgmm.core.model import GMM
    from jaxgmm.core.statistics import Stats


# What every component has along a constant or linearly dependent column's axis: about 1e-6, and exact in
# either dtype. Such an axis takes no part in the family's constraints, or in the count of parameters.
REDUNDANT_VARIANCE = 2.0**-20


def redundant_axes(model: GMM) -> Array:
    """(D,) whether each axis stands for a column that carries no information."""
    return (model.variances == REDUNDANT_VARIANCE).all(-2)


@dataclass(frozen=True)
class Family:
    """A covariance family: what it constrains, how its M-step goes, and how many parameters it has.

    Celeux and Govaert write a covariance as a volume, times a shape of determinant 1, in some orientation.
    Each of the three is Equal across components, Variable, or the Identity. This class serves the families
    whose M-step leaves the axes as they are. Its methods take stacks too.

    A family with another kind of constraint is a subclass. It overrides ``pool``, which imposes a
    constraint on the variances (or ``maximise`` and ``clamp``, to fit axes too); ``covariance_parameters``,
    which BIC counts; and ``broken_rule``, which checks it. It sets ``code = None``, and takes the volume and
    shape of the family that it lies within. The constraint must treat all columns alike, since a fit may
    reorder them or leave some out.

    Attributes:
        name: its key in ``FAMILIES``.
        volume: whether the covariances' determinants are equal or variable.
        shape: whether the proportions of the variances are equal, variable, or the identity's.
        within: another family that holds all of this one's models.
        axes: whether there are any, and whether the components share them.
        orthogonal: whether the axes are.
    """

    name: str
    volume: Literal["E", "V"]
    shape: Literal["E", "V", "I"]
    within: str | None
    axes: Literal["shared", "own"] | None = None
    orthogonal: bool = False

    fits_axes = False  # whether the M-step does; a trainer learns any others
    has_loadings = False

    @property
    def own_axes(self) -> bool:
        return self.axes == "own"

    @property
    def learnt_axes(self) -> bool:
        """Whether it has axes that a trainer sets, and that the M-step leaves as they are."""
        return self.axes is not None and not self.fits_axes

    @property
    def code(self) -> str | None:
        """Celeux and Govaert's letters for volume, shape and orientation."""
        orientation = {None: "I", "shared": "E", "own": "V"}[self.axes]
        return None if self.learnt_axes else self.volume + self.shape + orientation

    @property
    def equal_over(self) -> Literal["column", "component"] | None:
        """What the variances are the same for; the columns, if both."""
        return "column" if self.shape == "I" else "component" if self.volume == self.shape == "E" else None

    @property
    def one_covariance(self) -> bool:
        """Whether all components have the very same."""
        return self.volume == "E" and self.shape != "V" and not self.own_axes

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

    def covariance_parameters(self, k: Any, dims: int, rank: Any = 0) -> Any:
        """The number of parameters in the covariances."""
        copies: dict[Any, Any] = {"I": 0, None: 0, "E": 1, "shared": 1, "V": k, "own": k}
        is_any_transform = self.learnt_axes and not self.orthogonal
        axis_parameters = dims * (dims - 1) if is_any_transform else dims * (dims - 1) // 2
        return copies[self.volume] + copies[self.shape] * (dims - 1) + copies[self.axes] * axis_parameters

    def free_parameters(self, k: Any, dims: int, rank: Any = 0) -> Any:
        """How many numbers a fit chooses. Axes or factors cannot add more than full covariances would."""
        of_covariances = self.covariance_parameters(k, dims, rank)
        excess = of_covariances - k * (dims * (dims + 1) // 2)
        positive_excess = (excess + abs(excess)) // 2  # max(excess, 0), for Python integers and tracers alike
        return k - 1 + k * dims + of_covariances - positive_excess

    def component_parameters(self, dims: int) -> int:
        """How many more each component brings."""
        return 1 + dims + self.covariance_parameters(2, dims) - self.covariance_parameters(1, dims)

    def rows_to_span(self, dims: int) -> int:
        """The fewest rows that give a component a covariance of its own; none, if it has none."""
        if self.one_covariance:
            return 0
        # A fitted shared axis can be orthogonal to any D rows, leaving their component no variance along it.
        can_flatten = self.own_axes or (self.fits_axes and self.shape == "V")
        return dims + 1 if can_flatten else 2

    def maximise(self, model: GMM, stats: Stats, shift: Array, mean_squares: Array, floor: Array) -> GMM:
        """The model with its likeliest covariances above ``floor``, (K, D) in the data's coordinates.

        ``shift`` and ``mean_squares`` are the rows' means and mean squares about the old means, along the
        axes.
        """
        # After a long move the difference is only rounding; the next step measures it from close by.
        rounding = 4 * np.finfo(model.dtype).eps * stop_gradient(mean_squares)
        return self.pool(model, model.xp.maximum(mean_squares - shift**2, rounding), floor)

    def clamp(self, model: GMM, floor: Array) -> GMM:
        """The nearest model that keeps both to the family and to the floor."""
        return self.pool(model, model.variances, floor)

    def pool(self, model: GMM, sample_variances: Array, floor: Array) -> GMM:
        """The model with the likeliest variances that keep both to the constraint and above the floor.

        ``sample_variances`` are (..., K, D) along the axes. ``floor`` broadcasts to that shape, and is in the
        data's coordinates.
        """
        floor = diagonal_along_axes(model, floor)
        xp = model.xp

        def pooled_from(sample_variances: Array) -> Array:
            return pooled(self.volume, self.shape, sample_variances, floor, model.weights, model.variances)

        def beside_constants() -> Array:
            """A column that was constant, and still is, has no part in the variance that the others share."""
            still_constant = (xp.maximum(sample_variances, floor) <= REDUNDANT_VARIANCE).all(-2)
            is_constant = redundant_axes(model) & still_constant
            is_constant = (is_constant & ~is_constant.all(-1, keepdims=True))[..., None, :]
            varying = (~is_constant).astype(model.dtype)
            means = (varying * sample_variances).sum(-1, keepdims=True) / varying.sum(-1, keepdims=True)
            variances = pooled_from(xp.where(is_constant, means, sample_variances))
            return xp.where(is_constant, REDUNDANT_VARIANCE, variances)

        has_constants = self.shape == "I" and any_in_batch(redundant_axes(model).any())
        variances = cond(has_constants, beside_constants, lambda: pooled_from(sample_variances))
        return model.replace(variances=variances)

    def floor_ratios(self, model: GMM, floor: Array) -> Array:
        """(K, D) the floor over the variance, in each direction in which ``clamp`` compares them."""
        floor = diagonal_along_axes(model, floor)
        if self.equal_axis:
            floor = floor.max(self.equal_axis, keepdims=True)
        return floor / model.variances

    @np.errstate(all="ignore")
    def broken_rule(self, model: GMM) -> str | None:
        """Which of the family's constraints a model of NumPy arrays breaks, if any."""
        if self.volume == self.shape == "V":
            return None
        logs, counted = np.log(model.variances), ~redundant_axes(model)[..., None, :]
        sizes = (logs * counted).sum(-1, keepdims=True) / np.maximum(counted.sum(-1, keepdims=True), 1)
        shapes, volumes = (logs - sizes) * counted, log_volumes(model)[..., None] / logs.shape[-1]

        def differ(values: Any) -> bool:
            return bool((np.ptp(values, -2) > 2e-4).any())

        if self.shape == "I" and np.abs(shapes).max() > 1e-4:
            return "its variances must be the same for every column"
        if self.equal_over == "component" and differ(logs):
            return "its variances must be the same for every component"
        if self.shape == "E" and differ(shapes):
            return "its components' variances must be in the same proportions"
        if self.volume == "E" and differ(volumes):
            return "its covariances must have the same determinant"
        return None
