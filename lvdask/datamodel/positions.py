"""Recognising positions, identifiers and units by the names of columns."""

import re
from collections.abc import Iterable

from lvdask.core.errors import InputError

_VECTOR_WORDS = "points?|pos(itions?)?|coord(inate)?s?|xyz"
VECTOR_NAME = re.compile(f"(?i){_VECTOR_WORDS}")
IDENTIFIER_NAME = re.compile(r"(?i:(.*[\W_])?(p|particle|halo|desc)?ids?)|.*[a-z]I[Dd]s?")
_WORDS = f"{_VECTOR_WORDS}|cent(er|re|roid)|loc(ation)?|particleposition"

# In order of preference: a pattern for the key of the first axis, and the labels of all axes.
_AXIS_PATTERNS = [
    (re.compile("(?P<axis>x)"), "xyz"),
    (re.compile(f"({_WORDS})(?P<axis>x)"), "xyz"),
    (re.compile(f"(?P<axis>x)({_WORDS})"), "xyz"),
    (re.compile(f"({_WORDS})(?P<axis>0)"), "012"),
    (re.compile(f"({_WORDS})(?P<axis>1)"), "123"),
    (re.compile("(?P<axis>x)c"), "xyz"),
]
# An index, as in pos[0] and A[x], is not a unit.
_NAME_WITH_UNIT = re.compile(r"(.+?)\s*[(\[]\s*(?!(?:\d+|[xyz])\s*[)\]])([^()\[\]]+?)\s*[)\]]")


def split_unit(label: str) -> tuple[str, str]:
    """Split a label such as ``x (mm)`` into a name and a unit, which may be empty."""
    match = _NAME_WITH_UNIT.fullmatch(label)
    return (match[1], match[2]) if match else (label, "")


def find_position_columns(
    names: Iterable[str], vector_names: Iterable[str] = ()
) -> list[str] | None:
    """Return the two or three `names` that are axes, else one of `vector_names`, else None.

    Raises
    ------
    InputError
        If the third axis differs in case from the others, as in ``x, y, Z``.
    """
    names_by_key: dict[str, list[str]] = {}
    # Among names with one key, the shortest comes first, and lower case precedes upper case.
    for name in sorted(names, key=lambda name: (len(name), name.swapcase())):
        key = re.sub(r"[\W_]", "", split_unit(name)[0].lower())
        names_by_key.setdefault(key, []).append(name)
    for pattern, axis_labels in _AXIS_PATTERNS:
        for match in filter(None, map(pattern.fullmatch, names_by_key)):
            prefix, suffix = match.string[: match.start("axis")], match.string[match.end("axis") :]
            x_names, y_names, z_names = (
                names_by_key.get(prefix + label + suffix, []) for label in axis_labels
            )
            if y_names:
                return _match_axes(x_names, y_names, z_names)
    return next(([name] for name in vector_names if VECTOR_NAME.fullmatch(name)), None)


def _match_axes(x_names: list[str], y_names: list[str], z_names: list[str]) -> list[str]:
    """Choose one name from each non-empty list, preferring names of equal case and unit."""

    def get_style(name: str) -> tuple[bool, str]:
        stem, unit = split_unit(name)
        return stem.islower(), unit

    x_name = next((x for x in x_names if get_style(x) in map(get_style, y_names)), x_names[0])
    chosen = [x_name] + [
        next((name for name in names if get_style(name) == get_style(x_name)), names[0])
        for names in (y_names, z_names)
        if names
    ]
    if "".join(split_unit(name)[0] for name in chosen) in ("xyZ", "XYz"):
        raise InputError(
            f"{chosen[2]!r} differs in case from {chosen[0]!r} and {chosen[1]!r}, so it may be the "
            "third axis or another quantity (atomic number, metallicity, redshift): open the data "
            f"with positions={chosen} or positions={chosen[:2]}"
        )
    return chosen
