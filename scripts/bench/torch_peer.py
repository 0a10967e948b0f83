"""Times training steps of the same model in PyTorch, and prints the median samples per second.

The batch is already on the device and is not augmented, which favours PyTorch. On a GPU, attention prefers cuDNN.
"""

import argparse
import json
import statistics
import time

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_language_models import make_language_model
from torch_vit import LABELS, make_vit

COMPILE_MODES = {"eager": None, "compiled": "default", "graphs": "reduce-overhead"}
ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=json.loads, help="the config's model section, as JSON")
    parser.add_argument("--variant", choices=COMPILE_MODES, default="eager")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="bf16")
    parser.add_argument("--batch", type=int, default=100)
    parser.add_argument("--microbatches", type=int, default=1)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--shortcut", action="store_true", help="the last block computes the class token only")
    parser.add_argument("--threads", type=int, help="on a CPU; by default, PyTorch's own choice")
    options = parser.parse_args()

    if options.threads:
        torch.set_num_threads(options.threads)
    model, device, count = options.model, options.device, options.batch // options.microbatches
    if "vocab_size" in model:
        forward, parameters = make_language_model(model, device)
        inputs = torch.randint(model["vocab_size"], (count, model["max_position_embeddings"]), device=device)
        labels = inputs.roll(-1, 1).flatten()
    else:
        forward, parameters = make_vit(model, device, options.shortcut)
        inputs = torch.rand(count, 3, model["image_size"], model["image_size"], device=device)
        labels = torch.randint(LABELS, (count,), device=device)
    dtype = torch.float16 if options.precision == "fp16" else torch.bfloat16

    def loss_of(inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(options.device, dtype, enabled=options.precision != "fp32"):
            return functional.cross_entropy(forward(inputs), labels) / options.microbatches

    mode = COMPILE_MODES[options.variant]
    run = torch.compile(loss_of, mode=mode) if mode else loss_of
    optimizer = torch.optim.AdamW(parameters, weight_decay=0, fused=True)
    seconds = []
    for _ in range(options.steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        with sdpa_kernel(ATTENTION, set_priority=device == "cuda"):
            for _ in range(options.microbatches):
                loss = run(inputs, labels)
                loss.backward()
        optimizer.step()
        loss.item()  # as vit_train reads each step's loss
        seconds.append(time.perf_counter() - start)
    print(options.batch / statistics.median(seconds[len(seconds) // 2 :]))


if __name__ == "__main__":
    main()
