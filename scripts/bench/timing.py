"""Times the steps of a run, and those of a model in transformers."""

import ctypes
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[2]
WARM_UP = 1  # step


def our_steps(binary: Path, folder: Path, threads: int, settings: list[str]) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl for the steps after the warm-up."""
    words = [
        word
        for one in [*settings, "device=cpu", "checkpoint.keep=0", f"output.dir={folder}"]
        for word in ("--set", one)
    ]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    subprocess.run([binary, "--overwrite", *words], check=True, stdout=subprocess.DEVNULL, env=environment)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == "step"][WARM_UP:]


def median_seconds(steps: list[dict[str, Any]]) -> float:
    return float(statistics.median(step["seconds"] for step in steps))


def tune_pytorch(threads: int) -> None:
    """malloc then keeps its memory. Otherwise page faults take much of a step."""
    torch.set_num_threads(threads)
    trim_threshold, most_mappings = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(most_mappings, 0)


def their_seconds(model: Any, steps: int, precision: str, loss_of: Callable[[int], Any]) -> list[float]:
    """Of each step after the warm-up, with clipping and fused AdamW."""
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4, fused=True)
    seconds = []
    for step in range(steps):
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = loss_of(step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return seconds[WARM_UP:]
