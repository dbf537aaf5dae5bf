"""scikit-learn's own tests of its class, run from its installed package on ours."""

import os
import re
import subprocess
import sys

SWAP = """
import pytest, sklearn.mixture
from jaxgmm.sklearn import GaussianMixture
sklearn.mixture.GaussianMixture = GaussianMixture
# Messages are worded differently. Ignoring their text lets the rest of each test run.
raises, warns = pytest.raises, pytest.warns
pytest.raises = lambda kind, match=None: raises(kind)
pytest.warns = lambda kind, match=None: warns(kind)
"""
# Each with its row in docs/scikit-learn.md.
DIFFERENCES = {
    "test_gaussian_mixture_fit_convergence_warning": "tol",
    "test_monotonic_likelihood": "random_state",
    "test_gaussian_mixture_precisions_init_diag": "random_state",
    "test_regularisation": "A collapsed component",
    "test_init": "n_init",
    "test_gaussian_mixture_precisions_init": "Class",
    "test_gaussian_mixture_all_init_does_not_estimate_gaussian_parameters": "Class",
}


def test_they_fail_only_for_documented_differences(tmp_path):
    (tmp_path / "swap_class.py").write_text(SWAP)
    modules = [f"sklearn.mixture.tests.test_{name}" for name in ("gaussian_mixture", "mixture")]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-rf",
        "--tb=line",
        "-p",
        "swap_class",
        "--pyargs",
        *modules,
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    printed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert set(re.findall(r"FAILED \S*::(\w+)", printed)) <= set(DIFFERENCES), printed
    assert int(re.findall(r"(\d+) passed", printed)[0]) >= 45
