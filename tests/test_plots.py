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


def test_ellipses_lie_at_one_and_two_deviations(ax):
    model = random_model("full")
    plots.components(model, pd.DataFrame(clusters(), columns=[AWKWARD, "b", "c"]), columns=(2, 0), ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel(), len(ax.patches)) == ("c", AWKWARD, 6)
    for index, patch in enumerate(ax.patches):
        gaps = (
            patch.get_patch_transform().transform([[1, 0], [0.6, 0.8]])
            - np.asarray(model.means)[index // 2, [2, 0]]
        )
        precision = np.linalg.inv(reference.covariances(model)[index // 2][np.ix_([2, 0], [2, 0])])
        np.testing.assert_allclose((gaps @ precision * gaps).sum(1), (1 + index % 2) ** 2, rtol=1e-3)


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
