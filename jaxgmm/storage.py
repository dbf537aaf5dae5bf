"""Model files: safetensors with a versioned, checksummed header, written atomically."""

import errno
import hashlib
import json
import os
import secrets
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxgmm.core.model import FIELDS, GMM
from jaxgmm.data.validation import check_model
from jaxgmm.runtime.dispatch import to_device

MODEL_FORMAT = 1
PathLike = str | os.PathLike[str]


def save(path: PathLike, model: GMM, *, overwrite: bool = False) -> None:
    """Write a model to a safetensors file, with its family, its column names and a checksum.

    The write is atomic: whatever happens, ``path`` holds either the old file or the new one.

    Args:
        path: the file to write. Its folder must exist.
        model: one model, or a stack.
        overwrite: whether to replace a file that is not a jaxgmm model. A model's file is replaced either
            way, and a read-only file never is.

    Raises:
        ValueError: if the model is invalid, or ``path`` holds another kind of file and ``overwrite`` is off.
        OSError: if ``path`` is read-only, is a folder, or cannot be written.

    Example:
        >>> model = jaxgmm.GMM([1.0], [[2.0, 3.0]], [[1.0, 1.0]])
        >>> jaxgmm.save("model.safetensors", model)
        >>> jaxgmm.load("model.safetensors").means.tolist()
        [[2.0, 3.0]]
    """
    check_model(model)
    if not overwrite:
        check_replaceable(path, "model", MODEL_FORMAT)
    names = {"columns": model.columns} if model.columns else {}
    write_file(path, "model", MODEL_FORMAT, model_to_arrays(model), {"covariance": model.covariance, **names})


def load(path: PathLike) -> GMM:
    """Read a model that :func:`save` wrote. No code is run from the file.

    Args:
        path: the file to read.

    Returns:
        The model or the stack, in the dtype that it was saved in. Unless JAX's 64-bit mode is on, a float64
        model holds NumPy arrays.

    Raises:
        ValueError: if the file is of another kind or a newer format, fails its checksum, or holds an
            invalid model.
        OSError: if the file cannot be opened.

    Example:
        >>> jaxgmm.save("model.safetensors", jaxgmm.GMM([1.0], [[2.0]], [[1.0]], columns=["dose"]))
        >>> jaxgmm.load("model.safetensors").columns
        ('dose',)
    """
    arrays, header = read_file(path, "model", MODEL_FORMAT)
    try:
        return model_from_arrays(arrays, header.get("covariance", ""), columns=header.get("columns"))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} does not hold a valid model: {error}") from None


def model_to_arrays(model: GMM) -> dict[str, np.ndarray]:
    """The model's fields as NumPy arrays, by name."""
    return {name: np.asarray(a) for name in FIELDS if (a := getattr(model, name)) is not None}


def model_from_arrays(arrays: Mapping[str, np.ndarray], covariance: str, columns: Any = None) -> GMM:
    """The model in these arrays. Raises ``ValueError`` unless it is valid."""
    if missing := [name for name in FIELDS[:3] if name not in arrays]:
        raise ValueError(f"the {missing[0]} are missing")
    found = {name: arrays[name] for name in FIELDS if name in arrays}
    model = GMM(**found, covariance=covariance, columns=columns)
    if found["means"].dtype == np.float64 and not jax.enable_x64.value:
        model = to_device(model.replace(**found))  # NumPy keeps the precision that JAX would drop
    check_model(model)
    return model


def _checksum(arrays: Mapping[str, np.ndarray], description: Mapping[str, Any]) -> str:
    layout = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    digest = hashlib.sha256(json.dumps([description, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write_file(
    path: PathLike,
    kind: str,
    version: int,
    arrays: Mapping[str, Any],
    header: Mapping[str, Any],
    private: bool = False,
) -> None:
    """Write named arrays and a JSON header atomically, with a checksum of both.

    Args:
        path: the file to write.
        kind: what the file holds, such as "model". ``read_file`` refuses any other kind.
        version: the format's number, for that kind.
        arrays: the tensors, by name.
        header: anything that JSON can hold.
        private: whether only the owner may read the file. Otherwise a replaced file keeps its permissions.
    """
    # safetensors stores a strided array's memory as it lies, which would scramble the values.
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    description = json.loads(json.dumps({"kind": kind, "format": version, "header": header}))
    description["sha256"] = _checksum(tensors, description)
    content = safetensors.numpy.save(tensors, metadata={"jaxgmm": json.dumps(description, sort_keys=True)})
    with replacing(path, private) as file:
        file.write(content)


@contextmanager
def replacing(path: PathLike, private: bool = False) -> Iterator[BinaryIO]:
    """A new file to write. Whatever happens, ``path`` then holds either the old one or the whole of that."""
    check_writable(path)
    with errors_naming(path), _temporary_for(Path(path).resolve(), private) as file:
        yield file


@contextmanager
def errors_naming(path: PathLike) -> Iterator[None]:
    """The system's errors name the caller's file, and not a temporary one beside it."""
    try:
        yield
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None


def check_writable(path: PathLike) -> None:
    """Raise unless ``path`` is absent, or an ordinary file that may be written.

    A rename needs permission only on the folder, so it would replace a read-only file, or even a device.
    """
    if not Path(path).exists():
        return
    mode = Path(path).stat().st_mode
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if not stat.S_ISREG(mode):
        raise ValueError(f"{path} is not an ordinary file, so nothing can be saved there")
    if not mode & stat.S_IWUSR or not os.access(path, os.W_OK):
        reason = "The file is read-only; to change it, make it writable (chmod u+w)"
        raise PermissionError(errno.EACCES, reason, os.fspath(path))


def check_replaceable(path: PathLike, kind: str, newest_version: int) -> dict[str, Any] | None:
    """Refuses to save over any other kind of file. Returns the header of the one there, if there is one."""
    if not Path(path).is_file() or not Path(path).stat().st_size:
        return None
    try:
        with _opened(path, kind, newest_version) as (_, description):
            return description["header"]
    except ValueError as error:
        raise ValueError(f"{error}; save under another name, or pass overwrite=True to replace it") from None


@contextmanager
def _temporary_for(target: Path, private: bool) -> Iterator[BinaryIO]:
    temporary = target.with_name(f".{target.name[:50]}.{secrets.token_hex(6)}.partial")
    kept_mode = stat.S_IMODE(target.stat().st_mode) if target.exists() and not private else None
    mode = 0o600 if private or kept_mode is not None else 0o666
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if kept_mode is not None:
            temporary.chmod(kept_mode)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # the rename lasts only once its folder is on disk
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read_file(path: PathLike, kind: str, newest_version: int) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and header of a file that ``write_file`` wrote, once its kind, format and checksum hold."""
    return read_contents(path, kind, newest_version)[:2]


def read_contents(
    path: PathLike, kind: str, newest_version: int
) -> tuple[dict[str, np.ndarray], dict[str, Any], int]:
    """The same, and the format's number."""
    with _opened(path, kind, newest_version) as (file, description):
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no __iter__)
    if description.pop("sha256", None) != _checksum(arrays, description):
        raise ValueError(f"{path} was altered or damaged: its shapes or values do not match its checksum")
    return arrays, description["header"], int(description["format"])


def with_prefix(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """The arrays whose names begin so, by the rest of their names."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


@contextmanager
def _opened(path: PathLike, kind: str, newest_version: int) -> Iterator[tuple[Any, dict[str, Any]]]:
    Path(path).open("rb").close()  # for the system's own error on a missing file or a folder
    try:
        with safetensors.safe_open(os.fspath(path), "np") as file:
            yield file, _description(path, (file.metadata() or {}).get("jaxgmm"), kind, newest_version)
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(
            f"{path} is not a jaxgmm {kind} file, or is cut short or damaged ({error})"
        ) from None


def _description(path: PathLike, text: str | None, kind: str, newest_version: int) -> dict[str, Any]:
    try:
        description = json.loads(text or "")
        found, version, _ = description["kind"], int(description["format"]), dict(description["header"])
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        raise ValueError(f"{path} is not a jaxgmm {kind} file: it has no valid jaxgmm header") from None
    if found != kind:
        raise ValueError(f"{path} is a jaxgmm {found} file, not a {kind} file")
    if version > newest_version:
        raise ValueError(
            f"{path} has format version {version}, but {newest_version} is the newest known: upgrade jaxgmm"
        )
    return description
