"""Short training runs, for the benchmarks."""

import json
import os
import re
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BINARY = os.environ.get("VIT_TRAIN", str(Path(__file__).resolve().parent.parent.parent / "build/vit_train"))
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe"]
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


@dataclass
class Run:
    steps: list[dict[str, Any]]
    spans: list[dict[str, Any]]  # of the trace, with --profile
    output: str

    @property
    def seconds(self) -> float:
        """The median step of the run's second half."""
        return float(statistics.median(step["seconds"] for step in self.steps[len(self.steps) // 2 :]))

    @property
    def resident_bytes(self) -> float:
        number, unit = re.findall(r"at most ([\d.]+) (\w+) resident", self.output)[0]
        return float(number) * UNITS[unit]


def options(settings: Sequence[str]) -> list[str]:
    return [f"--set={setting}" for setting in settings]


def train(
    settings: Sequence[str], launcher: Sequence[str] = (), flags: Sequence[str] = (), timeout: float = 900
) -> Run:
    """Trains on random files in CIFAR-10's form, with one test image so that the evaluation takes no time."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, records in [*((f"data_batch_{i}", 800) for i in range(1, 6)), ("test_batch", 1)]:
            (folder / f"{file}.bin").write_bytes(b"".join(bytes([i % 10]) + os.urandom(3072) for i in range(records)))
        defaults = ["checkpoint.keep=0", f"output.dir={folder / 'run'}"]
        defaults += [] if "data.source=generated" in settings else [f"data.path={folder}"]
        words = [*launcher, BINARY, *flags, *options([*defaults, *settings])]
        output = subprocess.run(words, capture_output=True, text=True, check=True, timeout=timeout).stdout
        lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
        trace = folder / "run/trace.json"
        events = json.loads(trace.read_text())["traceEvents"] if trace.exists() else []
    return Run([line for line in lines if line["event"] == "step"], [e for e in events if e["ph"] == "X"], output)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
