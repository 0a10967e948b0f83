#!/usr/bin/env python3
"""Each kernel of a training step against its roofline, on one core. It needs PyTorch, and matplotlib for --plot.

The roofs are measured with PyTorch: its best rate on a large fp32 matmul, and on a copy that fits the last-level
cache. Other arguments go to vit_train.
"""

import argparse
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable

import torch
from short_runs import print_header, print_row, train


def best_rate(amount: float, work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(30):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return amount / min(seconds)


def measure_roofs() -> tuple[float, float]:
    torch.set_num_threads(1)
    x, w = torch.randn(1600, 768).to_mkldnn(), torch.randn(768, 768).to_mkldnn()
    source, target = torch.randn(2**19), torch.empty(2**19)
    flops = best_rate(2 * 1600 * 768 * 768, lambda: torch.nn.functional.linear(x, w))
    return flops, best_rate(2 * source.nbytes, lambda: torch.neg(source, out=target))


def plot(path: str, shares: dict[str, tuple[float, float]]) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    axes.barh(list(shares), [100 * taken for taken, _ in shares.values()], color="#c9d6e8", label="measured")
    axes.barh(list(shares), [100 * least for _, least in shares.values()], 0.4, color="#27548a", label="at the roof")
    axes.invert_yaxis()
    axes.set_xlabel("% of a step")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--plot", metavar="PNG")
    chosen, flags = parser.parse_known_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    before = measure_roofs()
    run = train(
        ["device=cpu", "train={max_steps: 7, batch_size: 50}", "parallel.num_microbatches=4"],
        flags=["--profile", *flags],
    )
    flops, bandwidth = map(max, before, measure_roofs())

    sums: dict[str, Counter[str]] = defaultdict(Counter)
    for span in run.spans:
        sums[span["name"]].update(span["args"] | {"seconds": span["dur"] / 1e6})
    step = sums.pop("step")["seconds"]
    print(f"The roofs are {flops / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s.\n")
    print_header("Kernel", "Of a step", "Rate", "Of its roof")
    shares = {}
    for name, own in sorted(sums.items(), key=lambda item: -item[1]["seconds"]):
        if own["seconds"] < step / 500:
            break
        computing, moving = own["flops"] / flops, own["bytes"] / bandwidth
        amount, unit = (own["flops"], "GFLOP/s") if computing > moving else (own["bytes"], "GB/s")
        shares[name] = (own["seconds"] / step, max(computing, moving) / step)
        print_row(
            name,
            f"{shares[name][0]:.1%}",
            f"{amount / own['seconds'] / 1e9:.0f} {unit}",
            f"{shares[name][1] / shares[name][0]:.0%}",
        )
    if chosen.plot:
        plot(chosen.plot, shares)


if __name__ == "__main__":
    main()
