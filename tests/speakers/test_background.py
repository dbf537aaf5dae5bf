from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import scipy.stats
from speakers.synthesis import ENROLLED, RATE, VOICES, extracted, speak

import jaxgmm
from jaxgmm.speakers import Background, Roster, train_background
from jaxgmm.speakers.backend import supervectors
from jaxgmm.speakers.backend.background import packaged_background
from jaxgmm.speakers.backend.calibration import FITTED_RELIABILITY, Calibration, Quality
from jaxgmm.speakers.backend.quality import shared_transients
from jaxgmm.speakers.backend.quantisation import Quantised
from jaxgmm.speakers.backend.sessions import fit_session_model
from jaxgmm.speakers.backend.threshold import (
    INDIVIDUAL_NOISE_SHARE,
    INTRACLASS_CORRELATION,
    PRIOR_DEGREES_OF_FREEDOM,
    ImpostorDistribution,
    roster_threshold,
)
from jaxgmm.speakers.backend.ubm import PACKAGED
from jaxgmm.speakers.features.spectra import spectra_of
from jaxgmm.speakers.features.vad import speech_frames


def test_the_packaged_data_is_small():
    assert sum(file.stat().st_size for file in PACKAGED.parent.iterdir()) < 12e6


def test_first_order_statistics_give_the_same_means_as_adapt():
    ubm, spectra = packaged_background().wide.ubm, spectra_of(speak("ann", 3))
    frames = ubm.frames(spectra, speech_frames(spectra))
    adapted = jaxgmm.map_step(ubm.e_step(frames), 8, ["means"])
    for stream, model in enumerate(ubm.by_stream):
        expected = jaxgmm.adapt(model, frames[stream], 8, update=["means"]).means
        np.testing.assert_allclose(adapted.means[stream], expected, atol=2e-3)
    with pytest.raises(ValueError, match="no second moments"):
        jaxgmm.map_step(ubm.e_step(frames))


def test_the_default_score_is_the_product_of_compensated_supervectors(enrolled):
    nap, clip = packaged_background().wide.nap, speak("ann", 3, 10)
    person = sum(extracted(enrolled, speak("ann", 8, take)).stats["wide"] for take in (0, 1))

    def embedding(stats):
        offsets = (
            np.float64(stats.first) / np.sqrt(stats.model.variances) / (stats.counts[..., None] + 2) ** 0.75
        )
        squares = (offsets**2).sum(-1, keepdims=True)
        offsets /= np.sqrt(1 + squares / (0.49 * squares.mean(1, keepdims=True)))
        vector = (offsets / np.sqrt(6 * (offsets**2).sum((1, 2), keepdims=True))).ravel() - nap.mean
        return vector - nap.directions.values[0].T @ (nap.directions.values[0] @ vector)

    expected = embedding(person) @ embedding(extracted(enrolled, clip).stats["wide"])
    assert enrolled.identify(clip, RATE).score == pytest.approx(expected, abs=1e-4)


def test_nap_finds_planted_directions_and_shrinks_them():
    random, stds = np.random.default_rng(0), np.array([20, 10, 5])
    planted = np.linalg.qr(random.normal(size=(300, 3))).Q.T
    rows = np.float32(random.normal(size=(4000, 300)) + (random.normal(size=(4000, 3)) * stds) @ planted)
    trainer = supervectors.NAPTrainer(300, speakers=1)
    for speaker in np.split(rows, 40):
        trainer.add(speaker + np.float32(random.normal(size=300)))
    found = trainer.fit().directions.values[0]
    assert scipy.linalg.subspace_angles(found[-3:].T, planted.T).max() < 0.1
    expected = (stds**2 + 1) ** (0.5 - supervectors.WHITENING_POWER)
    np.testing.assert_allclose(((rows - rows @ found.T @ found) @ planted.T).std(0), expected, rtol=0.1)


def test_session_vectors_follow_sessions_and_not_speakers():
    random, speakers = np.random.default_rng(0), []
    voice, session, unseen = np.eye(40)[:3]
    for _ in range(300):
        sessions = np.repeat(random.normal(size=3), 2)[:, None] * session
        speakers.append(random.normal() * voice + sessions + random.normal(0, 0.1, (6, 40)))
    model = fit_session_model(speakers)
    of_voice, of_session = model.vectors(np.array([voice, session]) + model.mean)
    assert of_session @ of_session == pytest.approx(1, abs=0.2) and of_voice @ of_voice < 0.01
    distances = model.distances(np.array([voice, session, unseen]) + model.mean)
    assert distances[2] > 10 * distances[1] > 10 * distances[0]


def test_a_match_in_few_components_is_a_transient_and_one_in_all_is_not():
    person, other = np.random.default_rng(0).normal(size=(2, 200, 40)) / np.sqrt(200 * 40)
    ticking = np.where(np.arange(200)[:, None] < 20, person, other)
    clips = np.stack([ticking, 0.1 * person + other, person, other])
    of_tick, *others = shared_transients(clips, np.stack([person] * 2000), np.ones((4, 2000)))[:, -1]
    # A tenth of the components have a cosine of 1, which is 0.6 beyond the mean and the allowance.
    assert of_tick == pytest.approx(0.1 * 0.6, rel=0.15) and max(others) < 0.002


def test_a_calibration_recovers_its_parameters_and_keeps_its_rate():
    random, count = np.random.default_rng(0), 200_000
    quality = Quality(
        random.uniform(0.1, FITTED_RELIABILITY, count), *random.exponential(0.01, (3, count)), np.zeros(count)
    )
    channel, noise = 2 * quality.channel, 3 * quality.steady_noise
    means = 0.01 + channel + noise + quality.transients
    # The saturation is the scores' own standard deviation, which is about this.
    stds = 0.01 + 0.03 * np.tanh(channel / 0.048) + 0.02 * quality.reliability * np.tanh(noise / 0.048)
    scores = random.normal(means, stds)
    fitted = Calibration.fit(scores, quality, baseline=0.01)
    assert (fitted.channel, fitted.steady_noise, fitted.transients) == pytest.approx((2, 3, 1), rel=0.05)
    assert (fitted.std, fitted.channel_std, fitted.noise_std) == pytest.approx((0.01, 0.03, 0.02), rel=0.05)
    thresholds = fitted.predict(quality).threshold(0.05)
    assert np.mean(scores >= thresholds) == pytest.approx(0.05, abs=0.003)


def prediction(means, std, base_std, noise_std=0):
    return ImpostorDistribution(*np.broadcast_arrays(means, std, 0, base_std, noise_std, 0))


@pytest.mark.parametrize("noise_std", [0, 0.03])
@pytest.mark.parametrize("size", [1, 5, 20])
def test_a_roster_keeps_the_rate_when_scores_share_an_effect_of_the_clip(size, noise_std):
    random, std = np.random.default_rng(0), 0.02 + noise_std
    residual_std = np.sqrt(1 - INTRACLASS_CORRELATION) * (0.02 + INDIVIDUAL_NOISE_SHARE * noise_std)
    effects = random.normal(0.3, np.sqrt(std**2 - residual_std**2), (4000, 1))
    precisions = random.chisquare(PRIOR_DEGREES_OF_FREEDOM, (4000, 1)) / PRIOR_DEGREES_OF_FREEDOM
    scores = -np.sort(-random.normal(effects, residual_std / np.sqrt(precisions), (4000, size)))
    # The closest person's own prediction is lower, and the others' make up for it, so that it is no floor.
    means = 0.3 + 0.2 * (1 - size * (np.arange(size) == 0))
    predicted = prediction(means, std, 0.02, noise_std)
    thresholds = [roster_threshold(predicted, own[1:], np.zeros(size), 0.05) for own in scores]
    assert 0.04 < np.mean(scores[:, 0] >= thresholds) < 0.07


@pytest.mark.parametrize(("level", "std_left"), [(0.06, 0.03), (-0.02, 0.01)])
def test_the_others_update_the_threshold_as_the_posterior_predictive_does(level, std_left):
    """Low scores also take away the spread that came with the predicted offset."""
    others, share = np.random.default_rng(0).normal(level, 0.01, 19), 1 - INTRACLASS_CORRELATION
    covariance = 0.03**2 * (INTRACLASS_CORRELATION + share * np.eye(20))
    weights = np.linalg.solve(covariance[1:, 1:], covariance[1:, 0])
    mean = 0.019 + weights @ (others - 0.019)
    effect_variance = INTRACLASS_CORRELATION * 0.03**2 - weights @ covariance[1:, 0]
    residual_variance = np.average(
        [share * std_left**2, others.var(ddof=1)], weights=[PRIOR_DEGREES_OF_FREEDOM, 18]
    )
    predicted = prediction(np.r_[-0.38, np.full(19, 0.04)], 0.03, 0.01)
    threshold = roster_threshold(predicted, others, np.zeros(20), 0.05)
    degrees_of_freedom = PRIOR_DEGREES_OF_FREEDOM + 18
    expected = scipy.stats.t(degrees_of_freedom, mean, np.sqrt(residual_variance + effect_variance))
    assert threshold == pytest.approx(expected.ppf(0.95 ** (1 / 20)), abs=3e-4)  # the expansion's error
    deviate = NormalDist().inv_cdf(0.95 ** (1 / 20))
    expansion = deviate + (deviate**3 + deviate) / (4 * degrees_of_freedom)
    assert threshold == pytest.approx(mean + np.sqrt(residual_variance + effect_variance) * expansion)


@pytest.mark.parametrize(
    ("noise_levels", "rejected"), [([0.5, 0, 0, 0, 0], 0.95), ([0.5] * 5, 0.95**1.5), ([0] * 5, 0.95**2)]
)
def test_the_others_do_not_hide_an_offset_that_only_the_closest_has(noise_levels, rejected):
    predicted = prediction([0.2, 0, 0, 0, 0], 0.02, 0.02)
    threshold = roster_threshold(predicted, np.zeros(4), np.array(noise_levels), 0.05)
    assert threshold == pytest.approx(NormalDist(0.2, 0.02).inv_cdf(rejected))


def test_quantising_is_within_half_a_step_and_keeps_zeros():
    values = np.float32(
        np.random.default_rng(0).normal(size=(3, 4, 9)) * np.array([0, 1, 1e4])[:, None, None]
    )
    assert (np.abs(Quantised.of(values).values - values) <= np.abs(values).max(-1, keepdims=True) / 253).all()


def test_a_background_of_format_1_serves_a_roster_and_saves_again(tmp_path):
    Background.load(Path(__file__).with_name("background-format-1.safetensors")).save(tmp_path / "new")
    roster = Roster(tmp_path / "new")
    roster.enroll_many({name: speak(name, 8) for name in ENROLLED}, RATE)
    assert list(roster.background.bands) == ["telephone", "wide"]
    assert [roster.identify(speak(name, 3, 10), RATE).best for name in ENROLLED] == ENROLLED


@pytest.mark.parametrize("scorer", [None, "ratio"])
def test_a_background_of_ones_own_has_its_own_calibration(tmp_path, scorer):
    speech = {
        name: scipy.signal.resample_poly(speak(name, 6, 20), 1, 2, window=("kaiser", 9)) for name in VOICES
    }
    train_background(speech, "em", 8, scorer=scorer, rate=8000).save(tmp_path / "own")
    roster = Roster(tmp_path / "own")
    assert roster.background.wide is None and roster.scorer == jaxgmm.scorer(scorer or "cosine")
    assert roster.background.telephone.calibration != packaged_background().telephone.calibration
    roster.enroll_many({name: speak(name, 8) for name in ENROLLED}, RATE)
    found = [roster.identify(speak(name, 3, 10), RATE) for name in ENROLLED]
    assert [each.best if scorer else each.speaker for each in found] == ENROLLED
    assert all(each.score == max(each.scores.values()) for each in found)


def test_too_little_speech_for_a_background():
    with pytest.raises(ValueError, match=r"128 components needs at least 25\.6 s"):
        train_background({"ann": speak("ann", 3)}, rate=RATE)
