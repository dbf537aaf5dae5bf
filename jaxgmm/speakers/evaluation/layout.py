"""Telling ``train/speaker/chapter/`` from ``train/region/speaker/``, which have the same shape."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from jaxgmm.display import Progress
from jaxgmm.speakers import audio
from jaxgmm.speakers.audio.corpus import Corpus, Item, is_features
from jaxgmm.speakers.backend.background import packaged_background
from jaxgmm.speakers.backend.speech import Speech
from jaxgmm.speakers.enrolment_check import different_people
from jaxgmm.speakers.extraction import Extractor
from jaxgmm.speakers.work import attempt_each

MOST_SPEAKERS, MOST_FOLDERS, MOST_SECONDS = 12, 4, 30  # the sample that is checked

Folders = dict[Path, list[Path]]


def check_speakers(corpus: Corpus, progress: Progress) -> None:
    """Refuses a corpus if most of its speakers' sub-folders would fail the enrolment check."""
    speakers = {name: _by_folder(files) for name, files in corpus.train.items()}
    nested = [name for name in speakers if len(speakers[name]) > 1][:MOST_SPEAKERS]
    if not nested:
        return
    if is_features(corpus.train[nested[0]][0]):  # no voice to hear
        grouped, finding = _mirrored(speakers, corpus), "each has tests of its own"
    else:
        outcomes = attempt_each(
            lambda name: _differ(speakers[name]), nested, "Checking the speakers", progress
        )
        # A bad recording is for the recipe to report.
        grouped = 2 * sum(outcome is True for outcome in outcomes) >= len(nested)
        finding = "they sound like different people"
    if grouped:
        name = nested[0]
        one, other, *_ = speakers[name]
        raise ValueError(
            f"{name} might be one speaker or a group of them: it has folders such as {one} and {other}, "
            f"and {finding}. Give a speaker depth (--speaker-depth, or speaker_depth=): 1 if {name} is "
            "one speaker, or 2 if its sub-folders are the speakers"
        )


def _by_folder(files: Sequence[Item]) -> Folders:
    folders: Folders = {}
    for file in files:
        if isinstance(file, Path):
            folders.setdefault(file.parent, []).append(file)
    return folders


def _mirrored(speakers: dict[str, Folders], corpus: Corpus) -> bool:
    """Whether the sub-folders are named as people would be: each once in training, and again in the tests."""
    trained = [(name, folder.name) for name, folders in speakers.items() for folder in folders]
    tested = {(name, folder.name) for name, files in corpus.test.items() for folder in _by_folder(files)}
    return tested == set(trained) and len({folder for _, folder in trained}) == len(trained)


def _differ(folders: Folders) -> bool:
    background = packaged_background()
    extractor = Extractor(background.ubms, keeps_pauses=False)

    def beginning(files: list[Path]) -> Speech:
        speech = Speech()
        for file in files:
            if speech.seconds < MOST_SECONDS:
                speech += extractor.of_chunks([audio.read(file, audio.RATE, MOST_SECONDS * audio.RATE)])
        return speech

    parts = {folder: beginning(files) for folder, files in islice(folders.items(), MOST_FOLDERS)}
    return different_people(background, parts) is not None
