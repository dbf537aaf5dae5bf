"""Choosing the number of components."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxgmm.core import collapse
from jaxgmm.core.compilation import to_host
from jaxgmm.core.model import GMM
from jaxgmm.fitting import inference
from jaxgmm.fitting.data.rows import Rows
from jaxgmm.fitting.data.sources import ArraySource
from jaxgmm.fitting.data.tables import Table
from jaxgmm.fitting.execution.devices import Devices
from jaxgmm.fitting.many import fit_all
from jaxgmm.fitting.options import checked_options
from jaxgmm.fitting.problem import Problem
from jaxgmm.fitting.progress import Progress
from jaxgmm.fitting.results import FitResult
from jaxgmm.fitting.validation import as_count, as_key_words

CRITERIA = ("bic", "aic", "held-out")
HELD_OUT_SHARE = 0.2


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Selection(FitResult):
    """The winning fit, and how every candidate did.

    Attributes:
        components: the number chosen.
        criterion: "bic" or "aic", where lower wins, or "held-out", a mean log-likelihood, where higher wins.
        scores: the criterion for each number of components, without what a collapsed component gained.
        candidates: the fit that each score came from.
    """

    components: int = field(metadata={"static": True})
    criterion: str = field(metadata={"static": True})
    scores: dict[int, float]
    candidates: dict[int, FitResult] = field(repr=False)


def select(
    x: Any,
    components: Iterable[int],
    criterion: str = "bic",
    *,
    weights: Any = None,
    progress: Progress = False,
    mesh: Any = None,
    **options: Any,
) -> Selection:
    """Fit each number of components, and return the best. The options are those of ``fit``.

    "held-out" scores each candidate on a random fifth of the rows, and then fits the winner again on all.
    """
    if criterion not in CRITERIA:
        raise ValueError(f"criterion must be one of {', '.join(CRITERIA)}; got {criterion!r}")
    listed = components if isinstance(components, Iterable) else ()
    if not (sizes := sorted({as_count(k, "each number of components") for k in listed})):
        raise ValueError(f"components must list the numbers to try, such as range(1, 13); got {components!r}")
    whole, devices = ArraySource.of(x, weights), Devices.of(mesh)

    def fit_each(source: ArraySource, sizes: list[int]) -> dict[int, FitResult]:
        problems = [Problem.of(checked_options(k, **options), source, Devices()) for k in sizes]
        return dict(zip(sizes, fit_all(problems, devices, progress), strict=True))

    if criterion == "held-out":
        train, test = _split(whole, as_key_words(options.get("key", 0)))
        fits = fit_each(train, sizes)
        found = [
            inference.evaluate_population(fit.model, test.table.rows, test.weights) for fit in fits.values()
        ]
        earned = np.array(found, float) - _unearned(fits, train, _rows(test))
        scores = dict(zip(sizes, earned.tolist(), strict=True))
        best = max(sizes, key=scores.__getitem__)
        winner = fit_each(whole, [best])[best]
    else:
        fits, weight = fit_each(whole, sizes), Rows(whole.table.rows, whole.weights).total_weight
        scores = {
            k: inference.penalised(criterion, fit.model, fit.log_likelihood - unearned, weight)
            for (k, fit), unearned in zip(fits.items(), _unearned(fits, whole, _rows(whole)), strict=True)
        }
        best = min(sizes, key=scores.__getitem__)
        winner = fits[best]
    return Selection(**vars(winner), components=best, criterion=criterion, scores=scores, candidates=fits)


def _rows(source: ArraySource) -> float:
    if source.weights is None:
        return len(source.table.rows)
    return float(max(source.weights.sum(dtype=float), np.count_nonzero(source.weights)))


def _unearned(fits: dict[int, FitResult], source: ArraySource, scored_rows: float) -> np.ndarray:
    """What each gains by collapsing, in mean log-likelihood, beyond what all do (as from a constant column).

    A collapsed component is also charged BIC's price for it, so that chance cannot make it a winner.
    """

    rows = _rows(source)

    @cache
    def values(column: int) -> np.ndarray:
        return np.unique(source.table.rows[:, column]).astype(np.float64)

    def gain(model: GMM, floor: np.ndarray) -> float:
        parameters = model.family.component_parameters(model.num_dimensions)
        price = (
            collapse.collapsed(model, rows, floor).sum()
            * parameters
            * np.log(scored_rows)
            / (2 * scored_rows)
        )
        coarser = collapse.coarse_cell_gain(model, floor, values)
        return (
            price + coarser + collapse.floored_gain(model, floor) + float(collapse.starved_gain(model, rows))
        )

    gains = np.array([gain(to_host(fit.model), fit.floor) for fit in fits.values()])
    return gains - gains.min()


def _split(source: ArraySource, key: np.ndarray) -> tuple[ArraySource, ArraySource]:
    source.table.check_finite()  # before the rows are renumbered
    x = source.table.rows
    weights = np.ones(len(x)) if source.weights is None else source.weights
    order = np.random.default_rng(key).permutation(np.flatnonzero(weights))
    held = max(1, round(HELD_OUT_SHARE * len(order)))
    train, test = np.sort(order[held:]), np.sort(order[:held])
    return (
        ArraySource(Table(x[train], "x, less its held-out rows,", source.columns), weights[train]),
        ArraySource(Table(x[test], "the held-out rows"), weights[test]),
    )
