"""Trains a recipe on CIFAR-10 for as many epochs as fit the time, and prints the test accuracy that it reaches."""

import argparse
import json
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from short_runs import BINARY, options

TRIAL_STEPS = 30
SHARE_FOR_STEPS = 0.75  # of the time; evaluations, checkpoints and starting take the rest
STOPPED = 3  # vit_train's exit status


def train(words: list[str], seconds: float) -> str:
    """Returns the output. When the time is over, the run saves a checkpoint and stops."""
    with subprocess.Popen([BINARY, *words], stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGUSR1)
            output = process.communicate()[0]
    if process.returncode not in (0, STOPPED):
        sys.exit(f"{output}vit_train ended with status {process.returncode}")
    return output


def read_metrics(folder: Path, event: str) -> list[dict[str, Any]]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == event]


def seconds_for_an_epoch(words: list[str], seconds: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trial = options([f"train.max_steps={TRIAL_STEPS}", "checkpoint.keep=0", f"output.dir={folder}/run"])
        output = train([*words, *trial], seconds)
        steps = read_metrics(Path(folder) / "run", "step")
    in_an_epoch = int(re.findall(r"at ([\d,]+) an epoch", output)[0].replace(",", ""))
    return in_an_epoch * float(statistics.median(step["seconds"] for step in steps[len(steps) // 2 :]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--epochs", type=int, help="by default, those that fit, up to the recipe's")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()

    deadline = time.monotonic() + given.seconds
    precision = "bf16" if given.device == "cuda" else "fp32"
    settings = [f"data.path={given.cifar}", f"device={given.device}", f"precision={precision}", *given.set]
    words = [f"--config={given.recipe}", *options(settings)]
    whole, warmup = (
        float(re.findall(rf"^ +{key}: *(\S+)", given.recipe.read_text(), re.MULTILINE)[0])
        for key in ("epochs", "warmup_epochs")
    )
    epochs = given.epochs
    if epochs is None:
        each = seconds_for_an_epoch(words, given.seconds / 2)
        epochs = int(max(1, min(whole, SHARE_FOR_STEPS * (deadline - time.monotonic()) / each)))

    folder = Path(f"{given.recipe.stem}_{epochs}_epochs")
    print(f"plan     {epochs} of the recipe's {whole:.0f} epochs, into {folder}")
    schedule = [f"train.epochs={epochs}", f"schedule.warmup_epochs={min(warmup, epochs / 10)}", f"output.dir={folder}"]
    print(train([*words, *options(schedule)], deadline - time.monotonic()))
    if not (folder / "model").exists():
        print(f"plan     the time is over; --epochs={epochs} continues the run")
    scores = read_metrics(folder, "eval")
    if not scores:
        sys.exit("no epoch has ended, so there is no accuracy yet")
    correct, total, step = (scores[-1][field] for field in ("correct", "total", "step"))
    print(f"result   {100 * correct / total:.2f}% of {total} test images after step {step}")


if __name__ == "__main__":
    main()
