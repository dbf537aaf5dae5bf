import numpy as np
import pytest
import scipy.linalg
import scipy.signal
from speakers.synthesis import ENROLLED, RATE, VOICES, speak

import jaxgmm
from jaxgmm.speakers import Background, Roster, train_background
from jaxgmm.speakers.model.background import PACKAGED, packaged_background
from jaxgmm.speakers.model.channels import Channels, learn_channels
from jaxgmm.speakers.model.scoring import Matcher


def stretch_of(band, voice):
    spectra = band.front_end.spectra(speak(voice, 3))
    return next(band.front_end.stretches(spectra, band.front_end.find_speech(spectra)))


def test_the_packaged_file_is_small():
    assert PACKAGED.stat().st_size < 5e6


def test_sums_give_the_same_means_as_adapt():
    band = packaged_background().wide
    stretch = stretch_of(band, "ann")
    for view, means in enumerate(band.adapted_means(band.raw_sums(stretch))):
        model = jaxgmm.adapt(
            band.mixtures[view], stretch[view] @ band.axes[view], band.relevance, update=["means"]
        )
        np.testing.assert_allclose(means, model.means, atol=2e-3)


@pytest.mark.parametrize("top", [1, 5])
def test_matching_is_the_ratio_with_each_frame_held_to_its_component(top):
    band = packaged_background().wide
    sums = np.stack([band.raw_sums(stretch_of(band, voice)) for voice in ENROLLED]).astype(np.float64)
    counts, shifts = sums[0, ..., :1], sums[..., 1:] / (sums[..., :1] + band.relevance)
    weights = counts / (counts + 1) ** band.damping
    gains = shifts * sums[0, ..., 1:] / (counts + 1e-3) - shifts**2 / 2
    expected = np.log(np.exp((weights * gains).sum((2, 3)) / weights.sum((1, 2))).mean(1))
    means = [band.adapted_means(each.astype(np.float32)) for each in sums]
    np.testing.assert_allclose(
        Matcher(band, jaxgmm.scorer("ratio", top=top), means).scores(sums[0]), expected, atol=1e-3
    )


def test_removing_a_channel_is_ridge_regression():
    random = np.random.default_rng(0)
    directions, counts, first = (
        random.normal(size=(5, 4, 2)),
        random.uniform(1, 9, 5),
        random.normal(size=(5, 4)),
    )
    roots = np.sqrt(counts)[:, None]
    design = np.vstack([(roots[..., None] * directions).reshape(20, 2), 3 * np.eye(2)])
    factors = np.linalg.lstsq(design, np.append(first / roots, [0, 0]))[0]
    removed = Channels(directions).remove(counts[None], first[None], prior=9)[0]
    np.testing.assert_allclose(removed, first - counts[:, None] * (directions @ factors), atol=1e-6)


def test_planted_channels_are_found_and_speakers_are_not():
    random, speakers = np.random.default_rng(0), np.repeat(np.arange(30), 10)
    planted, counts = random.normal(0, 0.5, (6, 4, 2)), random.uniform(20, 60, (300, 6))
    offsets = random.normal(size=(30, 6, 4))[speakers] + np.einsum(
        "kdr,nr->nkd", planted, random.normal(size=(300, 2))
    )
    first = counts[..., None] * offsets + np.sqrt(counts)[..., None] * random.normal(size=offsets.shape)
    learnt = learn_channels(counts, first, speakers, 2, random).directions
    assert scipy.linalg.subspace_angles(learnt.reshape(24, 2), planted.reshape(24, 2)).max() < 0.1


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
