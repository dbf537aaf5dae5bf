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
from speakers.synthesis import speak, write_wav

import jaxgmm

MODULES = [
    module.name
    for package in (jaxgmm, jaxgmm_plugins)
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    if not module.name.startswith("jaxgmm.cli") and "._" not in module.name
]
EXAMPLES = [
    test
    for name in MODULES
    for test in doctest.DocTestFinder().find(importlib.import_module(name))
    if test.examples
]


def roster_among_recordings(folder):
    """What the speakers' examples take for granted: people/, call.wav, team.roster, and that roster."""
    roster = jaxgmm.speakers.Roster()
    for name in ("ann", "bob"):
        roster.enroll(name, write_wav(folder / "people" / name / "a.wav", speak(name, 8)))
    write_wav(folder / "call.wav", speak("bob", 4, 10))
    roster.save(folder / "team.roster")
    return roster


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    example.globs = {"__name__": "__main__", "jax": jax, "jaxgmm": jaxgmm, "np": np}
    if example.name.startswith("jaxgmm.speakers"):
        example.globs["roster"] = roster_among_recordings(tmp_path)
    with np.printoptions(precision=4, suppress=True):
        results = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example)
    pyplot.close("all")
    assert results.failed == 0
