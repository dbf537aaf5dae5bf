"""What a run of the benchmark finds, and its form as JSON."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

from jaxgmm.bench.shapes import Shape

FORMAT, VERSION = "jaxgmm-bench", 1
LARGEST = 1e30  # far beyond any real figure, and small enough for tables and log axes


@dataclass(frozen=True)
class Result:
    """The timing of one case at one shape.

    Attributes:
        case: a core function's name, a trainer's followed by "step", or "fit".
        shape: the size of the problem.
        compile_seconds: the time spent tracing and compiling, which no other figure includes.
        median_seconds: the median time of a call, or of a trainer's step, until its result is ready.
        spread_seconds: the interquartile range of those times.
        samples: how many calls were timed.
        rows_per_second: the rows over the median; None for a function that reads no rows.
        product_share: the speed of the E-steps' arithmetic, as a fraction of the device's ``product_speed``.
            It counts every pair of a row and a component, so it can pass 1 where the CPU kernel skips some.
        steps: how many a fit took; None for the other cases.

    Example:
        >>> from jaxgmm import bench
        >>> bench.Result("m_step", bench.Shape(8192, 12, 32), 0.2, 3e-5, 1e-6, 100).median_seconds
        3e-05
    """

    case: str
    shape: Shape
    compile_seconds: float
    median_seconds: float
    spread_seconds: float
    samples: int
    rows_per_second: float | None = None
    product_share: float | None = None
    steps: int | None = None


@dataclass(frozen=True)
class Device:
    """One device's results.

    Attributes:
        name: the accelerator's kind, or the processor's name and number of cores.
        platform: "cpu", "gpu" or "tpu".
        product_speed: floating-point operations a second in a large float32 matrix product at full precision.
        results: one for each case and shape.

    Example:
        >>> from jaxgmm import bench
        >>> bench.Device("A laptop", "cpu", 2e11, results=()).product_speed / 1e9
        200.0
    """

    name: str
    platform: str
    product_speed: float
    results: tuple[Result, ...]


@dataclass(frozen=True)
class Report:
    """One run of the benchmark on one machine.

    Attributes:
        jaxgmm_version: the release that was timed.
        jax_version: the release of JAX.
        cpu_kernel: whether the C++ kernel was in use on the CPU.
        devices: one of each kind.

    Example:
        >>> from jaxgmm import bench
        >>> bench.Report("0.3.0", "0.10.2", True, devices=()).cpu_kernel
        True
    """

    jaxgmm_version: str
    jax_version: str
    cpu_kernel: bool
    devices: tuple[Device, ...]

    def to_dict(self) -> dict[str, Any]:
        """The report as ``jaxgmm bench --json`` prints it, and as :func:`load` reads it.

        Returns:
            The attributes by name, for ``json.dump``, with the ``format`` and its ``version``.

        Example:
            >>> from jaxgmm import bench
            >>> bench.Report("0.3.0", "0.10.2", True, devices=()).to_dict()["format"]
            'jaxgmm-bench'
        """
        record = asdict(self)
        for device in record["devices"]:
            for result in device["results"]:
                result["shape"] = result["shape"]._asdict()
        return {"format": FORMAT, "version": VERSION} | record


def load(path: str | os.PathLike[str]) -> Report:
    """Read a report that ``jaxgmm bench --json`` printed.

    Args:
        path: the file, in UTF-8, UTF-16 or UTF-32.

    Returns:
        The report.

    Raises:
        ValueError: if the file is not such a report, or is damaged.

    Example:
        >>> import json, pathlib
        >>> from jaxgmm import bench
        >>> result = bench.Result("m_step", bench.Shape(8192, 12, 32), 0.2, 3e-5, 1e-6, 100)
        >>> device = bench.Device("A laptop", "cpu", 2e11, (result,))
        >>> report = bench.Report("0.3.0", "0.10.2", True, (device,))
        >>> _ = pathlib.Path("laptop.json").write_text(json.dumps(report.to_dict()))
        >>> bench.load("laptop.json") == report
        True
    """
    remedy = "make one with `jaxgmm bench --json > FILE`"
    try:
        record = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not one JSON report ({error}); {remedy}") from None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ValueError(f"{path} is not a benchmark report; {remedy}")
    if record.get("version") != VERSION:
        raise ValueError(f"{path} is a report of another version than {VERSION}; upgrade jaxgmm to read it")
    try:
        report = _parsed(Report, record, "report")
        _check_times(report)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}; {remedy}") from None
    return report


def _parsed(kind: Any, value: Any, where: str) -> Any:
    """A JSON value as the annotated type. Keys that the type lacks are ignored."""
    if NoneType in get_args(kind):
        return None if value is None else _parsed(get_args(kind)[0], value, where)
    if get_origin(kind) is tuple:
        if not isinstance(value, list):
            raise ValueError(f"{where} must be a list")
        return tuple(_parsed(get_args(kind)[0], item, f"{where}[{at}]") for at, item in enumerate(value))
    if kind in (Report, Device, Result, Shape):
        if not isinstance(value, dict):
            raise ValueError(f"{where} must be an object")
        fields = get_type_hints(kind).items()
        return kind(*(_parsed(field, value.get(name), f"{where}.{name}") for name, field in fields))
    if kind in (int, float):
        if type(value) not in (int, kind) or not 0 <= value < LARGEST:
            raise ValueError(f"{where} must be a finite {kind.__name__}, zero or more")
        return kind(value)
    if not isinstance(value, kind):
        raise ValueError(f"{where} must be a {kind.__name__}")
    return value


def _check_times(report: Report) -> None:
    medians = [result.median_seconds for device in report.devices for result in device.results]
    if not medians:
        raise ValueError("it has no results")
    if min(medians) < 1 / LARGEST:
        raise ValueError("every median_seconds must be above zero")


def side_by_side(
    reports: Mapping[str, Report],
) -> tuple[list[str], dict[tuple[Shape, str], dict[int, Result]]]:
    """A title for each device of each report; and for each shape and case, the results by device's index."""
    if not isinstance(reports, Mapping):
        raise ValueError("reports must be a dict of reports by name, such as {'here': report}")
    titles: list[str] = []
    rows: dict[tuple[Shape, str], dict[int, Result]] = {}
    for name, report in reports.items():
        for device in report.devices:
            for result in device.results:
                rows.setdefault((result.shape, result.case), {})[len(titles)] = result
            titles.append(f"{name}: {device.name}")
    if not rows:
        raise ValueError("reports must hold at least one result")
    shapes = list(dict.fromkeys(shape for shape, _ in rows))
    grouped = sorted(rows, key=lambda row: shapes.index(row[0]))
    return titles, {row: rows[row] for row in grouped}
