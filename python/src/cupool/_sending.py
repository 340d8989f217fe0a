"""Sees sent buffers through: takes back lost ones, frees closed ones, and holds up exit for the rest."""

import contextlib
import functools
import math
import multiprocessing
import os
import threading
import time
import warnings
import weakref
from multiprocessing import context, util
from typing import Any

from cupool import _carriers, _native, _queues
from cupool._errors import CudaError

# Times are in seconds.
TICK = 0.05
# How long an ending process waits for a sign that its buffers are being read.
EXIT_PATIENCE = 5.0
# The same once their pipes are empty: a receiver may have to import libraries and start CUDA first.
EXIT_PATIENCE_ONCE_READ = 30.0
# How long it then waits for its work on them.
EXIT_WORK_TIME = 60.0
# How long a full pool waits for closed buffers to be pickled.
EXHAUSTION_PATIENCE = 1.0


# It is re-entrant for the sake of finalisers and signal handlers that send.
_lock = threading.RLock()
_watched: dict[object, _carriers.Carrier] = {}
_closed: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_watcher: threading.Thread | None = None


def _start_watching() -> None:
    """Needs the lock."""
    global _watcher
    if _watcher is None:
        with contextlib.suppress(RuntimeError):  # No thread can start once exit has begun.
            starting = threading.Thread(target=_watch, name="cupool-offers", daemon=True)
            starting.start()
            _watcher = starting


def free_once_pickled(buffer: Any) -> None:
    """For a closed buffer that a queue may still have. Its collection frees it too."""
    with _lock:
        _closed[id(buffer)] = buffer
        _start_watching()


def free_closed() -> bool:
    """Says whether any still wait."""
    if _closed and not _queues.have_backlog():
        waiting = _closed.valuerefs()
        if not _queues.have_backlog():  # Again, since another thread may have added one in between.
            for buffer in filter(None, (reference() for reference in waiting)):
                buffer._free()
                _closed.pop(id(buffer), None)
    return bool(_closed)


def wait_for_closed() -> bool:
    """For an exhausted pool. Says whether all have been freed."""
    until = time.monotonic() + EXHAUSTION_PATIENCE
    while free_closed() and time.monotonic() < until:
        time.sleep(TICK / 10)
    return not _closed


def offer(block: _native.Block) -> _carriers.Ticket:
    """For a reducer."""
    ticket = _native.offer(block)
    popen = context.get_spawning_popen()
    writer = None if popen else _queues.destination()
    key = (weakref.ref(popen or writer), threading.get_ident()) if popen or writer else ticket
    with _lock:
        if (carrier := _watched.get(key)) is None:
            try:
                carrier = _carriers.make(popen, writer)
            except OSError:
                _native.withdraw([ticket])
                raise
            _watched[key] = carrier
        carrier.tickets[ticket] = math.inf
        carrier.idle_since = time.monotonic()
        _start_watching()
    return ticket


def _sweep() -> int:
    """Gives the number of offers that are still open."""
    with _lock:
        known = [ticket for carrier in _watched.values() for ticket in carrier.tickets]
    ended = set(known).difference(_native.still_open(known))
    lost = []
    with _lock:
        for key, carrier in list(_watched.items()):
            lost += carrier.take_lost(ended)
            if not carrier.tickets:
                _watched.pop(key).close()
    _native.withdraw(lost)
    return len(known) - len(ended) - len(lost)


def _watch() -> None:
    global _watcher
    try:
        while True:
            time.sleep(TICK)
            _sweep()
            free_closed()
            with _lock:
                if not _watched and not _closed:
                    _watcher = None
                    return
    except Exception as error:
        _watcher = None  # The next offer starts another.
        if not isinstance(error, CudaError):  # That one means that exit has begun.
            raise


def _wait_for_receivers() -> None:
    """For as long as its buffers are claimed, or for a while the items ahead of them are read."""
    open_before, unread_before = math.inf, None
    while (left := _sweep()) > 0:
        with _lock:
            now, unread = time.monotonic(), [carrier.unread for carrier in _watched.values()]
        if left < open_before:
            claimed_at = read_at = now
        elif unread != unread_before:
            read_at = now
        patience = EXIT_PATIENCE_ONCE_READ if 0 in unread else EXIT_PATIENCE
        if now - read_at > patience or now - claimed_at > _carriers.CLAIM_TIME:
            message = (
                f"cupool: this process ends with {left} of its buffers unreceived, which now never can be"
            )
            return warnings.warn(message, RuntimeWarning, stacklevel=1)
        open_before, unread_before = left, unread
        time.sleep(TICK / 10)


def _finish() -> None:
    """A buffer's memory is its sender's. A main process has already waited for its children."""
    if multiprocessing.parent_process() is not None:
        _wait_for_receivers()
    until = time.monotonic() + EXIT_WORK_TIME
    while _native.has_work_under_way() and time.monotonic() < until:
        time.sleep(TICK / 10)


def _register_finish(_: object = None) -> None:
    util.Finalize(None, _finish, exitpriority=-10)  # After the queues have been flushed.


@functools.cache
def finish_before_exit() -> None:
    """Not `atexit`, which multiprocessing's children skip. They also drop what was registered at import."""
    _register_finish()
    util.register_after_fork(_register_finish, _register_finish)


def _forget_parents_offers() -> None:
    global _lock, _watcher
    _lock, _watcher = threading.RLock(), None
    while _watched:
        _watched.popitem()[1].close()


os.register_at_fork(after_in_child=_forget_parents_offers)
