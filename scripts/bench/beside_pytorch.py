r"""Images or tokens per second of vit_train and of PyTorch, on one device, as a Markdown table.

Run it with a Python that has PyTorch. VIT_TRAIN names another binary. On an idle CPU:

    python3 scripts/bench/beside_pytorch.py --device cpu --precision fp32 --variants eager \
      --shortcut --rounds 3 --steps 6

A run's speed is the median over the second half of its steps. In each round, every side runs once. The table gives the
median speed over the rounds, and the median of the rounds' speed-ups, so that a drifting host favours no side.

The last block of vit_train's ViT computes the query and the MLP for the class token only, and a stock ViT computes them
for all tokens. --shortcut also times PyTorch with that shortcut, which shows how much of the speed-up is due to it.
"""

import argparse
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from short_runs import print_header, print_row, train


@dataclass(frozen=True)
class Job:
    model: dict[str, Any]
    batch: int
    microbatches: int = 1


def sizes(width: int, layers: int, heads: int, mlp: int, **others: Any) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": mlp,
    } | others


TEXT = {"tie_word_embeddings": True, "attention_probs_dropout_prob": 0}
GPT2 = TEXT | {"type": "gpt2", "vocab_size": 50257, "max_position_embeddings": 1024, "hidden_dropout_prob": 0}
LLAMA = TEXT | {"type": "llama", "vocab_size": 128256, "max_position_embeddings": 2048, "num_key_value_heads": 8}
JOBS = {
    "small": Job(sizes(256, 6, 8, 512, image_size=32, patch_size=4), 100),
    "base": Job(sizes(768, 12, 12, 3072, image_size=224, patch_size=16), 128),
    "gpt2": Job(sizes(768, 12, 12, 3072, **GPT2), 32),
    "llama": Job(sizes(2048, 16, 32, 8192, **LLAMA), 16, microbatches=4),
}
VARIANTS = ["eager", "compiled", "graphs"]
SKIPPED = 77  # the exit status without PyTorch

# By default glibc returns freed tensors to the kernel, and PyTorch on a CPU then pays page faults in every step.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
    "MALLOC_TOP_PAD_": str(2**28),
}


@dataclass
class Side:
    variant: str | None = None  # of PyTorch, or None for vit_train
    shortcut: bool = False  # whether PyTorch takes it
    rates: list[float] = field(default_factory=list)  # images or tokens per second, in each round
    failure: str = ""

    @property
    def name(self) -> str:
        if self.variant is None:
            return "vit_train"
        return f"PyTorch, {self.variant}" + (", with the shortcut" if self.shortcut else "")


class Race:
    def __init__(self, options: argparse.Namespace) -> None:
        job = JOBS[options.model]
        self.model = job.model | options.sizes
        self.batch = options.batch or job.batch
        self.microbatches = job.microbatches if self.batch % job.microbatches == 0 else 1
        self.is_text = "vocab_size" in self.model
        self.options = options
        self.device_lines: list[str] = []  # what vit_train printed about its device and routes

    def run(self, side: Side) -> None:
        """Adds one round's result to `side`, unless it has failed before."""
        if side.failure:
            return
        try:
            samples = self.time_pytorch(side) if side.variant else self.time_vit_train()
            side.rates.append(samples * self.model.get("max_position_embeddings", 1))
        except subprocess.TimeoutExpired:
            side.failure = f"over {self.options.timeout:.0f} s"
        except subprocess.CalledProcessError as error:
            side.failure = f"failed: {' '.join(error.stderr.strip().splitlines()[-3:])}"

    def time_vit_train(self) -> float:
        options = self.options
        settings = [f"model={json.dumps(self.model)}", f"device={options.device}", f"precision={options.precision}"]
        settings += [f"train={{batch_size: {self.batch}, max_steps: {options.steps}}}", "optimizer.lr=1e-4"]
        settings.append(f"parallel.num_microbatches={self.microbatches}")
        if self.model.get("image_size") != 32:
            settings.append("data.source=generated")
        run = train(settings, timeout=options.timeout)
        self.device_lines = [line for line in run.output.splitlines() if line.startswith(("device ", "route "))]
        return self.batch / run.seconds

    def time_pytorch(self, side: Side) -> float:
        options = self.options
        words = [sys.executable, str(Path(__file__).with_name("torch_peer.py")), json.dumps(self.model)]
        words += [f"--{name}={getattr(options, name)}" for name in ("device", "precision", "steps")]
        words += [f"--variant={side.variant}", f"--batch={self.batch}", f"--microbatches={self.microbatches}"]
        words += ["--shortcut"] if side.shortcut else []
        variables = dict(os.environ)
        if options.device == "cpu":
            variables = KEEP_FREED_MEMORY | variables
            if threads := re.search(r"(\d+) threads?\b", " ".join(self.device_lines)):
                words.append(f"--threads={threads[1]}")  # as many as vit_train took
        done = subprocess.run(words, env=variables, capture_output=True, text=True, check=True, timeout=options.timeout)
        return float(done.stdout.split()[-1])


def speed_ups(fast: Side, slow: Side) -> list[float]:
    return [a / b for a, b in zip(fast.rates, slow.rates, strict=True)]


def print_result(side: Side, ours: Side) -> None:
    if side.failure:
        print_row(side.name, side.failure, "")
        return
    speed_up = ""
    if side is not ours and not ours.failure:
        ratios = speed_ups(ours, side)
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        speed_up = f"{statistics.median(ratios):.2f}{spread}"
    print_row(side.name, f"{statistics.median(side.rates):,.1f}", speed_up)


def explain_shortcut(ours: Side, stock: Side, shortened: Side) -> str:
    """The shortcut's share is the time that it saves PyTorch, over the time that vit_train saves against PyTorch."""
    whole = statistics.median(speed_ups(ours, stock))
    rest = statistics.median(speed_ups(ours, shortened))
    shortcut = whole / rest
    text = f"Speed-up over {stock.name}: {whole:.2f} = {shortcut:.2f} from the shortcut x {rest:.2f} from the rest."
    if min(shortcut, rest) > 1:  # a share makes sense only if both parts save time
        text += f" The shortcut accounts for {(1 - 1 / shortcut) / (1 - 1 / whole):.0%} of the time saved."
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=JOBS, default="small", help="base is ViT-B/16, and llama has 1.2B weights")
    parser.add_argument("--sizes", type=json.loads, default={}, help="other values for the model's sizes, as JSON")
    parser.add_argument("--batch", type=int, help="in place of the model's usual one")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="bf16")
    parser.add_argument(
        "--variants", choices=VARIANTS, nargs="+", default=VARIANTS, help="graphs: compiled, with CUDA graphs"
    )
    parser.add_argument("--shortcut", action="store_true", help="also time each variant with the last block's shortcut")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each side (default: 1)")
    parser.add_argument("--steps", type=int, default=40, help="of each run (default: 40)")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each run")
    options = parser.parse_args()
    if min(options.rounds, options.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")

    has_pytorch = importlib.util.find_spec("torch") is not None
    forms = [False, True] if options.shortcut else [False]
    ours = Side()
    peers = [Side(variant, shortcut) for variant in options.variants for shortcut in forms] if has_pytorch else []
    race = Race(options)
    if options.shortcut and race.is_text:
        parser.error("--shortcut is only for a ViT")
    unit = "Tokens/s" if race.is_text else "Images/s"
    print_header(f"{options.model}, {options.precision}, batch {race.batch}", unit, "vit_train's speed-up")
    for number in range(1, options.rounds + 1):
        for side in [ours, *peers]:
            race.run(side)
            if number == options.rounds:  # at once, so that a caller who runs out of time still has the earlier rows
                print_result(side, ours)
    if options.shortcut:
        for stock, shortened in zip(peers[::2], peers[1::2], strict=True):
            if not (ours.failure or stock.failure or shortened.failure):
                print(f"\n{explain_shortcut(ours, stock, shortened)}", flush=True)

    print(*race.device_lines, sep="\n", file=sys.stderr)
    if not has_pytorch:
        print(f"{sys.executable} has no PyTorch to compare with", file=sys.stderr)
    if any(side.failure for side in [ours, *peers]):
        return 1
    return 0 if has_pytorch else SKIPPED


if __name__ == "__main__":
    sys.exit(main())
