"""The docs' examples run, in order within a page, and their links lead somewhere."""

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


def test_the_reference_names_everything_public():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in jaxgmm.__all__ if name not in text] == []
