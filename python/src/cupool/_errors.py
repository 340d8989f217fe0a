"""The package's own warnings and exceptions. Those can be pickled, and so can cross from a worker process."""

import os
import sys
import warnings

# In the order of C++'s `ipc::errc`, from 1.
_SHARING_CODES = (
    "timed_out",
    "peer_closed",
    "peer_lost",
    "untrusted_peer",
    "path_in_use",
    "short_message",
    "long_message",
    "unknown_version",
    "malformed_message",
    "missing_descriptor",
    "out_of_bounds",
    "device_not_visible",
    "unsupported",
    "system",
)


class OutOfMemoryError(MemoryError):
    """A pool could not serve a request even after reclaiming everything idle. It stays usable."""


class CudaError(RuntimeError):
    """A CUDA call failed, or the machine lacks a feature. `code` is the `cudaError_t`."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class SharingError(RuntimeError):
    """A failure of the other process or the connection. `code` is the name of a C++ `ipc::errc`."""

    def __init__(self, message: str, code: str = "system") -> None:
        super().__init__(message)
        self.code = code


class SharingTimeoutError(SharingError, TimeoutError):
    """Nothing was sent or received, and the call can be repeated."""


def warn(message: str, stacklevel: int) -> None:
    """A job under `cupool run` has not chosen its filters with cupool in mind. So they must neither hide this
    nor make an error of it.
    """
    if os.environ.get("CUPOOL_RUN") == "1":
        print(message, file=sys.stderr)
    else:
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel + 1)


def sharing_error(message: str, number: int) -> SharingError:
    code = _SHARING_CODES[number - 1]
    return (SharingTimeoutError if code == "timed_out" else SharingError)(message, code)
