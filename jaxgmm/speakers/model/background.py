"""The background model: what speech in general is like, and so the yardstick for each speaker."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxgmm import storage
from jaxgmm.speakers.frontend.views import FrontEnd
from jaxgmm.speakers.model import borrowing, channels
from jaxgmm.speakers.model.packing import Packed
from jaxgmm.speakers.model.statistics import Mixtures

BACKGROUND_FORMAT = 2
PACKAGED = Path(__file__).parents[1] / "data" / "background.safetensors"
COHORT_SIZE = 96


@dataclass(frozen=True, eq=False)
class Band:
    """All that is known of speech in one range of frequencies.

    Attributes:
        nuisances: (V, rank, K * D), as ``channels`` finds them.
        cohort_counts, cohort_offsets: (C, V, K, 1) and (C, V, K, D), the sums of people whom nobody enrols.
    """

    mixtures: Mixtures
    nuisances: Packed
    cohort_counts: np.ndarray
    cohort_offsets: Packed

    @classmethod
    def of(cls, mixtures: Mixtures, nuisances: np.ndarray, cohort: np.ndarray) -> "Band":
        return cls(
            mixtures, Packed.of(nuisances), cohort[..., :1].astype(np.float16), Packed.of(cohort[..., 1:])
        )

    def __post_init__(self) -> None:
        (views, components, width), nuisances = self.mixtures.stack.means.shape, self.nuisances.values
        if (
            nuisances.shape[::2] != (views, components * width)
            or self.cohort_offsets.values.shape[1:] != (views, components, width)
            or self.cohort_counts.shape != self.cohort_offsets.scales.shape
        ):
            raise ValueError("the shapes of its cohort or its nuisances do not fit its background model")

    @cached_property
    def cohort(self) -> np.ndarray:
        return np.concatenate([self.cohort_counts, self.cohort_offsets.unpacked], axis=-1)

    def cleaned(self, sums: np.ndarray) -> np.ndarray:
        return channels.cleaned(sums, self.nuisances.unpacked)

    def voiceprints(self, sums: np.ndarray) -> np.ndarray:
        """A unit vector for each of sums (N, V, K, 1 + D), in which every view weighs the same."""
        offsets = channels.unit(channels.voice_offsets(sums, self.nuisances.unpacked))
        return offsets.reshape(len(sums), -1) * offsets.shape[1] ** -0.5

    def arrays(self, prefix: str) -> dict[str, np.ndarray]:
        own = {"rotation": self.mixtures.axes, "cohort_counts": self.cohort_counts}
        own |= self.nuisances.arrays("nuisances") | self.cohort_offsets.arrays("cohort_offsets")
        own |= storage.model_to_arrays(self.mixtures.stack)
        return {prefix + name: array for name, array in own.items()}

    @classmethod
    def restore(cls, arrays: Mapping[str, np.ndarray], settings: Mapping[str, Any], prefix: str) -> "Band":
        front_end, stack = (
            FrontEnd.from_json(settings["front_end"]),
            storage.model_from_arrays(arrays, "diag", prefix),
        )
        mixtures = Mixtures(front_end, arrays[prefix + "rotation"], stack)
        if prefix + "directions" in arrays:  # format 1 had eigenchannels, and no cohort
            cohort = borrowed_cohort(mixtures)
            return cls.of(
                mixtures, borrowing.nuisances(mixtures, arrays[prefix + "directions"], cohort), cohort
            )
        nuisances, offsets = (
            Packed.restore(arrays, prefix + name) for name in ("nuisances", "cohort_offsets")
        )
        return cls(mixtures, nuisances, arrays[prefix + "cohort_counts"], offsets)


@dataclass(frozen=True, eq=False)
class Background:
    """A model for telephone speech and, unless it was trained on nothing else, one for 16 kHz speech."""

    telephone: Band
    wide: Band | None = None

    @property
    def bands(self) -> dict[str, Band]:
        return {"telephone": self.telephone} | ({"wide": self.wide} if self.wide else {})

    def is_part_of(self, other: "Background") -> bool:
        """Whether its widest band is one of the other's."""
        means = (self.wide or self.telephone).mixtures.stack.means
        return any(np.array_equal(means, band.mixtures.stack.means) for band in other.bands.values())

    def settings(self) -> dict[str, Any]:
        return {name: {"front_end": asdict(band.mixtures.front_end)} for name, band in self.bands.items()}

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            key: array for name, band in self.bands.items() for key, array in band.arrays(f"{name}.").items()
        }

    @classmethod
    def restore(cls, arrays: Mapping[str, np.ndarray], settings: Mapping[str, Any]) -> "Background":
        return cls(**{name: Band.restore(arrays, own, f"{name}.") for name, own in settings.items()})

    def save(self, path: storage.PathLike, *, overwrite: bool = False) -> None:
        """Write the file, over nothing but another background unless ``overwrite``."""
        if not overwrite:
            storage.check_replaceable(path, "background", BACKGROUND_FORMAT)
        storage.write_file(path, "background", BACKGROUND_FORMAT, self.arrays(), self.settings())

    @classmethod
    def load(cls, path: storage.PathLike) -> "Background":
        arrays, header = storage.read_file(path, "background", BACKGROUND_FORMAT)
        try:
            return cls.restore(arrays, header)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold a valid background: {error}") from None


@cache
def packaged_background() -> Background:
    """The one that comes with jaxgmm, trained on 223 readers of LibriSpeech."""
    return Background.load(PACKAGED)


def borrowed_cohort(mixtures: Mixtures) -> np.ndarray:
    """The packaged cohort's sums, as these mixtures would have them."""
    bands = {band.mixtures.front_end.bandwidth_rate: band for band in packaged_background().bands.values()}
    lender = bands[mixtures.front_end.bandwidth_rate]
    return borrowing.carried_over(lender.cohort, lender.mixtures, mixtures)
