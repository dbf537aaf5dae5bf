"""How near the default estimator's clusters come to known classes, beside scikit-learn's.

python benchmarks/tables.py WHEEL_FOLDER [--half tuning|held-out] [--covariance diag]
"""

import time
import warnings
from pathlib import Path

import numpy as np
import typer
from labelled import halves
from sklearn import mixture
from sklearn.metrics import adjusted_rand_score

from jaxgmm.bench.tables import print_table
from jaxgmm.sklearn import GaussianMixture


def trial(kind: type, x: np.ndarray, classes: np.ndarray, **options: object) -> tuple[float, float]:
    """The adjusted Rand index, and the seconds taken."""
    began = time.perf_counter()
    labels = kind(len(set(classes)), **options).fit_predict(x)
    return adjusted_rand_score(classes, labels), time.perf_counter() - began


def main(wheels: Path, half: str = "", covariance: str = "full", seeds: int = 5) -> None:
    warnings.simplefilter("ignore")
    for title, tables in halves(wheels).items():
        if half not in ("", title):
            continue
        rows = []
        for name, load in tables.items():
            x, classes = load()
            ours, theirs = (
                np.array(
                    [
                        trial(kind, x, classes, covariance_type=covariance, random_state=s)
                        for s in range(seeds)
                    ]
                )
                for kind in (GaussianMixture, mixture.GaussianMixture)
            )
            indices = ours[:, 0].mean(), theirs[:, 0].mean()
            shape = f"{len(x):,} x {x.shape[1]}, {len(set(classes))}"
            rows.append(
                [name, shape, *indices, indices[0] - indices[1], ours[:, 1].mean(), theirs[:, 1].mean()]
            )
        rows.append(["Mean", "", *np.mean([row[2:] for row in rows], axis=0)])
        cells = [[*row[:2], *(f"{value:.3f}" for value in row[2:])] for row in rows]
        header = [
            "table",
            "rows x columns, classes",
            "jaxgmm",
            "scikit-learn",
            "difference",
            "s",
            "scikit-learn, s",
        ]
        print_table(f"Adjusted Rand index on the {title} tables: {covariance}, {seeds} seeds", header, cells)


if __name__ == "__main__":
    typer.run(main)
