"""Checks as Python sees them, over the simulated driver."""

import os
import pickle
import subprocess
import sys
import threading
import weakref

import pytest

import cupool
from children import SECONDS_ALLOWED
from simulated_gpu import LEGACY_STREAM, Stream, machine, simulated
from test_cupy_simulated import cupy_on_cupool

pytestmark = simulated

POISON = 0xFF


def faults_in(check):
    with pytest.raises(cupool.MemoryFaultError) as raised:
        check()
    return raised.value


def test_check_raises_with_the_fault_and_pythons_frames():
    with machine() as gpu:
        pool, stream = cupool.DeviceMemoryPool(checks=True), Stream(gpu)

        def make_buffer():
            return pool.allocate(1000, stream)

        buffer, line = make_buffer(), sys._getframe().f_lineno
        address = buffer.ptr
        del buffer
        gpu.fill(stream, address + 24, 8, 1)
        error = pickle.loads(pickle.dumps(faults_in(pool.check)))
        (fault,) = error.faults
        assert (fault.kind, fault.ptr, fault.nbytes) == ("write_after_free", address, 1000)
        assert (fault.offset, fault.stream) == (24, stream.ptr)
        name = "test_check_raises_with_the_fault_and_pythons_frames"
        assert fault.allocation_stack[1].startswith("make_buffer (")
        assert fault.allocation_stack[2] == f"{name} ({__file__}:{line})"
        assert f"{name} ({__file__}:{line + 2})" in fault.free_stack[:2]
        assert str(error) == str(fault).rstrip()
        assert "the first bad byte is at offset 24" in str(error)
        pool.check()


def test_a_stack_keeps_no_local_alive_and_a_thread_has_its_own():
    with machine() as gpu:
        pool, kept = cupool.DeviceMemoryPool(checks=True), []

        def in_a_thread():
            local = Stream(gpu)
            kept.extend([weakref.ref(local), pool.allocate(10)])

        thread = threading.Thread(target=lambda: (gpu.set_device(0), in_a_thread()))
        thread.start(), thread.join()
        assert kept[0]() is None
        gpu.fill(LEGACY_STREAM, kept[1].ptr, 11, 1)
        assert "in_a_thread (" in str(faults_in(pool.check))


def test_the_setting_is_checked_and_can_be_read_back():
    with machine():
        assert [cupool.PinnedMemoryPool(checks=value).checks for value in (False, True, "all")] == [
            False,
            True,
            "all",
        ]
        with pytest.raises(ValueError, match="checks must be True, False or \"all\", not 'yes'"):
            cupool.ManagedMemoryPool(checks="yes")
        cupool.DeviceMemoryPool().check(), cupool.check()
        os.environ["CUPOOL_CHECKS"] = "1"
        assert cupool.DeviceMemoryPool().checks is True


@pytest.mark.needs("cupy")
def test_cupys_frees_poison_at_once_until_it_has_a_second_stream():
    with machine() as gpu:
        cupy = cupy_on_cupool(checks=True)
        for value_after_free in (POISON, 1):
            memory = cupy.cuda.alloc(100)
            address = memory.ptr
            gpu.fill(LEGACY_STREAM, address, 101, 1)
            del memory
            gpu.expect(LEGACY_STREAM, address, 100, value_after_free)
            assert faults_in(cupool.check).faults[0].offset == 100
            cupy.cuda.ExternalStream(gpu.create_stream())


@pytest.mark.needs("cupy")
def test_checks_cannot_be_switched_on_after_the_first_array():
    with machine():
        cupy_on_cupool().cuda.alloc(1)
        with pytest.raises(RuntimeError, match="too late to switch checks on"):
            cupy_on_cupool(checks=True)


@pytest.mark.needs("cupy")
def test_at_exit_only_what_nothing_frees_is_a_leak_and_a_last_overrun_is_printed_once():
    script = """if True:
        import functools
        import cupool, simulated_gpu, test_cupy_simulated
        from cupool import _native

        gpu = simulated_gpu.start()
        cupy, pool = test_cupy_simulated.cupy_on_cupool(), cupool.DeviceMemoryPool()
        array, pinned, buffer = cupy.cuda.alloc(100), cupy.cuda.alloc_pinned_memory(100), pool.allocate(100)

        def lose_some(size):
            gpu.fill(1, _native.allocate(0, size, 0), size + 1, 1)

        # The two differ only in the interpreter's own frames, which no report shows.
        for call, size in ((lose_some, 1000), (functools.partial(lose_some), 24)):
            call(size)
    """
    environment = os.environ | {"CUPOOL_CHECKS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        env=environment,
        timeout=SECONDS_ALLOWED,
    )
    headlines = [
        line.partition(" at 0x")[0] for line in ended.stderr.splitlines() if line.startswith("cupool")
    ]
    assert ended.returncode == 0
    assert headlines == [
        "cupool: a write past the end of a block of 1000 bytes",
        "cupool: a leak of 1024 bytes in 2 blocks, the first",
    ], ended.stderr
    assert ended.stderr.count("lose_some (<string>:") == 2
    assert "_nb_backend" not in ended.stderr


@pytest.mark.needs("cupy")
def test_a_framework_that_was_installed_without_checks_may_have_a_second_stream():
    with machine() as gpu:
        cupy = cupy_on_cupool()
        cupool._checks.switch_on(True)
        address = cupy.cuda.alloc(100).ptr
        gpu.fill(LEGACY_STREAM, address, 100, 1)
        cupool.check()
        assert "alloc" not in cupool.leak_report()
        kept = cupy.cuda.alloc(300)
        assert cupool.leak_report().startswith(f"cupool: a leak of 300 bytes in 1 block, at {kept.ptr:#x}")
