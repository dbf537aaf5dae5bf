"""From a recording to its sums, a block at a time, so that memory does not grow with its length."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from jaxgmm.speakers import audio
from jaxgmm.speakers.audio import RATE, Source
from jaxgmm.speakers.frontend.bandwidth import has_treble
from jaxgmm.speakers.frontend.detector import find_speech
from jaxgmm.speakers.frontend.pauses import noise_db, pauses_in
from jaxgmm.speakers.frontend.spectra import spectra_of
from jaxgmm.speakers.frontend.views import stretches_of
from jaxgmm.speakers.model.background import Background
from jaxgmm.speakers.model.speech import Sample, Speech
from jaxgmm.speakers.work import one_blas_thread

LEAST_SECONDS = 0.1


@dataclass(frozen=True)
class Listener:
    """Attributes:
    always: the bands in which all speech is wanted. Otherwise a stretch counts only in the best that it has.
    keeps_pauses, keeps_frames: what is wanted besides sums, to judge a clip by.
    """

    background: Background
    always: frozenset[str] = frozenset(["telephone"])
    keeps_pauses: bool = False
    keeps_frames: bool = False

    def listen(self, source: Source, channel: int | None = None) -> Speech:
        return self.hear(audio.Stream(source, RATE, channel))

    def hear(self, chunks: Iterable[np.ndarray]) -> Speech:
        speech, digest = Speech(), hashlib.sha256()
        for samples in audio.blocks(chunks):
            digest.update(samples.tobytes())
            with one_blas_thread():
                spectra = spectra_of(samples)
                speech += self.speech_in(spectra, stretches_of(find_speech(spectra)))
        return replace(speech, recordings=frozenset([digest.hexdigest()[:16]]))

    def speech_in(self, spectra: np.ndarray, stretches: list[np.ndarray]) -> Speech:
        pairs = [(rows, pauses_in(spectra, rows)) for rows in stretches]
        best = [
            "wide" if self.background.wide and has_treble(spectra[rows]) else "telephone"
            for rows in stretches
        ]
        speech = Speech()
        for (rows, quiet), band in zip(pairs, best, strict=True):
            speech += Speech(
                len(rows), noise_db=noise_db(spectra, rows, quiet), treble_frames=len(rows) * (band == "wide")
            )
        for name in self.background.bands:
            chosen = [pair for pair, band in zip(pairs, best, strict=True) if name in (band, *self.always)]
            if chosen:
                speech += self.in_band(name, spectra, chosen)
        return speech

    def in_band(
        self, name: str, spectra: np.ndarray, stretches: list[tuple[np.ndarray, np.ndarray]]
    ) -> Speech:
        """What this band makes of each stretch's speech and pauses, whether or not they have the band."""
        mixtures, parts = self.background.bands[name].mixtures, []
        for rows, quiet in stretches:
            wanted = np.concatenate([rows, quiet]) if self.keeps_pauses else rows
            turned = mixtures.front_end.frames(spectra, rows, wanted) @ mixtures.axes
            parts.append(np.split(turned, [len(rows)], axis=1))
        frames, pauses = (np.hstack(part) for part in zip(*parts, strict=True))
        return Speech(
            sums={name: mixtures.sums(frames)},
            pauses={name: mixtures.sums(pauses)} if self.keeps_pauses else {},
            samples={name: Sample(frames, np.ones(frames.shape[1], np.float32))} if self.keeps_frames else {},
        )


def shortfall(seconds: float, least: float = LEAST_SECONDS) -> str | None:
    return f"has {seconds:.2f} s of speech, and at least {least:g} s is needed" if seconds < least else None
