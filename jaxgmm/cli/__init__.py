"""The ``jaxgmm`` command: parsing and printing."""

import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import typer

from jaxgmm.cli import experiments, people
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
    "list": people.list_people,
    "remove": people.remove,
    "evaluate": experiments.evaluate,
    "background": experiments.background,
    "plugins": experiments.plugins,
}
for name, command in COMMANDS.items():
    app.command(name)(reporting_errors(command))


def cache_folder() -> Path | None:
    """A folder for compiled programs, if there is one that nobody else can write to: they are run as code."""
    try:
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        folder = (base if base.is_absolute() else Path.home() / ".cache") / "jaxgmm"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except (OSError, RuntimeError):
        return None
    private = os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o077)
    return folder if private and os.access(folder, os.W_OK) else None


def main() -> None:
    gc.freeze()  # spares the collector all of JAX's modules, now and at exit
    sys.setswitchinterval(2e-4)  # decoding holds the interpreter, and threads back from NumPy would queue
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and (folder := cache_folder()):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="jaxgmm")
