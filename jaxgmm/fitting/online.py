"""Learning from batches that are seen once, by stepwise EM (Cappé and Moulines, 2009).

A step cannot leave a poor optimum, nor make room for a cluster that arrives late. So a reservoir of rows is
kept too, and is fitted afresh when the rows have doubled or the batches have become unlikely.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import jax
import numpy as np

from jaxgmm.core.components import reseed
from jaxgmm.core.families.base import REDUNDANT_VARIANCE, redundant_axes
from jaxgmm.core.m_step import m_step
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Stats, expected_statistics
from jaxgmm.data.frames import collected
from jaxgmm.data.redundancy import Redundancy
from jaxgmm.data.rows import like, rows_for
from jaxgmm.data.samples import Sample, Sampler
from jaxgmm.fitting.results import FitResult
from jaxgmm.inference import e_step, sample
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.dispatch import to_host

Refit = Callable[..., FitResult]

RESERVOIR_ROWS = 4096
# A component's estimate stands for this fraction of its rows so far: a worse model assigned the older ones.
MEMORY = 1 / 3
# The reservoir is fitted again once unlikely batches have cost this much mean log-likelihood over all rows.
# Without that, a cluster that arrives after the last doubling is missed.
SURPRISE = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class OnlineResult(FitResult):
    """A fit, with what is carried from one batch to the next.

    Attributes:
        reservoir: a random sample of the rows.
        exact_weight: the weight at the last whole fit that saw every row. None of that is forgotten.
        refit_weight: the weight when a whole fit was last tried.
        expected: the mean log-likelihood that new rows should have.
        batch_log_likelihood: the last batch's mean, before its step.
        surprise: the log-likelihood by which batches have since fallen short of that (Page's CUSUM).
    """

    reservoir: Sampler
    exact_weight: float
    refit_weight: float
    expected: float
    batch_log_likelihood: float
    surprise: float = 0.0


def partial_fit(
    previous: FitResult | None,
    x: Any,
    weights: Any = None,
    *,
    refit: Refit,
    ridge: float = 0.0,
    missing: bool = False,
) -> FitResult:
    """Learn from one more batch by stepwise EM. If the batches can be read again, prefer ``fit_stream``.

    A random sample of 4,096 rows is kept, to find clusters that arrive late; components may change places
    when one does. Successive results share that sample, so go on only from the latest.

    Args:
        previous: the result of the last batch or of any fit; None for the first batch.
        x: (N, D) rows, as an array or a DataFrame.
        weights: (N,) how much each row counts.
        refit: a whole fit with a fixed number of components. It is called as
            ``refit(x, weights=weights, missing=missing)`` on the first batch and on the sample.
        ridge: what the steps between whole fits add to every variance. Pass it if ``refit`` uses a
            :class:`Ridge`, and the same amount.
        missing: whether NaN cells are unobserved.

    Returns:
        A ``FitResult``. Its ``total_weight`` is that of all the rows so far. Its ``log_likelihood``, and so
        its BIC, is an estimate: each batch counts as it scored on arrival, and a whole fit scores all earlier
        ones afresh by the sample. ``history``, ``steps`` and ``converged`` stay those of the first fit.

    Example:
        >>> from functools import partial
        >>> x = np.random.default_rng(0).normal(size=(200, 2)) + np.tile([[0, 0], [8, 8]], (100, 1))
        >>> result = None
        >>> for batch in np.split(x, 4):
        ...     result = jaxgmm.partial_fit(result, batch, refit=partial(jaxgmm.fit, k=2))
        >>> result.total_weight, result.model.weights.round(2).tolist()
        (200.0, [0.5, 0.5])

    References:
        Cappé and Moulines, "On-line expectation-maximization algorithm for latent data models", 2009.
    """
    if not 0 <= ridge < np.inf:
        raise ValueError(f"ridge must be a finite number, zero or more; got {ridge}")
    if not callable(refit):
        raise ValueError(f"refit must be a function, such as partial(jaxgmm.fit, k=3); got {refit!r}")
    if not isinstance(previous, FitResult | None):
        raise ValueError(
            "previous must be a FitResult or None; to go on from a model, pass fit(x, k, start=model)"
        )
    x = collected(x)
    fit = refit(x, weights=weights, missing=missing) if previous is None else previous
    rows = rows_for(fit.model, x, weights, missing=missing)
    batch = np.asarray(rows.x), np.ones(len(rows.x)) if weights is None else rows.weights.astype(np.float64)
    if previous is None:
        return _with_reservoir(fit, *batch)
    online = fit if isinstance(fit, OnlineResult) else _with_reservoir(fit, *_stand_ins(fit))
    online = _stepped(online, batch, ridge, missing)
    if online.total_weight >= 2 * online.refit_weight or online.surprise > SURPRISE * online.total_weight:
        online = _refitted(online, refit, rows.x.dtype, missing)
    return replace(online, model=like(fit.model, online.model).replace(columns=fit.model.columns))


def _stepped(fit: OnlineResult, batch: Sample, ridge: float, missing: bool) -> OnlineResult:
    (x, weights), model = batch, to_host(fit.model)
    stats = to_host(e_step(model, x, weights, missing=missing))
    weight, likelihood = float(stats.total_weight), float(stats.log_likelihood)
    fit.reservoir.add(x, weights)

    # As in a whole fit, redundant columns are left out, for as long as the batches keep them so.
    remembered = max(fit.exact_weight, MEMORY * fit.total_weight)
    still = stats.second.sum(0) <= REDUNDANT_VARIANCE * (remembered + 2 * weight)
    redundant = redundant_axes(model) & still
    if redundant.any() and not redundant.all():
        left_out = Redundancy.of_model(model, np.flatnonzero(redundant))
        informative = to_host(e_step(left_out.removed(model), x[:, ~redundant], weights, missing=missing))
        model = left_out.restored(_updated(fit, informative, remembered, ridge, ~redundant))
    else:
        model = _updated(fit, stats, remembered, ridge, slice(None))
    surprise = max(0, fit.surprise + weight * (fit.expected - likelihood))
    total = fit.total_weight + weight
    mean = fit.log_likelihood + (likelihood - fit.log_likelihood) * weight / total
    fit = replace(fit, model=model, log_likelihood=mean, total_weight=total)
    return replace(fit, batch_log_likelihood=likelihood, surprise=surprise)


def _updated(fit: FitResult, stats: Stats, remembered: float, ridge: float, columns: Any) -> GMM:
    """The M-step on a batch's statistics of these columns, and on ``remembered`` rows like the model."""
    own = expected_statistics(stats.model, None)
    past = own.replace(**jax.tree.map(lambda sums: remembered * sums, own.accumulator)._asdict())
    both = stats.with_noise(np.full_like(own.second, ridge)) + past
    floor, column_floor = fit.floors.directions[columns], fit.floors.columns[:, columns]
    model = m_step(both.replace(floor=floor, column_floor=column_floor))
    # The mixing weights forget nothing, or they would follow the order of the rows.
    counts = fit.total_weight * own.counts + stats.counts
    return reseed(model.replace(weights=counts / counts.sum()))


def _refitted(fit: OnlineResult, refit: Refit, dtype: Any, missing: bool) -> OnlineResult:
    """A fresh fit replaces the model if it is likelier by more than fitting the reservoir explains."""
    model = fit.model
    x, weights = fit.reservoir.sample(model.num_dimensions, Devices())
    fresh = refit(x.astype(np.result_type(dtype, np.float32)), weights=weights, missing=missing)
    if fresh.model.num_components != model.num_components:
        raise ValueError(f"refit must give {model.num_components} components, as the model so far has")
    fit = replace(fit, floors=fresh.floors, refit_weight=fit.total_weight, surprise=0.0)
    stats = to_host(e_step(model, x, weights, missing=missing))
    expected, holds_all = _expected(fresh, len(x)), len(x) < RESERVOIR_ROWS
    if holds_all or expected > stats.log_likelihood:
        fit = replace(fit, model=fresh.model, regularised=fresh.regularised, redundant=fresh.redundant)
        exact_weight = fit.total_weight if holds_all else 0.0
        return replace(fit, log_likelihood=fresh.log_likelihood, expected=expected, exact_weight=exact_weight)
    # Rows that an early model assigned wrongly stay in the mixing weights, until the reservoir shows it.
    # On rows sorted by cluster, this and MEMORY together halve the weights' error.
    occupancies = stats.counts / stats.total_weight
    if len(x) * ((occupancies - model.weights) ** 2 / model.weights).sum() > 3 * model.num_components:
        model = reseed(model.replace(weights=occupancies / occupancies.sum()))
    optimism = model.num_parameters / fit.reservoir.position
    likelihood = float(stats.log_likelihood)
    return replace(fit, model=model, log_likelihood=likelihood, expected=likelihood - optimism)


def _expected(fit: FitResult, rows: float) -> float:
    """The fit's mean log-likelihood, less the optimism of scoring its own rows, as in AIC."""
    return fit.log_likelihood - float(fit.model.num_parameters) / max(rows, 1)


def _reservoir_rows(columns: int) -> int:
    return RESERVOIR_ROWS


def _with_reservoir(fit: FitResult, x: np.ndarray, weights: np.ndarray) -> OnlineResult:
    """A whole fit, and the rows that stand for its data."""
    reservoir, weight = Sampler(np.zeros(2, np.uint32), _reservoir_rows), fit.total_weight
    reservoir.add(x, weights)
    whole = {field.name: getattr(fit, field.name) for field in fields(FitResult)}
    whole |= {"exact_weight": weight, "refit_weight": weight, "batch_log_likelihood": fit.log_likelihood}
    return OnlineResult(**whole, reservoir=reservoir, expected=_expected(fit, weight))


def _stand_ins(fit: FitResult) -> Sample:
    """Draws from a model, in place of the rows that it was fitted to."""
    rows = np.asarray(sample(0, fit.model, RESERVOIR_ROWS))
    return rows, np.full(RESERVOIR_ROWS, fit.total_weight / RESERVOIR_ROWS)
