"""Importing this makes each framework get cupool, as soon as the process imports that framework."""

from __future__ import annotations

import atexit
import os
import sys

from _cupool_startup.imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PACKAGES = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_TITLES = {"torch": "PyTorch", "cupy": "CuPy", "numba.cuda": "Numba"}
_seen: set[str] = set()


def _decline(name: str, cause: str) -> None:
    """The job must go on without cupool, but not unawares."""
    print(f"cupool: {_TITLES[name]} keeps its own allocator in {sys.executable}. {cause}", file=sys.stderr)


def _install(name: str) -> None:
    sys.path.append(_PACKAGES)  # This Python may have no cupool of its own.
    try:
        from cupool import _job

        _job.install(name.partition(".")[0])
    except Exception as error:
        advice = "" if "cupool" in sys.modules else "Install cupool in that Python. "
        _decline(name, f"{advice}{type(error).__name__}: {error}")
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(_PACKAGES))


def _serve_torch(torch: Any) -> None:
    _seen.add("torch")
    if not getattr(getattr(torch, "version", None), "cuda", None):
        return
    # Reading that setting starts CUDA, which the job may still want to fork or to choose a device before.
    if getattr(torch.cuda, "get_allocator_backend", str)() == "cudaMallocAsync":
        _decline("torch", "Its allocator settings ask for backend:cudaMallocAsync.")
    else:
        _install("torch")


def _serve_cupy(_: object) -> None:
    _seen.add("cupy")
    _install("cupy")


def _serve_numba(_: object) -> None:
    _seen.add("numba.cuda")
    chosen = os.environ.get("NUMBA_CUDA_MEMORY_MANAGER", "cupool.numba")
    if chosen != "cupool.numba" or os.environ.get("NUMBA_ENABLE_CUDASIM") == "1":
        return
    if "cupool.numba" in sys.modules and not hasattr(sys.modules["cupool.numba"], "install"):
        return  # That module is importing Numba, and its own end follows.
    _install("numba.cuda")


@atexit.register
def _report_the_missed() -> None:
    for name in _TITLES.keys() - _seen:
        module = sys.modules.get(name)
        if type(module) is type(sys) and module.__spec__:  # Neither still lazy, nor a test's mock.
            cause = f"another import hook hid the import of {name}, which so needs its own call of install()"
            print(f"cupool: {cause}", file=sys.stderr)


after_import("torch", _serve_torch)
after_import("cupy", _serve_cupy)
after_import("numba.cuda", _serve_numba)
after_import("cupool.numba", _serve_numba)
