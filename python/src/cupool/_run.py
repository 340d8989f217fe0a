"""`cupool run`: becomes the command, in an environment that gives cupool to each of its Python processes."""

import argparse
import errno
import os
import shlex
import signal
import sys
from pathlib import Path

import _cupool_startup
from cupool import _frameworks
from cupool._arguments import written_size

SUMMARY = "Run a job on cupool, with all its Python processes: python train.py, torchrun, accelerate launch."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.usage = "%(prog)s [OPTION]... COMMAND [ARGUMENT]..."
    add("--max-pool-size", metavar="SIZE", help="each process's limit on each GPU, such as 40GiB or 80%%")
    add("--overflow-size", metavar="SIZE", help="the most host memory that may stand in for a full GPU's")
    add("--checks", action="store_true", help="find overruns, uses after free and leaks")
    add("--check-every-byte", action="store_true", help="the same, also in all of a large block")
    add("--trace", metavar="FILE", help="record every allocation and free for cupool-replay")
    add("--peaks", action="store_true", help="print each process's live and reserved peaks at its exit")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _settings(options: argparse.Namespace) -> dict[str, str]:
    """The variables that the options stand for. Raises `ValueError`, so that no job starts in vain."""
    settings = {"CUPOOL_RUN": "1"}
    for name, text in (("max-pool-size", options.max_pool_size), ("overflow-size", options.overflow_size)):
        variable = "CUPOOL_" + name.upper().replace("-", "_")
        if text is not None:
            written_size(text, f"--{name}")
            settings[variable] = text
        elif os.environ.get(variable):
            written_size(os.environ[variable], variable)
    if options.overflow_size is not None and written_size(options.overflow_size, "--overflow-size"):
        _frameworks.require_pages_for("--overflow-size")
    if options.checks or options.check_every_byte:
        settings["CUPOOL_CHECKS"] = "all" if options.check_every_byte else "1"
    if options.trace is not None:
        trace = Path(options.trace).absolute()  # The job may change its folder.
        if trace.is_dir() or not trace.parent.is_dir() or not os.access(trace.parent, os.W_OK):
            raise ValueError(
                f"cupool: --trace needs a file in a folder that can be written, not {str(trace)!r}"
            )
        settings["CUPOOL_TRACE"] = str(trace)
    if options.peaks:
        settings["CUPOOL_PEAKS"] = "1"
    first = str(Path(_cupool_startup.__file__).with_name("path"))
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, [first, os.environ.get("PYTHONPATH")]))
    return settings


def _environment_as_given() -> dict[str, str]:
    """Python adds to its own, as it does LC_CTYPE."""
    entries = map(os.fsdecode, Path("/proc/self/environ").read_bytes().split(b"\0"))
    return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}


def main(options: argparse.Namespace) -> int:
    """Returns only if the command cannot be run, with the status that a shell would give."""
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        raise ValueError("cupool: name a command, as in: cupool run python train.py")
    environment = _environment_as_given() | _settings(options)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        is_python = command[0].endswith(".py")
        if error.errno == errno.ENOEXEC and not is_python:  # A script with no #! line.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command], environment)
        advice = f". Try: cupool run python {shlex.join(command)}" if is_python else ""
        print(f"cupool: cannot run {command[0]!r}: {error.strerror}{advice}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
