"""The background: what speech in general is like, and so the yardstick for each speaker."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxgmm import Stats, storage
from jaxgmm.speakers import migration
from jaxgmm.speakers.backend.calibration import Calibration
from jaxgmm.speakers.backend.choices import DEFAULT_SCORER, EmbedderChoice, ScorerChoice
from jaxgmm.speakers.backend.fusion import Fusion
from jaxgmm.speakers.backend.plda import PLDA
from jaxgmm.speakers.backend.quantisation import Quantised
from jaxgmm.speakers.backend.sessions import SessionModel, occupancy_vector
from jaxgmm.speakers.backend.supervectors import NAP, supervector
from jaxgmm.speakers.backend.ubm import PACKAGED, UBM
from jaxgmm.speakers.embedders import Embedder
from jaxgmm.speakers.features.streams import FrontEnd

BACKGROUND_FORMAT = 3
BATCH = 64  # supervectors that are compensated at once


@dataclass(frozen=True, eq=False)
class Band:
    """All that is known of speech in one range of frequencies.

    It has a ``plda``, of NAP's principal components, only if it was trained on enough speakers.
    """

    ubm: UBM
    nap: NAP
    sessions: SessionModel
    calibration: Calibration
    plda: PLDA | None = None

    def __post_init__(self) -> None:
        mixtures, sessions = self.ubm.mixtures, self.sessions
        blocks, _, width = self.nap.directions.integers.shape
        occupancies = occupancy_vector(
            self.ubm.stats(np.asarray(mixtures.weights), np.asarray(mixtures.means))
        )
        projections = sessions.mean[None], sessions.whitening.integers, sessions.axes
        fits_supervectors = (blocks * width,) == self.nap.mean.shape == (mixtures.means.size,)
        if not fits_supervectors or any(rows.shape[1:] != occupancies.shape for rows in projections):
            raise ValueError("the shapes of its NAP subspace or its session model do not fit its UBM")

    @property
    def name(self) -> str:
        return self.ubm.front_end.band

    def supervectors(self, stats: Sequence[Stats]) -> np.ndarray:
        """(N, E) after NAP, so that their products are the ``cosine`` scores."""
        compensated = np.empty((len(stats), len(self.nap.mean)), np.float32)
        for begin in range(0, len(stats), BATCH):
            batch = np.stack([supervector(own) for own in stats[begin : begin + BATCH]])
            compensated[begin : begin + BATCH] = self.nap.compensate(batch)
        return compensated

    def principal_components(self, spectra: np.ndarray, segments: Sequence[np.ndarray]) -> np.ndarray:
        """(segments, rank) what its PLDA models, for segments that are given by their frames' indices."""
        stats = [self.ubm.e_step(self.ubm.frames(spectra, frames)) for frames in segments]
        return self.nap.principal_components(np.stack([supervector(own) for own in stats]))

    def settings(self) -> dict[str, Any]:
        return {
            "front_end": asdict(self.ubm.front_end),
            "calibration": asdict(self.calibration),
        }

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            **storage.model_to_arrays(self.ubm.mixtures),
            "transforms": self.ubm.transforms,
            "supervector_mean": self.nap.mean,
            **self.nap.directions.arrays("nuisances"),
            "occupancy_mean": self.sessions.mean,
            **self.sessions.whitening.arrays("occupancy_whitening"),
            "session_axes": self.sessions.axes,
            **(self.plda.arrays("plda.") if self.plda else {}),
        }

    @classmethod
    def restore(cls, arrays: Mapping[str, np.ndarray], settings: Mapping[str, Any]) -> "Band":
        mixtures = jax.device_get(storage.model_from_arrays(arrays, "diag"))
        whitening = Quantised.restore(arrays, "occupancy_whitening")
        return cls(
            UBM(FrontEnd.from_json(settings["front_end"]), arrays["transforms"], mixtures),
            NAP(arrays["supervector_mean"], Quantised.restore(arrays, "nuisances")),
            SessionModel(arrays["occupancy_mean"], whitening, arrays["session_axes"]),
            Calibration(**settings["calibration"]),
            PLDA(**plda) if (plda := storage.with_prefix(arrays, "plda.")) else None,
        )


@dataclass(frozen=True, eq=False)
class Background:
    """Universal background models (UBMs), with the back end that was trained and calibrated on them.

    Get one from :func:`train_background`, from :meth:`load`, or as a roster's ``background``.

    Attributes:
        telephone: the model of the band below 4 kHz.
        wide: that of 16 kHz speech; None if it was trained on telephone speech alone.
        scorer: the scorer that it was calibrated with, which decides whether a clip gets a name.
        fusion: with an embedder, if it was fitted with one. The calibration is then of the fused score.

    Example:
        >>> list(jaxgmm.speakers.Roster().background.bands)
        ['telephone', 'wide']
    """

    telephone: Band
    wide: Band | None = None
    scorer: ScorerChoice = DEFAULT_SCORER
    fusion: Fusion | None = None

    @property
    def bands(self) -> dict[str, Band]:
        """The models that it has, by name."""
        return {"telephone": self.telephone} | ({"wide": self.wide} if self.wide else {})

    @property
    def ubms(self) -> dict[str, UBM]:
        """Each band's UBM."""
        return {name: band.ubm for name, band in self.bands.items()}

    def save(self, path: storage.PathLike, *, overwrite: bool = False) -> None:
        """Write it to a safetensors file, atomically.

        Args:
            path: the file to write.
            overwrite: whether to replace a file that is not a background.

        Example:
            >>> jaxgmm.speakers.Roster().background.save("copy.background")
        """
        if not overwrite:
            storage.check_replaceable(path, "background", BACKGROUND_FORMAT)
        storage.write_file(path, "background", BACKGROUND_FORMAT, *to_contents(self))

    @classmethod
    def load(cls, path: storage.PathLike) -> "Background":
        """Read a background that any release saved.

        Args:
            path: the file to read.

        Returns:
            The background.

        Raises:
            ValueError: if the file is damaged, of another kind, or of a newer format.

        Example:
            >>> jaxgmm.speakers.Roster(telephone=True).background.save("phone.background")
            >>> list(jaxgmm.speakers.Background.load("phone.background").bands)
            ['telephone']
        """
        contents = storage.read_contents(path, "background", BACKGROUND_FORMAT)
        try:
            return from_contents(*migration.upgraded_background(*contents))
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold a valid background: {error}") from None


def to_contents(background: Background) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and the header that a file holds it as."""
    bands = background.bands
    arrays = {f"{name}.{key}": array for name, band in bands.items() for key, array in band.arrays().items()}
    settings = {name: band.settings() for name, band in bands.items()}
    header = {"bands": settings, "calibrated_scorer": asdict(background.scorer)}
    if fusion := background.fusion:
        return arrays | fusion.arrays(), header | {"fusion": fusion.settings()}
    return arrays, header


def from_contents(arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> Background:
    bands: dict[str, Any] = {
        name: Band.restore(storage.with_prefix(arrays, f"{name}."), settings)
        for name, settings in header["bands"].items()
    }
    fusion = Fusion.restore(arrays, header["fusion"]) if "fusion" in header else None
    return Background(**bands, scorer=ScorerChoice(**header["calibrated_scorer"]), fusion=fusion)


def telephone_only(background: Background) -> Background:
    return replace(background, wide=None)


def is_part_of(one: Background, other: Background) -> bool:
    """Whether the first one's widest band is one of the other's, and they have the same embedder."""
    means = (one.wide or one.telephone).ubm.mixtures.means
    has_band = any(np.array_equal(means, band.ubm.mixtures.means) for band in other.bands.values())
    return has_band and (one.fusion and one.fusion.embedder) == (other.fusion and other.fusion.embedder)


def background_for(
    given: Background | storage.PathLike | None, embedder: str | Embedder | None
) -> Background:
    """The one given, else the embedder's, else the packaged one. It must be fitted with the embedder."""
    if embedder is None:
        return _loaded(given or packaged_background())
    choice = EmbedderChoice.of(embedder)
    plugin = choice.create()
    background = _loaded(given or plugin.background or packaged_background())
    fitted = background.fusion.embedder.create() if background.fusion else "no embedder"
    if fitted != plugin:
        raise ValueError(
            f"the background was fitted with {fitted}, and not with {plugin}. Give one that was, as "
            "`--background FILE` or `Roster(FILE)`; `jaxgmm background FILE FOLDER --embedder "
            f"{choice.name}` fits one on other people's speech, and takes the embedder's options too"
        )
    return background


def _loaded(background: Background | storage.PathLike) -> Background:
    return background if isinstance(background, Background) else Background.load(background)


@cache
def packaged_background() -> Background:
    return Background.load(PACKAGED)
