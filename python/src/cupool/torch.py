"""cupool as PyTorch's allocator of CUDA and pinned tensors."""

import ctypes
import os
import threading
from typing import Any

from cupool import _checks, _frameworks, _native
from cupool._errors import warn

__all__ = ["install"]

_TOO_LATE = (
    "cupool: too late to replace PyTorch's allocator, because PyTorch has started CUDA or was given another "
    "one: call cupool.torch.install() first, before any CUDA tensor, stream or device property is used"
)

_lock = threading.Lock()
_settled = False


def _replace_allocator(torch: Any, backend: ctypes.CDLL) -> None:
    from cupool import _torch_graphs, _torch_sharing

    backend.cupool_backend_read_settings.restype = ctypes.c_char_p
    if (fault := backend.cupool_backend_read_settings()) is not None:
        cause = os.fsdecode(fault).partition("\n")[0]
        raise RuntimeError(f"cupool: PyTorch refuses its allocator settings: {cause}")
    backend.cupool_backend_install.restype = ctypes.c_bool
    if not backend.cupool_backend_install(ctypes.c_void_p(_native.torch_engine())):
        raise RuntimeError(_TOO_LATE)
    _torch_graphs.install(torch)
    _torch_sharing.install(torch)
    _frameworks.keep_nccl_from_registering_pages()


def install(
    *,
    max_pool_size: int | str | None = None,
    overflow_size: int | str | None = None,
    checks: _checks.Checks = False,
) -> None:
    """Makes cupool allocate every CUDA and pinned tensor, for the rest of the process.

    Unless the wheel has a backend for this PyTorch, the first call compiles one. If it cannot, it warns and
    leaves PyTorch's own allocator in place. A second call in a process is harmless.

    `max_pool_size` limits each device's pool, in bytes or as a percentage such as "80%". 0 is no limit, and
    None leaves it as it is. `overflow_size` is given in the same way: the most host memory that may stand in
    for each device's when an allocation would otherwise fail. 0 is none.
    `checks` finds overruns, uses after free and leaks: see `cupool.check`. "all" covers every byte of large
    blocks too. False leaves it as it is.
    Raises `RuntimeError` if PyTorch has already started CUDA. Does not start it.
    """
    global _settled
    import torch

    from cupool import _torch_build, _torch_settings

    if torch.version.cuda is None:
        raise RuntimeError(
            f"cupool: PyTorch {torch.__version__} was built without CUDA: install a CUDA build"
        )
    with _lock:
        if _checks.switch_on(checks):
            _checks.watch_for_streams(torch.cuda.Stream, "__new__", lambda _, stream: int(stream.cuda_stream))
        _frameworks.set_sizes(max_pool_size, overflow_size)
        if _settled:
            return
        if torch.cuda.is_initialized():
            raise RuntimeError(_TOO_LATE)
        try:
            backend = _torch_build.load(_torch_build.Target.of(torch))
        except _torch_build.UnavailableError as reason:
            limit = ", which max_pool_size does not limit" if max_pool_size else ""
            limit += ", and nothing is checked" if checks else ""
            warn(
                f"cupool: PyTorch keeps its own allocator{limit}. There is no backend, because {reason}.",
                stacklevel=2,
            )
            _settled = True
            return
        _replace_allocator(torch, backend)
        _settled = True
        backend.cupool_backend_settings.restype = ctypes.c_char_p
        _torch_settings.install(torch, os.fsdecode(backend.cupool_backend_settings()))
