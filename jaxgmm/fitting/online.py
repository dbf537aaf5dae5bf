"""Learning from batches that are seen once, by stepwise EM (Cappé and Moulines, 2009).

A step cannot leave a poor optimum, nor make room for a cluster that arrives late. So a reservoir of rows is
kept too, and is fitted afresh when the rows have doubled or the batches have become unlikely.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgmm.core.compilation import to_host
from jaxgmm.core.components import reseed
from jaxgmm.core.floors import Floors
from jaxgmm.core.maximisation import m_step
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Stats, own_statistics
from jaxgmm.fitting.data.samples import Sampler
from jaxgmm.fitting.execution.devices import Devices
from jaxgmm.fitting.inference import e_step, evaluate_population, sample
from jaxgmm.fitting.results import FitResult

Batch = tuple[np.ndarray, np.ndarray]  # rows and their weights

RESERVOIR_ROWS = 4096
# A component's estimate stands for this share of its rows so far: a worse model assigned the older ones.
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
        expected: the mean log-likelihood at that fit.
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
        return cls(weight, fit.floors, fit.regularised, reservoir, weight, weight, fit.log_likelihood)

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
        own = own_statistics(stats.model, None)
        remembered = max(self.exact_weight, MEMORY * past_weight)
        past = own.replace(**jax.tree.map(lambda sums: remembered * sums, own.sums)._asdict())
        both = stats.widened(np.full_like(own.second, method.ridge)) + past
        both = both.replace(floor=self.floors.directions, column_floor=self.floors.columns)
        model = m_step(both)
        # The mixing weights forget nothing, or they would follow the order of the rows.
        counts = past_weight * own.counts + stats.counts
        return reseed(model.replace(weights=counts / counts.sum()))

    def _refitted(self, model: GMM, dtype: Any, method: Method) -> "tuple[Learner, GMM]":
        """A fresh fit replaces the model if it is likelier by more than fitting the reservoir explains."""
        assert self.reservoir is not None
        x, weights = self.reservoir.sample(model.num_dimensions, Devices())
        fresh = method.fit_afresh(x.astype(dtype), weights)
        present = float(evaluate_population(model, x, weights, missing=method.missing))
        learner = replace(self, floors=fresh.floors, refit_weight=self.weight, surprise=0.0)
        if len(x) < RESERVOIR_ROWS:  # it holds every row
            learner, optimism = replace(learner, exact_weight=self.weight), 0.0
        else:
            optimism = fresh.model.num_parameters / len(x)  # as in AIC
        if fresh.log_likelihood - optimism <= present:
            return replace(learner, expected=present), model
        learner = replace(learner, expected=fresh.log_likelihood - optimism, regularised=fresh.regularised)
        return learner, to_host(fresh.model)


def _reservoir_of(x: np.ndarray, weights: np.ndarray) -> Sampler:
    reservoir = Sampler(np.zeros(2, np.uint32), _reservoir_rows)
    reservoir.add(x, weights)
    return reservoir


def _stand_ins(model: GMM, weight: float) -> Batch:
    """Draws from a model, in place of the rows that it was fitted to."""
    return np.asarray(sample(0, model, RESERVOIR_ROWS)), np.full(RESERVOIR_ROWS, weight / RESERVOIR_ROWS)
