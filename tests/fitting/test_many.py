import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
import reference
from reference import clusters, random_model

import jaxgmm
from jaxgmm.fitting import many


@pytest.mark.parametrize("width", [1, 3], ids=["one by one", "side by side"])
def test_fit_many_gives_what_fit_gives(width, monkeypatch):
    monkeypatch.setattr(many, "batch_width", lambda job: width)
    arrays = [clusters(seed, rows=rows) for seed, rows in enumerate([900, 300, 100, 1000, 650])]
    weights = [None, np.arange(300) % 3, None, None, None]
    heard = []
    results = jaxgmm.fit_many(arrays, 3, weights=weights, key=2, compiled=True, progress=heard.append)
    assert len(heard) == 5
    for x, own, result in zip(arrays, weights, results, strict=True):
        assert result.log_likelihood == pytest.approx(
            jaxgmm.fit(x, 3, weights=own, key=2).log_likelihood, abs=1e-4
        )
        assert result.converged and len(result.history) == result.steps
    assert jaxgmm.fit_many([], 3) == []


def test_one_long_member_among_a_thousand(compilations):
    arrays = [clusters(seed, rows=30 + seed % 20) for seed in range(1000)]
    arrays[500] = clusters(rows=40_000)
    results = jaxgmm.fit_many(arrays, 3, max_steps=5)
    assert len(compilations) <= 8 and all(np.isfinite(result.log_likelihood) for result in results)
    tracemalloc.start()
    jaxgmm.fit_many(arrays[400:600], 3, max_steps=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.2 * 200 * arrays[500].nbytes  # padding all to the longest would take five times this
    for bad, message in [
        (arrays[0][:2], "2 rows"),
        (np.nan * arrays[0], "NaN"),
        (arrays[0][:, :2], "2 columns"),
    ]:
        with pytest.raises(ValueError, match=f"member 731 .*{message}"):
            jaxgmm.fit_many([*arrays[:731], bad, *arrays[731:]], 3)


def test_a_thousand_lengths_cost_a_handful_of_compilations(compilations):
    models, x = jaxgmm.stack([random_model("diag", seed) for seed in range(2)]), clusters(rows=3000)
    first = jax.device_get(models)[0]
    for rows in range(1, 3000, 3):
        assert jaxgmm.log_prob(first, x[:rows]).shape == (rows,)
        assert jaxgmm.score(models, x[:rows]).shape == (2,)
    assert len(compilations) <= 6


def test_scorers_by_a_second_route():
    models = [random_model(family, seed) for seed, family in enumerate(["diag", "common-axes", "diag"])]
    clips = [clusters(seed, rows=rows) for seed, rows in enumerate([5, 300, 256])]
    densities = [np.array([reference.log_prob(model, clip) for model in models]) for clip in clips]
    np.testing.assert_allclose(jaxgmm.score_many(models, clips), [d.mean(1) for d in densities], rtol=1e-5)
    votes = [np.bincount(d.argmax(0), minlength=3) / d.shape[1] for d in densities]
    np.testing.assert_allclose(jaxgmm.score_many(models, clips, "vote"), votes, atol=1e-6)
    np.testing.assert_allclose(jaxgmm.score([models[0]] * 2, clips[0], "vote"), 0.5)


@pytest.mark.parametrize(
    "function",
    [
        jaxgmm.log_prob,
        jaxgmm.predict,
        jaxgmm.responsibilities,
        jaxgmm.score,
        jaxgmm.bic,
        jaxgmm.evaluate_population,
    ],
)
def test_scoring_checks_its_input(function):
    model, x = random_model("diag"), clusters()
    np.testing.assert_array_equal(function(model, pd.DataFrame(x)), function(model, x))
    with pytest.raises(ValueError, match="2 columns, but 3"):
        function(model, x[:, :2])
    if function in (jaxgmm.log_prob, jaxgmm.predict, jaxgmm.responsibilities):
        np.testing.assert_array_equal(function(model, x[0]), function(model, x[:1])[0])
    else:
        with pytest.raises(ValueError, match=r"x\[None\]"):
            function(model, x[0])
    x[8, 0] = np.nan
    with pytest.raises(ValueError, match="NaN in row 8"):
        function(model, x)


def test_score_many_names_a_bad_member():
    models, x = [random_model("diag")], clusters()
    with pytest.raises(ValueError, match="member 1 has no rows"):
        jaxgmm.score_many(models, [x, x[:0]])
    with pytest.raises(ValueError, match="list of arrays"):
        jaxgmm.score_many(models, x)


@pytest.mark.parametrize("criterion", ["bic", "aic", "held-out"])
def test_select(criterion):
    x = np.asarray(jaxgmm.sample(0, jaxgmm.GMM(np.ones(3) / 3, 8 * np.eye(3), np.ones((3, 3))), 900))
    chosen = jaxgmm.select(x, [3, 2], criterion)
    assert chosen.components == chosen.model.num_components == 3 and list(chosen.scores) == [2, 3]
    assert chosen.log_likelihood == pytest.approx(reference.log_prob(chosen.model, x).mean(), abs=1e-5)
    if criterion != "held-out":
        assert chosen.scores[2] == pytest.approx(getattr(jaxgmm, criterion)(chosen.candidates[2].model, x))
    with pytest.raises(ValueError, match="range"):
        jaxgmm.select(x, 5, criterion)
