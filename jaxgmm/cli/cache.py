"""Compiled programs, kept between commands."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

MOST_BYTES = 64 * 2**20
# JAX's only report of an entry that it cannot use. It goes on to compile, but never replaces the entry.
TROUBLE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.*?)'")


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


def use_cache(folder: Path) -> None:
    """Makes the whole process keep its compiled programs there, and drop those that are damaged."""
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
        jax.config.update("jax_compilation_cache_max_size", MOST_BYTES)
    show = warnings.showwarning

    def heal_or_show(message: Warning | str, *details: Any, **more: Any) -> None:
        if trouble := TROUBLE.match(str(message)):
            # Writing reads every entry's time of use, so any of them may be at fault; or the disk is full.
            _forget(folder, f"{trouble[2]}-" if trouble[1] == "reading" else "")
        else:
            show(message, *details, **more)

    warnings.filterwarnings("always", TROUBLE.pattern)
    warnings.showwarning = heal_or_show


def _forget(folder: Path, prefix: str) -> None:
    for entry in [*folder.glob("*-cache"), *folder.glob("*-atime")]:
        if entry.name.startswith(prefix):
            with suppress(OSError):  # another command may have got there first
                entry.unlink()
