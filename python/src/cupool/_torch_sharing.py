"""Keeps a queue from dropping a CUDA tensor that cannot be sent: its receiver gets the error."""

import functools
from multiprocessing.reduction import ForkingPickler
from typing import Any

from cupool import _queues


def _reduce(reduce_tensor: Any, tensor: Any) -> Any:
    try:
        return reduce_tensor(tensor)
    except RuntimeError as error:
        if not tensor.is_cuda or not _queues.would_drop_the_item():
            raise
        message = f"cupool: the sender could not put a CUDA tensor on this queue: {error}"
        return _queues.failure_for_receiver(RuntimeError(message))


def install(torch: Any) -> None:
    reduce_tensor = torch.multiprocessing.reductions.reduce_tensor
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, functools.partial(_reduce, reduce_tensor))
