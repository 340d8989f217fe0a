"""`cupool run` without a GPU. CuPy's own classes run over the simulated driver."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from children import command_line
from simulated_gpu import simulated

ON_CUPY = """
import multiprocessing, os, subprocess, sys, types
from _cupool_startup.imports import after_import
from simulated_gpu import start

stream = types.SimpleNamespace(ptr=0)
after_import("cupy.cuda", lambda cuda: setattr(cuda, "get_current_stream", lambda device=-1: stream))

def allocate(mebibytes=3):
    start()
    import cupy
    return cupy.cuda.alloc(mebibytes << 20)

def work():
    allocate(5)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parent), *sys.path[1:]]))
    return tmp_path


def job(source, *flags, errors=""):
    """Gives its output. `errors` is all that it may say on standard error, or None for anything."""
    Path("job.py").write_text(textwrap.dedent(source))
    ended = command_line("run", *flags, sys.executable, "job.py")
    assert ended.returncode == 0, ended.stderr
    assert errors in (None, ended.stderr), ended.stderr
    return ended


def job_on_cupy(source, *flags, **options):
    return job(ON_CUPY + textwrap.dedent(source), *flags, **options)


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_arguments_and_input_reach_the_command_as_they_are(separator):
    arguments = ["--peaks", "--", "-h", "--max", "a b", "", "$HOME", "\udcff"]
    script = "import sys; print(ascii(sys.argv[1:]), input())"
    ended = command_line("run", "--checks", *separator, sys.executable, "-c", script, *arguments, input="in")
    assert (ended.stdout, ended.stderr) == (f"{arguments!a} in\n", "")


def test_the_exit_status_and_a_deadly_signal_are_the_commands():
    assert command_line("run", "sh", "-c", "exit 42").returncode == 42
    assert command_line("run", "sh", "-c", "kill -USR1 $$").returncode == -signal.SIGUSR1


def test_a_signal_reaches_the_command():
    script = "trap 'exit 7' TERM; echo $$; while :; do sleep 0.05; done"
    command = [sys.executable, "-m", "cupool", "run", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as running:
        assert int(running.stdout.readline()) == running.pid
        running.terminate()
        assert running.wait(20) == 7


@pytest.mark.parametrize("number", [signal.SIGPIPE, signal.SIGXFSZ])
def test_the_command_does_not_inherit_the_signals_that_python_ignores(number):
    ended = command_line("run", "sh", "-c", f"ulimit -c 0; kill -{number:d} $$")
    assert ended.returncode == -number


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "name a command"),
        (["--max-pool-size", "lots", "true"], 2, "--max-pool-size must be max, a size such as"),
        (["--overflow-size=101%", "true"], 2, "not '101%'"),
        (["--max-pool-size", "\udcff", "true"], 2, "--max-pool-size must be"),
        (["--trace", "missing/job.csv", "true"], 2, "--trace needs a file"),
        (["--trace", ".", "true"], 2, "--trace needs a file"),
        (["--peak", "true"], 2, "--peak"),
        (["no-such-program"], 127, "cannot run 'no-such-program': No such file"),
        (["./train.py", "a b"], 126, "Try: cupool run python ./train.py 'a b'"),
    ],
)
def test_a_mistake_gets_a_message_and_a_shells_status(arguments, status, message):
    Path("train.py").touch()
    ended = command_line("run", *arguments)
    assert (ended.returncode, ended.stdout) == (status, "")
    assert message in ended.stderr


@pytest.mark.parametrize(
    ("variable", "value"), [("CUPOOL_MAX_POOL_SIZE", "lots"), ("CUPOOL_BACKING", "plain")]
)
def test_a_variable_that_would_defeat_a_setting_stops_the_job_before_it_starts(variable, value):
    ended = command_line("run", "--overflow-size=1G", "true", env=os.environ | {variable: value})
    assert ended.returncode == 2
    assert variable in ended.stderr


def test_a_job_without_a_framework_imports_nothing_more():
    source = "import sys; print(*sys.modules)"
    added = set(job(source, "--peaks").stdout.split())
    added -= set(subprocess.run([sys.executable, "job.py"], capture_output=True, text=True).stdout.split())
    assert {name.partition(".")[0] for name in added} <= {"_cupool_startup", "__future__", "atexit"}


def test_the_users_sitecustomize_runs_once_and_keeps_its_name(folder):
    (folder / "mine").mkdir()
    (folder / "mine/sitecustomize.py").write_text("print('mine')\nanswer = 42\n")
    os.environ["PYTHONPATH"] = f"mine:{os.environ['PYTHONPATH']}"
    source = "import sitecustomize, sys; print(sitecustomize.answer, '_cupool_startup.job' in sys.modules)"
    assert job(source).stdout == "mine\nmine\n42 True\n"  # The first is the command `cupool`.
    Path("job.py").write_text(source)
    nested = command_line("run", sys.executable, "-m", "cupool", "run", sys.executable, "job.py")
    assert nested.stdout == "mine\nmine\nmine\n42 True\n"


def test_a_framework_that_cannot_be_served_says_so_and_the_job_goes_on(folder):
    (folder / "cupy.py").write_text("ready = True")
    ended = job("import cupy; print(cupy.ready)", errors=None)
    assert ended.stdout == "True\n"
    assert ended.stderr.startswith(f"cupool: CuPy keeps its own allocator in {sys.executable}. ")


def write_torch(more=""):
    """Of a release for which cupool has no backend."""
    Path("torch.py").write_text(
        "from types import SimpleNamespace as S\n__version__ = '2.10.0'\n"
        "version = S(cuda='13.0', git_version='', debug=False)\n"
        f"cuda = S(is_initialized=bool)\n{more}"
    )


@pytest.mark.parametrize("filters", ["error", "ignore"])
def test_a_pytorch_without_a_backend_is_reported_whatever_the_jobs_filters(filters):
    write_torch()
    source = f"import warnings; warnings.simplefilter({filters!r}); import torch"
    [line] = job(source, "--max-pool-size=1G", errors=None).stderr.splitlines()
    assert line.startswith("cupool: PyTorch keeps its own allocator, which max_pool_size does not limit")


def test_the_limit_waits_for_a_framework_that_can_be_served():
    write_torch()
    Path("cupy.py").touch()
    assert "which max_pool_size" in job("import cupy, torch", "--max-pool-size=1G", errors=None).stderr


def test_a_pytorch_that_is_told_to_use_the_drivers_pool_is_left_alone():
    write_torch("cuda.get_allocator_backend = lambda: 'cudaMallocAsync'")
    ended = job("import sys, torch; print('cupool' in sys.modules)", errors=None)
    assert (ended.stdout, "backend:cudaMallocAsync" in ended.stderr) == ("False\n", True)


def test_a_lazy_framework_stays_lazy_and_is_served_when_it_loads():
    write_torch()
    source = """
        import importlib.util as util, sys
        spec = util.find_spec("torch")
        spec.loader = util.LazyLoader(spec.loader)
        spec.loader.exec_module(torch := sys.modules.setdefault("torch", util.module_from_spec(spec)))
        import cupool
        print("before", file=sys.stderr)
        torch.version
    """
    assert job(source, errors=None).stderr.startswith(
        "before\ncupool: PyTorch keeps its own allocator. There"
    )


def test_a_framework_whose_import_was_hidden_is_reported_at_exit():
    write_torch()
    source = "import sys, importlib.machinery as m; sys.meta_path.insert(0, m.PathFinder); import torch"
    assert "another import hook hid the import of torch" in job(source, errors=None).stderr


def test_the_command_gets_only_cupools_variables_beyond_those_given():
    given = {"PYTHONPATH": os.environ["PYTHONPATH"], "ODD": "a=b\udcff"}
    output = command_line("run", "/usr/bin/env", env=given, text=False).stdout
    found = dict(line.split("=", 1) for line in os.fsdecode(output).splitlines())
    assert found == given | {"CUPOOL_RUN": "1", "PYTHONPATH": found["PYTHONPATH"]}


def test_a_script_without_an_interpreter_runs_as_in_a_shell():
    Path("job").write_text('echo "$1"')
    Path("job").chmod(0o700)
    assert command_line("run", "./job", "a  b").stdout == "a  b\n"


def test_a_pytorch_without_cuda_is_left_alone(folder):
    (folder / "torch.py").write_text("class version: cuda = None")
    assert (
        job("import pickle, sys, torch; pickle.dumps(torch.__spec__); print('cupool' in sys.modules)").stdout
        == "False\n"
    )


@simulated
@pytest.mark.needs("cupy")
class TestOnCuPy:
    def test_it_is_installed_at_the_import_and_brings_no_other_framework(self):
        source = """
            import importlib.util
            importlib.util.find_spec("cupy")
            print("cupool" in sys.modules)
            memory = allocate()
            print(sys.modules["cupool"].statistics().live_bytes >> 20, {"torch", "numba"} & set(sys.modules))
        """
        assert job_on_cupy(source).stdout == "False\n3 set()\n"

    @pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
    @pytest.mark.parametrize("parent", ["pass", "import cupy"])
    def test_each_child_that_allocates_prints_its_peaks_once(self, method, parent):
        source = f"""
            if __name__ == "__main__":
                {parent}
                child = multiprocessing.get_context({method!r}).Process(target=work)
                child.start(), child.join(), print(child.pid)
        """
        ended = job_on_cupy(source, "--peaks", errors=None)
        [line] = ended.stderr.splitlines()
        assert line.startswith(f"cupool: process {int(ended.stdout)}, device 0: live peak 5.0 MiB, reserved")

    def test_a_child_keeps_cupool_if_its_pythonpath_is_made_from_the_parents_path(self):
        source = """
            if sys.argv[1:]:
                print(allocate() and sys.modules["cupool"].statistics().allocations)
            else:
                os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
                subprocess.run([sys.executable, __file__, "child"])
        """
        assert job_on_cupy(source).stdout == "1\n"

    def test_the_peaks_outlast_pytorchs_reset_and_a_fork_does_not_repeat_them(self):
        source = """
            allocate(100)
            import cupool, simulated_torch
            cupool.trim()
            simulated_torch.engine().reset_peaks()
            assert simulated_torch.engine().peak_bytes(True) < 50 << 20
            if os.fork() != 0:
                os.wait()
        """
        [line] = job_on_cupy(source, "--peaks", errors=None).stderr.splitlines()
        assert "live peak 100.0 MiB, reserved peak 1" in line

    def test_the_limit_holds_until_the_job_moves_it(self):
        source = """
            allocate(60)
            import cupool, cupy
            try:
                cupy.cuda.alloc(70 << 20)
            except MemoryError:
                print("refused")
            cupool.cupy.install(max_pool_size=0)
            cupool._job.install("cupy")  # As for a framework that is imported later.
            cupy.cuda.alloc(70 << 20)
        """
        assert job_on_cupy(source, "--max-pool-size", "64MiB").stdout == "refused\n"

    def test_a_block_beyond_the_limit_overflows(self):
        source = """
            import warnings
            warnings.simplefilter("error", RuntimeWarning)
            memory = allocate(200)
            print(sys.modules["cupool"].statistics().host_bytes > 0)
        """
        assert (
            job_on_cupy(source, "--max-pool-size=64M", "--overflow-size=1G", errors=None).stdout == "True\n"
        )

    @pytest.mark.parametrize(("flag", "setting"), [("--checks", "True"), ("--check-every-byte", "all")])
    def test_checks_are_on(self, flag, setting):
        source = """
            memory = allocate()
            import cupool
            print("job.py" in cupool.leak_report(), cupool.DeviceMemoryPool().checks)
        """
        assert job_on_cupy(source, flag).stdout == f"True {setting}\n"

    def test_the_trace_goes_where_the_command_was_given(self, folder):
        (folder / "elsewhere").mkdir()
        job_on_cupy("os.chdir('elsewhere'); allocate()", "--trace", "a job.csv", errors=None)
        assert (folder / "a job.csv").read_text().count(f",{3 << 20},") == 2
