"""The contract that trainers, scorers and embedders must keep, as functions to call from any test.

Each raises ``AssertionError`` with the part of the contract that was broken.
"""

import copy
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import chex
import jax
import numpy as np

import jaxgmm
from jaxgmm.protocols import runs_eagerly
from jaxgmm.speakers import embedders
from jaxgmm.speakers.audio import RATE

K, COLUMNS, ROWS, STEPS = 3, 3, 120, 4
CLOSE = {"rtol": 2e-3, "atol": 2e-3}


@contextmanager
def _clause(plugin: object, promise: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{type(plugin).__name__} must {promise}: {error}") from error


def _rows(seed: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    centres = 3 * np.eye(K, COLUMNS)[np.resize([0, 0, 0, 1, 1, 2], ROWS)]  # unequal, so that nothing ties
    return (centres + random.normal(size=(ROWS, COLUMNS)) @ np.triu(np.full((COLUMNS,) * 2, 0.6))).astype(
        np.float32
    )


def _with_junk(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows followed by wild ones that have no weight."""
    return np.concatenate([x, 50 * x[:40] + 100]), (np.arange(len(x) + 40) < len(x)).astype(np.float32)


def _repeats() -> np.ndarray:
    return 1 + 2 * (np.arange(ROWS) % 6 < 2)


def check_trainer(trainer: str | jaxgmm.Trainer, covariance: str = "diag") -> None:
    """Check that a trainer keeps the contract, by short fits to a small synthetic data set.

    The trainer must:

    - give a finite model at every step, and the same result for the same key;
    - compile nothing more for an equal instance and new rows;
    - ignore rows of zero weight, and treat whole-number weights as repeats, unless it takes minibatches;
    - run under ``jit``, and give the same result under ``vmap``;
    - if it sets ``eager``, give the same result on NumPy arrays without compiling.

    Several programs are compiled, so a check may take some seconds.

    Args:
        trainer: a name, or an instance.
        covariance: the family of the starting models.

    Raises:
        AssertionError: naming the first clause that the trainer breaks.

    Example:
        >>> from jaxgmm.testing import check_trainer
        >>> class Unfinished(jaxgmm.Trainer):
        ...     pass
        >>> check_trainer(Unfinished())  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: Unfinished must give a finite model at every step: ...
    """
    trainer, x = jaxgmm.trainer(trainer), _rows(0)
    start = jaxgmm.start(0, x, K, covariance=covariance)
    # Each initial model is moved its own way, so that no choice among them hangs on rounding.
    moves = np.random.default_rng(0).normal(size=(trainer.num_starts, K, COLUMNS)).astype(np.float32)
    starts = jaxgmm.stack([start.replace(means=start.means + move) for move in moves])
    options: dict[str, Any] = {"start": starts, "max_steps": STEPS, "tolerance": 0, "floor": 1e-4}

    def fit(x: np.ndarray, weights: np.ndarray | None = None, compiled: bool = True) -> jaxgmm.FitResult:
        return jaxgmm.fit(x, K, trainer=copy.copy(trainer), weights=weights, compiled=compiled, **options)

    def run(x: Any) -> Any:
        return jaxgmm.run(0, trainer, starts, x, max_steps=STEPS, tolerance=0, floor=1e-4)

    with _clause(trainer, "give a finite model at every step"):
        result = fit(x)
        chex.assert_tree_all_finite((result.model, result.history))
        chex.assert_shape(result.history, (STEPS,))
    with _clause(trainer, "give the same result for the same key"):
        chex.assert_trees_all_equal(fit(x), result)
    with _clause(trainer, "compile nothing for an equal instance and new rows"), jax.no_tracing(True):
        fit(_rows(1)[:100])
    with _clause(trainer, "ignore rows that have no weight"):
        chex.assert_trees_all_close(fit(*_with_junk(x)).history, result.history, **CLOSE)
    if trainer.batch_rows is None or trainer.batch_rows >= _repeats().sum():  # or else the batches differ
        with _clause(trainer, "treat whole-number weights as repeats"):
            chex.assert_trees_all_close(
                fit(x, _repeats()).history, fit(x.repeat(_repeats(), 0)).history, **CLOSE
            )
    if runs_eagerly(trainer):
        with _clause(
            trainer, "give the same result on NumPy arrays, compiling nothing, as eager = True promises"
        ):
            with jax.no_tracing(True):
                eager = fit(x, compiled=False)
            chex.assert_trees_all_close((eager.history, eager.model), (result.history, result.model), **CLOSE)
    with _clause(trainer, "run under jit"):
        compiled = jax.jit(run)
        alone = [compiled(rows).history for rows in (x, _rows(1))]
        chex.assert_tree_all_finite(alone)
    with _clause(trainer, "give the same result under vmap"):
        together = jax.jit(jax.vmap(run))(np.stack([x, _rows(1)])).history
        chex.assert_trees_all_close(together, np.stack(alone), **CLOSE)


def check_scorer(scorer: str | jaxgmm.Scorer) -> None:
    """Check that a scorer keeps the contract, on four models adapted from a synthetic background model.

    The scorer must:

    - give a finite score for each model, and the same scores again;
    - compile nothing more for an equal instance and new rows;
    - ignore rows of zero weight, and treat whole-number weights as repeats;
    - score highest the model that the frames came from;
    - give the same scores under ``jit`` and ``vmap``.

    Args:
        scorer: a name, or an instance.

    Raises:
        AssertionError: naming the first clause that the scorer breaks.

    Example:
        >>> from jaxgmm.testing import check_scorer
        >>> check_scorer("likelihood")
    """
    scorer = jaxgmm.scorer(scorer)
    background = jaxgmm.fit(_rows(0), K).model
    models = jaxgmm.stack([jaxgmm.adapt(background, _rows(seed) + 2 * (seed - 2)) for seed in range(1, 5)])
    x, other = _rows(5), _rows(6)

    def score(x: Any, weights: Any = None) -> Any:
        return jaxgmm.score(models, x, copy.copy(scorer), background, weights)

    with _clause(scorer, "give a finite score for each model"):
        scores = score(x)
        chex.assert_tree_all_finite(scores)
    with _clause(scorer, "give the same scores again"):
        chex.assert_trees_all_equal(score(x), scores)
    with _clause(scorer, "compile nothing for an equal instance and new rows"), jax.no_tracing(True):
        score(other[:100])
    with _clause(scorer, "ignore rows that have no weight"):
        chex.assert_trees_all_close(score(*_with_junk(x)), scores, **CLOSE)
    with _clause(scorer, "treat whole-number weights as repeats"):
        chex.assert_trees_all_close(score(x, _repeats()), score(x.repeat(_repeats(), 0)), **CLOSE)
    with _clause(scorer, "score highest the model that the frames came from"):
        chex.assert_equal(int(np.argmax(scores)), 1)
    with _clause(scorer, "give the same scores under jit"):
        chex.assert_trees_all_close(jax.jit(score)(x), scores, **CLOSE)
    with _clause(scorer, "give the same scores under vmap"):
        chex.assert_trees_all_close(
            jax.vmap(score)(np.stack([x, other])), np.stack([scores, score(other)]), **CLOSE
        )


def _buzz(seconds: float, pitch: float) -> np.ndarray:
    """A stand-in for speech, as an embedder is given it: harmonics that swell four times a second."""
    times = np.arange(round(seconds * RATE)) / RATE
    noise = np.random.default_rng(0).normal(0, 0.01, len(times))
    samples = (times * pitch % 1 - 0.5) * np.sin(4 * np.pi * times) ** 2 + noise
    return (embedders.LEVEL * samples / samples.std()).astype(np.float32)


def check_embedder(embedder: str | embedders.Embedder) -> None:
    """Check that an embedder keeps the contract, on synthetic sounds.

    The embedder must:

    - give a finite vector that is not zero, of one length for any duration from 0.1 to 30 s;
    - leave its samples unchanged;
    - give the same vector again, whatever it embedded in between, and from several threads at once;
    - give different directions for different voices.

    Args:
        embedder: a name, or an instance.

    Raises:
        AssertionError: naming the first clause that the embedder breaks.

    Example:
        >>> from jaxgmm.testing import check_embedder
        >>> class Loudness(jaxgmm.speakers.Embedder):
        ...     def embed(self, samples):
        ...         return [samples.std()]
        >>> check_embedder(Loudness())  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        AssertionError: Loudness must give different directions for different voices: ...
    """
    plugin = embedders.embedder(embedder)
    sounds = [_buzz(3, 110), _buzz(3, 230), _buzz(0.1, 150), _buzz(30, 180)]
    given = [sound.copy() for sound in sounds]

    def direction(samples: np.ndarray) -> np.ndarray:
        return embedders.unit_embedding(plugin, samples)

    with _clause(plugin, "give a finite vector of one length for any duration"):
        vectors = np.stack([direction(sound) for sound in given])
    with _clause(plugin, "leave its samples unchanged"):
        chex.assert_trees_all_equal(given, sounds)
    with _clause(plugin, "give the same vector again"):
        chex.assert_trees_all_close(direction(sounds[0]), vectors[0], **CLOSE)
    with _clause(plugin, "give the same vectors from several threads"), ThreadPoolExecutor(4) as pool:
        together = np.stack(list(pool.map(direction, sounds * 2)))
        chex.assert_trees_all_close(together, np.vstack([vectors, vectors]), **CLOSE)
    with _clause(plugin, "give different directions for different voices"):
        chex.assert_scalar_positive(float(np.linalg.norm(vectors[0] - vectors[1])) - CLOSE["atol"])
