"""The C interface of native/interface.cpp. Loading it does not start CUDA."""

import ctypes
import operator
import os
import sys
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from importlib import resources

PATH = str(resources.files("cupool") / "libcupool_python.so")
library = ctypes.CDLL(PATH)

FileCallback = ctypes.CFUNCTYPE(None, c_char_p)

for _name, _result, _arguments in [
    ("last_status", c_int, []),
    ("last_message", c_char_p, []),
    ("set_max_pool_size", c_int, [c_size_t]),
    ("allocate", c_void_p, [c_size_t, c_int, c_void_p]),
    ("allocate_pinned", c_void_p, [c_size_t, c_int]),
    ("free", None, [c_void_p, c_size_t, c_int, c_void_p]),
    ("free_pinned", None, [c_void_p, c_size_t, c_int, c_void_p]),
    ("statistics", c_int, [c_int, c_bool, ctypes.POINTER(c_uint64)]),
    ("backing", c_int, [c_int, ctypes.POINTER(c_char_p)]),
    ("peak_live_bytes", c_size_t, [c_int]),
    ("reset_peaks", c_int, [c_int]),
    ("trim", c_int, [c_size_t]),
    ("start_trace", c_int, [c_char_p]),
    ("stop_trace", c_int, [FileCallback]),
    ("torch_engine", c_void_p, []),
    ("open_shared", c_int, [c_char_p, c_size_t, c_int, ctypes.POINTER(c_void_p), ctypes.POINTER(c_void_p)]),
    ("close_shared", None, [c_void_p]),
]:
    _function = getattr(library, f"cupool_{_name}")
    _function.restype, _function.argtypes = _result, _arguments

_ERRORS = {-1: RuntimeError, -2: ValueError, -3: MemoryError}


def last_error() -> Exception:
    """Why this thread's last failed call failed."""
    status, message = library.cupool_last_status(), os.fsdecode(library.cupool_last_message())
    return OSError(status, message) if status > 0 else _ERRORS[status](message)


def check(status: int) -> None:
    if status != 0:
        raise last_error()


def in_range(name: str, value: int, largest: int = sys.maxsize) -> int:
    """ctypes would wrap a bad value round in silence."""
    value = operator.index(value)
    if not 0 <= value <= largest:
        raise ValueError(f"cupool: {name} must be between 0 and {largest}, not {value}")
    return value


def device_index(device: int | None) -> int:
    """To the C interface, -1 is the current device."""
    return -1 if device is None else in_range("device", device, 2**31 - 1)


def set_max_pool_size(size: int | None) -> None:
    if size is not None:
        check(library.cupool_set_max_pool_size(in_range("max_pool_size", size)))


def keep_nccl_from_registering_pages() -> None:
    """By default NCCL registers a captured collective's buffers, and takes each for one allocation."""
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


def address_of(function: str) -> int | None:
    return ctypes.cast(getattr(library, function), c_void_p).value
