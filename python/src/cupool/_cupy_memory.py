"""CuPy's two allocator callables. Its C hooks carry no stream, so these are in Python."""

import gc
import sys
from collections.abc import Callable
from os import getpid
from threading import get_ident
from typing import Any

import cupy

from cupool import _native

_LEGACY_STREAM = 1
_PER_THREAD_STREAM = 2

_library = _native.library
_current_device = cupy.cuda.runtime.getDevice
_current_stream = cupy.cuda.get_current_stream

# The stream of each live block. If only the block held it, the cycle collector could destroy it first.
_streams: dict[int, Any] = {}


class OutOfMemoryError(cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
    """What CuPy's users catch, with cupool's message."""

    def __init__(self, message: str) -> None:
        MemoryError.__init__(self, message)

    __reduce__ = MemoryError.__reduce__


def _try_again(allocate: Callable[..., int | None], *arguments: int) -> int:
    """After a failure. Like CuPy's own pool, frees the arrays in reference cycles before it gives up."""
    error = _native.last_error()
    if isinstance(error, MemoryError):
        gc.collect()
        if pointer := allocate(*arguments):
            return pointer
        error = _native.last_error()
    raise OutOfMemoryError(str(error)) if isinstance(error, MemoryError) else error


class _DeviceBlock(cupy.cuda.BaseMemory):  # type: ignore[misc]
    """Is freed on the stream that allocated it, as in CuPy's own pool."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.device_id = device = _current_device()
        if size == 0:
            return
        stream = _current_stream(device)
        self.ptr = pointer = _library.cupool_allocate(size, device, stream.ptr) or _try_again(
            _library.cupool_allocate, size, device, stream.ptr
        )
        self._thread = get_ident()
        _streams[pointer] = stream

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.ptr == 0 or finalizing():
            return
        stream = _streams.pop(self.ptr)
        handle = stream.ptr
        if handle == _PER_THREAD_STREAM and self._thread != get_ident():
            handle = _LEGACY_STREAM  # The other thread's stream has no name here, but this one waits for it.
        _library.cupool_free(self.ptr, self.size, self.device_id, handle)


class _PinnedBlock(cupy.cuda.PinnedMemory):  # type: ignore[misc]
    """Usable by the CPU at once. Its reuse waits for the stream that is current when it is freed."""

    ptr = 0

    def __init__(self, size: int) -> None:
        self.size = size
        self._device = _current_device()
        if size != 0:
            self.ptr = _library.cupool_allocate_pinned(size, self._device) or _try_again(
                _library.cupool_allocate_pinned, size, self._device
            )
            self._process = getpid()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # In a forked child, even asking for the stream can fail.
        if self.ptr != 0 and not finalizing() and self._process == getpid():
            _library.cupool_free_pinned(self.ptr, self.size, self._device, _current_stream(self._device).ptr)


def allocate_device(size: int) -> Any:
    return cupy.cuda.MemoryPointer(_DeviceBlock(size), 0)


def allocate_pinned(size: int) -> Any:
    return cupy.cuda.PinnedMemoryPointer(_PinnedBlock(size), 0)
