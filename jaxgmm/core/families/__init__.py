"""The covariance families. A new one is an entry here, of a class that says how it is fitted."""

from jaxgmm.core.families.base import Family
from jaxgmm.core.families.low_rank import LowRank
from jaxgmm.core.families.matrix import EqualVolumes, MatrixFamily, Proportional
from jaxgmm.core.families.orthogonal import OrthogonalFamily

FAMILIES = {
    family.name: family
    for family in (
        Family("EII", "E", "I", within="spherical"),
        Family("spherical", "V", "I", within="diag"),
        Family("EEI", "E", "E", within="VEI"),
        Family("VEI", "V", "E", within="diag"),
        Family("EVI", "E", "V", within="diag"),
        Family("diag", "V", "V", within="common-axes"),
        MatrixFamily("tied", "E", "E", "semi-tied", "shared"),
        Proportional("VEE", "V", "E", "semi-tied", "shared"),
        OrthogonalFamily("EVE", "E", "V", "VVE", "shared", orthogonal=True),
        OrthogonalFamily("VVE", "V", "V", "common-axes", "shared", orthogonal=True),
        OrthogonalFamily("EEV", "E", "E", "VEV", "own", orthogonal=True),
        OrthogonalFamily("VEV", "V", "E", "full", "own", orthogonal=True),
        EqualVolumes("EVV", "E", "V", "full", "own"),
        MatrixFamily("full", "V", "V", None, "own"),
        LowRank("low-rank", "V", "V", within="full"),
        Family("common-axes", "V", "V", "semi-tied", "shared", orthogonal=True),
        Family("semi-tied", "V", "V", "full", "shared"),
    )
}
# Celeux and Govaert's fourteen, simplest first.
CODES = {family.code: family for family in FAMILIES.values() if family.code}
assert len(CODES) == sum(bool(family.code) for family in FAMILIES.values()), "a new family needs code = None"
ONE_COLUMN_CODES = {"E": CODES["EII"], "V": CODES["VII"]}
_BY_ANY_NAME = FAMILIES | CODES | ONE_COLUMN_CODES


def family_named(name: str) -> Family:
    if not isinstance(name, str) or name not in _BY_ANY_NAME:
        words = [name for name in FAMILIES if name not in CODES]
        raise ValueError(f"covariance must be one of {', '.join([*words, *CODES])}; got {name!r}")
    return _BY_ANY_NAME[name]


def narrowest_holding(names: set[str]) -> Family:
    def holders(name: str | None) -> list[str]:
        return [] if name is None else [name, *holders(FAMILIES[name].within)]

    return FAMILIES[next(name for name in holders(min(names)) if all(name in holders(own) for own in names))]
