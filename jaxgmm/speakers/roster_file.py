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
from jaxgmm.speakers import migration
from jaxgmm.speakers.backend.background import Background, from_contents, to_contents
from jaxgmm.speakers.backend.choices import ScorerChoice
from jaxgmm.speakers.backend.speech import Speech
from jaxgmm.speakers.duplicates import Fingerprints
from jaxgmm.speakers.enrolment_set import EnrolmentSet
from jaxgmm.speakers.provenance import Inventory

ROSTER_FORMAT = 3


def write(path: storage.PathLike, enrolled: EnrolmentSet) -> None:
    (arrays, header), entries = to_contents(enrolled.background), []
    for index, (name, speech) in enumerate(enrolled.people.items()):
        own: dict[str, Any] = {"excerpts": speech.recordings.excerpts, "extents": speech.recordings.extents}
        for band, stats in speech.stats.items():
            own |= {f"{band}.counts": stats.counts, f"{band}.first": stats.first}
        own |= {f"{band}.embedding": embedding for band, embedding in speech.embeddings.items()}
        arrays |= {f"{index}.{key}": array for key, array in own.items()}
        hashes = sorted(speech.recordings.hashes)
        entries.append(
            {"name": name, "frames": speech.frame_count, "snr_db": speech.snr_db, "recordings": hashes}
        )
    header |= {"scorer": asdict(enrolled.scorer), "people": entries}
    storage.write_file(path, "roster", ROSTER_FORMAT, arrays, header, private=True)


def read(path: storage.PathLike) -> EnrolmentSet:
    contents = storage.read_contents(path, "roster", ROSTER_FORMAT)
    with _validating(path):
        arrays, header = migration.upgraded_roster(*contents)
        background = from_contents(arrays, header)
        people = {
            entry["name"]: _person(background, entry, arrays, f"{index}.")
            for index, entry in enumerate(header["people"])
        }
        return EnrolmentSet(background, people, ScorerChoice(**header["scorer"]))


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


def _person(
    background: Background, entry: Mapping[str, Any], arrays: Mapping[str, np.ndarray], prefix: str
) -> Speech:
    try:
        stats = {
            band: ubm.stats(arrays[f"{prefix}{band}.counts"], arrays[f"{prefix}{band}.first"])
            for band, ubm in background.ubms.items()
            if f"{prefix}{band}.counts" in arrays
        }
    except ValueError:
        stats = {}
    if not stats:
        raise ValueError(f"the shapes of {entry['name']!r} do not fit its UBMs")
    excerpts = {name: arrays[prefix + name] for name in ("excerpts", "extents") if prefix + name in arrays}
    return Speech(
        int(entry["frames"]),
        stats,
        embeddings={band: arrays[f"{prefix}{band}.embedding"] for band in stats if background.fusion},
        snr_db=float(entry["snr_db"]),
        recordings=Fingerprints(frozenset(entry["recordings"]), **excerpts),
    )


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
