"""The picture of an evaluation: DET curves and a confusion matrix. Needs the ``plots`` extra."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxgmm.display import printable
from jaxgmm.speakers.evaluation.metrics import Evaluation, detection_errors

TICK_PERCENTS = [0.1, 0.5, 1, 2, 5, 10, 20, 40]
MOST_LABELS = 90
_deviates = np.vectorize(NormalDist().inv_cdf)


def plot_evaluations(evaluations: Sequence[Evaluation]) -> Figure:
    """Every configuration's DET curve, and the confusions of the one with the fewest errors."""
    figure = Figure(figsize=(14, 7), layout="constrained")
    _det_curves(figure.add_subplot(1, 2, 1), evaluations)
    _confusions(figure.add_subplot(1, 2, 2), min(evaluations, key=lambda each: each.error_percent))
    return figure


def _describe(evaluation: Evaluation) -> str:
    lengths = {"train": evaluation.train_seconds, "test": evaluation.test_seconds}
    parts = [f"{part} {seconds:g} s" for part, seconds in lengths.items() if seconds is not None]
    return ", ".join([evaluation.trainer, f"{evaluation.components} components", *parts])


def _det_curves(axes: Axes, evaluations: Sequence[Evaluation]) -> None:
    lines, labels = [], []
    for evaluation in evaluations:
        if evaluation.eer_percent is not None:
            lines += axes.plot(*_deviates(np.clip(detection_errors(*evaluation.trials), 1e-5, 1 - 1e-5)))
            labels.append(f"{_describe(evaluation)}: {evaluation.eer_percent:.1f}%")
    for text in axes.legend(lines, labels, title="Equal error rate", loc="upper right").get_texts():
        text.set_parse_math(False)
    ticks, limits = _deviates(np.array(TICK_PERCENTS) / 100), tuple(_deviates([0.0005, 0.5]))
    axes.plot(limits, limits, ":", color="grey")
    axes.set_xticks(ticks, [f"{percent:g}" for percent in TICK_PERCENTS])
    axes.set_yticks(ticks, [f"{percent:g}" for percent in TICK_PERCENTS])
    axes.set(xlim=limits, ylim=limits, xlabel="Impostors accepted (%)", ylabel="Speakers rejected (%)")
    axes.set(title="Detection error trade-off", aspect="equal")
    axes.grid(alpha=0.3)


def _confusions(axes: Axes, evaluation: Evaluation) -> None:
    size, scored = len(evaluation.names), evaluation.guesses >= 0
    counts = np.zeros((size, size))
    np.add.at(counts, (evaluation.truth[scored], evaluation.guesses[scored]), 1)
    right = np.eye(size, dtype=bool)
    # Mistakes have a scale of their own, or the diagonal would drown them.
    axes.imshow(np.ma.masked_where(~right, counts), cmap="Greys", vmin=0, vmax=2 * counts.max() + 1)
    wrong = axes.imshow(np.ma.masked_where(right | (counts == 0), counts), cmap="Reds", vmin=0)
    axes.figure.colorbar(wrong, ax=axes, label="Clips mistaken", shrink=0.7, ticks=MaxNLocator(integer=True))
    shown = range(0, size, -(-size // MOST_LABELS))
    names = [printable(evaluation.names[index][:24]) for index in shown]
    style = {"fontsize": min(10, 380 / len(shown)), "parse_math": False}
    axes.set_xticks(shown, names, minor=False, rotation=90, **style)
    axes.set_yticks(shown, names, minor=False, **style)
    axes.set(xlabel="Taken for", ylabel="Speaker")
    axes.set_title(f"{_describe(evaluation)}: {evaluation.error_percent:.1f}% errors", parse_math=False)
