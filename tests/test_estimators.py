"""The Bayesian estimator, the classifier and ``partial_fit``."""

import ast
import copy
import pickle
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from reference import CODES, FAMILIES, clusters
from scipy.special import multigammaln, softmax
from scipy.stats import multivariate_normal
from sklearn import config_context, datasets, mixture
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxgmm
from jaxgmm.sklearn import BayesianGaussianMixture, GaussianMixture, GaussianMixtureClassifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, Y = datasets.load_iris(return_X_y=True)


@parametrize_with_checks([BayesianGaussianMixture(), GaussianMixtureClassifier()])
def test_scikit_learn_s_own_checks(estimator, check):
    check(estimator)


def test_the_estimators_use_only_public_names():
    used = set()
    for path in Path(jaxgmm.sklearn.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                used.update(
                    f"{node.module if not node.level else 'jaxgmm.'}.{own.name}" for own in node.names
                )
            elif isinstance(node, ast.Import):
                used.update(own.name for own in node.names)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("jaxgmm", "jaxgmm.backend"):
                used.add(ast.unparse(node))
    public = {f"{module.__name__}.{name}" for module in (jaxgmm, jaxgmm.backend) for name in module.__all__}
    ours = {name for name in used if name.startswith("jaxgmm") and not name.startswith("jaxgmm.sklearn")}
    assert "jaxgmm.fit" in ours and ours - public == {"jaxgmm"}


@pytest.mark.parametrize("kind", [GaussianMixture, BayesianGaussianMixture])
def test_scores_follow_attributes_that_change_in_place(kind):
    fitted = kind(n_components=2, random_state=0).fit(X)
    before = fitted.score_samples(X)
    fitted.means_ += 10
    np.testing.assert_allclose(fitted.score_samples(X + 10), before)
    fitted.precisions_cholesky_ *= 2
    np.testing.assert_array_equal(fitted.score_samples(X), copy.deepcopy(fitted).score_samples(X))


def test_assigned_weights_need_not_sum_to_one():
    fitted = GaussianMixture(2, random_state=0).fit(X)
    before = fitted.score(X)
    fitted.weights_ *= 3
    assert fitted.score(X) == pytest.approx(before + np.log(3))


@pytest.mark.parametrize("code", CODES)
def test_a_projection_is_the_fit_for_fixed_responsibilities(code):
    x = clusters(spread=50, dtype=np.float64)
    full = jaxgmm.fit(x, 3, "em", "full").model
    for project in (
        partial(jaxgmm.project, covariance=code),
        jax.jit(partial(jaxgmm.project, covariance="tied")),
    ):
        nearest = project(full)
        best = jaxgmm.fit(x, 3, "em", start=nearest).log_likelihood
        assert float(jaxgmm.evaluate_population(nearest, x)) == pytest.approx(best, abs=1e-2)


@pytest.mark.parametrize("family", ["VEI", "VEE", "EVV", "full"])
def test_partial_fit_leaves_out_a_redundant_column_until_it_varies(family):
    x = clusters(rows=3000, spread=6, dtype=np.float64)
    wide = np.c_[x, np.ones(len(x))] if family == "VEI" else np.c_[x, x.sum(1), np.ones(len(x))]
    refit = partial(jaxgmm.fit, k=3, covariance=family)
    plain, result = (jaxgmm.partial_fit(refit(own[:2500]), own[2500:], refit=refit) for own in (x, wide))
    np.testing.assert_allclose(result.model.variances[:, :3], plain.model.variances, rtol=1e-3)
    assert result.model.num_parameters == plain.model.num_parameters and result.total_weight == 3000
    wide[:, -1] += np.random.default_rng(0).normal(size=len(x))
    varied = jaxgmm.partial_fit(result, wide[:200], refit=refit)
    assert np.asarray(jaxgmm.covariances(varied.model))[:, -1, -1].min() > 0.01


def test_partial_fit_matches_a_table_s_columns_by_name():
    table, refit = pd.DataFrame(X, columns=[*"abcd"]), partial(jaxgmm.fit, k=2)
    first = jaxgmm.partial_fit(None, table[::2], refit=refit)
    result = jaxgmm.partial_fit(first, table[[*"dcba"]][1::2], refit=refit)
    assert result.model.columns == tuple("abcd") and "150 rows" in repr(result)
    np.testing.assert_allclose(
        np.asarray(result.model.weights) @ np.asarray(result.model.means), X.mean(0), 1e-3
    )


def fitted_attributes(estimator):
    return {name: value for name, value in vars(estimator).items() if name.endswith("_")}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["dirichlet_process", "dirichlet_distribution"])
def test_from_one_start_the_bayesian_steps_are_scikit_learn_s(family, kind):
    options = {"n_components": 5, "covariance_type": family, "weight_concentration_prior_type": kind}
    options |= {
        "tol": 0,
        "reg_covar": 1e-4,
        "warm_start": True,
        "random_state": 0,
        "mean_precision_prior": 0.5,
    }
    theirs = mixture.BayesianGaussianMixture(max_iter=1, **options).fit(X)
    ours = BayesianGaussianMixture(max_iter=20, **options)
    vars(ours).update(copy.deepcopy(fitted_attributes(theirs)))
    ours.fit(X), theirs.set_params(max_iter=20).fit(X)
    assert set(theirs.get_params()) <= set(ours.get_params())
    for name, value in fitted_attributes(theirs).items():
        if not name.startswith("lower_bound"):
            np.testing.assert_allclose(getattr(ours, name), value, 1e-5, 1e-6, err_msg=name)
    for method in ("predict_proba", "score_samples", "score"):
        np.testing.assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), 1e-5, 1e-6)


def test_the_bound_of_one_component_is_the_evidence():
    x = X[::10, :2]
    ours = BayesianGaussianMixture(weight_concentration_prior_type="dirichlet_distribution").fit(x)
    n, prior = len(x), ours.covariance_prior_
    after = prior + (n - 1) * np.cov(x.T)
    evidence = -n * np.log(np.pi) - np.log(1 + n) + multigammaln(1 + n / 2, 2) - multigammaln(1, 2)
    evidence += np.linalg.slogdet(prior)[1] - (1 + n / 2) * np.linalg.slogdet(after)[1]
    assert ours.lower_bound_ == pytest.approx(evidence, abs=1e-5)


def test_by_default_it_empties_spare_components_and_names_bad_priors():
    ours = BayesianGaussianMixture(n_components=8, random_state=0).fit(clusters(spread=6, rows=3000))
    assert ours.converged_ and (ours.weights_ > 0.01).sum() == 3 and ours.sample(5)[0].shape == (5, 3)
    for name, value in (
        ("mean_prior", [0]),
        ("covariance_prior", -np.eye(4)),
        ("degrees_of_freedom_prior", 2),
    ):
        with pytest.raises(ValueError, match=name):
            BayesianGaussianMixture(**{name: value}).fit(X)


def test_the_classifier_is_bayes_s_rule():
    priors = [0.2, 0.3, 0.5]
    ours = GaussianMixtureClassifier(trainer="em", priors=priors).fit(X, np.array(list("abc"))[Y])
    logs = [
        multivariate_normal(X[c == Y].mean(0), np.cov(X[c == Y].T, bias=True)).logpdf(X) for c in range(3)
    ]
    np.testing.assert_allclose(
        ours.predict_proba(X), softmax(np.transpose(logs) + np.log(priors), 1), atol=1e-6
    )
    assert ours.predict(X[:1]) == ["a"]


def test_the_classifier_chooses_sizes_and_takes_gaps_and_tiny_classes():
    random = np.random.default_rng(0)
    corners = random.integers(2, size=(400, 2))
    x, y = 8 * corners + random.normal(size=(400, 2)), corners.sum(1) % 2
    x, y = np.vstack([x, [4, 30]]), np.append(y, 2)
    x[:20, 0] = np.nan
    ours = GaussianMixtureClassifier(range(1, 4), covariance_type=["EII", "full"], missing=True).fit(x, y)
    assert [model.num_components for model in ours.models_] == [2, 2, 1] and ours.score(x[20:], y[20:]) == 1
    with pytest.raises(ValueError, match=r"class 2 cannot be fitted.*too few"):
        GaussianMixtureClassifier(2).fit(x[20:], y[20:])


@pytest.mark.parametrize(
    ("family", "size"), [("full", 20), ("tied", 100), ("diag", 500), ("spherical", 5000)]
)
def test_partial_fit_ends_near_a_whole_fit(family, size):
    x = clusters(rows=10_000, k=4, spread=4)
    online = GaussianMixture(4, covariance_type=family, random_state=0)
    for batch in np.split(x, len(x) // size):
        online.partial_fit(batch)
    whole = GaussianMixture(4, covariance_type=family, random_state=0).fit(x)
    assert online.score(x) > whole.score(x) - 0.02


def test_partial_fit_goes_on_from_a_fit_with_weights_as_repeats():
    first = GaussianMixture(2, random_state=0).fit(X)
    weighted = copy.deepcopy(first).partial_fit(X[:20] + 0.3, sample_weight=np.full(20, 2))
    repeated = copy.deepcopy(first).partial_fit(np.tile(X[:20] + 0.3, (2, 1)))
    np.testing.assert_allclose(weighted.covariances_, repeated.covariances_)
    assert np.abs(weighted.means_ - first.means_).max() > 0.1
    assert not hasattr(GaussianMixture(trainer="swap"), "partial_fit")


@pytest.mark.parametrize(("family", "size"), [("full", 100), ("diag", 2500), ("VEV", 500)])
@pytest.mark.parametrize("begins_with_fit", [False, True])
def test_partial_fit_finds_clusters_that_arrive_one_after_another(family, size, begins_with_fit):
    labels = np.repeat(np.arange(4), [9000, 6000, 4000, 1000])
    x = np.random.default_rng(0).normal(size=(len(labels), 3)) + 7 * np.eye(4, 3)[labels]
    online = GaussianMixture(4, covariance_type=family, random_state=0)
    for index, batch in enumerate(np.split(x, len(x) // size)):
        (online.fit if begins_with_fit and not index else online.partial_fit)(batch)
    assert adjusted_rand_score(labels, online.predict(x)) > 0.99
    np.testing.assert_allclose(np.sort(online.weights_), [0.05, 0.2, 0.3, 0.45], atol=0.02)
    assert len(pickle.dumps(online)) < x.nbytes * 1.5


@pytest.mark.parametrize("code", CODES)
def test_the_estimator_takes_the_fourteen_codes(code):
    ours = GaussianMixture(2, covariance_type=code, random_state=0, warm_start=True).fit(X)
    expected = jaxgmm.fit(X, 2, covariance=code)
    assert ours.model_.family.code == code and ours.bic(X) == pytest.approx(expected.bic, abs=0.05)
    assert ours.covariances_.shape == {"II": (2,), "EI": (2, 4), "VI": (2, 4)}.get(
        code[1:], (4, 4) if code == "EEE" else (2, 4, 4)
    )
    assert ours.sample(3)[0].shape == (3, 4)
    ours.precisions_cholesky_ = ours.precisions_cholesky_ / 1.1
    assert ours.score(X) < expected.log_likelihood - 0.01
    given = GaussianMixture(2, covariance_type=code, means_init=ours.means_, precisions_init=ours.precisions_)
    for again in (ours, given):
        assert again.fit(X).score(X) == pytest.approx(expected.log_likelihood, abs=1e-3)


def test_the_estimator_takes_missing_cells():
    x = np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X)
    expected = jaxgmm.fit(x, 2, covariance="full", missing=True)
    for options in ({}, {"init_params": "random", "n_init": 4}):
        ours = GaussianMixture(2, missing=True, random_state=0, **options).fit(x)
        assert ours.score(x) == pytest.approx(expected.log_likelihood, abs=1e-3)
    assert ours.bic(x) == pytest.approx(expected.bic, abs=0.5) and len(ours.partial_fit(x).predict(x)) == 150
    with pytest.raises(ValueError, match="missing=True"):
        GaussianMixture(2).fit(x)


def test_a_regularised_warm_start_of_one_step_at_a_time_ends():
    x = clusters(rows=30, columns=10, spread=6, dtype=np.float64)
    ours = GaussianMixture(3, warm_start=True, max_iter=1, random_state=0)
    assert any(ours.fit(x).converged_ for _ in range(10)) and ours.regularised_.all()


@pytest.mark.parametrize(
    "options", [{"covariance_type": "VEE"}, {"covariance_type": "diag", "trainer": "semi-tied"}]
)
def test_criteria_follow_the_score_and_the_fitted_family(options):
    fitted = GaussianMixture(3, random_state=0, **options).fit(X)
    before = fitted.bic(X), fitted.aic(X)
    for name in ("weights_", "means_", "covariances_", "precisions_cholesky_"):
        setattr(fitted, name, getattr(fitted, name)[[2, 0, 1]])
    assert (fitted.bic(X), fitted.aic(X)) == pytest.approx(before)
    fitted.weights_ *= 2
    assert fitted.bic(X) == pytest.approx(before[0] - 2 * len(X) * np.log(2))


def test_a_warm_start_keeps_learnt_axes():
    fitted = GaussianMixture(
        3, random_state=0, covariance_type="diag", trainer="common-axes", warm_start=True
    )
    before = fitted.fit(X).score(X)
    assert fitted.set_params(max_iter=1).fit(X).score(X) == pytest.approx(before, abs=1e-3)


def test_an_unhashable_subclass_scores():
    class Unhashable(GaussianMixture):
        __hash__ = None

    assert Unhashable().fit(X).score(X) == GaussianMixture().fit(X).score(X)


@pytest.mark.parametrize("code", ["VEI", "VVI", "EEE", "VEV", "EVV"])
def test_a_projection_leaves_a_constant_column_out(code):
    models = [jaxgmm.fit(x, 3, covariance="full").model for x in (X, np.c_[np.ones(len(X)), X])]
    plain, wide = (jaxgmm.project(model, covariance=code) for model in models)
    assert (wide.family.code, wide.num_parameters) == (code, plain.num_parameters)
    np.testing.assert_allclose(wide.variances[:, 1:], plain.variances, rtol=1e-3)


def test_partial_fit_estimates_the_likelihood_of_all_its_rows():
    x, refit, result = clusters(rows=6000), partial(jaxgmm.fit, k=3), None
    for batch in np.split(x[np.random.default_rng(0).permutation(len(x))], 60):
        result = jaxgmm.partial_fit(result, batch, refit=refit)
    assert result.log_likelihood == pytest.approx(
        float(jaxgmm.evaluate_population(result.model, x)), abs=0.03
    )


def test_mistakes_with_partial_fit_and_project_name_their_remedy():
    result = jaxgmm.fit(X, 3)
    for call, message in [
        (partial(jaxgmm.partial_fit, result.model, X, refit=jaxgmm.fit), "start=model"),
        (partial(jaxgmm.partial_fit, result, X, refit=partial(jaxgmm.fit, k=2)), "refit must give 3"),
        (partial(GaussianMixture(3).fit(X).set_params(n_components=2).partial_fit, X), "call fit"),
        (partial(jaxgmm.project, result, covariance="tied"), "pass its .model"),
        (partial(jaxgmm.project, result.model, covariance="semi-tied"), "only a trainer"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", [GaussianMixture, BayesianGaussianMixture, GaussianMixtureClassifier])
def test_jax_arrays_become_numpys_under_array_api_dispatch(kind, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    x, y = np.round(10 * X).astype(np.int32), np.arange(len(X)) % 2
    expected = kind(n_components=2, random_state=0).fit(x, y).predict_proba(x)
    with config_context(array_api_dispatch=True):
        x, y = jax.device_put((x, y))
        found = kind(n_components=2, random_state=0).fit(x, y).predict_proba(x)
    assert type(found) is np.ndarray
    np.testing.assert_array_equal(found, expected)
