"""Flags, redundant columns, embeddings and outliers, under default settings."""

import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from reference import CODES, clusters, random_model
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import jaxgmm
from jaxgmm.sklearn import BayesianGaussianMixture, GaussianMixture, GaussianMixtureClassifier

IRIS = load_iris().data


@pytest.fixture(scope="module")
def tables():
    if "JAXGMM_TABLES" not in os.environ:
        pytest.skip("set JAXGMM_TABLES to run the tests on public tables")
    return Path(os.environ["JAXGMM_TABLES"])


@pytest.fixture(scope="module")
def embeddings(tables):
    return dict(np.load(tables / "embeddings.npz"))


def flag_and_outcome(seed, rate=0.05, rows=5000):
    random = np.random.default_rng(seed)
    flag = random.random(rows) < rate
    return np.column_stack([flag, 10 * flag + random.normal(size=rows)])


@pytest.mark.parametrize("options", [{"covariance": c} for c in CODES[6:]], ids=str)
def test_one_gaussian_gives_a_flag_its_least_squares_effect(options):
    x = flag_and_outcome(1, 0.02)
    model = jaxgmm.fit(x, 1, **options).model
    np.testing.assert_allclose(reference.covariances(model)[0], np.cov(x.T, bias=True), rtol=1e-3)
    without, within = jaxgmm.impute(model, [[0, np.nan], [1, np.nan]])[:, 1]
    assert within - without == pytest.approx(np.polyfit(*x.T, 1)[0], abs=0.01)


def test_two_rare_flags_keep_their_correlation():
    random = np.random.default_rng(0)
    first = random.random(5000) < 0.05
    x = np.column_stack([first, first ^ (random.random(5000) < 0.01)]).astype(float)
    found = reference.covariances(jaxgmm.fit(x, 1, covariance="full").model)[0]
    np.testing.assert_allclose(found, np.cov(x.T, bias=True), rtol=1e-3)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("rates", [(0.05, 0.05), (0.01, 0.3), (0, 0.02, 0.3)])
def test_so_does_each_of_some_far_clusters(rates, compiled):
    groups = [flag_and_outcome(k, rate, 2500) + np.array([0, 1000 * k]) for k, rate in enumerate(rates)]
    result = jaxgmm.fit(np.concatenate(groups), len(rates), covariance="full", compiled=compiled)
    order = np.argsort(np.asarray(result.model.means)[:, 1])
    assert result.floored[order].tolist() == [rate == 0 for rate in rates]
    for found, group in zip(reference.covariances(result.model)[order], groups, strict=True):
        expected = np.cov(group.T, bias=True)
        expected[0, 0] = expected[0, 0] or 1 / 12
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-4)
    scores = jaxgmm.log_prob(result.model, np.concatenate(groups))
    assert result.log_likelihood == pytest.approx(float(np.mean(scores)), abs=1e-4)


@pytest.mark.parametrize(
    "trainer", ["map", "swap", "genetic", "gradient", "variational", "common-axes", "run"]
)
def test_every_trainer_gives_a_rare_flag_its_own_variance(trainer):
    rng = np.random.default_rng(0)
    groups = [np.c_[rng.random(2000) < rate, rng.normal(100 * rate, 1, 2000)] for rate in (0.02, 0.5)]
    x = np.concatenate(groups)
    if trainer == "run":
        result = jax.jit(lambda x: jaxgmm.run(0, "auto", jaxgmm.start(0, x, 2), x))(x)
    else:
        result = jaxgmm.fit(x, 2, trainer)
    rare = np.argmin(np.asarray(result.model.means)[:, 1])
    assert reference.covariances(result.model)[rare, 0, 0] == pytest.approx(groups[0][:, 0].var(), rel=0.1)
    assert not result.floored.any()


@pytest.mark.parametrize("rows", [20, 30, 50])
def test_shared_axes_cannot_flatten_a_few_rows_into_a_cluster(rows):
    for seed in range(3):
        x = np.random.default_rng(seed).normal(size=(rows, 4))
        assert jaxgmm.select(x, range(1, 6), covariance=["EII", "EVE", "VVE"]).components == 1


def test_a_constant_column_leaves_iris_its_own_family():
    plain, wider = (
        jaxgmm.select(x, range(1, 5), covariance="all") for x in (IRIS, np.c_[np.ones(150), IRIS])
    )
    assert (wider.covariance, wider.model.covariance, wider.components) == ("VEV", "VEV", 2)
    assert wider.bic == pytest.approx(jaxgmm.bic(wider.model, np.c_[np.ones(150), IRIS]), abs=0.01)
    assert wider.model.num_parameters == plain.model.num_parameters == 26
    assert "linear in others: column 0" in wider.summary()


EXTRA_COLUMNS = {
    "constant": lambda x: np.full(len(x), 7),
    "copy": lambda x: x[:, 0],
    "total": lambda x: x.sum(1),
    "total of shares": lambda x: (np.exp(x) / np.exp(x).sum(1, keepdims=True)).sum(1),
}


@pytest.mark.parametrize("extra", EXTRA_COLUMNS)
def test_redundant_columns_invent_no_component(extra):
    for seed, dtype in enumerate([np.float64, np.float32, np.float64]):
        x = np.random.default_rng(seed).normal(size=(2000, 3)).astype(dtype)
        x = np.column_stack([x, EXTRA_COLUMNS[extra](x).astype(dtype)])
        assert jaxgmm.select(x, range(1, 5), covariance="all").components == 1


@pytest.mark.parametrize("family", ["full", "tied", "VEE", "EVV"])
def test_a_total_goes_back_into_the_model(family, tmp_path):
    x = clusters(dtype=np.float64)
    wider = np.column_stack([x[:, :2], x[:, :2].sum(1) + 5, x[:, 2], np.ones(len(x))])
    plain, result = (jaxgmm.fit(rows, 3, covariance=family) for rows in (x, wider))
    np.testing.assert_array_equal(jaxgmm.predict(result.model, wider), jaxgmm.predict(plain.model, x))
    assert result.model.covariance == family and result.model.num_parameters == plain.model.num_parameters
    assert result.log_likelihood == pytest.approx(reference.log_prob(result.model, wider).mean(), abs=0.01)
    filled = jaxgmm.impute(result.model, np.where(np.arange(5) == 2, np.nan, wider))
    np.testing.assert_allclose(filled, wider, atol=1e-3)
    jaxgmm.save(tmp_path / "model", result.model)
    for again in (
        jaxgmm.fit(wider, 3, start=jaxgmm.load(tmp_path / "model")),
        jaxgmm.fit_stream(lambda: np.array_split(wider, 3), 3, covariance=family),
        jaxgmm.fit_many([wider, wider + np.eye(900, 5, 2) + np.eye(900, 5, 4)], 3, covariance=family)[0],
    ):
        assert again.log_likelihood == pytest.approx(result.log_likelihood, abs=1e-3)


def test_a_relation_must_hold_in_every_row():
    x = np.random.default_rng(0).normal(size=(30_000, 2))
    x = np.column_stack([x, x.sum(1)])
    x[12_345, 2] += 3
    found = reference.covariances(jaxgmm.fit(x, 1, covariance="full").model)[0]
    assert [1, 1, -1] @ found @ [1, 1, -1] == pytest.approx(9 / len(x), rel=0.02)


@pytest.mark.parametrize("family", ["diag", "full"])
def test_a_flag_set_in_five_rows_merges_no_clusters(family):
    random, labels = np.random.default_rng(0), np.arange(20_000) % 4
    x = np.column_stack([random.normal(size=(20_000, 2)) + 8 * np.c_[labels % 2, labels // 2], 0 * labels])
    x[random.choice(len(x), 5, replace=False), 2] = 1
    fits = [jaxgmm.fit(x, 4, covariance=family, key=key) for key in range(10)]
    assert min(adjusted_rand_score(labels, jaxgmm.predict(fit.model, x)) for fit in fits) > 0.99
    traced = jaxgmm.run(0, "em", jaxgmm.start(0, x, 4, covariance=family), x, max_steps=2)
    assert traced.floor[2] == pytest.approx(x[:, 2].var(), rel=1e-3)


def test_dead_columns_leave_a_float32_model_that_survives_jit_and_float16(embeddings):
    model, test = jaxgmm.fit(embeddings["train"], 5).model, embeddings["test"]
    scores = np.asarray(jaxgmm.log_prob(model, test))
    assert model.dtype == np.float32
    np.testing.assert_allclose(jax.jit(jaxgmm.log_prob)(model, test), scores, atol=5e-3)
    alarms = jaxgmm.log_prob(model, test.astype(np.float16)) < np.quantile(scores, 0.01)
    assert alarms.mean() < 0.015


@pytest.mark.parametrize("scale", [1e-8, 1, 1e10])
def test_a_dead_column_counts_as_constant_at_any_scale(scale):
    x = np.float32(scale * clusters(columns=24))
    dead = np.float32(scale * np.random.default_rng(0).normal(size=(len(x), 2)) * [1e-8, 1e-25])
    wider = np.column_stack([dead, x])
    for family in ("diag", "VEI", "full"):
        plain, model = (jaxgmm.fit(rows, 3, covariance=family).model for rows in (x, wider))
        assert model.dtype == plain.dtype
        np.testing.assert_array_equal(jaxgmm.predict(model, wider), jaxgmm.predict(plain, x))


def test_a_tiny_column_among_mixed_units_is_not_dead():
    random, labels = np.random.default_rng(0), np.arange(600) % 2
    x = random.normal(size=(600, 24)) * np.logspace(-3, 3, 24)
    x[:, 0] = 1e-12 * (random.normal(size=600) + 12 * labels)
    assert adjusted_rand_score(labels, jaxgmm.predict(jaxgmm.fit(x, 2).model, x)) == 1


def test_a_model_that_needs_float64_is_never_narrowed_in_silence():
    times = 1.7e9 + np.repeat([0, 60], 100) + np.random.default_rng(0).normal(0, 5, 200)
    result, predict = jaxgmm.fit(times, 2), jax.jit(jaxgmm.predict)
    predict(result.model.astype(np.float32), times)  # its program must not be taken for the other's
    for narrowing in (predict, lambda model, _: jax.device_put(model), jax.jit(lambda fit, _: fit)):
        with pytest.raises(ValueError, match=r"enable_x64\(True\)"):
            narrowing(result.model, times)
    with jax.enable_x64(True):
        assert np.bincount(predict(result.model, times)).tolist() == [100, 100]
    ordinary = GaussianMixture(3, random_state=0).fit(IRIS)  # float64, but float32 would serve
    np.testing.assert_array_equal(predict(ordinary.model_, IRIS), ordinary.predict(IRIS))


@pytest.mark.parametrize("every", [8, 1])
def test_full_covariances_of_embeddings_are_regularised_and_say_so(embeddings, every):
    train, test, outside = embeddings["train"][::every], embeddings["test"], embeddings["out_of_scope"]
    result, estimator = jaxgmm.fit(train, 5, covariance="full"), GaussianMixture(5, random_state=0).fit(train)
    assert result.regularised.all() and estimator.regularised_.all() and "Regularised" in result.summary()
    diagonal = jaxgmm.log_prob(jaxgmm.fit(train, 5).model, test).mean()
    for model in (result.model, estimator.model_):
        scores = np.asarray(jaxgmm.log_prob(model, np.concatenate([test, outside])))
        assert scores[: len(test)].mean() > diagonal
        assert roc_auc_score(np.arange(len(scores)) < len(test), scores) >= 0.94


def test_only_the_component_with_too_few_rows_is_shrunk():
    random = np.random.default_rng(0)
    many, few = random.normal(size=(2, 400, 12)) @ random.normal(size=(12, 12))
    x, unseen = np.concatenate([many, 1e-3 * few[:10] + 100]), 1e-3 * few[10:] + 100
    result = jaxgmm.fit(x, 2, covariance="full")
    small = int(np.argmin(result.model.weights))
    assert result.regularised.tolist() == [small == 0, small == 1] and not result.floored.any()
    np.testing.assert_allclose(
        reference.covariances(result.model)[1 - small], np.cov(many.T, bias=True), atol=1e-3
    )
    truth = jaxgmm.fit(unseen, 1).log_likelihood
    assert jaxgmm.evaluate_population(result.model, unseen) > truth - 10
    traced = jaxgmm.run(0, "auto", jaxgmm.start(0, x, 2, covariance="full"), x, max_steps=20)
    assert traced.log_likelihood == pytest.approx(result.log_likelihood, abs=1e-2)
    for plain in ({"trainer": "em"}, {"floor": 1e-9}):
        assert not jaxgmm.fit(x, 2, covariance="full", **plain).regularised.any()
    assert not GaussianMixture(2, reg_covar=1e-6).fit(x).regularised_.any()


@pytest.mark.parametrize("family", [code for code in CODES if code[2] != "I"])
def test_every_family_with_correlations_scores_new_rows_of_a_wide_table(family):
    random = np.random.default_rng(0)
    x = random.normal(size=(330, 4)) @ random.normal(size=(4, 40)) + random.normal(size=(330, 40))
    x += 8 * (np.arange(330) % 2)[:, None]
    result, diagonal = (jaxgmm.fit(x[:30], 2, covariance=name, max_steps=30) for name in (family, "diag"))
    held_out = jaxgmm.evaluate_population([result.model, diagonal.model], x[30:])
    assert result.regularised.all() and held_out[0] > held_out[1] - 5


def test_select_searches_families_by_default():
    x = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 1000)
    assert jaxgmm.select(x).components == 1
    chosen = jaxgmm.select(IRIS)
    assert (chosen.components, chosen.covariance) == (2, "VEV")
    assert list(chosen.scores) == list(chosen.candidates) == list(range(1, 10))
    assert chosen.scores[2] == pytest.approx(chosen.bic) == min(chosen.scores.values())
    wide = np.random.default_rng(0).normal(size=(300, 41))
    assert jaxgmm.select(wide[:, 1:] + 3 * wide[:, :1], range(1, 4)).components == 1


@pytest.mark.parametrize(
    ("table", "code", "k"),
    [("faithful", "EEE", 3), ("diabetes", "VVV", 3), ("acidity", "EII", 2), ("cross", "EVI", 2)],
)
def test_and_makes_mclust_s_choice(tables, table, code, k):
    chosen = jaxgmm.select(np.loadtxt(tables / f"{table}.csv", delimiter=",", skiprows=1))
    assert (chosen.model.family.code, chosen.components) == (code, k)


def test_an_outlier_in_one_class_harms_no_other():
    random, y = np.random.default_rng(0), np.arange(3600) % 3
    x = random.normal(size=(3600, 2)) + 7 * np.c_[y, 0 * y]
    x[2, 0] = -9999
    clean = y[600:] != 2
    assert GaussianMixtureClassifier().fit(x[:600], y[:600]).score(x[600:][clean], y[600:][clean]) >= 0.999


@pytest.mark.parametrize("trainer", [None, "em"])
def test_the_classifier_depends_on_neither_units_nor_constant_columns(trainer):
    random, y = np.random.default_rng(0), np.arange(400) % 4 == 0
    x = np.column_stack([random.normal(size=400), y * random.uniform(1, 2, 400)])
    plain, scaled, wider = (
        GaussianMixtureClassifier(trainer=trainer).fit(rows, y).predict_proba(rows)
        for rows in (x, x * [1, 1e-6], np.c_[x, np.ones(400)])
    )
    assert ((plain[:, 1] > 0.5) == y).all()
    np.testing.assert_allclose([scaled, wider], [plain, plain], atol=1e-6)


@pytest.mark.parametrize("k", [5, 10])
@pytest.mark.parametrize("far", [0, 1e4])
def test_the_bayesian_mixture_finds_five_small_clusters(k, far):
    labels = np.arange(200) % 5
    for seed in range(3):
        x = np.random.default_rng(seed).normal(size=(200, 12)) + 10 * np.eye(12)[labels]
        x[labels == 4] += far
        fitted = BayesianGaussianMixture(n_components=k, random_state=seed).fit(x)
        assert adjusted_rand_score(labels, fitted.predict(x)) == 1
        assert np.linalg.eigvalsh(fitted.covariances_[fitted.weights_ > 0.1]).max() < 4


@pytest.mark.parametrize(("rows", "columns"), [(200, 80), (1000, 80), (200, 150)])
def test_the_bayesian_mixture_keeps_far_clusters_apart_on_wide_rows(rows, columns):
    labels = np.arange(rows) % 4
    x = np.random.default_rng(0).normal(size=(rows, columns)) + 10 * np.eye(columns)[labels]
    found = BayesianGaussianMixture(n_components=8, random_state=0).fit_predict(x)
    assert len(set(found)) == 4 and adjusted_rand_score(labels, found) > 0.95


def test_a_wide_cluster_does_not_widen_map_s_prior():
    random = np.random.default_rng(0)
    x = np.concatenate(
        [random.normal(size=(100, 2)) * scale + at for scale, at in ((1, 0), (1, 9), (1e3, 1e5))]
    )
    variances = np.sort(
        np.asarray(jaxgmm.fit(x, 3, "map", start=np.arange(300) // 100).model.variances), axis=0
    )
    np.testing.assert_allclose(variances[:2], 1, rtol=0.3)


def test_each_model_of_a_list_has_its_own_bic():
    x, models = clusters(), [random_model("diag"), random_model("full", k=2)]
    for criterion in (jaxgmm.bic, jaxgmm.aic):
        np.testing.assert_allclose(criterion(models, x), [criterion(model, x) for model in models], rtol=1e-6)


def test_a_summary_shows_the_penalty_apart_from_the_bic():
    x = np.random.default_rng(0).normal(5, 2, 1000).round(1)
    x[:300] = 0
    chosen = jaxgmm.select(x, range(1, 4))
    assert chosen.floored.any() and chosen.bic == pytest.approx(jaxgmm.bic(chosen.model, x), abs=0.01)
    assert chosen.scores[2] == pytest.approx(chosen.bic + chosen.penalties[2]) and chosen.penalties[1] == 0
    assert re.search(rf"2 +{chosen.bic:.2f} +{chosen.penalties[2]:.2f}", chosen.summary())
    assert f"BIC: {chosen.bic:.2f}" in chosen.summary()


@pytest.mark.parametrize("measured", reference.ALL_FAMILIES)
def test_the_auxiliary_function_of_another_family_is_true_or_refused(measured):
    x, old = clusters(rows=200), random_model(measured)
    responsibilities = reference.responsibilities(old, x)
    for family in reference.ALL_FAMILIES:
        model = random_model(family, seed=1)
        expected = (responsibilities * reference.log_joint(model, x)).sum(1).mean()
        for moments in ("diagonal", "scatter", "full"):
            stats = jaxgmm.e_step(old, x, moments=moments)
            pooled = stats.scatter is not None and model.family.one_covariance
            if stats.full is not None or pooled or (old.axes is None and model.is_diagonal):
                assert jaxgmm.expected_log_likelihood(stats, model) == pytest.approx(expected, rel=1e-4)
                continue
            with pytest.raises(ValueError, match='moments="full"'):
                jaxgmm.expected_log_likelihood(stats, model)


def test_tiny_data_gives_the_unscaled_fit_or_a_refusal():
    x = clusters(dtype=np.float64)
    np.testing.assert_allclose(
        jaxgmm.fit(x * 1e-130, 3).model.means * 1e130, jaxgmm.fit(x, 3).model.means, atol=0.01
    )
    for scale in (1e-150, 1e-200):
        with pytest.raises(ValueError, match=r"column 0 .* too small"):
            jaxgmm.fit(x * scale, 3)


@pytest.mark.parametrize("shape", [(10, 2), (12, 2), (15, 2), (15, 4), (12, 40)])
def test_select_does_not_give_most_rows_a_component_each(shape):
    for seed in range(3):
        x = np.random.default_rng(seed).normal(size=shape)
        assert jaxgmm.select(x, [1, 6, 9], covariance=["EII", "EEI", "tied"]).components == 1


def test_neither_weights_nor_copies_nor_missing_values_hide_that_rows_are_few():
    random = np.random.default_rng(0)
    x, unseen = np.split(random.normal(size=(260, 10)), [60])
    fits = [
        jaxgmm.fit(x[:8], 1, covariance="full", weights=np.full(8, 100)),
        jaxgmm.fit(x[:8].repeat(100, 0), 1, covariance="full"),
        jaxgmm.fit(np.where(random.random(x.shape) < 0.5, np.nan, x), 1, covariance="full", missing=True),
    ]
    for fit in fits:
        assert fit.regularised.all() and jaxgmm.evaluate_population(fit.model, unseen) > -25
    patterns, counts = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), [700, 50, 50, 200]
    counted = jaxgmm.fit(patterns, 1, covariance="full", weights=counts).model
    np.testing.assert_allclose(
        reference.covariances(counted)[0], np.cov(patterns.T, fweights=counts, bias=True), 1e-4
    )


def test_a_rate_beside_many_columns_of_money_is_not_dead():
    random, labels = np.random.default_rng(0), np.arange(600) % 2
    x = np.c_[random.normal(5e4, 2e4, (600, 20)), random.normal(0.02 + 0.01 * labels, 0.001)]
    assert adjusted_rand_score(labels, jaxgmm.predict(jaxgmm.fit(x, 2).model, x)) == 1


def test_a_flag_does_not_double_the_bayesian_mixture_s_clusters():
    random, labels = np.random.default_rng(0), np.arange(600) % 3
    x = np.c_[random.normal(size=(600, 4)) + 8 * np.eye(4)[labels], random.random(600) < 0.3]
    for seed in range(3):
        found = BayesianGaussianMixture(n_components=10, random_state=seed).fit_predict(x)
        assert adjusted_rand_score(labels, found) == 1


@pytest.mark.parametrize("family", ["EII", "VEI", "VEV", "full"])
def test_a_model_with_a_constant_column_can_be_fitted_further(family):
    x = np.random.default_rng(0).normal(size=(3000, 3)) * (1 + np.arange(3000) % 2)[:, None]
    x = np.c_[x + 9 * (np.arange(3000) % 2)[:, None], np.ones(3000)]
    chosen = jaxgmm.select(x, [2], covariance=family)
    assert jaxgmm.fit(x, 2, start=chosen.model).log_likelihood == pytest.approx(
        chosen.log_likelihood, abs=1e-3
    )
    online = GaussianMixture(2, covariance_type=family, random_state=0).fit(x)
    assert online.score(x) == pytest.approx(online.partial_fit(x[:10]).score(x), abs=1e-3)


@pytest.mark.parametrize("constant_in_a_class", [False, True])
def test_the_classifier_s_components_keep_the_floor_of_a_flag(constant_in_a_class):
    random, y = np.random.default_rng(0), np.arange(600) % 2
    x = np.c_[random.random(600) < 0.3, random.normal(size=600), y if constant_in_a_class else 1 + 0 * y]
    fitted = GaussianMixtureClassifier(3, covariance_type="diag", trainer="em", random_state=0).fit(x, y)
    assert min(model.variances[:, 0].min() for model in fitted.models_) > 0.08


@pytest.mark.parametrize(("low", "high", "step"), [(1000, 2000, 0.1), (10, 90, 0.1), (0, 500, 0.01)])
def test_a_difference_of_float32_columns_shows_its_step(low, high, step):
    random = np.random.default_rng(0)
    begins, whole = random.uniform(low, high, 1000).round(2), random.normal(10, 1.5, 1000).round()
    chosen = jaxgmm.select(np.float32(begins + step * whole) - np.float32(begins), range(1, 6))
    assert chosen.components == 1 and chosen.floor[0] == pytest.approx(step**2 / 12, rel=0.02)


def test_the_bayesian_mixture_gives_a_rarer_flag_its_effect():
    groups = [flag_and_outcome(k, rate, 2500) + np.array([0, 1000 * k]) for k, rate in enumerate((0.02, 0.3))]
    fitted = BayesianGaussianMixture(n_components=2, random_state=0).fit(np.concatenate(groups))
    matrices = fitted.covariances_
    np.testing.assert_allclose(matrices[:, 0, 1] / matrices[:, 0, 0], 10, atol=0.4)


def blobs(random, rows, k=3, columns=4):
    labels = np.arange(rows) % k
    return 8 * np.eye(columns)[labels] + random.normal(size=(rows, columns)), labels


@pytest.mark.parametrize("shape", [(30, 30), (30, 50), (60, 100)])
def test_select_finds_one_cluster_in_wide_noise(shape):
    assert jaxgmm.select(np.random.default_rng(0).normal(size=shape)).components == 1


def test_a_rounded_total_splits_no_cluster():
    for seed in (0, 6, 7):
        x, _ = blobs(np.random.default_rng(seed), 300)
        table = np.round(np.c_[x, x.sum(1)], 2)
        assert jaxgmm.select(table, range(2, 7), covariance=["EEE", "VEE", "VVV"]).components == 3


def test_a_flag_that_a_class_never_showed_does_not_decide_the_class():
    random = np.random.default_rng(0)
    (train, labels), (test, truth) = blobs(random, 150), blobs(random, 3000)
    train, test = (np.c_[x, random.random((len(x), 10)) < 0.03] for x in (train, test))
    assert GaussianMixtureClassifier().fit(train, labels).score(test, truth) > 0.985


def test_variational_pruning_waits_for_the_elbo_to_settle():
    for seed in range(1, 4):
        random = np.random.default_rng(seed)
        labels = random.integers(3, size=600)
        x = random.normal(size=(600, 60)) * np.array([1, 1, 5])[labels, None]
        x += 20 * random.normal(size=(3, 60))[labels]
        model = jaxgmm.fit(x, 8, "variational", "full").model
        assert adjusted_rand_score(labels, jaxgmm.predict(model, x)) == 1


@pytest.mark.parametrize("name", ["swap", "map", "em"])
def test_a_subclass_s_own_step_is_not_undone_by_the_last_update(name):
    class EqualWeights(type(jaxgmm.trainer(name))):
        eager = True

        def step(self, key, state, stats, measured):
            counts = stats.counts.mean(-1, keepdims=True)
            scale = counts / stats.counts
            moments = {"first": stats.first * scale[..., None], "second": stats.second * scale[..., None]}
            return super().step(key, state, stats.replace(counts=stats.counts * scale, **moments), measured)

    random = np.random.default_rng(0)
    rare = np.c_[random.random(400) < 0.02, random.normal(0, 1, 400)]
    common = np.c_[random.random(200) < 0.5, random.normal(50, 1, 200)]
    start = jaxgmm.GMM([0.5, 0.5], [[0, 0], [0, 50]], np.ones((2, 2)))
    trainer = EqualWeights()
    result = jaxgmm.fit(np.r_[rare, common], 2, trainer, start=jaxgmm.stack([start] * trainer.num_starts))
    np.testing.assert_allclose(result.model.weights, 0.5, atol=1e-5)


@pytest.mark.parametrize("family", ["EII", "spherical"])
def test_updates_keep_a_constant_column_out_of_a_spherical_variance(family):
    x = np.c_[blobs(np.random.default_rng(0), 600)[0], np.ones(600)]
    chosen = jaxgmm.select(x, [3], covariance=family)
    model = chosen.model
    for updated in (jaxgmm.clamp(model), jaxgmm.adapt(model, x), jaxgmm.m_step(jaxgmm.e_step(model, x))):
        assert jaxgmm.evaluate_population(updated, x) == pytest.approx(chosen.log_likelihood, abs=1e-3)
        assert updated.num_parameters == model.num_parameters


@pytest.mark.parametrize("seed", range(3))
def test_clear_clusters_in_a_small_wide_table_get_full_components(seed):
    labels, x = np.repeat(range(3), 40), np.random.default_rng(seed).normal(size=(120, 15))
    x[:, 0] += 10 * labels
    assert adjusted_rand_score(labels, jaxgmm.predict(jaxgmm.fit(x, 3, covariance="full").model, x)) == 1


@pytest.mark.parametrize("seed", range(5))
def test_a_few_remote_rows_outweigh_two_close_clusters(seed):
    centres = np.repeat([[0, 0, 0, 0], [4, 0, 0, 0], [0, 0, 0, 15]], [1000, 1000, 12], axis=0)
    x = centres + np.random.default_rng(seed).normal(size=centres.shape)
    assert jaxgmm.fit(x, 2).model.weights.min() < 0.02


def test_small_classes_use_a_column_that_separates_them():
    def table(sizes, seed):
        labels = np.repeat(range(3), sizes)
        return np.column_stack([labels, np.random.default_rng(seed).normal(size=(len(labels), 4))]), labels

    fits = [GaussianMixtureClassifier().fit(*table([100, 5, 3], seed)) for seed in range(6)]
    assert np.mean([fit.score(*table(100, 99)) for fit in fits]) > 0.9
