#!/usr/bin/env python3
"""What reading, decoding and augmenting cost, as CPU time beside that of the default model's step.

The step runs on the main thread alone, so all other threads' time is the loader's. Other work on the machine changes
CPU time far less than it changes wall time.
"""

import argparse
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from short_runs import BINARY, options, print_header, print_row

AUGMENTS = ["[crop, flip]", "[crop, flip, rand_augment, erase, mixup, cutmix]"]


def cpu_seconds(job: subprocess.Popen[bytes], metrics: Path, step: int) -> tuple[int, float, float]:
    """Once the job has logged `step`: the steps that it has logged, and the time of its main and its other threads."""
    while not metrics.exists() or metrics.read_text().count("\n") < step:
        if job.poll() is not None:
            raise SystemExit("the run ended early")
        time.sleep(0.02)
    time.sleep(0.2)  # by which time the next batch is ready
    job.send_signal(signal.SIGSTOP)  # a running thread's counter lags
    os.waitid(os.P_PID, job.pid, os.WSTOPPED)
    steps = metrics.read_text().count("\n")
    main = int(Path(f"/proc/{job.pid}/task/{job.pid}/schedstat").read_text().split()[0]) / 1e9
    everything = time.clock_gettime(~job.pid << 3 | 2)  # clock_getcpuclockid's, which counts threads that have ended
    job.send_signal(signal.SIGCONT)
    return steps, main, everything - main


def measure(settings: list[str], steps: int) -> tuple[float, float, int]:
    """Seconds a step, of the main thread and of the loader, and a step's images."""
    with tempfile.TemporaryDirectory() as folder:
        words = [BINARY, *options(["device=cpu", "checkpoint.keep=0", f"output.dir={folder}", *settings])]
        with subprocess.Popen(words, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL) as job:
            try:
                first, last = (cpu_seconds(job, Path(folder) / "metrics.jsonl", step) for step in (1, 1 + steps))
            finally:
                job.kill()
        images = json.loads((Path(folder) / "metrics.jsonl").read_text().splitlines()[0])["images"]
    return (last[1] - first[1]) / (last[0] - first[0]), (last[2] - first[2]) / (last[0] - first[0]), images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="data.path")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    print_header("`data.augment`", "Step, CPU ms", "Loader, CPU ms", "Share", "Images a second on one core")
    for augment in AUGMENTS:
        settings = [f"data.path={arguments.path}", f"data.augment={augment}", *arguments.set]
        step, loader, images = measure(settings, arguments.steps)
        times = f"{1000 * step:,.0f}", f"{1000 * loader:.1f}"
        print_row(f"`{augment}`", *times, f"{loader / step:.2%}", f"{images / loader:,.0f}")


if __name__ == "__main__":
    main()
