"""A roster on disk: one safetensors file that only its owner may read, and the lock on changing it."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxgmm import storage
from jaxgmm.speakers.background import Band
from jaxgmm.speakers.calibration import Calibration
from jaxgmm.speakers.listening import Speech
from jaxgmm.speakers.matching import ScorerChoice

ROSTER_FORMAT = 1


class Contents(NamedTuple):
    band: Band
    scorer: ScorerChoice
    people: dict[str, Speech]
    calibration: Calibration | None


def write(path: storage.PathLike, contents: Contents) -> None:
    band, scorer, people, calibration = contents
    arrays, entries = band.arrays("background."), []
    for index, (name, speech) in enumerate(people.items()):
        arrays[f"{index}.sums"] = speech.sums
        arrays[f"{index}.probes"] = np.stack(list(speech.probes.values()))
        entries.append({"name": name, "probes": list(speech.probes), "recordings": sorted(speech.recordings)})
    header = {
        "background": band.settings(),
        "scorer": asdict(scorer),
        "people": entries,
        "calibration": calibration and asdict(calibration),
    }
    storage.write_file(path, "roster", ROSTER_FORMAT, arrays, header, private=True)


def read(path: storage.PathLike) -> Contents:
    arrays, header = storage.read_file(path, "roster", ROSTER_FORMAT)
    try:
        band = Band.restore(arrays, header["background"], "background.")
        people = {
            entry["name"]: _person(band, entry, arrays[f"{index}.sums"], arrays[f"{index}.probes"])
            for index, entry in enumerate(header["people"])
        }
        calibration = header["calibration"] and Calibration(**header["calibration"])
        return Contents(band, ScorerChoice(**header["scorer"]), people, calibration)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold a valid roster: {error}") from None


def _person(band: Band, entry: dict[str, Any], sums: np.ndarray, probes: np.ndarray) -> Speech:
    if sums.shape != band.sums_shape or probes.shape[1:] != band.sums_shape:
        raise ValueError(f"the shapes of {entry['name']!r} do not fit its background model")
    return Speech(sums, dict(zip(entry["probes"], probes, strict=True)), frozenset(entry["recordings"]))


@contextmanager
def locked(path: storage.PathLike) -> Iterator[None]:
    """Waits until nobody else is changing this roster. The system frees the lock of a killed process."""
    target = Path(path).resolve()
    lock = target.with_name(f".{target.name}.lock")
    try:
        descriptor = _acquire(lock)
    except OSError as error:  # name the caller's file, not the lock
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    try:
        # A killed write leaves voiceprints behind, which removing a person must not miss.
        for leftover in target.parent.glob(f".{glob.escape(target.name[:50])}.{'[0-9a-f]' * 12}.partial"):
            leftover.unlink()
        yield
    finally:
        lock.unlink(missing_ok=True)
        os.close(descriptor)


def _acquire(lock: Path) -> int:
    import fcntl  # Windows has none, and can still read rosters

    while True:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        if os.fstat(descriptor).st_nlink:  # else the last holder deleted it while this one waited
            return descriptor
        os.close(descriptor)
