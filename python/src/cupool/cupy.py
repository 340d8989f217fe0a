"""cupool as CuPy's allocator of device and pinned memory."""

from cupool import _checks, _frameworks, _native

__all__ = ["install"]


def install(
    *,
    max_pool_size: int | str | None = None,
    overflow_size: int | str | None = None,
    checks: _checks.Checks = False,
) -> None:
    """Makes cupool allocate CuPy's device and pinned memory from now on. Earlier arrays stay valid.

    `max_pool_size` limits each device's pool, in bytes or as a percentage such as "80%". 0 is no limit, and
    None leaves it as it is. `overflow_size` is given in the same way: the most host memory that may stand in
    for each device's when an allocation would otherwise fail. 0 is none.
    `checks` finds overruns, uses after free and leaks: see `cupool.check`. "all" covers every byte of large
    blocks too. False leaves it as it is.
    Does not start CUDA.
    """
    import cupy

    from cupool import _cupy_hooks, _cupy_memory

    if _checks.switch_on(checks):
        _cupy_hooks.watch_for_streams()
    _frameworks.set_sizes(max_pool_size, overflow_size)
    _frameworks.keep_nccl_from_registering_pages()
    allocate_device, allocate_pinned = _native.cupy_allocators(_cupy_memory)
    _cupy_hooks.install(allocate_device, allocate_pinned)
    cupy.cuda.set_allocator(allocate_device)
    cupy.cuda.set_pinned_memory_allocator(allocate_pinned)
