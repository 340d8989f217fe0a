"""What the allocators of native/bindings/cupy.hpp need of CuPy."""

import os

import cupy

from cupool._errors import warn

current_stream = cupy.cuda.get_current_stream
set_device = cupy.cuda.runtime.setDevice
Stream = cupy.cuda.Stream
UnownedMemory = cupy.cuda.UnownedMemory
MemoryPointer = cupy.cuda.MemoryPointer
PinnedMemoryPointer = cupy.cuda.PinnedMemoryPointer


class OutOfMemoryError(cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
    """What CuPy's users catch, with cupool's message."""

    def __init__(self, message: str) -> None:
        MemoryError.__init__(self, message)

    __reduce__ = MemoryError.__reduce__


class PinnedOutOfMemoryError(OutOfMemoryError, cupy.cuda.runtime.CUDARuntimeError):  # type: ignore[misc]
    """Also what CuPy's own pinned pool raises. Only on that does an upload go on without pinned memory."""

    status = 2  # cudaErrorMemoryAllocation


def limit_from_environment() -> int:
    """For the current device. 0 is none."""
    return int(cupy.cuda.MemoryPool().get_limit()) if os.environ.get("CUPY_GPU_MEMORY_LIMIT") else 0


def warn_of_copies(first: int, second: int) -> None:
    warn(
        f"cupool: CuPy may fail to copy between devices {first} and {second}, which have no peer access, "
        "unless their memory is plain: call cupool.cupy.install() before any allocation and leave "
        "CUPOOL_BACKING unset, or set it to plain",
        stacklevel=2,
    )
