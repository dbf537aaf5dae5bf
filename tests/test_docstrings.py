"""The examples in docstrings run, and print what they show."""

import doctest
import importlib
import pkgutil

import jax
import jaxgmm_plugins
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import jaxgmm

MODULES = [
    module.name
    for package in (jaxgmm, jaxgmm_plugins)
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    if not module.name.startswith(("jaxgmm.speakers", "jaxgmm.cli")) and "._" not in module.name
]
EXAMPLES = [
    test
    for name in MODULES
    for test in doctest.DocTestFinder().find(importlib.import_module(name))
    if test.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    example.globs = {"__name__": "__main__", "jax": jax, "jaxgmm": jaxgmm, "np": np}
    with np.printoptions(precision=4, suppress=True):
        results = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example)
    pyplot.close("all")
    assert results.failed == 0
