#!/usr/bin/env python3
"""Each mode's step on eight hosts with slow links, and how much of its traffic is hidden. It needs root and iproute2.

The hosts are network namespaces on this machine, and share its cores. Each layout runs twice: with unlimited links, and
with limited ones. "Sent" is the busiest network card's count for a step, and "on the wire" is that over the rate that a
link was measured to carry. If nothing overlapped, the step would be the wire's time plus the unlimited step. "Hidden"
is the time saved from that sum, as a share of the shorter of the two.
"""

import argparse
import json
import os
import statistics
import subprocess
from pathlib import Path

from planner import PLAIN
from short_runs import BINARY, options, print_header, print_row, train
from virtual_hosts import Hosts, virtual_hosts

HOSTS = 8
WARM_UP = 2  # steps
JOB = [
    "device=cpu",
    "model={hidden_size: 512, intermediate_size: 2048, num_hidden_layers: 4}",
    "train.batch_size=32",
]
LAYOUTS = {
    "1d": "tp_mode: 1d, tp_size: 8",
    "2d": "tp_mode: 2d, tp_size: 8, tp_grid: [2, 4]",
    "2.5d": "tp_mode: 2.5d, tp_size: 8, tp_grid: [2, 2, 2]",
    "3d": "tp_mode: 3d, tp_size: 8, tp_grid: [2, 2, 2]",
    "zero3": "sharding_size: 8, sharding_stage: 3",
    "zero3-1d": "sharding_size: 2, sharding_stage: 3, tp_mode: 1d, tp_size: 4",
}


def time_step(hosts: Hosts, settings: list[str], steps: int) -> tuple[float, float]:
    """The median step's seconds, and the most bytes that a card sent for each step."""
    before = hosts.bytes_sent()
    run = train([*settings, f"train.max_steps={WARM_UP + steps}"], hosts.launcher())
    sent = max(late - early for early, late in zip(before, hosts.bytes_sent(), strict=True))
    return statistics.median(step["seconds"] for step in run.steps[WARM_UP:]), sent / len(run.steps)


def predict_step(settings: list[str], machine: Path) -> float:
    """`plan` would search the keys that --set leaves open, so all of them are given."""
    fixed = [f"parallel={json.dumps(PLAIN)}", *settings, f"parallel.machine={machine}"]
    answer = json.loads(subprocess.check_output([BINARY, "plan", "--json", f"--ranks={HOSTS}", *options(fixed)]))
    return float(answer["layouts"][0]["step_seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--megabits", type=float, default=250, help="a second, each way (default: 250)")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="bf16")
    parser.add_argument(
        "--steps", type=int, default=4, help=f"that are timed, after {WARM_UP} that are not (default: 4)"
    )
    parser.add_argument("--cores", type=int, default=2, help="that the hosts share (default: 2)")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every run")
    parser.add_argument(
        "--predict", type=Path, metavar="FILE", help="measure the hosts into this machine file, and add plan's steps"
    )
    chosen = parser.parse_args()
    if min(chosen.megabits, chosen.steps, chosen.cores) <= 0:
        parser.error("--megabits, --steps and --cores must be above 0")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: chosen.cores])

    with virtual_hosts(HOSTS) as hosts:
        hosts.shape(chosen.megabits)
        rate = hosts.link_rate()
        print(f"A link that is limited to {chosen.megabits:g} Mbit/s carries {rate * 8e-6:.0f}.\n")
        columns = ["Layout", "Sent, MiB", "On the wire, s", "Unlimited step, s", "Step, s", "Hidden"]
        if chosen.predict:
            chosen.predict.write_bytes(
                subprocess.check_output([*hosts.launcher(), BINARY, "measure", "--set=device=cpu"])
            )
            columns += ["Predicted, s", "Error"]
        print_header(*columns)
        for name in chosen.layouts:
            settings = [*JOB, f"precision={chosen.precision}", f"parallel={{{LAYOUTS[name]}}}", *chosen.set]
            hosts.shape(None)
            unlimited, _ = time_step(hosts, settings, chosen.steps)
            hosts.shape(chosen.megabits)
            step, sent = time_step(hosts, settings, chosen.steps)
            wire = sent / rate
            hidden = (wire + unlimited - step) / min(wire, unlimited)
            cells = [f"{sent / 2**20:.1f}", *(f"{seconds:.2f}" for seconds in (wire, unlimited, step)), f"{hidden:.0%}"]
            if chosen.predict:
                predicted = predict_step(settings, chosen.predict)
                cells += [f"{predicted:.2f}", f"{predicted / step - 1:+.0%}"]
            print_row(name, *cells)


if __name__ == "__main__":
    main()
