from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
from speakers.synthesis import ENROLLED, RATE, VOICES, speak

import jaxgmm
from jaxgmm.speakers import Background, Roster, train_background
from jaxgmm.speakers.frontend.detector import find_speech
from jaxgmm.speakers.frontend.spectra import spectra_of
from jaxgmm.speakers.model import borrowing, channels
from jaxgmm.speakers.model.background import PACKAGED, packaged_background
from jaxgmm.speakers.model.likeness import distances
from jaxgmm.speakers.model.packing import Packed
from jaxgmm.speakers.model.statistics import Mixtures


def frames_of(mixtures, voice):
    spectra = spectra_of(speak(voice, 3))
    return mixtures.front_end.frames(spectra, find_speech(spectra)) @ mixtures.axes


def test_the_packaged_data_is_small():
    assert sum(file.stat().st_size for file in PACKAGED.parent.iterdir()) < 12e6


def test_sums_give_the_same_means_as_adapt():
    mixtures = packaged_background().wide.mixtures
    frames = frames_of(mixtures, "ann")
    for view, model in enumerate(mixtures.models):
        means = mixtures.adapted(view, mixtures.sums(frames)[None], 8, ("means",)).means[0]
        np.testing.assert_allclose(
            means, jaxgmm.adapt(model, frames[view], 8, update=["means"]).means, atol=2e-3
        )


def test_the_default_score_is_the_voiceprints_cosine_in_the_cohort_s_deviations(enrolled):
    band, clip = packaged_background().wide, speak("ann", 3, 10)
    person = sum(enrolled.listener.hear([speak("ann", 8, take)]).sums["wide"] for take in (0, 1))
    heard, own = band.voiceprints(np.stack([enrolled.listener.hear([clip]).sums["wide"], person]))
    cohort = band.voiceprints(band.cohort).astype(np.float64) @ heard
    assert enrolled.identify(clip, RATE).score * distances(band, [person])[0] ** 0.75 == pytest.approx(
        (own @ heard - cohort.mean()) / cohort.std(), rel=0.05
    )


def test_shrinking_finds_planted_directions_and_levels_them():
    random = np.random.default_rng(0)
    planted = np.linalg.qr(random.normal(size=(300, 3))).Q.T
    rows = np.float32(
        random.normal(size=(4000, 300)) + (random.normal(size=(4000, 3)) * [20, 10, 5]) @ planted
    )
    found = channels.shrinking(rows, random)
    assert scipy.linalg.subspace_angles(found[:3].T, planted.T).max() < 0.1
    np.testing.assert_allclose(((rows - rows @ found.T @ found) @ planted.T).std(0), 1, atol=0.15)


def test_a_cohort_carried_to_the_same_mixtures_in_other_coordinates_is_little_changed():
    band = packaged_background().telephone
    own, order = band.mixtures, np.random.default_rng(0).permutation(128)
    stack = jaxgmm.GMM(
        own.stack.weights[:, order], -2 * own.stack.means[:, order], 4 * own.stack.variances[:, order]
    )
    carried = borrowing.carried_over(band.cohort[:5], own, Mixtures(own.front_end, -2 * own.axes, stack))
    expected = band.cohort[:5, :, order]
    assert np.corrcoef(carried[..., 1:].ravel(), -expected[..., 1:].ravel())[0, 1] > 0.85  # noise is added
    np.testing.assert_allclose(carried[..., 0].sum(-1), expected[..., 0].sum(-1), rtol=0.01)


def test_packing_is_within_half_a_step_and_keeps_zeros():
    values = (
        np.random.default_rng(0).normal(size=(3, 4, 9)).astype(np.float32)
        * np.float32([0, 1, 1e4])[:, None, None]
    )
    assert (np.abs(Packed.of(values).unpacked - values) <= np.abs(values).max(-1, keepdims=True) / 253).all()


def test_a_background_of_format_1_serves_a_roster_and_saves_again(tmp_path):
    Background.load(Path(__file__).with_name("background-format-1.safetensors")).save(tmp_path / "new")
    roster = Roster(tmp_path / "new")
    roster.enroll_many({name: speak(name, 8) for name in ENROLLED}, RATE)
    assert list(roster.background.bands) == ["telephone", "wide"]
    assert [roster.identify(speak(name, 3, 10), RATE).best for name in ENROLLED] == ENROLLED


def test_a_background_of_ones_own_serves_a_roster(tmp_path):
    speech = {
        name: scipy.signal.resample_poly(speak(name, 6, 20), 1, 2, window=("kaiser", 9)) for name in VOICES
    }
    train_background(speech, "em", 8, rate=8000).save(tmp_path / "own")
    assert Background.load(tmp_path / "own").wide is None
    roster = Roster(tmp_path / "own")
    roster.enroll_many({name: speak(name, 8) for name in ENROLLED}, RATE)
    assert [roster.identify(speak(name, 3, 10), RATE).speaker for name in ENROLLED] == ENROLLED


def test_too_little_speech_for_a_background():
    with pytest.raises(ValueError, match=r"128 components needs at least 25\.6 s"):
        train_background({"ann": speak("ann", 3)}, rate=RATE)
