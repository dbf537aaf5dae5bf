"""Comparing models on sequences of frames, with any scorer."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgmm import registry
from jaxgmm.core.columns import in_order, unnamed
from jaxgmm.core.model import GMM
from jaxgmm.core.precision import is_traced, keeps_float64
from jaxgmm.fitting.checked import Models, as_models, finite, prepared
from jaxgmm.fitting.inputs import as_members, check_model
from jaxgmm.protocols import Scorer


@keeps_float64
def score(
    models: Models,
    x: Any,
    scorer: str | Scorer = "likelihood",
    background: GMM | None = None,
    weights: Any = None,
) -> Array:
    """(S,) a score for each model, in a list or a stack, on one sequence of frames. Higher is likelier."""
    models, background = _comparable(models, background)
    return finite(
        _score(registry.scorer(scorer), unnamed(models), *prepared(models, x, weights)[:2], background),
        models,
    )


@keeps_float64
def score_many(
    models: Models,
    arrays: Iterable[Any],
    scorer: str | Scorer = "likelihood",
    background: GMM | None = None,
    weights: Sequence[Any] | None = None,
) -> Array:
    """(C, S) ``score`` for each of many sequences, of any lengths. ``weights`` has an entry for each."""
    models, background = _comparable(models, background)
    scorer, members = registry.scorer(scorer), as_members(arrays, weights)
    # Calls return at once, so each sequence is checked and padded while the one before is scored.
    scores = [
        _score(
            scorer, unnamed(models), *prepared(models, x, own, (name, weights_name), growth=2)[:2], background
        )
        for x, own, name, weights_name in members
    ]
    if is_traced(scores):
        return jnp.stack(scores)
    rows = [finite(np.asarray(row), models, member[2]) for row, member in zip(scores, members, strict=True)]
    return jax.device_put(np.array(rows, models.dtype).reshape(len(rows), len(models.weights)))


def _comparable(models: Models, background: GMM | None) -> tuple[GMM, GMM | None]:
    models = as_models([models] if isinstance(models, GMM) and not models.is_stack else models)
    if background is not None:
        check_model(background, "background", single=True)
        if background.num_dimensions != models.num_dimensions:
            raise ValueError(
                f"background has {background.num_dimensions} columns; the models have {models.num_dimensions}"
            )
        models = in_order(models, models.columns or background.columns, "models")
        background = unnamed(in_order(background, models.columns, "background"))
    return models, background


@partial(jax.jit, static_argnames="scorer")
def _score(scorer: Scorer, models: GMM, x: Array, weights: Array, background: GMM | None) -> Array:
    scores = scorer.score(models, x, weights, background)
    if scores.shape != models.weights.shape[:1]:
        raise ValueError(
            f"{type(scorer).__name__}.score must return one score a model; got shape {scores.shape}"
        )
    return scores
