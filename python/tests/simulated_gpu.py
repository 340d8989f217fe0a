"""The simulated driver, and the calls that PyTorch would make to its hooks."""

import contextlib
import ctypes
import itertools
import os
import threading
import time
from ctypes import c_int, c_size_t, c_uint, c_void_p

import pytest

from cupool import _native

LIBRARY = os.environ.get("CUPOOL_SIMULATED_GPU")
LEGACY_STREAM = 1

simulated = pytest.mark.skipif(not LIBRARY, reason="needs CUPOOL_SIMULATED_GPU, which ci/python sets")


class Group(ctypes.Structure):
    """What `pool=` names in torch.cuda.graph."""

    _fields_ = [("first", ctypes.c_uint64), ("second", ctypes.c_uint64)]
    numbers = itertools.count(1)


def declare(function, result, *arguments):
    function.restype, function.argtypes = result, arguments
    return function


hooks = ctypes.CDLL(_native.__file__)
allocate = declare(hooks.cupool_torch_allocate, c_void_p, c_size_t, c_int, c_void_p)
free = declare(hooks.cupool_torch_free, None, c_void_p, c_size_t, c_int, c_void_p)
record_stream = declare(hooks.cupool_torch_record_stream, None, c_void_p, c_void_p)
empty_cache = declare(hooks.cupool_torch_empty_cache, None)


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


class Graph:
    """Follows torch.cuda.CUDAGraph on device 0; `with` captures."""

    def __init__(self, gpu, stream, group=None):
        self.gpu, self.stream = gpu, stream
        self.group = group or Group(next(Group.numbers), 0)

    def __enter__(self):
        hooks.cupool_torch_begin_capture(0, self.group, None)
        self.gpu.begin_capture(self.stream)
        return self

    def __exit__(self, *_):
        self.handle = self.gpu.end_capture(self.stream)
        assert self.handle, "the capture was invalidated"
        hooks.cupool_torch_end_capture(0, self.group)

    def destroy(self):
        hooks.cupool_torch_graph_destroyed(0, self.group)
        self.gpu.destroy_graph(self.handle)
