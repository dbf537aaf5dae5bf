"""Models as people read them: sizes, means and standard deviations by column, as text and HTML."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxgmm.core.geometry import column_variances
from jaxgmm.display import printable
from jaxgmm.runtime.arrays import is_traced
from jaxgmm.runtime.dispatch import to_host

if TYPE_CHECKING:
    from jaxgmm.core.families import Family
    from jaxgmm.core.model import GMM

Grid = list[list[str]]  # a heading, and then the rows. The first column names each row.

LINE_WIDTH = 100
BRIEF = 12  # the most components and columns in a repr
WIDE = 24  # a model of more columns shows only the most discriminative ones
SHOWN_IF_WIDE = 8
WORDS = {"E": "equal", "V": "variable"}


class Report(str):
    """Text that shows as itself at a prompt, and as tables in a notebook."""

    parts: tuple[str | Grid, ...]

    @classmethod
    def of(cls, *parts: str | Grid) -> Report:
        report = cls("\n\n".join(part if isinstance(part, str) else _as_text(part) for part in parts))
        report.parts = parts
        return report

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        # The classes keep notebooks from reading dollar signs in names as maths.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_as_html, self.parts))}</div>'


def _as_text(grid: Grid) -> str:
    """A wide table goes on below, with the first column repeated."""
    columns = [[printable(cell) for cell in column] for column in zip(*grid, strict=True)]
    first, *rest = ([cell.rjust(max(map(len, column))) for cell in column] for column in columns)
    blocks = [first]
    for column in rest:
        if blocks[-1] is not first and len(blocks[-1][0]) + 2 + len(column[0]) > LINE_WIDTH:
            blocks.append(first)
        blocks[-1] = [f"{line}  {cell}" for line, cell in zip(blocks[-1], column, strict=True)]
    return "\n\n".join("\n".join(block) for block in blocks)


def _as_html(part: str | Grid) -> str:
    if isinstance(part, str):
        return "<p>" + html.escape(part).replace("\n", "<br>") + "</p>"
    rows = (
        "".join(f"<{tag}>{html.escape(printable(cell))}</{tag}>" for cell in row)
        for row, tag in zip(part, ["th", *["td"] * (len(part) - 1)], strict=True)
    )
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def counted(count: Any, noun: str) -> str:
    return f"{count:,.{0 if count == round(count) else 2}f} {noun}{'' if count == 1 else 's'}"


def family_in_words(family: Family) -> str:
    if family.code is None:
        return family.name
    shape = "round" if family.shape == "I" else f"{WORDS[family.shape]} shape"
    orientation = "along the columns" if family.axes is None else f"{WORDS[family.code[2]]} orientation"
    words = [f"{WORDS[family.volume]} volume", shape, *([] if family.shape == "I" else [orientation])]
    return f"{family.name} ({'' if family.name == family.code else f'{family.code}: '}{', '.join(words)})"


def is_describable(model: Any) -> bool:
    """Whether it is one model with numbers in it. JAX also fills pytrees with tracers and placeholders."""
    leaves = jax.tree.leaves(model)
    if not all(isinstance(leaf, np.ndarray | jax.Array) for leaf in leaves) or is_traced(leaves):
        return False
    if len(leaves) != 3 + (not model.is_diagonal):  # None is a placeholder too
        return False
    shape = model.means.shape
    axes = None if model.axes is None else model.axes.shape
    fits = len(shape) == 2 and model.variances.shape == shape and model.weights.shape == shape[:1]
    is_mixture = fits and not (np.asarray(model.variances) <= 0).any()  # as a gradient is not
    has_own_loadings = model.loadings is None or model.loadings.shape[:-1] == shape
    return is_mixture and has_own_loadings and axes == model.family.axes_shape(shape)


def heading(model: GMM) -> str:
    sizes = f"{counted(model.num_components, 'component')} in {counted(model.num_dimensions, 'column')}"
    family = family_in_words(model.family) + (f", with {counted(model.rank, 'factor')}" if model.rank else "")
    return f"Gaussian mixture of {sizes}\nCovariance: {family}"


@np.errstate(all="ignore")
def components(
    model: GMM, rows: float | None = None, most: int | None = None, shown: Sequence[int] | None = None
) -> list[str | Grid]:
    """Each one's weight, its part of the ``rows``, and its means and standard deviations."""
    model, (k, dims) = to_host(model).astype(np.float64), model.means.shape
    names = model.columns or [f"column {index}" for index in range(dims)]
    weights, stds = model.weights[:most], np.sqrt(column_variances(model))[:most]
    columns = [["component", *map(str, range(len(weights)))], ["weight", *(f"{w:.3f}" for w in weights)]]
    if rows is not None:
        columns.append(["size", *(f"{rows * weight:,.1f}" for weight in weights)])
    is_wide = shown is None and dims > WIDE
    if shown is None:
        shown = _most_discriminative(model) if is_wide else range(dims)[:most]
    for index in shown:
        columns.append([names[index], *_with_stds(model.means[:most, index], stds[:, index])])
    parts: list[str | Grid] = [[list(row) for row in zip(*columns, strict=True)]]
    note = "Each column shows the mean ± the standard deviation."
    if is_wide:
        note += f"\nOf {dims:,} columns, these {SHOWN_IF_WIDE} separate the components most. "
        note += "summary(columns) shows others."
    if most is not None and is_wide and k > most:
        note += f"\nOnly the first {most} components are shown; summary() has all."
    elif most is not None and not is_wide and max(k, dims) > most:
        note += f" Only the first {most} components and columns are shown; summary() has all."
    return [*parts, note]


def _most_discriminative(model: GMM) -> list[int]:
    """The columns with the highest ratio of the variance between components to that within them."""
    offsets = model.means - model.weights @ model.means
    ratios = (model.weights @ offsets**2) / (model.weights @ column_variances(model))
    return np.argsort(-ratios, stable=True)[:SHOWN_IF_WIDE].tolist()


def _with_stds(means: Any, stds: Any) -> list[str]:
    """To the decimal place that gives the least of ``stds`` three digits, unless it is far below the rest."""
    usable = stds[np.isfinite(stds) & (stds > 0)]
    place = math.floor(math.log10(max(usable.min(), usable.max() / 1000))) - 2 if len(usable) else -3
    style = f".{max(0, -place)}f" if -7 <= place <= 7 else ".4g"
    texts = [format(std, style) for std in stds]
    width = max(map(len, texts))
    return [f"{mean:{style}} ± {spread:>{width}}" for mean, spread in zip(means, texts, strict=True)]
