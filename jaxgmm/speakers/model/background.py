"""The background model: what speech in general is like, and so the yardstick for each speaker."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgmm import GMM, e_step, storage
from jaxgmm.speakers.frontend.views import FrontEnd
from jaxgmm.speakers.model.channels import Channels

BACKGROUND_FORMAT = 1
PACKAGED = Path(__file__).parents[1] / "data" / "background.safetensors"


@dataclass(frozen=True, eq=False)
class Band:
    """A front end, and for each of its V views a mixture of K components in D dimensions.

    Speech is reduced to *sums*, (V, K, 1 + D): each component's count of frames, and then the sum of their
    offsets from its mean in its own deviations. Sums add.

    Attributes:
        axes: (V, D, D), which turn frames into the coordinates in which the mixtures are diagonal.
        mixtures: a stack of V diagonal models.
        directions: (V, K, D, rank) the eigenchannels.
        channel_prior: the precision of their factors. Above 1, since voices share these directions too.
        relevance: the frames that a component needs to move halfway to a speaker's own mean.
        damping: a component's frames weigh ``count ** (1 - damping)``, so that no one long sound decides.
    """

    front_end: FrontEnd
    axes: np.ndarray
    mixtures: GMM
    directions: np.ndarray
    channel_prior: float = 2.0
    relevance: float = 8.0
    damping: float = 0.7

    @property
    def sums_shape(self) -> tuple[int, int, int]:
        views, components, width = self.mixtures.means.shape
        return views, components, 1 + width

    @cached_property
    def _means(self) -> np.ndarray:
        return np.asarray(self.mixtures.means)

    @cached_property
    def _deviations(self) -> np.ndarray:
        return np.sqrt(np.asarray(self.mixtures.variances))

    @cached_property
    def _channels(self) -> list[Channels]:
        return [Channels(directions.astype(np.float32)) for directions in self.directions]

    @cached_property
    def views(self) -> list[GMM]:
        """Each one's mixture, in NumPy arrays."""
        return [jax.device_get(self.mixtures)[view] for view in range(len(self.axes))]

    def raw_sums(self, stretch: np.ndarray) -> np.ndarray:
        """The sums of frames (V, N, D)."""
        stats = [e_step(*view) for view in zip(self.views, stretch @ self.axes, strict=True)]
        counts, first = np.array([own.counts for own in stats]), np.array([own.first for own in stats])
        return np.concatenate([counts[..., None], first / self._deviations], axis=-1)

    def sums(self, stretches: Sequence[np.ndarray]) -> np.ndarray:
        """The sums of each stretch, without its channel."""
        sums = np.stack([self.raw_sums(stretch) for stretch in stretches])
        for view, channels in enumerate(self._channels):
            sums[:, view, :, 1:] = channels.remove(
                sums[:, view, :, 0], sums[:, view, :, 1:], self.channel_prior
            )
        return sums

    def adapted_means(self, sums: np.ndarray) -> np.ndarray:
        """(V, K, D) the maximum a posteriori means of the speaker with these sums."""
        return self._means + self._deviations * sums[..., 1:] / (
            np.maximum(sums[..., :1], 0) + self.relevance
        )

    def summary(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Speech as one weighted frame for each component: frames (V, K, D) and weights (V, K)."""
        counts = sums[..., 0]
        frames = self._means + self._deviations * sums[..., 1:] / (counts[..., None] + 1e-3)
        return frames, counts / (counts + 1) ** self.damping

    def seconds(self, sums: np.ndarray) -> float:
        return round(float(sums[0, :, 0].sum(dtype=np.float64))) / self.front_end.frame_rate

    def is_from(self, background: "Background") -> bool:
        bands = (background.telephone, background.wide)
        return any(band and np.array_equal(band.directions, self.directions) for band in bands)

    def settings(self) -> dict[str, Any]:
        numbers = {name: getattr(self, name) for name in ("channel_prior", "relevance", "damping")}
        return {"front_end": asdict(self.front_end), **numbers}

    def arrays(self, prefix: str) -> dict[str, np.ndarray]:
        own = {prefix + "rotation": self.axes, prefix + "directions": self.directions}
        return own | storage.model_to_arrays(self.mixtures, prefix)

    @classmethod
    def restore(cls, arrays: Mapping[str, np.ndarray], settings: Mapping[str, Any], prefix: str) -> "Band":
        front_end = FrontEnd.from_json(settings["front_end"])
        band = cls(
            **{**settings, "front_end": front_end},
            axes=arrays[prefix + "rotation"],
            mixtures=storage.model_from_arrays(arrays, "diag", prefix),
            directions=arrays[prefix + "directions"],
        )
        views, components, width = band.mixtures.means.shape
        if (
            [view.width for view in front_end.views] != [width] * views
            or band.axes.shape != (views, width, width)
            or band.directions.shape[:-1] != (views, components, width)
        ):
            raise ValueError("the shapes of its background model do not fit its front end")
        return band


@dataclass(frozen=True, eq=False)
class Background:
    """A model for telephone speech and, unless it was trained on nothing else, one for 16 kHz speech."""

    telephone: Band
    wide: Band | None = None

    def save(self, path: storage.PathLike, *, overwrite: bool = False) -> None:
        """Write the file, over nothing but another background unless ``overwrite``."""
        if not overwrite:
            storage.check_replaceable(path, "background", BACKGROUND_FORMAT)
        bands = {name: band for name, band in vars(self).items() if band is not None}
        arrays = {
            key: value for name, band in bands.items() for key, value in band.arrays(f"{name}.").items()
        }
        header = {name: band.settings() for name, band in bands.items()}
        storage.write_file(path, "background", BACKGROUND_FORMAT, arrays, header)

    @classmethod
    def load(cls, path: storage.PathLike) -> "Background":
        arrays, header = storage.read_file(path, "background", BACKGROUND_FORMAT)
        try:
            return cls(
                **{name: Band.restore(arrays, settings, f"{name}.") for name, settings in header.items()}
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold a valid background: {error}") from None


@cache
def packaged_background() -> Background:
    """The one that comes with jaxgmm, trained on 223 readers of LibriSpeech."""
    return Background.load(PACKAGED)
