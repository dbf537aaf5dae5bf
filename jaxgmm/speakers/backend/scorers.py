"""The choice of a scorer, as files hold it."""

from dataclasses import dataclass, fields
from typing import Any

import jaxgmm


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

    @property
    def takes_frames(self) -> bool:
        return not isinstance(self.create(), jaxgmm.LinearScorer)

    def create(self) -> jaxgmm.Scorer:
        # JSON turns tuples into lists, which are not hashable.
        options = {key: tuple(v) if isinstance(v, list) else v for key, v in self.options.items()}
        return jaxgmm.scorer(self.name, **options)


DEFAULT_SCORER = ScorerChoice("cosine", {})
