"""Checks for overruns, uses after free and leaks."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from cupool import _native

Checks = bool | Literal["all"]


@dataclasses.dataclass(frozen=True)
class MemoryFault:
    """One bad write. `str` gives the whole report."""

    kind: Literal["write_before_start", "write_past_end", "write_after_free"]
    ptr: int
    nbytes: int
    """As requested."""
    offset: int
    """Of the first bad byte, from `ptr`."""
    stream: int
    """The handle of the allocation's stream: 1 is the legacy stream, and 0 is none."""
    allocation_stack: tuple[str, ...] = dataclasses.field(repr=False)
    """The innermost frame first, and Python's frames before the native ones."""
    free_stack: tuple[str, ...] = dataclasses.field(repr=False)
    """Empty if the block was live."""
    report: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return self.report


class MemoryFaultError(RuntimeError):
    """Checks have found bad writes. `faults` has the first ones since the last check."""

    def __init__(self, message: str, faults: Sequence[MemoryFault] = ()) -> None:
        super().__init__(message)
        self.faults = tuple(faults)


def raise_any(found: Iterable[tuple[Any, ...]]) -> None:
    if faults := [MemoryFault(*fields) for fields in found]:
        more = f"\nThere are more: `faults` has {len(faults)}." if len(faults) > 1 else ""
        raise MemoryFaultError(faults[0].report.rstrip() + more, faults)


def check() -> None:
    """Waits for all work, and examines every block of the frameworks' pools. Without checks, it does nothing.

    Raises `MemoryFaultError` if a bad write was found since the last call, now or on the way.
    """
    _native.release_postponed()
    raise_any(_native.check())


def leak_report() -> str:
    """The live blocks of the frameworks' pools by the stacks that allocated them, the most bytes first.

    Without checks, it is empty.
    """
    _native.release_postponed()
    return _native.leak_report()


def parse(checks: object) -> tuple[bool, bool]:
    """Whether they are on, and whether for every byte."""
    if isinstance(checks, int) and checks in (False, True):
        return bool(checks), False
    if isinstance(checks, str) and checks == "all":
        return True, True
    raise ValueError(f'cupool: checks must be True, False or "all", not {checks!r}')


def switch_on(checks: Checks) -> bool:
    """For the frameworks' pools. Says whether this or the environment gives them checks."""
    is_on, every_byte = parse(checks)
    if is_on:
        _native.require_checks(every_byte)
    is_on = _native.requires_checks() or os.environ.get("CUPOOL_CHECKS", "") not in ("", "0")
    if not is_on:
        _native.expect_other_streams()  # Nothing will watch for them, should checks be switched on later.
    return is_on


def watch_for_streams(kind: Any, name: str, handle_of: Callable[[Any, Any], int]) -> None:
    """Until a job has a second stream, a free can poison its block at once. An allocator hears of a stream
    only if that allocates. `handle_of` takes the method's first argument and its result.
    """
    method = getattr(kind, name)
    if hasattr(method, "watches_for_streams"):
        return

    @functools.wraps(method)
    def call_and_tell(first: Any, /, *arguments: Any, **keywords: Any) -> Any:
        result = method(first, *arguments, **keywords)
        if handle_of(first, result) > 1:
            _native.expect_other_streams()
        return result

    call_and_tell.watches_for_streams = True  # type: ignore[attr-defined]
    setattr(kind, name, call_and_tell)
