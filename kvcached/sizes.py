"""Sizes as people write and read them."""

import re
from dataclasses import dataclass
from fractions import Fraction

from kvcached.errors import SettingError

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
MAX_BYTES = 1 << 50
ACCEPTED = "a size such as 512M, 2GiB or 1.5 gb, a number of bytes, or a share such as 25%"

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:(%)|([kmgt])(?:i?b?)|b?)", re.I)


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a share of a device that is not known yet."""

    bytes: int = 0
    share: float = 0.0

    def of(self, device_bytes: int) -> int:
        return self.bytes + int(self.share * device_bytes)


def parse_size(value: str | int) -> Size:
    """Read a size. All units are powers of 1024."""
    if match := _SIZE.fullmatch(str(value).strip()):
        number, percent, unit = Fraction(match[1]), match[2], match[3]
        if percent and number <= 100:
            return Size(share=float(number / 100))
        count = number * 1024 ** ("kmgt".index(unit.lower()) + 1 if unit else 0)
        # "1.5" is a size whose unit was forgotten, not a byte and a half.
        if not percent and count <= MAX_BYTES and (unit or number.denominator == 1):
            return Size(bytes=int(count))
    raise SettingError(f"{value!r} is not a size: use {ACCEPTED}.")


def format_size(count: int) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", GiB), ("MiB", MiB), ("KiB", KiB)):
        if abs(count) >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"
