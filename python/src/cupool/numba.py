"""cupool as Numba's manager of device memory. `NUMBA_CUDA_MEMORY_MANAGER=cupool.numba` does as `install`."""

import ctypes
import weakref
from typing import Any

from numba import cuda

from cupool import _frameworks, _native

__all__ = ["MemoryManager", "install"]


class MemoryManager(cuda.GetIpcHandleMixin, cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Allocates from the pool that the frameworks share.

    Numba names no stream. So an array is usable at once on all, and is reused after all work before its free.
    """

    interface_version = 1

    def initialize(self) -> None:
        _frameworks.keep_nccl_from_registering_pages()

    def memalloc(self, size: int) -> Any:
        held = [_native.allocate_for_any_stream(int(self.context.device.id), size)]
        return cuda.MemoryPointer(
            weakref.proxy(self.context),
            ctypes.c_void_p(held[0].address),
            size,
            finalizer=lambda: self.deallocations.add_item(
                list.clear, held, size
            ),  # `defer_cleanup` holds it up.
        )

    def get_memory_info(self) -> Any:
        return cuda.MemoryInfo(*cuda.cudadrv.driver.driver.cuMemGetInfo())

    def get_ipc_handle(self, memory: Any) -> Any:
        if _frameworks.backing(int(self.context.device.id)) != "plain":
            raise RuntimeError(
                "cupool: Numba's IPC handles need CUPOOL_BACKING=plain; or send a buffer of a shareable pool"
            )
        return super().get_ipc_handle(memory)


_numba_memory_manager = MemoryManager


def install(*, max_pool_size: int | None = None) -> None:
    """Makes cupool allocate Numba's device arrays. Raises `RuntimeError` if Numba has made a context already.

    `max_pool_size` limits each device's pool, in bytes; 0 is no limit, and None leaves it as it is.
    """
    contexts = [device.primary_context for device in cuda.cudadrv.driver.driver.devices.values()]
    if any(context and not isinstance(context.memory_manager, MemoryManager) for context in contexts):
        raise RuntimeError("cupool: too late to replace Numba's memory manager: call install() first")
    _frameworks.set_max_pool_size(max_pool_size)
    cuda.set_memory_manager(MemoryManager)
