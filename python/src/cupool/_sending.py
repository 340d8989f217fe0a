"""Offers that are under way through multiprocessing, and taking back those that nobody can receive any more.

A pickled buffer is a ticket for an offer: see native/buffers/questions.hpp. It is written to a carrier.
"""

import array
import contextlib
import fcntl
import functools
import math
import multiprocessing
import os
import select
import stat
import termios
import threading
import time
import weakref
from multiprocessing import connection, context, util
from typing import Any

from cupool import _native, _queues

Ticket = tuple[int, int]

TICK = 0.05
# In seconds. How long a ticket that has left its carrier, or has no known one, may take to be unpickled.
CLAIM_TIME = 60.0
# The same if the carrier has closed, so that no reader can be in the middle of `recv`.
CLAIM_TIME_AFTER_CLOSE = 0.5
# How long an ending process waits for the next of its buffers to be received, and then for its work on them.
EXIT_PATIENCE, EXIT_WORK_TIME = 5.0, 60.0


class _Carrier:
    """Of no known kind."""

    def __init__(self) -> None:
        self.tickets: list[Ticket] = []
        self.idle_since = time.monotonic()

    def claim_time(self) -> float:
        """How long its tickets have, if nothing changes. Infinite while it may still deliver them."""
        return CLAIM_TIME

    def close(self) -> None:
        pass


class _Pipe(_Carrier):
    """Keeps a copy of the writing end, since the reader may go on after the program has closed its own."""

    def __init__(self, writer: connection.Connection) -> None:
        super().__init__()
        self._fd = os.dup(writer.fileno())

    def claim_time(self) -> float:
        hang_up = select.poll()
        hang_up.register(self._fd, 0)
        if hang_up.poll(0):
            return CLAIM_TIME_AFTER_CLOSE
        unread = array.array("i", [0])
        is_socket = stat.S_ISSOCK(os.fstat(self._fd).st_mode)
        fcntl.ioctl(self._fd, termios.TIOCOUTQ if is_socket else termios.FIONREAD, unread)
        return math.inf if unread[0] != 0 else CLAIM_TIME

    def close(self) -> None:
        os.close(self._fd)


class _NewProcess(_Carrier):
    """The arguments of a process, which may take any time to start."""

    def __init__(self, popen: Any) -> None:
        super().__init__()
        self._popen = weakref.ref(popen)

    def claim_time(self) -> float:
        popen = self._popen()
        if popen is None or popen.returncode is not None:
            return 0
        if (sentinel := getattr(popen, "sentinel", None)) is None:
            return CLAIM_TIME  # It is still being started, or that has failed.
        ended = select.poll()
        ended.register(sentinel, select.POLLIN)
        return 0 if ended.poll(0) else math.inf


# It is re-entrant for the sake of finalisers and signal handlers that send.
_lock = threading.RLock()
_carriers: dict[object, _Carrier] = {}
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


def free_closed() -> None:
    if not _closed or _queues.have_backlog():
        return
    waiting = _closed.valuerefs()
    if not _queues.have_backlog():  # Again, since another thread may have added one in between.
        for buffer in filter(None, (reference() for reference in waiting)):
            buffer._free()
            _closed.pop(id(buffer), None)


def offer(block: _native.Block) -> Ticket:
    """For a reducer."""
    ticket = _native.offer(block)
    popen = context.get_spawning_popen()
    writer = None if popen else _queues.destination()
    key = weakref.ref(popen or writer) if popen or writer else ticket
    with _lock:
        if (carrier := _carriers.get(key)) is None:
            try:
                carrier = _NewProcess(popen) if popen else _Pipe(writer) if writer else _Carrier()
            except OSError:
                _native.withdraw([ticket])
                raise
            _carriers[key] = carrier
        carrier.tickets.append(ticket)
        carrier.idle_since = time.monotonic()
        _start_watching()
    return ticket


def _sweep() -> int:
    """Gives the number of offers that are still open."""
    with _lock:
        known = [ticket for carrier in _carriers.values() for ticket in carrier.tickets]
    ended = set(known).difference(_native.still_open(known))
    lost = []
    with _lock:
        for key, carrier in list(_carriers.items()):
            carrier.tickets = [ticket for ticket in carrier.tickets if ticket not in ended]
            now, claim_time = time.monotonic(), carrier.claim_time() if carrier.tickets else 0
            if claim_time == math.inf:
                carrier.idle_since = now
            elif now - carrier.idle_since >= claim_time:
                lost += carrier.tickets
                _carriers.pop(key).close()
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
                if not _carriers and not _closed:
                    _watcher = None
                    return
    except RuntimeError:  # CUDA can no longer be used, because exit has begun.
        return


def _finish() -> None:
    """A buffer's memory is its sender's. A main process has already waited for its children."""
    fewest, until = math.inf, math.inf
    while (
        multiprocessing.parent_process() is not None and time.monotonic() < until and (left := _sweep()) > 0
    ):
        if left < fewest:
            fewest, until = left, time.monotonic() + EXIT_PATIENCE
        time.sleep(TICK / 10)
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
    while _carriers:
        _carriers.popitem()[1].close()


os.register_at_fork(after_in_child=_forget_parents_offers)
