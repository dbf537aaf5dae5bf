"""Reports as tables on standard output."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxgmm.bench.reports import Report, Result, side_by_side
from jaxgmm.display import print_columns, printable

HEADER = ["Shape", "Case", "Compile, s", "Median, ms", "Spread", "Rows/s", "Of matmul"]


def show(report: Report) -> None:
    """Print a table of each device's results.

    Args:
        report: from :func:`run` or :func:`load`.

    Example:
        >>> from jaxgmm import bench
        >>> result = bench.Result("m_step", bench.Shape(8192, 12, 32), 0.2, 3e-5, 1e-6, 100)
        >>> device = bench.Device("A laptop", "cpu", 2e11, (result,))
        >>> bench.show(bench.Report("0.3.0", "0.10.2", True, (device,)))  # doctest: +ELLIPSIS
        jaxgmm 0.3.0, JAX 0.10.2, with the CPU kernel
        A laptop: 200 GFLOP/s in a float32 matmul
        ...
        8,192 x 12, 32 diag   m_step   0.2   0.03   3%
    """
    kernel = "with" if report.cpu_kernel else "without"
    print(printable(f"jaxgmm {report.jaxgmm_version}, JAX {report.jax_version}, {kernel} the CPU kernel"))
    for device in report.devices:
        title = f"{device.name}: {device.product_speed / 1e9:,.0f} GFLOP/s in a float32 matmul"
        print_table(title, HEADER, map(_cells, device.results), labels=2)


def _cells(result: Result) -> list[Any]:
    return [
        result.shape,
        result.case if result.steps is None else f"{result.case} ({result.steps} steps)",
        result.compile_seconds,
        result.median_seconds * 1e3,
        f"{result.spread_seconds / result.median_seconds:.0%}",
        result.rows_per_second,
        None if result.product_share is None else f"{result.product_share:.0%}",
    ]


def compare(reports: Mapping[str, Report]) -> None:
    """Print reports' median times side by side, with each device's speed as a multiple of the first's.

    Args:
        reports: by the names to show.

    Example:
        >>> from jaxgmm import bench
        >>> def report(seconds):
        ...     result = bench.Result("m_step", bench.Shape(8192, 12, 32), 0.2, seconds, 0.0, 100)
        ...     device = bench.Device("A laptop", "cpu", 2e11, (result,))
        ...     return bench.Report("0.3.0", "0.10.2", True, (device,))
        >>> bench.compare({"before": report(0.004), "after": report(0.002)})  # doctest: +ELLIPSIS
        [1] before: A laptop
        [2] after: A laptop
        ...
        8,192 x 12, 32 diag   m_step   4   2 (2x)
    """
    titles, rows = side_by_side(reports)
    numbers = [f"[{index + 1}]" for index in range(len(titles))]
    for number, title in zip(numbers, titles, strict=True):
        print(number, printable(title))
    cells = [
        [*row, *(_beside(results, index) for index in range(len(titles)))] for row, results in rows.items()
    ]
    print_table("Median, ms (times as fast as [1])", ["Shape", "Case", *numbers], cells, labels=2)


def _beside(results: Mapping[int, Result], index: int) -> str | None:
    if index not in results:
        return None
    seconds = results[index].median_seconds
    if index == 0 or 0 not in results:
        return figure(seconds * 1e3)
    return f"{figure(seconds * 1e3)} ({figure(results[0].median_seconds / seconds)}x)"


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[Any]], labels: int = 1) -> None:
    """The first ``labels`` columns are set to the left. Floats are rounded, and None is an empty cell."""
    names = list(header)
    cells = [[figure(cell) if isinstance(cell, float) else cell for cell in row] for row in rows]
    columns = [(name, [row[index] for row in cells]) for index, name in enumerate(names)]
    print(f"\n{printable(title)}")
    print_columns(columns, left=names[:labels])


def figure(value: float) -> str:
    """To three significant digits, or to the unit if that is more."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
