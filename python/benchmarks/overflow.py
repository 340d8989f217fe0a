"""Trains GPT-2 with one batch in twenty of twice the size, under limits that only the usual batch fits.

Prints a Markdown table. Needs a GPU with 40 GiB, PyTorch and Transformers.
"""

import argparse
import os
import statistics
import time
import warnings

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

import cupool
from workloads import seeded_torch

GIB = 2**30
USUAL_BATCH, LARGE_BATCH, LENGTH, PERIOD, WARM_UP = 12, 24, 1024, 20, 5


def is_large(step):
    return step % PERIOD == PERIOD // 2


def train(steps, limit, overflow):
    """Gives each step's loss and seconds, and the most that was live."""
    cupool.torch.install(max_pool_size=limit, overflow_size=overflow)
    torch, _ = seeded_torch()
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config()).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses, seconds = [], []
    for step in range(steps):
        start = time.perf_counter()
        tokens = torch.randint(50257, (LARGE_BATCH if is_large(step) else USUAL_BATCH, LENGTH), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, seconds, torch.cuda.max_memory_allocated()


def milliseconds(runs, counts):
    """The mean of the steps that count."""
    return 1000 * statistics.fmean(time for run in runs for step, time in enumerate(run) if counts(step))


def is_usual(step):
    return step >= WARM_UP and not is_large(step)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2 * PERIOD, help="of each run; at least %(default)s")
    steps = max(parser.parse_args().steps, 2 * PERIOD)
    warnings.filterwarnings("ignore", "cupool: an allocation did not fit")
    expected, _, peak = train(steps, 0, 0)
    settings = {"no limit": (0, 0), "fits, with overflow on": (2 * peak, 16 * GIB)}
    settings |= {f"{over}%": (peak * 100 // (100 + over), 16 * GIB) for over in (5, 20, 50)}
    runs, same = {name: [] for name in settings}, dict.fromkeys(settings, True)
    for name in (*settings, *reversed(settings)):  # So that a drift of the machine evens out.
        losses, seconds, _ = train(steps, *settings[name])
        runs[name].append(seconds)
        same[name] &= losses == expected

    print(f"The large batch needs {peak / GIB:.2f} GiB. Times are in milliseconds.\n")
    print(
        "| Over the limit | Same losses | Other steps | Ratio | The step after | First large | Later large |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    for name, times in runs.items():
        figures = (
            "yes" if same[name] else "NO",
            f"{milliseconds(times, is_usual):.1f}",
            f"{milliseconds(times, is_usual) / milliseconds(runs['no limit'], is_usual):.3f}",
            f"{milliseconds(times, lambda step: is_large(step - 1)):.1f}",
            f"{milliseconds(times, lambda step: is_large(step) and step < PERIOD):.0f}",
            f"{milliseconds(times, lambda step: is_large(step) and step >= PERIOD):.0f}",
        )
        print(f"| {name} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
