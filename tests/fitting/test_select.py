"""Choosing among families; summaries; starts from labels; fits by key."""

import pickle
from dataclasses import dataclass

import jax
import numpy as np
import pandas as pd
import pytest
import reference
from reference import CODES, clusters
from sklearn.datasets import load_iris

import jaxgmm

IRIS = load_iris(as_frame=True)
AWKWARD = "<b>$a$</b>\n&"


@pytest.fixture(scope="module")
def chosen():
    return jaxgmm.select(IRIS.data, range(1, 4), covariance="all")


def test_it_chooses_as_mclust_does_and_the_winner_is_a_plain_fit(chosen):
    assert (chosen.covariance, chosen.components) == ("VEV", 2)
    assert list(chosen.scores) == list(chosen.candidates) == [(code, k) for code in CODES for k in (1, 2, 3)]
    assert chosen.scores["VEV", 2] == pytest.approx(561.73, abs=0.01) == chosen.bic
    np.testing.assert_array_equal(chosen.history, jaxgmm.fit(IRIS.data, 2, covariance="VEV").history)


def test_icl_charges_for_overlap():
    x = clusters(rows=300, spread=1)
    chosen = jaxgmm.select(x, [2], "icl", covariance=["EEI", "full"])
    for key, fit in chosen.candidates.items():
        charge = -2 * np.log(reference.responsibilities(fit.model, x).max(1)).sum()
        assert charge > 10 and chosen.scores[key] == pytest.approx(fit.bic + charge, abs=0.01)


def test_one_column_s_families_share_their_fits():
    x = IRIS.data.iloc[:, 2]
    chosen = jaxgmm.select(x, [2], covariance="all")
    for (code, _), fit in chosen.candidates.items():
        assert fit.model.family.code == code
        assert jaxgmm.bic(fit.model, x) == pytest.approx(jaxgmm.fit(x, 2, covariance=code).bic, abs=0.1)
    assert chosen.covariance == "VII"


def test_of_families_that_are_one_model_the_first_wins():
    chosen = jaxgmm.select(clusters(k=1), [1], covariance="all")
    assert chosen.covariance == "EEE" and len(set(chosen.scores.values())) == 3


def test_failures_are_shown_and_the_rest_go_on():
    @dataclass(frozen=True)
    class Fussy(jaxgmm.Trainer):
        eager, families = True, ("diag", "tied")

        def update(self, key, stats):
            return jaxgmm.m_step(stats)

        def objective(self, state, stats):
            return stats.log_likelihood * (np.nan if state.covariance == "tied" else 1)

    chosen = jaxgmm.select(clusters(rows=20), [1, 30], covariance=["diag", "tied", "full"], trainer=Fussy())
    assert list(chosen.candidates) == [("diag", 1)] and np.isnan(chosen.scores["tied", 1])
    for key, reason in ((("diag", 30), "too few"), (("tied", 1), "no finite"), (("full", 1), "cannot fit")):
        assert reason in chosen.failures[key] and reason in chosen.summary()
    assert "5 candidates could not be fitted" in repr(chosen)
    with pytest.raises(ValueError, match="too few for 30"):
        jaxgmm.select(clusters(rows=20), [30, 40], covariance="all")
    with pytest.raises(ValueError, match="none twice"):
        jaxgmm.select(clusters(), [1], covariance=["VVV", "full"])


def test_the_summary_gives_deviations_in_the_data_s_columns(chosen):
    text = chosen.summary()
    assert text == repr(chosen) == repr(text) == repr(pickle.loads(pickle.dumps(chosen)))
    for part in ("VEV", "-215.73", "561.73", "26 parameters", " 50.0", *IRIS.data.columns):
        assert part in text
    deviations = np.sqrt(np.diagonal(reference.covariances(chosen.model), 0, 1, 2))
    for mean, deviation in zip(np.ravel(chosen.model.means), deviations.ravel(), strict=True):
        assert f"{mean:.3f} ± {deviation:.3f}" in text and f"{mean:.3f} ± {deviation:.3f}" in repr(
            chosen.model
        )


def test_names_stay_text_and_any_model_has_a_repr():
    result = jaxgmm.fit(pd.DataFrame(clusters(columns=14), columns=[AWKWARD, *"abcdefghijklm"]), 2)
    for shown in (result, result.model, result.summary()):
        assert "<b>" not in shown._repr_html_() and "&lt;b&gt;$a$&lt;/b&gt;\\n&amp;" in shown._repr_html_()
    assert "Only the first 12" in repr(result) and "Only the first" not in result.summary()
    assert max(map(len, result.summary().splitlines())) <= 100
    assert "undefined" in repr(jaxgmm.fit(clusters(), 1, weights=np.full(900, 1 / 900)))
    assert "(2, 2, 14)" in repr(jaxgmm.stack([result.model] * 2))
    assert "FitResult(" in repr(jax.tree.map(lambda _: object(), result))
    seen = []
    jax.eval_shape(lambda result: seen.append(repr(result) + repr(result.model)), result)
    assert "GMM(weights=(2,)" in seen[0]


def test_a_start_from_labels():
    names = pd.Series(["c", "a", "b"])[IRIS.target]
    begun = jaxgmm.fit(IRIS.data, 3, covariance="VEV", start=names, max_steps=0).model
    np.testing.assert_allclose(begun.means, IRIS.data.groupby(names.to_numpy()).mean(), rtol=1e-5)
    result = jaxgmm.fit(IRIS.data, 3, covariance="full", start=IRIS.target.tolist(), restarts=2)
    assert np.mean(jaxgmm.predict(result.model, IRIS.data) == IRIS.target.to_numpy()) > 0.96
    for labels, message in (
        (IRIS.target % 2, "2 different labels, but 3"),
        (IRIS.target[1:], "each of the 150 rows"),
        (IRIS.target.where(IRIS.target.index != 7), "no label for row 7"),
        (np.zeros((3, 4)), "a label for each row"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxgmm.fit(IRIS.data, 3, start=labels)
    with pytest.raises(ValueError, match="no rows with weight"):
        jaxgmm.fit(IRIS.data, 3, start=IRIS.target, weights=IRIS.target)
    with pytest.raises(ValueError, match="in memory"):
        jaxgmm.fit_stream(lambda: [IRIS.data], 3, start=IRIS.target)


def test_fit_many_by_key():
    table = IRIS.data.assign(species=IRIS.target_names[IRIS.target], count=1 + IRIS.data.index % 3)
    groups, columns = table.groupby("species"), list(IRIS.data)
    fits = jaxgmm.fit_many(groups[columns], 1, weights=groups["count"])
    for name, group in groups:
        means = np.average(group[columns], 0, group["count"])
        np.testing.assert_allclose(fits[name].model.means[0], means, rtol=1e-5)
    pairs = jaxgmm.fit_many(table.groupby(["species", "count"]), 1)
    assert len(pairs) == 9 and pairs["setosa", 2].model.columns == tuple(columns)
    assert list(jaxgmm.fit_many(groups[columns[0]], 1)) == list(IRIS.target_names)
    with pytest.raises(ValueError, match="member 'b' has 1 rows"):
        jaxgmm.fit_many({"a": IRIS.data, "b": IRIS.data[:1]}, 2)
    with pytest.raises(ValueError, match="no entry for member 'a'"):
        jaxgmm.fit_many({"a": IRIS.data}, 2, weights={})


@pytest.mark.parametrize("criterion", ["bic", "held-out"])
def test_the_best_family_of_each_size_is_fitted_in_full(criterion):
    x = np.random.default_rng(0).gamma(2.0, size=(300, 3))
    found = jaxgmm.select(x, [2, 3, 6], criterion)
    for k, candidate in found.candidates.items():
        alone = jaxgmm.select(x, [k], criterion, covariance=candidate.model.covariance)
        assert found.scores[k] == pytest.approx(alone.scores[k], rel=1e-6)
