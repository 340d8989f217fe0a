"""cupool's CUDA memory pools: for buffers of your own, and as the allocator of PyTorch, CuPy and others.

Make a `DeviceMemoryPool`, or call `cupool.torch.install()` or `cupool.cupy.install()`. Importing needs no
framework, and no GPU.
"""

import importlib as _importlib
import os as _os
import pathlib as _pathlib
import typing as _typing

from cupool import _native, _reachable, _torch_receiving
from cupool import cupy as cupy
from cupool import ipc as ipc
from cupool import torch as torch
from cupool._buffer import Buffer
from cupool._checks import MemoryFault, MemoryFaultError, check, leak_report
from cupool._errors import CudaError, OutOfMemoryError, SharingError, SharingTimeoutError
from cupool._frameworks import Statistics, backing, statistics, trim
from cupool._pools import DeviceMemoryPool, ManagedMemoryPool, MemoryPool, PinnedMemoryPool, PoolStatistics
from cupool._regions import region, sleep, wake

# Without the modules, which would hide the frameworks after `from cupool import *`.
__all__ = [
    "Buffer",
    "CudaError",
    "DeviceMemoryPool",
    "ManagedMemoryPool",
    "MemoryFault",
    "MemoryFaultError",
    "MemoryPool",
    "OutOfMemoryError",
    "PinnedMemoryPool",
    "PoolStatistics",
    "SharingError",
    "SharingTimeoutError",
    "Statistics",
    "backing",
    "check",
    "leak_report",
    "region",
    "sleep",
    "start_trace",
    "statistics",
    "stop_trace",
    "trim",
    "wake",
]

_torch_receiving.install()
_reachable.note_at_exit()

if _typing.TYPE_CHECKING:
    from cupool import cuda_core as cuda_core
    from cupool import numba as numba
else:

    def __getattr__(name: str) -> object:
        """These two modules import their libraries."""
        if name in ("cuda_core", "numba"):
            return _importlib.import_module(f"cupool.{name}")
        raise AttributeError(f"module 'cupool' has no attribute {name!r}")


def start_trace(path: str | _os.PathLike[str]) -> None:
    """Records every allocation and free for cupool-replay, and ends any trace in progress.

    The first pool used gets `path`, and each other one a file beside it.
    Raises `OSError` if the file cannot be made.
    """
    encoded = _os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(f"cupool: the path {path!r} contains a null byte")
    _native.start_trace(encoded)


def stop_trace() -> list[_pathlib.Path]:
    """Ends the trace and returns its files."""
    return [_pathlib.Path(_os.fsdecode(file)) for file in _native.stop_trace()]
