"""Finding recordings in folders, and the speakers that they belong to."""

import os
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxgmm.speakers import audio

_SUFFIXES = """.3ga .3gp .aac .aif .aifc .aiff .amr .au .awb .caf .flac .m4a .m4b .m4v .mka .mkv .mov .mp2
.mp3 .mp4 .mpga .nist .oga .ogg .opus .qta .rf64 .sph .spx .w64 .wav .wave .weba .webm .wma .wv1"""
AUDIO_SUFFIXES = frozenset(_SUFFIXES.split())
FEATURE_SUFFIX = ".npy"
VOWELS = Path(__file__).parent / "data" / "japanese-vowels.npz"
VOWELS_FRAME_RATE = 1 / 0.0064

# A recording, or an array of features in place of one.
Item = audio.Source | np.ndarray
Speakers = dict[str, list[Item]]


@dataclass(frozen=True)
class Corpus:
    """Recordings by speaker. ``frame_rate`` is that of any features among them."""

    train: Speakers
    test: Speakers
    strangers: Speakers = field(default_factory=dict)
    frame_rate: float | None = None


def canonical(name: str) -> str:
    """macOS stores an accent apart from its letter, where a keyboard gives one character."""
    return unicodedata.normalize("NFC", name)


def is_features(item: Item) -> bool:
    return isinstance(item, np.ndarray) or (isinstance(item, Path) and item.suffix.lower() == FEATURE_SUFFIX)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "@eaDir")))


def _walk(folder: Path, suffixes: frozenset[str], seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())  # a link may lead back to a folder above it
    for path in _visible(folder):
        if path.is_dir():
            if path.resolve() not in seen:
                yield from _walk(path, suffixes, seen)
        elif path.suffix.lower() in suffixes:
            yield path


def files_in(folder: Path, features: bool = False) -> list[Path]:
    """The recordings at any depth, by their suffixes, in name order. Hidden files are left out."""
    return list(_walk(folder, AUDIO_SUFFIXES | {FEATURE_SUFFIX} if features else AUDIO_SUFFIXES, set()))


def recordings_of(given: Any, rate: float | None = None, name: str = "array") -> list[audio.Source]:
    """One recording or a list of them, with each folder replaced by the recordings in it."""
    several = isinstance(given, list | tuple | Iterator) and not audio.is_pair(given)
    items = list(given) if several else [given]
    if several and items and isinstance(items[0], float | int | np.number):
        items = [np.asarray(items)]
    sources: list[audio.Source] = []
    for index, item in enumerate(items):
        source = audio.as_source(item, rate, f"{name}[{index}]" if len(items) > 1 else name)
        if isinstance(source, Path) and source.is_dir():
            sources += files_in(source) or _no_recordings(source)
        else:
            sources.append(source)
    return sources or _no_recordings(name)


def _no_recordings(place: object) -> Any:
    raise ValueError(f"{place} holds no recordings (such as .wav, .flac, .mp3 or .m4a files)")


def folder_name(folder: Path) -> str:
    """The last part of the path, even for "." and "..", without following a link."""
    return canonical(Path(os.path.normpath(folder.absolute())).name)


def speakers_of(
    given: Any, rate: float | None = None, features: bool = False, loose_files: bool = False
) -> Speakers:
    """Recordings by speaker, from a mapping or from a folder with a sub-folder for each.

    With ``features``, .npy files count, and so do 2-D arrays that have no rate. With ``loose_files``, a file
    beside the sub-folders is a speaker.
    """
    if isinstance(given, Mapping):
        speakers = {
            canonical(str(name)): _items(items, rate, features, str(name)) for name, items in given.items()
        }
        if len(speakers) < len(given):
            raise ValueError("two speakers have the same name")
        return speakers or _no_recordings("the mapping of speakers")
    folder, speakers = Path(given), {}
    for path in files_in(folder, features) or _no_recordings(folder):
        owner, *rest = path.relative_to(folder).parts
        if not rest and not loose_files:
            raise ValueError(f"{path} belongs to no speaker: {folder} must have a sub-folder for each")
        speakers.setdefault(canonical(owner), []).append(path)
    return speakers


def _items(given: Any, rate: float | None, features: bool, name: str) -> list[Item]:
    items = given if isinstance(given, list | tuple) and not audio.is_pair(given) else [given]
    found: list[Item] = []
    for index, item in enumerate(items):
        if features and rate is None and hasattr(item, "shape") and len(item.shape) == 2:
            found.append(np.asarray(item))
        else:
            found += recordings_of(item, rate, f"{name}[{index}]")
    return found or _no_recordings(f"speaker {name!r}")


def find_corpus(folder: str | os.PathLike[str]) -> Corpus:
    """``train/``, ``test/`` and perhaps ``strangers/``; or speakers, whose every third file is a test."""
    root = Path(folder)
    parts = {path.name.lower(): path for path in _visible(root) if path.is_dir()}
    if ("train" in parts) != ("test" in parts):
        raise ValueError(f"{root} must have both train and test folders, or neither")
    strangers = (
        speakers_of(parts["strangers"], features=True, loose_files=True) if "strangers" in parts else {}
    )
    if "train" in parts:
        train, test = (speakers_of(parts[part], features=True) for part in ("train", "test"))
        return Corpus(train, test, strangers)
    train, test = {}, {}
    for name, files in speakers_of(root, features=True).items():
        if name.lower() == "strangers":
            continue
        if len(files) < 2:
            raise ValueError(
                f"{root / name} has one recording, and needs two: one to train on and one to test"
            )
        test[name] = files[2::3] or files[-1:]
        train[name] = [file for file in files if file not in test[name]]
    return Corpus(train, test, strangers)


def japanese_vowels() -> Corpus:
    """Nine men saying /ae/, as 12 cepstra a frame (Kudo, Toyama and Shimbo, 1999; CC BY 4.0)."""
    parts: dict[str, Speakers] = {"train": {}, "test": {}}
    with np.load(VOWELS) as data:
        for part, speakers in parts.items():
            frames = (data[f"{part}_millionths"] / 1e6).astype(np.float32)
            utterances = np.split(frames, np.cumsum(data[f"{part}_lengths"])[:-1])
            for label, utterance in zip(data[f"{part}_speakers"], utterances, strict=True):
                speakers.setdefault(str(label), []).append(utterance)
    return Corpus(parts["train"], parts["test"], frame_rate=VOWELS_FRAME_RATE)
