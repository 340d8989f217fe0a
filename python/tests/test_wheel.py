"""The wheel of ci/wheel, in a new environment whose PATH has no compiler and no toolkit."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import venv
from importlib import util
from pathlib import Path

import pytest

from children import SECONDS_ALLOWED

WHEELS = os.environ.get("CUPOOL_WHEELS")
TORCH_FOLDERS = list(filter(None, os.environ.get("CUPOOL_TORCH_FOLDERS", "").split(":")))
TOOLKIT = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1]
pytestmark = pytest.mark.skipif(not WHEELS, reason="needs CUPOOL_WHEELS, which ci/python sets")


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        [self.packages] = folder.glob("lib/*/site-packages")
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-index"]
        variables = os.environ | {"PYTHONPATH": ""}
        subprocess.run([*pip, "-f", WHEELS, "cupool"], check=True, capture_output=True, env=variables)

    def run(self, *command):
        """It must end well, and complain of nothing."""
        variables = {"PATH": str(self.folder / "bin"), "HOME": str(self.folder)}
        variables["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")  # For the driver.
        ended = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True, timeout=SECONDS_ALLOWED
        )
        assert (ended.returncode, ended.stderr) == (0, "")
        return ended.stdout


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("clean"))


def test_it_is_one_wheel_for_every_python_and_names_no_folder_of_its_builder(clean):
    [wheel] = Path(WHEELS).glob("cupool-*.whl")
    assert "-cp310-abi3-manylinux_" in wheel.name
    for file in [*clean.packages.glob("cupool/**/*.so"), clean.folder / "bin/cupool-replay"]:
        assert "PATH" not in subprocess.check_output(["readelf", "--dynamic", file], text=True)


def test_it_brings_the_replay_tool(clean):
    trace = Path(__file__).parents[2] / "benchmarks/traces/gpt2-train.csv.xz"
    result = json.loads(clean.run("cupool-replay", "--simulate", "--json", "-q", trace))
    assert result["trace"]["live_peak_bytes"] > 2**30


@pytest.mark.parametrize("python", ["PYTHONPATH=. python", "python -I"])
def test_a_job_keeps_cupool_whatever_it_does_to_pythonpath(clean, python):
    command = f"""{python} -c 'import sys; print("_cupool_startup.job" in sys.modules)'"""
    assert clean.run("cupool", "run", "/bin/sh", "-c", command) == "True\n"
    assert clean.run("/bin/sh", "-c", command) == "False\n"


@pytest.mark.needs("cupy")
def test_it_serves_a_python_that_has_no_cupool_of_its_own(clean, tmp_path):
    venv.create(tmp_path, symlinks=True)
    [packages] = tmp_path.glob("lib/*/site-packages")
    (packages / "frameworks.pth").write_text(str(Path(util.find_spec("cupy").origin).parents[1]))
    source = "import cupy; print(type(cupy.get_default_memory_pool()).__module__)"
    assert clean.run("cupool", "run", tmp_path / "bin/python", "-c", source) == "cupool._cupy_hooks\n"


@pytest.mark.skipif(not any(TOOLKIT.rglob("libcupti.so.13")), reason="needs the CUDA 13 Toolkit, with CUPTI")
@pytest.mark.parametrize("folder", TORCH_FOLDERS, ids=lambda folder: Path(folder).parent.name)
def test_its_backend_loads_beside_pytorchs_libraries(clean, folder):
    """The toolkit's two libraries stand for those that come with PyTorch."""
    source = """
        import ctypes, os, runpy, sys, types
        from pathlib import Path
        from cupool import _torch_build as build

        torch, toolkit = map(Path, sys.argv[1:])
        for name in ("cudart", "cupti"):
            ctypes.CDLL(next(toolkit.rglob(f"lib{name}.so.13")), os.RTLD_GLOBAL)
        for name in build._LIBRARIES:
            ctypes.CDLL(torch / f"lib/lib{name}.so")
        version = types.SimpleNamespace(**runpy.run_path(torch / "version.py"))
        module = types.SimpleNamespace(__file__=torch / "x", __version__=version.__version__, version=version)
        backend = build.load(target := build.Target.of(module))
        print(Path(backend._name).parent == build.BUILT, target.release in (build.OLDEST, build.NEWEST))
    """
    assert clean.run("python", "-c", textwrap.dedent(source), folder, TOOLKIT) == "True True\n"


@pytest.mark.gpu("torch")
def test_pytorch_runs_on_it_and_nothing_is_compiled(tmp_path):
    clean = Environment(tmp_path)
    (clean.packages / "frameworks.pth").write_text(str(Path(util.find_spec("torch").origin).parents[1]))
    source = (
        "import torch; print(torch.ones(9, device='cuda').sum().item(), torch.cuda.get_allocator_backend())"
    )
    assert clean.run("cupool", "run", "python", "-c", source) == "9.0 cupool\n"
    assert not (tmp_path / ".cache/cupool").exists()
