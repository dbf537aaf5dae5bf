"""VBx (Landini, Profant, Diez and Burget, 2022): variational Bayes for a hidden Markov model of speakers.

Each state is a speaker, whose mean has the PLDA prior. Speakers that the data do not need lose all their
segments, so it finds their number. Unlike in the paper, a segment counts by its duration, and is left out of
the posteriors that it is scored by: in many dimensions, it would otherwise always stay where it began.
"""

import numpy as np

ACOUSTIC_SCALE = 0.3  # the paper's Fa, since segments are not independent
PRIOR_SCALE = 0.2  # of the PLDA's variances: people who are recorded together differ less than any two
MOST_ITERATIONS, TOLERANCE = 20, 0.02  # of any responsibility
LEAST_SEGMENTS = 0.05  # a speaker whose responsibilities add up to less is dropped


def vbx(
    x: np.ndarray,
    seconds: np.ndarray,
    variances: np.ndarray,
    loop_probabilities: np.ndarray,
    labels: np.ndarray,
    fewest: int = 1,
) -> np.ndarray:
    """(T,) a label from 0 for each segment.

    Args:
        x: (T, R) the segments' coordinates in order of time, each with noise of variance ``1 / seconds``.
        seconds: (T,) of speech in each.
        variances: (R,) between speakers.
        loop_probabilities: (T,) that a segment goes on with the speaker of the one before.
        labels: (T,) the initial ones, from 0, with more speakers than there are.
        fewest: it stops before it would have fewer speakers.
    """
    responsibilities = np.eye(labels.max() + 1)[labels]
    priors = np.full(labels.max() + 1, 1 / (labels.max() + 1))
    for _ in range(MOST_ITERATIONS):
        log_likelihoods = expected_log_likelihoods(x, seconds, PRIOR_SCALE * variances, responsibilities)
        updated, priors = forward_backward(ACOUSTIC_SCALE * log_likelihoods, priors, loop_probabilities)
        if len(np.unique(updated.argmax(1))) < fewest:
            break
        has_converged = np.abs(updated - responsibilities).max() < TOLERANCE
        is_kept = updated.sum(0) > LEAST_SEGMENTS
        responsibilities, priors = updated[:, is_kept], priors[is_kept]
        if has_converged:
            break
    return np.unique(responsibilities.argmax(1), return_inverse=True)[1]


def expected_log_likelihoods(
    x: np.ndarray, seconds: np.ndarray, variances: np.ndarray, responsibilities: np.ndarray
) -> np.ndarray:
    """(T, S) under each speaker's posterior given the other segments, less a constant for each segment."""
    weights = (ACOUSTIC_SCALE * seconds[:, None] * responsibilities).astype(np.float32)
    # These are (T, S, R).
    precisions = 1 / variances + (weights.sum(0) - weights)[..., None]
    means = (weights.T @ x - weights[..., None] * x[:, None]) / precisions
    return seconds[:, None] * (np.vecdot(means, x[:, None] - means / 2) - (1 / precisions).sum(-1) / 2)


def forward_backward(
    log_likelihoods: np.ndarray, priors: np.ndarray, loop_probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The (T, S) responsibilities, and the speakers' re-estimated priors.

    A segment that does not loop draws its speaker from the priors, as the first one always does.
    """
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(1, keepdims=True), dtype=np.float64) + 1e-100
    forward, normalisers = np.empty_like(likelihoods), np.empty(len(likelihoods))
    loops, filtered = [0.0, *loop_probabilities[1:]], priors
    for step, loop in enumerate(loops):
        joint = (loop * filtered + (1 - loop) * priors) * likelihoods[step]
        normalisers[step] = joint.sum()
        forward[step] = filtered = joint / normalisers[step]

    responsibilities, draws, backward = np.empty_like(forward), np.zeros_like(priors), np.ones_like(priors)
    for step, loop in reversed(list(enumerate(loops))):
        responsibilities[step] = forward[step] * backward
        evidence = backward * likelihoods[step] / normalisers[step]
        drawn = (1 - loop) * priors * evidence
        draws += drawn
        backward = loop * evidence + drawn.sum()
    return responsibilities, draws / draws.sum()
