"""Whether the folders taken for speakers are really groups of them.

``train/ann/chapter/`` and ``train/north/ann/`` have one shape, so only the voices can tell them apart.
"""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from jaxgmm.display import Progress
from jaxgmm.speakers import audio
from jaxgmm.speakers.audio.corpus import Corpus, Item, is_features
from jaxgmm.speakers.listening import Listener
from jaxgmm.speakers.model.background import Background, packaged_background
from jaxgmm.speakers.work import attempt_each

MOST_SPEAKERS, MOST_FOLDERS, MOST_SECONDS = 12, 4, 30  # the sample that is listened to
# How alike two folders of one person are at least, from 0 for other people's to 1 for one folder's halves.
# Chapters read on different days give about 0.65, people of one sex 0.35, and any two people 0.
LEAST_LIKENESS = 0.35
LEAST_LIKENESS_OF_TWO = 0.55  # two folders that are laid out like groups may well be men and women
COSINE_NOISE = 0.08  # twice the deviation for one folder, which is much the same for any amount of speech

Folders = dict[Path, list[Path]]


def check_speakers(corpus: Corpus, progress: Progress) -> None:
    """Refuses a corpus whose speakers' sub-folders seem to be different people."""
    speakers = {name: _by_folder(files) for name, files in corpus.train.items()}
    names = sorted(speakers, key=lambda name: len(speakers[name]) == 1)[:MOST_SPEAKERS]
    if len(first := speakers[names[0]]) == 1:
        return
    mirrored = _mirrored(speakers, corpus)
    if is_features(corpus.train[names[0]][0]):  # no voice to hear
        grouped, finding = mirrored, "each has tests of its own"
    else:
        least = LEAST_LIKENESS_OF_TWO if mirrored and len(speakers) == 2 else LEAST_LIKENESS
        grouped = _differ([speakers[name] for name in names], least, progress)
        finding = "they sound like different people"
    if grouped:
        one, other, *_ = first
        raise ValueError(
            f"{names[0]} might be one speaker or a group of them: it has folders such as {one} and {other}, "
            f"and {finding}. Give a speaker depth (--speaker-depth, or speaker_depth=): 1 if {names[0]} is "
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


def _differ(speakers: list[Folders], least_likeness: float, progress: Progress) -> bool:
    folders = [
        (owner, files) for owner, own in enumerate(speakers) for files in islice(own.values(), MOST_FOLDERS)
    ]
    outcomes = attempt_each(lambda folder: _halves(folder[1]), folders, "Checking the speakers", progress)
    # A bad recording is for the recipe to report.
    heard = [(o, h) for (o, _), h in zip(folders, outcomes, strict=True) if isinstance(h, np.ndarray)]
    owners, halves = np.array([o for o, _ in heard]), np.array([h for _, h in heard])
    together = owners[:, None] == owners
    siblings = together & ~np.eye(len(heard), dtype=bool)
    if not (nested := siblings.any(1)).any():
        return False
    means = halves.mean(1)
    cosines = means @ means.T  # the mean over each pair's halves
    own = (halves[nested, 0] * halves[nested, 1]).sum(1).mean()
    strange = 0.0 if together.all() else cosines[~together].mean()
    least = min(strange + least_likeness * (own - strange), own - COSINE_NOISE / np.sqrt(nested.sum()))
    return bool(cosines[siblings].mean() < least)


def _halves(files: list[Path]) -> np.ndarray | None:
    """The direction in which each half of a folder's first speech moves the background's means."""
    background, clips = Background(packaged_background().telephone), list[np.ndarray]()
    for file in files:
        if (left := MOST_SECONDS * audio.RATE - sum(map(len, clips))) > 0:
            clips.append(audio.read(file, audio.RATE, left))
    halves = [Listener(background).hear([half]) for half in np.array_split(np.concatenate(clips), 2)]
    if not all(half.frames for half in halves):
        return None
    return background.telephone.voiceprints(np.stack([half.sums["telephone"] for half in halves]))
