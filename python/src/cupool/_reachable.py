"""Python need not free what is alive at exit, so checks must know what the program could still reach then."""

import atexit
import gc
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from cupool import _native


def _start_of(tensor: Any) -> Any:
    """Once a storage has a Python object, PyTorch does not free it at exit."""
    if tensor.numel() == 0:
        return tensor.untyped_storage().data_ptr()
    return tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()


# The objects that hold a block: their module, their class, and their way to its address.
_HOLDERS: tuple[tuple[str, str, Callable[[Any], Any]], ...] = (
    ("torch", "Tensor", _start_of),
    ("torch", "UntypedStorage", operator.methodcaller("data_ptr")),
    ("cupy", "ndarray", operator.attrgetter("data.ptr")),
    ("cupy.cuda", "MemoryPointer", operator.attrgetter("ptr")),
    ("cupy.cuda", "PinnedMemoryPointer", operator.attrgetter("ptr")),
    ("numpy", "ndarray", lambda array: array.__array_interface__["data"][0]),
    ("cuda.core", "Buffer", operator.attrgetter("handle")),
    ("cupool", "Buffer", operator.attrgetter("ptr")),
)


def _by_type(items: list[Any]) -> dict[type, list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[type(item)].append(item)
    return groups


def _instances(groups: dict[type, list[Any]], module: str, name: str) -> list[Any]:
    holder = getattr(sys.modules.get(module), name, None)
    wanted = [kind for kind in groups if holder and issubclass(kind, holder)]
    return list({id(item): item for kind in wanted for item in groups[kind]}.values())


def _held() -> list[Any]:
    """Not what has only a lost reference. PyTorch's C++ holds objects too, such as gradients."""
    objects = gc.get_objects()
    tracked = _by_type(objects)
    held = gc.get_referents(*objects) + _instances(tracked, "torch", "UntypedStorage")
    held += [tensor for tensor in _instances(tracked, "torch", "Tensor") if tensor._use_count() > 1]
    for frame in sys._current_frames().values():
        while frame is not None:
            held += frame.f_locals.values()
            frame = frame.f_back  # type: ignore[assignment]
    return held


def _addresses() -> Iterator[int]:
    held = _by_type(_held())
    for module, name, address_of in _HOLDERS:
        for item in _instances(held, module, name):
            try:
                yield int(address_of(item))
            except Exception:  # A closed buffer has none, and nor has a sparse tensor.
                continue


def _note() -> None:
    if _native.has_had_checks():
        _native.note_reachable(list(_addresses()))


def note_at_exit() -> None:
    atexit.register(_note)
