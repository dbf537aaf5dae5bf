"""The time to a first answer beside scikit-learn's: each case in a fresh process, timed after its imports.

python benchmarks/first_answer.py [--only NAME] [--runs 3]
"""

import gc
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer
from sklearn import datasets, mixture

import jaxgmm
from jaxgmm.bench.machine import processor
from jaxgmm.bench.tables import print_table
from jaxgmm.bench.timing import seconds
from jaxgmm.sklearn import GaussianMixture

ESTIMATORS = {"scikit-learn": mixture.GaussianMixture, "estimator": GaussianMixture}
SIDES = ("scikit-learn", "estimator", "functions")
IRIS = datasets.load_iris().data
FAMILIES = ("full", "tied", "diag", "spherical")


def clusters(rows: int, columns: int, k: int, seed: int = 0, spread: float = 1.5) -> np.ndarray:
    """Float64 rows from correlated clusters that overlap a little."""
    random = np.random.default_rng(seed)
    mixing = np.eye(columns) + random.normal(size=(columns, columns)) / columns**0.5 / 2
    centres = spread * random.normal(size=(k, columns))
    return random.normal(size=(rows, columns)) @ mixing + centres[random.integers(k, size=rows)]


def fitted(side: str, x: np.ndarray, k: int, family: str = "full") -> Any:
    if side == "functions":
        return jaxgmm.fit(x, k, covariance=family).model
    return ESTIMATORS[side](k, covariance_type=family, random_state=0).fit(x)


def iris(side: str) -> float:
    if side == "functions":
        return seconds(lambda: jaxgmm.predict(fitted(side, IRIS, 3), IRIS))
    return seconds(lambda: fitted(side, IRIS, 3).predict(IRIS))


def sweep(side: str) -> float:
    if side == "functions":
        return seconds(lambda: [jaxgmm.select(IRIS, range(1, 7), covariance=family) for family in FAMILIES])
    return seconds(lambda: [fitted(side, IRIS, k, f).bic(IRIS) for f in FAMILIES for k in range(1, 7)])


def one_fit(rows: int, family: str, side: str) -> float:
    x = clusters(rows, 12, 8)
    return seconds(lambda: fitted(side, x, 8, family))


def one_row(columns: int, side: str) -> float:
    x = clusters(3000, columns, 3)
    model = fitted(side, x, 3)
    score = partial(jaxgmm.log_prob, model) if side == "functions" else model.score_samples
    return statistics.median(seconds(partial(score, x[row : row + 1])) for row in range(300))


def new_samples(rows: int, side: str) -> float:
    model = fitted(side, IRIS, 3)
    draw = partial(jaxgmm.sample, 0, model) if side == "functions" else model.sample
    return statistics.median(seconds(partial(draw, rows + more)) for more in range(9))


def many_groups(side: str) -> float:
    lengths = np.random.default_rng(0).integers(50, 301, 500)
    groups = [clusters(rows, 4, 3, seed, spread=3) for seed, rows in enumerate(lengths)]

    def fit_all() -> Any:
        if side == "functions":
            return jaxgmm.fit_many(groups, 3, covariance="full")
        return [fitted(side, x, 3) for x in groups]

    fit_all()
    return seconds(fit_all)


CASES: dict[str, Callable[[str], float]] = {
    "iris: fit and predict": iris,
    "iris: sweep of 24 models": sweep,
    **{
        f"fit: {rows:,} x 12, 8 {family}": partial(one_fit, rows, family)
        for family in ("diag", "full")
        for rows in (100, 1000, 10_000, 100_000, 1_000_000)
    },
    **{f"row: {columns} columns": partial(one_row, columns) for columns in (4, 256)},
    **{f"sample: about {rows:,}": partial(new_samples, rows) for rows in (1000, 100_000)},
    "groups: 500 of 50 to 300 rows, warm": many_groups,
}


def in_fresh_process(case: str, side: str) -> float:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_COMP")}
    command = [sys.executable, __file__, "--case", case, "--side", side]
    return float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def many_shapes(shapes: int) -> None:
    """Memory and mappings, on Linux, while every fit has a shape of its own."""
    rows, began = [], time.perf_counter()
    for shape in range(shapes):
        x = clusters(200, 1 + shape % 30, 2)
        start = jaxgmm.start(0, x, 2 + shape // 30)
        jaxgmm.fit(x, start.num_components, start=start, max_steps=3, compiled=True)
        if (shape + 1) % (shapes // 10) == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            mappings = len(Path("/proc/self/maps").read_text().splitlines())
            rows.append(
                [shape + 1, pages * os.sysconf("SC_PAGESIZE") / 1e6, mappings, time.perf_counter() - began]
            )
    print_table("Compiled fits of different shapes", ["shapes", "resident MB", "mappings", "seconds"], rows)


def main(only: str = "", runs: int = 3, shapes: int = 0, case: str = "", side: str = "") -> None:
    """With --shapes 300, watch a process's memory instead."""
    if shapes:
        return many_shapes(shapes)
    if case:
        warnings.simplefilter("ignore")
        gc.collect()  # or the imports' first full collection, 0.1 s, falls on whichever side allocates next
        return print(CASES[case](side))
    rows = []
    for name in (name for name in CASES if name.startswith(only)):
        taken = np.median(
            [[1000 * in_fresh_process(name, side) for side in SIDES] for _ in range(runs)], axis=0
        )
        rows.append([name, *taken, *(taken[1:] / taken[0])])
    header = ["case", *(f"{side}, ms" for side in SIDES), *(f"{side} / scikit-learn" for side in SIDES[1:])]
    return print_table(f"First answers on {processor()}", header, rows)


if __name__ == "__main__":
    typer.run(main)
