"""Maximum a posteriori EM, under a conjugate prior."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

import jaxgmm
from jaxgmm import GMM, backend
from jaxgmm_plugins._options import at_least, fix_numbers, for_columns


class Climb(NamedTuple):
    models: GMM
    scale: Array  # (D,)
    mean: Array  # (D,)


@dataclass(frozen=True)
class MAP(jaxgmm.Trainer):
    """EM with a normal-Wishart prior on each component, for every covariance family.

    A covariance of n rows with products W about their mean becomes ``(W + rows * diag(scale)) / (n + rows)``,
    and is then constrained as its family asks. No component can collapse, and with fewer rows than columns
    the covariances lean on their diagonal. The defaults do not depend on the columns' units.

    Attributes:
        rows: the prior's strength. By default 1; for a covariance matrix of D columns that has n rows on
            average, D * D / n, from 1 up to D. Components that share one covariance share the strength too.
        scale: the variances that it pulls towards: a number, or one for each column. By default the median
            of those within the start's components, which neither far clusters nor one wide one can raise.
        mean_rows: how many rows' worth of pull each mean has towards ``mean``. By default none.
        mean: a number, or one for each column. By default the data's mean.
    """

    rows: float | None = None
    scale: Any = None
    mean_rows: float = 0.0
    mean: Any = None

    eager = True
    regularised = True

    def __post_init__(self) -> None:
        at_least(self, mean_rows=0.0, **({} if self.rows is None else {"rows": 0.0}))
        fix_numbers(self, "scale", positive=True)
        fix_numbers(self, "mean")

    @property
    def any_columns(self) -> bool:
        return self.scale is None and self.mean is None

    def init(self, key: Array, starts: GMM) -> Climb:
        start = starts[0]
        within = jaxgmm.weighted_median(start.weights, jaxgmm.covariances(start).diagonal(0, -2, -1))[0]
        centre = backend.matmul(start.weights, start.means)
        return Climb(starts, for_columns(self, "scale", within), for_columns(self, "mean", centre))

    def models(self, state: Climb) -> GMM:
        return state.models

    def _strength(self, stats: jaxgmm.Stats) -> Any:
        model, (k, dims) = stats.model, stats.model.means.shape[-2:]
        sharers = k if model.family.one_covariance else 1
        if self.rows is not None:
            return self.rows / sharers
        # Weights that are small do not make the rows fewer, so the prior shrinks with them.
        weight = stats.total_weight.sum()
        rows = weight if stats.rows is None else stats.rows.sum()
        strength = model.xp.clip(dims**2 * k / sharers / rows, 1, dims) if model.family.fits_axes else 1.0
        return strength * weight / rows / sharers

    def step(self, key: Array, state: Climb, stats: jaxgmm.Stats, measured: None) -> Climb:
        model = self.finish(key, state, jax.tree.map(lambda leaf: leaf[0], stats))
        return state._replace(models=jaxgmm.reseed(model)[None])

    def finish(self, key: Array, state: Climb, stats: jaxgmm.Stats) -> GMM:
        rows = self._strength(stats)
        model = jaxgmm.m_step(stats.with_prior(rows, rows * state.scale, self.mean_rows, state.mean))
        return model.replace(weights=stats.counts / stats.counts.sum())

    def objective(self, state: Climb, stats: jaxgmm.Stats) -> Array:
        """The prior's part is minus ``rows`` times each component's divergence from ``scale``."""
        model, xp, matmul = stats.model[0], stats.model.xp, backend.matmul
        widths, gaps, log_ratio = state.scale[None], state.mean[None] - model.means, 0.0
        if model.axes is not None:
            axes = model.axes.reshape(-1, *model.axes.shape[-2:])
            widths, gaps = matmul(widths[None], axes**2)[:, 0], matmul(gaps[:, None], axes)[:, 0]
            log_ratio = -2 * xp.linalg.slogdet(axes)[1].sum() * (model.num_components // len(axes))
        log_ratio += xp.log(model.variances / state.scale[None]).sum()
        divergence = log_ratio + (widths / model.variances).sum() - math.prod(model.means.shape)
        penalty = self._strength(stats) * divergence + self.mean_rows * (gaps**2 / model.variances).sum()
        return stats.log_likelihood - penalty / (2 * stats.total_weight)


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("map", MAP)
