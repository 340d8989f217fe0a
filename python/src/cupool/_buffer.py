"""Buffers, and the protocols by which other libraries view them."""

from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from cupool import _native, _queues, _sending, _streams
from cupool._arguments import ordinal
from cupool._native import Kind

# DLPack's device types.
_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_ANY_CONTIGUOUS = 0x98  # PyBUF_ANY_CONTIGUOUS


class Buffer(_native.Exporter):
    """Bytes from a pool's `allocate`, or from another process.

    It is freed, behind the work on it, once it is closed or collected and its last view is gone. Views come
    from DLPack, the CUDA array interface and, for pinned and managed memory, the buffer protocol.
    """

    __slots__ = ("__weakref__", "_block", "_closed", "_idle", "_lent", "_metadata", "_refusal", "_size")

    def __init__(
        self, block: _native.Block, refusal: str | None, *, idle: bool = False, metadata: bytes = b""
    ) -> None:
        """Not for users. `refusal` is why it cannot be sent; `idle` says that no work can be on it yet."""
        self._block: _native.Block | None = block
        self._size = block.size
        self._refusal = refusal
        self._idle = idle
        self._metadata = metadata
        self._closed = False
        self._lent: _native.Block | None = None  # For views that hold this object, and not the block.

    def _open(self) -> _native.Block:
        block = self._block
        if self._closed or block is None:
            raise ValueError("cupool: the buffer is closed")
        return block

    def _use(self) -> _native.Block:
        block, self._idle = self._open(), False
        block.check()
        return block

    @property
    def size(self) -> int:
        return self._size

    @property
    def ptr(self) -> int:
        """The address, usable on `stream`. It does not keep the buffer alive."""
        return self._use().address

    @property
    def stream(self) -> int:
        """The handle of the stream that it is ordered on. 1 is the legacy default stream."""
        return self._open().stream

    @property
    def device(self) -> int | None:
        """The GPU that has the memory. None for pinned and managed memory."""
        return None if self.is_host_accessible else self._open().device

    @property
    def is_host_accessible(self) -> bool:
        return self._open().kind != Kind.device

    @property
    def metadata(self) -> bytes:
        """What the sender gave to `ipc.Channel.send`."""
        return self._metadata

    @property
    def closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        """Frees it, as soon as no view needs it. Does not wait for the GPU. A second call is harmless."""
        if self._closed:
            return
        self._closed = True
        if self._refusal is None and _queues.have_backlog():
            _sending.free_once_pickled(self)
        else:
            self._free()

    def _free(self) -> None:
        self._block = None

    def set_stream(self, stream: object) -> None:
        """Makes `stream` wait for the present one, and take its place."""
        self._use().move_to(_streams.handle_of(stream), stream)

    def record_stream(self, stream: object) -> None:
        """Declares that `stream` uses it too, so that its free, a send and the CPU wait for that work."""
        self._use().admit_all_beside(_streams.handle_of(stream))

    def synchronize(self) -> None:
        """Waits for the work on it. Raises `SharingError` if its sender ended before writing all of it."""
        self._open().synchronize()

    def enable_access_from(self, device: int) -> None:
        """Lets another GPU use it, and the rest of its pool."""
        self._open().enable_access_from(ordinal("device", device))

    def __enter__(self) -> "Buffer":
        self._open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        block = self._block
        state = "closed" if self._closed or block is None else block.kind.name
        return f"<cupool.Buffer of {self._size} bytes, {state}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        block = self._open()
        if block.kind == Kind.pinned:
            return _CUDA_HOST, 0
        return _CUDA if block.kind == Kind.device else _CUDA_MANAGED, block.device

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Gives the bytes as `uint8`. The consumer's stream, or the CPU, waits for the buffer's."""
        block, usual = self._open(), self.__dlpack_device__()
        kind, device = usual if dl_device is None else map(int, dl_device)
        if copy:
            raise BufferError("cupool: a buffer exports only views, so copy must not be True")
        if (kind, device) != usual and (block.kind == Kind.device or kind not in (_CPU, _CUDA)):
            raise BufferError(f"cupool: this buffer is on {usual}, and cannot be viewed on {dl_device=}")
        if isinstance(stream, int) and stream == 0:
            raise ValueError("cupool: DLPack forbids stream 0; 1 is the legacy default stream")

        if isinstance(stream, int) and stream == -1:
            self._use().admit_all_beside(_streams.LEGACY)
        else:
            # With no stream, the consumer of managed memory may be on either side.
            if kind == _CPU or (stream is None and kind != _CUDA):
                self._wait_for_host()
            if kind in (_CUDA, _CUDA_MANAGED):
                self._use().use_on(_streams.handle_of(stream), device)
            elif stream is not None:
                self._use().use_on(_streams.handle_of(stream), None)
            elif dl_device is None:
                kind = _CPU  # PyTorch takes no other type for host memory, and exports its pinned tensors so.
        return block.view(kind, device).__dlpack__(max_version=max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Such a view keeps only this object, so the memory then lasts as long as it does, even if closed."""
        block = self._lent = self._use()
        block.admit_all_beside(_streams.LEGACY)
        if (pytorchs := _streams.pytorchs_current()) and not _native.is_capturing(block.stream):
            block.use_on(*pytorchs)  # It ignores the stream below.
        return {
            "version": 3,
            "shape": (self._size,),
            "strides": None,
            "typestr": "|u1",
            "data": (block.address, False),
            "stream": block.stream,
        }

    def _wait_for_host(self) -> None:
        """Any stream may get the view. So reuse waits for all, and only the first view skips this wait."""
        if not self._idle:
            self.synchronize()
        self._use().guard_reuse()

    def _host_view(self, flags: int) -> Any:
        block = self._open()
        if block.kind == Kind.device:
            raise BufferError(
                "cupool: the CPU cannot reach device memory; view it with DLPack, and copy that"
            )
        self._wait_for_host()
        if flags & _ANY_CONTIGUOUS == _ANY_CONTIGUOUS:  # `numpy.ndarray(buffer=)`, which drops the view.
            self._lent = block
        return block.view(_CPU, 0)

    def _sendable(self) -> _native.Block:
        if self._refusal is not None:
            raise ValueError(f"cupool: cannot send this buffer to another process: {self._refusal}")
        self._idle = False
        return self._block or self._open()

    def __reduce__(self) -> NoReturn:
        reason = self._refusal or "only multiprocessing's own pickler can send it, and only to a live process"
        raise TypeError(f"cupool: cannot pickle or copy this buffer: {reason}")


class _LostBuffer(Buffer):
    """Stands for one that could not be received, and raises the reason at any use."""

    __slots__ = ("_error",)

    def __init__(self, error: Exception) -> None:
        self._error = error.with_traceback(None)
        self._block, self._closed, self._metadata, self._refusal = None, False, b"", str(error)

    def _open(self) -> NoReturn:
        raise self._error

    @property
    def size(self) -> NoReturn:
        self._open()

    def __repr__(self) -> str:
        return f"<cupool.Buffer, lost: {self._error}>"


def _receive(server: int, offer: int, kind: int, gpu: bytes) -> Buffer:
    _sending.finish_before_exit()
    try:
        block = (
            _native.claim(server, offer, Kind(kind), gpu) if offer else _native.claim_empty(Kind(kind), gpu)
        )
    except (ValueError, RuntimeError) as error:
        if not _queues.would_hang_a_pool():
            raise
        return _LostBuffer(error)
    return Buffer(block, None)


def _reduce(buffer: Buffer) -> tuple[Any, ...]:
    try:
        block = buffer._sendable()
        ticket = _sending.offer(block) if block.size != 0 else (0, 0)
        return _receive, (*ticket, block.kind.value, _native.gpu_of(block))
    except (ValueError, RuntimeError, OSError) as error:
        if not _queues.would_drop_the_item():
            raise
        return _queues.failure_for_receiver(error)


ForkingPickler.register(Buffer, _reduce)
