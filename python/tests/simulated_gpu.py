"""The simulated driver."""

import contextlib
import ctypes
import os
import threading
import time
from ctypes import c_int, c_size_t, c_uint, c_void_p

import pytest

LIBRARY = os.environ.get("CUPOOL_SIMULATED_GPU")
LEGACY_STREAM = 1

simulated = pytest.mark.skipif(not LIBRARY, reason="needs CUPOOL_SIMULATED_GPU, which ci/python sets")


def declare(function, result, *arguments):
    function.restype, function.argtypes = result, arguments
    return function


def start(gpus=1, peer_access=True, virtual_memory=True, numa_nodes="0"):
    gpu = ctypes.CDLL(LIBRARY)
    declare(gpu.create_stream, c_void_p)
    declare(gpu.create_blocking_stream, c_void_p)
    declare(gpu.end_capture, c_void_p, c_void_p)
    declare(gpu.can_reach, ctypes.c_bool, c_int, c_void_p)
    declare(gpu.is_busy, ctypes.c_bool, c_void_p)
    declare(gpu.launch, None, c_void_p, c_void_p)
    for function in (
        gpu.keep_busy,
        gpu.hold_up,
        gpu.synchronize,
        gpu.begin_capture,
        gpu.destroy_graph,
        gpu.destroy_stream,
    ):
        declare(function, None, c_void_p)
    for function in (gpu.fill, gpu.expect):
        declare(function, None, c_void_p, c_void_p, c_size_t, c_uint)
    gpu.start(gpus, peer_access, virtual_memory, numa_nodes.encode())
    return gpu


@contextlib.contextmanager
def machine(**description):
    """Fails if the work that it was given had a race, or touched memory that it did not own."""
    gpu = start(**description)
    yield gpu
    gpu.finish_all()
    assert gpu.count_violations() == 0


def let_time_pass(gpu):
    """From now on, work ends by itself unless it is held up."""

    def tick():
        while True:
            gpu.settle()
            time.sleep(0.002)

    threading.Thread(target=tick, daemon=True).start()


class Stream:
    """Has only CUDA's stream protocol, and destroys its stream as a framework's would."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.ptr = self._as_parameter_ = gpu.create_stream()

    def __cuda_stream__(self):
        return 0, self.ptr

    def __del__(self):
        self.gpu.destroy_stream(self.ptr)
