"""The choice of a plugin, as files hold it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import jaxgmm
from jaxgmm.registry import Entry
from jaxgmm.speakers.embedders import Embedder, embedder


@dataclass(frozen=True)
class _Choice:
    """A name and options. Defaults are spelt out, so that a later release scores the same."""

    name: str
    options: dict[str, Any]

    def __post_init__(self) -> None:
        try:
            json.dumps(self.options)
        except TypeError as error:
            raise ValueError(
                f"files save the options of {self.name!r}, so they must be numbers or text: {error}"
            ) from None

    @classmethod
    def _naming(cls, given: Any, instance: Any, entries: Mapping[str, Entry]) -> Self:
        for name, entry in entries.items():
            if entry.factory is type(instance):
                return cls(name, {f.name: getattr(instance, f.name) for f in fields(instance) if f.init})
        if isinstance(given, str):
            return cls(given, {})
        raise ValueError(f"files save a plugin by its name: register {type(instance).__name__} first")

    @property
    def _arguments(self) -> dict[str, Any]:
        # JSON turns tuples into lists, which are not hashable.
        return {key: tuple(v) if isinstance(v, list) else v for key, v in self.options.items()}


class ScorerChoice(_Choice):
    @classmethod
    def of(cls, scorer: str | jaxgmm.Scorer) -> "ScorerChoice":
        return cls._naming(scorer, jaxgmm.scorer(scorer), jaxgmm.plugins().scorers)

    @property
    def takes_frames(self) -> bool:
        return not isinstance(self.create(), jaxgmm.LinearScorer)

    def create(self) -> jaxgmm.Scorer:
        return jaxgmm.scorer(self.name, **self._arguments)


class EmbedderChoice(_Choice):
    @classmethod
    def of(cls, given: str | Embedder) -> "EmbedderChoice":
        return cls._naming(given, embedder(given), jaxgmm.plugins().embedders)

    def create(self) -> Embedder:
        if problem := not_installed(self.name):
            raise ValueError("; ".join([problem, *jaxgmm.plugins().problems]))
        return embedder(self.name, **self._arguments)


def not_installed(name: str) -> str | None:
    """What to tell someone whose file needs this embedder, if they lack it."""
    if name in jaxgmm.plugins().embedders:
        return None
    return (
        f"the embedder {name!r} is not installed, and this roster or background was made with it; "
        "people can be listed and removed, but install its plugin to enrol, identify or diarize"
    )


DEFAULT_SCORER = ScorerChoice("cosine", {})
