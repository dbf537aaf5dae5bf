"""From a recording to its statistics, a block at a time, so that memory does not grow with its length."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxgmm.speakers import audio
from jaxgmm.speakers.audio import RATE, Source, augmentation
from jaxgmm.speakers.backend.background import Background
from jaxgmm.speakers.backend.speech import FrameSample, Speech
from jaxgmm.speakers.backend.ubm import UBM
from jaxgmm.speakers.embedders import Embedder, embed_frames
from jaxgmm.speakers.features.bandwidth import is_wideband
from jaxgmm.speakers.features.noise import pauses_of, snr_db
from jaxgmm.speakers.features.spectra import spectra_of
from jaxgmm.speakers.features.streams import segments_of
from jaxgmm.speakers.features.vad import speech_frames
from jaxgmm.speakers.work import one_blas_thread

LEAST_SECONDS = 0.1
TELEPHONE_HERTZ = 300, 3400  # all that an embedder hears in that band, so that a line changes little


@dataclass(frozen=True)
class Extractor:
    """Finds a recording's speech, and accumulates its sufficient statistics.

    Attributes:
        ubms: by band.
        every_band: whether wideband speech is wanted in the telephone band too, as it is for enrolment.
        keeps_pauses: whether the speech is to be scored, which needs the statistics of its pauses.
        keeps_frames: whether a scorer needs them.
        embedder: the background's, if it has one.
        embedding_size: what the background expects of it.
    """

    ubms: Mapping[str, UBM]
    every_band: bool = True
    keeps_pauses: bool = True
    keeps_frames: bool = False
    embedder: Embedder | None = None
    embedding_size: int | None = None

    @classmethod
    def of(cls, background: Background) -> "Extractor":
        """One that gives all that this background scores by."""
        extractor = cls(background.ubms, keeps_frames=background.scorer.takes_frames)
        if fusion := background.fusion:
            return replace(extractor, embedder=fusion.embedder.create(), embedding_size=len(fusion.plda.mean))
        return extractor

    def of_source(self, source: Source, channel: int | None = None) -> Speech:
        return self.of_chunks(audio.Stream(source, RATE, channel))

    def of_chunks(self, chunks: Iterable[np.ndarray]) -> Speech:
        speech, digest = Speech(), hashlib.sha256()
        for samples in audio.blocks(chunks):
            digest.update(samples.tobytes())
            with one_blas_thread():
                spectra = spectra_of(samples)
                if len(rows := speech_frames(spectra)):
                    segments, bands = segments_of(rows), self.bands_for(spectra[rows])
                    speech += self.of_segments(spectra, segments, bands)
                    speech += self._embedded(samples, segments, bands)
        return replace(speech, recordings=frozenset([digest.hexdigest()[:16]]))

    def bands_for(self, spectra: np.ndarray) -> list[str]:
        """Those that are wanted of a block whose speech frames have these spectra."""
        if "wide" not in self.ubms or not is_wideband(spectra):
            return ["telephone"]
        return ["wide", "telephone"] if self.every_band else ["wide"]

    def of_segments(
        self, spectra: np.ndarray, segments: Sequence[np.ndarray], bands: Iterable[str]
    ) -> Speech:
        """``segments`` hold the indices of the speech frames that are normalised together."""
        pauses, lengths = [pauses_of(spectra, rows) for rows in segments], [len(rows) for rows in segments]
        ratios = [snr_db(spectra, rows, quiet) for rows, quiet in zip(segments, pauses, strict=True)]
        speech = Speech(frames=sum(lengths), snr_db=float(np.average(ratios, weights=lengths)))
        for band in bands:
            speech += self._in_band(band, spectra, segments, pauses)
        return speech

    def _embedded(self, samples: np.ndarray, segments: Sequence[np.ndarray], bands: Iterable[str]) -> Speech:
        if (embedder := self.embedder) is None:
            return Speech()

        def embedding(band: str) -> np.ndarray:
            heard = samples if band == "wide" else augmentation.band_pass(samples, *TELEPHONE_HERTZ)
            weighted = [
                len(rows) * embed_frames(embedder, heard, rows, self.embedding_size) for rows in segments
            ]
            return np.sum(weighted, axis=0)

        return Speech(embeddings={band: embedding(band) for band in bands})

    def _in_band(
        self, band: str, spectra: np.ndarray, segments: Sequence[np.ndarray], pauses: Sequence[np.ndarray]
    ) -> Speech:
        ubm, speech_parts, pause_parts = self.ubms[band], [], []
        for rows, quiet in zip(segments, pauses, strict=True):
            features = ubm.frames(spectra, rows, np.concatenate([rows, quiet]) if self.keeps_pauses else rows)
            speech_parts.append(features[:, : len(rows)])
            pause_parts.append(features[:, len(rows) :])
        frames = np.hstack(speech_parts)
        return Speech(
            stats={band: ubm.e_step(frames)},
            pauses={band: ubm.e_step(np.hstack(pause_parts))} if self.keeps_pauses else {},
            frame_samples={band: FrameSample.of(frames)} if self.keeps_frames else {},
        )


def shortfall(seconds: float, least: float = LEAST_SECONDS) -> str | None:
    return f"has {seconds:.2f} s of speech, and at least {least:g} s is needed" if seconds < least else None
