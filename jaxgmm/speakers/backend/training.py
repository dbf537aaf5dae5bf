"""Training a background: its UBMs, then NAP and the session model, and then the calibration.

Each stage reads the recordings afresh, a speaker at a time. Memory is bounded by the limit on hours.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, TypeVar

import jax
import numpy as np

import jaxgmm
from jaxgmm import GMM
from jaxgmm.display import Progress, quiet
from jaxgmm.speakers import audio
from jaxgmm.speakers.audio import RATE, BadRecording, augmentation
from jaxgmm.speakers.audio.corpus import recordings_of, speakers_of
from jaxgmm.speakers.backend.background import Background, Band
from jaxgmm.speakers.backend.calibration import Calibration
from jaxgmm.speakers.backend.impostor_trials import calibrated
from jaxgmm.speakers.backend.quantisation import Quantised
from jaxgmm.speakers.backend.scorers import DEFAULT_SCORER, ScorerChoice
from jaxgmm.speakers.backend.sessions import fit_session_model, occupancy_vector
from jaxgmm.speakers.backend.supervectors import fit_nap, nuisance_rows, supervector
from jaxgmm.speakers.backend.ubm import UBM
from jaxgmm.speakers.features.bandwidth import is_wideband
from jaxgmm.speakers.features.spectra import FRAME_RATE, spectra_of
from jaxgmm.speakers.features.streams import FRONT_ENDS, FrontEnd, segments_of
from jaxgmm.speakers.features.vad import speech_frames
from jaxgmm.speakers.work import attempt_each, require_each

T = TypeVar("T")

TRAINER, COMPONENTS = "common-axes", 128
# Bounds on the audio used, and so on the time. More speakers help more than more of each.
MOST_SPEAKERS, MOST_HOURS, MOST_SECONDS_EACH = 6000, 16, 300
MOST_NOISES, NOISE_SECONDS = 500, 10
MOST_HELD_OUT = 200  # speakers, for the calibration
COPIES = 2  # of each recording, in simulated sessions
UBM_FRAMES = 2**18
FRAMES_PER_COMPONENT = 20
LEAST_FRAMES = 25  # of speech in a recording
RELATIVE_FLOOR = 0.01


def train_background(
    speech: Any,
    trainer: str | jaxgmm.Trainer = TRAINER,
    components: int = COMPONENTS,
    *,
    noise: Any = None,
    scorer: str | jaxgmm.Scorer | None = None,
    rate: float | None = None,
    seed: int = 0,
    progress: Progress = quiet,
) -> Background:
    """Train and calibrate a background on the speech of many people, who will not be enrolled.

    It uses at most 6,000 speakers and 16 hours, shared equally, and five minutes of anyone. Each recording
    is also used in two simulated sessions. A quarter of the speakers, up to 200, are held out to calibrate
    on. Supervectors wait in a temporary file, which takes about 150 MB for each hour.

    Args:
        speech: a folder with a sub-folder or a file for each speaker, a list of such folders, or
            ``{name: [recordings]}``.
        trainer: for the UBMs. Its models must be diagonal, or have shared axes.
        components: the size of each UBM.
        noise: a folder or a list of other sounds, to mix into the speech.
        scorer: the one to calibrate, which then decides whether a clip gets a name. By default ``cosine``.
        rate: the sample rate of any arrays.
        seed: the same seed gives the same result.
        progress: called with the task, how much of it is done, and how much there is.

    Returns:
        A background with a telephone band, and a wide one if most of the speech is wideband.

    Raises:
        BadRecordings: if any recording cannot be read.
        ValueError: if there is too little speech for so many components.

    Example:
        >>> background = jaxgmm.speakers.train_background("many-people", noise="sounds")  # doctest: +SKIP
        >>> roster = jaxgmm.speakers.Roster(background)  # doctest: +SKIP
    """
    trainer, choice = jaxgmm.trainer(trainer), ScorerChoice.of(scorer or DEFAULT_SCORER)
    corpus = _Corpus.of(speech, noise, rate, seed, progress)
    ubms, seconds = _train_ubms(corpus, trainer, components)
    held_out = _held_out(seconds)
    training = [index for index in np.flatnonzero(seconds).tolist() if index not in held_out]
    background = Background(**_train_bands(corpus, training, ubms), scorer=choice)
    calibrating = held_out or training

    def voice(index: int) -> np.ndarray:
        return np.concatenate(corpus.recordings(calibrating[index]))

    return calibrated(background, voice, len(calibrating), corpus.noises, seed, progress)


def _at_most(items: list[T], most: int) -> list[T]:
    return items[:: -(-len(items) // most)]


def _held_out(seconds: np.ndarray) -> list[int]:
    """Every other one of the speakers with most speech, since calibration needs long enrolments."""
    speakers = int(np.count_nonzero(seconds))
    count = min(speakers // 4, MOST_HELD_OUT) if speakers >= 16 else 0
    return np.argsort(-seconds, stable=True)[1 : 2 * count : 2].tolist()


class _Recording(NamedTuple):
    spectra: np.ndarray
    speech: np.ndarray  # the indices of its frames

    @classmethod
    def of(cls, samples: np.ndarray) -> "_Recording":
        spectra = spectra_of(samples)
        speech = speech_frames(spectra)
        return cls(spectra, speech if len(speech) >= LEAST_FRAMES else speech[:0])


@dataclass(frozen=True)
class _Corpus:
    speakers: Sequence[Sequence[Any]]
    noises: Sequence[np.ndarray]
    seed: int
    progress: Progress

    @classmethod
    def of(cls, speech: Any, noise: Any, rate: float | None, seed: int, progress: Progress) -> "_Corpus":
        """From the arguments of ``train_background``."""
        groups = speech if isinstance(speech, list | tuple) else [speech]
        speakers = [own for group in groups for own in speakers_of(group, rate, loose_files=True).values()]
        if not speakers:
            raise ValueError("speech must name at least one folder of speakers")
        sounds = [] if noise is None else _at_most(recordings_of(noise, rate, "noise"), MOST_NOISES)
        noises = require_each(
            lambda own: audio.read(own, RATE, NOISE_SECONDS * RATE), sounds, "Reading", progress
        )
        return cls(_at_most(speakers, MOST_SPEAKERS), [own for own in noises if len(own)], seed, progress)

    def recordings(self, speaker: int) -> list[np.ndarray]:
        """The beginning of their speech, in blocks."""
        left = round(min(MOST_HOURS * 3600 / len(self.speakers), MOST_SECONDS_EACH) * RATE)
        blocks: list[np.ndarray] = []
        for source in self.speakers[speaker]:
            if left > 0:
                samples = audio.read(source, RATE, left)
                blocks += audio.blocks([samples])
                left -= len(samples)
        return blocks

    def versions(self, speaker: int, copies: int) -> Iterator[list[dict[str, _Recording]]]:
        """For each recording with speech, the original and then its copies, in each band that it has."""
        random = np.random.default_rng([self.seed, copies, speaker])
        for samples in self.recordings(speaker):
            original = _Recording.of(samples)
            if not len(original.speech):
                continue
            bands = ["telephone", "wide"] if is_wideband(original.spectra[original.speech]) else ["telephone"]
            versions = [dict.fromkeys(bands, original)]
            for _ in range(copies):
                copy = augmentation.augment(samples, random, self.noises)
                versions.append(dict.fromkeys(bands, _Recording.of(copy)))
                if random.random() < 0.5:
                    versions[-1]["telephone"] = _Recording.of(augmentation.telephone(copy, random))
            yield versions


def _train_ubms(corpus: _Corpus, trainer: jaxgmm.Trainer, k: int) -> tuple[dict[str, UBM], np.ndarray]:
    """Each band's UBM, and each speaker's seconds of speech. Half of the frames are augmented."""
    quota = -(-UBM_FRAMES // len(corpus.speakers))

    def sample(speaker: int) -> tuple[dict[str, int], dict[str, np.ndarray]]:
        random = np.random.default_rng([corpus.seed, speaker])
        counts, frames = dict.fromkeys(FRONT_ENDS, 0), {band: list[np.ndarray]() for band in FRONT_ENDS}
        is_small = quota > 10 * FRAME_RATE  # then every frame is wanted, from the original and the copy
        for versions in corpus.versions(speaker, copies=int(is_small or speaker % 2)):
            for band, original in versions[0].items():
                counts[band] += len(original.speech)
                for spectra, speech in (version[band] for version in versions[0 if is_small else -1 :]):
                    frames[band] += [FRONT_ENDS[band].frames(spectra, rows) for rows in segments_of(speech)]
        joined = {band: np.hstack(own) for band, own in frames.items() if own}
        return counts, {
            band: own[:, random.permutation(own.shape[1])[:quota]] for band, own in joined.items()
        }

    samples = require_each(sample, range(len(corpus.speakers)), "Sampling frames", corpus.progress)
    counts = {band: np.array([own[band] for own, _ in samples]) for band in FRONT_ENDS}
    found, needed = counts["telephone"].sum() / FRAME_RATE, max(k, 1) * FRAMES_PER_COMPONENT / FRAME_RATE
    if found < needed:
        raise ValueError(
            f"a background of {k} components needs at least {needed:.1f} s of speech, "
            f"and there is {found:.1f} s; give more, or fewer components"
        )

    def train(band: str) -> UBM:
        frames = np.hstack([own.pop(band) for _, own in samples if band in own])
        return _fit_ubm(FRONT_ENDS[band], frames, trainer, k, corpus)

    is_mostly_wide = 2 * counts["wide"].sum() > counts["telephone"].sum()
    bands = ["telephone", "wide"] if is_mostly_wide else ["telephone"]
    return {band: train(band) for band in bands}, counts["telephone"] / FRAME_RATE


def _fit_ubm(
    front_end: FrontEnd, frames: np.ndarray, trainer: jaxgmm.Trainer, k: int, corpus: _Corpus
) -> UBM:
    def fit(x: np.ndarray) -> tuple[np.ndarray, GMM]:
        """The shared axes, and the diagonal model of frames that were multiplied by them."""
        floor = RELATIVE_FLOOR * float(x.var(0).min())
        model = jaxgmm.fit(x, k, trainer, floor=floor, tolerance=5e-3, key=corpus.seed).model
        if model.family.own_axes or model.loadings is not None:
            raise ValueError(
                "a background needs diagonal components or shared axes; this trainer gave others"
            )
        axes = np.eye(x.shape[1], dtype=np.float32) if model.axes is None else np.asarray(model.axes)
        return axes, GMM(model.weights, np.asarray(model.means) @ axes, model.variances)

    task = f"Fitting the UBM at {front_end.bandwidth_rate // 1000} kHz"
    transforms, mixtures = zip(*require_each(fit, list(frames), task, corpus.progress), strict=True)
    return UBM(front_end, np.stack(transforms), jax.device_get(jaxgmm.stack(mixtures)))


class _Segments(NamedTuple):
    """One speaker's, in one band."""

    supervectors: np.ndarray
    occupancies: np.ndarray


class _BackEndTrainer:
    """Takes one speaker at a time. The rows for NAP are too many to hold, so they wait in a file."""

    def __init__(self, ubm: UBM, speakers: int, file: IO[bytes]) -> None:
        self._ubm, self._speakers, self._file, self._count = ubm, speakers, file, 0
        self._sum, self._scales = np.zeros(ubm.mixtures.means.size), list[np.ndarray]()
        self._occupancies: list[np.ndarray] = []

    def add(self, segments: _Segments) -> None:
        self._occupancies.append(segments.occupancies)
        rows = Quantised.of(nuisance_rows(segments.supervectors, self._speakers))
        self._file.write(rows.integers.tobytes())
        self._scales.append(rows.scales)
        self._sum += segments.supervectors.sum(0)
        self._count += len(rows.scales)

    def __iter__(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        for scales in np.array_split(np.concatenate(self._scales), -(-self._count // 512)):
            integers = np.frombuffer(self._file.read(len(scales) * len(self._sum)), np.int8)
            yield integers.reshape(len(scales), -1) * scales

    def fit(self, seed: int) -> Band:
        mean = (self._sum / self._count).astype(np.float32)
        nap = fit_nap(self, mean, self._count, np.random.default_rng(seed))
        return Band(self._ubm, nap, fit_session_model(self._occupancies), Calibration())


def _train_bands(corpus: _Corpus, speakers: list[int], ubms: Mapping[str, UBM]) -> dict[str, Any]:
    def segments_by_band(speaker: int) -> dict[str, _Segments]:
        found: dict[str, list[tuple[Any, ...]]] = {band: [] for band in ubms}
        versions = (version for each in corpus.versions(speaker, COPIES) for version in each)
        for version in versions:
            for band in version.keys() & ubms.keys():
                ubm, (spectra, speech) = ubms[band], version[band]
                for rows in segments_of(speech):
                    stats = ubm.e_step(ubm.frames(spectra, rows))
                    found[band].append((supervector(stats), occupancy_vector(stats)))
        return {band: _Segments(*map(np.array, zip(*own, strict=True))) for band, own in found.items() if own}

    with ExitStack() as stack:
        trainers = {
            band: _BackEndTrainer(ubm, len(speakers), stack.enter_context(tempfile.TemporaryFile()))
            for band, ubm in ubms.items()
        }
        for by_band in attempt_each(segments_by_band, speakers, "Simulating sessions", corpus.progress):
            if isinstance(by_band, BadRecording):
                raise by_band
            for band, segments in by_band.items():
                trainers[band].add(segments)
        corpus.progress("Fitting NAP", 0, None)
        return {band: trainer.fit(corpus.seed) for band, trainer in trainers.items()}
