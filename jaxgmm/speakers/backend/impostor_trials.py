"""Calibrating a background, on simulated households whose members are each other's impostors."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jaxgmm.display import Progress
from jaxgmm.speakers.audio import RATE, augmentation
from jaxgmm.speakers.audio.augmentation import Session
from jaxgmm.speakers.backend.background import Background
from jaxgmm.speakers.backend.calibration import Calibration, Trials
from jaxgmm.speakers.backend.scoring import SpeakerModels
from jaxgmm.speakers.backend.speech import Speech
from jaxgmm.speakers.extraction import Extractor, shortfall
from jaxgmm.speakers.work import require_each

HOUSEHOLD_SIZE = 8
FEWEST_HOUSEHOLDS = 20  # and otherwise there is one for each speaker
ENROLMENT_SECONDS, CLIP_SECONDS = 25, (0.7, 8)
SHARING = 0.75  # of the households have one microphone and room; in the others, each clip has its own
UNSEEN_CHANNEL = 0.55  # of those have a kind of channel that NAP was not trained on, as real ones do
SPEEDS = (0.9, 1.1)  # which make more voices out of a few


def calibrated(
    background: Background,
    voice: Callable[[int], np.ndarray],
    speakers: int,
    noises: Sequence[np.ndarray],
    seed: int,
    progress: Progress,
) -> Background:
    """The background with each band's calibration fitted. ``voice`` gives a speaker's samples by number."""
    households = household_trials(background, voice, speakers, noises, seed, progress)
    bands = {}
    for name, band in background.bands.items():
        found = [own[name] for own in households if name in own]
        if not found:
            raise ValueError(
                "too little speech was found to calibrate on; give more speakers, or longer recordings"
            )
        sessions = np.repeat(range(len(found)), [len(own.scores) for own in found])
        trials = Trials(*map(np.concatenate, zip(*found, strict=True)))
        bands[name] = replace(band, calibration=Calibration.fit(trials, sessions))
    return Background(**bands, scorer=background.scorer)


def household_trials(
    background: Background,
    voice: Callable[[int], np.ndarray],
    speakers: int,
    noises: Sequence[np.ndarray],
    seed: int,
    progress: Progress,
) -> list[dict[str, Trials]]:
    """Each household's flat impostor trials, by band."""
    extractor = Extractor(background.ubms, keeps_frames=background.scorer.takes_frames)

    def household(index: int) -> dict[str, Trials]:
        random = np.random.default_rng([seed, index])
        members = random.permutation(speakers)[:HOUSEHOLD_SIZE]
        voices = [voice(member)[: ENROLMENT_SECONDS * RATE] for member in members]
        if speakers < HOUSEHOLD_SIZE:
            members = np.resize(members, HOUSEHOLD_SIZE)
            voices = [
                augmentation.at_speed(voices[n % speakers], random, SPEEDS) for n in range(len(members))
            ]
        recordings = _recorded(voices, noises, random)
        people, clips = ([extractor.of_chunks([own]) for own in part] for part in recordings)
        identities = members if speakers > 1 else np.arange(len(members))
        by_band = {name: _impostors(background, name, people, clips, identities) for name in background.bands}
        return {name: trials for name, trials in by_band.items() if trials is not None}

    return require_each(household, range(max(speakers, FEWEST_HOUSEHOLDS)), "Calibrating", progress)


def _recorded(
    voices: list[np.ndarray], noises: Sequence[np.ndarray], random: np.random.Generator
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each member's enrolment, and a clip of theirs."""
    clips = []
    for samples in voices:
        length = min(len(samples), round(RATE * np.exp(random.uniform(*np.log(CLIP_SECONDS)))))
        begin = random.integers(len(samples) - length + 1)
        clips.append(samples[begin : begin + length])
    if random.random() > SHARING:
        return voices, [augmentation.augment(clip, random, noises) for clip in clips]

    # NAP has seen the noises, so one is played at another speed.
    novel = (
        [augmentation.at_speed(noises[int(random.integers(len(noises)))], random, (0.7, 1.4))]
        if len(noises)
        else []
    )
    session = Session.drawn(random, novel)
    reflections = np.ones(1, np.float32)
    if random.random() < UNSEEN_CHANNEL:
        reflections = augmentation.early_reflections(random)
        session = replace(session, reverberation=None, noise=None) if random.random() < 0.5 else session
    recorded = [np.convolve(session.record(own, random), reflections) for own in (*voices, *clips)]
    return recorded[: len(voices)], recorded[len(voices) :]


def _impostors(
    background: Background, band: str, people: list[Speech], clips: list[Speech], identities: np.ndarray
) -> Trials | None:
    def usable(speech: list[Speech]) -> list[int]:
        return [index for index, own in enumerate(speech) if band in own.stats and not shortfall(own.seconds)]

    rows, columns = usable(clips), usable(people)
    is_impostor = identities[rows][:, None] != identities[columns][None]
    if is_impostor.sum() < 2:
        return None
    models = SpeakerModels(band, background.bands[band], [people[index] for index in columns])
    trials = models.trials([clips[index] for index in rows], background.scorer)
    return Trials(*(own[is_impostor] for own in trials))
