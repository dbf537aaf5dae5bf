import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import jaxgmm

K, D = 6, 3
FRAMES = np.random.default_rng(0).normal(size=(50, D)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).integers(0, 3, 50).astype(np.float32)


def make_models(count, axes_shape=None):
    """A background, and models near it."""
    random = np.random.default_rng(2)
    means = random.normal(size=(K, D))

    def model():
        axes = None if axes_shape is None else np.eye(D) + random.normal(0, 0.2, axes_shape)
        moved = means + random.normal(0, 0.3, (K, D))
        return jaxgmm.GMM(random.dirichlet(np.full(K, 9)), moved, random.uniform(0.5, 2, (K, D)), axes)

    return model(), [model() for _ in range(count)]


def joint(model):
    parts = zip(*map(np.asarray, (model.weights, model.means, jaxgmm.covariances(model))), strict=True)
    return np.array([np.log(w) + multivariate_normal(m, c).logpdf(FRAMES) for w, m, c in parts]).T


@pytest.mark.parametrize("top", [1, 3, K])
@pytest.mark.parametrize("axes_shape", [None, (D, D), (K, D, D)])
def test_ratio_agrees_with_scipy(top, axes_shape):
    background, models = make_models(2, axes_shape)
    best = np.argsort(-joint(background))[:, :top]
    base, *own = (logsumexp(np.take_along_axis(joint(m), best, 1), 1) for m in (background, *models))
    scores = jaxgmm.score(models, FRAMES, jaxgmm.scorer("ratio", top=top), background, WEIGHTS)
    np.testing.assert_allclose(scores, np.average(own - base, 1, WEIGHTS), atol=1e-4)


@pytest.mark.parametrize(("count", "strength"), [(3, 0), (4, 0.5), (9, 1)])
def test_cohort_normalises_by_the_others(count, strength):
    background, models = make_models(count)
    ratios = np.asarray(jaxgmm.score(models, FRAMES, "ratio", background))
    others = np.array([np.delete(ratios, index) for index in range(count)])
    scores = jaxgmm.score(models, FRAMES, jaxgmm.scorer("cohort", many=7), background)
    np.testing.assert_allclose(
        scores, (ratios - strength * others.mean(1)) / others.std(1) ** strength, atol=1e-4
    )


@pytest.mark.parametrize("axes_shape", [None, (D, D), (K, D, D)])
def test_cosine_agrees_with_numpy(axes_shape):
    background, models = make_models(2, axes_shape)
    responsibilities = WEIGHTS[:, None] * np.exp(
        joint(background) - logsumexp(joint(background), 1, keepdims=True)
    )
    axes = np.broadcast_to(np.eye(D) if axes_shape is None else background.axes, (K, D, D))

    def direction(offsets):
        whitened = np.einsum("kd,kde->ke", offsets, axes) / np.sqrt(np.asarray(background.variances))
        return whitened.ravel() / np.linalg.norm(whitened)

    counts, centres = responsibilities.sum(0)[:, None], np.asarray(background.means)
    clip = direction((responsibilities.T @ FRAMES - counts * centres) / (counts + 2) ** 0.75)
    own = [
        direction((np.asarray(m.means) - centres) * np.asarray(m.weights)[:, None] ** 0.25) for m in models
    ]
    np.testing.assert_allclose(
        jaxgmm.score(models, FRAMES, "cosine", background, WEIGHTS), own @ clip, atol=1e-4
    )


def test_a_cohort_of_copies_is_finite():
    background, models = make_models(1)
    assert np.isfinite(jaxgmm.score(models * 4, FRAMES, "cohort", background)).all()


def test_a_missing_or_unrelated_background_is_refused():
    _, models = make_models(2)
    with pytest.raises(ValueError, match="needs a background"):
        jaxgmm.score(models, FRAMES, "cohort")
    with pytest.raises(ValueError, match="cosine scorer needs the background"):
        jaxgmm.score(models, FRAMES, "cosine")
    with pytest.raises(ValueError, match="adapt them from it"):
        jaxgmm.score(models, FRAMES, "ratio", jaxgmm.GMM([1.0], np.zeros((1, D)), np.ones((1, D))))
