#!/usr/bin/env python3
"""A mixture of experts on CPUs, beside a dense model with the same active FLOPs, and beside transformers' routes.

Needs PyTorch and transformers. Both sides take AdamW steps on a Mixtral with 32 experts, of which a token uses 4.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

import torch
import transformers
from timing import ROOT, median_seconds, our_steps, their_seconds, tune_pytorch

EXPERTS, CHOSEN, WIDTH = 32, 4, 384
SAMPLES, TOKENS = 16, 512
ROUNDS = 3  # in which our two models take turns, since a machine's speed drifts
SIZES = {"hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8, "vocab_size": 256}


def transformers_seconds(route: str, steps: int, precision: str) -> float:
    config = transformers.MixtralConfig(
        **SIZES, num_key_value_heads=8, intermediate_size=WIDTH, num_local_experts=EXPERTS, num_experts_per_tok=CHOSEN
    )
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=route)
    tokens = torch.randint(SIZES["vocab_size"], (SAMPLES, TOKENS))
    seconds = their_seconds(model, steps, precision, lambda _: model(tokens, labels=tokens, use_cache=False).loss)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "build/vit_train")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--routes", nargs="*", default=["eager", "grouped_mm"], help="of transformers' experts")
    options = parser.parse_args()
    tune_pytorch(options.threads)

    common = [f"model.{key}={size}" for key, size in SIZES.items()]
    common += [f"precision={options.precision}", f"model.max_position_embeddings={TOKENS}", "data.source=generated"]
    common += [f"train={{batch_size: {SAMPLES}, steps: {options.steps}, grad_clip: 1}}", "optimizer.lr=1e-4"]
    models = {
        "experts": f"type: mixtral, intermediate_size: {WIDTH}, num_experts: {EXPERTS}, num_experts_per_tok: {CHOSEN}",
        "dense": f"type: llama, intermediate_size: {CHOSEN * WIDTH}",
    }
    times: dict[str, list[float]] = {name: [] for name in models}
    with tempfile.TemporaryDirectory() as folder:
        for name in [*models] * ROUNDS:
            steps = our_steps(options.binary, Path(folder), options.threads, [*common, f"model={{{models[name]}}}"])
            times[name].append(median_seconds(steps))
    seconds = {name: statistics.median(values) for name, values in times.items()}
    for route in options.routes:
        seconds[f"transformers, {route}"] = transformers_seconds(route, options.steps, options.precision)
    for name, value in seconds.items():
        print(f"{name:26}{value:7.3f} s a step, {value / seconds['experts']:.2f} times that of our experts")


if __name__ == "__main__":
    main()
