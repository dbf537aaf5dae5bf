"""Comparing models on sequences of frames, with any scorer."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgmm import registry
from jaxgmm.boundary import Models, as_models, finite
from jaxgmm.core.columns import in_order, unnamed
from jaxgmm.core.model import GMM
from jaxgmm.data.frames import collected
from jaxgmm.data.rows import like, rows_for
from jaxgmm.data.validation import as_flag, as_members, check_model
from jaxgmm.protocols import Scorer, runs_eagerly
from jaxgmm.runtime.arrays import is_traced
from jaxgmm.runtime.dispatch import call, keeps_float64, to_host
from jaxgmm.runtime.routes import compiles_scoring


@keeps_float64
def score(
    models: Models,
    x: Any,
    scorer: str | Scorer = "likelihood",
    background: GMM | None = None,
    weights: Any = None,
    *,
    missing: bool = False,
) -> Array:
    """Score one sequence of frames against each of several models.

    The built-in scorers are:

    - ``"likelihood"``: the mean log-likelihood.
    - ``"vote"``: the fraction of the frames that each model wins.
    - ``"ratio"``: the log-likelihood ratio against ``background``.
    - ``"cohort"``: that ratio, normalised by the other models' scores (T-norm).
    - ``"cosine"``: the cosine similarity between a model's supervector and that of the frames, both taken as
      offsets from the means of ``background``.

    Concrete input is checked. The function is pure under ``jit``, ``vmap`` and ``grad``.

    Args:
        models: S models, as a list or a stack. A single model counts as a list of one.
        x: (N, D) frames, as an array or a DataFrame.
        scorer: a name, or an instance from :func:`scorer`.
        background: the universal background model (UBM), for the scorers that need one.
        weights: (N,) how much each frame counts; by default 1.
        missing: whether NaNs are missing values. The scorer must have an option of this name, as
            ``"likelihood"`` and ``"vote"`` do.

    Returns:
        (S,) scores. Higher is likelier.

    Example:
        >>> models = [jaxgmm.GMM([1.0], [[mean]], [[1.0]]) for mean in (0.0, 5.0)]
        >>> print(jaxgmm.score(models, [[0.0], [1.0], [2.0], [6.0]], "vote"))
        [0.75 0.25]
    """
    models, background = _comparable(models, background)
    x = collected(x)
    (scores,) = _score_each(models, [(x, weights, "x", "weights")], _chosen(scorer, missing), background)
    return like(models, scores, x)


@keeps_float64
def score_many(
    models: Models,
    arrays: Iterable[Any],
    scorer: str | Scorer = "likelihood",
    background: GMM | None = None,
    weights: Sequence[Any] | None = None,
    *,
    missing: bool = False,
) -> Array:
    """Score each of many sequences against each of several models, as :func:`score` does for one.

    Args:
        models: S models, as a list or a stack.
        arrays: C sequences of frames, each an (N, D) array or a DataFrame. Their lengths may differ.
        scorer: a name, or an instance from :func:`scorer`.
        background: the universal background model (UBM), for the scorers that need one.
        weights: an entry for each sequence: its (N,) frame weights, or None.
        missing: whether NaNs are missing values. The scorer must have an option of this name.

    Returns:
        (C, S) scores. Higher is likelier.

    Example:
        >>> models = [jaxgmm.GMM([1.0], [[mean]], [[1.0]]) for mean in (0.0, 5.0)]
        >>> clips = [np.array([[4.0], [6.0]]), np.array([[0.0], [1.0], [-1.0]])]
        >>> jaxgmm.score_many(models, clips).argmax(1).tolist()
        [1, 0]
    """
    models, background = _comparable(models, background)
    members = [(collected(x), *rest) for x, *rest in as_members(arrays, weights)]
    scores = _score_each(models, members, _chosen(scorer, missing), background)
    if is_traced(scores):
        return jnp.stack(scores)
    table = np.array(to_host(scores), models.dtype).reshape(len(scores), len(models.weights))
    return like(models, table, members[0][0] if members else None)


def _chosen(scorer: str | Scorer, missing: bool) -> Scorer:
    """A scorer can take missing values if it has an option ``missing``."""
    chosen: Any = registry.scorer(scorer)
    if as_flag(missing, "missing") and not hasattr(chosen, "missing"):
        raise ValueError(
            f"missing=True needs a scorer like likelihood; {type(chosen).__name__} has no such option"
        )
    return replace(chosen, missing=True) if missing else chosen


def _score_each(models: GMM, members: list[Any], scorer: Scorer, background: GMM | None) -> list[Any]:
    missing, shared = getattr(scorer, "missing", None), (unnamed(models), background)
    clips = [
        rows_for(models, x, weights, (name, weights_name), missing=missing)
        for x, weights, name, weights_name in members
    ]
    held = is_traced(shared) or any(isinstance(clip.x, Array) for clip in clips)
    size = sum(len(clip.x) for clip in clips), len(clips)
    if compiles := held or not runs_eagerly(scorer) or compiles_scoring(models, *size):
        ready = (clip.for_jax(models.dtype, growth=2) for clip in clips)
    else:
        shared, ready = to_host(shared), (clip.for_numpy(models.dtype) for clip in clips)
    # Compiled calls return at once, so each sequence is padded while the one before is scored.
    scores = [call(_score, compiles, *shared, *rows, scorer=scorer) for rows in ready]
    return [finite(own, models, member[2]) for own, member in zip(scores, members, strict=True)]


def _comparable(models: Models, background: GMM | None) -> tuple[GMM, GMM | None]:
    stacked = as_models([models] if isinstance(models, GMM) and not models.is_stack else models)
    check_model(stacked, "models")
    if background is None:
        return stacked, None
    check_model(background, "background", single=True)
    if background.num_dimensions != stacked.num_dimensions:
        raise ValueError(
            f"background has {background.num_dimensions} columns; the models have {stacked.num_dimensions}"
        )
    columns = stacked.columns or background.columns
    return stacked.replace(columns=columns), unnamed(in_order(background, columns, "background"))


def _score(models: GMM, background: GMM | None, x: Array, weights: Array, scorer: Scorer) -> Array:
    scores = scorer.score(models, x, weights, background)
    if scores.shape != models.weights.shape[:1]:
        raise ValueError(
            f"{type(scorer).__name__}.score must return one score a model; got shape {scores.shape}"
        )
    return scores.astype(models.dtype)
