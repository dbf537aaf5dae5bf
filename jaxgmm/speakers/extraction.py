"""From a recording to its statistics, a block at a time, so that memory does not grow with its length."""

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

TELEPHONE_HERTZ = 300, 3400  # all that an embedder hears in that band, so that a line changes little

Indices = Sequence[np.ndarray]  # of the frames of each segment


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
        return sum(map(self._of_block, audio.blocks(chunks)), Speech())

    @one_blas_thread()
    def _of_block(self, samples: np.ndarray) -> Speech:
        spectra = spectra_of(samples)
        if not len(speech_rows := speech_frames(spectra)):
            return Speech()
        bands, segments = self._bands(spectra[speech_rows]), segments_of(speech_rows)
        pauses = [pauses_of(spectra, rows) for rows in segments]
        snrs_db = [snr_db(spectra, rows, quiet) for rows, quiet in zip(segments, pauses, strict=True)]

        stats, pause_stats, frame_samples = {}, {}, {}
        for band in bands:
            ubm = self.ubms[band]
            frames, pause_frames = self._features(ubm, spectra, segments, pauses)
            stats[band] = ubm.e_step(frames)
            if self.keeps_pauses:
                pause_stats[band] = ubm.e_step(pause_frames)
            if self.keeps_frames:
                frame_samples[band] = FrameSample(frames, np.ones(len(speech_rows), np.float32))
        return Speech(
            frame_count=len(speech_rows),
            stats=stats,
            pauses=pause_stats,
            frame_samples=frame_samples,
            embeddings=self._embeddings(samples, segments, bands),
            snr_db=float(np.average(snrs_db, weights=[len(rows) for rows in segments])),
        )

    def _bands(self, speech_spectra: np.ndarray) -> list[str]:
        if "wide" not in self.ubms or not is_wideband(speech_spectra):
            return ["telephone"]
        return ["wide", "telephone"] if self.every_band else ["wide"]

    def _features(
        self, ubm: UBM, spectra: np.ndarray, segments: Indices, pauses: Indices
    ) -> tuple[np.ndarray, np.ndarray]:
        """(V, N, D) of the speech, and of the pauses, which are normalised as their segment's speech is."""
        of_speech, of_pauses = [], []
        for rows, quiet in zip(segments, pauses, strict=True):
            frames = ubm.frames(spectra, rows, np.concatenate([rows, quiet]) if self.keeps_pauses else rows)
            of_speech.append(frames[:, : len(rows)])
            of_pauses.append(frames[:, len(rows) :])
        return np.hstack(of_speech), np.hstack(of_pauses)

    def _embeddings(self, samples: np.ndarray, segments: Indices, bands: list[str]) -> dict[str, np.ndarray]:
        if (embedder := self.embedder) is None:
            return {}

        def embedding(band: str) -> np.ndarray:
            heard = samples if band == "wide" else augmentation.band_pass(samples, *TELEPHONE_HERTZ)
            vectors = [embed_frames(embedder, heard, rows, self.embedding_size) for rows in segments]
            return np.array([len(rows) for rows in segments], np.float32) @ vectors

        return {band: embedding(band) for band in bands}
