"""Learning from batches that are seen once, by stepwise EM (Cappé and Moulines, 2009).

A step cannot leave a poor optimum, nor make room for a cluster that arrives late. So a reservoir of rows is
kept too, and is fitted afresh when the rows have doubled or the batches have become unlikely.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgmm.core.components import reseed
from jaxgmm.core.families.base import REDUNDANT_VARIANCE, redundant_axes
from jaxgmm.core.floors import Floors
from jaxgmm.core.m_step import m_step
from jaxgmm.core.model import GMM, assemble
from jaxgmm.core.statistics import Stats, expected_statistics
from jaxgmm.data.samples import Sampler
from jaxgmm.fitting.results import FitResult
from jaxgmm.inference import e_step, sample
from jaxgmm.runtime.arrays import set_at
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.dispatch import to_host

Batch = tuple[np.ndarray, np.ndarray]  # rows and their weights

RESERVOIR_ROWS = 4096
# A component's estimate stands for this fraction of its rows so far: a worse model assigned the older ones.
MEMORY = 1 / 3
# The reservoir is fitted again once unlikely batches have cost this much mean log-likelihood over all rows.
SURPRISE = 0.05


class Method(NamedTuple):
    """How to update a model, and how to fit rows and their weights from nothing."""

    ridge: float
    missing: bool
    fit_afresh: Callable[[np.ndarray, np.ndarray], FitResult]


def _reservoir_rows(columns: int) -> int:
    return RESERVOIR_ROWS


@dataclass(frozen=True)
class Learner:
    """What is carried from one batch to the next, beside the model.

    Attributes:
        weight: of all the rows so far.
        floors: those of the last whole fit.
        regularised: (K,) which components that fit regularised.
        reservoir: a random sample of the rows; None after a fit that kept none.
        exact_weight: the weight at the last whole fit that saw every row. None of that is forgotten.
        refit_weight: the weight when a whole fit was last tried.
        expected: the mean log-likelihood that new rows should have.
        surprise: the log-likelihood by which batches have since fallen short of that (Page's CUSUM).
    """

    weight: float
    floors: Floors
    regularised: np.ndarray
    reservoir: Sampler | None
    exact_weight: float
    refit_weight: float
    expected: float
    surprise: float = 0.0

    @classmethod
    def after(cls, fit: FitResult, batch: Batch | None = None) -> "Learner":
        """After a whole fit: to this batch, or else to rows that are not to be kept."""
        weight, reservoir = fit.total_weight, None if batch is None else _reservoir_of(*batch)
        return cls(weight, fit.floors, fit.regularised, reservoir, weight, weight, _expected(fit, weight))

    def learn(self, model: GMM, batch: Batch, method: Method) -> "tuple[Learner, GMM, float]":
        """The next learner and model, and the batch's mean log-likelihood before the step."""
        reservoir = self.reservoir or _reservoir_of(*_stand_ins(model, self.weight))
        reservoir.add(*batch)
        stats = to_host(e_step(model, *batch, missing=method.missing))
        weight, likelihood = float(stats.total_weight), float(stats.log_likelihood)
        learner = replace(
            self,
            weight=self.weight + weight,
            reservoir=reservoir,
            surprise=max(0, self.surprise + weight * (self.expected - likelihood)),
        )
        model = learner._stepped(stats, self.weight, method)
        if learner.weight >= 2 * self.refit_weight or learner.surprise > SURPRISE * learner.weight:
            learner, model = learner._refitted(model, batch[0].dtype, method)
        return learner, model, likelihood

    def _stepped(self, stats: Stats, past_weight: float, method: Method) -> GMM:
        own = expected_statistics(stats.model, None)
        remembered = max(self.exact_weight, MEMORY * past_weight)
        past = own.replace(**jax.tree.map(lambda sums: remembered * sums, own.accumulator)._asdict())
        both = stats.with_noise(np.full_like(own.second, method.ridge)) + past
        both = both.replace(floor=self.floors.directions, column_floor=self.floors.columns)
        model = _m_step_beside_redundant_axes(both)
        # The mixing weights forget nothing, or they would follow the order of the rows.
        counts = past_weight * own.counts + stats.counts
        return reseed(model.replace(weights=counts / counts.sum()))

    def _refitted(self, model: GMM, dtype: Any, method: Method) -> "tuple[Learner, GMM]":
        """A fresh fit replaces the model if it is likelier by more than fitting the reservoir explains."""
        assert self.reservoir is not None
        x, weights = self.reservoir.sample(model.num_dimensions, Devices())
        fresh = method.fit_afresh(x.astype(dtype), weights)
        learner = replace(self, floors=fresh.floors, refit_weight=self.weight, surprise=0.0)
        stats = to_host(e_step(model, x, weights, missing=method.missing))
        expected, holds_all = _expected(fresh, len(x)), len(x) < RESERVOIR_ROWS
        if holds_all or expected > stats.log_likelihood:
            learner = replace(learner, exact_weight=self.weight if holds_all else 0.0)
            return replace(learner, expected=expected, regularised=fresh.regularised), to_host(fresh.model)
        # Rows that an early model assigned wrongly stay in the mixing weights, until the reservoir shows it.
        occupancies = stats.counts / stats.total_weight
        if len(x) * ((occupancies - model.weights) ** 2 / model.weights).sum() > 3 * model.num_components:
            model = reseed(model.replace(weights=occupancies / occupancies.sum()))
        optimism = model.num_parameters / self.reservoir.position
        return replace(learner, expected=float(stats.log_likelihood) - optimism), model


def _expected(fit: FitResult, rows: float) -> float:
    """The fit's mean log-likelihood, less the optimism of scoring its own rows, as in AIC."""
    return fit.log_likelihood - float(fit.model.num_parameters) / max(rows, 1)


def _m_step_beside_redundant_axes(stats: Stats) -> GMM:
    """Columns that were redundant, and still are, take no part in the family's constraints."""
    old, model = stats.model, m_step(stats)
    still = stats.second.sum(0) <= 2 * REDUNDANT_VARIANCE * stats.counts.sum()
    kept = np.flatnonzero(~(redundant_axes(old) & still))
    if len(kept) in (0, old.num_dimensions):
        return model
    block = (..., *np.ix_(kept, kept))

    def cut(array: Any, index: Any = (..., kept)) -> Any:
        return None if array is None else array[index]

    others = assemble(old.weights, cut(old.means), cut(old.variances), cut(old.axes, block), old.covariance)
    vectors = {name: cut(getattr(stats, name)) for name in ("first", "second", "floor", "column_floor")}
    matrices = {name: cut(getattr(stats, name), block) for name in ("scatter", "full")}
    others = m_step(stats.replace(model=others, **vectors, **matrices))
    axes = None if old.axes is None else set_at(old.axes, block, others.axes)
    return model.replace(variances=set_at(old.variances, (..., kept), others.variances), axes=axes)


def _reservoir_of(x: np.ndarray, weights: np.ndarray) -> Sampler:
    reservoir = Sampler(np.zeros(2, np.uint32), _reservoir_rows)
    reservoir.add(x, weights)
    return reservoir


def _stand_ins(model: GMM, weight: float) -> Batch:
    """Draws from a model, in place of the rows that it was fitted to."""
    return np.asarray(sample(0, model, RESERVOIR_ROWS)), np.full(RESERVOIR_ROWS, weight / RESERVOIR_ROWS)
