"""Other libraries' streams."""

import contextlib
import sys
from typing import Any

from cupool._arguments import LARGEST_ADDRESS, in_range

LEGACY = 1
PER_THREAD = 2

# No stream lies in the first page, so such a number is some other argument.
_FIRST_ADDRESS = 4096


def _raw_handle(stream: Any) -> Any:
    if (protocol := getattr(stream, "__cuda_stream__", None)) is not None:
        answer = protocol() if callable(protocol) else protocol
        if not (isinstance(answer, tuple) and len(answer) == 2 and answer[0] == 0):
            raise TypeError(f"cupool: the stream's __cuda_stream__ must give (0, handle), not {answer!r}")
        return answer[1]
    if hasattr(stream, "wait_event"):  # PyTorch's and CuPy's, where they lack the protocol.
        for name in ("cuda_stream", "native_handle", "ptr"):
            if hasattr(stream, name):
                return getattr(stream, name)
    if isinstance(stream, bool) or not hasattr(stream, "__index__"):
        raise TypeError(
            "cupool: stream must be an integer handle, a framework's stream, or an object with "
            f"__cuda_stream__, not {stream!r}"
        )
    return stream


def handle_of(stream: object) -> int:
    """Never 0: that and None are the legacy default stream."""
    if stream is None:
        return LEGACY
    handle = in_range("stream", _raw_handle(stream), LARGEST_ADDRESS)
    if PER_THREAD < handle < _FIRST_ADDRESS:
        raise ValueError(f"cupool: stream must be 0, 1, 2 or the address of a stream, not {handle}")
    return handle or LEGACY


def pytorchs_current() -> tuple[int, int] | None:
    """The handle and the device, if PyTorch has started CUDA and is not capturing."""
    with contextlib.suppress(KeyError, AttributeError):
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized() and not cuda.is_current_stream_capturing():
            stream = cuda.current_stream()
            return stream.cuda_stream, stream.device_index
    return None
