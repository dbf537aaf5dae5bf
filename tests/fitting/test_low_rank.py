"""Mixtures of factor analysers, against the same density with whole matrices."""

import pickle
import tracemalloc

import jax
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from reference import random_model
from sklearn.decomposition import FactorAnalysis
from sklearn.metrics import adjusted_rand_score

import jaxgmm
from jaxgmm.sklearn import GaussianMixture, GaussianMixtureClassifier
from jaxgmm.testing import check_trainer

LOW_RANK = {"covariance": "low-rank", "rank": 2}


def factor_clusters(rows=900, columns=24, k=3, rank=2, seed=0, noise=0.5):
    random = np.random.default_rng(seed)
    labels, loadings = random.integers(k, size=rows), random.normal(size=(k, columns, rank))
    x = 2 * random.normal(size=(k, columns))[labels] + noise * random.normal(size=(rows, columns))
    return np.float32(x + np.einsum("ndr,nr->nd", loadings[labels], random.normal(size=(rows, rank)))), labels


def as_full(model):
    return jaxgmm.GMM.from_covariances(model.weights, model.means, reference.covariances(model))


X, LABELS = factor_clusters()
MODEL = random_model("low-rank", columns=7)


def assert_same_density(model, other):
    assert_allclose(model.weights, other.weights, atol=1e-4)
    assert_allclose(model.means, other.means, atol=1e-3)
    assert_allclose(jaxgmm.covariances(model), jaxgmm.covariances(other), atol=1e-3)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_marginals_conditionals_and_moments_are_the_full_model_s(transform):
    def derived(model):
        given = jaxgmm.condition(model, [5, 1], np.float32([0.5, -1]))
        each = jaxgmm.condition(model, [0], np.float32([[1], [2]]))
        return jaxgmm.marginal(model, [4, 0, 2]), given, each, jaxgmm.moments(model)

    *ours, moments = transform(derived)(MODEL)
    *expected, expected_moments = derived(as_full(MODEL))
    for own, other in zip(ours, expected, strict=True):
        assert own.covariance == "low-rank"
        assert_same_density(own, other)
    assert_allclose(moments[1], expected_moments[1], atol=1e-4)
    assert_allclose(*(jaxgmm.cdf(jaxgmm.marginal(own, 3), 0.5) for own in (MODEL, as_full(MODEL))), rtol=1e-5)


def test_samples_have_the_model_s_covariance():
    rows = np.asarray(jaxgmm.sample(0, MODEL, 100_000))
    assert_allclose(np.cov(rows.T), jaxgmm.moments(as_full(MODEL))[1], atol=0.12)


@pytest.mark.parametrize("rows", [3, 200])  # by the portable pass, and by the kernel
def test_float32_keeps_its_digits_where_the_factors_explain_nearly_everything(rows):
    model = random_model("low-rank", columns=40)
    model = model.replace(loadings=300 * model.loadings)
    x = np.asarray(jaxgmm.sample(0, model, rows))
    assert_allclose(jaxgmm.log_prob(model, x), reference.log_prob(model, x), atol=0.02)
    assert_allclose(jaxgmm.component_log_probs(model, x), reference.log_joint(model, x), rtol=2e-4)


def test_gradients_by_autodiff_and_by_the_auxiliary_function():
    x = np.asarray(jaxgmm.sample(0, MODEL, 50))
    direction = np.random.default_rng(0).normal(size=MODEL.loadings.shape)

    def likelihood(step):
        return reference.log_prob(MODEL.replace(loadings=MODEL.loadings + step * direction), x).mean()

    stats = jaxgmm.e_step(MODEL, x)
    direct = jax.grad(lambda model: jaxgmm.log_prob(model, x).mean())(MODEL)
    auxiliary = jax.grad(lambda model: jaxgmm.expected_log_likelihood(stats, model))(MODEL)
    assert np.vdot(direct.loadings, direction) == pytest.approx(
        (likelihood(1e-2) - likelihood(-1e-2)) / 2e-2, abs=5e-3
    )
    for own, other in zip(jax.tree.leaves(auxiliary), jax.tree.leaves(direct), strict=True):
        assert_allclose(own, other, atol=1e-3)
    exact = jaxgmm.expected_log_likelihood(jaxgmm.e_step(MODEL, x, moments="full"), MODEL)
    assert jaxgmm.expected_log_likelihood(stats, MODEL) == pytest.approx(float(exact), rel=1e-4)


def test_one_component_reaches_factor_analysis():
    x = factor_clusters(k=1, rank=4)[0] * np.geomspace(0.1, 10, 24, dtype=np.float32)
    theirs = FactorAnalysis(4, tol=1e-6, svd_method="lapack").fit(np.float64(x)).score(x)
    result = jaxgmm.fit(x, 1, covariance="low-rank", rank=4)
    assert result.converged and result.log_likelihood == pytest.approx(theirs, abs=1e-3)
    assert result.model.num_parameters == 2 * 24 + 24 * 4 - 6


def test_plain_steps_never_lower_the_likelihood():
    for missing in (False, True):
        x = np.where(missing & (np.random.default_rng(0).random(X.shape) < 0.3), np.nan, X)
        history = jaxgmm.fit(x, 4, "em", max_steps=25, tolerance=0, missing=missing, **LOW_RANK).history
        assert np.diff(history).min() > -1e-4


def test_every_way_to_fit_gives_one_model():
    expected = jaxgmm.fit(X, 3, **LOW_RANK)
    assert adjusted_rand_score(LABELS, jaxgmm.predict(expected.model, X)) == 1
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))

    @jax.jit
    def traced(x):
        return jaxgmm.run(0, "em", jaxgmm.start(0, x, 3, **LOW_RANK), x, max_steps=100)

    for result in (
        jaxgmm.fit(X, 3, compiled=True, **LOW_RANK),
        jaxgmm.fit(X, 3, mesh=mesh, **LOW_RANK),
        jaxgmm.fit(X, 3, start=LABELS, **LOW_RANK),
        jaxgmm.fit(X, 3, "swap", **LOW_RANK),
        jaxgmm.fit(X.repeat(2, 0), 3, weights=np.tile([0, 1], len(X)), **LOW_RANK),
        jaxgmm.fit_stream(lambda: np.split(X, 9), 3, **LOW_RANK),
        jaxgmm.fit_many([X, X[:500]], 3, **LOW_RANK)[0],
        traced(X),
    ):
        assert result.log_likelihood == pytest.approx(expected.log_likelihood, abs=2e-3)
    for trainer in ("map", "gradient"):
        assert jaxgmm.fit(X, 3, trainer, **LOW_RANK).log_likelihood > expected.log_likelihood - 0.2


@pytest.mark.parametrize("trainer", ["em", "map"])
def test_trainers_keep_their_contract(trainer):
    check_trainer(trainer, "low-rank")


def test_missing_cells_give_nearly_the_complete_fit():
    x = np.where(np.random.default_rng(0).random(X.shape) < 0.3, np.nan, X)
    model = jaxgmm.fit(x, 3, missing=True, **LOW_RANK).model
    assert jaxgmm.evaluate_population(model, X) > jaxgmm.fit(X, 3, **LOW_RANK).log_likelihood - 0.15
    ours, expected = (jaxgmm.m_step(jaxgmm.e_step(model, x, moments=m, missing=True)) for m in (None, "full"))
    assert_same_density(ours, expected)
    stats = jaxgmm.e_step(model, x, moments="full", missing=True)
    slopes = np.linalg.solve(reference.covariances(model), np.float64(model.loadings))
    assert_allclose(stats.cross, np.float64(stats.full) @ slopes, atol=0.05, rtol=1e-3)


def test_units_order_and_constant_columns_change_no_label():
    labels = jaxgmm.predict(jaxgmm.fit(X, 4, **LOW_RANK).model, X)
    changed = np.column_stack([np.full(len(X), 7), (X * np.geomspace(1e-3, 1e3, 24))[:, ::-1]])
    result = jaxgmm.fit(np.float32(changed), 4, **LOW_RANK)
    assert adjusted_rand_score(labels, jaxgmm.predict(result.model, changed)) > 0.98
    assert result.redundant.tolist() == [True] + [False] * 24


def test_a_flag_keeps_its_effect():
    random = np.random.default_rng(0)
    flag = random.random(5000) < 0.05
    x = np.column_stack([flag, 10 * flag[:, None] + random.normal(size=(5000, 3))])
    (matrix,) = jaxgmm.covariances(jaxgmm.fit(x, 1, covariance="low-rank").model)
    assert matrix[0, 1] / matrix[0, 0] == pytest.approx(10, rel=0.03)


@pytest.mark.parametrize("rows", [12, 40, 90])
def test_too_few_rows_for_the_rank_are_regularised(rows):
    x = factor_clusters(rows=600, columns=100, k=2, rank=3)[0]
    result = jaxgmm.fit(x[:rows], 2, covariance="low-rank", rank=12)
    held_out, diagonal = (
        jaxgmm.evaluate_population(m, x[rows:]) for m in (result.model, jaxgmm.fit(x[:rows], 2).model)
    )
    assert result.regularised.all() and held_out > diagonal


def test_the_default_rank_follows_the_rows():
    x = factor_clusters(rows=1200, columns=90)[0]
    ranks = [
        jaxgmm.start(0, rows, 3, covariance="low-rank").rank
        for rows in (x[:75], x, x[:75].repeat(16, 0), x[:, :9])
    ]
    assert ranks == [5, 20, 5, 3]


def test_select_finds_the_family_the_size_and_the_rank():
    chosen = jaxgmm.select(X, range(1, 6))
    assert (chosen.covariance, chosen.components, chosen.model.rank) == ("low-rank", 3, 2)
    x = factor_clusters(rank=3)[0]
    chosen = jaxgmm.select(x, [2, 3], covariance="low-rank", rank=range(1, 6))
    assert (chosen.components, chosen.model.rank, list(chosen.scores)) == (3, 3, [2, 3])
    assert min(chosen.rank_scores, key=chosen.rank_scores.get) == (3, 3) and len(chosen.rank_scores) == 10
    assert "low-rank 3" in chosen.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2}, 'rank goes with covariance="low-rank"'),
        ({"covariance": "low-rank", "rank": 0}, "rank must be a whole number"),
        ({"covariance": "low-rank", "rank": 25}, "at most the 24 columns"),
        ({"start": random_model("low-rank", columns=24), "rank": 2}, "start has rank 9"),
        ({"covariance": "low-rank", "trainer": "genetic"}, "cannot fit 'low-rank'"),
    ],
)
def test_bad_ranks_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jaxgmm.fit(X, 3, **options)


def test_bad_loadings_are_refused():
    parts = MODEL.weights, MODEL.means, MODEL.variances
    for options in (
        {"loadings": MODEL.loadings.mT},
        {"covariance": "low-rank"},
        {"loadings": MODEL.loadings, "covariance": "diag"},
    ):
        with pytest.raises(ValueError, match="loadings of a"):
            jaxgmm.GMM(*parts, **options)


def test_projection_and_adaptation():
    nearest = jaxgmm.project(as_full(MODEL), covariance="low-rank", rank=MODEL.rank)
    assert jaxgmm.kl_divergence(0, MODEL, nearest) < 0.05
    assert_same_density(jaxgmm.project(MODEL, covariance="full"), as_full(MODEL))
    x = np.asarray(jaxgmm.sample(0, MODEL, 200)) + 0.5
    assert_same_density(jaxgmm.adapt(MODEL, x, relevance=1e7), MODEL)
    models = [MODEL, jaxgmm.adapt(MODEL, x)]
    ours = jaxgmm.score(models, x, jaxgmm.scorer("ratio", top=2), MODEL)
    assert_allclose(
        ours,
        jaxgmm.score(list(map(as_full, models)), x, jaxgmm.scorer("ratio", top=2), as_full(MODEL)),
        atol=1e-4,
    )


def test_no_matrix_of_all_the_columns_is_made(tmp_path):
    x = factor_clusters(rows=60, columns=6000, k=2)[0]
    x[:, 0] = 1
    tracemalloc.start()
    estimator = GaussianMixture(2, covariance_type="low-rank", rank=2, random_state=0).fit(x)
    model = estimator.model_
    (
        estimator.bic(x),
        estimator.sample(5),
        estimator.predict_proba(x[:1]),
        repr(model),
        pickle.dumps(estimator),
    )
    jaxgmm.condition(model, [1, 2], [0.0, 0.0]), jaxgmm.impute(model, np.where(x > 2, np.nan, x))
    jaxgmm.save(tmp_path / "model", jaxgmm.fit(x, 2, "map", **LOW_RANK).model)
    jaxgmm.fit(x, 2, "swap", max_steps=12, **LOW_RANK)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000**2 * 4


def test_the_estimator():
    fitted = GaussianMixture(3, covariance_type="low-rank", rank=2, random_state=0, warm_start=True).fit(X)
    assert fitted.loadings_.shape == (3, 24, 2)
    assert_allclose(fitted.covariances_, reference.covariances(fitted.model_), atol=1e-4)
    assert_allclose(fitted.precisions_ @ fitted.covariances_, np.tile(np.eye(24), (3, 1, 1)), atol=1e-3)
    assert_allclose(fitted.score_samples(X), reference.log_prob(fitted.model_, X), atol=1e-3)
    score = fitted.score(X)
    assert fitted.fit(X).score(X) == pytest.approx(score, abs=1e-3)
    online = GaussianMixture(3, covariance_type="low-rank", rank=2, random_state=0)
    assert [online.partial_fit(batch) for batch in np.split(X, 9)][-1].score(X) > score - 0.2
    for given in (
        {"means_init": fitted.means_},
        {"means_init": fitted.means_, "precisions_init": fitted.precisions_},
    ):
        again = GaussianMixture(3, covariance_type="low-rank", rank=2, random_state=0, **given).fit(X)
        assert again.score(X) == pytest.approx(score, abs=1e-2)

    with pytest.raises(ValueError, match="read-only"):
        fitted.covariances_[0] *= 9
    fitted.covariances_ = 900 * fitted.covariances_
    assert fitted.sample(2000)[0].std() > 10 * X.std()
    fitted.set_params(covariance_type="diag", warm_start=False).fit(X)
    assert fitted.covariances_.shape == (3, 24) and not hasattr(fitted, "loadings_")


def test_the_classifier_tells_classes_apart_by_their_factors():
    x, labels = factor_clusters(rows=600, k=2)
    x = np.column_stack([x - [x[labels == label].mean(0) for label in labels], np.ones(len(x))])
    classifier = GaussianMixtureClassifier(covariance_type="low-rank", rank=[1, 2, 4]).fit(
        x[:400], labels[:400]
    )
    assert classifier.score(x[400:], labels[400:]) > 0.9 and {model.rank for model in classifier.models_} == {
        2
    }


def test_the_default_rank_finds_clusters_that_differ_mostly_in_their_factors():
    for seed in range(3):
        x, labels = factor_clusters(rows=1500, columns=100, rank=4, seed=seed, noise=2)
        x -= 0.8 * np.array([x[labels == label].mean(0) for label in range(3)])[labels]
        assert (
            adjusted_rand_score(labels, jaxgmm.predict(jaxgmm.fit(x, 3, covariance="low-rank").model, x))
            > 0.9
        )


def test_a_ridge_is_the_fit_of_noisy_rows():
    x = factor_clusters(k=1, columns=6)[0]
    model = jaxgmm.fit(x, 1, jaxgmm.Ridge(jaxgmm.trainer("em"), 1.0), "low-rank", rank=5).model
    assert_allclose(jaxgmm.covariances(model)[0], np.cov(x.T, bias=True) + np.eye(6), atol=0.02)


def test_a_diagonal_model_projects_to_a_start_that_can_move():
    start = jaxgmm.project(jaxgmm.fit(X, 3).model, covariance="low-rank", rank=2)
    expected = jaxgmm.fit(X, 3, **LOW_RANK).log_likelihood
    assert jaxgmm.fit(X, 3, start=start).log_likelihood == pytest.approx(expected, abs=2e-3)
    with pytest.raises(ValueError, match="at most the 24 columns"):
        jaxgmm.select(X, [3], covariance="low-rank", rank=[2, 50])
