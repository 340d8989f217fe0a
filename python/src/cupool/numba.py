"""cupool as Numba's manager of device memory. `NUMBA_CUDA_MEMORY_MANAGER=cupool.numba` does as `install`."""

import ctypes
import weakref
from typing import Any

from numba import cuda

from cupool import _checks, _frameworks, _native

__all__ = ["MemoryManager", "install"]


class MemoryManager(cuda.GetIpcHandleMixin, cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Gives each array a whole allocation of the pool that the frameworks share, as Numba's IPC handles need.

    Numba names no stream. So an array is usable at once on all, and is reused after all work before its free.
    """

    interface_version = 1

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._live: dict[object, int] = {}  # A reset frees them, so an address would not do as the key.

    @property
    def _device(self) -> int:
        return int(self.context.device.id)

    def initialize(self) -> None:
        _native.expect_other_streams()
        _frameworks.keep_nccl_from_registering_pages()

    def memalloc(self, size: int) -> Any:
        key, address = object(), _native.allocate_dedicated(self._device, size)
        self._live[key] = address
        return cuda.MemoryPointer(
            weakref.proxy(self.context),
            ctypes.c_void_p(address),
            size,
            # `defer_cleanup` holds it up.
            finalizer=lambda: self.deallocations.add_item(self._free, key, size),
        )

    def _free(self, key: object) -> None:
        if address := self._live.pop(key, None):
            _native.free_dedicated(self._device, address)

    def reset(self) -> None:
        """Frees all arrays, as Numba's own manager does, and gives the GPU the pool's unused memory."""
        super().reset()
        for key in list(self._live):
            self._free(key)
        _native.empty_pool(_native.Kind.device, self._device)

    def get_memory_info(self) -> Any:
        return cuda.MemoryInfo(*cuda.cudadrv.driver.driver.cuMemGetInfo())


_numba_memory_manager = MemoryManager


def install(
    *,
    max_pool_size: int | str | None = None,
    overflow_size: int | str | None = None,
    checks: _checks.Checks = False,
) -> None:
    """Makes cupool allocate Numba's device arrays. Raises `RuntimeError` if Numba has made a context already.

    `max_pool_size` limits each device's pool, in bytes or as a percentage such as "80%". 0 is no limit, and
    None leaves it as it is. `overflow_size` is given in the same way: the most host memory that may stand in
    for each device's when an allocation would otherwise fail. 0 is none.
    `checks` finds overruns, uses after free and leaks: see `cupool.check`. "all" covers every byte of large
    blocks too. False leaves it as it is.
    """
    contexts = [device.primary_context for device in cuda.cudadrv.driver.driver.devices.values()]
    if any(context and not isinstance(context.memory_manager, MemoryManager) for context in contexts):
        raise RuntimeError("cupool: too late to replace Numba's memory manager: call install() first")
    _checks.switch_on(checks)
    _frameworks.set_sizes(max_pool_size, overflow_size)
    cuda.set_memory_manager(MemoryManager)
