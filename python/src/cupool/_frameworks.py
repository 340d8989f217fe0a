"""The pools that the frameworks share: one of device memory and one of pinned memory for each device."""

import dataclasses
import os

from cupool import _native
from cupool._arguments import in_range, optional_device, size_limit


@dataclasses.dataclass(frozen=True)
class Statistics:
    """One pool at one moment."""

    live_bytes: int
    """Allocated and not freed."""
    cached_bytes: int
    """Taken from the driver but not live."""
    reserved_bytes: int
    """What the pool holds of the machine's memory."""
    peak_reserved_bytes: int
    allocations: int
    """Since the pool was created."""
    driver_calls: int
    """Allocations and frees that reached the driver pool, and pages mapped or unmapped."""


def statistics(device: int | None = None, *, pinned: bool = False) -> Statistics:
    """Reads the pool of `device`, by default the current one. All zero before its first allocation."""
    _native.release_postponed()
    kind = _native.Kind.pinned if pinned else _native.Kind.device
    return Statistics(*_native.statistics(kind, optional_device(device))[:-1])


def backing(device: int | None = None) -> str | None:
    """The backing of `device`, by default the current one: "pages", "driver_pool" or "plain".

    None before its first allocation.
    """
    return _native.backing(optional_device(device))


def trim(keep_bytes: int = 0) -> None:
    """Releases idle memory until each framework pool reserves at most `keep_bytes`, or has nothing idle left.

    Waits for the work that still uses freed memory, and so can invalidate an open graph capture.
    """
    _native.release_postponed()
    _native.trim(in_range("keep_bytes", keep_bytes))


def set_max_pool_size(size: int | str | None) -> None:
    if size is not None:
        _native.set_max_pool_size(size_limit(size))


def keep_nccl_from_registering_pages() -> None:
    """By default NCCL registers a captured collective's buffers, and takes each for one allocation."""
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
