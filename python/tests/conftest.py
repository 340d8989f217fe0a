"""Runs each test in a process of its own, and skips the ones that need what this machine lacks."""

import functools
import importlib.util
import inspect
import shutil
import subprocess

import pytest

pytest.register_assert_rewrite("both", "children", "simulated_gpu")


@functools.cache
def has_gpu():
    return bool(shutil.which("nvidia-smi")) and subprocess.getoutput("nvidia-smi -L").startswith("GPU")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if not has_gpu():
            pytest.skip("needs a GPU")
        for module in mark.args:
            if importlib.util.find_spec(module) is None:
                pytest.skip(f"needs {module}")


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    """Makes `cupool.torch.install` fall back to the plug-in."""
    monkeypatch.setenv("CUPOOL_BUILD_DIR", str(tmp_path / "builds"))
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("PYTHONWARNINGS", "ignore:cupool")


@pytest.fixture(params=["backend", "plug-in"])
def either_interface(request):
    if request.param == "plug-in":
        request.getfixturevalue("no_compiler")


def pytest_pyfunc_call(pyfuncitem):
    from children import Child

    names = inspect.signature(pyfuncitem.obj).parameters
    Child(pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in names}).result()
    return True
