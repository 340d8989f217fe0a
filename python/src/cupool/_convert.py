"""`cupool convert`: reads a snapshot that anyone may have written, and prints its trace."""

import argparse
import importlib
import io
import multiprocessing
import os
import pickle
import reprlib
import resource
import signal
import sys
import threading
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any, NoReturn

from cupool import _snapshot
from cupool._snapshot import SnapshotError

SUMMARY = "Turn a PyTorch memory snapshot into a trace for cupool-replay, on standard output."

_PICKLE = b"\x80"
# Modules, which many builds of Python lack.
_UNPACKERS = {b"\x1f\x8b": "gzip", b"\xfd7zXZ": "lzma", b"BZh": "bz2"}
# What a compressed byte counts as. The rations are generous enough for a file that is 500 times as small.
_PACKED_WEIGHT = 20
_OTHER_FORMATS = {
    (b"{", b"["): f"it is JSON, such as a profiler's trace, and no snapshot. {_snapshot.HOW_TO_RECORD}",
    (b"PK",): "it is a zip archive, as from torch.save. Unpack it, or save the snapshot with pickle.dump",
    (b"\x28\xb5\x2f\xfd",): "it is compressed with zstd. Try: zstd -dc FILE | cupool convert -",
    (b"Thread",): "it is a trace already, which cupool-replay reads",
}
_TOO_COSTLY = (
    "it takes far more memory or time than a snapshot of its size would, or more memory than there is"
)


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise SnapshotError(
            f"it refers to {reprlib.repr(f'{module}.{name}')}, and so could run code. "
            "A snapshot holds only plain data. Nothing was run"
        )


class _Rationed(io.RawIOBase):
    """Lets the process have memory and time in proportion to what it has read.

    Even without globals, a pickle of a few bytes can ask for any amount of either, or overflow the stack.
    """

    def __init__(self, file: Any, weight: int) -> None:
        self._file, self._weight, self._total = file, weight, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(buffer)
        self._total += count * self._weight
        for kind, most in (
            (resource.RLIMIT_AS, 2**30 + 100 * self._total),
            (resource.RLIMIT_CPU, 3 + self._total // 2**20),
            (resource.RLIMIT_CORE, 0),
        ):
            _, hard = resource.getrlimit(kind)
            resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
        return count


def _load(file: io.BufferedReader) -> object:
    packer = next((name for mark, name in _UNPACKERS.items() if file.peek().startswith(mark)), None)
    data: Any = io.BufferedReader(_Rationed(file, _PACKED_WEIGHT if packer else 1), 2**20)
    data = importlib.import_module(packer).open(data) if packer else data
    try:
        start = data.peek(64)[:64].lstrip(b"\xef\xbb\xbf \t\r\n")
        if not start.startswith(_PICKLE):
            known = (text for marks, text in _OTHER_FORMATS.items() if start.startswith(marks))
            raise SnapshotError(next(known, "it is not a binary pickle" if start else "it is empty"))
        snapshot = _DataUnpickler(data).load()
        data.read(1)  # A compressed file's checksum comes last.
        return snapshot
    except (SnapshotError, MemoryError):
        raise
    except Exception as error:  # The unpickler promises no narrower kind.
        raise SnapshotError(f"it is damaged or cut short: {reprlib.repr(str(error))}") from None


def _convert(path: str, device: int | None) -> _snapshot.Conversion:
    """Runs in a process of its own."""
    try:
        with open(0 if path == "-" else path, "rb") as file:
            return _snapshot.convert(_load(file), device)
    except OSError as error:
        raise SnapshotError(f"cannot read it: {error.strerror}") from None
    except ImportError as error:
        raise SnapshotError(f"this Python cannot unpack it: {error}") from None
    except MemoryError:
        raise SnapshotError(_TOO_COSTLY) from None


def _end_with_parent() -> None:
    def wait() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("snapshot", help="from torch.cuda.memory._dump_snapshot, or - for standard input")
    parser.add_argument("--device", type=int, metavar="N", help="which GPU, if several have a history")


def main(options: argparse.Namespace) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _end_with_parent) as apart:
            result = apart.submit(_convert, options.snapshot, options.device).result()
    except (SnapshotError, BrokenProcessPool) as error:
        cause = error if isinstance(error, SnapshotError) else _TOO_COSTLY
        print(f"cupool: cannot convert {options.snapshot!r}: {cause}.", file=sys.stderr)
        return 1
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        print(result.trace, end="", flush=True)
    except OSError as error:
        print(f"cupool: cannot write the trace: {error.strerror}.", file=sys.stderr)
        return 1
    print(result.summary, file=sys.stderr)
    return 0
