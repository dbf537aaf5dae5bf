"""Missing values, against whole covariance matrices cut down row by row."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
from reference import ALL_FAMILIES, CODES, clusters, random_model
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score

import jaxgmm
from jaxgmm.core import missing


def with_missing(x, fraction=0.3):
    return np.where(np.random.default_rng(1).random(x.shape) < fraction, np.nan, x)


def by_hand(model, x):
    """(N, K) log-joints, (N, K, D) expected rows and (N, K, D, D) conditional covariances."""
    weights, means, _ = reference.parts(model)
    joint, rows = np.zeros((len(x), len(weights))), np.repeat(x[:, None], len(weights), 1).astype(float)
    conditional_covariances = np.zeros((*rows.shape, x.shape[1]))
    for (n, k), _ in np.ndenumerate(joint):
        seen, matrix = ~np.isnan(x[n]), reference.covariances(model)[k]
        block = matrix[np.ix_(seen, seen)]
        density = multivariate_normal(means[k, seen], block).logpdf(x[n, seen]) if seen.any() else 0
        slopes = matrix[:, seen] @ np.linalg.inv(block)
        joint[n, k], rows[n, k] = (
            np.log(weights[k]) + density,
            means[k] + slopes @ (x[n, seen] - means[k, seen]),
        )
        conditional_covariances[n, k] = matrix - slopes @ matrix[seen]
    return joint, rows, conditional_covariances


X = with_missing(clusters(rows=40, columns=4, spread=1), 0.4)
X[0], X[1] = np.nan, 1


@pytest.mark.parametrize(
    ("family", "compiled"), [*((f, False) for f in ALL_FAMILIES), ("diag", True), ("full", True)]
)
def test_scores_imputations_and_statistics_are_exact(family, compiled):
    model, weights = random_model(family, columns=4), np.arange(len(X), dtype=np.float32) % 3
    joint, rows, conditional_covariances = by_hand(model, X)
    responsibilities = np.exp(joint - logsumexp(joint, 1, keepdims=True))

    def ask(x):
        scores = (
            f(model, x, missing=True) for f in (jaxgmm.log_prob, jaxgmm.responsibilities, jaxgmm.predict)
        )
        return *scores, jaxgmm.impute(model, x), jaxgmm.e_step(model, x, weights, "full", missing=True)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        *answers, stats = (jax.jit(ask) if compiled else ask)(X)
    imputed = np.einsum("nk,nkd->nd", responsibilities, rows)
    expected = logsumexp(joint, 1), responsibilities, joint.argmax(1), imputed
    for answer, wanted in zip(answers, expected, strict=True):
        np.testing.assert_allclose(answer, wanted, atol=2e-4, rtol=2e-4)
    _, means, axes = reference.parts(model)
    residuals, weighted = rows - means, responsibilities * weights[:, None]
    products = conditional_covariances + residuals[..., None] * residuals[:, :, None]
    full = axes.mT @ np.einsum("nk,nkij->kij", weighted, products) @ axes
    np.testing.assert_allclose(stats.full, full, atol=2e-3, rtol=1e-3)
    np.testing.assert_allclose(stats.first, np.einsum("nk,nki,kij->kj", weighted, residuals, axes), atol=1e-3)
    second = jaxgmm.e_step(model, X, weights, "diagonal", missing=True).second
    np.testing.assert_allclose(second, np.diagonal(full, 0, 1, 2), rtol=1e-3)


@pytest.mark.parametrize("code", CODES)
def test_every_family_climbs(code):
    x = with_missing(clusters(rows=200))
    result = jaxgmm.fit(x, 3, covariance=code, missing=True, max_steps=8, tolerance=0)
    assert np.diff(result.history).min() > -1e-5 and result.log_likelihood > result.start_log_likelihood
    assert result.bic == pytest.approx(jaxgmm.bic(result.model, x, missing=True), abs=0.01)


def test_missing_values_that_depend_on_another_column_leave_no_bias():
    random, matrix = np.random.default_rng(0), np.array([[1, 0.7, 0.5], [0.7, 1, 0.3], [0.5, 0.3, 1]])
    labels, centres = random.integers(2, size=6000), np.array([[0, 0, 0], [0.5, 6, -6]])
    x = random.multivariate_normal(np.zeros(3), matrix, len(labels)) + centres[labels]
    x[:, 1:][random.random((len(x), 2)) < 0.9 / (1 + np.exp(-4 * (x[:, :1] - 0.25)))] = np.nan
    assert np.isnan(x).mean() == pytest.approx(0.3, abs=0.01)

    def errors(model):
        order = np.argsort(np.asarray(model.means)[:, 1])
        return np.abs(np.asarray(model.means)[order] - centres).max(), np.abs(
            reference.covariances(model) - matrix
        ).max()

    assert max(errors(jaxgmm.fit(x, 2, covariance="full", missing=True).model)) < 0.1
    assert min(errors(jaxgmm.fit(x[~np.isnan(x).any(1)], 2, covariance="full").model)) > 0.3


def test_every_way_to_fit_takes_the_same_steps():
    x = with_missing(clusters(rows=200))
    options = {"start": random_model("tied"), "max_steps": 3, "tolerance": 0, "missing": True}
    plain = jaxgmm.fit(x, 3, **options)
    for other in (
        jaxgmm.fit(x, 3, compiled=True, **options),
        jaxgmm.fit_stream(lambda: np.array_split(x, 100), 3, **options),
        jaxgmm.fit_many({"a": x}, 3, **options)["a"],
    ):
        np.testing.assert_allclose(other.history, plain.history, atol=1e-4)
        np.testing.assert_allclose(other.floor, plain.floor, rtol=1e-3)
    for criterion in ("icl", "held-out"):
        assert jaxgmm.select(x, [1, 2], criterion, covariance="tied", missing=True).components == 2
    for trainer in ("map", "variational", "swap", "semi-tied"):
        assert (
            jaxgmm.fit(x, 3, trainer, missing=True, max_steps=12).log_likelihood > plain.start_log_likelihood
        )


def test_each_library_s_missing_values_are_understood_and_observed_values_are_kept():
    x = with_missing(clusters(rows=100, dtype=np.float64), 0.2)
    table = pd.DataFrame(x, columns=list("abc"), index=np.arange(100) + 5)
    result = jaxgmm.fit(table, 2, covariance="full", missing=True)
    for same in (
        table.astype("Float64"),
        pl.DataFrame(x, list("abc")).fill_nan(None),
        np.ma.masked_invalid(x),
    ):
        scores = jaxgmm.log_prob(result.model, same, missing=True)
        assert np.mean(scores) == pytest.approx(result.log_likelihood, abs=1e-4)
        with pytest.raises(ValueError, match="missing=True"):
            jaxgmm.fit(same, 2)
    filled = jaxgmm.impute(result.model, table[["c", "a", "b"]])
    assert list(filled) == ["c", "a", "b"] and filled[list("abc")].where(table.notna()).equals(table)
    np.testing.assert_array_equal(filled[list("abc")], jaxgmm.impute(result.model, x))
    assert jaxgmm.impute(result.model, x[:0]).shape == (0, 3)


def test_what_is_still_refused():
    x = with_missing(clusters(rows=50))
    with pytest.raises(ValueError, match=r"NaN in row \d+, column \d.*missing=True"):
        jaxgmm.predict(random_model("diag"), x)
    with pytest.raises(ValueError, match="infinite value in row 50"):
        jaxgmm.fit(np.vstack([x, [0, np.inf, 0]]), 2, missing=True)
    with pytest.raises(ValueError, match="no observed value in column 'b'"):
        jaxgmm.fit(pd.DataFrame({"a": x[:, 0], "b": np.nan}), 2, missing=True)


def test_sequences_with_missing_values_are_scored_on_what_was_observed():
    x = with_missing(np.random.default_rng(0).normal(size=(30, 3)))
    models = [jaxgmm.GMM([1.0], np.full((1, 3), mean), np.ones((1, 3))) for mean in (0.0, 1.0)]
    densities = np.array([logsumexp(by_hand(model, x)[0], 1) for model in models])
    np.testing.assert_allclose(jaxgmm.score(models, x, missing=True), densities.mean(1), rtol=1e-5)
    votes = jaxgmm.score_many(models, [x], "vote", missing=True)[0]
    assert votes[0] == pytest.approx(np.mean((1 + np.sign(densities[0] - densities[1])) / 2))
    with pytest.raises(ValueError, match="missing=True"):
        jaxgmm.score(models, x)
    with pytest.raises(ValueError, match="Ratio has no such option"):
        jaxgmm.score(models, x, "ratio", models[0], missing=True)


def test_only_the_smaller_block_is_factorised(monkeypatch):
    sizes, factorise = [], missing._gram_schmidt

    def noted(vectors, dims):
        sizes.append(vectors.shape[-2])
        return factorise(vectors, dims)

    monkeypatch.setattr(missing, "_gram_schmidt", noted)
    model = random_model("full", k=1, columns=200)
    for fraction in (0.9, 0.1):
        x = with_missing(np.random.default_rng(0).normal(size=(12, 200)), fraction)
        scores = jaxgmm.log_prob(model, x, missing=True)
        np.testing.assert_allclose(scores, by_hand(model, x)[0][:, 0], rtol=1e-4)
    assert max(sizes) < 35


@pytest.mark.parametrize("family", ["full", "tied", "semi-tied"])
def test_rows_that_share_a_pattern_share_its_factorisation(family):
    x, model = clusters(rows=2400, columns=5), random_model(family, columns=5)
    x[:1100, :2], x[1100:2200, 1:4], x[2200:2300, 0] = np.nan, np.nan, np.nan
    eager, compiled = jaxgmm.e_step, jax.jit(jaxgmm.e_step, static_argnames=["moments", "missing"])
    found, expected = (e_step(model, x, moments="full", missing=True) for e_step in (eager, compiled))
    np.testing.assert_allclose(found.full, expected.full, rtol=1e-3, atol=0.1)
    np.testing.assert_allclose(found.log_likelihood, expected.log_likelihood, rtol=1e-5)


def test_a_total_with_missing_values_is_right_on_both_routes():
    x = clusters(rows=1000, columns=4, k=1, dtype=np.float64)
    x = with_missing(np.column_stack([x, x.sum(1)]), 0.2)
    eager, compiled = (jaxgmm.fit(x, 1, covariance="full", missing=True, compiled=c) for c in (False, True))
    assert eager.converged and compiled.converged
    assert compiled.log_likelihood == pytest.approx(eager.log_likelihood, abs=0.01)
    exact = jaxgmm.log_prob(compiled.model.astype(np.float64), x, missing=True)
    assert compiled.log_likelihood == pytest.approx(exact.mean(), abs=0.01)


@pytest.mark.parametrize(("columns", "k", "apart"), [(12, 4, 2), (12, 6, 3), (30, 3, 0.7)])
def test_batches_that_lack_different_blocks_give_the_clusters_of_complete_data(columns, k, apart):
    for seed in range(7):
        random = np.random.default_rng(seed)
        labels = random.integers(k, size=900)
        whole = random.normal(size=(900, columns)) + apart * random.normal(size=(k, columns))[labels]
        x = whole.copy()
        x[:450, : columns // 3], x[450:, -columns // 3 :] = np.nan, np.nan
        complete = jaxgmm.fit(whole, k, covariance="full", key=seed).model
        options = {"covariance": "full", "key": seed, "max_steps": 15, "missing": True}
        models = jaxgmm.fit(x, k, **options).model, jaxgmm.fit(x, k, start=complete, **options).model
        found, best = (adjusted_rand_score(labels, jaxgmm.predict(m, x, missing=True)) for m in models)
        assert found > best - 0.05
