"""Numbers, sizes and names as people write them. What could be read two ways is refused.

Each reader raises a `ValueError` that says what to write instead. The patterns also go into the
JSON Schema, so they keep to what Python and ECMAScript read alike.
"""

import numbers
import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from shardplan._documents.limits import MAX_MEMORY_BYTES, MAX_NAME_LENGTH
from shardplan._documents.messages import shown


def any_case(text: str) -> str:
    """A pattern for `text` in upper, lower or mixed case."""
    return "".join(f"[{c.upper()}{c.lower()}]" if c.isalpha() else c for c in text)


_DIGITS = r"(?:(?:0|[1-9](?:_?[0-9])*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
NUMBER_PATTERN = rf"^\s*([-+]?{_DIGITS})\s*$"
SIZE_PATTERN = rf"^\s*([-+]?{_DIGITS})\s*([kKmMgGtTpP](?:[iI][bB]?|[bB])|[bB])?\s*$"
PERCENT_PATTERN = rf"^\s*({_DIGITS})\s*%\s*$"
_TRUE, _FALSE = ("true", "yes", "on"), ("false", "no", "off")
FLAG_PATTERN = rf"^\s*(?:{'|'.join(map(any_case, _TRUE + _FALSE))})\s*$"
# A size below this must have its unit: a plain 16 is far more likely GiB than bytes.
MIN_PLAIN_SIZE = 1024

_NUMBER = re.compile(NUMBER_PATTERN)
_SIZE = re.compile(SIZE_PATTERN)
_DOTTED_THOUSANDS = re.compile(r"\s*[1-9][0-9]{0,2}\.[0-9]{3}\s*")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_LONGEST_NUMBER = 100


def _exact(value: object) -> Fraction:
    if isinstance(value, str):
        if len(value) <= _LONGEST_NUMBER and (match := _NUMBER.match(value)):
            return Fraction(Decimal(match[1]))
        raise ValueError(_number_fault(value))
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError(f"must be a number, not {shown(value)}")
    try:
        return Fraction(int(value) if isinstance(value, numbers.Integral) else float(value))
    except (ValueError, OverflowError):
        raise ValueError(f"must be a finite number, not {shown(value)}") from None


def _number_fault(text: str) -> str:
    if re.match(r"\s*[0-9.]+,[0-9]", text):
        return comma_fault(text)
    if len(text) <= _LONGEST_NUMBER and re.fullmatch(r"\s*0[0-9]+\s*", text):
        return f"{shown(text)} may be octal or decimal: leave out the leading zeros"
    return f"must be a number such as 40000000, 40_000_000 or 4e7, not {shown(text)}"


def comma_fault(text: str) -> str:
    plain, decimal = text.replace(",", ""), text.replace(",", ".", 1)
    other = f" or {shown(decimal)}" if text.count(",") == 1 and "." not in text else ""
    return f"the comma in {shown(text)} is ambiguous: write {shown(plain)}{other}"


def _check_range(number: Fraction | int, given: object, low: float, high: float) -> None:
    if number < low:
        raise ValueError(f"must be at least {low:,}, not {shown(given)}")
    if number > high:
        raise ValueError(f"{shown(given)} is over the limit of {high:,}")


def read_integer(low: int, high: int, value: object) -> int:
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, str) and _DOTTED_THOUSANDS.fullmatch(value):
        raise ValueError(
            f"the point in {shown(value)} is ambiguous: write a whole number without one, "
            f"such as {value.strip().replace('.', '')}"
        )
    number = _exact(value)
    _check_range(number, value, low, high)
    if number.denominator != 1:
        raise ValueError(f"must be a whole number, not {shown(value)}")
    return int(number)


def read_real(low: float, high: float, value: object) -> float:
    if (type(value) is float or type(value) is int) and low <= value <= high:
        return value + 0.0  # also turns -0.0 into 0.0
    # Comparing floats keeps a bound such as 1e-6, which no float is exactly, inside the range.
    number = _exact(value)
    _check_range(Fraction(float(number)) if abs(number) < 1e300 else number, value, low, high)
    return float(number)


def read_size(value: object) -> int:
    """Bytes, from a number of them or from `16GiB`, `16Gi` (binary) or `16GB` (decimal).

    Pydantic's `ByteSize` is not used, since it reads `1,5GiB` as one byte.
    """
    unit = None
    if isinstance(value, str):
        match = _SIZE.match(value) if len(value) <= _LONGEST_NUMBER else None
        if match is None:
            raise ValueError(_size_fault(value))
        digits, unit = match.groups()
    if unit is None:
        if 0 < (plain := _exact(value)) < MIN_PLAIN_SIZE:
            number = f"{float(plain):g}"
            raise ValueError(
                f"{number} needs a unit, such as {number}GiB, {number}MiB or {number}B"
            )
        return read_integer(0, MAX_MEMORY_BYTES, value)
    power = "BKMGTP".index(unit[0].upper())
    size = _exact(digits) * (1024 if "i" in unit.lower() else 1000) ** power
    _check_range(size, value, 0, MAX_MEMORY_BYTES)
    if size.denominator != 1 and power == 0:
        raise ValueError(f"must be a whole number of bytes, not {shown(value)}")
    return int(size)


def _size_fault(text: str) -> str:
    if re.match(r"\s*[0-9.]+,[0-9]", text):
        return comma_fault(text)
    if re.match(r"\s*0[0-9]", text):
        return f"{shown(text)} has leading zeros. If it is the end of a size, take out its commas"
    if match := re.fullmatch(r"\s*([0-9.]{1,20})\s{0,9}([kmgtpKMGTP])([a-zA-Z]{0,10})\s*", text):
        stem = match[1] + match[2].upper()
        cause = "has no known unit" if match[3] else "may be binary or decimal"
        return f"{shown(text)} {cause}: write {stem}iB or {stem}B"
    return f"must be a size such as 16GiB, 500MB or a number of bytes, not {shown(text)}"


def read_percent(text: str) -> Fraction:
    """`10%` as a tenth. The sign is needed, since 1 could be all or a hundredth."""
    if len(text) > _LONGEST_NUMBER or not (match := re.match(PERCENT_PATTERN, text)):
        raise ValueError(f"must be a percentage such as 10% or 2.5%, not {shown(text)}")
    return _exact(match[1]) / 100


def write_size(count: int) -> int | str:
    """The spelling that `read_size` reads back."""
    return f"{count}B" if 0 < count < MIN_PLAIN_SIZE else count


@lru_cache(maxsize=1024)  # Thousands of ranks have only a few sizes.
def short_size(count: int) -> str | None:
    """The shortest spelling that reads as exactly `count` bytes, such as `22.5GiB` or `500MB`.

    There is none if it would take more than two decimals, or more than six digits.
    """
    spellings = []
    for unit in ("TiB", "GiB", "MiB", "KiB", "TB", "GB", "MB", "KB"):
        size = read_size(f"1{unit}")
        number = f"{round(count / size, 2):g}"
        if 1 <= float(number) < 10**6 and int(Fraction(number) * size) == count:
            spellings.append(number + unit)
    return min(spellings, key=len, default=None)


def read_flag(value: object) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and (word := value.strip().lower()) in _TRUE + _FALSE:
        return word in _TRUE
    raise ValueError(f"must be true or false, not {shown(value)}")


def read_text(value: object) -> str:
    if not isinstance(value, str):
        scalar = value is None or isinstance(value, int | float)
        hint = "; if that is a name, put it in quotes" if scalar else ""
        raise ValueError(f"must be text, not {shown(value)}{hint}")
    if len(value) > MAX_NAME_LENGTH:
        raise ValueError(f"{len(value):,} characters are over the limit of {MAX_NAME_LENGTH}")
    if not value.isprintable() and _UNSTORABLE.search(value):
        raise ValueError(f"{shown(value)} has a NUL or half a surrogate pair, which is not text")
    return value


def read_name(value: object) -> str:
    if not (name := read_text(value)):
        raise ValueError("must not be empty")
    return name
