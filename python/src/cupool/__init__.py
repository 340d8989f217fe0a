"""cupool's CUDA memory pools as the allocator of PyTorch and CuPy.

Call `cupool.torch.install()` or `cupool.cupy.install()`. Importing needs neither framework, and no GPU.
"""

import ctypes as _ctypes
import dataclasses as _dataclasses
import os as _os
import pathlib as _pathlib

from cupool import _native
from cupool import cupy as cupy
from cupool import torch as torch

# Without the two modules, which would hide the frameworks after `from cupool import *`.
__all__ = ["Statistics", "backing", "start_trace", "statistics", "stop_trace", "trim"]


@_dataclasses.dataclass(frozen=True)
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
    values = (_ctypes.c_uint64 * len(_dataclasses.fields(Statistics)))()
    _native.check(_native.library.cupool_statistics(_native.device_index(device), pinned, values))
    return Statistics(*values)


def backing(device: int | None = None) -> str | None:
    """Where the memory of `device`, by default the current one, comes from: "pages" or "driver_pool".

    None before its first allocation.
    """
    name = _ctypes.c_char_p()
    _native.check(_native.library.cupool_backing(_native.device_index(device), _ctypes.byref(name)))
    return None if name.value is None else name.value.decode()


def trim(keep_bytes: int = 0) -> None:
    """Releases idle memory until each pool reserves at most `keep_bytes`, or has nothing idle left.

    Waits for the work that still uses freed memory, and so can invalidate an open graph capture.
    """
    _native.check(_native.library.cupool_trim(_native.in_range("keep_bytes", keep_bytes)))


def start_trace(path: str | _os.PathLike[str]) -> None:
    """Records every allocation and free for cupool-replay, and ends any trace in progress.

    The first pool used gets `path`, and each other one a file beside it.
    Raises `OSError` if the file cannot be made.
    """
    encoded = _os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(f"cupool: the path {path!r} contains a null byte")
    _native.check(_native.library.cupool_start_trace(encoded))


def stop_trace() -> list[_pathlib.Path]:
    """Ends the trace and returns its files."""
    files: list[bytes] = []
    _native.check(_native.library.cupool_stop_trace(_native.FileCallback(files.append)))
    return [_pathlib.Path(_os.fsdecode(file)) for file in files]
