"""The covariance families. A new one is an entry here, of a class that says how it is fitted."""

from jaxgmm.core.families.axial import Family
from jaxgmm.core.families.matrix import MatrixFamily

FAMILIES = {
    family.name: family
    for family in (
        Family("diag", lambda k, d: k * d, within="common-axes"),
        Family("spherical", lambda k, d: k, within="diag", equal_over="column"),
        Family("common-axes", lambda k, d: k * d + d * (d - 1) // 2, "semi-tied", "shared", orthogonal=True),
        Family("semi-tied", lambda k, d: k * d + d * (d - 1), "full", "shared"),
        MatrixFamily("tied", lambda k, d: d * (d + 1) // 2, "semi-tied", "shared", equal_over="component"),
        MatrixFamily("full", lambda k, d: k * (d * (d + 1) // 2), None, "own"),
    )
}


def family_named(name: str) -> Family:
    if not isinstance(name, str) or name not in FAMILIES:
        raise ValueError(f"covariance must be one of {', '.join(FAMILIES)}; got {name!r}")
    return FAMILIES[name]


def narrowest_holding(names: set[str]) -> Family:
    def holders(name: str | None) -> list[str]:
        return [] if name is None else [name, *holders(FAMILIES[name].within)]

    return FAMILIES[next(name for name in holders(min(names)) if all(name in holders(own) for own in names))]
