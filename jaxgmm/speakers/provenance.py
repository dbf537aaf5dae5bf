"""Whether saving a roster over a file would lose speech, or bring back speech that was erased."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from jaxgmm.speakers.backend.speech import Speech
from jaxgmm.storage import PathLike

# Each recording of each person, as their name and its hash.
Inventory = frozenset[tuple[str, str]]
MOST_NAMES_SHOWN = 5


def inventory(people: Mapping[str, Speech]) -> Inventory:
    return frozenset((name, key) for name, speech in people.items() for key in speech.recordings.hashes)


@dataclass(frozen=True)
class Provenance:
    """What a roster in memory knows of its past. Files keep none of it, so erasing leaves no trace.

    Attributes:
        loaded: what it held when it was loaded, from whichever file.
        saved: what it last wrote to each file.
        erased: what it was told to remove or replace.
        repeats: recordings that it left out because it has the same speech.
    """

    loaded: Inventory = frozenset()
    saved: Mapping[Path, Inventory] = field(default_factory=dict)
    erased: Inventory = frozenset()
    repeats: Inventory = frozenset()

    def after_change(self, erased: Inventory, repeats: Inventory = frozenset()) -> "Provenance":
        names = {name for name, _ in erased}
        kept = frozenset(item for item in self.repeats if item[0] not in names)
        return replace(self, erased=self.erased | erased, repeats=kept | repeats)

    def after_saving(self, path: PathLike, held: Inventory) -> "Provenance":
        return replace(self, saved={**self.saved, Path(path).resolve(): held})

    def check(self, path: PathLike, held: Inventory, on_disk: Inventory) -> None:
        """Refuses to replace ``on_disk`` with ``held`` if that would undo what this roster never saw done."""
        seen, names = self.saved.get(Path(path).resolve(), self.loaded), {name for name, _ in held}
        repeats = {item for item in self.repeats if item[0] in names}
        lost = on_disk - held - repeats - (self.erased & seen)
        revived = (held & seen) - on_disk
        harms = [f"lose {_describe(lost, held)}"] if lost else []
        harms += [f"bring back {_describe(revived, on_disk)} from an earlier copy"] if revived else []
        if harms:
            raise ValueError(
                f"saving over {path} would {' and '.join(harms)}; make the change within "
                "Roster.editing(path), or pass overwrite=True to replace the file"
            )


def _describe(items: Inventory, beside: Inventory) -> str:
    partly = {name for name, _ in beside}
    names = [f"speech of {n!r}" if n in partly else repr(n) for n in sorted({name for name, _ in items})]
    more = len(names) - MOST_NAMES_SHOWN
    return ", ".join(names[:MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
