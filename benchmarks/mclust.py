"""Fourteen families by nine sizes, beside R's mclust: the time in fresh processes, and the likelihoods.

    python benchmarks/mclust.py --tables FOLDER [--only times fits] [--repeats 3]

FOLDER holds a CSV file for each table, iris.csv and faithful.csv among them; and for `fits`, mclust.csv, with
the columns data, family, k, parameters, log_likelihood and bic. `times` needs Rscript with mclust.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jaxgmm
from jaxgmm.bench.machine import processor
from jaxgmm.bench.tables import print_table

# Each prints the search's seconds, and its choice's BIC with lower better.
OURS = """
import sys, time, numpy, jaxgmm
x = numpy.loadtxt(sys.argv[1], delimiter=",", skiprows=1)
began = time.perf_counter()
chosen = jaxgmm.select(x, range(1, 10), covariance="all")
print(time.perf_counter() - began, chosen.bic)
"""
THEIRS = """
suppressMessages(library(mclust)); set.seed(0)
x <- read.csv(commandArgs(TRUE)[1])
taken <- system.time(scores <- mclustBIC(x, G = 1:9, verbose = FALSE))
cat(taken[["elapsed"]], -max(scores, na.rm = TRUE))
"""
COMMANDS = {
    "jaxgmm": [sys.executable, "-c", OURS],
    "mclust": ["Rscript", "-e", THEIRS.strip().replace("\n", "; ")],
}
NEAR = 1.0


def large_table(path: Path) -> Path:
    """20,000 x 10: five overlapping clusters, each with a covariance of its own."""
    random = np.random.default_rng(0)
    mixings = np.eye(10) + 0.3 * random.normal(size=(5, 10, 10))
    x = random.normal(size=(5, 4000, 10)) @ mixings + 1.5 * random.normal(size=(5, 1, 10))
    pd.DataFrame(random.permutation(x.reshape(-1, 10))).add_prefix("x").to_csv(path, index=False)
    return path


def in_fresh_process(side: str, path: Path) -> tuple[float, float, float]:
    """Seconds for the search and for the whole process, and the BIC."""
    began = time.perf_counter()
    printed = subprocess.run([*COMMANDS[side], str(path)], check=True, capture_output=True, text=True).stdout
    search, bic = map(float, printed.split())
    return search, time.perf_counter() - began, bic


def times(folder: Path, repeats: int, large: bool) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        cases = [(name, folder / f"{name}.csv", repeats) for name in ("iris", "faithful")]
        cases += [("20,000 x 10", large_table(Path(scratch) / "large.csv"), 1)] if large else []
        for name, path, count in cases:
            rounds = [{side: in_fresh_process(side, path) for side in COMMANDS} for _ in range(count)]
            ours, theirs = (
                [statistics.median(r[side][i] for r in rounds) for i in range(3)] for side in COMMANDS
            )
            seconds = [value for i in (0, 1) for value in (ours[i], theirs[i], ours[i] / theirs[i])]
            rows.append([name, *seconds, f"{ours[2]:.1f}", f"{theirs[2]:.1f}"])
    header = ["table", "search", "mclust", "ratio", "process", "mclust", "ratio", "BIC", "mclust"]
    print_table(f"Seconds; {processor()}", header, rows)


def fits(folder: Path, keys: int) -> None:
    rows = []
    for name, cells in pd.read_csv(folder / "mclust.csv").groupby("data"):
        x, cells = pd.read_csv(folder / f"{name}.csv"), cells.assign(family=cells.family.str.ljust(3, "I"))
        for key in range(keys):
            chosen = jaxgmm.select(x, range(1, 10), covariance="all", key=key)
            plain = jaxgmm.select(x, range(1, 10), covariance="all", key=key, trainer="em")
            ours = [plain.candidates[pair] for pair in zip(cells.family, cells.k, strict=True)]
            gains = np.array([len(x) * fit.log_likelihood for fit in ours]) - cells.log_likelihood
            counts = [fit.model.family.free_parameters(*fit.model.means.shape) for fit in ours]
            few = gains[cells.k <= 5]
            rows.append(
                [
                    *(name, key, (counts == cells.parameters).all(), gains[cells.k == 1].abs().max()),
                    *(f"{(few > -NEAR).sum()} of {len(few)}", int((few > NEAR).sum()), few.min()),
                    *(f"{chosen.covariance}, {chosen.components}", f"{chosen.bic - cells.bic.min():+.2f}"),
                    *(len(x) * float(chosen.model.weights.min()), chosen.floored.any()),
                ]
            )
    header = ["table", "key", "counts equal", "gap at K = 1", "near or above", "above", "worst"]
    print_table(
        "Log-likelihoods to K = 5", [*header, "choice", "BIC less mclust's", "least size", "floored"], rows
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tables", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=["times", "fits"], default=["times", "fits"])
    parser.add_argument("--repeats", type=int, default=3, help="of each small timing; and keys for the fits")
    parser.add_argument(
        "--small", action="store_true", help="leave out 20,000 x 10, on which mclust takes minutes"
    )
    arguments = parser.parse_args()
    if "times" in arguments.only:
        times(arguments.tables, arguments.repeats, not arguments.small)
    if "fits" in arguments.only:
        fits(arguments.tables, arguments.repeats)
