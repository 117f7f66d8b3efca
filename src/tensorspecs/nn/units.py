"""The factors between the units of robots.

An angle is a dimension of its own here. General libraries take it for a plain number, and so would
turn percent into radians, or hertz into radians per second without the 2π.
"""

import math
import re
from collections import Counter

from tensorspecs.core.errors import SpecError

_ANGLE, _LENGTH, _TIME, _FORCE = {"angle": 1}, {"length": 1}, {"time": 1}, {"force": 1}
_DEGREE = math.pi / 180

#: The spellings of each unit, its size in radians, metres, seconds and newtons, and its dimensions.
_TABLE: list[tuple[str, float, dict[str, int]]] = [
    ("rad radian radians", 1, _ANGLE),
    ("mrad", 1e-3, _ANGLE),
    ("deg degree degrees °", _DEGREE, _ANGLE),
    ("rev turn turns", math.tau, _ANGLE),
    ("rpm RPM", math.tau / 60, {"angle": 1, "time": -1}),
    ("m metre metres meter meters", 1, _LENGTH),
    ("km", 1e3, _LENGTH),
    ("cm", 1e-2, _LENGTH),
    ("mm", 1e-3, _LENGTH),
    ("um µm", 1e-6, _LENGTH),
    ("in inch", 0.0254, _LENGTH),
    ("ft", 0.3048, _LENGTH),
    ("s sec", 1, _TIME),
    ("ms", 1e-3, _TIME),
    ("min", 60, _TIME),
    ("h", 3600, _TIME),
    ("N", 1, _FORCE),
    ("mN", 1e-3, _FORCE),
    ("kN", 1e3, _FORCE),
    ("Nm", 1, _FORCE | _LENGTH),
    ("mNm Nmm", 1e-3, _FORCE | _LENGTH),
]
_UNITS = {name: (size, powers) for names, size, powers in _TABLE for name in names.split()}
_POWER = re.compile(r"(\D+?)(?:\^(-?\d)|(\d))?")


def factor(unit: str | None, wanted: str | None) -> float:
    """What to multiply by to get from one unit to another. Equal texts need not be known units."""
    if (unit or None) == (wanted or None):
        return 1.0
    if not (unit and wanted):
        raise SpecError(f"only one side has a unit, {unit or wanted!r}; give both their units")
    (size, powers), (wanted_size, wanted_powers) = _read(unit), _read(wanted)
    if powers != wanted_powers:
        raise SpecError(f"{unit!r} cannot be converted to {wanted!r}")
    return size / wanted_size


def dimensions(unit: str | None) -> frozenset[tuple[str, int]]:
    """Equal for two units of one quantity."""
    return frozenset(_read(unit or "")[1].items())


def _read(unit: str) -> tuple[float, dict[str, int]]:
    """The size and the dimensions of a product or quotient such as `N*m` or `deg/s^2`."""
    size, total = 1.0, Counter[str]()
    text = unit.replace("**", "^").replace("²", "2").replace("³", "3")
    for position, product in enumerate(text.split("/")):
        for term in re.split(r"[\s*·.]+", product.strip()):
            match = _POWER.fullmatch(term)
            name, power = (match[1], int(match[2] or match[3] or 1)) if match else (term, 1)
            power *= -1 if position else 1
            own_size, powers = _UNITS.get(name, (1, {f"unknown {name}": 1}))
            size *= own_size**power
            total.update({dimension: power * n for dimension, n in powers.items()})
    return size, {dimension: power for dimension, power in total.items() if power}
