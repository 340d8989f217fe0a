"""The parts of the PyTorch integration that need no GPU, over a stand-in for PyTorch."""

import importlib
import os
import sys
import types
import warnings

import pytest

import cupool
from _cupool_startup.imports import Watcher
from cupool import _torch_receiving, _torch_settings

STAND_IN = """
import types
cuda = types.SimpleNamespace(get_allocator_backend=lambda: "native")
class UntypedStorage:
    _new_shared_cuda = staticmethod(lambda *arguments: "theirs")
"""


def settings_over_stand_in(latest="", **environment):
    """Gives the setter that programs see, what PyTorch's own was given, and the calls for CUDA's start."""
    for name in (*_torch_settings._VARIABLES, "CUPOOL_BACKING"):
        os.environ.pop(name, None)
    os.environ.update(environment)
    given, at_start = [], []
    torch = types.SimpleNamespace(
        _C=types.SimpleNamespace(_accelerator_setAllocatorSettings=given.append),
        cuda=types.SimpleNamespace(_lazy_call=at_start.append),
        distributed=None,
    )
    _torch_settings.install(torch, latest)
    return torch._C._accelerator_setAllocatorSettings, given, at_start


@pytest.mark.parametrize(
    ("environment", "reported"),
    [
        ({}, True),
        ({"PYTORCH_ALLOC_CONF": " expandable_segments : False,"}, False),
        ({"PYTORCH_CUDA_ALLOC_CONF": "", "PYTORCH_ALLOC_CONF": "expandable_segments:False"}, True),
        ({"CUPOOL_BACKING": "plain"}, False),
        ({"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "1"}, False),
    ],
)
def test_expandable_segments_says_whether_tensors_are_on_pages(environment, reported):
    assert settings_over_stand_in(**environment)[1] == [f"expandable_segments:{reported}"]


def test_a_choice_lasts_through_other_settings_and_the_environment_counts_until_cuda_starts():
    change, given, at_start = settings_over_stand_in()
    os.environ["CUPOOL_BACKING"] = "plain"
    at_start[0]()
    assert given[-1] == "expandable_segments:False"
    change("expandable_segments:True")
    change("per_process_memory_fraction:0.5")
    assert given[-1] == "per_process_memory_fraction:0.5,expandable_segments:True"


def test_settings_that_the_job_puts_in_the_environment_before_cuda_starts_count():
    _, given, at_start = settings_over_stand_in()
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:False,per_process_memory_fraction:0.5"
    at_start[0]()
    assert given[-1] == "expandable_segments:False,per_process_memory_fraction:0.5"


@pytest.mark.parametrize("setter_is_first", [False, True])
def test_the_setter_wins_over_an_environment_that_changed_before_cuda_starts(setter_is_first):
    change, given, at_start = settings_over_stand_in()
    if setter_is_first:
        change("expandable_segments:False")
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if not setter_is_first:
        change("expandable_segments:False")
    at_start[0]()
    assert given[-1] == "expandable_segments:False"


def test_each_ignored_key_warns_once_and_pytorch_never_sees_the_backend():
    text = "backend:native,roundup_power2_divisions:[256:1,>:4]"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        change, given, _ = settings_over_stand_in(PYTORCH_ALLOC_CONF=text)
        change(text)
        change(f"{text},max_split_size_mb:64")
    assert [str(warning.message).split(" in ")[0] for warning in caught] == [
        "cupool: ignoring backend, roundup_power2_divisions",
        "cupool: ignoring max_split_size_mb",
    ]
    assert given[0] == "roundup_power2_divisions:[256:1,>:4],expandable_segments:True"
    assert not any("backend" in text for text in given)


@pytest.mark.parametrize("limit", [None, 2**30])
def test_without_a_backend_install_warns_once_with_the_reason_and_changes_nothing(limit):
    # It has nothing that could be patched, so any attempt raises.
    torch = sys.modules["torch"] = types.SimpleNamespace(
        __file__="torch/__init__.py",
        __version__="2.10.0",
        version=types.SimpleNamespace(cuda="13.0", git_version="", debug=False),
        cuda=types.SimpleNamespace(is_initialized=lambda: False),
    )
    environment = dict(os.environ)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cupool.torch.install(max_pool_size=limit)
        torch.cuda.is_initialized = lambda: True
        cupool.torch.install()
    [warning] = caught
    assert (warning.category, warning.filename) == (RuntimeWarning, __file__)
    assert "keeps its own allocator" in str(warning.message)
    assert "this is 2.10.0" in str(warning.message)
    assert ("max_pool_size" in str(warning.message)) == bool(limit)
    assert dict(os.environ) == environment


@pytest.mark.parametrize("first", ["cupool", "torch"])
def test_importing_cupool_lets_pytorchs_allocator_open_its_handles(first, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules.pop("torch", None)
    sys.meta_path[:] = [one for one in sys.meta_path if not isinstance(one, Watcher)]
    if first == "torch":
        importlib.import_module("torch")
    importlib.reload(sys.modules["cupool"])
    monkeypatch.setattr(_torch_receiving, "_open_pages", lambda *arguments: "ours")
    open_storage = importlib.import_module("torch").UntypedStorage._new_shared_cuda
    assert [open_storage(0, handle) for handle in (b"\x7fcupool\1", b"\2c")] == ["ours", "theirs"]


def test_a_missing_pytorch_is_an_import_error_beside_a_finder_of_the_old_kind(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    old = types.SimpleNamespace(find_module=lambda name, path=None: None)
    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", ImportWarning)
        patch.setattr(sys, "meta_path", [Watcher("torch", print), old])
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("torch")
