"""Turns as RTTM, the format that diarization is scored in."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count
from pathlib import PurePath

from jaxgmm.display import printable
from jaxgmm.speakers.answers import Turn


def to_rttm(recordings: Mapping[str, Sequence[Turn]]) -> str:
    """The text of an RTTM file, with a line for each turn.

    Args:
        recordings: each file's turns. A file's id is its name without the suffix.

    Returns:
        The text. Spaces in ids and names become ``_``, and a number keeps equal ones apart.

    Example:
        >>> print(jaxgmm.speakers.to_rttm({"call.wav": [jaxgmm.speakers.Turn(0.5, 2.0, "ann")]}), end="")
        SPEAKER call 1 0.500 1.500 <NA> <NA> ann <NA> <NA>
    """
    files = _fields(recordings, [PurePath(file).stem for file in recordings])
    names = sorted({turn.speaker for turns in recordings.values() for turn in turns})
    speakers = _fields(names, names)
    return "".join(
        f"SPEAKER {files[file]} 1 {start:.3f} {end - start:.3f} <NA> <NA> {speakers[speaker]} <NA> <NA>\n"
        for file, turns in recordings.items()
        for start, end, speaker in turns
    )


def _fields(keys: Iterable[str], texts: list[str]) -> dict[str, str]:
    """Spaces would split a field, and a quote would join some. No two keys get one field."""
    plain = [printable(re.sub(r'[\s"]', "_", text)) or "_" for text in texts]
    untouched = {text for text, field in zip(texts, plain, strict=True) if text == field}
    used: set[str] = set()
    fields = {}
    for key, text, field in zip(keys, texts, plain, strict=True):
        spellings = chain([field], (f"{field}_{number}" for number in count(2)))
        fields[key] = next(s for s in spellings if s not in used and (s == text or s not in untouched))
        used.add(fields[key])
    return fields
