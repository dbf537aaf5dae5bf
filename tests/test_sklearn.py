import pickle

import numpy as np
import pytest
from reference import FAMILIES, clusters
from sklearn import datasets, mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxgmm
from jaxgmm.sklearn import GaussianMixture

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
IRIS = datasets.load_iris().data


@parametrize_with_checks([GaussianMixture()])
def test_scikit_learn_s_own_checks(estimator, check):
    check(estimator)


def test_it_has_every_parameter_and_attribute():
    ours, theirs = GaussianMixture(3).fit(IRIS), mixture.GaussianMixture(3).fit(IRIS)
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(ours))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("steps", "ridge"), [(1, 0.1), (10, 1e-3)])
def test_the_same_steps_give_the_same_estimator(family, steps, ridge):
    seed = mixture.GaussianMixture(
        3, covariance_type=family, init_params="random", max_iter=1, random_state=0
    ).fit(IRIS)
    options = {
        "weights_init": seed.weights_,
        "means_init": IRIS[[0, 60, 120]],
        "precisions_init": seed.precisions_,
    }
    options |= {"covariance_type": family, "max_iter": steps, "tol": 0, "reg_covar": ridge}
    ours, theirs = GaussianMixture(3, **options).fit(IRIS), mixture.GaussianMixture(3, **options).fit(IRIS)
    for name in [name for name in vars(theirs) if name.endswith("_")]:
        np.testing.assert_allclose(
            getattr(ours, name), getattr(theirs, name), rtol=1e-7, atol=1e-9, err_msg=name
        )
    for name in ["predict", "predict_proba", "score_samples", "score", "bic", "aic"]:
        np.testing.assert_allclose(
            getattr(ours, name)(IRIS), getattr(theirs, name)(IRIS), rtol=1e-7, atol=1e-9
        )


def test_default_fits_of_iris_are_no_worse():
    for family in FAMILIES:
        ours, theirs = (
            np.mean(
                [
                    kind(3, covariance_type=family, reg_covar=1e-6, random_state=s).fit(IRIS).score(IRIS)
                    for s in range(5)
                ]
            )
            for kind in (GaussianMixture, mixture.GaussianMixture)
        )
        assert ours > theirs - 0.01


def test_in_a_pipeline_and_a_grid_search():
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(random_state=0))
    search = GridSearchCV(pipeline, {"gaussianmixture__n_components": [1, 3]}, cv=2, error_score="raise")
    search.fit(np.random.default_rng(0).permutation(IRIS))
    assert search.best_params_ == {"gaussianmixture__n_components": 3}
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(IRIS), search.predict(IRIS))


def test_the_default_regulariser_does_not_swamp_small_units():
    plain, tiny = (GaussianMixture(3, random_state=0).fit(x) for x in (IRIS, IRIS * 1e-5))
    np.testing.assert_allclose(
        np.sort(tiny.covariances_.ravel()) * 1e10, np.sort(plain.covariances_.ravel()), atol=0.01
    )


def test_dtypes_are_kept():
    for dtype in (np.float32, np.float64):
        fitted = GaussianMixture(3).fit(x := IRIS.astype(dtype))
        assert {fitted.means_.dtype, fitted.score_samples(x).dtype, fitted.model_.dtype} == {np.dtype(dtype)}


@pytest.mark.parametrize("start", ["random", "random_from_data", "lbg"])
def test_other_starts_and_restarts(start):
    fitted = GaussianMixture(3, init_params=start, n_init=3, random_state=0).fit(IRIS)
    assert fitted.converged_ and fitted.score(IRIS) > -1.4 and len(fitted.lower_bounds_) == fitted.n_iter_


def test_warm_starts_go_on():
    whole = GaussianMixture(3, max_iter=6, tol=0, random_state=0).fit(IRIS)
    halves = GaussianMixture(3, max_iter=3, tol=0, random_state=0, warm_start=True)
    with pytest.warns(ConvergenceWarning):
        halves.fit(IRIS).fit(IRIS)
    np.testing.assert_allclose(halves.means_, whole.means_)


def test_another_trainer():
    x = clusters()
    fitted = GaussianMixture(3, covariance_type="diag", trainer="common-axes", random_state=0).fit(x)
    direct = jaxgmm.fit(x, 3, trainer="common-axes", key=np.random.RandomState(0).randint(2**31 - 1))
    assert fitted.covariances_.shape == (3, 3, 3)
    assert fitted.bic(x) == pytest.approx(jaxgmm.bic(direct.model, x), rel=1e-4)
    with pytest.raises(ValueError, match="Genetic cannot fit 'full'"):
        GaussianMixture(3, trainer="genetic").fit(IRIS)


def test_assigned_attributes_are_used_and_samples_are_grouped():
    fitted = GaussianMixture(3, random_state=0).fit(IRIS)
    before = fitted.score(IRIS)
    fitted.means_ = fitted.means_ + 10
    assert fitted.score(IRIS + 10) == pytest.approx(before)
    rows, labels = fitted.sample(3000)
    assert (np.diff(labels) >= 0).all()
    np.testing.assert_allclose(rows[labels == 1].mean(0), fitted.means_[1], atol=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"covariance_type": "x"},
        {"reg_covar": -1},
        {"n_init": 0},
        {"means_init": [[0]]},
        {"weights_init": [1, 1, 1]},
        {"precisions_init": -np.ones((3, 4, 4))},
    ],
    ids=str,
)
def test_bad_parameters_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GaussianMixture(3, **options).fit(IRIS)


def test_one_step_at_a_time_converges():
    stepwise = GaussianMixture(3, max_iter=1, tol=1e-3, warm_start=True, random_state=0)
    assert any(stepwise.fit(IRIS).converged_ for _ in range(50))


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_follow_the_covariances(family):
    fitted = GaussianMixture(1, covariance_type=family, random_state=0).fit(IRIS)
    before = fitted.sample(5000)[0].var(0)
    fitted.covariances_ *= 9
    built = GaussianMixture(1, covariance_type=family, random_state=0)
    built.weights_, built.means_, built.covariances_ = fitted.weights_, fitted.means_, fitted.covariances_
    for own in (fitted, built):
        np.testing.assert_allclose(own.sample(5000)[0].var(0), 9 * before, rtol=1e-6)
    assert built.score(IRIS) == pytest.approx(fitted.score(IRIS) - 4 * np.log(3) + 2 * 8 / 9)


@pytest.mark.parametrize("options", [{}, {"reg_covar": 1e-6}, {"reg_covar": 0.5}, {"tol": 1e-3}], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_warm_start_on_far_clusters_ends_at_once(dtype, options):
    x = np.random.default_rng(0).normal(size=(200, 3)) + np.repeat([[0], [50]], 100, 0)
    x[:, 2] = 0
    stepwise = GaussianMixture(2, max_iter=1, warm_start=True, random_state=0, **options)
    assert any(stepwise.fit(x.astype(dtype)).converged_ for _ in range(3))


@pytest.mark.parametrize("trainer", ["em", "swap"])
def test_a_large_ridge_is_in_the_result(trainer):
    fitted = GaussianMixture(2, reg_covar=0.5, trainer=trainer, random_state=0).fit(IRIS)
    theirs = mixture.GaussianMixture(2, reg_covar=0.5, tol=1e-9, random_state=0).fit(IRIS)
    assert fitted.converged_ and fitted.score(IRIS) == pytest.approx(theirs.score(IRIS), abs=2e-3)
