"""The classic recipe: Yuo and Wang's front end, and a separate mixture for each speaker."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import count, islice, product
from pathlib import Path

import numpy as np

import jaxgmm
from jaxgmm.display import Progress
from jaxgmm.speakers.audio import BadRecording, Samples
from jaxgmm.speakers.audio.corpus import Corpus, Item, Speakers, is_features
from jaxgmm.speakers.backend.speech import LEAST_SECONDS
from jaxgmm.speakers.evaluation.experiments import (
    Clips,
    Grid,
    beginnings,
    clip_names,
    pieces,
    too_short,
    truth_of,
)
from jaxgmm.speakers.evaluation.metrics import Evaluation
from jaxgmm.speakers.features import classic
from jaxgmm.speakers.work import require_each

USUAL_FRAME_RATE = 100.0
# Speakers have few frames for each component, and a collapsed one would decide tests on its own.
RELATIVE_FLOOR = 0.01
LEAST_FRAMES = 1 + (round(LEAST_SECONDS * classic.RATE) - classic.WINDOW) // classic.HOP


def evaluate_classic(
    corpus: Corpus, grid: Grid, false_accept: float, progress: Progress
) -> Iterator[Evaluation]:
    skipped: list[BadRecording] = []
    (train, test, strangers), rate = load_frames(corpus, progress, skipped.append)
    names = list(train)
    tests = {seconds: pieces(test, seconds, rate) for seconds in grid.test_seconds}
    truths = {seconds: truth_of(clips, names, seconds) for seconds, clips in tests.items()}
    amounts = {
        seconds: _joined(beginnings(train, seconds, rate), max(grid.components))
        for seconds in grid.train_seconds
    }
    world = cache(lambda amount: jaxgmm.fit(np.concatenate(amounts[amount]), 1).model)
    for amount, k, trainer in product(amounts, grid.components, grid.trainers):
        fits = _fit_all(amounts[amount], k, trainer, grid, progress)
        models = jaxgmm.stack([fit.model for fit in fits])
        for seconds, clips in tests.items():
            impostors = pieces(strangers, seconds, rate)
            frames = [clip for part in (clips, impostors) for own in part.values() for clip in own]
            every_score = np.asarray(jaxgmm.score_many(models, frames, grid.scorer or "likelihood"))
            scores, stranger_scores = np.split(every_score, [len(truths[seconds])])
            named = strangers_named = None
            if len(stranger_scores):
                likelihoods = jaxgmm.score_many(models, frames, "likelihood") if grid.scorer else every_score
                # One Gaussian for all the speakers is the denominator of a likelihood ratio.
                of_world = np.asarray(jaxgmm.score_many(world(amount)[None], frames, "likelihood"))
                ratios = np.max(likelihoods - of_world, 1)
                named, strangers_named = _named(ratios, len(scores), false_accept)
            yield Evaluation(
                recipe="classic",
                trainer=trainer,
                components=k,
                train_seconds=amount,
                test_seconds=seconds,
                names=names,
                truth=truths[seconds],
                scores=scores,
                train_log_likelihood=float(np.mean([float(fit.log_likelihood) for fit in fits])),
                named=named,
                strangers_named=strangers_named,
                histories=[np.asarray(fit.history) for fit in fits],
                skipped=skipped,
                clips=clip_names(clips if seconds else _kept("test", corpus.test, skipped)),
                stranger_clips=clip_names(
                    impostors if seconds else _kept("strangers", corpus.strangers, skipped)
                ),
                stranger_scores=stranger_scores,
            )


def _named(ratios: np.ndarray, targets: int, false_accept: float) -> list[np.ndarray]:
    """Which target clips, and which of the impostors' after them, pass a threshold set on those impostors."""
    descending = np.sort(ratios[targets:])[::-1]
    return np.split(ratios > descending[int(false_accept * len(descending))], [targets])


def _kept(part: str, speakers: Speakers, skipped: list[BadRecording]) -> Speakers:
    left_out = {error.name for error in skipped}
    return {
        name: [item for index, item in enumerate(own) if _name(part, name, index, item) not in left_out]
        for name, own in speakers.items()
    }


def _joined(speakers: Clips, components: int) -> list[np.ndarray]:
    for name, clips in speakers.items():
        if (frames := sum(map(len, clips))) < components:
            raise ValueError(
                f"speaker {name} has {frames} training frames, too few for {components} components"
            )
    return [np.concatenate(clips) for clips in speakers.values()]


def variance_floor(speakers: list[np.ndarray]) -> np.ndarray | None:
    floor = RELATIVE_FLOOR * np.mean([frames.var(0, dtype=np.float64) for frames in speakers], axis=0)
    return floor if floor.all() else None


def _fit_all(
    speakers: list[np.ndarray], k: int, trainer: str, grid: Grid, progress: Progress
) -> list[jaxgmm.FitResult]:
    task, finished = f"Training {trainer}, {k} components", count(1)
    progress(task, 0, len(speakers))
    return jaxgmm.fit_many(
        speakers,
        k,
        trainer=grid.trainers[trainer],
        start=grid.start,
        floor=variance_floor(speakers),
        key=grid.seed,
        progress=lambda _: progress(task, next(finished), len(speakers)),
    )


def load_frames(
    corpus: Corpus, progress: Progress, skip: Callable[[BadRecording], None] = lambda error: None
) -> tuple[list[Clips], float]:
    """The frames of each part of the corpus, and how many make a second. ``skip`` hears of each left out."""
    parts = {"train": corpus.train, "test": corpus.test, "strangers": corpus.strangers}
    items = [
        (_name(part, name, index, item), item)
        for part, speakers in parts.items()
        for name, own in speakers.items()
        for index, item in enumerate(own)
    ]
    kinds = {is_features(item): name for name, item in items}
    if len(kinds) > 1:
        raise ValueError(
            f"the corpus mixes features ({kinds[True]}) with audio ({kinds[False]}); keep one kind"
        )
    arrays = require_each(lambda entry: _frames(*entry), items, "Reading", progress)
    least = 1 if True in kinds else LEAST_FRAMES
    for (name, _), frames in zip(items, arrays, strict=True):
        if frames.shape[1] != arrays[0].shape[1]:
            raise BadRecording(
                name, f"has {frames.shape[1]} columns, but {items[0][0]} has {arrays[0].shape[1]}"
            )
        if len(frames) < least:
            skip(too_short(name, classic.seconds_in(len(frames))))
    remaining = iter(arrays)
    clips: list[Clips] = [
        {name: [x for x in islice(remaining, len(own)) if len(x) >= least] for name, own in speakers.items()}
        for speakers in parts.values()
    ]
    return clips, (corpus.frame_rate or USUAL_FRAME_RATE) if True in kinds else classic.FRAME_RATE


def _name(part: str, speaker: str, index: int, item: Item) -> str:
    return f"{part}[{speaker!r}][{index}]" if isinstance(item, np.ndarray | Samples) else str(item)


def _frames(name: str, item: Item) -> np.ndarray:
    if isinstance(item, Samples) or (isinstance(item, Path) and not is_features(item)):
        return classic.frames_of(item)
    try:
        # Mapping the file never unpickles, and checks the header's shape before allocating for it.
        frames = item if isinstance(item, np.ndarray) else np.array(np.lib.format.open_memmap(item, "r"))
    except (OSError, ValueError, EOFError) as error:
        raise BadRecording(name, f"is not a readable .npy array of numbers ({error})") from None
    if frames.ndim != 2 or not frames.size or frames.dtype.kind not in "fiu":
        raise BadRecording(
            name, f"must be numbers of shape (frames, dimensions); got {frames.dtype} {frames.shape}"
        )
    if len(bad := np.flatnonzero(~np.isfinite(frames).all(1))):
        raise BadRecording(name, f"row {bad[0]} is NaN or infinite")
    return frames
