"""What this process can run on."""

import os

import jax
from jax.extend.backend import get_backend

_started = _forked = False


def _note_fork() -> None:
    global _forked
    # Asking JAX for a backend would start it, so ask its cache. `jax.clear_caches` may have emptied that.
    _forked = _started or get_backend.cache_info().currsize > 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def is_forked() -> bool:
    """Whether this process was forked after JAX had started.

    Such a process lacks JAX's threads, so a compiled call would hang. jaxgmm raises ``RuntimeError`` instead.
    Work on NumPy arrays still runs. To compile in workers, start them with
    ``multiprocessing.get_context("spawn")``.

    Returns:
        True if nothing can be compiled or run by JAX here.

    Example:
        >>> jaxgmm.backend.is_forked()
        False
    """
    return _forked


def refuse_if_forked() -> None:
    if _forked:
        raise RuntimeError(
            "this job needs JAX, which would hang in a process that was forked after it had started; "
            'start the workers with multiprocessing.get_context("spawn")'
        )


def platform() -> str:
    """That of JAX's default device."""
    global _started
    device = jax.default_device.value
    _started = _started or device is None
    return jax.default_backend() if device is None else str(getattr(device, "platform", device))


def on_cpu() -> bool:
    return platform() == "cpu"


def is_on_accelerator(array: jax.Array) -> bool:
    """Whether the array lies on a GPU or a TPU, whatever the default device."""
    with jax.default_device(next(iter(array.sharding.addressable_devices))):
        return not on_cpu()
