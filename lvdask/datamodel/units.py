"""Units of length."""

from collections.abc import Sequence

METRES = {
    spelling: metres
    for metres, spellings in {
        1e3: "km kilometer kilometre",
        1.0: "m meter metre gpm",
        0.3048: "ft foot feet",
        0.1: "dm decimeter decimetre",
        0.0254: "in inch inche",
        1e-2: "cm centimeter centimetre",
        1e-3: "mm millimeter millimetre",
        1e-6: "um µm μm micron micrometer micrometre",
        1e-9: "nm nanometer nanometre",
        1e-10: "angstrom å",
        1e-12: "pm picometer picometre",
    }.items()
    for spelling in spellings.split()
}
"""Metres per unit, by its name in lower case and without a plural s."""


def get_metres(unit: str) -> float | None:
    """Return the length of `unit` in metres, or None if it is not a known unit of length."""
    unit = unit.strip()
    if unit == "Mm":
        return 1e6
    return None if unit == "ms" else METRES.get(unit.lower().removesuffix("s"))


def unify_units(units: Sequence[str]) -> tuple[list[float], list[str]]:
    """Convert all lengths among `units` to the first of them; return the factors and new units."""
    lengths = [get_metres(unit) for unit in units]
    target = next((k for k, length in enumerate(lengths) if length), 0)
    return (
        [length / (lengths[target] or 1) if length else 1.0 for length in lengths],
        [units[target] if length else unit for length, unit in zip(lengths, units, strict=True)],
    )
