"""Columns that carry no information: constant ones, and linear functions of others, such as totals.

A fit leaves them out, so that they change no clustering, and puts them back into the finished model.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgmm.core.families.base import REDUNDANT_VARIANCE
from jaxgmm.core.floors import constant_variances
from jaxgmm.core.model import GMM, assemble, in_family
from jaxgmm.data.samples import Sample
from jaxgmm.data.summary import Summary
from jaxgmm.runtime.devices import Devices

THIN = 1e-4  # of a column's standard deviation: a residual this small is worth checking row by row
ULPS = 8  # how far a computed total may be from the exact one, in units of its terms' last place
# The relative error that least squares leaves in float64. Without it, a fifth of totals are missed.
SOLVER_ERROR = 1e-12
RESIDUAL_FLOORS = 1000  # a residual's variance, in negligible floors: room for rows stored in fewer digits


@dataclass(frozen=True)
class Redundancy:
    """Each of M redundant columns is ``intercepts + x @ slopes``, to within noise of its ``variances``.

    Attributes:
        columns: (M,) their positions.
        slopes: (D, M), zero in the rows of redundant columns, and all zero for a constant one.
        intercepts: (M,).
        variances: (M,) what the model gives their residuals.
        magnitudes: (M,) the size of the numbers that a residual is computed from; 0 if it is exact.
        observed: (M,) the fraction of the weight in which each is not missing.
    """

    columns: np.ndarray
    slopes: np.ndarray
    intercepts: np.ndarray
    variances: np.ndarray
    magnitudes: np.ndarray
    observed: np.ndarray

    @classmethod
    def of_constants(cls, summary: Summary) -> "Redundancy":
        columns = np.flatnonzero(summary.constant)
        return cls(
            columns,
            np.zeros((len(summary.means), len(columns))),
            summary.means[columns],
            constant_variances(summary.variances[columns]),
            np.zeros(len(columns)),
            summary.observed[columns],
        )

    @classmethod
    def of_model(cls, model: GMM, columns: np.ndarray) -> "Redundancy":
        """Read back from these redundant axes of a ``restored`` model."""
        dims = model.num_dimensions
        units = (np.arange(dims)[:, None] == columns).astype(np.float64)
        axes = units if model.axes is None else np.asarray(model.axes).reshape(-1, dims, dims)[0][:, columns]
        scales = axes[columns].diagonal()
        residuals = axes / scales
        slopes, intercepts = units - residuals, np.asarray(model.means[0]) @ residuals
        variances = REDUNDANT_VARIANCE / scales**2
        return cls(columns, slopes, intercepts, variances, np.zeros(len(columns)), np.ones(len(columns)))

    @property
    def kept(self) -> np.ndarray:
        return np.delete(np.arange(len(self.slopes)), self.columns)

    @property
    def log_likelihood(self) -> float:
        """What these columns add to the mean log-likelihood. Their residuals are negligible."""
        return float(-self.observed @ np.log(2 * np.pi * self.variances) / 2)

    def in_dtype(self, dtype: np.dtype) -> "Redundancy":
        """With residuals wide enough to hide the rounding of a model that computes in this dtype."""
        rounding = (4 * float(np.finfo(dtype).eps) * self.magnitudes) ** 2
        return replace(self, variances=np.maximum(self.variances, rounding))

    def separates(self, model: GMM) -> bool:
        """Whether this model's axes for the other columns leave these out, as a restored model's do."""
        if model.loadings is not None:
            return not model.loadings[..., self.columns, :].any()
        return model.axes is None or not model.axes[..., self.columns, :][..., self.kept].any()

    def removed(self, model: GMM) -> GMM:
        """The model of the other columns, for one that it ``separates``."""
        kept = self.kept
        axes = None if model.axes is None else model.axes[..., kept, :][..., kept]
        loadings = None if model.loadings is None else model.loadings[:, kept]
        means, variances = model.means[:, kept], model.variances[:, kept]
        return assemble(model.weights, means, variances, axes, model.covariance, loadings=loadings)

    def widen(self, values: Any, filling: Any) -> np.ndarray:
        """Values for the kept columns, along the last axis, with ``filling`` for the redundant ones."""
        whole = np.empty((*values.shape[:-1], len(self.slopes)), values.dtype)
        whole[..., self.kept], whole[..., self.columns] = values, filling
        return whole

    def restored(self, model: GMM) -> GMM:
        """The model of all the columns. Every component treats a residual alike, so no label changes."""
        means = self.widen(np.asarray(model.means), self.intercepts + model.means @ self.slopes[self.kept])
        variances: Any = self.variances
        axes = None
        if model.axes is not None:
            residuals = np.eye(len(self.slopes))[:, self.columns] - self.slopes
            if not model.family.orthogonal:  # each axis is scaled to the variance that marks it as redundant
                residuals, variances = residuals * np.sqrt(REDUNDANT_VARIANCE / variances), REDUNDANT_VARIANCE
            axes = self.widen(self.widen(model.axes.mT, 0).mT, residuals)
        whole = assemble(model.weights, means, self.widen(model.variances, variances), axes, model.covariance)
        if model.loadings is not None:
            whole = whole.replace(loadings=self.widen(model.loadings.mT, 0).mT)
        while whole.family.within and whole.family.broken_rule(whole):  # by a constant column's wide noise
            whole = in_family(whole, whole.family.within)
        return whole


def linear_relations(
    summary: Summary,
    sample: Sample,
    rows: Callable[[], Iterable[Sample]],
    negligible: Callable[[], np.ndarray],
    devices: Devices,
) -> Redundancy | None:
    """The columns that are linear functions of earlier ones in every row, if there are any.

    The sample suggests them, and only then are all the ``rows`` read. ``negligible`` gives the floor.
    """
    columns, slopes, intercepts = _suggested(sample[0], summary.epsilon)
    if not len(columns):
        return None
    holds: Any = np.ones(len(columns), bool)
    tolerances = _tolerances(sample[0], columns, slopes, summary.epsilon)
    for x, weights in rows():
        holds &= _within_rounding(x[weights > 0], columns, slopes, intercepts, summary.epsilon, tolerances)
    holds = devices.gather(holds).all(0)
    if not holds.any():
        return None
    columns, slopes, floor = columns[holds], slopes[:, holds], negligible()
    variances = RESIDUAL_FLOORS * (floor[columns] + floor @ slopes**2)
    magnitudes = np.sqrt((_terms(sample[0], columns, slopes) ** 2).mean(0))
    return Redundancy(columns, slopes, intercepts[holds], variances, magnitudes, np.ones(len(columns)))


def _suggested(x: np.ndarray, epsilon: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns that are linear in earlier ones in these rows, with (D, M) slopes and their intercepts."""
    means, stds = x.mean(0), x.std(0)
    usable = stds > 0
    # R has the geometry of the standardised columns, and its diagonal is their residuals on earlier ones.
    scales = np.where(usable, stds, 1)
    triangle = np.linalg.qr((x - means) / scales, mode="r") / np.sqrt(len(x))
    columns, slopes = [], np.zeros((x.shape[1], x.shape[1]))
    for column in np.flatnonzero(usable & (np.abs(triangle.diagonal()) < THIN)):
        earlier = np.flatnonzero(usable[:column])
        fitted = np.linalg.lstsq(triangle[:column, earlier], triangle[:column, column])[0]
        slopes[earlier, column] = fitted * scales[column] / scales[earlier]
        relation = np.array([column]), slopes[:, [column]]
        intercept = means[[column]] - means @ relation[1]
        if _within_rounding(x, *relation, intercept, epsilon, _tolerances(x, *relation, epsilon))[0]:
            columns.append(column)
            usable[column] = False
    return np.array(columns, int), slopes[:, columns], means[columns] - means @ slopes[:, columns]


def _terms(x: np.ndarray, columns: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """(N, M) the size of the numbers in each relation, which sets the rounding of its residual."""
    return np.abs(x[:, columns]) + np.abs(x) @ np.abs(slopes)


def _tolerances(x: np.ndarray, columns: np.ndarray, slopes: np.ndarray, epsilon: float) -> np.ndarray:
    """(M,) for the error of fitted slopes. A low quantile, since a far cluster would excuse any residual."""
    terms = _terms(x, columns, slopes)
    return ULPS * epsilon * np.quantile(terms, 0.1, axis=0) + SOLVER_ERROR * terms.mean(0)


def _within_rounding(
    x: np.ndarray,
    columns: np.ndarray,
    slopes: np.ndarray,
    intercepts: np.ndarray,
    epsilon: float,
    tolerances: np.ndarray,
) -> np.ndarray:
    residuals = x[:, columns] - intercepts - x @ slopes
    return (np.abs(residuals) <= ULPS * epsilon * _terms(x, columns, slopes) + tolerances).all(0)
