"""Tables, JSON lines and errors. Users' text is printed as text, never as markup or controls."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Annotated, Any

import typer

from jaxgmm.display import print_columns, printable
from jaxgmm.speakers import BadRecording, BadRecordings

FAILED, WRONG_USAGE, REJECTED = 1, 2, 3
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]


class UsageError(ValueError):
    """The command itself is wrong, whatever the files hold."""


def say(text: str) -> None:
    print(printable(text), flush=True)


def warn(text: object, kind: str = "error") -> None:
    print(f"{kind}: {printable(text)}", file=sys.stderr, flush=True)


def emit(record: Mapping[str, Any]) -> None:
    print(json.dumps(record, allow_nan=False), flush=True)


def report_bad(error: BadRecording, as_json: bool) -> None:
    if as_json:
        emit({"file": error.name, "error": error.reason})
    warn(error)


def clock(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"


def table(columns: Mapping[str, Sequence[Any]], left: Sequence[str] = ()) -> None:
    print_columns(columns.items(), left)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        try:
            command(*arguments, **options)
        except BrokenPipeError:
            raise
        except (ValueError, OSError) as error:
            for line in _lines(error):
                warn(line)
            raise typer.Exit(WRONG_USAGE if isinstance(error, UsageError) else FAILED) from None

    return run


def _lines(error: Exception) -> Sequence[object]:
    if isinstance(error, BadRecordings):
        return error.errors
    return [f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error]
