"""Lets cupool hear of CuPy's captures, and stand in for its default pools."""

import functools
from typing import Any

import cupy

from cupool import _checks, _frameworks, _native

_NO_LIMIT = 2**64 - 1


class MemoryPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """Answers for cupool's pool of the current device, and for `earlier`, which has the older arrays."""

    def __init__(self, earlier: Any, allocate: Any) -> None:
        super().__init__()
        self._earlier, self._allocate = earlier, allocate

    def malloc(self, size: int) -> Any:
        return self._allocate(size)

    def free_all_blocks(self, stream: Any = None) -> None:
        self._earlier.free_all_blocks(stream)
        _native.empty_pool(_native.Kind.device, cupy.cuda.runtime.getDevice())

    def used_bytes(self) -> int:
        return int(self._earlier.used_bytes()) + _frameworks.statistics().live_bytes

    def free_bytes(self) -> int:
        return int(self._earlier.free_bytes()) + _frameworks.statistics().cached_bytes

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        self._earlier.set_limit(size, fraction)  # It checks the arguments.
        self._allocate(1)  # The first array applies CUPY_GPU_MEMORY_LIMIT, which this overrides.
        _native.set_limit(cupy.cuda.runtime.getDevice(), self._earlier.get_limit() or _NO_LIMIT)

    def get_limit(self) -> int:
        limit = _native.limit(cupy.cuda.runtime.getDevice())
        return int(self._earlier.get_limit()) if limit == _NO_LIMIT else limit


class PinnedMemoryPool(cupy.cuda.PinnedMemoryPool):  # type: ignore[misc]
    def __init__(self, earlier: Any, allocate: Any) -> None:
        super().__init__()
        self._earlier, self._allocate = earlier, allocate

    def malloc(self, size: int) -> Any:
        return self._allocate(size)

    def free_all_blocks(self) -> None:
        self._earlier.free_all_blocks()
        for device in range(cupy.cuda.runtime.getDeviceCount()):
            _native.empty_pool(_native.Kind.pinned, device)


def _announce_captures(kind: Any) -> None:
    begin_capture, end_capture = kind.begin_capture, kind.end_capture

    @functools.wraps(begin_capture)
    def announce_and_begin(stream: Any, *arguments: Any, **keywords: Any) -> None:
        capture = [_native.Capture(cupy.cuda.runtime.getDevice())]
        try:
            begin_capture(stream, *arguments, **keywords)
            stream._cupool_capture = capture[0]
            capture[0].note_graph_of(stream.ptr)
        finally:
            capture.clear()  # A traceback must not keep it open.

    @functools.wraps(end_capture)
    def end_and_say_so(stream: Any) -> Any:
        try:
            return end_capture(stream)
        finally:
            stream._cupool_capture = None

    kind.begin_capture, kind.end_capture = announce_and_begin, end_and_say_so


def watch_for_streams() -> None:
    """A stream can be older than `install`."""
    for kind in (cupy.cuda.Stream, cupy.cuda.ExternalStream):
        for name in ("__init__", "__enter__", "use"):
            _checks.watch_for_streams(kind, name, lambda stream, _: int(stream.ptr))


def install(allocate_device: Any, allocate_pinned: Any) -> None:
    if isinstance(cupy.get_default_memory_pool(), MemoryPool):
        return
    for kind in (cupy.cuda.Stream, cupy.cuda.ExternalStream):
        _announce_captures(kind)
    device = MemoryPool(cupy.get_default_memory_pool(), allocate_device)
    pinned = PinnedMemoryPool(cupy.get_default_pinned_memory_pool(), allocate_pinned)
    cupy.get_default_memory_pool = functools.wraps(cupy.get_default_memory_pool)(lambda: device)
    cupy.get_default_pinned_memory_pool = functools.wraps(cupy.get_default_pinned_memory_pool)(lambda: pinned)
