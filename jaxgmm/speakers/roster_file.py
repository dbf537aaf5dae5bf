"""A roster on disk: one safetensors file that only its owner may read, and the lock on changing it."""

import glob
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxgmm import storage
from jaxgmm.speakers.frontend.spectra import FRAME_RATE
from jaxgmm.speakers.frontend.views import TELEPHONE
from jaxgmm.speakers.gallery import Gallery, Person
from jaxgmm.speakers.model.background import Background, Band, packaged_background
from jaxgmm.speakers.model.scoring import DEFAULT_SCORER, ScorerChoice
from jaxgmm.speakers.model.speech import Speech
from jaxgmm.speakers.model.statistics import seconds_in
from jaxgmm.speakers.provenance import Inventory
from jaxgmm.speakers.takes import Takes

ROSTER_FORMAT = 2
FORMAT_1_SCORER = ScorerChoice("cohort", {"top": 1, "few": 3, "many": 50})  # its default
NUMBERS: dict[str, Any] = {"frames": int, "treble_frames": int, "noise_db": float}

Arrays = Mapping[str, np.ndarray]


def write(path: storage.PathLike, gallery: Gallery) -> None:
    arrays, entries = gallery.background.arrays(), []
    for index, (name, person) in enumerate(gallery.people.items()):
        speech = person.speech
        arrays |= {f"{index}.{key}": array for key, array in {**speech.sums, **vars(person.takes)}.items()}
        facts = {key: getattr(speech, key) for key in NUMBERS} | {"recordings": sorted(speech.recordings)}
        entries.append({"name": name, **facts})
    header = {"bands": gallery.background.settings(), "scorer": asdict(gallery.scorer), "people": entries}
    storage.write_file(path, "roster", ROSTER_FORMAT, arrays, header, private=True)


def read(path: storage.PathLike) -> Gallery:
    arrays, header = storage.read_file(path, "roster", ROSTER_FORMAT)
    with _validating(path):
        if "bands" not in header:
            return _from_format_1(arrays, header)
        background, people = Background.restore(arrays, header["bands"]), {}
        for index, entry in enumerate(header["people"]):
            sums = {band: arrays[key] for band in background.bands if (key := f"{index}.{band}") in arrays}
            speech = Speech(sums=sums, **{key: kind(entry[key]) for key, kind in NUMBERS.items()})
            people[entry["name"]] = _person(background, entry, speech, _takes(arrays, index))
        return Gallery(background, ScorerChoice(**header["scorer"]), people)


def _from_format_1(arrays: Arrays, header: Mapping[str, Any]) -> Gallery:
    """It had one band. A wide one gets the packaged telephone band beside it, for speech that is added."""
    band = Band.restore(arrays, header["background"], "background.")
    narrow = band.mixtures.front_end.bandwidth_rate == TELEPHONE.bandwidth_rate
    background, people = Background(band) if narrow else Background(packaged_background().telephone, band), {}
    for index, entry in enumerate(header["people"]):
        sums = arrays[f"{index}.sums"]
        frames = round(seconds_in(sums) * FRAME_RATE)
        speech = (
            Speech(frames, {"telephone": sums})
            if narrow
            else Speech(frames, {"wide": sums}, treble_frames=frames)
        )
        people[entry["name"]] = _person(background, entry, speech, _takes(arrays, index))
    scorer = ScorerChoice(**header["scorer"])
    return Gallery(background, DEFAULT_SCORER if scorer == FORMAT_1_SCORER else scorer, people)


def inventory_to_replace(path: storage.PathLike) -> Inventory | None:
    """What the roster holds that a save would replace, if there is one."""
    if (header := storage.check_replaceable(path, "roster", ROSTER_FORMAT)) is None:
        return None
    with _validating(path):
        return frozenset((entry["name"], key) for entry in header["people"] for key in entry["recordings"])


@contextmanager
def _validating(path: storage.PathLike) -> Iterator[None]:
    try:
        yield
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold a valid roster: {error}") from None


def _person(background: Background, entry: Mapping[str, Any], speech: Speech, takes: Takes) -> Person:
    fitting = [own.shape == background.bands[band].mixtures.sums_shape for band, own in speech.sums.items()]
    if not all(fitting) or not speech.bands:
        raise ValueError(f"the shapes of {entry['name']!r} do not fit its background model")
    return Person(replace(speech, recordings=frozenset(entry["recordings"])), takes)


def _takes(arrays: Arrays, index: int) -> Takes:
    """Format 1 may have none."""
    has_any = f"{index}.excerpts" in arrays
    return Takes(arrays[f"{index}.excerpts"], arrays[f"{index}.extents"]) if has_any else Takes()


@contextmanager
def locked(path: storage.PathLike) -> Iterator[None]:
    """Waits until no other thread or process is changing this roster. A killed one's lock is freed."""
    storage.check_writable(path)
    target = Path(path).resolve()
    lock = filelock.FileLock(target.with_name(f".{target.name}.lock"), mode=0o600, is_singleton=True)
    with storage.errors_naming(path):
        target.parent.stat()  # filelock would make a mistyped folder
        lock.acquire()
    try:
        # A killed write leaves voiceprints behind, which removing a person must not miss.
        for leftover in target.parent.glob(f".{glob.escape(target.name[:50])}.{'[0-9a-f]' * 12}.partial"):
            leftover.unlink()
        yield
    finally:
        try:
            # Only this kind leaves its file. Deleting it while held is safe: a waiter that then locks the
            # deleted file sees that it has no links, and tries again.
            if lock.lock_counter == 1 and isinstance(lock, filelock.UnixFileLock):
                Path(lock.lock_file).unlink(missing_ok=True)
        finally:
            lock.release()
