"""Embedders: plugins that turn speech into a vector, usually by a neural network."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from jaxgmm import registry
from jaxgmm.speakers.features.spectra import HOP
from jaxgmm.storage import PathLike

LEVEL = 0.05  # the root mean square that an embedder is given: the -26 dB of speech codecs' tests
LEAST_SAMPLES = 1600
MARGIN_FRAMES = 8  # kept on each side of the speech


@dataclass(frozen=True)
class Embedder:
    """A speaker embedding: a frozen dataclass of options, with one method.

    A roster adds the cosine between embeddings to the mixtures' score, and :func:`diarize` clusters on both.
    That fusion is fitted by :func:`train_background`, and kept in the background.

    Attributes:
        background: the file of a background that was fitted with this embedder, if its package brings one.
            It is used wherever no other is given.

    Example:
        >>> class MeanSpectrum(jaxgmm.speakers.Embedder):
        ...     def embed(self, samples):
        ...         frames = samples[: len(samples) // 64 * 64].reshape(-1, 64)
        ...         return np.log(np.abs(np.fft.rfft(frames)).mean(0))
        >>> MeanSpectrum().embed(np.random.default_rng(0).normal(size=16_000)).shape
        (33,)
    """

    background: ClassVar[PathLike | None] = None

    def embed(self, samples: np.ndarray) -> ArrayLike:
        """The embedding of one person's speech. Several threads may call it at once.

        Args:
            samples: from 0.1 to 30 s at 16 kHz, and mostly 1 to 3 s, as a float32 vector with a root mean
                square of 0.05. Long pauses have been cut out.

        Returns:
            A finite vector, always of one length. Only its direction counts.

        Example:
            >>> jaxgmm.speakers.embedder("resemblyzer").embed(samples).shape  # doctest: +SKIP
            (256,)
        """
        raise NotImplementedError(f"{type(self).__name__} must define embed(self, samples)")


def embedder(name: str | Embedder, /, **options: Any) -> Embedder:
    """Make an embedder by name, with options.

    Args:
        name: one of ``jaxgmm.plugins().embedders``. An instance is checked and returned as it is.
        **options: the fields of the embedder's class.

    Returns:
        An :class:`Embedder`, to pass as ``embedder=``.

    Raises:
        ValueError: if the name or an option is unknown, in which case the message lists the known ones; or if
            two plugins claim the name, or an option is not hashable.

    Example:
        >>> jaxgmm.speakers.embedder("resemblyzer")  # doctest: +SKIP
        Resemblyzer()
    """
    return registry.resolve("embedder", Embedder, name, options)


def register_embedder(name: str, factory: Callable[..., Embedder]) -> None:
    """Name an embedder in this process, without packaging it. Registering the name again replaces it.

    Args:
        name: the name for ``embedder=``, which rosters and backgrounds save.
        factory: a subclass of :class:`Embedder`, or a function that makes an instance from keyword options.

    Raises:
        ValueError: if an installed plugin has the name.

    Example:
        >>> class Mine(jaxgmm.speakers.Embedder):
        ...     pass
        >>> jaxgmm.speakers.register_embedder("mine", Mine)
        >>> jaxgmm.speakers.embedder("mine")
        Mine()
        >>> del jaxgmm.plugins().embedders["mine"]  # frees the name
    """
    registry.plugins().register("embedder", name, factory)


def embed_frames(
    plugin: Embedder, samples: np.ndarray, frames: np.ndarray, size: int | None = None
) -> np.ndarray:
    """The embedding, of length 1, of these speech frames of a block. It must have any ``size`` given."""
    kept = np.unique(frames[:, None] + np.arange(1 - MARGIN_FRAMES, 2 + MARGIN_FRAMES))
    hops = samples[: len(samples) // HOP * HOP].reshape(-1, HOP)
    speech = hops[kept[(kept >= 0) & (kept < len(hops))]].ravel().astype(np.float64)
    speech = np.resize(speech, max(len(speech), LEAST_SAMPLES))
    speech = LEVEL * (speech - speech.mean()) / (speech.std() or 1)
    vector = unit_embedding(plugin, speech.astype(np.float32))
    if size not in (None, len(vector)):
        raise ValueError(
            f"{type(plugin).__name__} now gives {len(vector)} numbers, but gave {size} when the background "
            "was fitted; install the model that it was fitted with"
        )
    return vector


def unit_embedding(plugin: Embedder, samples: np.ndarray) -> np.ndarray:
    vector = np.asarray(plugin.embed(samples), np.float64)
    if vector.ndim != 1 or not 0 < np.linalg.norm(vector) < np.inf:
        raise ValueError(
            f"{type(plugin).__name__}.embed must return one finite vector that is not zero; "
            f"got shape {vector.shape} and length {np.linalg.norm(vector):g}"
        )
    return (vector / np.linalg.norm(vector)).astype(np.float32)
