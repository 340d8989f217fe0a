"""cupool as PyTorch's allocator of CUDA and pinned tensors."""

import ctypes
import os
import threading
import warnings
from typing import Any

from cupool import _frameworks, _native

__all__ = ["install"]

_TOO_LATE = (
    "cupool: too late to replace PyTorch's allocator, because PyTorch has started CUDA or was given another "
    "one: call cupool.torch.install() first, before any CUDA tensor, stream or device property is used"
)

_lock = threading.Lock()
_installed = False


def _replace_allocator(torch: Any) -> str | None:
    """Gives the allocator settings that PyTorch had, or None if it is too late."""
    from cupool import _torch_build, _torch_graphs, _torch_plugin

    try:
        backend = _torch_build.load(_torch_build.Target.of(torch))
    except _torch_build.UnavailableError as reason:
        warnings.warn(
            f"cupool: using the plug-in in place of the PyTorch backend, because {reason}. "
            f"With it, {_torch_plugin.LACKS}.",
            RuntimeWarning,
            stacklevel=3,
        )
        return "" if _torch_plugin.install(torch) else None
    backend.cupool_backend_install.restype = ctypes.c_bool
    if not backend.cupool_backend_install(ctypes.c_void_p(_native.torch_engine())):
        return None
    _torch_graphs.install(torch)
    backend.cupool_backend_settings.restype = ctypes.c_char_p
    return os.fsdecode(backend.cupool_backend_settings())


def install(*, max_pool_size: int | None = None) -> None:
    """Makes cupool allocate every CUDA and pinned tensor, for the rest of the process.

    The first call for a PyTorch installation compiles the backend. If it cannot, it warns and uses a plug-in
    with fewer features. A second call in a process is harmless.

    `max_pool_size` limits each device's pool, in bytes; 0 is no limit, and None leaves it as it is.
    Raises `RuntimeError` if PyTorch has already started CUDA. Does not start it.
    """
    global _installed
    import torch

    from cupool import _torch_settings, _torch_sharing

    if torch.version.cuda is None:
        raise RuntimeError(
            f"cupool: PyTorch {torch.__version__} was built without CUDA: install a CUDA build"
        )
    with _lock:
        _frameworks.set_max_pool_size(max_pool_size)
        if _installed:
            return
        if torch.cuda.is_initialized() or (settings := _replace_allocator(torch)) is None:
            raise RuntimeError(_TOO_LATE)
        _torch_sharing.install(torch)
        _frameworks.keep_nccl_from_registering_pages()
        _installed = True
        _torch_settings.install(torch, settings)
