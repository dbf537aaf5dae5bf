"""A fit returns what its trainer made."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import clusters
from sklearn.datasets import load_iris

import jaxgmm
from jaxgmm.sklearn import GaussianMixture
from jaxgmm.testing import check_trainer

IRIS = load_iris().data


@dataclass(frozen=True)
class Shrunk(jaxgmm.Trainer):
    eager: bool = True
    accelerate: bool = False

    def update(self, key, stats):
        model, counts = jaxgmm.m_step(stats), stats.counts[:, None]
        return model.replace(variances=(counts * model.variances + 20) / (counts + 20))


@dataclass(frozen=True)
class Posterior(Shrunk):
    eager: bool = True

    def objective(self, state, stats):
        variances = stats.model.variances
        prior = -10 * (stats.model.xp.log(variances) + 1 / variances).sum((1, 2))
        return stats.log_likelihood + prior / stats.total_weight


def assert_fixed_point(result, weights=None):
    again = Shrunk().update(None, jaxgmm.e_step(result.model, IRIS, weights))
    assert result.converged and result.log_likelihood < result.start_log_likelihood - 0.1
    np.testing.assert_allclose(again.variances, result.model.variances, rtol=1e-3)
    np.testing.assert_allclose(again.means, result.model.means, atol=2e-3)
    assert result.log_likelihood == pytest.approx(
        float(jaxgmm.evaluate_population(result.model, IRIS)), abs=1e-5
    )


@pytest.mark.parametrize(
    "trainer",
    [Shrunk(), Shrunk(eager=False), Shrunk(accelerate=True), Posterior(), Posterior(accelerate=True)],
    ids=str,
)
def test_a_prior_reaches_its_own_fixed_point(trainer):
    assert_fixed_point(jaxgmm.fit(IRIS, 3, trainer=trainer))


def test_so_it_does_with_weights_restarts_and_streams():
    weights = np.full(150, 4)
    assert_fixed_point(jaxgmm.fit(IRIS, 3, trainer=Shrunk(), weights=weights), weights)
    assert_fixed_point(jaxgmm.fit(IRIS, 3, trainer=Posterior(), restarts=3))
    assert_fixed_point(jaxgmm.fit_stream(lambda: np.split(IRIS, 3), 3, trainer=Shrunk()))


@dataclass(frozen=True)
class Counting(jaxgmm.Trainer):
    eager = True

    def update(self, key, stats):
        return stats.model.replace(means=0 * stats.model.means + stats.counts.sum())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("weight", [4, 0.01])
def test_statistics_are_in_the_caller_s_weights(weight, compiled):
    result = jaxgmm.fit(
        IRIS, 1, trainer=Counting(), weights=np.full(150, weight), max_steps=1, compiled=compiled
    )
    np.testing.assert_allclose(result.model.means, 150 * weight, rtol=1e-5)


def test_a_prior_keeps_the_contract():
    check_trainer(Shrunk())


@dataclass(frozen=True)
class Annealing(jaxgmm.Trainer):
    """Responsibilities are taken at a temperature, which takes 95 steps to fall."""

    def init(self, key, starts):
        return starts, 0.05

    def models(self, state):
        return state[0]

    def unfinished(self, state):
        return state[1] < 1

    def measure(self, state, x, weights):
        shares = jax.nn.softmax(state[1] * jaxgmm.component_log_probs(state[0][0], x)) * weights[:, None]
        return shares.sum(0), shares.T @ x, shares.T @ x**2

    def step(self, key, state, stats, measured):
        counts, first, second = measured
        means = first / counts[:, None] + 1e-3 * (1 - state[1]) * jnp.arange(len(counts))[:, None]
        model = jaxgmm.GMM(counts / counts.sum(), means, second / counts[:, None] - means**2)
        return model[None], jnp.minimum(1, state[1] + 0.01)


def test_annealing_runs_to_its_end():
    result = jaxgmm.fit(IRIS, 2, trainer=Annealing())
    assert result.converged and result.steps > 95
    assert result.log_likelihood == pytest.approx(jaxgmm.fit(IRIS, 2).log_likelihood, abs=1e-3)


@pytest.mark.parametrize("optimiser", ["fromage", optax.lars])
def test_optimisers_that_follow_the_parameters_size_make_progress(optimiser):
    x = clusters()
    trainer = jaxgmm.trainer("gradient", optimiser=optimiser, batch_rows=None)
    result = jaxgmm.fit(x, 3, trainer=trainer, start=jaxgmm.start(0, x + 0.5, 3))
    assert result.log_likelihood > result.start_log_likelihood + 0.03


def test_an_optimiser_that_cannot_serve_is_named():
    with pytest.raises(ValueError, match="polyak_sgd"):
        jaxgmm.trainer("gradient", optimiser=optax.polyak_sgd)
    x, trainer = clusters(), jaxgmm.trainer("gradient", optimiser="sgd", learning_rate=1e-9)
    with pytest.warns(RuntimeWarning, match="sgd.* did not improve"):
        assert not jaxgmm.fit(x, 3, trainer=trainer, start=jaxgmm.start(0, x + 0.5, 3)).converged


@dataclass(frozen=True)
class Creeping(jaxgmm.Trainer):
    eager = True

    def update(self, key, stats):
        return jax.tree.map(lambda old, new: old + 0.001 * (new - old), stats.model, jaxgmm.m_step(stats))


def test_short_steps_have_not_settled():
    assert not jaxgmm.fit(IRIS, 3, Creeping(), "full", max_steps=100).converged


@dataclass(frozen=True)
class Clocked(jaxgmm.Trainer):
    """EM, with a float in its state that grows for ever."""

    eager = True

    def init(self, key, starts):
        return starts, np.float32(0)

    def models(self, state):
        return state[0]

    def step(self, key, state, stats, measured):
        return jaxgmm.m_step(stats), state[1] + 0.5


@pytest.mark.parametrize("compiled", [False, True])
def test_a_float_in_the_state_does_not_keep_a_fit_running(compiled):
    result = jaxgmm.fit(IRIS, 3, Clocked(), compiled=compiled)
    assert result.converged and result.steps < 200
    assert result.log_likelihood == pytest.approx(jaxgmm.fit(IRIS, 3).log_likelihood, abs=1e-4)


def test_a_ridge_keeps_the_best_model_of_a_trainer_that_may_fall():
    options = {"covariance_type": "diag", "reg_covar": 1e-9, "random_state": 0}
    fitted = GaussianMixture(4, trainer="common-axes", **options).fit(IRIS)
    assert max(fitted.lower_bounds_) > fitted.lower_bounds_[-1] + 1e-4
    assert fitted.score(IRIS) == pytest.approx(max(fitted.lower_bounds_), abs=1e-5)


def test_run_refuses_missing_cells_where_fit_does():
    start = jaxgmm.start(0, IRIS, 2)
    with pytest.raises(ValueError, match="Annealing measures the rows itself"):
        jaxgmm.fit(IRIS, 2, Annealing(), missing=True)
    with pytest.raises(ValueError, match="Annealing measures the rows itself"):
        jaxgmm.run(0, Annealing(), start, IRIS, missing=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_result_says_why_the_fit_ended(compiled):
    class Failing(jaxgmm.Trainer):
        eager = True

        def update(self, key, stats):
            return stats.model.replace(means=stats.model.means * np.float32(np.nan))

    x = clusters()
    assert jaxgmm.fit(x, 3, compiled=compiled).termination is jaxgmm.Termination.CONVERGED
    assert jaxgmm.fit(x, 3, max_steps=1, compiled=compiled).termination is jaxgmm.Termination.MAX_STEPS
    with pytest.warns(RuntimeWarning, match="non-finite"):
        failed = jaxgmm.fit(x, 3, Failing(), compiled=compiled)
    assert failed.termination is jaxgmm.Termination.NOT_FINITE and not failed.converged
