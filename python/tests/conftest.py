"""Runs each test in a process of its own, and skips the ones that need what this machine lacks."""

import functools
import importlib.util
import inspect
import shutil
import subprocess

import pytest

pytest.register_assert_rewrite("both", "children", "parties", "simulated_gpu")


@functools.cache
def has_gpu():
    return bool(shutil.which("nvidia-smi")) and subprocess.getoutput("nvidia-smi -L").startswith("GPU")


def has_module(name):
    parent = name.rpartition(".")[0]
    return (not parent or has_module(parent)) and importlib.util.find_spec(name) is not None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")
    for mark in (*item.iter_markers("gpu"), *item.iter_markers("needs")):
        for module in mark.args:
            if not has_module(module):
                pytest.skip(f"needs {module}")


def pytest_pyfunc_call(pyfuncitem):
    from children import Child

    names = inspect.signature(pyfuncitem.obj).parameters
    Child(pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in names}).result()
    return True
