"""CuPy's allocator of pinned memory, and what native/bindings/cupy.hpp needs for that of device memory."""

import gc
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import cupy

from cupool import _native

current_stream = cupy.cuda.get_current_stream
UnownedMemory = cupy.cuda.UnownedMemory
MemoryPointer = cupy.cuda.MemoryPointer


class OutOfMemoryError(cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
    """What CuPy's users catch, with cupool's message."""

    def __init__(self, message: str) -> None:
        MemoryError.__init__(self, message)

    __reduce__ = MemoryError.__reduce__


class PinnedOutOfMemoryError(OutOfMemoryError, cupy.cuda.runtime.CUDARuntimeError):  # type: ignore[misc]
    """Also what CuPy's own pinned pool raises. Only on that does an upload go on without pinned memory."""

    status = 2  # cudaErrorMemoryAllocation


def warn_of_copies(first: int, second: int) -> None:
    warnings.warn(
        f"cupool: CuPy may fail to copy between devices {first} and {second}, which have no peer access, "
        "unless their memory is plain: call cupool.cupy.install() before any allocation and leave "
        "CUPOOL_BACKING unset, or set it to plain",
        RuntimeWarning,
        stacklevel=2,
    )


def _allocate_pinned(device: int, size: int) -> int:
    try:
        return _native.allocate_pinned(device, size)
    except MemoryError:
        gc.collect()
    try:
        return _native.allocate_pinned(device, size)
    except MemoryError as error:
        raise PinnedOutOfMemoryError(str(error)) from None


class _PinnedBlock(cupy.cuda.PinnedMemory):  # type: ignore[misc]
    """Usable by the CPU at once. Its reuse waits for the stream that is current when it is freed."""

    ptr = 0

    def __init__(self, size: int) -> None:
        self.size = size
        self._device = _native.resolve_device(None)
        self._process = os.getpid()
        if size != 0:
            self.ptr = _allocate_pinned(self._device, size)

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # In a forked child, even asking for the stream can fail.
        if self.ptr != 0 and not finalizing() and self._process == os.getpid():
            stream = current_stream(self._device).ptr
            _native.deallocate(_native.Kind.pinned, self._device, self.ptr, self.size, stream)


def allocate_pinned(size: int) -> Any:
    return cupy.cuda.PinnedMemoryPointer(_PinnedBlock(size), 0)
