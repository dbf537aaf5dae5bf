"""What both recipes share: the configurations to try, which clips count, and cutting speech to length."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path

import numpy as np

import jaxgmm
from jaxgmm.speakers.audio import BadRecording
from jaxgmm.speakers.backend.speech import LEAST_SECONDS

Clips = Mapping[str, Sequence[np.ndarray]]


@dataclass(frozen=True)
class Grid:
    """Every combination of trainer, size and lengths is one configuration. None means all the speech."""

    trainers: Mapping[str, jaxgmm.Trainer]
    components: Sequence[int]
    train_seconds: Sequence[float | None]
    test_seconds: Sequence[float | None]
    scorer: jaxgmm.Scorer | None
    start: str
    seed: int

    def __post_init__(self) -> None:
        for seconds in (*self.train_seconds, *self.test_seconds):
            if seconds is not None and not 0 < seconds < math.inf:
                raise ValueError(f"a length in seconds must be positive; got {seconds}")
        if any(k < 1 for k in self.components):
            raise ValueError(f"components must be at least 1; got {min(self.components)}")


def label(trainer: str | jaxgmm.Trainer) -> str:
    """A trainer as the command line spells it."""
    if isinstance(trainer, str):
        return trainer
    names = (name for name, entry in jaxgmm.plugins().trainers.items() if entry.factory is type(trainer))
    changed = [
        f.name for f in fields(trainer) if f.default is MISSING or getattr(trainer, f.name) != f.default
    ]
    options = ",".join(f"{name}={getattr(trainer, name)}" for name in changed)
    return next(names, type(trainer).__name__) + (f":{options}" if options else "")


def too_short(name: str, seconds: float) -> BadRecording:
    """Why a recording is left out, by either recipe. It says nothing of how well they tell voices apart."""
    return BadRecording(name, f"has {seconds:.2f} s of sound, and at least {LEAST_SECONDS:g} s is needed")


def beginnings(speakers: Clips, seconds: float | None, rate: float) -> dict[str, list[np.ndarray]]:
    """Each speaker's recordings in order, until they last ``seconds`` in all."""
    kept: dict[str, list[np.ndarray]] = {name: [] for name in speakers}
    for name, clips in speakers.items():
        left = sum(map(len, clips)) if seconds is None else max(1, round(seconds * rate))
        for clip in clips:
            if left > 0:
                kept[name].append(clip[:left])
                left -= len(clip)
    return kept


def pieces(speakers: Clips, seconds: float | None, rate: float) -> dict[str, list[np.ndarray]]:
    """Each speaker's recordings, joined and cut into tests of ``seconds``. A shorter remainder is dropped."""
    if seconds is None:
        return {name: list(clips) for name, clips in speakers.items()}
    length = max(1, round(seconds * rate))
    joined = {name: np.concatenate(clips) for name, clips in speakers.items() if clips}
    return {
        name: [x[end - length : end] for end in range(length, len(x) + 1, length)]
        for name, x in joined.items()
    }


def clip_names(speakers: Mapping[str, Sequence[object]]) -> list[tuple[str, str]]:
    """Each clip's speaker, and its file or else its place among that speaker's clips."""
    return [
        (name, str(clip) if isinstance(clip, Path) else f"{name}[{index}]")
        for name, own in speakers.items()
        for index, clip in enumerate(own)
    ]


def truth_of(tests: Mapping[str, Sequence[object]], names: list[str], seconds: float | None) -> np.ndarray:
    truth = np.array([names.index(name) for name, clips in tests.items() for _ in clips])
    if not len(truth) and seconds is None:
        raise ValueError(f"no test recording lasts {LEAST_SECONDS:g} s, the least that can be scored")
    if not len(truth):
        raise ValueError(f"no speaker has {seconds:g} s of test speech; choose a shorter test")
    return truth
