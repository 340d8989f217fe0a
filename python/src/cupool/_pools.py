"""The three kinds of pool."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal, NoReturn, SupportsIndex

from cupool import _buffer, _checks, _native, _sending, _streams
from cupool._arguments import LARGEST_ADDRESS, flag, in_range, ordinal, size_limit
from cupool._errors import OutOfMemoryError
from cupool._frameworks import Statistics
from cupool._native import Kind, Place

Backing = Literal["automatic", "driver_pool", "pages", "plain"]
Location = Literal["host"] | tuple[Literal["device", "numa"], int] | None

_NO_THRESHOLD = LARGEST_ADDRESS


@dataclasses.dataclass(frozen=True)
class PoolStatistics(Statistics):
    """One pool at one moment. A freed buffer that another process still has counts as cached."""

    peak_live_bytes: int


def _devices(devices: SupportsIndex | Iterable[SupportsIndex]) -> list[int]:
    return [ordinal("device", device) for device in (devices if isinstance(devices, Iterable) else [devices])]


def _threshold(size: int | None) -> int:
    return _NO_THRESHOLD if size is None else in_range("release_threshold", size, _NO_THRESHOLD)


class MemoryPool:
    """What the three kinds share. Thread-safe. A pool lasts as long as this object or any of its buffers.

    Each constructor takes these, with sizes in bytes:

    - `max_pool_size` limits live plus cached bytes. None and 0 are no limit; "80%" is of the GPU's memory.
    - `shareable` lets its buffers go to other processes. Whoever gets one can reach the whole pool.
    - `initial_pool_size` is reserved at once.
    - `release_threshold` is the most that is kept for reuse. None is no limit.
    - Without `cache`, every buffer is its own driver allocation.
    - `backing` is where the memory comes from. "automatic" follows `CUPOOL_BACKING`, or is "driver_pool".
    - `checks` finds overruns, uses after free and leaks, and "all" covers every byte of large buffers too.
    """

    def __init__(
        self,
        kind: Kind,
        place: tuple[Place, int],
        placed_by: str,
        max_pool_size: int | str | None,
        shareable: bool,
        initial_pool_size: int,
        release_threshold: int | None,
        cache: bool,
        backing: Backing,
        checks: _checks.Checks,
        overflow_size: int | str | None = None,
    ) -> None:
        if not isinstance(backing, str) or backing not in _native.Backing.__members__:
            known = ", ".join(map(repr, _native.Backing.__members__))
            raise ValueError(f"cupool: backing must be one of {known}, not {backing!r}")
        limit, overflow = size_limit(max_pool_size), size_limit(overflow_size, "overflow_size")
        self._shareable = flag("shareable", shareable)
        self._initial_pool_size = in_range("initial_pool_size", initial_pool_size)
        self._threshold = _threshold(release_threshold)
        coverage = _checks.parse(checks)
        self._cache = flag("cache", cache)
        self._is_for_host = kind != Kind.device
        self._refusal = (
            None if shareable else "its pool is not shareable; create the pool with shareable=True"
        )
        if kind == Kind.managed:
            self._refusal = "managed memory is not shareable between processes; use a device or pinned pool"
        if shareable and (kind == Kind.managed or backing == "plain"):
            what = "a managed pool" if kind == Kind.managed else f"backing={backing!r}"
            raise ValueError(f"cupool: shareable must be False with {what}, whose memory cannot be shared")
        try:
            self._pool = _native.Pool(
                kind,
                *place,
                self._initial_pool_size,
                self._threshold,
                self._shareable,
                limit,
                self._cache,
                _native.Backing[backing],
                overflow,
                *coverage,
            )
        except ValueError as error:
            arguments = placed_by if backing == "automatic" else f"{placed_by}, {backing=}"
            raise ValueError(f"{error} ({arguments})") from None
        if shareable:
            _sending.finish_before_exit()

    def allocate(self, nbytes: int, stream: object = None) -> _buffer.Buffer:
        """Gives `nbytes` of uninitialised memory, usable by the work that is queued on `stream` from now on.

        `stream` is an integer handle, a framework's stream, or anything with `__cuda_stream__`. None is the
        legacy default stream; pinned and managed memory is then also usable by the CPU at once.
        Raises `OutOfMemoryError`, a `MemoryError`, if there is no room.
        """
        size = in_range("nbytes", nbytes)
        idle = stream is None and self._is_for_host
        handle = None if idle else _streams.handle_of(stream)
        waiting = _sending.free_closed()
        try:
            block = _native.allocate_block(self._pool, size, handle, stream)
        except OutOfMemoryError as error:
            if not (waiting and self._shareable):
                raise
            if not _sending.wait_for_closed():
                raise OutOfMemoryError(
                    f"{error} Closed buffers are still live because a multiprocessing queue or pool may have "
                    "yet to pickle them: drop your references to them."
                ) from None
            block = _native.allocate_block(self._pool, size, handle, stream)
        return _buffer.Buffer(block, self._refusal, idle=idle)

    def try_allocate(self, nbytes: int, stream: object = None) -> _buffer.Buffer | None:
        """Gives None where `allocate` would wait or raise `OutOfMemoryError`. It breaks no graph capture."""
        size = in_range("nbytes", nbytes)
        idle = stream is None and self._is_for_host
        block = _native.try_allocate_block(
            self._pool, size, None if idle else _streams.handle_of(stream), stream
        )
        return None if block is None else _buffer.Buffer(block, self._refusal, idle=idle)

    def statistics(self) -> PoolStatistics:
        _sending.free_closed()
        _native.release_postponed()
        figures = self._pool.statistics()
        return PoolStatistics(*figures[:7], host_bytes=figures[7])

    def check(self) -> None:
        """As `cupool.check`, for this pool's buffers."""
        _sending.free_closed()
        _native.release_postponed()
        _checks.raise_any(_native.check_pool(self._pool))

    def reset_peaks(self) -> None:
        self._pool.reset_peaks()

    def trim(self, keep_bytes: int = 0) -> None:
        """Releases idle memory until at most `keep_bytes` are reserved, or nothing idle is left.

        Waits for the work that still uses freed memory, and so can invalidate an open graph capture.
        """
        size = in_range("keep_bytes", keep_bytes)
        _sending.free_closed()
        _native.release_postponed()
        self._pool.trim(size)

    trim_to = trim

    def try_trim_to(self, keep_bytes: int = 0) -> int:
        """Like `trim`, as far as that needs no wait. Breaks no capture. Gives the bytes still reserved."""
        return self._pool.try_trim(in_range("keep_bytes", keep_bytes))

    def owns(self, ptr: int) -> bool:
        """Whether the address lies in a live buffer of this pool."""
        return self._pool.owns(in_range("ptr", ptr, LARGEST_ADDRESS))

    def enable_access_from(self, devices: int | Iterable[int], *, read_only: bool = False) -> None:
        """Lets other GPUs use all present and future buffers. If one is refused, none changes."""
        self._pool.enable_access_from(_devices(devices), flag("read_only", read_only))

    def disable_access_from(self, devices: int | Iterable[int]) -> None:
        self._pool.disable_access_from(_devices(devices))

    def is_accessible_from(self, device: int) -> bool:
        return self._pool.is_accessible_from(ordinal("device", device))

    @property
    def max_pool_size(self) -> int | None:
        return self._pool.max_pool_size() or None

    def set_max_pool_size(self, size: int | str | None) -> None:
        """Moves the limit, without waiting. Live buffers stay, even if they exceed it."""
        self._pool.set_max_pool_size(size_limit(size))

    @property
    def shareable(self) -> bool:
        return self._shareable

    @property
    def initial_pool_size(self) -> int:
        return self._initial_pool_size

    @property
    def release_threshold(self) -> int | None:
        return None if self._threshold == _NO_THRESHOLD else self._threshold

    @release_threshold.setter
    def release_threshold(self, size: int | None) -> None:
        threshold = _threshold(size)
        self._pool.set_release_threshold(threshold)
        self._threshold = threshold

    @property
    def cache(self) -> bool:
        return self._cache

    @property
    def checks(self) -> _checks.Checks:
        """Those in effect, which `CUPOOL_CHECKS` has a say in."""
        is_on, every_byte = self._pool.checks()
        return "all" if every_byte else is_on

    @property
    def backing(self) -> str:
        """The one in effect, which is never "automatic"."""
        return self._pool.backing().name

    @property
    def handle(self) -> int:
        """The driver's `CUmemoryPool`, or 0 with the "plain" backing."""
        return self._pool.handle()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "cupool: a pool belongs to its process and cannot be pickled; send its buffers instead"
        )


class DeviceMemoryPool(MemoryPool):
    """Memory on one GPU, by default the current one.

    `overflow_size` is the most host memory that may stand in for it when an allocation would otherwise fail.
    That needs the "pages" backing, and chooses it.
    """

    def __init__(
        self,
        device: int | None = None,
        max_pool_size: int | str | None = None,
        shareable: bool = False,
        *,
        initial_pool_size: int = 0,
        release_threshold: int | None = None,
        cache: bool = True,
        backing: Backing = "automatic",
        checks: _checks.Checks = False,
        overflow_size: int | str | None = None,
    ) -> None:
        place = (Place.none, 0) if device is None else (Place.device, ordinal("device", device))
        properties = max_pool_size, shareable, initial_pool_size, release_threshold, cache, backing, checks
        super().__init__(Kind.device, place, f"{device=}", *properties, overflow_size)

    @property
    def device(self) -> int:
        return self._pool.place()[1]

    @property
    def overflow_size(self) -> int | None:
        return self._pool.overflow_size() or None

    def sleep(self, *, keep: bool = True) -> None:
        """For the "pages" backing: as `cupool.sleep`, for this pool's buffers."""
        _sending.free_closed()
        _native.release_postponed()
        self._pool.sleep(flag("keep", keep))

    def wake(self, *, keep_backups: bool = False) -> None:
        """As `cupool.wake`, for this pool's buffers."""
        self._pool.wake(flag("keep_backups", keep_backups))

    def is_asleep(self) -> bool:
        return self._pool.is_asleep()


class PinnedMemoryPool(MemoryPool):
    """Page-locked host memory on one NUMA node, by default the one nearest the current GPU."""

    def __init__(
        self,
        numa_id: int | None = None,
        max_pool_size: int | str | None = None,
        shareable: bool = False,
        *,
        initial_pool_size: int = 0,
        release_threshold: int | None = None,
        cache: bool = True,
        backing: Backing = "automatic",
        checks: _checks.Checks = False,
    ) -> None:
        place = (Place.none, 0) if numa_id is None else (Place.numa, ordinal("numa_id", numa_id))
        properties = max_pool_size, shareable, initial_pool_size, release_threshold, cache, backing, checks
        super().__init__(Kind.pinned, place, f"{numa_id=}", *properties)

    @property
    def numa_id(self) -> int:
        """-1 if no node was named and none could be had."""
        place, node = self._pool.place()
        return node if place == Place.numa else -1


def _preferred_place(location: Location) -> tuple[Place, int]:
    match location:
        case None:
            return Place.none, 0
        case "host":
            return Place.host, 0
        case ("device" | "numa" as place, number):
            return Place[place], ordinal("the number in preferred_location", number)
    raise ValueError(
        f'cupool: preferred_location must be None, "host", ("device", n) or ("numa", n), not {location!r}'
    )


class ManagedMemoryPool(MemoryPool):
    """Memory that migrates on demand. Give it a `max_pool_size`: the driver can hang when it runs out."""

    def __init__(
        self,
        preferred_location: Location = None,
        max_pool_size: int | str | None = None,
        shareable: bool = False,
        *,
        initial_pool_size: int = 0,
        release_threshold: int | None = None,
        cache: bool = True,
        backing: Backing = "automatic",
        checks: _checks.Checks = False,
    ) -> None:
        place = _preferred_place(preferred_location)
        properties = max_pool_size, shareable, initial_pool_size, release_threshold, cache, backing, checks
        super().__init__(Kind.managed, place, f"{preferred_location=}", *properties)

    @property
    def preferred_location(self) -> Location:
        place, number = self._pool.place()
        others: dict[Place, Any] = {Place.none: None, Place.host: "host"}
        location: Location = others.get(place, (place.name, number))
        return location

    @staticmethod
    def is_supported() -> bool:
        """Whether the driver has managed pools. The "plain" backing needs none."""
        return _native.has_managed_pools()
