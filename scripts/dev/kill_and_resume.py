#!/usr/bin/env python3
"""Kills a random rank of a run again and again, restarts it on another layout, and compares it with an unbroken run."""

import argparse
import array
import json
import math
import os
import random
import signal
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = [
    "device=cpu",
    "data.source=generated",
    "model={patch_size: 8, hidden_size: 80, num_attention_heads: 5, num_hidden_layers: 4, intermediate_size: 107}",
    "model={hidden_dropout_prob: 0.1, attention_probs_dropout_prob: 0.1}",
    "train={batch_size: 61, epochs: 1000, grad_clip: 1}",
    # At five times this rate the run is chaotic: rounding alone sets two unbroken runs 14% apart.
    "optimizer={name: sgd, lr: 0.002, momentum: 0.9}",
]
LAYOUTS = [
    (1, "{}"),
    (3, "{}"),
    (2, "{tp_size: 2}"),
    (3, "{tp_size: 3, sequence_parallel: true}"),
    (4, "{tp_mode: 2d, tp_size: 4}"),
    (8, "{tp_mode: 2.5d, tp_size: 8}"),
    (8, "{tp_mode: 3d, tp_size: 8}"),
    (3, "{pp_size: 3, num_microbatches: 4, pp_schedule: zero_bubble}"),
    (4, "{pp_size: 2, virtual_pp_size: 2, pp_schedule: interleaved, num_microbatches: 2, sharding_size: 2}"),
    (3, "{sharding_size: 3, sharding_stage: 3}"),
    (4, "{sep_size: 2, sep_mode: ring_attn, sharding_size: 2, sharding_stage: 2}"),
]
ENVIRONMENT = os.environ | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",  # or mpirun takes two seconds to end the other ranks
}
TOLERANCE = 0.01

Weights = dict[str, list[float]]


class Run:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder, self.log = options, folder, folder.with_suffix(".log")

    def start(self, layout: tuple[int, str], *settings: str) -> subprocess.Popen[bytes]:
        ranks, parallel = layout
        words = [self.options.mpirun, "--oversubscribe", "--timeout", "600", "-np", str(ranks), self.options.binary]
        own = [f"parallel={parallel}", f"train.max_steps={self.options.steps}", f"output.dir={self.folder}"]
        words += [word for setting in [*JOB, *own, *settings] for word in ("--set", setting)]
        with self.log.open("ab") as log:
            return subprocess.Popen(words, env=ENVIRONMENT, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def require(self, holds: bool, problem: str) -> None:
        if not holds:
            sys.exit(f"{self.log.read_text()[-3000:]}\nFAILED: {problem}")

    def lines(self) -> list[str]:
        metrics = self.folder / "metrics.jsonl"
        return metrics.read_text().split("\n")[:-1] if metrics.exists() else []

    def logged(self, event: str) -> list[int]:
        return [line["step"] for line in map(json.loads, self.lines()) if line["event"] == event]

    def kill_after(self, step: int, layout: tuple[int, str], rng: random.Random) -> None:
        """Waits for a new line of that step or a later one, and then for up to the time of another."""
        old = set(self.lines())
        job = self.start(layout, f"checkpoint.every_steps={rng.randint(1, 3)}")
        while True:
            self.require(job.poll() is None, "the run ended before it was killed")
            last = self.lines()[-1:]
            record = json.loads(last[0]) if last and last[0] not in old else {}
            if record.get("event") == "step" and record["step"] >= step:
                break
            time.sleep(0.001)
        time.sleep(rng.random() * record["seconds"])
        children = [path.read_text() for path in Path(f"/proc/{job.pid}/task").glob("*/children")]
        os.kill(int(rng.choice(" ".join(children).split())), signal.SIGKILL)
        self.require(job.wait() != 0, "the run outlived a rank")

    def finish(self, layout: tuple[int, str], *settings: str) -> Weights:
        self.require(self.start(layout, *settings).wait() == 0, "the run failed")
        data = (self.folder / "model" / "model.safetensors").read_bytes()
        start = 8 + struct.unpack_from("<Q", data)[0]
        places = {name: entry.get("data_offsets") for name, entry in json.loads(data[8:start]).items()}
        return {name: list(array.array("f", data[start + at[0] : start + at[1]])) for name, at in places.items() if at}


def update_errors(start: Weights, end: Weights, goal: Weights) -> dict[str, float]:
    """Each tensor's error over its update, with floors for the updates that are zero or near the weights' rounding."""
    moves = {name: math.dist(goal[name], start[name]) for name in goal}
    typical = math.hypot(*moves.values()) / math.sqrt(sum(map(len, goal.values())))
    errors = {}
    for name, values in goal.items():
        scale = max(moves[name], 0.1 * typical * math.sqrt(len(values)), 1e-3 * math.hypot(*values))
        error = math.dist(end[name], values) / scale
        errors[name] = math.inf if math.isnan(error) else error
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--binary", default="build/vit_train")
    parser.add_argument("--mpirun", default="mpirun")
    options = parser.parse_args()
    rng = random.Random(options.seed)

    with tempfile.TemporaryDirectory() as scratch:
        initial, unbroken, run = (Run(options, Path(scratch) / name) for name in ("initial", "unbroken", "killed"))
        start = initial.finish(LAYOUTS[0], "optimizer.lr=0", "train.max_steps=1")
        goal = unbroken.finish(LAYOUTS[0])
        layout, unfinished = rng.choice(LAYOUTS), 0
        for kill in range(1, options.kills + 1):
            run.kill_after(kill * (options.steps - 10) // options.kills, layout, rng)
            unfinished += any(run.folder.glob("checkpoints/*.partial"))
            layout = rng.choice([other for other in LAYOUTS if other != layout])
        errors = update_errors(start, run.finish(layout), goal)

        worst = max(errors, key=errors.__getitem__)
        resumed = run.log.read_text().count("resume   after step")
        print(f"{options.kills} kills, {unfinished} with a checkpoint under way, and {resumed} resumes")
        print(f"the worst error in a tensor's update is {errors[worst]:.1e}, in {worst}")
        run.require(errors[worst] <= TOLERANCE, f"the error is above {TOLERANCE}")
        run.require(2 * resumed > options.kills, "the run started again instead of continuing")
        run.require("cannot be used" not in run.log.read_text(), "a kill damaged a checkpoint")
        for event in ("step", "eval"):
            run.require(run.logged(event) == unbroken.logged(event), f"metrics.jsonl does not have each {event} once")


if __name__ == "__main__":
    main()
