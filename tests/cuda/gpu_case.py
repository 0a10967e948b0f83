"""A tiny job in which nothing divides, for comparing a GPU with the CPU."""

import array
import math
import os
import random
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cli"))
from harness import MPIRUN, Case, read_metrics, read_model

DEVICE = os.environ.get("VIT_TEST_DEVICE", "cuda")
IMAGE_BYTES = 3072

# An epoch is batches of 7, 7, 7 and 2, so a graph is recorded, played, left for another shape, and played again.
JOB = [
    "precision=fp32",
    "model={patch_size: 8, hidden_size: 24, num_attention_heads: 3, num_hidden_layers: 4, intermediate_size: 31}",
    "model={initializer_range: 0.15, hidden_dropout_prob: 0.1}",
    "data={path: cifar, drop_last: false, mean: [0.5, 0.4, 0.3], std: [0.3, 0.2, 0.4]}",
    "train={batch_size: 7, epochs: 2, label_smoothing: 0.1, grad_clip: 4}",
    "optimizer={name: sgd, lr: 0.02, momentum: 0.5, weight_decay: 0.01}",
    "schedule={name: cosine, warmup_epochs: 0.5}",
]


# An epoch is batches of 5, 5 and 2.
TEXT_JOB = [
    "precision=fp32",
    "model={hidden_size: 32, num_attention_heads: 4, num_hidden_layers: 2, intermediate_size: 31, vocab_size: 261}",
    "model={initializer_range: 0.15, max_position_embeddings: 19, attention_probs_dropout_prob: 0.2}",
    "data={path: text, drop_last: false}",
    "train={batch_size: 5, epochs: 2, grad_clip: 4}",
    "optimizer={name: sgd, lr: 0.05, momentum: 0.5}",
]


def read_weights(folder):
    header, data = read_model(folder)
    spans = {name: entry["data_offsets"] for name, entry in header.items() if "dtype" in entry}
    return {name: array.array("f", data[begin:end]) for name, (begin, end) in spans.items()}


class GpuCase(Case):
    job = JOB

    def setUp(self):
        super().setUp()
        draw = random.Random(1)
        (self.folder / "cifar").mkdir()
        for name, count in zip(
            [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"], [5, 5, 5, 5, 3, 16], strict=True
        ):
            records = (bytes([draw.randrange(10)]) + draw.randbytes(IMAGE_BYTES) for _ in range(count))
            (self.folder / "cifar" / f"{name}.bin").write_bytes(b"".join(records))
        (self.folder / "text").mkdir()
        for name, samples in [("train", 12), ("val", 7)]:
            (self.folder / "text" / f"{name}.txt").write_text("".join(draw.choices("to be or not", k=19 * samples + 1)))
        self.runs = {}

    def run_job(self, *settings, device=DEVICE, name=None, words=(), wrapper=(), ranks=0, **options):
        """Returns the finished process, with its `folder`, its `routes`, and the emulator's `counts` over all ranks.

        Each rank is started through the words of `wrapper`.
        """
        folder = self.folder / (name or f"run{len(self.runs)}")
        options["environment"] = {"EMULATED_REPORT": "1"} | options.get("environment", {})
        launcher = [*MPIRUN, "-np", str(ranks), *wrapper] if ranks else []
        settings = [*self.job, *settings, f"device={device}", f"output.dir={folder}"]
        done = self.vit_train(*words, settings=settings, prefix=launcher, **options)
        done.folder = folder
        done.routes = defaultdict(set)
        for work, kernel in re.findall("^route +(.*) runs on ([^,\n]*)", done.stdout, re.MULTILINE):
            done.routes[work].add(kernel)
        done.counts = Counter()
        for line in re.findall("^emulated:(.*)", done.stderr, re.MULTILINE):
            done.counts.update({kind: int(number) for kind, number in re.findall(r"(\w+)=(\d+)", line)})
        self.runs[folder] = done
        return done

    def on_cpu(self, *settings):
        if settings not in self.runs:
            self.runs[settings] = self.run_job(*settings, device="cpu")
        return self.runs[settings].folder

    def assert_matches_cpu(self, done, *settings, tolerance=2e-4):
        """Every step's loss and norm, every test loss, and what the run has added to each tensor."""
        wanted = self.on_cpu(*settings)
        for event, fields in [("step", ["loss", "grad_norm"]), ("eval", ["loss", "total"])]:
            lines = {line["step"]: line for line in read_metrics(done.folder, event)}
            for theirs in read_metrics(wanted, event):
                ours = lines[theirs["step"]]
                for field in fields:
                    # A loss is a mean over rows whose roundings are independent, so it is off by less than one of them.
                    bound = max(2e-4, tolerance / (32 if field == "loss" else 4))
                    self.assertLess(abs(ours[field] / theirs[field] - 1), bound, f"{field} of {ours}, not {theirs}")
        first, ours, theirs = map(read_weights, [self.on_cpu(*settings, "optimizer.lr=0"), done.folder, wanted])
        updates = {name: math.dist(first[name], theirs[name]) for name in first}
        floor = max(updates.values()) / 100  # a key's bias, for one, has no gradient but rounding
        for name, update in updates.items():
            self.assertLess(math.dist(ours[name], theirs[name]) / max(update, floor), tolerance, name)
