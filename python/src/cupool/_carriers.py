"""What a pickled buffer is written to, and how to tell that it will never be opened.

The pickle is a ticket for an offer: see native/buffers/questions.hpp.
"""

import array
import fcntl
import math
import os
import select
import stat
import termios
import time
import weakref
from multiprocessing import connection
from typing import Any

Ticket = tuple[int, int]

# In seconds. How long a ticket that has left its carrier, or has no known one, may take to be unpickled.
CLAIM_TIME = 60.0
# The same if the carrier has closed, so that no reader can be in the middle of `recv`.
CLAIM_TIME_AFTER_CLOSE = 0.5


class Carrier:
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


class Pipe(Carrier):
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


class NewProcess(Carrier):
    """The arguments of a process, which may take any time to start."""

    def __init__(self, popen: Any) -> None:
        super().__init__()
        self._popen = weakref.ref(popen)

    def claim_time(self) -> float:
        popen = self._popen()
        if popen is None or popen.returncode is not None:
            return 0
        # A fork server sends the process's id through the sentinel, which so is readable until that is known.
        if not hasattr(popen, "pid") or (sentinel := getattr(popen, "sentinel", None)) is None:
            return CLAIM_TIME  # It is still being started, or that has failed.
        ended = select.poll()
        ended.register(sentinel, select.POLLIN)
        return 0 if ended.poll(0) else math.inf


def make(popen: Any, writer: connection.Connection | None) -> Carrier:
    return NewProcess(popen) if popen else Pipe(writer) if writer else Carrier()
