"""PLDA and VBx, against their definitions and on data drawn from their model."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from jaxgmm.speakers.backend import plda
from jaxgmm.speakers.diarization import vbx
from jaxgmm.speakers.diarization.clustering import cluster_segments
from jaxgmm.speakers.diarization.linking import average_linkage

SIZE = 40
MODEL = plda.PLDA(np.zeros(SIZE), np.eye(SIZE), np.linspace(1, 6, SIZE), np.diag(np.linspace(1, 0.1, SIZE)))


def drawn(random, variances, count):
    return random.normal(size=(count, SIZE)) * np.sqrt(variances)


def test_fitting_recovers_the_three_covariances_in_any_basis():
    random = np.random.default_rng(0)
    mixing = np.eye(SIZE) + 0.05 * random.normal(size=(SIZE, SIZE))
    speakers = [
        [
            (own + session + drawn(random, 1, 4)) @ mixing + 3
            for session in drawn(random, np.diag(MODEL.session), 12)
        ]
        for own in drawn(random, MODEL.speaker, 1500)
    ]
    fitted = plda.fit_plda(speakers)
    back = np.linalg.inv(mixing @ fitted.transform)
    np.testing.assert_allclose(back.T @ back, np.eye(SIZE), atol=0.05)
    np.testing.assert_allclose(back.T @ fitted.session @ back, MODEL.session, atol=0.1)
    np.testing.assert_allclose(np.diag(back.T * fitted.speaker @ back), MODEL.speaker, rtol=0.15)


def test_few_speakers_and_outputs_that_never_change_give_a_small_model():
    random = np.random.default_rng(0)
    speakers = [[drawn(random, np.arange(SIZE) % 2, 3) for _ in range(2)] for _ in range(7)]
    fitted = plda.fit_plda(speakers)
    assert fitted.transform.shape == (SIZE, 2) and np.isfinite(fitted.coordinates(speakers[0][0], 1.0)).all()


def test_the_ratios_are_those_of_the_joint_densities():
    means, seconds = drawn(np.random.default_rng(0), 4, 3), np.array([2.0, 9, 400])
    speaker = np.diag(MODEL.speaker)
    session = plda.SESSION_INFLATION * MODEL.session + plda.SESSION_RIDGE * np.eye(SIZE)

    def log_density(pair, shared):
        one, other = (speaker + session + np.eye(SIZE) / seconds[index] for index in pair)
        return multivariate_normal.logpdf(
            means[list(pair)].ravel(), cov=np.block([[one, shared], [shared, other]])
        )

    expected = [
        log_density(pair, speaker) - max(log_density(pair, session), log_density(pair, 0 * session))
        for pair in product(range(3), repeat=2)
    ]
    np.testing.assert_allclose(MODEL.log_likelihood_ratios(means, seconds).ravel(), expected, rtol=1e-6)


def test_forward_backward_sums_over_every_path():
    random = np.random.default_rng(0)
    logs, priors, loops = random.normal(size=(4, 3)), np.array([0.5, 0.3, 0.2]), random.uniform(size=4)
    responsibilities, draws = np.zeros((4, 3)), np.zeros(3)
    for path, looped in product(product(range(3), repeat=4), product([False, True], repeat=3)):
        probability = priors[path[0]] * np.exp(logs[range(4), path].sum())
        for step, has_looped in enumerate(looped, 1):
            stays = path[step] == path[step - 1]
            probability *= loops[step] * stays if has_looped else (1 - loops[step]) * priors[path[step]]
        responsibilities[range(4), path] += probability
        np.add.at(draws, np.array(path)[~np.array([False, *looped])], probability)
    found, updated_priors = vbx.forward_backward(logs, priors, loops)
    np.testing.assert_allclose(found, responsibilities / responsibilities.sum(1, keepdims=True))
    np.testing.assert_allclose(updated_priors, draws / draws.sum())


def test_a_segment_is_scored_by_the_posterior_of_the_others():
    random = np.random.default_rng(0)
    x, seconds, weights = drawn(random, 2, 6), random.uniform(0.3, 1.2, 6), random.dirichlet([1, 1], 6)
    found = vbx.expected_log_likelihoods(x, seconds, MODEL.speaker, weights)
    for speaker in range(2):
        counts = vbx.ACOUSTIC_SCALE * seconds[1:] * weights[1:, speaker]
        variances = 1 / (1 / MODEL.speaker + counts.sum())
        mean_square = np.sum((x[0] - variances * (counts @ x[1:])) ** 2 + variances)
        assert found[0, speaker] == pytest.approx(-seconds[0] / 2 * (mean_square - x[0] @ x[0]), rel=1e-5)


@pytest.mark.parametrize("people", [1, 3])
@pytest.mark.parametrize("shared", [0, 5])
def test_planted_speakers_are_found_whatever_they_share(people, shared):
    random, truth = np.random.default_rng(0), np.repeat([0, 1, 2, 0, 2, 1] * 2, 6) % people
    x = drawn(random, MODEL.speaker / 3, people)[truth] + drawn(random, 1, 72) + shared
    labels = cluster_segments(x, np.ones(72), MODEL.speaker, np.arange(72) % 3 == 0, fewest=1)
    assert len(set(zip(truth, labels, strict=True))) == len(set(labels)) == people


@pytest.mark.parametrize("parts", [2, 150])
@pytest.mark.parametrize("seconds", [10, 10_000])
def test_the_number_of_speakers_grows_with_neither_their_sessions_nor_their_speech(parts, seconds):
    random, truth = np.random.default_rng(0), np.tile(range(4), parts)
    means = drawn(random, MODEL.speaker, 4)[truth] + drawn(
        random, np.diag(MODEL.session) + 1 / seconds, len(truth)
    )
    labels = average_linkage(MODEL.log_likelihood_ratios(means, np.full(len(truth), seconds)), None)
    assert len(set(zip(truth, labels, strict=True))) == len(set(labels)) == 4


def test_a_model_whose_shapes_disagree_is_refused():
    with pytest.raises(ValueError, match="shapes of its PLDA"):
        replace(MODEL, speaker=MODEL.speaker[1:])
