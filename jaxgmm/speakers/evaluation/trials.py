"""Every trial of some evaluations, as a CSV file."""

import csv
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import numpy as np

from jaxgmm.speakers.evaluation.metrics import SETTINGS, Evaluation, comparable

COLUMNS = (*SETTINGS, "clip", "speaker", "model", "target", "score", "stranger")
FORMULA_SIGNS = ("=", "+", "-", "@")


def write_trials(evaluations: Sequence[Evaluation], file: TextIO) -> None:
    """Write a CSV row for each clip against each enrolled speaker.

    Args:
        evaluations: from ``evaluate``.
        file: a text file, opened with ``newline=""``.

    Example:
        >>> results = jaxgmm.speakers.evaluate(trainers="em")
        >>> with open("trials.csv", "w", newline="") as file:
        ...     jaxgmm.speakers.write_trials(results, file)
    """
    writer = csv.writer(file)
    writer.writerow(COLUMNS)
    for evaluation in evaluations:
        writer.writerows(
            [_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in _rows(evaluation)
        )


def _rows(evaluation: Evaluation) -> Iterator[tuple[Any, ...]]:
    settings = [getattr(evaluation, name) for name in SETTINGS]
    parts = [
        (evaluation.clips, evaluation.scores),
        (evaluation.stranger_clips, evaluation.stranger_scores),
    ]
    for stranger, (clips, scores) in enumerate(parts):
        rows = [] if scores is None else comparable(evaluation.recipe, np.asarray(scores)).tolist()
        for (speaker, clip), row in zip(clips, rows, strict=True):
            for model, score in zip(evaluation.names, row, strict=True):
                yield *settings, clip, speaker, model, int(model == speaker), score, stranger


def _as_text(cell: str) -> str:
    """A spreadsheet would run a name that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_SIGNS) or cell.startswith(("\t", "\r")) else cell
