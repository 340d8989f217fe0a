"""Turns the plain data of a PyTorch memory snapshot into a trace."""

import dataclasses
import datetime
import itertools
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from cupool._arguments import LARGEST_ADDRESS, size_text

HOW_TO_RECORD = (
    "Call torch.cuda.memory._record_memory_history() at the start of the job, and "
    "torch.cuda.memory._dump_snapshot(FILE) while that is still on"
)

_HEADER = "Thread,Time,Action,Pointer,Size,Stream,Scope\n"
_OLDER_SCOPE = '"/before the history"'
_GROWTH = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


class SnapshotError(Exception):
    """The message says what is wrong with "it"."""


@dataclasses.dataclass(frozen=True)
class Conversion:
    trace: str
    summary: str


class _Row(NamedTuple):
    action: str
    address: int
    size: int
    stream: int
    time: str = ""


def _number(record: Any, key: str) -> int:
    value = record[key]
    if type(value) is not int or not 0 <= value <= LARGEST_ADDRESS:
        raise ValueError(f"its {key} is {reprlib.repr(value)}")
    return value


def _time_of(entry: Any) -> str:
    if entry.get("time_us", 0) <= 0:
        return ""
    return f"{datetime.datetime.fromtimestamp(_number(entry, 'time_us') / 1e6):%H:%M:%S.%f}"


def _choose_device(histories: Any, wanted: int | None) -> int:
    recorded = [
        device
        for device, history in enumerate(histories)
        if any(entry["action"] in ("alloc", "oom") for entry in history)
    ]
    if not recorded:
        raise SnapshotError(f"it has no history of allocations. {HOW_TO_RECORD}")
    if wanted in recorded or (wanted is None and len(recorded) == 1):
        return recorded[0] if wanted is None else wanted
    devices = f"device{'s' * (len(recorded) > 1)} {', '.join(map(str, recorded))}"
    if wanted is None:
        raise SnapshotError(f"it has a history for {devices}, and a trace is of one. Choose it with --device")
    raise SnapshotError(f"it has no history for device {wanted}, only for {devices}")


def _active_blocks(segments: list[Any]) -> Iterator[_Row]:
    for segment in segments:
        address, stream = _number(segment, "address"), _number(segment, "stream")
        for block in segment["blocks"]:
            size = _number(block, "size")
            if block["state"] != "inactive":
                yield _Row("allocate", address, _number(block, "requested_size") or size, stream)
            address += size


def _rows(history: Any, segments: list[Any]) -> tuple[list[_Row], list[_Row]]:
    """Gives the blocks that were live when the history began, and the history.

    Those blocks are the ones that it frees without having allocated them, and the ones that are active in the
    end without its having mentioned them.
    """
    # A block's memory is taken until its other streams have finished too. But a history can skip that event.
    is_complete = any(entry["action"] == "free_completed" for entry in history)
    ending = "free_completed" if is_complete else "free_requested"
    older, rows = [], []
    latest: dict[int, _Row] = {}
    for entry in history:
        action = {"alloc": "allocate", ending: "free", "oom": "allocate failure"}.get(entry["action"])
        if action is None:
            continue
        address = 0 if entry["action"] == "oom" else _number(entry, "addr")
        row = _Row(action, address, _number(entry, "size"), _number(entry, "stream"), _time_of(entry))
        if address != 0:
            before = latest.get(address)
            if before is None and action == "free":
                older.append(row._replace(action="allocate"))
            elif before is not None and before.action == action == "allocate":
                raise SnapshotError("its history lacks frees. Record it without skip_actions")
            latest[address] = row
        rows.append(row)
    older += [block for block in _active_blocks(segments) if block.address not in latest]
    return [block._replace(time=rows[0].time) for block in sorted(older)], rows


def _reserved_peak(history: Any, segments: list[Any]) -> int:
    """Goes back in time from the segments at the end."""
    changes = (
        -_GROWTH[one["action"]] * _number(one, "size") for one in history[::-1] if one["action"] in _GROWTH
    )
    return max(itertools.accumulate(changes, initial=sum(_number(one, "total_size") for one in segments)))


def _summary(device: int, older: list[_Row], rows: list[_Row], history: Any, segments: list[Any]) -> str:
    older_bytes = sum(block.size for block in older)
    changes = ({"allocate": row.size, "free": -row.size}.get(row.action, 0) for row in rows)
    live_peak = max(itertools.accumulate(changes, initial=older_bytes))
    lines = [
        f"cupool: device {device} has {len(rows):,} events, after {len(older):,} blocks of "
        f"{size_text(older_bytes)} that were live before them.",
        f"For a live peak of {size_text(live_peak)}, the job reserved "
        f"{size_text(_reserved_peak(history, segments))}.",
    ]
    private = sum(_number(one, "total_size") for one in segments if any(one.get("segment_pool_id", ())))
    if private:
        lines.append(
            f"Graphs and MemPools have {size_text(private)}. A replay lets other tensors reuse that, and so "
            "can come out too low."
        )
    return "\n".join(
        [*lines, "To see what cupool would reserve: cupool-replay --simulate --backing pages TRACE"]
    )


def _line(row: _Row, scope: str = "") -> str:
    return f"0,{row.time},{row.action},{row.address:#x},{row.size},{row.stream:#x},{scope}\n"


def convert(snapshot: Any, wanted_device: int | None) -> Conversion:
    """Raises `SnapshotError`."""
    if isinstance(snapshot, list):  # What torch.cuda.memory_snapshot() gives.
        snapshot = {"segments": snapshot}
    try:
        if not isinstance(snapshot, dict) or not all("blocks" in one for one in snapshot["segments"]):
            raise KeyError("segments")
        histories = snapshot.get("device_traces", [])
        device = _choose_device(histories, wanted_device)
        segments = [one for one in snapshot["segments"] if one["device"] == device]
        older, rows = _rows(histories[device], segments)
        summary = _summary(device, older, rows, histories[device], segments)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, OSError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SnapshotError(f"it is not a PyTorch memory snapshot: {cause}") from None
    lines = [_HEADER, *(_line(block, _OLDER_SCOPE) for block in older), *map(_line, rows)]
    return Conversion("".join(lines), summary)
