"""The calls that the PyTorch backend would make to its engine, over the simulated driver."""

import ctypes
import functools
import itertools
from ctypes import c_bool, c_int, c_int64, c_size_t, c_uint, c_void_p

from cupool import _native
from simulated_gpu import LIBRARY, declare


@functools.cache
def engine():
    library = ctypes.CDLL(LIBRARY)
    declare(library.allocate_tensor, c_void_p, c_size_t, c_int, c_void_p)
    declare(library.free_tensor, None, c_void_p)
    declare(library.record_tensor, None, c_void_p, c_int, c_void_p)
    declare(library.begin_graph, None, c_uint, c_void_p)
    declare(library.peak_bytes, c_int64, c_bool)
    library.start_engine(c_void_p(_native.torch_engine()))
    return library


def allocate(size, device=0, stream=None):
    return engine().allocate_tensor(size, device, stream)


def free(pointer):
    engine().free_tensor(pointer)


def record_stream(pointer, device, stream):
    engine().record_tensor(pointer, device, stream)


def empty_cache():
    engine().empty_cache()


class Graph:
    """Follows torch.cuda.CUDAGraph on device 0; `with` captures."""

    numbers = itertools.count(1)

    def __init__(self, gpu, stream, pool=None):
        self.gpu, self.stream = gpu, stream
        self.pool = pool or next(self.numbers)

    def __enter__(self):
        engine().begin_graph(self.pool, self.stream)
        self.gpu.begin_capture(self.stream)
        return self

    def __exit__(self, *_):
        self.handle = self.gpu.end_capture(self.stream)
        assert self.handle, "the capture was invalidated"
        engine().end_graph(self.pool)

    def destroy(self):
        engine().release_graph(self.pool)
        self.gpu.destroy_graph(self.handle)
