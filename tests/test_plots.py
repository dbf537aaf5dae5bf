import io

import numpy as np
import pandas as pd
import pytest
import reference
from matplotlib.figure import Figure
from reference import clusters, random_model

import jaxgmm
from jaxgmm import plots

AWKWARD = r"_cost $\in$ a$^$"


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO())  # text that matplotlib took for maths would fail here


def test_ellipses_lie_at_one_and_two_standard_deviations(ax):
    model = random_model("full")
    plots.components(model, pd.DataFrame(clusters(), columns=[AWKWARD, "b", "c"]), columns=(2, 0), ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel(), len(ax.patches)) == ("c", AWKWARD, 6)
    for index, patch in enumerate(ax.patches):
        residuals = (
            patch.get_patch_transform().transform([[1, 0], [0.6, 0.8]])
            - np.asarray(model.means)[index // 2, [2, 0]]
        )
        precision = np.linalg.inv(reference.covariances(model)[index // 2][np.ix_([2, 0], [2, 0])])
        squared_distances = (residuals @ precision * residuals).sum(1)
        np.testing.assert_allclose(squared_distances, (1 + index % 2) ** 2, rtol=1e-3)


def test_one_column_is_drawn_as_a_density(ax):
    plots.components(random_model("diag", columns=1), clusters()[:, 0], ax=ax)
    grid, density = ax.lines[-1].get_data()
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=1e-3)


def test_histories(ax):
    result = jaxgmm.fit(clusters(), 3)
    plots.histories({AWKWARD: result}, ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), result.history)
    assert ax.get_legend().get_texts()[0].get_text() == AWKWARD


def test_criterion(ax):
    chosen = jaxgmm.select(clusters(), [2, 3])
    plots.criterion(chosen, ax=ax)
    assert (
        ax.lines[1].get_xydata().tolist() == [[3, min(chosen.scores.values())]] and "BIC" in ax.get_ylabel()
    )


def test_criterion_has_a_line_a_family_and_shows_failures(ax):
    chosen = jaxgmm.select(clusters(rows=30), [1, 2, 31], covariance=["EII", "VEV"])
    plots.criterion(chosen, ax=ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["EII", "VEV", "not fitted"]
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), [chosen.scores["VEV", k] for k in (1, 2, 31)])


def test_density_of_a_named_column(ax):
    model = random_model("full").replace(columns=["a", AWKWARD, "c"])
    plots.density(model, clusters().round(), AWKWARD, ax=ax)
    grid, density = ax.lines[-1].get_data()
    mean = np.asarray(model.weights) @ np.asarray(model.means)[:, 1]
    assert np.trapezoid(grid * density, grid) == pytest.approx(mean, abs=2e-3) and ax.get_xlabel() == AWKWARD
    assert {patch.get_width() for patch in ax.patches} == {1}


def test_pairs_draw_uncertain_rows_larger():
    model, x, figure = random_model("full").replace(columns=["a", AWKWARD, "c"]), clusters(rows=50), Figure()
    axes = plots.pairs(model, x, ["c", AWKWARD], figure.subplots(2, 2))
    figure.savefig(io.BytesIO())
    points = axes[1, 0].collections[0]
    np.testing.assert_array_equal(points.get_offsets(), x[:, [2, 1]])
    uncertainties = 1 - reference.responsibilities(model, x).max(1)
    assert np.corrcoef(points.get_sizes(), uncertainties)[0, 1] > 0.999 and axes[1, 0].get_ylabel() == AWKWARD
