"""cupool through PyTorch's plug-in interface, which needs no compiler but lacks most hooks."""

import ctypes
import functools
from typing import Any

import cupool
from cupool import _native

LACKS = (
    "cudnn.benchmark, torch.compile's CUDA graphs, static-cache generation, MemPool, memory snapshots and "
    "most statistics, torch.accelerator's memory functions, set_per_process_memory_fraction, CUDA tensors in "
    "torch.multiprocessing, NCCL's registration hook, and copies between GPUs without peer access will not "
    "work; graphs will not share a pool's memory, and pinned tensors stay with PyTorch"
)

# PyTorch's setters, and what each gets. It ignores in silence whatever has no hook.
_HOOKS = {
    "set_record_stream_fn": "cupool_torch_record_stream",
    "set_reset_fn": "cupool_torch_empty_cache",
    "set_memory_fraction_fn": "cupool_torch_set_memory_fraction",
    "set_begin_allocate_to_pool": "cupool_torch_begin_capture",
    "set_end_allocate_to_pool_fn": "cupool_torch_end_capture",
    "set_release_pool": "cupool_torch_graph_destroyed",
}


def memory_stats(device: int) -> dict[str, dict[str, dict[str, int]]]:
    now = cupool.statistics(device)
    peak_live = max(now.live_bytes, _native.library.cupool_peak_live_bytes(device))
    return {
        "allocated_bytes": {"all": {"current": now.live_bytes, "peak": peak_live}},
        "reserved_bytes": {"all": {"current": now.reserved_bytes, "peak": now.peak_reserved_bytes}},
    }


def reset_peaks(device: int) -> None:
    _native.check(_native.library.cupool_reset_peaks(device))


def _notice_failed_captures(torch: Any) -> None:
    """Some releases call no hook at the end of one, and `empty_cache` would then do nothing."""
    capture_end = torch.cuda.CUDAGraph.capture_end

    @functools.wraps(capture_end)
    def end_or_fail(graph: Any) -> None:
        was_capturing = torch.cuda.is_current_stream_capturing()
        try:
            capture_end(graph)
        except RuntimeError:
            if was_capturing and not torch.cuda.is_current_stream_capturing():
                _native.library.cupool_torch_capture_failed(ctypes.c_int(torch.cuda.current_device()))
            raise

    torch.cuda.CUDAGraph.capture_end = end_or_fail


def install(torch: Any) -> bool:
    """False if PyTorch has started CUDA."""
    allocator = torch.cuda.memory.CUDAPluggableAllocator(_native.PATH, "cupool_torch_allocate", "cupool_free")
    for setter, hook in _HOOKS.items():
        getattr(allocator.allocator(), setter)(_native.address_of(hook))
    try:
        torch.cuda.memory.change_current_allocator(allocator)
    except RuntimeError:
        return False
    # A plug-in has no hook for these, and they would raise. Transformers needs them just to load a model.
    torch._C._cuda_memoryStats = memory_stats
    torch._C._cuda_resetPeakMemoryStats = reset_peaks
    _notice_failed_captures(torch)
    return True
