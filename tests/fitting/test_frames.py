"""Tables of pandas, Polars and Arrow, as people really hold them."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from reference import clusters

import jaxgmm
from jaxgmm.sklearn import GaussianMixture, GaussianMixtureClassifier

pl = pytest.importorskip("polars")

X = clusters(rows=200, dtype=np.float64)
COLUMNS = dict(zip("abc", X.T, strict=True))
KINDS = pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table])


@pytest.fixture(scope="module")
def model():
    return jaxgmm.fit(pd.DataFrame(COLUMNS), 3, covariance="full").model


@KINDS
@pytest.mark.parametrize("when", [datetime.datetime(2020, 1, 1), datetime.timedelta(1)])
def test_times_are_refused_by_name(kind, when):
    table = kind(COLUMNS | {"when": [when + datetime.timedelta(day) for day in range(200)]})
    for fit in (lambda x: jaxgmm.fit(x, 2), GaussianMixture(2).fit):
        with pytest.raises(ValueError, match="column 'when'"):
            fit(table)


@pytest.mark.parametrize("index_name", [None, "id"])
def test_a_stored_index_is_no_feature(index_name):
    filtered = pd.DataFrame(COLUMNS).rename_axis(index_name).query("a > -4")
    stored, expected = pa.Table.from_pandas(filtered), jaxgmm.fit(filtered, 2)
    assert stored.num_columns == 4
    for table in (stored, *([] if index_name else [pl.from_arrow(stored)])):
        result = jaxgmm.fit(table, 2)
        assert result.model.columns == ("a", "b", "c") and result.log_likelihood == expected.log_likelihood
    assert GaussianMixture(2).fit(stored).n_features_in_ == 3
    assert GaussianMixtureClassifier().fit(stored, filtered.b > -1).n_features_in_ == 3


def test_lazy_frames_and_groups_of_polars(model):
    lazy = pl.LazyFrame(COLUMNS)
    np.testing.assert_array_equal(jaxgmm.fit(lazy, 3, covariance="full").model.means, model.means)
    np.testing.assert_array_equal(
        jaxgmm.fit_stream(lambda: [lazy], 3, covariance="full").model.means, model.means
    )
    table = pl.DataFrame(COLUMNS | {"kind": ["p", "q"] * 100, "batch": np.arange(200) // 100})
    fits = jaxgmm.fit_many(table.drop("batch").group_by("kind"), 1)
    assert set(fits) == {"p", "q"} and fits["q"].model.columns == ("a", "b", "c")
    np.testing.assert_allclose(fits["q"].model.means[0], X[1::2].mean(0), rtol=1e-5)
    assert jaxgmm.fit_many(table.group_by("kind", pl.col("batch")), 1)["p", 1].model.columns == (
        "a",
        "b",
        "c",
    )
    with pytest.raises(ValueError, match=r"collect\(\)"):
        jaxgmm.fit_many(table.lazy().group_by("kind"), 1)


@KINDS
def test_other_columns_are_ignored_in_scoring_and_results_are_numpy_s(kind, model):
    table = kind({"id": [f"row {row}" for row in range(200)]} | COLUMNS)
    for function in (jaxgmm.predict, jaxgmm.log_prob, jaxgmm.responsibilities, jaxgmm.score):
        found = function(model, table)
        assert type(found) is np.ndarray and found.flags.writeable
        np.testing.assert_array_equal(found, function(model, X))


def test_but_not_in_fitting_where_they_would_be_lost():
    with pytest.raises(ValueError, match="unknown 'd'"):
        jaxgmm.fit_stream(lambda: [pd.DataFrame(COLUMNS), pd.DataFrame(COLUMNS).assign(d=1)], 2)


def test_labels_go_straight_into_a_polars_table(model):
    table = pl.DataFrame(COLUMNS)
    assert table.with_columns(k=jaxgmm.predict(model, table))["k"].n_unique() == 3


@KINDS
def test_impute_returns_the_table_with_observed_values_untouched(kind):
    nanoseconds = [1_700_000_000_000_000_001 + 1_000_003 * row for row in range(200)]
    model = jaxgmm.fit(pd.DataFrame({"a": X[:, 0], "t": nanoseconds, "u": nanoseconds[::-1]}), 1).model
    holed = [None, *nanoseconds[1:]]
    table = kind(
        {"id": ["x"] * 200, "t": nanoseconds, "a": [None, *X[1:, 0]]}
        | {"u": pd.array(holed, "Int64") if kind is pd.DataFrame else holed}
    )
    filled = jaxgmm.impute(model, table)
    assert type(filled) is (pl.DataFrame if kind is pl.LazyFrame else type(table))
    values = {name: np.asarray(filled[name]).tolist() for name in ("id", "t", "a", "u")}
    assert values["t"] == nanoseconds and values["u"][1:] == nanoseconds[1:] and values["id"] == ["x"] * 200
    assert values["a"] == [pytest.approx(X[:, 0].mean()), *X[1:, 0]]
    assert abs(values["u"][0] - nanoseconds[100]) < 1_000_003


def test_so_it_does_an_array_of_integers():
    rows = 1_700_000_000_000_000_001 + 1_000_003 * np.arange(40).reshape(20, 2)
    assert jaxgmm.impute(jaxgmm.fit(rows, 1).model, rows).tolist() == rows.tolist()


def test_arrow_s_batches_and_pandas_s_arrow_columns(model):
    batches = pa.table(COLUMNS).select(["c", "a", "b"]).to_batches(50)
    np.testing.assert_array_equal(jaxgmm.predict(model, batches[0]), jaxgmm.predict(model, X[:50]))
    assert jaxgmm.fit_stream(lambda: batches, 2).model.columns == ("c", "a", "b")
    backed = pd.DataFrame(COLUMNS | {"a": [None, *X[1:, 0]]}, dtype="float64[pyarrow]")
    assert jaxgmm.impute(model, backed).notna().all(axis=None)


def test_a_computed_key_leaves_its_column_a_feature():
    fits = jaxgmm.fit_many(pl.DataFrame(COLUMNS).group_by(pl.col("a") > -4), 1)
    assert fits[True].model.columns == ("a", "b", "c")
