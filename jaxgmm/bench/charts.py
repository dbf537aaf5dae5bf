"""Reports as a picture."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from jaxgmm.bench.reports import Report, side_by_side
from jaxgmm.display import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MARKERS = "osD^vP*"
ROW_HEIGHT = 0.7  # of the distance between rows, shared among the devices
LONGEST_LABEL = 90


def plot(reports: Mapping[str, Report]) -> "Figure":
    """Draw each case's median time, and its share of matrix-product speed. This needs the ``plots`` extra.

    Args:
        reports: by the names to show.

    Returns:
        A matplotlib figure, with a row for each shape and case, and a colour for each device.

    Example:
        >>> from jaxgmm import bench
        >>> result = bench.Result("e_step", bench.Shape(8192, 12, 32), 0.5, 4e-4, 1e-5, 100, 2e7, 0.3)
        >>> device = bench.Device("A laptop", "cpu", 2e11, (result,))
        >>> bench.plot({"mine": bench.Report("0.3.0", "0.10.2", True, (device,))}).savefig("bench.png")
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, PercentFormatter

    titles, rows = side_by_side(reports)
    height = 1.2 + 0.25 * len(titles) + len(rows) * max(0.28, 0.1 * len(titles))
    figure = Figure(figsize=(12, height), layout="constrained")
    times, shares = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])

    thickness = ROW_HEIGHT / len(titles)
    markers = []
    for index in range(len(titles)):
        offset = thickness * (index + 0.5) - ROW_HEIGHT / 2
        placed = {
            row + offset: results[index] for row, results in enumerate(rows.values()) if index in results
        }
        medians = [result.median_seconds for result in placed.values()]
        marker = MARKERS[index % len(MARKERS)]
        markers += times.plot(medians, list(placed), marker, color=f"C{index}")
        widths = [result.product_share or 0 for result in placed.values()]
        shares.barh(list(placed), widths, thickness, color=f"C{index}")

    shapes = [shape for shape, _ in rows]
    for axes in (times, shares):
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
        for row in range(1, len(shapes)):
            if shapes[row] != shapes[row - 1]:
                axes.axhline(row - 0.5, color="black", linewidth=0.6)
    labels = [_label(f"{case}: {shape}") for shape, case in rows]
    times.set_yticks(range(len(rows)), labels, parse_math=False)
    times.set(xscale="log", xlabel="Median time (less is faster)", ylim=(len(rows) - 0.5, -0.5))
    times.xaxis.set_major_formatter(EngFormatter("s"))
    shares.set(xlabel="Share of float32 matrix-product speed", xlim=(0, None))
    shares.xaxis.set_major_formatter(PercentFormatter(1))
    legend = figure.legend(markers, list(map(_label, titles)), loc="outside upper center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _label(text: str) -> str:
    """A long label would squeeze the axes to nothing."""
    text = printable(text)
    if len(text) <= LONGEST_LABEL:
        return text
    return f"{text[: LONGEST_LABEL // 2]}…{text[-LONGEST_LABEL // 2 :]}"
