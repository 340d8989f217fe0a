"""What the backend must know of a capture, and PyTorch does not tell an allocator."""

import functools
import os
from typing import Any

from cupool import _native, _torch_settings

# Those of torchrun, Open MPI, MPICH and Slurm.
_JOB_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def _has_several_ranks(torch: Any) -> bool:
    ranks = torch.distributed
    if ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1:
        return True
    return any(
        size.isdecimal() and int(size) > 1 for size in (os.environ.get(name, "") for name in _JOB_SIZES)
    )


def _prepare_for_ranks(torch: Any) -> None:
    """Their all-reduce kernels exchange a graph's tensors by cudaIpcGetMemHandle, unless the job's
    environment tells them that it has expandable segments.
    """
    if _has_several_ranks(torch) and _torch_settings.from_environment().get("expandable_segments") != "True":
        _native.torch_fix_graph_memory()


def install(torch: Any) -> None:
    graph = torch.cuda.CUDAGraph
    capture_begin, capture_end = graph.capture_begin, graph.capture_end

    @functools.wraps(capture_begin)
    def prepare_and_begin(*arguments: Any, **keywords: Any) -> Any:
        _prepare_for_ranks(torch)
        # It allocates the state of the random generator, which all graphs share.
        was_paused = _native.pause_tagging(True)
        try:
            return capture_begin(*arguments, **keywords)
        except BaseException:
            _native.torch_notice_ended_captures()
            raise
        finally:
            _native.pause_tagging(was_paused)

    @functools.wraps(capture_end)
    def end_and_say_so(*arguments: Any, **keywords: Any) -> Any:
        try:
            return capture_end(*arguments, **keywords)
        finally:
            _native.torch_notice_ended_captures()

    graph.capture_begin, graph.capture_end = prepare_and_begin, end_and_say_so
    _prepare_for_ranks(torch)  # For the captures of C++ code.
