#!/usr/bin/env python3
"""What dropout and tensor layouts cost on two ranks, against plain data parallelism.

The variants take turns, and each ratio is the median over the rounds of a variant's speed over that round's baseline.
The share of a step that matmuls take says much the same, and does not drift with the machine's speed.
"""

import argparse
import statistics

from short_runs import MPIRUN, Run, print_header, print_row, train

VARIANTS = {
    "data parallel": [],
    "both dropouts at 0.1": ["model={hidden_dropout_prob: 0.1, attention_probs_dropout_prob: 0.1}"],
    "1d": ["parallel.tp_size=2"],
    **{
        f"{mode} on {grid}": [f"parallel={{tp_mode: {mode}, tp_size: 2, tp_grid: {grid}}}"]
        for mode, grid in [("2d", [2, 1]), ("2d", [1, 2]), ("3d", [2, 1, 1]), ("3d", [1, 2, 1]), ("3d", [1, 1, 2])]
    },
}


def time_in(run: Run, name: str) -> float:
    return float(sum(span["dur"] for span in run.spans if span["name"].startswith(name)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    common = ["device=cpu", "train.max_steps=6", "parallel.num_microbatches=4"]
    launcher = [*MPIRUN, "-np", "2"]
    runs = [
        {name: train([*common, *more], launcher, ["--profile"]) for name, more in VARIANTS.items()}
        for _ in range(rounds)
    ]
    print_header("Variant", "Of the baseline's speed", "Of a step in matmuls")
    for name in VARIANTS:
        ratio = statistics.median(each["data parallel"].seconds / each[name].seconds for each in runs)
        share = statistics.median(time_in(each[name], "matmul") / time_in(each[name], "step") for each in runs)
        print_row(name, f"{ratio:.0%}", f"{share:.0%}")


if __name__ == "__main__":
    main()
