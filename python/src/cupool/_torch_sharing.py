"""What torch.multiprocessing needs beside the backend: any receiver can open a tensor, and none is lost."""

import functools
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

from cupool import _native, _queues

_PAGES_HANDLE = b"\x7fcupool"


class _Handle(bytes):
    """Unpickling it prepares the receiver, which may never have imported cupool."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (bytes(self),)


def _receive(handle: bytes) -> bytes:
    import torch

    if torch.cuda.get_allocator_backend() != "cupool":
        _teach_other_allocator(torch)
    return _Handle(handle)


@functools.cache
def _teach_other_allocator(torch: Any) -> None:
    theirs = torch.UntypedStorage._new_shared_cuda

    def open_storage(device: int, handle: bytes, *rest: Any) -> Any:
        if handle.startswith(_PAGES_HANDLE):
            return _open_pages(torch, device, handle, *rest)
        return theirs(device, handle, *rest)

    torch.UntypedStorage._new_shared_cuda = staticmethod(open_storage)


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


def _reduce(reduce_tensor: Any, tensor: Any) -> Any:
    try:
        return reduce_tensor(tensor)
    except RuntimeError as error:
        if not tensor.is_cuda or not _queues.would_drop_the_item():
            raise
        message = f"cupool: the sender could not put a CUDA tensor on this queue: {error}"
        return _queues.failure_for_receiver(RuntimeError(message))


def install(torch: Any) -> None:
    share = torch.UntypedStorage._share_cuda_

    def share_with_any_receiver(storage: Any) -> tuple[Any, ...]:
        device, handle, *rest = share(storage)
        return device, _Handle(handle) if handle and handle.startswith(_PAGES_HANDLE) else handle, *rest

    torch.UntypedStorage._share_cuda_ = share_with_any_receiver
    reduce_tensor = torch.multiprocessing.reductions.reduce_tensor
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, functools.partial(_reduce, reduce_tensor))
