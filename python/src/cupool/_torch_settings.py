"""PyTorch's allocator settings: what cupool honours of them, and what it tells those who read them."""

import functools
import os
import re
from typing import Any

from cupool._errors import warn

_HONOURED = {"expandable_segments", "graph_capture_record_stream_reuse", "per_process_memory_fraction"}
# The first that is set counts.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_NCCL_HOOKS = ("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK")


def parse(text: str) -> dict[str, str]:
    """A value can be a list in brackets, with commas and colons of its own."""
    return dict(re.findall(r"([^:,]+):(\[[^]]*]|[^,]*)", "".join(text.split())))


def _spell(settings: dict[str, str]) -> str:
    return ",".join(f"{key}:{value}" for key, value in settings.items())


def from_environment() -> dict[str, str]:
    return parse(next((os.environ[name] for name in _VARIABLES if name in os.environ), ""))


def _nccl_registers_all() -> bool:
    return any(os.environ.get(name, "").startswith(tuple("1yYtT")) for name in _NCCL_HOOKS)


class Settings:
    """Stands in for PyTorch's setter."""

    def __init__(self, torch: Any) -> None:
        self._set_theirs = torch._C._accelerator_setAllocatorSettings
        self._latest: dict[str, str] = {}
        self._chosen_segments: str | None = None
        self._warned: set[str] = set()

    def change(self, text: str) -> None:
        wanted = parse(text)
        if _spell(wanted) != "".join(text.split()).rstrip(","):
            self._set_theirs(text)  # It says what is wrong with it.
        self._apply(wanted)
        self._latest = wanted
        self._chosen_segments = wanted.get("expandable_segments", self._chosen_segments)
        if ignored := sorted(wanted.keys() - _HONOURED - self._warned):
            self._warned.update(ignored)
            warn(
                f"cupool: ignoring {', '.join(ignored)} in PyTorch's allocator settings, "
                "since cupool is the allocator and has no such setting",
                stacklevel=3,
            )

    def refresh(self) -> None:
        self._apply(self._latest)

    def _apply(self, wanted: dict[str, str]) -> None:
        """Pages are like expandable segments. While those are off, tensors get cudaMalloc's memory."""
        on_pages = os.environ.get("CUPOOL_BACKING") != "plain" and not _nccl_registers_all()
        settings = {**wanted}
        settings.setdefault("expandable_segments", self._chosen_segments or str(on_pages))
        settings.pop("backend", None)  # PyTorch asserts that it names the allocator.
        self._set_theirs(_spell(settings))


def _refresh_before_groups(torch: Any, settings: Settings) -> None:
    """Each process group reads NCCL's hook from the environment, and drops it under expandable segments."""
    groups: Any = getattr(torch.distributed, "distributed_c10d", None)
    make_group = getattr(groups, "_new_process_group_helper", None)
    if make_group is None:
        return

    @functools.wraps(make_group)
    def refresh_and_make(*arguments: Any, **keywords: Any) -> Any:
        settings.refresh()
        return make_group(*arguments, **keywords)

    groups._new_process_group_helper = refresh_and_make


def install(torch: Any, latest: str) -> None:
    """`latest` is what PyTorch was last given."""
    settings = Settings(torch)
    at_first = from_environment()

    @functools.cache
    def read_environment_again() -> None:
        """PyTorch reads it once, at the first use of its settings. Under `cupool run`, a job's first lines
        come between this installation and that use.
        """
        if (now := from_environment()) != at_first:
            settings.change(_spell(now))

    @functools.wraps(torch._C._accelerator_setAllocatorSettings)
    def change(env: str) -> None:
        read_environment_again()
        settings.change(env)

    def start() -> None:
        read_environment_again()
        settings.refresh()

    torch._C._accelerator_setAllocatorSettings = change
    torch.cuda._lazy_call(start)
    _refresh_before_groups(torch, settings)
    settings.change(_spell({**at_first, **parse(latest)}))
