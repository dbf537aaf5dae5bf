"""Pictures of models and fits. Each function draws on ``ax``, or on a new figure, and returns the axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator

import jaxgmm
from jaxgmm.core.columns import column_positions
from jaxgmm.data import validation
from jaxgmm.data.tables import read_table
from jaxgmm.display import printable
from jaxgmm.runtime.dispatch import to_host

MOST_POINTS = 20_000
CONTOUR_DISTANCES = (1, 2)
MOST_PAIRED = 6
UNCERTAIN_AREA = 120  # in square points, for a row that is certainly not its likeliest component's
MARKERS = "osD^vP*X"
EMPTY_WEIGHT = 1e-6  # as of the components that a variational fit has emptied


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _colours(indices: Any) -> np.ndarray:
    return np.asarray(colormaps["tab10"](np.asarray(indices) % 10))


def _in_use(model: jaxgmm.GMM) -> np.ndarray:
    return np.flatnonzero(np.asarray(model.weights) > EMPTY_WEIGHT)


def _table(model: jaxgmm.GMM, x: Any, missing: bool) -> tuple[np.ndarray, tuple[str, ...]]:
    """The rows to show, and the columns' names."""
    validation.check_model(model, single=True)
    dims = model.num_dimensions
    table = read_table(
        np.empty((0, dims)) if x is None else x, "x", dims, model.columns, missing, ignore_others=True
    )
    table.check_finite()
    rows = table.rows
    if len(rows) > MOST_POINTS:
        rows = rows[np.random.default_rng(0).choice(len(rows), MOST_POINTS, replace=False)]
    return rows, model.columns or table.columns or tuple(f"column {index}" for index in range(dims))


def components(
    model: jaxgmm.GMM,
    x: Any = None,
    columns: Sequence[Any] = (0, 1),
    ax: Axes | None = None,
    *,
    missing: bool = False,
) -> Axes:
    """Draw the components as ellipses in two columns, over the rows.

    The ellipses are contours of each component's marginal density, at Mahalanobis distances of 1 and 2. A row
    has the colour of its likeliest component, judged on all columns. Components with no weight are left out.
    A model of one column is drawn by :func:`density`.

    Args:
        model: one model.
        x: (N, D) rows, as an array or a DataFrame. Of more than 20,000, a fixed random sample is shown.
        columns: the horizontal and the vertical column, by name or position.
        ax: the Matplotlib axes to draw on; by default those of a new figure.
        missing: whether NaNs are missing values.

    Returns:
        The axes.

    Example:
        >>> from jaxgmm import plots
        >>> model = jaxgmm.GMM([0.5, 0.5], [[0, 0], [4, 4]], np.ones((2, 2)), columns=["age", "dose"])
        >>> ax = plots.components(model, jaxgmm.sample(0, model, 50), columns=["dose", "age"])
        >>> ax.get_xlabel()
        'dose'
    """
    rows, names = _table(model, x, missing)
    if len(names) == 1:
        return density(model, x, ax=ax, missing=missing)
    if len(shown := column_positions(columns, names, len(names))) != 2:
        raise ValueError(f"columns must be two different names or numbers; got {columns!r}")
    ax = _axes(ax)
    _draw_rows(ax, rows[:, shown], jaxgmm.responsibilities(model, rows, missing=missing), uncertainty=False)
    _draw_ellipses(ax, jaxgmm.marginal(model, shown))
    ax.set_xlabel(printable(names[shown[0]]), parse_math=False)
    ax.set_ylabel(printable(names[shown[1]]), parse_math=False)
    return ax


def density(
    model: jaxgmm.GMM, x: Any = None, column: int | str = 0, ax: Axes | None = None, *, missing: bool = False
) -> Axes:
    """Draw the marginal density of one column, over a histogram of the rows.

    The mixture's density is dashed. Each component's density, times its weight, is a solid line.

    Args:
        model: one model.
        x: (N, D) rows, as an array or a DataFrame. Of more than 20,000, a fixed random sample is counted.
        column: a name or a position.
        ax: the Matplotlib axes to draw on; by default those of a new figure.
        missing: whether NaNs are missing values. The histogram leaves them out.

    Returns:
        The axes.

    Example:
        >>> from jaxgmm import plots
        >>> model = jaxgmm.GMM([0.5, 0.5], [[0.0], [4.0]], [[1.0], [1.0]])
        >>> len(plots.density(model).lines)  # two components, and their sum
        3
    """
    rows, names = _table(model, x, missing)
    ax, (shown,) = _axes(ax), column_positions([column], names, len(names))
    _draw_densities(ax, jaxgmm.marginal(model, shown), rows[:, shown])
    ax.set_xlabel(printable(names[shown]), parse_math=False)
    ax.set_ylabel("density")
    return ax


def pairs(
    model: jaxgmm.GMM,
    x: Any = None,
    columns: Sequence[Any] | None = None,
    axes: Any = None,
    *,
    missing: bool = False,
) -> np.ndarray:
    """Draw a scatter-plot matrix, with the components as ellipses and marginal densities on the diagonal.

    A row's marker grows with its uncertainty, which is 1 less its highest responsibility.

    Args:
        model: one model.
        x: (N, D) rows, as an array or a DataFrame. Of more than 20,000, a fixed random sample is shown.
        columns: P names or positions; by default the first six columns.
        axes: a (P, P) grid of Matplotlib axes to draw on; by default that of a new figure.
        missing: whether NaNs are missing values.

    Returns:
        The (P, P) grid of axes.

    Example:
        >>> from jaxgmm import plots
        >>> model = jaxgmm.GMM([0.5, 0.5], [[0, 0, 0], [4, 4, 4]], np.ones((2, 3)))
        >>> plots.pairs(model, jaxgmm.sample(0, model, 50), columns=[0, 2]).shape
        (2, 2)
    """
    rows, names = _table(model, x, missing)
    shown = column_positions(
        range(len(names))[:MOST_PAIRED] if columns is None else columns, names, len(names)
    )
    size, responsibilities = len(shown), jaxgmm.responsibilities(model, rows, missing=missing)
    if axes is None:
        from matplotlib import pyplot

        inches = (max(5.0, 2.2 * size),) * 2
        axes = pyplot.subplots(size, size, figsize=inches, sharex="col", squeeze=False, layout="constrained")[
            1
        ]
    if np.shape(axes) != (size, size):
        raise ValueError(f"axes must be a grid of shape {(size, size)}; got {np.shape(axes)}")
    for (row, column), ax in np.ndenumerate(axes):
        across, up = shown[column], shown[row]
        if row == column:
            _draw_densities(ax, jaxgmm.marginal(model, across), rows[:, across])
            ax.set_yticks([])
        else:
            _draw_rows(ax, rows[:, [across, up]], responsibilities, uncertainty=True)
            _draw_ellipses(ax, jaxgmm.marginal(model, [across, up]))
        ax.set_xlabel(printable(names[across]) if row == size - 1 else "", parse_math=False)
        ax.set_ylabel(printable(names[up]) if column == 0 else "", parse_math=False)
    return np.asarray(axes)


def _draw_rows(ax: Axes, points: np.ndarray, responsibilities: Any, uncertainty: bool) -> None:
    if len(points):
        responsibilities = np.asarray(responsibilities)
        sizes = 6 + UNCERTAIN_AREA * (1 - responsibilities.max(1)) if uncertainty else 6
        ax.scatter(
            points[:, 0],
            points[:, 1],
            c=_colours(responsibilities.argmax(1)),
            s=sizes,
            alpha=0.5,
            linewidths=0,
        )


def _draw_ellipses(ax: Axes, model: jaxgmm.GMM) -> None:
    means, covariances = (
        np.asarray(model.means, np.float64),
        jaxgmm.covariances(to_host(model).astype(np.float64)),
    )
    for index in _in_use(model):
        variances, directions = np.linalg.eigh(covariances[index])
        width, height = 2 * np.sqrt(np.maximum(variances, 0))
        angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
        for distance in CONTOUR_DISTANCES:
            style = {
                "fill": False,
                "edgecolor": _colours(index) * [0.7, 0.7, 0.7, 1],
                "linewidth": 1.8 / distance,
            }
            ax.add_patch(
                Ellipse(tuple(means[index]), distance * width, distance * height, angle=angle, **style)
            )
    ax.autoscale_view()


def _bins(values: np.ndarray) -> Any:
    """For rounded values, a whole number of steps wide: other bins would make a comb of them."""
    count, different = int(np.clip(2 * np.sqrt(len(values)), 5, 60)), np.unique(values)
    if len(different) < 2 or (step := np.diff(different).min()) < np.ptp(values) / (20 * count):
        return count
    width = step * max(1, round(np.ptp(values) / count / step))
    return np.arange(different[0] - step / 2, different[-1] + width, width)


def _draw_densities(ax: Axes, model: jaxgmm.GMM, values: np.ndarray) -> None:
    stds = np.sqrt(np.asarray(jaxgmm.covariances(model), np.float64))[:, 0]
    grid = np.sort((np.asarray(model.means) + stds * np.linspace(-4, 4, 129))[_in_use(model)].ravel())
    if len(values := values[~np.isnan(values)].astype(np.float64)):
        ax.hist(values, bins=_bins(values), density=True, color="0.85")
    densities = np.exp(np.asarray(jaxgmm.component_log_probs(model, grid)))
    for index in _in_use(model):
        ax.plot(grid, densities[:, index], color=_colours(index), linewidth=1)
    ax.plot(grid, densities.sum(1), color="black", linestyle="--", linewidth=1)


def histories(
    results: jaxgmm.FitResult | Sequence[jaxgmm.FitResult] | Mapping[Any, jaxgmm.FitResult],
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean log-likelihood after each step of one or more fits.

    Args:
        results: one fit, a list of fits, or a dict of them whose keys label the legend.
        ax: the Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Example:
        >>> from jaxgmm import plots
        >>> x = np.random.default_rng(0).normal(size=(100, 2))
        >>> fits = {start: jaxgmm.fit(x, 2, start=start) for start in ["k-means++", "lbg"]}
        >>> len(plots.histories(fits).lines)
        2
    """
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
            text.set(text=printable(label), parse_math=False)
    return ax


def criterion(selection: jaxgmm.Selection, ax: Axes | None = None) -> Axes:
    """Draw the selection criterion against the number of components, with the winner ringed.

    A search over a list of families, or ``"all"``, has a line for each. A candidate that could not be fitted
    is a gap in its line, and a cross along the foot of the plot.

    Args:
        selection: the result of :func:`jaxgmm.select`.
        ax: the Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Example:
        >>> from jaxgmm import plots
        >>> x = np.random.default_rng(0).normal(size=(100, 2))
        >>> selection = jaxgmm.select(x, components=[1, 2], covariance=["diag", "full"])
        >>> plots.criterion(selection).get_ylabel()
        'BIC (lower is better)'
    """
    ax, best = _axes(ax), (selection.covariance, selection.components)
    scores = {key if isinstance(key, tuple) else (best[0], key): v for key, v in selection.scores.items()}
    for index, family in enumerate(families := dict.fromkeys(family for family, _ in scores)):
        line = {k: score for (own, k), score in scores.items() if own == family}
        style: dict[str, Any] = {
            "marker": MARKERS[index % len(MARKERS)],
            "linestyle": "--" if index >= 10 else "-",
        }
        ax.plot(
            list(line),
            list(line.values()),
            color=_colours(index),
            markersize=4,
            linewidth=1,
            label=family,
            **style,
        )
    ax.plot(best[1], scores[best], "o", markersize=14, fillstyle="none", color="black")
    if failed := sorted({k for (_, k), score in scores.items() if np.isnan(score)}):
        ax.plot(
            failed,
            [0.02] * len(failed),
            "x",
            color="0.4",
            transform=ax.get_xaxis_transform(),
            label="not fitted",
        )
    if len(families) > 1 or failed:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
    held_out = selection.criterion == "held-out"
    name = "held-out log-likelihood (higher" if held_out else f"{selection.criterion.upper()} (lower"
    ax.set(xlabel="components", ylabel=f"{name} is better)")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
