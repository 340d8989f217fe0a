"""cupool as PyTorch's CUDA allocator."""

import threading

import cupool
from cupool import _native

__all__ = ["install"]

# PyTorch's setters, and what each gets. It ignores in silence whatever has no hook.
_HOOKS = {
    "set_record_stream_fn": "cupool_torch_record_stream",
    "set_reset_fn": "cupool_torch_empty_cache",
    "set_memory_fraction_fn": "cupool_torch_set_memory_fraction",
    "set_begin_allocate_to_pool": "cupool_torch_begin_capture",
    "set_end_allocate_to_pool_fn": "cupool_torch_end_capture",
    "set_release_pool": "cupool_torch_graph_destroyed",
}

_TOO_LATE = (
    "cupool: too late to replace PyTorch's allocator, because PyTorch has started CUDA or was given another "
    "one: call cupool.torch.install() first, before any CUDA tensor, stream or device property is used"
)

_lock = threading.Lock()
_installed = False


def _memory_stats(device: int) -> dict[str, dict[str, dict[str, int]]]:
    now = cupool.statistics(device)
    peak_live = max(now.live_bytes, _native.library.cupool_peak_live_bytes(device))
    return {
        "allocated_bytes": {"all": {"current": now.live_bytes, "peak": peak_live}},
        "reserved_bytes": {"all": {"current": now.reserved_bytes, "peak": now.peak_reserved_bytes}},
    }


def _reset_peaks(device: int) -> None:
    _native.check(_native.library.cupool_reset_peaks(device))


def install(*, max_pool_size: int | None = None) -> None:
    """Makes cupool allocate every CUDA tensor, for the rest of the process. A second call is harmless.

    `max_pool_size` limits each device's pool, in bytes; 0 is no limit, and None leaves it as it is.
    Raises `RuntimeError` if PyTorch has already started CUDA. Does not start it.
    """
    global _installed
    import torch

    if torch.version.cuda is None:
        raise RuntimeError(
            f"cupool: PyTorch {torch.__version__} was built without CUDA: install a CUDA build"
        )
    with _lock:
        _native.set_max_pool_size(max_pool_size)
        if _installed:
            return
        allocator = torch.cuda.memory.CUDAPluggableAllocator(
            _native.PATH, "cupool_torch_allocate", "cupool_free"
        )
        for setter, hook in _HOOKS.items():
            getattr(allocator.allocator(), setter)(_native.address_of(hook))
        try:
            torch.cuda.memory.change_current_allocator(allocator)
        except RuntimeError as error:
            raise RuntimeError(_TOO_LATE) from error
        # A plug-in has no hook for these, and they would raise. Transformers needs them just to load a model.
        torch._C._cuda_memoryStats = _memory_stats
        torch._C._cuda_resetPeakMemoryStats = _reset_peaks
        _installed = True
