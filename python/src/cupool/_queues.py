"""All that the package knows of multiprocessing's insides, which have no public form.

A queue or an executor pickles an item some time after it was given it, on a thread of its own.
"""

import multiprocessing.queues
import sys
import threading
from multiprocessing import connection
from typing import Any, NoReturn

_FEEDER = "QueueFeederThread"
# Where `Queue._feed` has these arguments.
_NOT_EMPTY, _SEND_BYTES = 1, 2


def _arguments_of(thread: threading.Thread) -> tuple[Any, ...]:
    """Empty once it has ended."""
    return getattr(thread, "_args", ())


def _is_in(thread: Any, function: str) -> bool:
    frame = sys._current_frames().get(thread.ident)
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


def _is_feeding(thread: threading.Thread) -> bool:
    """A `put` takes it off its condition's list of waiters."""
    arguments = _arguments_of(thread) if thread.name == _FEEDER else ()
    return len(arguments) > _NOT_EMPTY and not arguments[_NOT_EMPTY]._waiters


def _has_backlog(thread: Any) -> bool:
    if getattr(thread, "pending_work_items", None):  # A ProcessPoolExecutor's.
        return not thread.work_ids_queue.empty() or _is_in(thread, "add_call_item_to_queue")
    is_pools = getattr(getattr(thread, "_target", None), "__qualname__", None) == "Pool._handle_tasks"
    return is_pools and any(_arguments_of(thread)[-1:])


def have_backlog() -> bool:
    """Whether any may have an item that it has not pickled yet. It errs towards yes."""
    # In the order in which an item moves: from an executor to a feeder, which may only then be started.
    return any(map(_has_backlog, threading.enumerate())) or any(map(_is_feeding, threading.enumerate()))


def destination() -> connection.Connection | None:
    """Where the pickle that this thread is making will be written, if that can be told."""
    thread = threading.current_thread()
    if thread.name == _FEEDER:
        found = getattr(_arguments_of(thread)[_SEND_BYTES], "__self__", None)
    else:
        frame: Any = sys._getframe(1)
        while frame is not None and frame.f_code not in _WRITERS:
            frame = frame.f_back
        owner = None if frame is None else frame.f_locals.get("self")
        found = getattr(owner, "_writer", owner)
    return found if isinstance(found, connection.Connection) else None


_WRITERS = (connection.Connection.send.__code__, multiprocessing.queues.SimpleQueue.put.__code__)


def would_drop_the_item() -> bool:
    """Whether an error in this thread's pickling would only be printed, and leave the receiver waiting."""
    thread = threading.current_thread()
    prints = multiprocessing.queues.Queue._on_queue_feeder_error  # type: ignore[attr-defined]
    return thread.name == _FEEDER and any(argument is prints for argument in _arguments_of(thread))


def would_hang_a_pool() -> bool:
    """Whether this thread unpickles for a `Pool`, which an error there stops with its tasks unanswered."""
    frame: Any = sys._getframe(1)
    passing = ("cupool.", "multiprocessing.connection", "multiprocessing.queues")
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(passing):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__") == "multiprocessing.pool")


def _raise(error: Exception) -> NoReturn:
    raise error


def failure_for_receiver(error: Exception) -> tuple[Any, ...]:
    """What a reducer returns to make the receiver's `get` raise `error`."""
    return _raise, (error,)
