"""Scoring summarised speech against enrolled speakers, with any scorer."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxgmm
from jaxgmm import GMM, backend
from jaxgmm.speakers.model.background import Band

TAG_SPACING = 50.0  # in deviations
WORTH_COMPILING = 2**24  # numbers in the models, times the clips that they score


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
    """Speakers' adapted means, each (V, K, D)."""

    def __init__(self, band: Band, scorer: jaxgmm.Scorer, means: np.ndarray | Sequence[np.ndarray]) -> None:
        self.band, self.scorer, self._means = band, scorer, np.stack(list(means), axis=1)

    @cached_property
    def _on_device(self) -> Array:
        return jax.device_put(self._means)

    @cached_property
    def _views(self) -> list[tuple[GMM, GMM]]:
        return [_models(*view) for view in zip(self.band.views, self._means, strict=True)]

    def scores(self, sums: np.ndarray, clips: int = 1) -> np.ndarray:
        """``clips`` is how many the job scores in all."""
        frames, weights = self.band.summary(sums.astype(np.float32))
        if clips * self._means.size > WORTH_COMPILING and not backend.is_forked():
            found = _all_views(self.band.mixtures, self._on_device, frames, weights, scorer=self.scorer)
        else:
            found = [
                _one_view(self.scorer, *models, *clip)
                for models, *clip in zip(self._views, frames, weights, strict=True)
            ]
        if not np.isfinite(scores := np.asarray(found)).all():
            raise ValueError(f"{type(self.scorer).__name__}.score must return one finite score a model")
        # A soft maximum over the views: a new microphone spoils some of them much more than others.
        return np.logaddexp.reduce(scores) - np.log(len(scores), dtype=np.float32)


DEFAULT_SCORER = ScorerChoice("cohort", {"top": 1, "few": 3, "many": 50})


def _models(background: GMM, means: Any) -> tuple[GMM, GMM]:
    """One view's speakers and background, with their components tagged."""
    xp = background.xp
    variances = xp.concatenate([background.variances, xp.ones_like(background.variances[:, :1])], axis=1)
    background = background.replace(means=_tagged(background.means), variances=variances)
    copies = jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (len(means), *leaf.shape)), background)
    return copies.replace(means=_tagged(means)), background


def _one_view(scorer: jaxgmm.Scorer, speakers: GMM, background: GMM, frames: Any, weights: Any) -> Any:
    # One threshold must serve every clip, so a plain likelihood is measured from the background's own.
    own, baseline = (
        jaxgmm.score(models, _tagged(frames), scorer, background, weights)
        for models in (speakers, background[None])
    )
    return own - baseline


@backend.compiled("scorer")
def _all_views(mixtures: GMM, means: Any, frames: Any, weights: Any, scorer: jaxgmm.Scorer) -> Any:
    return jax.vmap(lambda mixture, own, *clip: _one_view(scorer, *_models(mixture, own), *clip))(
        mixtures, means, frames, weights
    )


def _tagged(rows: Array) -> Array:
    """(..., K, D + 1) with each component's number as a last coordinate.

    That holds each summary frame to the component that it summarises, whatever the scorer. Left free, those
    of little-used components stray to others, and errors rise.
    """
    xp = backend.namespace(rows)
    tags = TAG_SPACING * xp.arange(rows.shape[-2], dtype=rows.dtype)[:, None]
    return xp.concatenate([rows, xp.broadcast_to(tags, (*rows.shape[:-1], 1))], axis=-1)
