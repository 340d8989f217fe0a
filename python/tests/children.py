"""Runs code in other processes. An allocator, once installed, stays for the life of its process."""

import faulthandler
import multiprocessing
import signal
import subprocess
import sys
import textwrap
import time
import traceback

import pytest

SECONDS_ALLOWED = 90


class Child:
    """Calls a function in a fork. The parent must not have started CUDA."""

    def __init__(self, function, /, *arguments, **keywords):
        def run(sender):
            faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
            signal.alarm(SECONDS_ALLOWED)
            try:
                sender.send((function(*arguments, **keywords), None))
            except BaseException:
                sender.send((None, traceback.format_exc()))

        context = multiprocessing.get_context("fork")
        self._receiver, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=run, args=[sender])
        self._process.start()
        sender.close()

    def result(self):
        try:
            value, error = self._receiver.recv()
        except EOFError:
            value, error = None, "the child process died"
        self._process.join()
        if error or self._process.exitcode != 0:
            pytest.fail(f"{error}\nexit status {self._process.exitcode}", pytrace=False)
        return value


def eventually(condition, seconds=20):
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(0.01)
    return True


def run_script(source, **options):
    """Runs a whole interpreter, and returns its output. It must end well, and complain of nothing."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS_ALLOWED, **options)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout


def command_line(*arguments, text=True, **options):
    """Runs the command `cupool`."""
    command = [sys.executable, "-m", "cupool", *arguments]
    return subprocess.run(command, capture_output=True, text=text, timeout=SECONDS_ALLOWED, **options)
