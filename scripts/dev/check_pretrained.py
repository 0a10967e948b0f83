#!/usr/bin/env python3
"""Checks `predict` against transformers, and exits with 1 if they differ. It needs torch, transformers and Pillow.

A published model must give transformers' logits on the same pixels: on one rank, in 2D on six, and at another image
size. A backbone must give its embeddings of photos that are not square. An export must give what
`transformers.pipeline` gives, on JPEG and PNG files that both have to resize.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

LOGIT_TOLERANCE = 1e-3
SCORE_TOLERANCE = 1e-2  # where torchvision is installed, transformers resizes with that and not with Pillow
TINY_RUN = [
    "model={patch_size: 8, hidden_size: 32, num_hidden_layers: 2, intermediate_size: 64, initializer_range: 0.1}",
    "data={source: generated, mean: [0.5, 0.4, 0.3], std: [0.3, 0.2, 0.4], resample: bicubic}",
    "data={crop_mode: center, crop_pct: 0.875}",
    "train.epochs=2",
]


def run(binary: Path, words: list[str], settings: list[str], ranks: int = 1) -> str:
    launcher = ["mpirun", "--oversubscribe", "-np", str(ranks)] if ranks > 1 else []
    overrides = [word for setting in settings for word in ("--set", setting)]
    return subprocess.run([*launcher, binary, *words, *overrides], stdout=subprocess.PIPE, text=True, check=True).stdout


def predict(binary: Path, model: Path, files: list[str], settings: list[str], ranks: int = 1) -> torch.Tensor:
    answer = json.loads(run(binary, ["predict", "--json", "--model", str(model), *files], settings, ranks))
    return torch.tensor([prediction["logits"] for prediction in answer["predictions"]])


def write_images(folder: Path, shapes: list[tuple[int, int, str]]) -> list[str]:
    """Blobs of colour, each with its own number of them."""
    files = []
    for i, (width, height, kind) in enumerate(shapes):
        side = 3 + 5 * i
        blobs = Image.frombytes("RGB", (side, side), bytes(torch.randint(256, [3 * side * side]).tolist()))
        files.append(str(folder / f"{i}-{width}x{height}.{kind}"))
        blobs.resize((width, height), Image.Resampling.BICUBIC).save(files[-1])
    return files


def report(what: str, ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> bool:
    error = float((ours - theirs).abs().max())
    passed = error <= tolerance and ours.argmax(1).tolist() == theirs.argmax(1).tolist()
    print(f"{what}: the worst difference is {error:.1e}, of at most {tolerance:.0e}{'' if passed else '  FAILED'}")
    return passed


def check_logits(binary: Path, folder: Path, scratch: Path) -> list[bool]:
    model = transformers.ViTForImageClassification.from_pretrained(folder, dtype=torch.float32).eval()
    processor = transformers.pipeline("image-classification", model=str(folder)).image_processor
    size = model.config.image_size
    smaller = size - 4 * model.config.patch_size
    grid = "parallel={tp_mode: 2d, tp_size: 6}"
    results = []
    for side, layouts in [(size, [(1, "parallel.tp_size=1"), (6, grid)]), (smaller, [(6, grid)])]:
        files = write_images(scratch, [(side, side, "png")] * 3)
        pixels = processor([Image.open(file) for file in files], do_resize=False, return_tensors="pt").pixel_values
        theirs = model(pixels, interpolate_pos_encoding=side != size).logits
        for ranks, layout in layouts:
            ours = predict(binary, folder, files, [layout, f"model.image_size={side}"], ranks)
            results.append(report(f"logits at {side} pixels with {layout}", ours, theirs, LOGIT_TOLERANCE))
    return results


def check_embeddings(binary: Path, folder: Path, scratch: Path) -> list[bool]:
    extract = transformers.pipeline("image-feature-extraction", model=str(folder))
    files = write_images(scratch, [(640, 427, "jpg"), (301, 500, "png"), (150, 97, "webp")])
    theirs = torch.stack([extract(file, return_tensors=True)[0, 0] for file in files])
    words = ["predict", "--model", str(folder), "--embeddings", str(scratch / "vectors.npy"), *files]
    results = []
    for ranks, layout in [(1, "parallel.tp_size=1"), (6, "parallel={tp_mode: 2d, tp_size: 6}")]:
        run(binary, words, [layout], ranks)
        ours = torch.from_numpy(np.load(scratch / "vectors.npy"))
        results.append(report(f"embeddings with {layout}", ours, theirs, LOGIT_TOLERANCE))
    return results


def check_pipeline(binary: Path, export: Path, scratch: Path) -> bool:
    files = write_images(scratch, [(300, 200, "jpg"), (21, 47, "png"), (32, 32, "jpg")])
    ours = predict(binary, export, files, []).softmax(1)
    pipeline = transformers.pipeline("image-classification", model=str(export))
    names = [pipeline.model.config.id2label[label] for label in range(ours.shape[1])]
    scores = [{entry["label"]: entry["score"] for entry in pipeline(file, top_k=len(names))} for file in files]
    theirs = torch.tensor([[by_name[name] for name in names] for by_name in scores])
    return report(f"pipeline's scores for {names[0]}, {names[1]}, ...", ours, theirs, SCORE_TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published", type=Path, help="a downloaded ViT with a classifier")
    parser.add_argument("--backbone", type=Path, help="a downloaded DINOv2")
    parser.add_argument("--export", type=Path, help="a run's model/; by default a tiny model is trained")
    parser.add_argument("--binary", type=Path, default=Path(__file__).resolve().parents[2] / "build" / "vit_train")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        results = check_logits(options.binary, options.published, scratch) if options.published else []
        results += check_embeddings(options.binary, options.backbone, scratch) if options.backbone else []
        if not options.export:
            run(options.binary, [], [*TINY_RUN, f"output.dir={scratch / 'run'}"])
        results.append(check_pipeline(options.binary, options.export or scratch / "run" / "model", scratch))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
