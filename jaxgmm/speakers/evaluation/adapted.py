"""The adapted recipe, measured by enrolling a roster and identifying with it."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from jaxgmm.display import Progress
from jaxgmm.speakers import audio
from jaxgmm.speakers.answers import Identification
from jaxgmm.speakers.audio import RATE, BadRecording, Unreadable
from jaxgmm.speakers.audio.corpus import Corpus, Speakers
from jaxgmm.speakers.backend.background import Background, background_for
from jaxgmm.speakers.backend.speech import LEAST_SECONDS
from jaxgmm.speakers.backend.training import train_background
from jaxgmm.speakers.evaluation.experiments import Grid, beginnings, clip_names, pieces, too_short, truth_of
from jaxgmm.speakers.evaluation.metrics import Evaluation
from jaxgmm.speakers.roster import Roster
from jaxgmm.speakers.work import BadRecordings, require_each


def evaluate_adapted(
    corpus: Corpus, grid: Grid, background: Any, embedder: Any, false_accept: float, progress: Progress
) -> Iterator[Evaluation]:
    corpus, short = _long_enough(corpus, progress)
    for (trainer, model), amount in product(
        _backgrounds(corpus, grid, background, embedder, progress), grid.train_seconds
    ):
        roster = Roster(model, grid.scorer)
        speechless = _enroll(roster, _cut(corpus.train, beginnings, amount, progress), progress)
        for seconds in grid.test_seconds:
            tests = _cut(corpus.test, pieces, seconds, progress)
            truth = truth_of(tests, roster.names, seconds)
            answers = _identify(roster, tests, false_accept, progress)
            others = _cut(corpus.strangers, pieces, seconds, progress)
            strangers = _identify(roster, others, false_accept, progress)
            yield Evaluation(
                recipe="adapted",
                trainer=f"{trainer}+{roster.embedder}" if roster.embedder else trainer,
                components=model.telephone.ubm.mixtures.num_components,
                train_seconds=amount,
                test_seconds=seconds,
                names=roster.names,
                truth=truth,
                scores=_scores(answers, roster.names),
                named=np.array([found.speaker is not None for found in answers]),
                strangers_named=np.array([found.speaker is not None for found in strangers]),
                skipped=short + speechless,
                clips=clip_names(tests),
                stranger_clips=clip_names(others),
                stranger_scores=_scores(strangers, roster.names),
            )


def _scores(answers: list[Identification], names: list[str]) -> np.ndarray:
    return np.reshape(
        [[found.scores.get(name, -np.inf) for name in names] for found in answers], (-1, len(names))
    )


def _long_enough(corpus: Corpus, progress: Progress) -> tuple[Corpus, list[BadRecording]]:
    """The corpus without the recordings that are too short, and those.

    A longer test in which no speech is found stays, as an error: missing speech is the system's failure.
    """
    parts = (corpus.train, corpus.test, corpus.strangers)
    sources = [audio.as_source(item) for part in parts for own in part.values() for item in own]
    lengths = require_each(_seconds_up_to_least, sources, "Checking", progress)
    short = {
        source: too_short(audio.name_of(source), seconds)
        for source, seconds in zip(sources, lengths, strict=True)
        if seconds < LEAST_SECONDS
    }
    train, test, strangers = (
        {name: kept for name, own in part.items() if (kept := [item for item in own if item not in short])}
        for part in parts
    )
    if untrained := [name for name in corpus.train if name not in train]:
        raise BadRecordings(
            [short[audio.as_source(item)] for name in untrained for item in corpus.train[name]]
        )
    return Corpus(train, test, strangers), list(short.values())


def _seconds_up_to_least(source: audio.Source) -> float:
    return len(audio.read(source, RATE, round(LEAST_SECONDS * RATE))) / RATE


def _enroll(roster: Roster, speakers: Speakers, progress: Progress) -> list[BadRecording]:
    """Enrols everyone, and gives the recordings that were left out for having no speech."""
    enrolments = roster.enroll_many(speakers, skip_bad=True, force=True, progress=progress)
    if errors := [
        error
        for each in enrolments
        for error in each.skipped
        if each.name not in roster or isinstance(error, Unreadable)
    ]:
        raise BadRecordings(errors)
    return [error for each in enrolments for error in each.skipped]


def _backgrounds(
    corpus: Corpus, grid: Grid, given: Any, embedder: Any, progress: Progress
) -> Iterator[tuple[str, Background]]:
    if not grid.trainers:
        yield "packaged" if given is None else "given", background_for(given, embedder)
    for k, (name, trainer) in product(grid.components, grid.trainers.items()):
        yield (
            name,
            train_background(corpus.train, trainer, k, embedder=embedder, seed=grid.seed, progress=progress),
        )


def _cut(speakers: Speakers, cutter: Any, seconds: float | None, progress: Progress) -> Speakers:
    if seconds is None:
        return speakers

    def cut_one(name: str) -> list[Any]:
        samples = [audio.read(audio.as_source(source), RATE) for source in speakers[name]]
        clips = cutter({name: samples}, seconds, RATE)[name]
        if cutter is beginnings and len(clips) > 1 and len(clips[-1]) < RATE:
            # What is left of the last recording may be only its leading silence, which enrolling refuses.
            clips[-2:] = [np.concatenate(clips[-2:])]
        return [audio.Samples(clip, RATE, f"{name}, part {index + 1}") for index, clip in enumerate(clips)]

    return dict(zip(speakers, require_each(cut_one, list(speakers), "Cutting", progress), strict=True))


def _identify(
    roster: Roster, speakers: Speakers, false_accept: float, progress: Progress
) -> list[Identification]:
    clips = [clip for own in speakers.values() for clip in own]
    outcomes = list(roster.identify_many(clips, false_accept=false_accept, progress=progress))
    if errors := [error for error in outcomes if isinstance(error, BadRecording)]:
        raise BadRecordings(errors)
    return [found for found in outcomes if isinstance(found, Identification)]
