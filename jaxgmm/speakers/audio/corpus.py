"""Finding recordings in folders, and the speakers that they belong to."""

import mimetypes
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxgmm.speakers import audio

# A file with one of these counts whatever it holds, so that one which cannot be decoded is reported.
_SUFFIXES = """.3g2 .3ga .3gp .3gpp .aac .aax .ac3 .aif .aifc .aiff .alaw .amr .ape .asf .au .avi .awb .bwf
.caf .ds2 .dsf .dss .dts .dvf .eac3 .ec3 .f4v .flac .flv .g722 .g729 .gsm .m2ts .m4a .m4b .m4p .m4r .m4v .mka
.mkv .mov .mp2 .mp3 .mp4 .mpc .mpeg .mpg .mpga .msv .mts .mxf .nist .oga .ogg .ogv .oma .opus .qcp .qta .ra
.rf64 .rm .rmvb .shn .silk .sph .spx .tak .tta .ulaw .vob .voc .vox .w64 .wav .wave .weba .webm .wma .wmv .wv
.wv1"""
AUDIO_SUFFIXES = frozenset(_SUFFIXES.split())
FEATURE_SUFFIX = ".npy"
# What else people call the parts of a corpus: training, test_set, dev-clean.
PART_NAME = re.compile(
    r"(train(ing)?|test(s|ing)?|enroll?(ment)?|dev(elopment)?|valid(ation)?|eval(uation)?)[-_ ]?(set|data)?"
    r"|(train|test|dev)-(clean|other).*"
)
VOWELS = Path(__file__).parents[1] / "data" / "japanese-vowels.npz"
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


_media_types = cache(mimetypes.MimeTypes)  # Python's own table, whatever the system's says


def _is_recording(path: Path) -> bool:
    """By its suffix, or else by what it holds. Documents and archives are not searched for sound."""
    if path.suffix.lower() in AUDIO_SUFFIXES:
        return True
    kind = _media_types().types_map[True].get(path.suffix.lower(), "audio/")
    may_be = kind.startswith(("audio/", "video/", "application/octet-stream")) and not is_features(path)
    if not (may_be and path.is_file()):
        return False
    from jaxgmm.speakers.audio.decoding import holds_audio  # late, as in the rest of this package

    return holds_audio(path)


def _walk(folder: Path, features: bool, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())  # a link may lead back to a folder above it
    for path in _visible(folder):
        if path.is_dir():
            if path.resolve() not in seen:
                yield from _walk(path, features, seen)
        elif _is_recording(path) or (features and is_features(path)):
            yield path


def files_in(folder: Path, features: bool = False) -> list[Path]:
    """The recordings at any depth, in name order. Hidden files are left out."""
    return list(_walk(folder, features, set()))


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
    given: Any, rate: float | None = None, features: bool = False, loose_files: bool = False, depth: int = 1
) -> Speakers:
    """Recordings by speaker, from a mapping or from a folder with a sub-folder for each.

    With ``features``, .npy files count, and so do 2-D arrays that have no rate. With ``loose_files``, a file
    beside the sub-folders is a speaker. At a ``depth`` of 2 the speakers are like "north/ann".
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
        names = path.relative_to(folder).parts
        if len(names) <= depth and not loose_files:
            where = f", {depth} folders down" if depth > 1 else ""
            raise ValueError(f"{path} belongs to no speaker: {folder} must have a sub-folder for each{where}")
        speakers.setdefault(canonical("/".join(names[:depth])), []).append(path)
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


def find_corpus(folder: str | os.PathLike[str], depth: int | None = None) -> Corpus:
    """``train/``, ``test/`` and perhaps ``strangers/``; or speakers, whose every third file is a test.

    Speakers are ``depth`` folders down. If that is not given, it is 1, and they must not be named like parts.
    """
    root = Path(folder)
    parts = {path.name.lower(): path for path in _visible(root) if path.is_dir()}
    if ("train" in parts) != ("test" in parts):
        raise ValueError(f"{root} must have both train and test folders, or neither")
    find = partial(speakers_of, features=True, depth=depth or 1)
    strangers = find(parts["strangers"], loose_files=True) if "strangers" in parts else {}
    if "train" in parts:
        return Corpus(find(parts["train"]), find(parts["test"]), strangers)
    alike = [path.name for name, path in parts.items() if PART_NAME.fullmatch(name)]
    if depth is None and alike and len(alike) >= min(2, len(parts)):
        raise ValueError(
            f"in {root}, {' and '.join(alike)} might be speakers or parts of a corpus. Name the parts train "
            "and test; or if these are speakers, give a speaker depth of 1 "
            "(--speaker-depth, or speaker_depth=)"
        )
    train, test = {}, {}
    for name, files in find(root).items():
        if name.partition("/")[0].lower() == "strangers":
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
