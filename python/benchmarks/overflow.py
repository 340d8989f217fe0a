"""Trains GPT-2 with one batch in twenty of twice the size, under limits that only the usual batch fits.

Prints a Markdown table. Needs a GPU with 24 GiB, PyTorch and Transformers.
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
USUAL_BATCH, LARGE_BATCH, LENGTH, PERIOD, WARM_UP = 8, 16, 1024, 20, 5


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


def usual_time(seconds):
    return statistics.fmean(
        time for step, time in enumerate(seconds) if step >= WARM_UP and not is_large(step)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3 * PERIOD + PERIOD // 2)
    steps = max(parser.parse_args().steps, 2 * PERIOD)
    warnings.filterwarnings("ignore", "cupool: an allocation did not fit")
    expected, reference, peak = train(steps, 0, 0)
    print(f"The large batch needs {peak / GIB:.2f} GiB.\n")
    print(
        "| Over the limit | Same losses | Other steps, ms | Against no limit | The step after, ms | First large, ms | Later large, ms |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    runs = {"no limit": (0, 0), "fits, with overflow on": (2 * peak, 16 * GIB)}
    runs |= {f"{over}%": (peak * 100 // (100 + over), 16 * GIB) for over in (5, 20, 50)}
    for name, (limit, overflow) in runs.items():
        losses, seconds, _ = train(steps, limit, overflow) if limit else (expected, reference, peak)
        large = [time for step, time in enumerate(seconds) if is_large(step)]
        after = statistics.fmean(time for step, time in enumerate(seconds) if is_large(step - 1))
        figures = (
            "yes" if losses == expected else "NO",
            f"{1000 * usual_time(seconds):.1f}",
            f"{usual_time(seconds) / usual_time(reference):.3f}",
            f"{1000 * after:.1f}",
            f"{1000 * large[0]:.0f}",
            f"{1000 * statistics.fmean(large[1:]):.0f}",
        )
        print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
