"""From a recording to its sums, a block at a time, so that memory does not grow with its length."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from jaxgmm.speakers import audio
from jaxgmm.speakers.audio import BadRecording, Source
from jaxgmm.speakers.frontend.views import TELEPHONE, FrontEnd
from jaxgmm.speakers.model.background import Band
from jaxgmm.speakers.work import one_blas_thread

LEAST_SECONDS = 0.1
TREBLE_SECONDS = 0.5  # less may be one vowel, which has little treble at any rate
PROBES = 4


class Narrowband(BadRecording):
    """Telephone speech, given to a model of 16 kHz speech."""


@dataclass(frozen=True, eq=False)
class Speech:
    """What is kept of some speech: a fixed amount, however long it was.

    Attributes:
        sums: the sums of all of it.
        probes: the sums of a few single stretches, to calibrate with, under random keys. Adding keeps the
            lowest keys, so they are a fair sample of everything added, in whatever order.
        recordings: a short hash of each recording's samples.
    """

    sums: np.ndarray
    probes: dict[str, np.ndarray] = field(default_factory=dict)
    recordings: frozenset[str] = frozenset()

    def __add__(self, other: "Speech") -> "Speech":
        probes = self.probes | other.probes
        kept = {key: probes[key] for key in sorted(probes)[:PROBES]}
        return Speech(self.sums + other.sums, kept, self.recordings | other.recordings)


def silence(band: Band) -> Speech:
    return Speech(np.zeros(band.sums_shape, np.float32))


def blocks(front_end: FrontEnd, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    size = front_end.block_seconds * front_end.rate
    return audio.regroup(chunks, size, size // 2)


def hear(band: Band, stream: audio.Stream, chunks: Iterable[np.ndarray], fewest: int = 1) -> Speech:
    """The speech in these chunks of the stream, cut into at least ``fewest`` stretches."""
    front_end, speech, digest = band.front_end, silence(band), hashlib.sha256()
    spectrum = np.zeros((1, front_end.size // 2 + 1))
    for samples in blocks(front_end, chunks):
        _check_rate(front_end, stream)
        digest.update(samples.tobytes())
        with one_blas_thread():
            spectra = front_end.spectra(samples)
            if len(rows := front_end.find_speech(spectra)):
                spectrum += spectra[rows].sum(0)
                sums = band.sums(list(front_end.stretches(spectra, rows, fewest)))
                speech += Speech(sums.sum(0), _sample(sums, digest.digest()))
    if band.seconds(speech.sums) >= TREBLE_SECONDS:
        _check_treble(front_end, stream, spectrum)
    return Speech(speech.sums, speech.probes, frozenset([digest.hexdigest()[:16]]))


def listen(band: Band, source: Source, fewest: int = 1) -> Speech:
    stream = audio.Stream(source, band.front_end.rate)
    return hear(band, stream, stream, fewest)


def shortfall(seconds: float, least: float = LEAST_SECONDS) -> str | None:
    return f"has {seconds:.2f} s of speech, and at least {least:g} s is needed" if seconds < least else None


def _sample(sums: np.ndarray, seed: bytes) -> dict[str, np.ndarray]:
    keys = {hashlib.sha256(b"%b %d" % (seed, index)).hexdigest()[:16]: index for index in range(len(sums))}
    return {key: sums[keys[key]].astype(np.float16) for key in sorted(keys)[:PROBES]}


def _check_rate(front_end: FrontEnd, stream: audio.Stream) -> None:
    if stream.source_rate < front_end.bandwidth_rate:
        raise _narrowband(front_end, stream, f"is sampled at {stream.source_rate} Hz")


def _check_treble(front_end: FrontEnd, stream: audio.Stream, spectrum: np.ndarray) -> None:
    if front_end.bandwidth_rate > TELEPHONE.bandwidth_rate and front_end.lacks_treble(spectrum):
        raise _narrowband(front_end, stream, "has nothing above 4000 Hz, as if once sampled at 8000 Hz")


def _narrowband(front_end: FrontEnd, stream: audio.Stream, finding: str) -> Narrowband:
    return Narrowband(
        stream.name,
        f"{finding}, but the roster is for speech at {front_end.bandwidth_rate} Hz or more; "
        "a roster enrolled with --telephone takes both",
    )
