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
    host_bytes: int = dataclasses.field(default=0, kw_only=True)
    """Of the live bytes: overflowed, or kept during a sleep."""


def statistics(device: int | None = None, *, pinned: bool = False) -> Statistics:
    """Reads the pool of `device`, by default the current one. All zero before its first allocation."""
    _native.release_postponed()
    kind = _native.Kind.pinned if pinned else _native.Kind.device
    figures = _native.statistics(kind, optional_device(device))
    return Statistics(*figures[:6], host_bytes=figures[7])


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


def require_pages_for(setting: str) -> None:
    if (chosen := os.environ.get("CUPOOL_BACKING")) in ("driver_pool", "plain"):
        raise ValueError(f"cupool: {setting} needs the backing pages, but CUPOOL_BACKING is {chosen}")


def set_sizes(max_pool_size: int | str | None, overflow_size: int | str | None) -> None:
    """None leaves one as it is."""
    limit, overflow = size_limit(max_pool_size), size_limit(overflow_size, "overflow_size")
    if overflow:
        require_pages_for("overflow_size")
    if max_pool_size is not None:
        _native.set_max_pool_size(limit)
    if overflow_size is not None:
        _native.set_overflow_size(overflow)


def keep_nccl_from_registering_pages() -> None:
    """By default NCCL registers a captured collective's buffers, and takes each for one allocation."""
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
