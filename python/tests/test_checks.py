"""Checks under PyTorch, CuPy and Numba, on a GPU."""

import os
import subprocess
import sys
import textwrap

import pytest

import bugs
import cupool
from children import SECONDS_ALLOWED, run_script

CHECKED = os.environ | {"CUPOOL_CHECKS": "1"}


def run_checked(*arguments):
    ended = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=SECONDS_ALLOWED, env=CHECKED
    )
    assert ended.returncode == 0, ended.stderr
    return ended


def checked_torch():
    import torch

    cupool.torch.install(checks=True)
    return torch


def write_bytes(address, count):
    import cupy

    cupy.cuda.runtime.memsetAsync(address, 0, count, 0)


def only_fault():
    with pytest.raises(cupool.MemoryFaultError) as raised:
        cupool.check()
    (fault,) = raised.value.faults
    return fault


@pytest.mark.gpu("torch")
def test_new_tensors_are_nan_in_every_floating_point_type():
    torch = checked_torch()
    for name in (
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e8m0fnu",
    ):
        assert torch.empty(1001, dtype=getattr(torch, name), device="cuda").cpu().float().isnan().all(), name
    assert torch.empty(1001, pin_memory=True).isnan().all()


@pytest.mark.gpu("torch", "cupy")
@pytest.mark.parametrize("tag", [None, "weights"])
def test_a_tensors_overrun_has_both_kinds_of_frames(tag):
    torch = checked_torch()

    def make_logits():
        return torch.empty(1001, dtype=torch.uint8, device="cuda")

    logits = make_logits() if tag is None else cupool.region(tag)(make_logits)()
    write_bytes(logits.data_ptr(), 1002)
    del logits
    torch.cuda.empty_cache()
    fault = only_fault()
    assert (fault.kind, fault.nbytes, fault.offset) == ("write_past_end", 1001, 1001)
    assert fault.allocation_stack[0].startswith(f"make_logits ({__file__}:")
    assert fault.free_stack[0].startswith("test_a_tensors_overrun_has_both_kinds_of_frames")
    assert any("empty_cuda" in frame for frame in fault.allocation_stack)
    assert not any("cupool::" in frame for frame in fault.allocation_stack)
    cupool.check()


@pytest.mark.gpu("torch", "cupy")
def test_a_stream_that_never_allocates_may_use_a_tensor_after_its_free():
    torch = checked_torch()
    source, copy = torch.ones(1000, device="cuda"), torch.zeros(1000, device="cuda")
    torch.cuda._sleep(1)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        copy.copy_(source.add_(1))
    del source
    torch.cuda.current_stream().wait_stream(side)
    assert copy.sum().item() == 2000
    cupool.check()


@pytest.mark.gpu("cupy")
def test_cupy_arrays_are_checked():
    import cupy

    cupool.cupy.install(checks=True)
    assert cupy.isnan(cupy.empty(100)).all()
    address = cupy.zeros(100).data.ptr
    write_bytes(address + 8, 8)
    fault = only_fault()
    assert (fault.kind, fault.ptr, fault.offset) == ("write_after_free", address, 8)
    assert any("test_cupy_arrays_are_checked" in frame for frame in fault.free_stack)


@pytest.mark.gpu("numba.cuda", "cupy")
def test_numbas_arrays_are_checked():
    from numba import cuda

    cupool.numba.install(checks=True)
    array = cuda.device_array(100, "uint8")
    write_bytes(array.__cuda_array_interface__["data"][0], 101)
    assert only_fault().offset == 100


@pytest.mark.gpu("torch", "cupy")
def test_every_planted_bug_shows_and_no_fixed_program_gets_a_report():
    runs = {
        (name, variant): subprocess.Popen(
            [sys.executable, bugs.__file__, name, variant],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=CHECKED,
        )
        for name in bugs.ALL
        for variant in ("planted", "fixed")
    }
    for (name, variant), run in runs.items():
        output = run.communicate(timeout=SECONDS_ALLOWED)[0]
        if variant == "fixed":
            assert output == "result: right\n", name
        else:
            assert "result: NaN" in output or f"{name} (" in output, (name, output)


@pytest.mark.gpu("torch", "transformers", "cupy")
@pytest.mark.parametrize("job", ["train", "generate", "graph", "sort_fft"])
@pytest.mark.parametrize("ending", ["pass", "del step, results; gc.collect()"])
def test_a_job_gets_no_report_whether_or_not_its_model_is_alive_at_exit(job, ending):
    script = f"""
        import gc, sys
        sys.path.insert(0, {os.path.dirname(bugs.__file__)!r})
        import cupool, workloads

        (cupool.cupy if {job!r} in workloads.CUPY else cupool.torch).install()
        step = (workloads.TORCH | workloads.CUPY)[{job!r}](full=False)
        results = [step() for _ in range(3)]
        assert all((value == value).all() for value in results[-1])
        {ending}
    """
    assert "cupool" not in run_checked("-c", textwrap.dedent(script)).stderr


@pytest.mark.gpu("torch")
@pytest.mark.parametrize(
    "ending",
    [
        "x.exp().sum().backward(); x.grad",
        "x = x.exp().grad_fn",
        "x = torch.utils.dlpack.to_dlpack(x.detach())",
    ],
)
def test_a_tensor_that_only_pytorch_holds_at_exit_is_no_leak(ending):
    script = "import torch, cupool; cupool.torch.install(); x = torch.ones(9).cuda().requires_grad_()"
    assert run_checked("-c", f"{script}; {ending}").stderr == ""


@pytest.mark.gpu("torch")
def test_a_training_step_has_the_same_results_and_figures_with_checks():
    script = """
        import torch, cupool

        cupool.torch.install()
        torch.manual_seed(0)
        layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(7200, 10)
        model = torch.nn.Sequential(*layers).cuda()
        torch.backends.cudnn.deterministic = True
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(5):
            loss = model(torch.randn(16, 3, 32, 32, device="cuda")).square().mean()
            loss.backward()
            optimizer.step()
        cupool.check()
        print(loss.item(), torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())
    """
    assert run_script(script, env=CHECKED) == run_script(script)


@pytest.mark.gpu("torch")
def test_at_exit_a_tensor_is_a_leak_only_if_python_has_freed_all_that_it_could_reach():
    script = """
        import ctypes, sys, threading, torch, cupool

        cupool.torch.install()
        kept = torch.ones(100, device="cuda")

        def lose_a_reference():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(torch.empty(1000, device="cuda")))

        lose_a_reference()
        print(cupool.leak_report())
        if sys.argv[1] == "with a thread":
            threading.Thread(target=lambda held: threading.Event().wait(), args=[kept], daemon=True).start()
    """
    clean, unclean = (run_checked("-c", textwrap.dedent(script), how) for how in ("alone", "with a thread"))
    assert clean.stdout.count("cupool: ") == 2
    assert clean.stderr.startswith("cupool: a leak of 4000 bytes in 1 block")
    assert clean.stderr.count("cupool: ") == clean.stderr.count("lose_a_reference (") == 1
    assert unclean.stderr == ""
