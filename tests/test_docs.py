"""The docs' examples run, in order within a page; their links lead somewhere; the reference is whole."""

import importlib
import inspect
import os
import re
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import jaxgmm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_RECORDINGS = {"speakers.md"}  # run by the speakers' tests
PUBLIC_MODULES = [
    "jaxgmm",
    *(f"jaxgmm.{m}" for m in ("backend", "bench", "plots", "sklearn", "speakers", "testing")),
]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def write_faithful(path):
    """The table is not ours to ship, so without JAXGMM_TABLES a simulated one stands in."""
    if folder := os.environ.get("JAXGMM_TABLES"):
        path.write_bytes((Path(folder) / path.name).read_bytes())
        return
    geyser = jaxgmm.GMM([0.35, 0.65], [[2, 54], [4.3, 80]], [[0.07, 34], [0.17, 36]])
    np.savetxt(path, jaxgmm.sample(0, geyser, 272), "%.2f,%.0f", header="eruptions,waiting", comments="")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.name not in NEEDS_RECORDINGS], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    write_faithful(tmp_path / "faithful.csv")
    before, names = set(jaxgmm.plugins().trainers), {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)
    pyplot.close("all")
    for name in set(jaxgmm.plugins().trainers) - before:
        del jaxgmm.plugins().trainers[name]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def in_the_api_pages():
    """The full names in their ``autosummary`` lists, and those that they describe in place."""
    names = set()
    for page in ROOT.glob("docs/api/*.rst"):
        for section in page.read_text().split(".. currentmodule:: ")[1:]:
            module = section.split()[0]
            listed = re.findall(r"^(?:   ~?|\.\. py:\w+:: )([\w.]+)$", section, re.MULTILINE)
            names.update(f"{module}.{name}" for name in listed)
    return names


def public_names(module):
    if hasattr(module, "__all__"):
        return [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
    functions = inspect.getmembers(module, inspect.isfunction)
    return [name for name, own in functions if own.__module__ == module.__name__ and name[0] != "_"]


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_the_reference_lists_everything_public(name):
    public = {f"{name}.{member}" for member in public_names(importlib.import_module(name))}
    assert public
    assert public - in_the_api_pages() == set()


def test_the_reference_lists_every_built_in_plugin():
    entries = [*jaxgmm.plugins().trainers.values(), *jaxgmm.plugins().scorers.values()]
    classes = [entry.factory for entry in entries if entry.origin.endswith("(jaxgmm)")]
    assert classes
    assert {f"{own.__module__}.{own.__name__}" for own in classes} - in_the_api_pages() == set()
