"""Options that several commands share."""

import codecs
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, TextIO, cast

import typer

from jaxgmm import speakers, storage
from jaxgmm.cli.output import UsageError
from jaxgmm.speakers.backend.threshold import check_rate

SPEC = "NAME[:option=value,...]"
WORDS = {"true": True, "false": False, "none": None}


def plugin(create: Callable[..., Any], text: str) -> Any:
    """A trainer, a scorer or an embedder from ``name`` or ``name:option=value,...``."""
    name, _, listed = text.partition(":")
    pairs = [pair.partition("=") for pair in listed.split(",") if listed]
    if not all(key and equals for key, equals, _ in pairs):
        raise UsageError(f"{text!r} must be NAME or NAME:option=value,option=value")
    try:
        return create(
            name, **{key.strip().replace("-", "_"): _value(value.strip()) for key, _, value in pairs}
        )
    except (ValueError, TypeError) as error:
        raise UsageError(str(error)) from None


def embedder(text: str | None) -> str | speakers.Embedder | None:
    """A bare name stays one, since an instance that a function made does not tell its name."""
    instance = plugin(speakers.embedder, text) if text else None
    return instance if text and ":" in text else text


def check_picture(path: Path) -> None:
    """All that can be checked before the long work begins."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise UsageError("--plot needs matplotlib, which jaxgmm's `plots` extra installs") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"--plot must name a picture, such as a .png, .svg or .pdf file; got {path}")
    path.parent.stat()
    is_new = not os.path.lexists(path)
    path.open("ab").close()  # only trying shows that it can be written, and appending keeps an old picture
    if is_new:
        path.unlink()


def check_output(path: Path, option: str, opening: str) -> None:
    """A slip in the order of the arguments must not cost a recording, or a roster."""
    path.parent.stat()
    if path.is_dir():
        raise UsageError(f"{option} must name a file; {path} is a folder")
    if path.is_file():
        with path.open("rb") as file:
            if (head := file.read(len(opening))) and head != opening.encode():
                raise UsageError(
                    f"{option} would replace {path}, which is another kind of file; choose a new name"
                )


@contextmanager
def output_file(path: Path) -> Iterator[TextIO]:
    """A full disk leaves an old file whole. A pipe or a terminal is simply written to."""
    is_special = path.exists() and not path.is_file()
    with path.open("wb") if is_special else storage.replacing(path) as file:
        yield cast(TextIO, codecs.getwriter("utf-8")(file, "backslashreplace"))


def _value(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return WORDS.get(text.lower(), text)


def _rate(text: str) -> float:
    try:
        rate = float(text[:-1]) / 100 if str(text).endswith("%") else float(text)
        check_rate(rate)
    except ValueError:
        raise typer.BadParameter(f"must be between 0 and 1, such as 0.05 or 5%; got {text}") from None
    return rate


FalseAccept = Annotated[
    float,
    typer.Option(parser=_rate, metavar="RATE", help="The fraction of impostors' clips that may get a name."),
]
Scorer = Annotated[str | None, typer.Option(metavar=SPEC, help="See `jaxgmm plugins`.")]
Embedder = Annotated[
    str | None,
    typer.Option(metavar=SPEC, help="A neural model to use beside the mixtures; see `jaxgmm plugins`."),
]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The same seed gives the same result.")]
Channel = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Use only this channel; 1 is the left.")
]
