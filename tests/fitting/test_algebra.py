import jax
import numpy as np
import pandas as pd
import pytest
import reference
from reference import ALL_FAMILIES, CODES, clusters, random_model
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import jaxgmm

X = clusters(rows=60, columns=4, spread=1)


@pytest.mark.parametrize("family", [*CODES, *ALL_FAMILIES[4:]])
def test_marginals_and_conditionals_match_scipy(family):
    model = jaxgmm.start(0, X, 3, covariance=family) if family in CODES else random_model(family, columns=4)
    weights, means, _ = reference.parts(model)
    pairs = zip(means[:, [3, 1]], reference.covariances(model)[:, [3, 1]][..., [3, 1]], strict=True)
    expected = logsumexp(
        [multivariate_normal(*pair).logpdf(X[:, [3, 1]]) for pair in pairs], 0, weights[:, None]
    )
    np.testing.assert_allclose(
        jaxgmm.log_prob(jaxgmm.marginal(model, [3, 1]), X[:, [3, 1]]), expected, atol=1e-4
    )
    rest = reference.log_prob(model, X) - expected
    each = jaxgmm.condition(model, [3, 1], X[:, [3, 1]])
    np.testing.assert_allclose(np.diagonal(jaxgmm.log_prob(each, X[:, [0, 2]])), rest, atol=2e-4)
    one = jaxgmm.condition(jaxgmm.stack([model, model]), [3, 1], X[0, [3, 1]])
    np.testing.assert_allclose(jaxgmm.log_prob(one, X[:1, [0, 2]]), rest[0], atol=2e-4)


def test_they_are_pure():
    model = random_model("full", columns=4)
    weights, means, _ = reference.parts(model)
    matrices = reference.covariances(model)

    def regression(value, scale):
        built = jaxgmm.GMM.from_covariances(weights, means, scale * matrices)
        given = jaxgmm.condition(jaxgmm.marginal(built, [2, 0, 1]), [1], value)
        return (given.weights * given.means[:, 0]).sum()

    values = np.array([-1.0, 0.5], np.float32)
    with jax.numpy_rank_promotion("raise"):
        found, slopes = jax.jit(jax.vmap(jax.value_and_grad(regression, (0, 1)), (0, None)))(values, 1.0)
    rows = np.full((2, 4), np.nan)
    rows[:, 0] = values
    np.testing.assert_allclose(found, jaxgmm.impute(model, rows)[:, 2], atol=1e-4)
    for slope, step in zip(slopes, 0.01 * np.eye(2), strict=True):
        rises = [regression(v + step[0], 1 + step[1]) - regression(v - step[0], 1 - step[1]) for v in values]
        np.testing.assert_allclose(slope, np.array(rises) / 0.02, atol=2e-3)


def test_names():
    model = random_model("full").replace(columns=list("abc"))
    assert jaxgmm.marginal(model, ["c", 0]).columns == ("c", "a") and jaxgmm.marginal(model, "b").columns == (
        "b",
    )
    plain = jaxgmm.condition(model, [2, 0], [1, 2])
    for values in ({"a": 2, "c": 1}, pd.Series({"a": 2, "c": 1}), pd.DataFrame({"a": [2], "c": [1]})):
        named = jaxgmm.condition(model, ["c", "a"], values)
        assert named.columns == ("b",)
        np.testing.assert_allclose(np.ravel(named.means), np.ravel(plain.means))


def test_from_covariances():
    for family in ("full", "tied"):
        model = random_model(family)
        matrices = reference.covariances(model)
        built = jaxgmm.GMM.from_covariances(
            model.weights, model.means, matrices if family == "full" else matrices[0]
        )
        assert built.covariance == family
        np.testing.assert_allclose(reference.covariances(built), matrices, atol=1e-5)
    times = jaxgmm.GMM.from_covariances([1], [[1.7e9, 0]], [[[4, 1], [1, 1]]])
    assert jaxgmm.condition(times, [0], [1.7e9 + 2]).means[0, 0] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: jaxgmm.marginal(m, ["z"]), "got 'z'"),
        (lambda m: jaxgmm.marginal(m, [0, 0]), "none twice"),
        (lambda m: jaxgmm.marginal(m, [3]), "0 to 2"),
        (lambda m: jaxgmm.condition(m, [0, 1, 2], [0, 0, 0]), "at least one"),
        (lambda m: jaxgmm.condition(m, [0], [1, 2]), r"shape \(1,\)"),
        (lambda m: jaxgmm.condition(m, [0], np.nan), "finite"),
        (lambda m: m.from_covariances([1], [[0, 0]], [[[1, 2], [2, 1]]]), r"\[0\] must be positive definite"),
        (lambda m: m.from_covariances([1], [[0, 0]], [[[1, 0.5], [0, 1]]]), "symmetric"),
        (lambda m: m.from_covariances([1], [[0, 0]], [1, 1]), "shape"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(random_model("full"))
