"""Hundreds of columns, and hundreds of components."""

import jax
import numpy as np
import pytest
import reference
from reference import clusters, random_model
from scipy.special import softmax
from sklearn.metrics import adjusted_rand_score

import jaxgmm
from jaxgmm.data.levels import LevelCounter
from jaxgmm.runtime.devices import Devices


def wide_clusters(rows, columns, k, seed=0):
    random = np.random.default_rng(seed)
    labels = random.integers(k, size=rows)
    return np.float32(random.normal(size=(k, columns))[labels] + random.normal(size=(rows, columns))), labels


@pytest.mark.parametrize("key", range(3))
def test_a_thinned_sample_still_finds_every_cluster(key):
    x, labels = wide_clusters(4000, 600, 12)
    x[:10], labels[:10] = x[:10] - x[:10].mean(0) + 3, 12
    result = jaxgmm.fit(x, 13, key=key)
    assert adjusted_rand_score(labels, jaxgmm.predict(result.model, x)) == 1


def test_a_flag_that_the_sample_lacks_keeps_its_floor():
    x, _ = wide_clusters(3000, 600, 2)
    x[:, 0] = np.arange(3000) == 2999
    assert jaxgmm.fit(x, 2).floor[0] == pytest.approx(x[:, 0].var(), rel=0.01)


def test_levels_are_counted_whatever_the_chunks():
    random = np.random.default_rng(0)
    x = np.column_stack([random.integers(256, size=9000), random.normal(size=9000), np.arange(9000) // 30])
    x[::7, 0] = np.nan
    for chunks in (1, 37):
        counter = LevelCounter(3)
        for rows in np.array_split(x, chunks):
            counter.add(rows, x.dtype)
        levels = counter.levels(Devices())
        assert levels.discrete.tolist() == [True, False, False]
        np.testing.assert_array_equal(levels.values[0], np.arange(256))
        np.testing.assert_array_equal(levels.counts[0], np.bincount(np.int64(x[~np.isnan(x[:, 0]), 0])))


@pytest.mark.parametrize("weighted", [False, True])
def test_singular_covariances_have_the_closed_form_that_the_loop_would_reach(weighted):
    x, labels = wide_clusters(90, 60, 3)
    x, weights = np.float64(x), np.arange(90) % 3 if weighted else None
    with jax.enable_x64(True):
        closed = jaxgmm.fit(x, 3, covariance="full", weights=weights, start=labels)
        looped = jaxgmm.fit(x, 3, covariance="full", weights=weights, start=labels, max_steps=3, tolerance=0)
        np.testing.assert_allclose(*map(reference.covariances, (closed.model, looped.model)), atol=1e-6)
    assert closed.steps == 1 and closed.converged and closed.regularised.all()
    assert closed.log_likelihood == pytest.approx(looped.log_likelihood)
    assert adjusted_rand_score(labels, jaxgmm.predict(jaxgmm.fit(x, 3, covariance="full").model, x)) == 1


def test_truncated_steps_report_the_exact_likelihood():
    x = clusters(rows=4096, columns=16, k=200, spread=1, dtype=np.float64)
    with jax.enable_x64(True):
        start = jaxgmm.start(0, x, 128)
        truncated, exact = (jaxgmm.fit(x, 128, start=start, max_steps=5, tolerance=t) for t in (None, 1e-9))
    assert truncated.log_likelihood == pytest.approx(reference.log_prob(truncated.model, x).mean(), abs=1e-10)
    assert truncated.log_likelihood == pytest.approx(exact.log_likelihood, abs=1e-4)


def test_temperature_softens_responsibilities():
    model, x = random_model("full"), clusters(rows=20)
    expected = softmax(reference.log_joint(model, x) / 7, axis=1)
    np.testing.assert_allclose(jaxgmm.responsibilities(model, x, temperature=7), expected, atol=1e-5)
    padded = jaxgmm.stack([model, random_model("full", k=4)])[0]

    def first(temperature):
        return jaxgmm.responsibilities(padded, x, temperature)[0, 0]

    value, slope = jax.jit(jax.value_and_grad(first))(7.0)
    assert value == pytest.approx(expected[0, 0], abs=1e-5)
    assert float(slope) == pytest.approx(float(first(7.1) - first(6.9)) / 0.2, rel=0.01)
    for bad in (0, -1, np.nan, [1, 2], "hot"):
        with pytest.raises(ValueError, match="temperature"):
            jaxgmm.responsibilities(model, x, bad)


def test_a_summary_is_a_screenful_at_any_width():
    x = np.random.default_rng(0).normal(size=(200, 500))
    x[:100, 321] += 20
    result = jaxgmm.fit(x, 2, start=np.arange(200) < 100)
    for text in (result.summary(), result.model.summary(), repr(result)):
        assert len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 100
        assert "column 321" in text and "Of 500 columns" in text
    assert "column 7" in result.summary([7]) and "column 321" not in result.model.summary([7])


@pytest.mark.parametrize("options", [{}, {"covariance": "low-rank", "rank": 2}])
def test_faint_clusters_get_the_whole_sample_in_a_stream_too(options):
    random = np.random.default_rng(0)
    labels = random.integers(16, size=3000)
    x = np.float32(0.24 * random.normal(size=(16, 600))[labels] + random.normal(size=(3000, 600)))
    found = jaxgmm.predict(jaxgmm.fit(x, 16, **options).model, x)
    streamed = jaxgmm.predict(jaxgmm.fit_stream(lambda: np.split(x, 3), 16, **options).model, x)
    assert adjusted_rand_score(labels, found) > 0.9 and adjusted_rand_score(found, streamed) > 0.999


def test_clusters_in_subspaces_are_left_to_the_loop():
    random, labels = np.random.default_rng(0), np.arange(100) % 2
    directions = random.normal(size=(2, 3, 64))
    x = np.einsum("nr,nrd->nd", random.normal(size=(100, 3)), directions[labels])
    assert jaxgmm.fit(x, 2, covariance="full").steps > 1


def test_the_closed_form_keeps_float64_weights_and_lifted_floors():
    x = np.float64(wide_clusters(90, 48, 3)[0])
    offsets = 1.7e9 * np.eye(48)[0]
    plain, shifted = (jaxgmm.fit(rows, 3, covariance="full") for rows in (x, x + offsets))
    assert shifted.steps == 1 and shifted.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-2)

    flags = np.float32(x > 0)
    closed, looped = (
        jaxgmm.fit(flags, 3, covariance="full", restarts=r, start=jaxgmm.predict(plain.model, x))
        for r in (1, 2)
    )
    assert closed.steps == 1 and closed.log_likelihood == pytest.approx(looped.log_likelihood, abs=0.02)
    assert not jaxgmm.fit(flags, 3, covariance="full", weights=np.full(90, 100)).regularised.any()
