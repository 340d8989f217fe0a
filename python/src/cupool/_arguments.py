"""Checks whose errors name the argument, and sizes as people write them."""

import operator
import sys
from typing import SupportsIndex

from cupool import _native

LARGEST_ADDRESS = 2**64 - 1


def in_range(name: str, value: SupportsIndex, largest: int = sys.maxsize) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"cupool: {name} must be an integer, not {value!r}") from None
    if not 0 <= number <= largest:
        raise ValueError(f"cupool: {name} must be between 0 and {largest}, not {number}")
    return number


def size_limit(value: SupportsIndex | str | None, name: str = "max_pool_size") -> int | float:
    """A limit for the native module, to which a float is a percentage."""
    if not isinstance(value, str):
        return 0 if value is None else in_range(name, value)
    percent = _native.parse_percentage(value) if value.isascii() else None
    if percent is None:
        raise ValueError(
            f"cupool: {name} must be a number of bytes, or a percentage above 0 and up to 100, "
            f'such as "80%", not {value!r}'
        )
    return percent


def written_size(text: str, name: str) -> int | str:
    """Of a flag or a variable, as the C++ library reads one. Gives what `size_limit` takes."""
    if text == "max":
        return sys.maxsize
    if text.isascii() and (size := _native.parse_size(text)) is not None:
        return min(size, sys.maxsize)
    if text.isascii() and _native.parse_percentage(text) is not None:
        return text
    raise ValueError(
        f"cupool: {name} must be max, a size such as 512MiB or 1.5GiB, or a percentage above 0 and up to "
        f"100, such as 80%, not {text!r}"
    )


def size_text(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def ordinal(name: str, value: SupportsIndex) -> int:
    """Of a device, a node or a descriptor."""
    return in_range(name, value, 2**31 - 1)


def optional_device(device: SupportsIndex | None) -> int | None:
    return None if device is None else ordinal("device", device)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, int) or value not in (False, True):
        raise TypeError(f"cupool: {name} must be True or False, not {value!r}")
    return bool(value)
