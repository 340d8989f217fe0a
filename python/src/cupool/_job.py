"""A process under `cupool run`, from the moment that it has imported a framework."""

import atexit
import contextlib
import importlib
import multiprocessing.util
import os
import sys
import warnings

from cupool import _native
from cupool._arguments import size_text, written_size
from cupool._errors import CudaError

_has_begun = False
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
    """Only the first sets the limit, since the job may move it."""
    global _has_begun
    adapter = importlib.import_module(f"cupool.{framework}")
    limit = None
    if not _has_begun:
        if text := os.environ.get("CUPOOL_MAX_POOL_SIZE"):
            limit = written_size(text, "CUPOOL_MAX_POOL_SIZE")
        if os.environ.get("CUPOOL_PEAKS") == "1":
            _print_peaks_at_exit()
        _has_begun = True
    # The job's filters are for its own warnings. They must neither hide these nor make errors of them.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        adapter.install(max_pool_size=limit)
    for warning in caught:
        print(warning.message, file=sys.stderr)
