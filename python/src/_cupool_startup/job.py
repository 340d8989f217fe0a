"""Importing this makes each framework get cupool, as soon as the process imports that framework."""

from __future__ import annotations

import os
import sys

from _cupool_startup.imports import after_import

_PACKAGES = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def _install(framework: str, title: str) -> None:
    """The job must go on without cupool, but not unawares."""
    sys.path.append(_PACKAGES)  # This Python may have no cupool of its own.
    try:
        from cupool import _job

        _job.install(framework)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        print(f"cupool: {title} keeps its own allocator in {sys.executable}. {cause}", file=sys.stderr)
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(_PACKAGES))


def _serve_torch(torch: object) -> None:
    if getattr(getattr(torch, "version", None), "cuda", None):
        _install("torch", "PyTorch")


def _serve_numba(_: object) -> None:
    if "NUMBA_CUDA_MEMORY_MANAGER" in os.environ or os.environ.get("NUMBA_ENABLE_CUDASIM") == "1":
        return
    if "cupool.numba" in sys.modules and not hasattr(sys.modules["cupool.numba"], "install"):
        return  # That module is importing Numba, and its own end follows.
    _install("numba", "Numba")


after_import("torch", _serve_torch)
after_import("cupy", lambda _: _install("cupy", "CuPy"))
after_import("numba.cuda", _serve_numba)
after_import("cupool.numba", _serve_numba)
