"""Byte counts as people write and read them."""

import math
import re
from fractions import Fraction
from numbers import Real

from onecopy.errors import ArgumentError

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) *(?:([kmgtp])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(size: object) -> int:
    """Return the bytes in a number, or in text such as "80GB" (powers of 1000) or "80GiB" (of 1024)."""
    if (
        isinstance(size, Real)
        and not isinstance(size, bool)
        and (size == 0 or not size < 1)
        and size < math.inf
    ):
        return int(math.floor(size))  # noqa: RUF046
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, binary = match.groups()
        power = " kmgtp".index((prefix or " ").lower())
        return int(Fraction(number) * (1024 if binary else 1000) ** power)
    raise ArgumentError(
        f"{size!r} is not a size.", remedy="Give a number of bytes, or text such as '80GB' or '80GiB'."
    )


def format_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if abs(nbytes) < 999.95:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"
