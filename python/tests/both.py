"""Runs one scenario on PyTorch's stock allocator and on cupool, and gives scenarios their vocabulary."""

import ctypes
import functools

import pytest

import cupool
from children import Child

torch = pytest.importorskip("torch")

MIB = 2**20
ORDINARY = (0, 0)  # The pool of every tensor that is in no private pool.


def on_both(scenario, /, *arguments, **keywords):
    """Runs `scenario` in two processes at once. Returns the stock allocator's result, then cupool's.

    A result must be plain data: a tensor does not outlive its process.
    """

    def run(backend):
        if backend == "cupool":
            cupool.torch.install()
        torch.set_num_threads(1)
        torch.cuda.init()
        assert torch.cuda.get_allocator_backend() == backend, torch.cuda.get_allocator_backend()
        return scenario(*arguments, **keywords)

    children = {backend: Child(run, backend) for backend in ("native", "cupool")}
    results, failures = [], []
    for backend, child in children.items():
        try:
            results.append(child.result())
        except pytest.fail.Exception as failure:
            failures.append(f"On the {backend} allocator:\n{failure}")
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    return results


def same_on_both(test):
    """Makes a test run on both allocators. It must pass on each, and return the same."""

    @functools.wraps(test)
    def compare(**fixtures):
        stock, ours = on_both(test, **fixtures)
        assert ours == stock, f"stock:  {stock}\ncupool: {ours}"

    return compare


def on_cupool():
    return torch.cuda.get_allocator_backend() == "cupool"


def own_path(folder):
    """A path in `folder` that the other allocator's process does not use."""
    return folder / torch.cuda.get_allocator_backend()


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def block(mebibytes, value=0):
    return empty(mebibytes * MIB).fill_(value)


def value_of(tensor):
    """The one value that fills `tensor`. Needs next to no memory."""
    lowest, highest = tensor.min().item(), tensor.max().item()
    assert lowest == highest, f"the tensor holds values from {lowest} to {highest}"
    return lowest


def load_kernels():
    """A kernel's first launch can wait for running work, which would hide a race."""
    torch.cuda._sleep(1)
    value_of((block(1) + 1) * 2)


def keep_busy():
    """Delays the current stream by about half a second."""
    torch.cuda._sleep(1_000_000_000)


def captured(work, pool=None):
    """Returns a graph of `work`, and what `work` returned."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = work()
    return graph, result


def statistic(name):
    return torch.cuda.memory_stats()[name]


def segment_of(tensor):
    for segment in torch.cuda.memory_snapshot():
        if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]:
            return segment
    raise AssertionError("no segment holds the tensor")


def pool_of(tensor):
    return segment_of(tensor)["segment_pool_id"]


def limit_to(mebibytes):
    torch.cuda.set_per_process_memory_fraction(mebibytes * MIB / torch.cuda.mem_get_info()[1])


def runs_out_of_memory():
    culprit = "cupool" if on_cupool() else ""
    return pytest.raises(torch.OutOfMemoryError, match=rf"(?s)^CUDA out of memory\..*{culprit}")


def cuda_runtime():
    """The copy that PyTorch has loaded."""
    return ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}")


class UserAllocator:
    """What a user gives to a `MemPool`, over functions that are called like `cudaMalloc` and `cudaFree`."""

    _REQUEST = (ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)  # Size, device and stream.

    def __init__(self, allocate=None, free=None):
        self._allocate = allocate or cuda_runtime().cudaMalloc
        self._free = free or cuda_runtime().cudaFree
        self.given, self.returned = [], []  # Pairs of address and size.
        self._callbacks = (
            ctypes.CFUNCTYPE(ctypes.c_void_p, *self._REQUEST)(self._give),
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, *self._REQUEST)(self._take_back),
        )
        _callable_until_exit.append(self)

    def new_pool(self, **options):
        addresses = [ctypes.cast(callback, ctypes.c_void_p).value for callback in self._callbacks]
        return torch.cuda.MemPool(torch._C._cuda_customAllocator(*addresses), **options)

    def _give(self, size, device, stream):
        pointer = ctypes.c_void_p()
        if self._allocate(ctypes.byref(pointer), ctypes.c_size_t(size)) != 0:
            return None
        self.given.append((pointer.value, size))
        return pointer.value

    def _take_back(self, address, size, device, stream):
        if self._free(ctypes.c_void_p(address)) == 0:
            self.returned.append((address, size))


_callable_until_exit = []
