#!/usr/bin/env python3
"""Compares `vit_train plan` with real runs: step time on two cores, and peak resident memory. It times `plan` too.

A shared host's speed drifts, so the machine is measured again before every few runs.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from short_runs import BINARY, MPIRUN, options, print_header, print_row, train

Layout = dict[str, Any]

PLAIN: Layout = {
    "tp_mode": "1d",
    "tp_size": 1,
    "sequence_parallel": False,
    "pp_size": 1,
    "num_microbatches": 1,
    "pp_schedule": "1f1b",
    "virtual_pp_size": 1,
    "sharding_size": 1,
    "sharding_stage": 1,
    "sep_size": 1,
    "sep_mode": "all_to_all",
    "recompute": False,
    "keep_gathered": "none",
}


def grid(mode: str, *sizes: int) -> Layout:
    return {"tp_mode": mode, "tp_size": math.prod(sizes), "tp_grid": list(sizes)}


def zero(size: int, stage: int) -> Layout:
    return {"sharding_size": size, "sharding_stage": stage}


def pipeline(schedule: str, chunks: int = 1) -> Layout:
    return {"pp_size": 2, "num_microbatches": 4, "pp_schedule": schedule, "virtual_pp_size": chunks}


TIMED_JOB = ["train={batch_size: 48, max_steps: 6}"]
TIMED: list[tuple[int, Layout]] = [
    (1, {}),
    (2, {}),
    (2, {"num_microbatches": 4, "recompute": True}),
    (2, zero(2, 1)),
    (2, zero(2, 3)),
    (2, grid("1d", 2)),
    (2, grid("1d", 2) | {"sequence_parallel": True}),
    (2, grid("2d", 1, 2)),
    (2, grid("2d", 2, 1)),
    (2, grid("3d", 2, 1, 1)),
    (2, pipeline("1f1b")),
    (2, pipeline("zero_bubble")),
    (2, pipeline("interleaved", 3)),
    (2, {"sep_size": 2}),
    (2, {"sep_size": 2, "sep_mode": "ring_attn"}),
]

# 142 million parameters, which are 568 MB in fp32. The other job's activations are as large.
WIDE = [
    "model={hidden_size: 1536, num_attention_heads: 16, num_hidden_layers: 5, intermediate_size: 6144, patch_size: 8}",
    "train={batch_size: 8, max_steps: 1}",
]
LONG = ["model={patch_size: 2}", "train={batch_size: 40, max_steps: 1}"]
SAVING = ["train.max_steps=2", "checkpoint={keep: 1, every_steps: 1}"]
WEIGHED: list[tuple[str, list[str], int, Layout]] = [
    ("wide", WIDE, 1, {}),
    ("wide, saving", WIDE + SAVING, 2, grid("1d", 2)),
    ("wide, bf16", [*WIDE, "precision=bf16"], 4, grid("2d", 2, 2)),
    ("wide", WIDE, 8, grid("1d", 8)),
    ("wide", WIDE, 8, grid("3d", 2, 2, 2)),
    ("wide", WIDE, 4, zero(4, 3)),
    ("wide", WIDE, 2, pipeline("zero_bubble") | {"num_microbatches": 2}),
    ("wide", WIDE, 4, grid("1d", 4) | {"recompute": True}),
    ("long", LONG, 1, {}),
    ("long", LONG, 2, {"sep_size": 2, "sep_mode": "ring_attn"}),
]
IDLE = ["model={hidden_size: 8, num_hidden_layers: 1, intermediate_size: 8}", "train={batch_size: 8, max_steps: 1}"]

# Runs its arguments, and prints the peak resident KiB of the largest process among them.
WEIGH = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def launcher(ranks: int) -> list[str]:
    return [*MPIRUN, "--bind-to", "core" if ranks == 2 else "none", "-np", str(ranks)]


def settings_of(job: list[str], layout: Layout) -> list[str]:
    return ["device=cpu", "checkpoint.keep=0", *job, f"parallel={json.dumps(layout)}"]


def measure(machine: Path) -> None:
    machine.write_bytes(subprocess.check_output([*launcher(2), BINARY, "measure", "--set=device=cpu"]))


def plan(machine: Path, job: list[str], ranks: int, fixed: Layout) -> Any:
    settings = settings_of(job, fixed | {"machine": str(machine)})
    words = [BINARY, "plan", "--json", f"--ranks={ranks}", *options(settings)]
    return json.loads(subprocess.check_output(words))["layouts"][0]


def step_seconds(ranks: int, layout: Layout) -> float:
    steps = train(settings_of(TIMED_JOB, layout), launcher(ranks)).steps
    return float(statistics.median(step["seconds"] for step in steps[1:]))


def compare_times(machine: Path, rounds: int) -> bool:
    cases = [(ranks, PLAIN | layout) for ranks, layout in TIMED]
    predicted, measured, names = defaultdict(list), defaultdict(list), {}
    for _ in range(rounds):
        for i, (ranks, layout) in enumerate(cases):
            if i % 3 == 0:
                measure(machine)
            answer = plan(machine, TIMED_JOB, ranks, layout)
            names[i] = answer["name"]
            predicted[i].append(answer["step_seconds"])
            measured[i].append(step_seconds(ranks, layout))
    print_header("Layout", "Predicted, ms", "Measured, ms", "Error", "One run's deviation")
    errors = []
    for i, name in names.items():
        guess, real = statistics.mean(predicted[i]), statistics.mean(measured[i])
        errors.append(guess / real - 1)
        deviation = statistics.pstdev(measured[i]) / real
        print_row(name, f"{1e3 * guess:.0f}", f"{1e3 * real:.0f}", f"{errors[-1]:+.0%}", f"{deviation:.0%}")

    # The least of many noisy times is too low, so the fastest runs again, in turns with the planner's choice.
    choice = plan(machine, TIMED_JOB, 2, {})
    fastest = min(names, key=lambda i: statistics.mean(measured[i]))
    ratio = statistics.median(
        step_seconds(2, choice["parallel"]) / step_seconds(*cases[fastest]) for _ in range(2 * rounds)
    )
    print(f"\nThe planner's choice ({choice['name']}) takes {ratio:.2f} times as long as {names[fastest]}.\n")
    return all(abs(error) <= 0.2 for error in errors) and ratio <= 1.1


def resident_bytes(job: list[str], ranks: int, layout: Layout) -> int:
    run = train(settings_of(job, layout), [sys.executable, "-c", WEIGH, *launcher(ranks)])
    return 1024 * int(run.output.split()[-1])


def compare_memory(machine: Path) -> bool:
    measure(machine)
    idle = resident_bytes(IDLE, 2, {})
    print_header("Job", "Layout", "Predicted, MiB", "Resident above idle, MiB", "Error")
    errors = []
    for name, job, ranks, layout in WEIGHED:
        answer = plan(machine, job, ranks, PLAIN | layout)
        guess, real = answer["peak_bytes"], resident_bytes(job, ranks, layout) - idle
        errors.append(guess / real - 1)
        print_row(name, answer["name"], f"{guess / 2**20:,.0f}", f"{real / 2**20:,.0f}", f"{errors[-1]:+.1%}")
    print(f"\nAn idle rank has {idle / 2**20:.0f} MiB.\n")
    return all(abs(error) <= 0.1 for error in errors)


def time_large_plans() -> bool:
    model = "hidden_size: 6144, num_hidden_layers: 48, num_attention_heads: 48, intermediate_size: 24576"
    job = [f"model={{{model}, image_size: 224, patch_size: 14, num_labels: 1000}}", "precision=bf16"]
    seconds = []
    for machine in ["cpu", "h100"]:
        for batch in [100, 4096, 32768]:
            start = time.perf_counter()
            plan(Path(machine), [*job, f"train.batch_size={batch}"], 4096, {})
            seconds.append(time.perf_counter() - start)
    print(f"A plan for 22 billion parameters on 4,096 ranks takes {min(seconds):.1f} to {max(seconds):.1f} s.\n")
    return max(seconds) < 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["time", "memory", "search"])
    parser.add_argument("--rounds", type=int, default=8, help="of the timed runs")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        machine = Path(folder) / "machine.yaml"
        checks: dict[str, Callable[[], bool]] = {
            "time": lambda: compare_times(machine, chosen.rounds),
            "memory": lambda: compare_memory(machine),
            "search": time_large_plans,
        }
        failed = [name for name, check in checks.items() if chosen.only in (None, name) and not check()]
    if failed:
        sys.exit(f"outside the bounds: {', '.join(failed)}")


if __name__ == "__main__":
    main()
