"""A roster on disk: one safetensors file that only its owner may read, and the lock on changing it."""

import glob
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxgmm import storage
from jaxgmm.speakers.gallery import Gallery, Person
from jaxgmm.speakers.listening import Speech
from jaxgmm.speakers.model.background import Band
from jaxgmm.speakers.model.calibration import Calibration
from jaxgmm.speakers.model.scoring import ScorerChoice
from jaxgmm.speakers.provenance import Inventory
from jaxgmm.speakers.takes import Takes
from jaxgmm.speakers.work import Progress

ROSTER_FORMAT = 1
# What 0.1.0 saved as "calibration" may be spoilt by a duplicate or a second name, so it is measured anew.
CALIBRATION = "voice_calibration"


def write(path: storage.PathLike, gallery: Gallery, progress: Progress) -> None:
    arrays, entries = gallery.band.arrays("background."), []
    for index, (name, person) in enumerate(gallery.people.items()):
        speech = person.speech
        own = {"sums": speech.sums, "probes": np.stack(list(speech.probes.values())), **vars(person.takes)}
        arrays |= {f"{index}.{key}": array for key, array in own.items()}
        entries.append({"name": name, "probes": list(speech.probes), "recordings": sorted(speech.recordings)})
    header = {
        "background": gallery.band.settings(),
        "scorer": asdict(gallery.scorer),
        "people": entries,
        "calibration": None,  # 0.1.0 needs the key, and then measures its own
        CALIBRATION: asdict(gallery.calibrate(progress)) if entries else None,
    }
    storage.write_file(path, "roster", ROSTER_FORMAT, arrays, header, private=True)


def read(path: storage.PathLike) -> Gallery:
    arrays, header = storage.read_file(path, "roster", ROSTER_FORMAT)
    with _validating(path):
        band = Band.restore(arrays, header["background"], "background.")
        people = {e["name"]: _person(band, e, arrays, f"{i}.") for i, e in enumerate(header["people"])}
        calibration = Calibration(**header[CALIBRATION]) if header.get(CALIBRATION) else None
        if calibration and [0 <= voice < len(people) for voice in calibration.voices] != [True] * len(people):
            raise ValueError("its threshold was measured on other people")
        return Gallery(band, ScorerChoice(**header["scorer"]), people, calibration)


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
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold a valid roster: {error}") from None


def _person(band: Band, entry: dict[str, Any], arrays: Mapping[str, np.ndarray], prefix: str) -> Person:
    sums, probes = arrays[prefix + "sums"], arrays[prefix + "probes"]
    if sums.shape != band.sums_shape or probes.shape[1:] != band.sums_shape:
        raise ValueError(f"the shapes of {entry['name']!r} do not fit its background model")
    speech = Speech(sums, dict(zip(entry["probes"], probes, strict=True)), frozenset(entry["recordings"]))
    if prefix + "excerpts" not in arrays:  # saved by 0.1.0
        return Person(speech)
    return Person(speech, Takes(arrays[prefix + "excerpts"], arrays[prefix + "extents"]))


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
