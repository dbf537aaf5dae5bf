"""Sphinx settings for ``make docs``. The build reads nothing from the network."""

import inspect
import re
from functools import cached_property
from importlib.metadata import version as installed_version

project = "jaxgmm"
release = installed_version("jaxgmm")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
templates_path = ["api/templates"]
exclude_patterns = ["api/templates"]

html_theme = "furo"
html_title = f"jaxgmm {release}"
html_show_copyright = False
html_copy_source = False

myst_heading_anchors = 4  # the anchors that a code host gives to headings
smartquotes_action = "D"  # dashes only: docstrings quote option values, which readers copy

autodoc_member_order = "bysource"
autodoc_typehints = "none"  # most are `Any`; the docstrings give the shapes
napoleon_use_ivar = True
# These pages would share a file with the classes' where file names ignore case.
autosummary_filename_map = {name: f"{name}-function" for name in ("jaxgmm.trainer", "jaxgmm.scorer")}


def offer_source_files(app, docname, source):
    """Links that leave ``docs/`` become downloads, since those files are not pages of the site."""
    source[0] = source[0].replace("](../", "](path:../")


def skip_member(app, what, name, member, skip, options):
    """A class lists its methods and properties. Its own docstring describes its fields."""
    if re.fullmatch(r"set_\w+_request|get_metadata_routing", name):  # scikit-learn adds these to all
        return True
    is_listed = inspect.isroutine(member) or isinstance(member, property | cached_property)
    return True if what == "class" and not is_listed else None


def unlink_scikit_learn(app, what, name, member, options, lines):
    """An inherited docstring may refer to a label in scikit-learn's own site."""
    if str(getattr(member, "__module__", "")).startswith("sklearn."):
        lines[:] = [re.sub(r":ref:`([^`<]*?) ?(<[^`]*>)?`", r"\1", line) for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", unlink_scikit_learn)
    app.connect("source-read", offer_source_files)
    app.connect("autodoc-skip-member", skip_member)
