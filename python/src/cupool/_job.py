"""A process under `cupool run`, from the moment that it has imported a framework."""

import atexit
import contextlib
import importlib
import multiprocessing.util
import os
import sys

from cupool import _native
from cupool._arguments import size_text, written_size
from cupool._errors import CudaError

_has_begun = _has_limit = False
_reported_by = 0


def _print_peaks() -> None:
    global _reported_by
    if _reported_by == os.getpid():
        return
    _reported_by = os.getpid()
    with contextlib.suppress(CudaError):  # After a kernel's crash.
        for device, live, reserved in _native.lifetime_peaks():
            sys.stderr.write(
                f"cupool: process {os.getpid()}, device {device}: "
                f"live peak {size_text(live)}, reserved peak {size_text(reserved)}\n"
            )


def _print_peaks_at_exit() -> None:
    """A child that multiprocessing has forked ends without `atexit`, and forgets its parent's finalizers."""

    def add_finalizer(_: object = None) -> None:
        if multiprocessing.parent_process() is not None:
            multiprocessing.util.Finalize(None, _print_peaks, exitpriority=-1000)

    atexit.register(_print_peaks)
    add_finalizer()
    multiprocessing.util.register_after_fork(_print_peaks, add_finalizer)


def install(framework: str) -> None:
    """The limit is set only once, since the job may move it."""
    global _has_begun, _has_limit
    adapter = importlib.import_module(f"cupool.{framework}")
    if not _has_begun and os.environ.get("CUPOOL_PEAKS") == "1":
        _print_peaks_at_exit()
    _has_begun = True
    text = None if _has_limit else os.environ.get("CUPOOL_MAX_POOL_SIZE")
    adapter.install(max_pool_size=written_size(text, "CUPOOL_MAX_POOL_SIZE") if text else None)
    _has_limit = True
