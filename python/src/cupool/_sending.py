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
import warnings
import weakref
from multiprocessing import connection, context, util
from typing import Any

from cupool import _native, _queues
from cupool._errors import CudaError

Ticket = tuple[int, int]

TICK = 0.05
# In seconds. How long a ticket that has left its carrier, or has no known one, may take to be unpickled.
CLAIM_TIME = 60.0
# The same if the carrier has closed, so that no reader can be in the middle of `recv`.
CLAIM_TIME_AFTER_CLOSE = 0.5
# How long an ending process waits for a sign that its buffers are being read.
EXIT_PATIENCE = 5.0
# The same once their pipes are empty: a receiver may have to import libraries and start CUDA first.
EXIT_PATIENCE_ONCE_READ = 30.0
# How long it then waits for its work on them.
EXIT_WORK_TIME = 60.0
# How long a full pool waits for closed buffers to be pickled.
EXHAUSTION_PATIENCE = 1.0


class _Carrier:
    """Of no known kind."""

    def __init__(self) -> None:
        # In the order of writing, each with the time since which it is known to have left.
        self.tickets: dict[Ticket, float] = {}
        self.idle_since = time.monotonic()
        self.unread: int | None = None

    def take_lost(self, ended: set[Ticket]) -> list[Ticket]:
        """Forgets the ended tickets, and those that it gives."""
        now, overtaken = time.monotonic(), False
        for ticket in reversed(list(self.tickets)):
            if ticket in ended:
                overtaken = True
                del self.tickets[ticket]
            elif overtaken:
                self.tickets[ticket] = min(self.tickets[ticket], now)
        if (claim_time := self.claim_time()) == math.inf:
            self.idle_since = now
        all_lost = now - self.idle_since >= claim_time
        lost = [ticket for ticket, left in self.tickets.items() if all_lost or now - left >= CLAIM_TIME]
        for ticket in lost:
            del self.tickets[ticket]
        return lost

    def claim_time(self) -> float:
        """How long its tickets have, if nothing changes. Infinite while it may still deliver them."""
        return CLAIM_TIME

    def close(self) -> None:
        pass


class _Pipe(_Carrier):
    """Keeps a copy of the writing end, since the reader may go on after the program has closed its own."""

    def __init__(self, writer: connection.Connection) -> None:
        super().__init__()
        self._writer = weakref.ref(writer)
        self._fd = os.dup(writer.fileno())
        self._is_duplex = stat.S_ISSOCK(os.fstat(self._fd).st_mode)
        self._has_hung_up = False

    def claim_time(self) -> float:
        if self._fd >= 0:
            writer, watched = self._writer(), select.poll()
            # The copy must not keep the other end from learning that nobody reads what it writes.
            is_last = self._is_duplex and (writer is None or writer.closed)
            watched.register(self._fd, select.POLLIN if is_last else 0)
            for _, events in watched.poll(0):
                self._has_hung_up = events != select.POLLIN
                self.close()
        if self._fd < 0:
            return CLAIM_TIME_AFTER_CLOSE if self._has_hung_up else CLAIM_TIME
        unread = array.array("i", [0])
        fcntl.ioctl(self._fd, termios.TIOCOUTQ if self._is_duplex else termios.FIONREAD, unread)
        self.unread = unread[0]
        return math.inf if self.unread != 0 else CLAIM_TIME

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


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


def offer(block: _native.Block) -> Ticket:
    """For a reducer."""
    ticket = _native.offer(block)
    popen = context.get_spawning_popen()
    writer = None if popen else _queues.destination()
    key = (weakref.ref(popen or writer), threading.get_ident()) if popen or writer else ticket
    with _lock:
        if (carrier := _carriers.get(key)) is None:
            try:
                carrier = _NewProcess(popen) if popen else _Pipe(writer) if writer else _Carrier()
            except OSError:
                _native.withdraw([ticket])
                raise
            _carriers[key] = carrier
        carrier.tickets[ticket] = math.inf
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
            lost += carrier.take_lost(ended)
            if not carrier.tickets:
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
    except Exception as error:
        _watcher = None  # The next offer starts another.
        if not isinstance(error, CudaError):  # That one means that exit has begun.
            raise


def _wait_for_receivers() -> None:
    """For as long as its buffers are claimed, or for a while the items ahead of them are read."""
    open_before, unread_before = math.inf, None
    while (left := _sweep()) > 0:
        with _lock:
            now, unread = time.monotonic(), [carrier.unread for carrier in _carriers.values()]
        if left < open_before:
            claimed_at = read_at = now
        elif unread != unread_before:
            read_at = now
        patience = EXIT_PATIENCE_ONCE_READ if 0 in unread else EXIT_PATIENCE
        if now - read_at > patience or now - claimed_at > CLAIM_TIME:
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
    while _carriers:
        _carriers.popitem()[1].close()


os.register_at_fork(after_in_child=_forget_parents_offers)
