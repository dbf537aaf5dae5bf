"""The ``jaxgmm`` command: parsing and printing."""

import gc
import os
import sys
from collections.abc import Callable

import jax
import numpy as np
import typer

from jaxgmm.cli import bench, experiments, people, turns
from jaxgmm.cli.output import reporting_errors

app = typer.Typer(
    help="Gaussian mixtures that tell who is speaking.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: dict[str, Callable[..., None]] = {
    "enroll": people.enroll,
    "identify": people.identify,
    "verify": people.verify,
    "diarize": turns.diarize,
    "list": people.list_people,
    "remove": people.remove,
    "evaluate": experiments.evaluate,
    "background": experiments.background,
    "plugins": experiments.plugins,
    "bench": bench.bench,
}
for name, command in COMMANDS.items():
    app.command(name)(reporting_errors(command))


def main() -> None:
    gc.freeze()  # spares the collector all of JAX's modules, now and at exit
    # Once glibc has freed a block this large, it reuses smaller ones where it would map each afresh.
    np.empty(31 * 2**20, np.uint8)
    sys.setswitchinterval(2e-4)  # decoding holds the interpreter, and threads back from NumPy would queue
    if _command(sys.argv[1:]) != "bench":
        _leave_accelerators_alone()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="jaxgmm")


def _command(words: list[str]) -> str | None:
    return next((word for word in words if not word.startswith("-")), None)


def _leave_accelerators_alone() -> None:
    """Starting a GPU's backend takes most of its memory, and a TPU admits only one process."""
    if not {"JAX_PLATFORMS", "JAX_PLATFORM_NAME"} & os.environ.keys():
        jax.config.update("jax_platforms", "cpu")
