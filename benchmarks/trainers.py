"""How good each trainer's fits are, beside restarts and scikit-learn. Needs scikit-learn.

python benchmarks/trainers.py [--frames frames.npy] [--only clusters|frames]
"""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer
from comparisons import Frames
from peers import sklearn_mixture

import jaxgmm
from jaxgmm.bench.tables import print_table

Method = Callable[[np.ndarray, int], jaxgmm.GMM]  # of the rows and a seed


def ours(k: int, **options: Any) -> Method:
    return lambda x, seed: jaxgmm.fit(x, k, key=seed, **options).model


def theirs(k: int) -> Method:
    def fit(x: np.ndarray, seed: int) -> jaxgmm.GMM:
        fitted = sklearn_mixture(k, n_init=10, random_state=seed).fit(x.astype(np.float64))
        return jaxgmm.GMM(fitted.weights_, fitted.means_, fitted.covariances_)

    return fit


def timed(method: Method, x: np.ndarray, seed: int) -> tuple[jaxgmm.GMM, float]:
    began = time.perf_counter()
    return method(x, seed), time.perf_counter() - began


def restarts_for(allowance: float, k: int, x: np.ndarray, seed: int) -> jaxgmm.GMM:
    """The best of as many whole EM fits as begin within the allowance."""
    fits, began = [], time.perf_counter()
    while not fits or time.perf_counter() - began < allowance:
        fits.append(jaxgmm.fit(x, k, key=seed + 1000 * len(fits)))
    return max(fits, key=lambda fit: fit.log_likelihood).model


def contest(title: str, k: int, methods: dict[str, Method], data: list[tuple[Any, Any, Any]]) -> None:
    """``data`` holds training rows, held-out rows and any true centres, for each seed."""
    methods = {"em": ours(k), "swap": ours(k, trainer="swap")} | methods
    for method in methods.values():
        method(data[0][0], 0)  # compiles
    measured = defaultdict(list)
    for seed, (train, held_out, centres) in enumerate(data):
        fits = {name: timed(method, train, seed) for name, method in methods.items()}
        fits["em restarts in swap's time"] = timed(partial(restarts_for, fits["swap"][1], k), train, seed)
        for name, (model, seconds) in fits.items():
            likelihoods = [float(jaxgmm.evaluate_population(model, x)) for x in (train, held_out)]
            found = centres is not None and _finds_all(model, centres)
            measured[name].append([*likelihoods, seconds, found])
    rows = []
    for name, values in measured.items():
        gains = (np.array(values) - measured["em"])[:, :2]
        cells = [f"{gain.mean():+.3f} ± {gain.std(ddof=1) / len(gain) ** 0.5:.3f}" for gain in gains.T]
        seconds, found = np.array(values)[:, 2:].T
        rows.append([name, *cells, seconds.mean(), None if data[0][2] is None else f"{found.sum():.0f}"])
    header = ["method", "training gain over em", "held-out gain", "seconds", f"all found, of {len(data)}"]
    print_table(f"{title} (mean ± standard error)", header, rows)


def _finds_all(model: jaxgmm.GMM, centres: np.ndarray) -> bool:
    return bool(np.linalg.norm(centres[:, None] - np.asarray(model.means), axis=2).min(1).max() < 1)


def fifty_clusters(seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    random, centres = np.random.default_rng(seed), np.empty((0, 2))
    while len(centres) < 50:
        centre = random.uniform(0, 60, (1, 2))
        if (np.linalg.norm(centres - centre, axis=1) >= 5).all():
            centres = np.concatenate([centres, centre])
    train, held_out = np.float32(centres.repeat(150, 0) + random.normal(size=(2, 7500, 2)))
    return train, held_out, centres


def alternate_stretches(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, None]:
    """Neighbouring frames are nearly copies, so they are held out a second at a time."""
    held_out = np.arange(len(x)) // 100 % 2 == 1
    return x[~held_out], x[held_out], None


def main(frames: Path | None = None, only: str | None = None) -> None:
    if only in (None, "clusters"):
        methods = {"genetic": ours(50, trainer="genetic"), "scikit-learn, n_init=10": theirs(50)}
        contest("50 round clusters", 50, methods, [fifty_clusters(seed) for seed in range(20)])
    if only in (None, "frames"):
        methods = {
            name: ours(32, trainer=name) for name in ("genetic", "gradient", "common-axes", "semi-tied")
        }
        methods |= {"em, full": ours(32, covariance="full"), "scikit-learn, n_init=10": theirs(32)}
        data = [alternate_stretches(Frames(frames).take(8000, 12, 20_000 * seed)) for seed in range(10)]
        contest(f"{Frames(frames)}: 4,000 x 12, 32 components", 32, methods, data)


if __name__ == "__main__":
    typer.run(main)
