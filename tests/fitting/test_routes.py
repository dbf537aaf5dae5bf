"""The eager and the compiled route."""

import multiprocessing
import os
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jaxgmm_plugins.em import EM
from reference import ALL_FAMILIES, FAMILIES, clusters, random_model

import jaxgmm
from jaxgmm.runtime import compilation, native, routes
from jaxgmm.sklearn import GaussianMixture

SEARCHES = {"genetic": {"population": 3, "founder_steps": 2, "offspring_steps": 2}, "swap": {"steps": 3}}


def assert_same_fit(found, expected, tolerance):
    steps = min(found.steps, expected.steps)  # rounding may decide when a fit has arrived
    np.testing.assert_allclose(found.history[:steps], expected.history[:steps], atol=tolerance)
    np.testing.assert_allclose(found.model.means, expected.model.means, atol=100 * tolerance)
    np.testing.assert_allclose(
        *(reference.covariances(fit.model) for fit in (found, expected)), atol=100 * tolerance
    )


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *(("em", family) for family in ALL_FAMILIES),
        *(("swap", family) for family in FAMILIES),
        *(
            (name, family)
            for name in ("common-axes", "semi-tied", "genetic")
            for family in ("diag", "common-axes")
        ),
    ],
)
def test_trainers_and_families_agree_across_routes(name, family):
    trainer = jaxgmm.trainer(name, **SEARCHES.get(name, {}))
    for seed in range(4):
        x, weights = clusters(seed, rows=150 + 30 * seed, dtype=float), np.arange(150 + 30 * seed) % 3
        starts = jaxgmm.stack(
            [random_model(family, seed + 10 * member) for member in range(trainer.num_starts)]
        )
        options = {"trainer": trainer, "start": starts, "weights": weights, "max_steps": 9, "key": seed}
        with jax.enable_x64(True):
            assert_same_fit(*(jaxgmm.fit(x, 3, compiled=route, **options) for route in (False, True)), 1e-6)


@pytest.mark.parametrize(
    ("start", "family"), [("lbg", "diag"), *(("k-means++", family) for family in FAMILIES)]
)
def test_whole_fits_agree_across_routes(start, family):
    for seed in range(6):
        x = clusters(seed, rows=300 + 100 * seed, k=4).round(seed % 3)
        options = {"start": start, "covariance": family, "max_steps": 6, "key": seed}
        assert_same_fit(*(jaxgmm.fit(x, 3, compiled=route, **options) for route in (False, True)), 2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_eager_route_without_the_kernel(family, monkeypatch):
    x, options = clusters(rows=30_000, k=5), {"covariance": family, "max_steps": 5}
    expected = jaxgmm.fit(x, 8, **options)
    monkeypatch.setattr(native, "_module", lambda: None)
    assert_same_fit(jaxgmm.fit(x, 8, compiled=False, **options), expected, 2e-4)


@pytest.mark.parametrize("family", ["diag", "semi-tied", "full"])
def test_questions_to_a_model_agree_across_routes(family, monkeypatch):
    model, x = random_model(family, k=7), clusters(rows=301)

    def answers():
        per_row = jaxgmm.log_prob, jaxgmm.responsibilities, jaxgmm.predict, jaxgmm.component_log_probs
        models = [model, jaxgmm.adapt(model, x)]
        scores = [
            jaxgmm.score_many(models, [x, x[:9]], name, model) for name in ("likelihood", "vote", "ratio")
        ]
        return [*(ask(model, x) for ask in per_row), *scores, *jaxgmm.sample(3, model, 99, labels=True)]

    eager = answers()
    monkeypatch.setattr(routes, "COMPILING_A_PASS", 0)
    for found, expected in zip(answers(), eager, strict=True):
        assert isinstance(found, jax.Array) and found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_draws_are_the_same_on_both_routes_and_well_spread():
    def draws(key):
        first, second = jaxgmm.backend.split(key)
        return jaxgmm.backend.uniform(first, (100_000,)), jaxgmm.backend.normal(second, (50_000, 2))

    eager = draws(np.uint32([0, 7]))
    for found, expected in zip(jax.jit(draws)(jax.random.key(7)), eager, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert eager[0].min() > 0 and eager[0].max() < 1
    np.testing.assert_allclose(np.histogram(eager[0], 10)[0], 10_000, rtol=0.04)
    np.testing.assert_allclose(np.cov(eager[1].T), np.eye(2), atol=0.02)
    assert np.mean(eager[1] ** 4) == pytest.approx(3, abs=0.1)


def test_hundreds_of_small_shapes_compile_nothing(compilations):
    for shape in range(200):
        x, k = clusters(shape, rows=40 + shape, columns=1 + shape % 10), 1 + shape % 5
        model = jaxgmm.fit(x, k, covariance=FAMILIES[shape % 4], max_steps=3, key=shape).model
        assert jaxgmm.predict(model, x).shape == (len(x),) and len(jaxgmm.sample(0, model, shape)) == shape
        assert np.isfinite(jaxgmm.covariances(jaxgmm.adapt(model, x))).all()
    for trainer in ("common-axes", "semi-tied", "genetic", "swap"):
        jaxgmm.fit(x, 2, trainer, max_steps=30)
    jaxgmm.select(x, [1, 2], "held-out", restarts=2), jaxgmm.fit_many([x, x[:99]], 2), jaxgmm.start(0, x, 2)
    jaxgmm.fit_stream(lambda: [x, x], 2), jaxgmm.score([model] * 5, x, "cohort", model), jaxgmm.bic(model, x)
    fitted = GaussianMixture(2, reg_covar=1e-3).fit(x)
    fitted.sample(7), fitted.predict_proba(x), fitted.bic(x)
    assert compilations == []


def test_a_large_job_is_compiled(compilations):
    results = jaxgmm.fit_many([clusters(seed, rows=60, columns=2) for seed in range(300)], 2)
    assert 0 < len(compilations) < 8 and all(result.converged for result in results)


@dataclass(frozen=True)
class WrittenForJax(EM):
    def update(self, key, stats):
        model = jaxgmm.m_step(stats)
        return model.replace(means=model.means.at[0].add(0 * jax.random.normal(key, (), jnp.float32)))


def test_a_trainer_that_promises_nothing_is_compiled():
    x = clusters()
    assert_same_fit(
        *(jaxgmm.fit(x, 3, own, max_steps=3, tolerance=0) for own in (WrittenForJax(), "em")), 1e-4
    )
    with pytest.raises(ValueError, match="WrittenForJax does not set eager"):
        jaxgmm.fit(x, 3, WrittenForJax(), compiled=False)


def test_old_programs_are_freed(monkeypatch):
    monkeypatch.setattr(compilation, "MOST_PROGRAMS", 3)
    monkeypatch.setattr(compilation, "_programs", type(compilation._programs)())
    double, client = compilation.compiled()(lambda x: 2 * x), jax.devices("cpu")[0].client
    before = len(client.live_executables())
    assert [len(double(np.ones(size, np.float32))) for size in range(12)] == list(range(12))
    assert len(client.live_executables()) <= before + 3


def in_a_worker(answers, stats):
    x = clusters()
    assert jaxgmm.evaluate_population(stats.model[1], x) == pytest.approx(stats.log_likelihood[1])
    model = jaxgmm.fit(x, 3).model
    answers.put(
        (np.bincount(jaxgmm.predict(model, np.tile(x, (400, 1)))).sum(), len(jaxgmm.sample(0, model, 5)))
    )
    answers.put(len(jaxgmm.fit_many([x[:50]] * 3, 2) + GaussianMixture(2).fit(x).predict(x).tolist()))
    try:
        jaxgmm.fit(x, 3, "gradient")
    except RuntimeError as error:
        answers.put(str(error))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_nothing_hangs_in_a_forked_worker():
    jax.block_until_ready(jnp.ones(3) + 1)
    with jax.default_device(jax.devices("cpu")[0]):
        stats = jaxgmm.e_step(jaxgmm.stack([random_model("diag")] * 2), clusters())
    context = multiprocessing.get_context("fork")
    worker = context.Process(target=in_a_worker, args=(answers := context.Queue(), stats))
    worker.start()
    try:
        found = [answers.get(timeout=60) for _ in range(3)]
    finally:
        worker.kill()
    assert found[:2] == [(360_000, 5), 903] and "spawn" in found[2]


def scoring_in_a_worker(answers, model):
    try:
        jaxgmm.log_prob(model, clusters())
    except RuntimeError as error:
        answers.put(str(error))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_refuses_a_model_on_an_accelerator():
    if jax.default_backend() == "cpu":
        pytest.skip("there is no accelerator")
    context, model = multiprocessing.get_context("fork"), jax.device_put(random_model("diag"))
    worker = context.Process(target=scoring_in_a_worker, args=(answers := context.Queue(), model))
    worker.start()
    try:
        assert "spawn" in answers.get(timeout=20)
    finally:
        worker.kill()
