"""The PLDA space that segments are clustered in."""

from collections.abc import Sequence

import numpy as np

from jaxgmm.speakers.backend.background import Background, packaged_background, telephone_only
from jaxgmm.speakers.diarization.segmentation import Track
from jaxgmm.speakers.embedders import embed_frames
from jaxgmm.speakers.features.spectra import FRAME_RATE

MOSTLY_WIDE = 0.7  # of the speech, for the wide band to be used


class SpeakerSpace:
    """The coordinates of the mixtures' PLDA, followed by those of the background's embedder, if it has one.

    Attributes:
        background: the one given, or the packaged one if that has no PLDA.
        pldas: the mixtures', by band.
    """

    def __init__(self, given: Background) -> None:
        if all(band.plda for band in given.bands.values()):
            self.background = given
        else:
            self.background = packaged_background() if given.wide else telephone_only(packaged_background())
        self.pldas = {name: band.plda for name, band in self.background.bands.items() if band.plda}
        fusion = given.fusion
        self._embedder = (fusion.embedder.create(), fusion.plda) if fusion and fusion.clusters else None

    def variances(self, band: str) -> np.ndarray:
        """Between speakers, in each coordinate."""
        own = self.pldas[band].speaker
        return np.concatenate([own, self._embedder[1].speaker]) if self._embedder else own

    def best_band(self, wide_share: float) -> str:
        return "wide" if "wide" in self.pldas and wide_share >= MOSTLY_WIDE else "telephone"

    def coordinates(self, track: Track, segments: Sequence[np.ndarray]) -> list[dict[str, np.ndarray]]:
        """For each segment, given by the indices of its frames, its coordinates in each band."""
        if not segments:
            return []
        seconds = np.array([len(frames) for frames in segments]) / FRAME_RATE
        by_band = {
            name: plda.coordinates(
                self.background.bands[name].principal_components(track.spectra, segments), seconds
            )
            for name, plda in self.pldas.items()
        }
        if self._embedder:
            embedder, plda = self._embedder
            embeddings = np.stack(
                [embed_frames(embedder, track.samples, frames, len(plda.mean)) for frames in segments]
            )
            embedded = plda.coordinates(embeddings, seconds)
            by_band = {name: np.hstack([own, embedded]) for name, own in by_band.items()}
        return [dict(zip(by_band, row, strict=True)) for row in zip(*by_band.values(), strict=True)]
