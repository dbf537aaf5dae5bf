"""Scoring the candidates of a selection, without what they gained by collapsing."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxgmm.core import collapse
from jaxgmm.core.compilation import to_host
from jaxgmm.core.model import GMM
from jaxgmm.fitting import inference
from jaxgmm.fitting.data.sources import ArraySource
from jaxgmm.fitting.results import FitResult

CRITERIA = ("bic", "aic", "icl", "held-out")


@dataclass
class Judge:
    """For fits of the rows ``fitted``, by the rows ``scored``: the same ones, unless some are held out."""

    criterion: str
    fitted: ArraySource
    scored: ArraySource
    _values: dict[int, np.ndarray] = field(default_factory=dict)
    _judged: dict[FitResult, tuple[float, float]] = field(default_factory=dict)

    @property
    def scored_rows(self) -> float:
        return _rows(self.scored)

    def scores(self, fits: dict[Any, FitResult], regularised: bool) -> dict[Any, float]:
        """What all gain alike, as from a constant column, is left to them."""
        for fit in fits.values():
            if fit not in self._judged:
                model = to_host(fit.model)
                self._judged[fit] = self._score(fit, model), self._unearned(model, fit.floor, regularised)
        least = min(self._judged[fit][1] for fit in fits.values())

        def earned(fit: FitResult) -> float:
            score, unearned = self._judged[fit]
            return score + (unearned - least) * (-1 if self.criterion == "held-out" else 2 * fit.total_weight)

        return {key: earned(fit) for key, fit in fits.items()}

    def _score(self, fit: FitResult, model: GMM) -> float:
        x, weights, missing = self.scored.table.rows, self.scored.weights, bool(self.scored.table.missing)
        if self.criterion == "held-out":
            return float(inference.evaluate_population(model, x, weights, missing=missing))
        likelihood = fit.log_likelihood
        if self.criterion == "icl":  # that of the rows together with their likeliest labels
            joint = inference.component_log_probs(model, x, missing=missing).max(1)
            likelihood = np.average(np.asarray(joint, np.float64), weights=weights)
        return inference.penalised(self.criterion, model, likelihood, fit.total_weight)

    def _unearned(self, model: GMM, floor: np.ndarray, regularised: bool) -> float:
        """What it gains by collapsing, in mean log-likelihood. Under a prior, few rows gain nothing.

        A collapsed component is also charged BIC's price for it, so that chance cannot make it a winner.
        """
        gain = collapse.coarse_cell_gain(model, floor, self._column) + collapse.floored_gain(model, floor)
        if regularised:
            return gain
        rows, scored = _rows(self.fitted), self.scored_rows
        price = model.family.component_parameters(model.num_dimensions) * np.log(scored) / (2 * scored)
        collapsed = collapse.collapsed(model, rows, floor).sum()
        return float(gain + price * collapsed + collapse.starved_gain(model, rows))

    def _column(self, column: int) -> np.ndarray:
        if column not in self._values:
            values = np.unique(self.fitted.table.rows[:, column]).astype(np.float64)
            self._values[column] = values[~np.isnan(values)]
        return self._values[column]


def _rows(source: ArraySource) -> float:
    if source.weights is None:
        return len(source.table.rows)
    return float(max(source.weights.sum(dtype=float), np.count_nonzero(source.weights)))
