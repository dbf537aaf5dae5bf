"""Priors, missing values and batches: `python benchmarks/priors.py [bayesian wide missing batches]`."""

import copy
import sys
import warnings
from functools import partial

import numpy as np
from sklearn import datasets, mixture
from sklearn.exceptions import ConvergenceWarning

import jaxgmm
from jaxgmm.bench.machine import processor
from jaxgmm.bench.tables import print_table
from jaxgmm.bench.timing import seconds
from jaxgmm.sklearn import BayesianGaussianMixture, GaussianMixture


def clusters(seed: int, rows: int, columns: int, k: int, spread: float) -> np.ndarray:
    random = np.random.default_rng(seed)
    mixings = np.eye(columns) + random.normal(size=(k, columns, columns)) / columns**0.5 / 2
    x = random.normal(size=(k, rows // k, columns)) @ mixings + spread * random.normal(size=(k, 1, columns))
    return random.permutation(x.reshape(-1, columns))


def bayesian() -> None:
    x, rows = clusters(0, 100_000, 16, 5, 1.0), []
    options = {"n_components": 10, "tol": 0, "reg_covar": 1e-6, "warm_start": True, "random_state": 0}
    theirs = mixture.BayesianGaussianMixture(max_iter=1, **options).fit(x).set_params(max_iter=20)
    ours = BayesianGaussianMixture(max_iter=20, **options)
    vars(ours).update(copy.deepcopy({name: v for name, v in vars(theirs).items() if name.endswith("_")}))
    cases = {"20 steps from one initialisation, K = 10": (ours, theirs)}
    for k in (5, 10):
        kinds = BayesianGaussianMixture, mixture.BayesianGaussianMixture
        cases[f"defaults, K = {k}"] = tuple(kind(n_components=k, random_state=0) for kind in kinds)
    for name, sides in cases.items():
        taken = [seconds(partial(side.fit, x)) for side in sides]
        facts = [f"{side.n_iter_} steps, {(side.weights_ > 0.01).sum()} in use" for side in sides]
        rows.append([name, *taken, taken[1] / taken[0], *facts])
    print_table(
        f"100,000 x 16, 5 clusters; {processor()}", ["", "jaxgmm", "scikit-learn", "ratio", "", ""], rows
    )
    print(
        "From one initialisation:",
        *(np.abs(getattr(ours, a) - getattr(theirs, a)).max() for a in ("weights_", "means_")),
    )


def wide() -> None:
    tables = {"breast cancer": datasets.load_breast_cancer().data, "wine": datasets.load_wine().data}
    tables |= {"digits": datasets.load_digits().data, "synthetic": clusters(0, 1000, 100, 2, 1.0)}
    ways = {"diag": {}} | {
        f"{name}, full": {"covariance": "full", "trainer": name} for name in ("em", "auto", "map")
    }
    rows = []
    for name, x in tables.items():
        count, scores = 3 * x.shape[1] // 2, []
        for seed in range(10):
            train, test = np.split(np.random.default_rng(seed).permutation(x), [count])
            train, test = (part[:, train.std(0) > 0] for part in (train, test))
            models = [jaxgmm.fit(train, 2, key=seed, **options).model for options in ways.values()]
            scores.append(np.median(jaxgmm.log_prob(models, test), axis=1))
        rows.append([f"{name}, {count} x {x.shape[1]}", *map(float, np.median(scores, 0))])
    print_table("Median held-out log-density, two components", ["", *ways], rows)


def missing() -> None:
    rows = []
    for columns in (10, 30):
        x, random = clusters(0, 20_000, columns, 4, 2.0), np.random.default_rng(0)
        own = random.random(x.shape) < 0.3
        for family in ("diag", "full"):
            model = jaxgmm.start(0, x, 4, covariance=family)
            cases = x, np.where(own[np.arange(len(x)) % 8], np.nan, x), np.where(own, np.nan, x)
            taken = [
                min(seconds(partial(jaxgmm.e_step, model, c, missing=True)) for _ in range(3)) for c in cases
            ]
            rows.append(
                [f"{columns} columns, {family}", *(1000 * t for t in taken), len(np.unique(own, axis=0))]
            )
    header = ["", "complete", "8 patterns", "missing at random", "their patterns"]
    print_table(f"Milliseconds a pass, 20,000 rows, K = 4, 30% missing; {processor()}", header, rows)


def batches() -> None:
    rows = []
    for spread in (0.5, 1.0, 3.0):
        for size in (50, 1000):
            losses = []
            for seed in range(5):
                x, online = clusters(seed, 30_000, 8, 6, spread), GaussianMixture(6, random_state=seed)
                for batch in np.split(x, len(x) // size):
                    online.partial_fit(batch)
                losses.append(GaussianMixture(6, random_state=seed).fit(x).score(x) - online.score(x))
            rows.append([f"spread {spread}, batches of {size}", min(losses), max(losses)])
    print_table(
        "Whole fit less one pass of partial_fit; 30,000 x 8, K = 6, 5 seeds", ["", "least", "most"], rows
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    parts = {part.__name__: part for part in (bayesian, wide, missing, batches)}
    for name in sys.argv[1:] or parts:
        parts[name]()
