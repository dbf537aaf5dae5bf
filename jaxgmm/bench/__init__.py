"""The benchmark behind ``jaxgmm bench``: time this machine's devices, and compare them with others."""

from jaxgmm.bench.charts import plot
from jaxgmm.bench.reports import Device, Report, Result, load
from jaxgmm.bench.runner import run
from jaxgmm.bench.shapes import Shape
from jaxgmm.bench.tables import compare, show

__all__ = ["Device", "Report", "Result", "Shape", "compare", "load", "plot", "run", "show"]
