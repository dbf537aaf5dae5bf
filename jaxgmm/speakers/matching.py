"""Scoring summarised speech against enrolled speakers, with any scorer."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxgmm
from jaxgmm import GMM
from jaxgmm.speakers.background import Band

TAG_SPACING = 50.0  # in deviations


@dataclass(frozen=True)
class ScorerChoice:
    """A scorer as a file can hold it. Defaults are spelt out, so that a later release scores the same."""

    name: str
    options: dict[str, Any]

    @classmethod
    def of(cls, scorer: "str | jaxgmm.Scorer | ScorerChoice") -> "ScorerChoice":
        if isinstance(scorer, ScorerChoice):
            return scorer
        instance = jaxgmm.scorer(scorer)
        for name, entry in jaxgmm.plugins().scorers.items():
            if entry.factory is type(instance):
                return cls(name, {f.name: getattr(instance, f.name) for f in fields(instance) if f.init})
        if isinstance(scorer, str):
            return cls(scorer, {})
        raise ValueError(f"a roster saves its scorer by name: register {type(scorer).__name__} first")

    def create(self) -> jaxgmm.Scorer:
        # JSON turns tuples into lists, which are not hashable.
        options = {key: tuple(v) if isinstance(v, list) else v for key, v in self.options.items()}
        return jaxgmm.scorer(self.name, **options)


class Matcher:
    """Speakers' adapted means, (S, V, K, D), held on the device."""

    def __init__(self, band: Band, scorer: jaxgmm.Scorer, means: np.ndarray | Sequence[np.ndarray]) -> None:
        self.band, self.scorer = band, scorer
        self._means = jax.device_put(np.stack(list(means), axis=1))

    def scores(self, sums: np.ndarray) -> np.ndarray:
        frames, weights = self.band.summary(sums.astype(np.float32))
        scores = np.asarray(_scores(self.scorer, self.band.mixtures, self._means, frames, weights))
        if scores.shape != self._means.shape[:2] or not np.isfinite(scores).all():
            raise ValueError(f"{type(self.scorer).__name__}.score must return one finite score a model")
        # A soft maximum over the views: a new microphone spoils some of them much more than others.
        return np.logaddexp.reduce(scores) - np.log(len(scores), dtype=np.float32)


DEFAULT_SCORER = ScorerChoice("cohort", {"top": 1, "few": 3, "many": 50})


@partial(jax.jit, static_argnames="scorer")
def _scores(scorer: jaxgmm.Scorer, mixtures: GMM, means: Array, frames: Array, weights: Array) -> Array:
    def score_view(background: GMM, means: Array, frames: Array, weights: Array) -> Array:
        variances = jnp.pad(background.variances, ((0, 0), (0, 1)), constant_values=1)
        background = background.replace(means=_tagged(background.means), variances=variances)
        copies = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(means), *leaf.shape)), background)
        clip = _tagged(frames), weights, background
        # One threshold must serve every clip, so a plain likelihood is measured from the background's own.
        return scorer.score(copies.replace(means=_tagged(means)), *clip) - scorer.score(
            background[None], *clip
        )

    return jax.vmap(score_view)(mixtures, means, frames, weights)


def _tagged(rows: Array) -> Array:
    """(..., K, D + 1) with each component's number as a last coordinate.

    That holds each summary frame to the component that it summarises, whatever the scorer. Left free, those
    of little-used components stray to others, and errors rise.
    """
    tags = TAG_SPACING * jnp.arange(rows.shape[-2], dtype=rows.dtype)[:, None]
    return jnp.concatenate([rows, jnp.broadcast_to(tags, (*rows.shape[:-1], 1))], axis=-1)
