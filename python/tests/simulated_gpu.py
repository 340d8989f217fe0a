"""The simulated driver, and the calls that PyTorch would make to its hooks."""

import contextlib
import ctypes
import itertools
import os
from ctypes import c_int, c_size_t, c_uint, c_void_p

from cupool import _native

LIBRARY = os.environ.get("CUPOOL_SIMULATED_GPU")
LEGACY_STREAM = 1


class Group(ctypes.Structure):
    """What `pool=` names in torch.cuda.graph."""

    _fields_ = [("first", ctypes.c_uint64), ("second", ctypes.c_uint64)]
    numbers = itertools.count(1)


def declare(function, result, *arguments):
    function.restype, function.argtypes = result, arguments
    return function


allocate = declare(_native.library.cupool_torch_allocate, c_void_p, c_size_t, c_int, c_void_p)
free = _native.library.cupool_free
record_stream = declare(_native.library.cupool_torch_record_stream, None, c_void_p, c_void_p)
empty_cache = declare(_native.library.cupool_torch_empty_cache, None)


@contextlib.contextmanager
def machine(gpus=1, peer_access=True, virtual_memory=True):
    """Fails if the work that it was given had a race, or touched memory that it did not own."""
    gpu = ctypes.CDLL(LIBRARY)
    declare(gpu.create_stream, c_void_p)
    declare(gpu.end_capture, c_void_p, c_void_p)
    declare(gpu.can_reach, ctypes.c_bool, c_int, c_void_p)
    declare(gpu.launch, None, c_void_p, c_void_p)
    for function in (
        gpu.keep_busy,
        gpu.synchronize,
        gpu.begin_capture,
        gpu.destroy_graph,
        gpu.destroy_stream,
    ):
        declare(function, None, c_void_p)
    for function in (gpu.fill, gpu.expect):
        declare(function, None, c_void_p, c_void_p, c_size_t, c_uint)
    gpu.start(gpus, peer_access, virtual_memory)
    yield gpu
    assert gpu.count_violations() == 0


class Graph:
    """Follows torch.cuda.CUDAGraph on device 0; `with` captures."""

    def __init__(self, gpu, stream, group=None):
        self.gpu, self.stream = gpu, stream
        self.group = group or Group(next(Group.numbers), 0)

    def __enter__(self):
        _native.library.cupool_torch_begin_capture(0, self.group, None)
        self.gpu.begin_capture(self.stream)
        return self

    def __exit__(self, *_):
        self.handle = self.gpu.end_capture(self.stream)
        assert self.handle, "the capture was invalidated"
        _native.library.cupool_torch_end_capture(0, self.group)

    def destroy(self):
        _native.library.cupool_torch_graph_destroyed(0, self.group)
        self.gpu.destroy_graph(self.handle)
