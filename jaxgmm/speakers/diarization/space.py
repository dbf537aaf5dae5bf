"""The PLDA space that segments are clustered in."""

import numpy as np

from jaxgmm.speakers.backend.background import Background, packaged_background, telephone_only
from jaxgmm.speakers.diarization.segmentation import Segment, Track, segments_in
from jaxgmm.speakers.embedders import embed_frames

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

    def segments(self, track: Track) -> list[Segment]:
        """The track's, with their coordinates."""
        if not (segments := segments_in(track)):
            return []
        frames, seconds = [own.frames for own in segments], np.array([own.seconds for own in segments])
        by_band = {
            name: plda.coordinates(
                self.background.bands[name].principal_components(track.spectra, frames), seconds
            )
            for name, plda in self.pldas.items()
        }
        if self._embedder:
            embedder, plda = self._embedder
            embeddings = np.stack(
                [embed_frames(embedder, track.samples, rows, len(plda.mean)) for rows in frames]
            )
            embedded = plda.coordinates(embeddings, seconds)
            by_band = {name: np.hstack([own, embedded]) for name, own in by_band.items()}
        return [
            segment._replace(coordinates={name: own[index] for name, own in by_band.items()})
            for index, segment in enumerate(segments)
        ]
