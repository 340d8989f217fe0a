"""Channels, which carry buffers between processes that multiprocessing does not connect, such as C++ ones.

They are those of `<cupool/ipc.hpp>`. Time-outs are in seconds, and None waits for ever. Failures of the other
process or the connection raise `cupool.SharingError`.
"""

import math
import os
import time
from collections.abc import Callable, Iterable
from multiprocessing import reduction
from typing import Any, TypeVar

from cupool import _native, _streams
from cupool._arguments import in_range, ordinal
from cupool._buffer import Buffer
from cupool._errors import SharingTimeoutError

__all__ = ["Channel", "Listener", "channel_pair", "connect"]

_Path = str | bytes | os.PathLike[str]
_Result = TypeVar("_Result")

# Signals, and a `close` on another thread, are noticed this often.
_SLICE_MS = 100


def _patiently(attempt: Callable[[int], _Result], timeout: float | None) -> _Result:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise ValueError(f"cupool: timeout must be None or at least 0 seconds, not {timeout!r}")
    end = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        try:
            return attempt(math.ceil(min(max(end - time.monotonic(), 0) * 1000, _SLICE_MS)))
        except SharingTimeoutError:
            if time.monotonic() >= end:
                raise


def _users(trusted_users: Iterable[int] | None) -> list[int]:
    users = [os.geteuid()] if trusted_users is None else trusted_users
    return [in_range("each of trusted_users", user, 2**32 - 1) for user in users]


class Channel:
    """One end of a connection that carries buffers in both directions. Thread-safe."""

    def __init__(self, end: _native.Channel) -> None:
        """Not for users, who have `connect`, `Listener.accept`, `channel_pair` and `adopt`."""
        self._end: _native.Channel | None = end

    @classmethod
    def adopt(cls, fd: int, *, trusted_users: Iterable[int] | None = None) -> "Channel":
        """Takes over the `fileno()` of an unused channel, which this process has inherited."""
        return cls(_native.adopt(ordinal("fd", fd), _users(trusted_users)))

    def _open(self) -> _native.Channel:
        if (end := self._end) is None:
            raise ValueError("cupool: the channel is closed")
        return end

    def send(self, buffer: Buffer, metadata: bytes = b"", *, timeout: float | None = None) -> None:
        """Lends `buffer`, as the work queued on it leaves it, with up to 1,024 bytes of `metadata`.

        The buffer may be closed at once. This waits only if the other end is far behind.
        """
        if not isinstance(buffer, Buffer):
            raise TypeError(f"cupool: buffer must be a cupool.Buffer, not {type(buffer).__name__}")
        try:
            data = memoryview(metadata).tobytes()
        except TypeError:
            raise TypeError(f"cupool: metadata must be bytes, not {type(metadata).__name__}") from None
        buffer._open()
        block = buffer._sendable()
        _patiently(lambda wait: self._open().send(block, data, wait), timeout)

    def receive(self, stream: object = None, *, timeout: float | None = None) -> Buffer:
        """Waits for the next buffer, but not for the GPU: it is `stream` that waits for the sender's work.

        After the last one, it raises `SharingError` with the code "peer_closed".
        """
        handle = _streams.handle_of(stream)
        block, metadata = _patiently(lambda wait: self._open().receive(handle, stream, wait), timeout)
        return Buffer(
            block, "it was received over a channel; copy it into one of your own", metadata=metadata
        )

    def outstanding(self) -> int:
        """How many sent buffers have not come back yet."""
        return self._open().outstanding()

    def wait_released(self, at_most: int = 0, *, timeout: float | None = None) -> None:
        """Waits until `outstanding()` is `at_most` or less: before exit, or to stay only so far ahead."""
        count = in_range("at_most", at_most)
        _patiently(lambda wait: self._open().wait_released(count, wait), timeout)

    def fileno(self) -> int:
        """Readable when `receive` would not wait."""
        return self._open().fd()

    def close(self) -> None:
        """Buffers that either side still holds stay valid."""
        self._end = None

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _inherit(descriptor: Any) -> Channel:
    return Channel.adopt(descriptor.detach())


# An unused end can be a process's argument.
reduction.ForkingPickler.register(Channel, lambda channel: (_inherit, (reduction.DupFd(channel.fileno()),)))


class Listener:
    """Accepts channels at a path, and removes the socket file at its end. It needs no CUDA.

    A peer can reach the whole of every pool that it gets a buffer from, so only `trusted_users` may connect:
    by default, this process's user.
    """

    def __init__(self, path: _Path, *, trusted_users: Iterable[int] | None = None) -> None:
        self._socket: _native.Listener | None = _native.Listener(os.fsencode(path), _users(trusted_users))

    def _open(self) -> _native.Listener:
        if (socket := self._socket) is None:
            raise ValueError("cupool: the listener is closed")
        return socket

    def accept(self, *, timeout: float | None = None) -> Channel:
        return Channel(_patiently(lambda wait: self._open().accept(wait), timeout))

    def fileno(self) -> int:
        """Readable when `accept` would not wait."""
        return self._open().fd()

    def close(self) -> None:
        self._socket = None

    def __enter__(self) -> "Listener":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(
    path: _Path, *, timeout: float | None = 10, trusted_users: Iterable[int] | None = None
) -> Channel:
    """Waits for a listener to appear at `path`. It needs no CUDA."""
    name, users = os.fsencode(path), _users(trusted_users)
    return Channel(_patiently(lambda wait: _native.connect(name, users, wait), timeout))


def channel_pair() -> tuple[Channel, Channel]:
    """Two connected ends for a parent and its child, each of which closes the other's. It needs no CUDA."""
    first, second = _native.channel_pair()
    return Channel(first), Channel(second)
