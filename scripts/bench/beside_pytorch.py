"""Images per second of vit_train and of PyTorch, on one device, as a Markdown table.

Run it with a Python that has PyTorch. VIT_TRAIN names another binary.
Each figure is the median over the second half of a run's steps.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

from short_runs import train

SIZES = ["image_size", "patch_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"]
MODELS = {"small": ([32, 4, 256, 6, 8, 512], 100), "base": ([224, 16, 768, 12, 12, 3072], 128)}  # and the batch
VARIANTS = ["eager", "compiled", "graphs"]
SKIPPED = 77  # the exit status without PyTorch


def ours(model: str, batch: int, options: argparse.Namespace, routes: list[str]) -> float:
    """Adds the run's lines on its device and routes to `routes`."""
    settings = [f"model={model}", f"device={options.device}", f"precision={options.precision}"]
    settings += [f"train={{batch_size: {batch}, max_steps: {options.steps}}}", "optimizer.lr=1e-4"]
    if json.loads(model)["image_size"] != 32:
        settings.append("data.source=generated")
    run = train(settings, timeout=options.timeout)
    routes += (line for line in run.output.splitlines() if line.startswith(("device ", "route ")))
    return batch / run.seconds


def pytorch(model: str, batch: int, variant: str, options: argparse.Namespace) -> float:
    words = [sys.executable, str(Path(__file__).with_name("torch_vit.py")), model, f"--variant={variant}"]
    words += [f"--{name}={getattr(options, name)}" for name in ("device", "precision", "steps")]
    words.append(f"--batch={batch}")
    done = subprocess.run(words, capture_output=True, text=True, check=True, timeout=options.timeout)
    return float(done.stdout.split()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="small", help="base is ViT-B/16")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="bf16")
    parser.add_argument(
        "--variants", choices=VARIANTS, nargs="+", default=VARIANTS, help="graphs: compiled, with CUDA graphs"
    )
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each run")
    options = parser.parse_args()

    sizes, batch = MODELS[options.model]
    model = json.dumps(dict(zip(SIZES, sizes, strict=True)))
    print(
        f"| {options.model}, {options.precision}, batch {batch} | Images/s | vit_train's ratio |\n| --- | --- | --- |"
    )
    own = float("nan")
    failures = 0
    routes: list[str] = []
    has_pytorch = importlib.util.find_spec("torch") is not None
    for variant in [None, *options.variants] if has_pytorch else [None]:
        name = f"PyTorch, {variant}" if variant else "vit_train"
        try:
            rate = pytorch(model, batch, variant, options) if variant else (own := ours(model, batch, options, routes))
            print(f"| {name} | {rate:,.1f} | {own / rate:.2f} |", flush=True)
        except subprocess.TimeoutExpired:
            failures += 1
            print(f"| {name} | over {options.timeout:.0f} s | |", flush=True)
        except subprocess.CalledProcessError as error:
            failures += 1
            print(f"| {name} | failed: {' '.join(error.stderr.strip().splitlines()[-3:])} | |", flush=True)
    print(*routes, sep="\n", file=sys.stderr)
    if not has_pytorch:
        print(f"{sys.executable} has no PyTorch to compare with", file=sys.stderr)
    return 1 if failures else 0 if has_pytorch else SKIPPED


if __name__ == "__main__":
    sys.exit(main())
