"""What works with neither a framework nor a GPU."""

import ast
import dataclasses
import sys
import types
from importlib import metadata, resources

import pytest

import cupool
from children import run_script


def test_using_the_package_loads_no_framework_and_no_driver(tmp_path):
    script = """
        import sys, cupool
        cupool.statistics(), cupool.trim(), cupool.torch.install, cupool.cupy.install
        frameworks = {"torch", "cupy", "numpy", "numba", "cuda.core"}
        print(frameworks & set(sys.modules), "libcuda" in open("/proc/self/maps").read())
    """
    assert run_script(script, cwd=tmp_path) == "set() False\n"


def test_the_wheel_is_typed_and_needs_no_other_package_but_nanobinds_own_code():
    on_stable_abi = cupool._native.__file__.endswith(".abi3.so")
    assert metadata.requires("cupool") == (["nanobind-backend>=1.0"] if on_stable_abi else None)
    assert all((resources.files("cupool") / name).is_file() for name in ("py.typed", "_native.pyi"))


def test_the_stub_has_the_names_of_the_module_and_its_classes():
    def compare(node, thing):
        stubbed = {getattr(item, "name", None): item for item in node.body}
        stubbed |= {item.targets[0].id: item for item in node.body if isinstance(item, ast.Assign)}
        public = {name for name in stubbed if name and not name.startswith("_")}
        assert public == {name for name in vars(thing) if name[0] not in "_@"}
        for name in public:
            if isinstance(stubbed[name], ast.ClassDef):
                compare(stubbed[name], getattr(thing, name))

    compare(ast.parse((resources.files("cupool") / "_native.pyi").read_text()), cupool._native)


def test_a_star_import_does_not_hide_the_frameworks():
    names = {}
    exec("from cupool import *", names)
    assert "statistics" in names
    assert not {"torch", "cupy", "numba"} & set(names)


@pytest.mark.parametrize("arguments", [{}, {"device": 3}, {"device": 1000}, {"pinned": True}])
def test_statistics_are_zero_before_the_first_allocation(arguments):
    assert dataclasses.astuple(cupool.statistics(**arguments)) == (0,) * 7


@pytest.mark.parametrize("function", [cupool.statistics, cupool.trim])
def test_a_number_out_of_range_is_refused_and_named(function):
    for value in (-1, 2**64):
        with pytest.raises(ValueError, match=f"not {value}"):
            function(value)
    with pytest.raises(TypeError):
        function(1.5)


def test_a_trace_that_cannot_be_made_raises_the_systems_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        cupool.start_trace(tmp_path / "missing" / "trace.csv")
    with pytest.raises(ValueError, match="null byte"):
        cupool.start_trace(f"{tmp_path}/a\0b")
    assert cupool.stop_trace() == []


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_installing_without_the_framework_names_it(framework):
    sys.modules[framework] = None
    with pytest.raises(ImportError, match=framework):
        getattr(cupool, framework).install()


def test_a_pytorch_without_cuda_is_refused():
    sys.modules["torch"] = types.SimpleNamespace(
        __version__="2.11.0+cpu", version=types.SimpleNamespace(cuda=None)
    )
    with pytest.raises(RuntimeError, match=r"2\.11\.0\+cpu was built without CUDA"):
        cupool.torch.install()
