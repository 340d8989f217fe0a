"""Python need not free what is alive at exit, so checks must know what the program could still reach then."""

import atexit
import gc
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from cupool import _native

# The objects that hold a block: their module, their class, and their way to its address.
_HOLDERS: tuple[tuple[str, str, Callable[[Any], Any]], ...] = (
    ("torch", "Tensor", lambda tensor: tensor.untyped_storage().data_ptr()),
    ("torch", "UntypedStorage", operator.methodcaller("data_ptr")),
    ("cupy", "ndarray", operator.attrgetter("data.ptr")),
    ("cupy.cuda", "MemoryPointer", operator.attrgetter("ptr")),
    ("cupy.cuda", "PinnedMemoryPointer", operator.attrgetter("ptr")),
    ("numpy", "ndarray", lambda array: array.__array_interface__["data"][0]),
    ("cuda.core", "Buffer", operator.attrgetter("handle")),
    ("cupool", "Buffer", operator.attrgetter("ptr")),
)


def _addresses() -> Iterator[int]:
    held = gc.get_referents(*gc.get_objects())
    for frame in sys._current_frames().values():
        while frame is not None:
            held += frame.f_locals.values()
            frame = frame.f_back  # type: ignore[assignment]
    kinds = set(map(type, held))
    for module, name, address_of in _HOLDERS:
        holder = getattr(sys.modules.get(module), name, None)
        wanted = {kind for kind in kinds if holder and issubclass(kind, holder)}
        for item in {id(item): item for item in held if type(item) in wanted}.values():
            try:
                yield int(address_of(item))
            except Exception:  # A closed buffer has none, and nor has a sparse tensor.
                continue


def _note() -> None:
    if _native.has_had_checks():
        _native.note_reachable(list(_addresses()))


def note_at_exit() -> None:
    atexit.register(_note)
