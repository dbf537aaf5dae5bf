"""The names that people may be enrolled under."""

import unicodedata
from collections.abc import Collection, Iterable

from jaxgmm.speakers.audio.corpus import canonical

LONGEST_NAME = 200


def check_names(names: Iterable[str], enrolled: Collection[str]) -> None:
    """A new name may not pass for another. Only the user knows if it is that person or a namesake."""
    spellings = {_plain(name): name for name in enrolled}
    for name in map(canonical, names):
        unprintable = any(unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") for character in name)
        if unprintable or not name.strip() or len(name) > LONGEST_NAME:
            raise ValueError(f"a name must be 1 to {LONGEST_NAME} printable characters; got {name!r}")
        if name not in enrolled and (other := spellings.setdefault(_plain(name), name)) != name:
            raise ValueError(
                f"the names {name!r} and {other!r} differ only by case or spacing; use {other!r} if they "
                "are one person, and a distinct name if they are two"
            )


def known_name(name: str, enrolled: Collection[str]) -> str:
    if canonical(name) in enrolled:
        return canonical(name)
    hints = [f"; there is {other!r}" for other in enrolled if _plain(other) == _plain(name)]
    raise ValueError(f"nobody named {name!r} is enrolled{''.join(hints)}")


def passes_for(name: str, enrolled: Collection[str]) -> bool:
    return _plain(name) in map(_plain, enrolled)


def _plain(name: str) -> str:
    folded = unicodedata.normalize("NFKD", name).casefold()
    return "".join(c for c in folded if not c.isspace() and unicodedata.category(c) != "Cf")
