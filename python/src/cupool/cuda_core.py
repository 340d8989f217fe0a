"""cupool as a cuda.core memory resource."""

from typing import Any

from cuda import core

from cupool import _frameworks, _native, _streams
from cupool._arguments import in_range, optional_device

__all__ = ["MemoryResource"]


class MemoryResource(core.MemoryResource):  # type: ignore[misc]
    """Allocates from the pool that the frameworks share on `device`, by default the current one."""

    is_device_accessible = True
    is_host_accessible = False
    is_managed = False

    def __init__(self, device: int | None = None) -> None:
        self._device = _native.resolve_device(optional_device(getattr(device, "device_id", device)))
        _frameworks.keep_nccl_from_registering_pages()

    @property
    def device_id(self) -> int:
        return self._device

    def allocate(self, size: int, stream: Any = None) -> Any:
        """Gives a `cuda.core.Buffer`, which is freed on `stream` unless it is closed on another."""
        stream = core.Device(self._device).default_stream if stream is None else stream
        address = _native.allocate(self._device, in_range("size", size), _streams.handle_of(stream))
        try:
            return core.Buffer.from_handle(address, size, self, stream=stream)
        except BaseException:
            self.deallocate(address, size, stream)
            raise

    def deallocate(self, ptr: Any, size: int, stream: Any = None) -> None:
        _native.deallocate(self._device, int(ptr), size, _streams.handle_of(stream))
