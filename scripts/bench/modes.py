#!/usr/bin/env python3
"""Each tensor mode's traffic, memory and time on 1 to 64 ranks, beside its formula. --plot needs matplotlib.

The formulas count the elements that a rank sends for one block's four matmuls, when collectives go round a ring.
"""

import argparse
import json
import os
import subprocess
from collections import defaultdict

from short_runs import BINARY, MPIRUN, options, print_header, print_row, train

BATCH, TOKENS, WIDTH, MLP = 64, 17, 512, 1024
MODEL = f"model={{patch_size: 8, hidden_size: {WIDTH}, intermediate_size: {MLP}, num_attention_heads: 64}}"
LAYERS = 4
GRIDS = {
    "1d": [[1], [2], [4], [8], [16], [64]],
    "2d": [[2, 2], [4, 4], [8, 8]],
    "2.5d": [[2, 2, 2], [2, 4, 4], [4, 4, 4]],
    "3d": [[2, 2, 2], [3, 3, 3], [4, 4, 4]],
}

# Elements of the residual stream, and over the four matmuls, of their inputs, their weights and their outputs.
S = BATCH * TOKENS * WIDTH
X = BATCH * TOKENS * (3 * WIDTH + MLP)
W = 4 * WIDTH**2 + 2 * WIDTH * MLP
Y = BATCH * TOKENS * (5 * WIDTH + MLP)


def formula(mode: str, grid: list[int]) -> float:
    q = grid[-1]
    if mode == "1d":
        return 8 * (q - 1) / q * S
    if mode == "3d":
        return (q - 1) / q**3 * (3 * X + 3 * W + 2 * Y)
    depth = grid[0] if mode == "2.5d" else 1
    return (q - 1) / q**2 * (10 * S / depth + 3 * W) + 2 * (depth - 1) / depth * W / q**2


def counted(settings: list[str], layers: int) -> int:
    words = [BINARY, "describe", "--json", *options([*settings, f"model.num_hidden_layers={layers}"])]
    return int(json.loads(subprocess.check_output(words))["stages"][0]["comm_bytes"])


def plot(path: str, points: dict[str, list[tuple[int, float, float]]]) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    for column, (axes, label) in enumerate(zip(panels, ["MiB sent in a step", "MiB resident"], strict=True), 1):
        for mode, rows in points.items():
            axes.plot([row[0] for row in rows], [row[column] for row in rows], marker="o", label=mode)
        axes.set_xscale("log", base=2)
        axes.set_xticks([1, 2, 4, 8, 16, 32, 64], ["1", "2", "4", "8", "16", "32", "64"])
        axes.set(xlabel="ranks", ylabel=label + ", on a rank", ylim=(0, None))
    panels[1].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="PNG")
    chosen = parser.parse_args()
    points = defaultdict(list)
    print_header("Mode", "Grid", "Sent, MiB", "For a block", "By the formula", "Resident, MiB", "Step, s")
    for mode, grids in GRIDS.items():
        for grid in grids:
            ranks = grid[0] * grid[-1] ** (len(grid) - 1)
            timed = ranks <= len(os.sched_getaffinity(0))
            settings = [MODEL, f"parallel={{tp_mode: {mode}, tp_size: {ranks}, tp_grid: {grid}}}", "device=cpu"]
            settings += [f"train={{batch_size: {BATCH}, max_steps: {6 if timed else 1}}}"]
            run = train([*settings, f"model.num_hidden_layers={LAYERS}"], [*MPIRUN, "-np", str(ranks)])
            block = counted(settings, LAYERS + 1) - counted(settings, LAYERS)
            sizes = [
                size / 2**20
                for size in (run.steps[0]["comm_bytes"], block, 4 * formula(mode, grid), run.resident_bytes)
            ]
            print_row(
                mode,
                "x".join(map(str, grid)),
                *(f"{size:.1f}" for size in sizes),
                f"{run.seconds:.2f}" if timed else "",
            )
            points[mode].append((ranks, sizes[0], sizes[3]))
    if chosen.plot:
        plot(chosen.plot, points)


if __name__ == "__main__":
    main()
