"""Lets PyTorch's own allocator open the tensors that a process on cupool sends, once cupool is imported."""

import contextlib
import fcntl
import os
import weakref
from typing import Any

from _cupool_startup.imports import after_import
from cupool import _native

_PAGES_HANDLE = b"\x7fcupool"


def _open_pages(
    torch: Any,
    device: int,
    handle: bytes,
    size: int,
    offset: int,
    counter: bytes,
    counter_offset: int,
    event: bytes,
    must_wait: bool,
) -> Any:
    """Takes the arguments of `_new_shared_cuda`, and does as it does."""
    mapped = [_native.SharedPages(bytes(handle), device)]
    storage = torch._C._construct_storage_from_data_pointer(
        mapped[0].address + offset, torch.device("cuda", device), size
    )

    def close() -> None:
        torch.cuda.current_stream(device).synchronize()
        mapped.clear()
        torch.UntypedStorage._release_ipc_counter_cuda(counter, counter_offset)

    weakref.finalize(storage, close)
    if must_wait:
        torch.cuda.current_stream(device).wait_event(torch.cuda.Event.from_ipc_handle(device, event))
    return storage


def _teach(torch: Any) -> None:
    theirs = getattr(getattr(torch, "UntypedStorage", None), "_new_shared_cuda", None)
    if theirs is None:
        return

    def open_storage(device: int, handle: bytes, *rest: Any) -> Any:
        if handle.startswith(_PAGES_HANDLE) and torch.cuda.get_allocator_backend() != "cupool":
            return _open_pages(torch, device, handle, *rest)
        return theirs(device, handle, *rest)

    torch.UntypedStorage._new_shared_cuda = staticmethod(open_storage)


def _make_room_for_descriptors() -> None:
    """Pages come as descriptors. Once a process has threads, Linux takes milliseconds to grow its table."""
    with contextlib.suppress(OSError), open(os.devnull, "rb", buffering=0) as file:
        os.close(fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 255))


def install() -> None:
    _make_room_for_descriptors()
    os.register_at_fork(after_in_child=_make_room_for_descriptors)
    after_import("torch", _teach)
