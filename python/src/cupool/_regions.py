"""Tags for what the frameworks allocate, and giving that memory back to the GPU for a while."""

import contextlib
import warnings
from collections.abc import Iterator

from cupool import _native
from cupool._arguments import flag

_known: set[str] = set()


@contextlib.contextmanager
def region(tag: str) -> Iterator[None]:
    """Gives `tag` to the tensors, arrays and graphs that PyTorch and CuPy allocate here, on this thread.

    Regions nest, and the innermost counts.
    """
    if not isinstance(tag, str):
        raise TypeError(f"cupool: a region's tag must be a string, not {tag!r}")
    if not tag or not tag.isprintable():
        raise ValueError(f"cupool: a region's tag must be printable and not empty, not {tag!r}")
    earlier = _native.exchange_tag(tag)
    _known.add(tag)
    try:
        yield
    finally:
        _native.exchange_tag(earlier)


def _checked(tags: tuple[str | None, ...]) -> tuple[str | None, ...]:
    for tag in tags:
        if not isinstance(tag, str | None):
            raise TypeError(f"cupool: each tag must be a string or None, not {tag!r}")
        if tag is not None and tag not in _known:
            raise ValueError(f"cupool: no region has had the tag {tag!r}; the tags are {sorted(_known)}")
    return tags


def sleep(*tags: str | None, keep: bool = True) -> None:
    """Waits for the GPU, and releases the memory of those tags there. Its addresses stay reserved.

    No tag means everything, and None what has no tag. With `keep`, the contents go to the host. Until `wake`,
    that memory can be freed, but neither used nor allocated.

    Raises `OutOfMemoryError` if the host has no room. That GPU's memory then stays awake; GPUs take
    their turns one after another.
    """
    _native.release_postponed()
    if awake := _native.sleep(_checked(tags), flag("keep", keep)):
        warnings.warn(
            f"cupool: {awake / 2**20:,.1f} MiB stay on the GPU, because memory from cudaMalloc cannot sleep. "
            "Numba's arrays, a torch.cuda.MemPool and the graphs of a job with several ranks have such "
            "memory, and so do all tensors while expandable_segments is False.",
            RuntimeWarning,
            stacklevel=2,
        )


def wake(*tags: str | None, keep_backups: bool = False) -> None:
    """Puts memory behind the addresses of those tags again. The tags are as for `sleep`.

    With `keep_backups`, the host memory stays, pinned, and the next round is quicker. The overflow of those
    tags also moves to the GPU as far as it fits, so no other thread may use their memory meanwhile.

    Raises `OutOfMemoryError` if the GPU or the limit has no room. That GPU's memory then stays asleep.
    """
    _native.wake(_checked(tags), flag("keep_backups", keep_backups))
