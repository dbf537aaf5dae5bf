"""Tables keep their names."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from reference import ALL_FAMILIES, clusters, random_model

import jaxgmm
from jaxgmm.sklearn import GaussianMixture

X = clusters()
NAMES = ("a", "b", "c")
KINDS = pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])


def table(kind, order="abc", x=X):
    return kind({name: x[:, "abcd".index(name) % 3] for name in order})


@KINDS
@pytest.mark.parametrize(
    "function",
    [
        *(jaxgmm.log_prob, jaxgmm.predict, jaxgmm.responsibilities, jaxgmm.component_log_probs),
        *(jaxgmm.score, jaxgmm.bic, jaxgmm.evaluate_population),
        lambda model, x: jaxgmm.adapt(model, x).means,
        lambda model, x: jaxgmm.score_many([model, model], [x]),
    ],
)
def test_columns_are_matched_by_name(function, kind):
    model = jaxgmm.fit(table(kind), 3).model
    assert model.columns == NAMES
    np.testing.assert_array_equal(function(model, table(kind, "bca")), function(model, X))
    with pytest.raises(ValueError, match=r"lacks 'c', and has unknown 'd'"):
        function(model, table(kind, "abd"))


@KINDS
def test_every_way_of_fitting_aligns_and_keeps_them(kind):
    whole, mixed = jaxgmm.fit(X, 3), [table(kind, "abc", X[:400]), table(kind, "cab", X[400:])]
    results = [
        jaxgmm.fit_stream(lambda: mixed, 3),
        jaxgmm.fit_many([table(kind), table(kind, "bac")], 3)[1],
        jaxgmm.select(table(kind), [3], "held-out", covariance="diag"),
        jaxgmm.fit(table(kind), 3, start=jaxgmm.fit(table(kind, "cba"), 3).model),
    ]
    for result in results:
        assert result.model.columns == NAMES
        np.testing.assert_allclose(result.model.means, whole.model.means, atol=0.01)
    assert jaxgmm.start(0, table(kind), 2).columns == jaxgmm.adapt(results[0].model, X).columns == NAMES
    assert GaussianMixture(2).fit(table(kind)).model_.columns == NAMES
    with pytest.raises(ValueError, match=r"chunk 1 .*'d'"):
        jaxgmm.fit_stream(lambda: [table(kind), table(kind, "abd")], 3)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_stack_puts_its_models_in_one_order(family):
    first, second = (
        random_model(family, seed).replace(columns=names) for seed, names in enumerate([NAMES, [*"cab"]])
    )
    rows = table(pd.DataFrame)
    np.testing.assert_allclose(
        jaxgmm.log_prob([first, second], rows)[1], jaxgmm.log_prob(second, rows), rtol=1e-5
    )
    assert jax.jit(lambda model: model)(second).columns == ("c", "a", "b")


def test_numbers_are_names_only_if_they_are_not_positions():
    assert jaxgmm.fit(pd.DataFrame(X), 1).model.columns is None
    years = pd.DataFrame(X, columns=[2024, 2025, 2026])
    model = jaxgmm.fit(years, 2).model
    for same in (years[[2026, 2024, 2025]], pd.DataFrame(X)):
        np.testing.assert_array_equal(jaxgmm.log_prob(model, same), jaxgmm.log_prob(model, X))


def test_a_repeated_name_is_matched_only_in_its_place():
    model = jaxgmm.fit(rows := pd.DataFrame(X, columns=[*"aab"]), 1).model
    assert jaxgmm.log_prob(model, rows).shape == (900,)
    with pytest.raises(ValueError, match="several columns are called 'a'"):
        jaxgmm.log_prob(model, rows.set_axis([*"aba"], axis=1))


@pytest.mark.parametrize(
    "fit", [lambda x: jaxgmm.fit(x, 2), GaussianMixture(2).fit], ids=["fit", "estimator"]
)
def test_a_bad_value_is_named(fit):
    values = [1, 2, None, 4]
    for bad in (
        pd.DataFrame({"a": [1.0, 2, 3, 5], "b": pd.array(values, "Int64")}),
        pd.DataFrame({"a": [1.0, 2, 3, 5], "b": [1, 2, pd.NA, 4]}),
        pd.DataFrame({"a": [1.0, 2, 3, 5], "b": [1, 2, "n/a", 4]}),
        pl.DataFrame({"a": [1.0, 2, 3, 5], "b": values}),
    ):
        with pytest.raises(ValueError, match="row 2, column 'b'"):
            fit(bad)
    with pytest.raises(ValueError, match=r"row 2 \(labelled 'y'\), column 'b'"):
        fit(pd.DataFrame({"b": values}, index=[*"wxyz"]))


@pytest.mark.parametrize("pair", [tuple, list])
def test_labels_are_not_taken_for_weights(pair):
    chunks = [pair([X, np.arange(900) % 3])]
    with pytest.raises(ValueError, match=r"weighted=True.*rows alone"):
        jaxgmm.fit_stream(lambda: chunks, 3)
    expected = jaxgmm.fit(X, 3, weights=chunks[0][1]).log_likelihood
    assert jaxgmm.fit_stream(lambda: chunks, 3, weighted=True).log_likelihood == pytest.approx(
        expected, abs=1e-5
    )


def test_names_are_saved(tmp_path):
    names = ("größe", "=1+1", 'a,"b"')
    jaxgmm.save(tmp_path / "model", random_model("full").replace(columns=names))
    assert jaxgmm.load(tmp_path / "model").columns == names
