"""These pydantic field types read sizes and durations as people type them."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer

_BYTES = {"b": 1.0, "byte": 1.0, "bytes": 1.0}
for _power, _letter in enumerate("kmgt", 1):
    _BYTES[f"{_letter}b"] = 1000.0**_power
    _BYTES |= dict.fromkeys((_letter, f"{_letter}i", f"{_letter}ib"), 1024.0**_power)

_SECONDS = {
    **dict.fromkeys(("us", "µs", "μs"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}

# A comma is a decimal mark only where it cannot be a thousands separator: 1,5 but not 1,500.
_TERM = r"([0-9]{1,18}(?:\.[0-9]{0,18}|,[0-9]{1,2})?|\.[0-9]{1,18})\s*([a-zµμ]+)\s*"


def _amount(value: Any, units: dict[str, float], example: str) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"write an amount with its unit, such as {example}")
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(r"[0-9]{1,18}(\.[0-9]+)?", text):
        return float(text)
    terms = re.findall(_TERM, text) if re.fullmatch(f"(?:{_TERM}){{1,4}}", text) else []
    if not terms or any(unit not in units for _, unit in terms):
        raise ValueError(f"write an amount with its unit, such as {example}")
    return sum(float(number.replace(",", ".")) * units[unit] for number, unit in terms)


def _parse_size(value: Any) -> Any:
    amount = _amount(value, _BYTES, "3GiB or 500MB")
    return round(amount) if isinstance(amount, float) and abs(amount) < 2.0**63 else amount


def format_size(size: int) -> str:
    """Return the shortest spelling that reads back as exactly `size` bytes."""
    units = {"TiB": 2**40, "GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10}
    return next((f"{size // n}{unit}" for unit, n in units.items() if size % n == 0), f"{size}B")


def round_size(size: float) -> str:
    """Return `size` bytes to a few figures, for messages."""
    units = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
    return next((f"{size / n:.4g} {unit}" for unit, n in units.items() if size >= n), f"{size} B")


Size = Annotated[int, Field(gt=0), BeforeValidator(_parse_size), PlainSerializer(format_size)]
Duration = Annotated[
    float,
    Field(gt=0, allow_inf_nan=False),
    BeforeValidator(lambda value: _amount(value, _SECONDS, "150ms, 2s or 5m")),
]
