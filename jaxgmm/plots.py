"""Pictures of models and fits. Each function draws on ``ax``, or on a new figure, and returns the axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator

import jaxgmm
from jaxgmm.fitting import validation
from jaxgmm.fitting.data.tables import read_table

MOST_POINTS = 20_000
DEVIATIONS = (1, 2)


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _colours(indices: Any) -> np.ndarray:
    return np.asarray(colormaps["tab10"](np.asarray(indices) % 10))


def components(
    model: jaxgmm.GMM, x: Any = None, columns: Sequence[Any] = (0, 1), ax: Axes | None = None
) -> Axes:
    """Ellipses at one and two deviations, over the rows coloured by component, in two of the columns.

    A model of one column is drawn as densities over a histogram. At most 20,000 rows are shown.
    """
    validation.check_model(model, single=True)
    dims = model.num_dimensions
    table = read_table(np.empty((0, dims)) if x is None else x, "x", dims, model.columns)
    table.check_finite()
    rows, names = table.rows, model.columns or table.columns or [f"column {index}" for index in range(dims)]
    shown: list[Any] = [0] if dims == 1 else [names.index(c) if c in names else c for c in columns]
    if dims > 1 and (len(shown) != 2 or not set(shown) <= set(range(dims)) or shown[0] == shown[1]):
        raise ValueError(
            f"columns must be two different names, or numbers from 0 to {dims - 1}; got {columns!r}"
        )
    if len(rows) > MOST_POINTS:
        rows = rows[np.random.default_rng(0).choice(len(rows), MOST_POINTS, replace=False)]
    ax = _axes(ax)
    if dims == 1:
        _draw_densities(ax, model, rows)
    else:
        _draw_ellipses(ax, model, rows, shown)
    ax.set_xlabel(names[shown[0]], parse_math=False)
    ax.set_ylabel("density" if dims == 1 else names[shown[1]], parse_math=False)
    return ax


def _draw_ellipses(ax: Axes, model: jaxgmm.GMM, rows: np.ndarray, shown: list[int]) -> None:
    if len(rows):
        ax.scatter(
            rows[:, shown[0]],
            rows[:, shown[1]],
            c=_colours(jaxgmm.predict(model, rows)),
            s=6,
            alpha=0.4,
            linewidths=0,
        )
    means = np.asarray(model.means, np.float64)[:, shown]
    covariances = np.asarray(jaxgmm.covariances(model), np.float64)[:, shown][:, :, shown]
    for index in np.flatnonzero(np.asarray(model.weights)):
        variances, directions = np.linalg.eigh(covariances[index])
        width, height = 2 * np.sqrt(np.maximum(variances, 0))
        angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
        for reach in DEVIATIONS:
            style = {
                "fill": False,
                "edgecolor": _colours(index) * [0.7, 0.7, 0.7, 1],
                "linewidth": 1.8 / reach,
            }
            ax.add_patch(Ellipse(tuple(means[index]), reach * width, reach * height, angle=angle, **style))
    ax.autoscale_view()


def _draw_densities(ax: Axes, model: jaxgmm.GMM, rows: np.ndarray) -> None:
    deviations = np.sqrt(np.asarray(jaxgmm.covariances(model), np.float64))[:, 0]
    grid = np.sort((np.asarray(model.means) + deviations * np.linspace(-4, 4, 129)).ravel())
    if len(rows):
        ax.hist(rows[:, 0], bins=60, density=True, color="0.85")
    densities = np.exp(np.asarray(jaxgmm.component_log_probs(model, grid)))
    for index in np.flatnonzero(np.asarray(model.weights)):
        ax.plot(grid, densities[:, index], color=_colours(index), linewidth=1)
    ax.plot(grid, densities.sum(1), color="black", linestyle="--", linewidth=1)


def histories(
    results: jaxgmm.FitResult | Sequence[jaxgmm.FitResult] | Mapping[Any, jaxgmm.FitResult],
    ax: Axes | None = None,
) -> Axes:
    """The likelihood by step for one fit, a list of fits, or a dict of them by label."""
    listed = [results] if isinstance(results, jaxgmm.FitResult) else results
    named = (
        listed if isinstance(listed, Mapping) else {f"fit {index}": fit for index, fit in enumerate(listed)}
    )
    ax = _axes(ax)
    lines = [ax.plot(np.arange(len(fit.history)) + 1, fit.history)[0] for fit in named.values()]
    ax.set(xlabel="step", ylabel="mean log-likelihood")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if not isinstance(results, jaxgmm.FitResult):
        # Labels are set afterwards: matplotlib would read dollars as maths, and hide a leading underscore.
        for text, label in zip(ax.legend(lines, ["-"] * len(lines)).get_texts(), named, strict=True):
            text.set(text=str(label), parse_math=False)
    return ax


def criterion(selection: jaxgmm.Selection, ax: Axes | None = None) -> Axes:
    """The criterion by number of components, from ``jaxgmm.select``, with the winner ringed."""
    ax, best = _axes(ax), selection.components
    ax.plot(list(selection.scores), list(selection.scores.values()), marker="o")
    ax.plot(best, selection.scores[best], "o", markersize=14, fillstyle="none", color="C3")
    held_out = selection.criterion == "held-out"
    name = "held-out log-likelihood (higher" if held_out else f"{selection.criterion.upper()} (lower"
    ax.set(xlabel="components", ylabel=f"{name} is better)")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
