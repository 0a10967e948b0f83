#!/usr/bin/env python3
"""LoRA on packed conversations on CPUs, beside transformers with PEFT, in targets a second.

Needs PyTorch, transformers and PEFT. Both sides adapt every linear layer with rank 16. transformers gets conversations
of the same kind, once packed with their position_ids, and once padded, with those of similar length together.
"""

import argparse
import os
import random
import struct
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from timing import ROOT, WARM_UP, our_steps, their_seconds, tune_pytorch

SAMPLES, TOKENS = 2, 1024
NO_TARGET = -100
TARGET_BIT = 1 << 31

Chat = tuple[list[int], list[int]]  # the tokens of its prompt and of its answer


def draw_chats(positions: int, draw: random.Random) -> list[Chat]:
    chats: list[Chat] = []
    while positions > 0:
        prompt, answer = ([draw.randrange(1000) for _ in range(draw.randint(20, 200))] for _ in range(2))
        chats.append((prompt, answer))
        positions -= len(prompt) + len(answer)
    return chats


def write_chats(path: Path, chats: list[Chat]) -> None:
    tokens = [token for prompt, answer in chats for token in [*prompt, *(one | TARGET_BIT for one in answer)]]
    table = [count for prompt, answer in chats for count in (len(prompt) + len(answer), len(answer))]
    layout = f"<3Q{len(tokens) + len(table)}I"
    path.write_bytes(b"VITCHATS" + struct.pack(layout, 1, len(chats), len(tokens), *tokens, *table))


def as_tensors(rows: list[list[Chat]]) -> dict[str, Any]:
    def padded(lists: list[list[int]], fill: int) -> Any:
        return torch.tensor([one + [fill] * (max(map(len, lists)) - len(one)) for one in lists])

    return {
        "input_ids": padded([[t for prompt, answer in row for t in prompt + answer] for row in rows], 0),
        "labels": padded([[t for p, answer in row for t in [NO_TARGET] * len(p) + answer] for row in rows], NO_TARGET),
        "position_ids": padded([[i for prompt, answer in row for i in range(len(prompt + answer))] for row in rows], 0),
    }


def make_batches(chats: list[Chat], packs: bool) -> list[dict[str, Any]]:
    def length(chat: Chat) -> int:
        return len(chat[0]) + len(chat[1])

    rows: list[list[Chat]] = []
    for chat in sorted(chats, key=length, reverse=True):
        fitting = [row for row in rows if packs and sum(map(length, row)) + length(chat) <= TOKENS]
        if fitting:
            max(fitting, key=lambda row: sum(map(length, row))).append(chat)
        else:
            rows.append([chat])
    size = SAMPLES if packs else round(SAMPLES * TOKENS * len(chats) / sum(map(length, chats)))
    batches = [as_tensors(rows[first : first + size]) for first in range(0, len(rows) - size + 1, size)]
    random.Random(1).shuffle(batches)
    return batches


def loss_of(model: Any, batches: list[dict[str, Any]], step: int) -> Any:
    return model(**batches[step], use_cache=False).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a language model's folder, such as SmolLM2-135M-Instruct's")
    parser.add_argument("--binary", type=Path, default=ROOT / "build/vit_train")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    tune_pytorch(options.threads)

    chats = draw_chats((options.steps + 1) * SAMPLES * TOKENS, random.Random(0))
    with tempfile.TemporaryDirectory() as folder:
        write_chats(Path(folder, "train.bin"), chats)
        write_chats(Path(folder, "val.bin"), chats[:1])
        settings = [f"model.init_from={options.model}", "lora.r=16", f"precision={options.precision}"]
        settings += [f"data={{path: {folder}, sequence_length: {TOKENS}, drop_last: true}}", "optimizer.lr=1e-4"]
        settings += [f"train={{batch_size: {SAMPLES}, steps: {options.steps}, grad_clip: 1}}"]
        steps = our_steps(options.binary, Path(folder, "run"), options.threads, settings)
    rates = {"vit_train": sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)}

    dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for name, packs in [("PEFT, packed", True), ("PEFT, padded", False)]:
        batches = make_batches(chats, packs)[: options.steps]
        seconds = their_seconds(model, len(batches), options.precision, partial(loss_of, model, batches))
        rates[name] = sum(int((batch["labels"] != NO_TARGET).sum()) for batch in batches[WARM_UP:]) / sum(seconds)
    for name, rate in rates.items():
        print(f"{name:14}{rate:7.1f} targets/s, and vit_train is {rates['vit_train'] / rate:.2f} times as fast")


if __name__ == "__main__":
    main()
