"""`eval` and `predict`, and the confusion matrix that training writes."""

import csv
import json
import math
import shutil
import struct
import zlib
from collections import Counter

from harness import Case, read_metrics, read_model, read_tree
from test_pretrained import read_tensors

CLASSES = ["blue", "green", "red"]


def write_png(path, width, height, pixel):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + b"".join(bytes(pixel(x, y)) for x in range(width)) for y in range(height))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))


class Trained(Case):
    """A run on pictures of three colours. The last test image of each class has the next one's colour."""

    def setUp(self):
        super().setUp()
        self.images = []
        for label, name in enumerate(CLASSES):
            for split, i in [("train", i) for i in range(4)] + [("test", i) for i in range(label + 2)]:
                lit = 2 - (label + (split == "test" and i == label + 1)) % 3
                path = f"data/{split}/{name}/{i}.png"
                colour = [200 if channel == lit else 10 * i for channel in range(3)]
                write_png(self.folder / path, 20 + 9 * i, 30, lambda x, y, c=colour: [v + (x + y) % 40 for v in c])
                self.images += [path] if split == "test" else []
        data = "data={source: files, path: data, mean: [0.4, 0.3, 0.5], std: [0.2, 0.3, 0.4], resample: bicubic}"
        self.train("run", data, "train={batch_size: 12, max_steps: null, epochs: 12}", "optimizer.lr=0.01")

    def ask(self, *words, **options):
        return json.loads(self.vit_train(*words, "--json", **options).stdout)

    def test_eval_repeats_the_run_s_last_score_from_its_folder_alone(self):
        cells = [[0, 0, 1], [0, 1, 1], [1, 1, 2], [1, 2, 1], [2, 0, 1], [2, 2, 3]]
        confusion = json.loads((self.folder / "run/confusion.json").read_text())
        self.assertEqual(confusion, {"step": 12, "labels": CLASSES, "cells": cells})
        last = read_metrics(self.folder / "run", "eval")[-1]
        (self.folder / "run").rename(self.folder / "moved")
        before = read_tree(self.folder)
        layout = "parallel={pp_size: 2, num_microbatches: 2, sharding_size: 2, sharding_stage: 3}"
        answer = self.ask("eval", settings=["output.dir=moved", layout, "train.batch_size=4"], ranks=4)
        self.assertLess(abs(answer["loss"] - last["loss"]), 1e-5)
        self.assertEqual((answer["correct"], answer["total"], answer["cells"]), (6, 9, cells))
        self.assertEqual(answer["classes"][2], {"index": 2, "label": "red", "correct": 3, "total": 4, "accuracy": 0.75})
        self.assertEqual(read_tree(self.folder), before)
        for name, score in [
            ("top5_accuracy", 1),
            ("balanced_accuracy", (1 / 2 + 2 / 3 + 3 / 4) / 3),
            ("macro_f1", (2 / 4 + 4 / 6 + 6 / 8) / 3),
        ]:
            self.assertAlmostEqual(answer[name], score)
            self.assertAlmostEqual(last[name], score)

        # Classes are found by name, and training images play no part.
        shutil.copytree(self.folder / "data/test/red", self.folder / "few/test/red")
        for unknown in "abc":
            shutil.copytree(self.folder / "data/test/red", self.folder / "few/train" / unknown)
        text = self.vit_train("eval", "--model", "moved/model", settings=["data.path=few"]).stdout
        self.assertRegex(text, r"\nred +4 +3 +75\.00% +blue \(1\)\n\ntest loss .* accuracy 75\.00% \(3 of 4\)")

    def test_eval_calls_a_score_on_training_images_so(self):
        for path, wanted in [("data/train", ("train", 12)), ("data/test", ("test", 9))]:
            answer = self.ask("eval", "--model", "run", settings=[f"data.path={path}"])
            self.assertEqual((answer["split"], answer["total"]), wanted)

    def test_predict_sees_what_evaluation_sees_on_any_layout(self):
        shutil.rmtree(self.folder / "data/train")
        alone = self.ask("predict", *self.images, settings=["model.init_from=run/model", "data.path=nowhere"])
        loss, pairs = 0, Counter()
        for image, answer in zip(self.images, alone["predictions"], strict=True):
            truth, logits = CLASSES.index(image.split("/")[2]), answer["logits"]
            scores = [math.exp(logit) / sum(map(math.exp, logits)) for logit in logits]
            self.assertEqual((answer["image"], answer["label"]), (image, CLASSES[scores.index(max(scores))]))
            self.assertLess(math.dist([top["score"] for top in answer["top"]], sorted(scores, reverse=True)), 1e-6)
            loss -= math.log(scores[truth]) / len(self.images)
            pairs[truth, answer["index"]] += 1
        self.assertLess(abs(loss - read_metrics(self.folder / "run", "eval")[-1]["loss"]), 1e-5)
        self.assertEqual(sum(pairs[label, label] for label in range(3)), 6)

        settings = ["parallel={tp_mode: 2d, tp_size: 4}", "train.batch_size=4", "model.num_labels=7"]
        split = self.ask("predict", "--model", "run", *self.images, settings=settings, ranks=4)
        for ours, theirs in zip(split["predictions"], alone["predictions"], strict=True):
            self.assertLess(math.dist(ours["logits"], theirs["logits"]), 1e-4)
        text = self.vit_train("predict", "--model", "run", "--top", "2", self.images[0]).stdout
        self.assertRegex(text, r"^data/test/blue/0\.png\n +[\d.]+%  blue\n +[\d.]+%  (red|green)\n$")

    def test_a_folder_gives_a_table_and_embeddings(self):
        for name in ("=1+1.png", 'a "b", c.png'):
            shutil.copy(self.folder / self.images[0], self.folder / name)
        words = ["predict", "--model", "run", "--top", "2", "--csv", "out.csv", "--embeddings", "out.npy"]
        words += ["=1+1.png", 'a "b", c.png', "data/test"]
        self.assertEqual(
            self.vit_train(
                *words, settings=["parallel={tp_mode: 3d, tp_size: 4, pp_size: 2}", "train.batch_size=4"], ranks=8
            ).stdout,
            "",
        )
        table = list(csv.DictReader((self.folder / "out.csv").read_text().splitlines()))
        self.assertEqual([row["image"] for row in table], ["./=1+1.png", 'a "b", c.png', *self.images])
        self.assertEqual(list(table[0]), ["image", "label", "score", "label_2", "score_2"])

        data = (self.folder / "out.npy").read_bytes()
        self.assertIn(b"'shape': (11, 24)", data[:128])
        vectors = list(struct.iter_unpack("<24f", data[128:]))
        tensors = read_tensors(self.folder / "run")
        weights, biases = tensors["classifier.weight"][1], tensors["classifier.bias"][1]
        for row, vector, answer in zip(
            table[2:], vectors[2:], self.ask("predict", "--model", "run", "data/test")["predictions"], strict=True
        ):
            logits = [
                bias + sum(map(float.__mul__, weights[24 * i : 24 * i + 24], vector)) for i, bias in enumerate(biases)
            ]
            self.assertLess(math.dist(logits, answer["logits"]), 1e-4)
            self.assertEqual(row["label"], answer["label"])
            self.assertLess(abs(float(row["score"]) - answer["top"][0]["score"]), 1e-4)
        self.assertIn(
            "not a .csv file", self.vit_train("predict", "--model", "run", "--csv", *self.images, status=2).stderr
        )

    def test_a_multi_label_model_scores_each_label_on_its_own(self):
        file = self.folder / "run/model/config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"problem_type": "multi_label_classification"}))
        (answer,) = self.ask("predict", "--model", "run", self.images[0])["predictions"]
        wanted = sorted((1 / (1 + math.exp(-logit)) for logit in answer["logits"]), reverse=True)
        self.assertLess(math.dist([top["score"] for top in answer["top"]], wanted), 1e-6)

    def test_a_borrowed_config_cannot_change_the_model_s_answers(self):
        (self.folder / "other.yaml").write_text("data: {std: [7, 7, 7]}")
        words = ["predict", "--model", "run", self.images[0]]
        errors = self.vit_train(*words, "--config", "other.yaml", status=2).stderr
        self.assertRegex(errors, r"data.std is \[7.0, .* but data.std is .*preprocessor_config.json")
        self.assertNotEqual(self.ask(*words, settings=["data.std=[7, 7, 7]"]), self.ask(*words))

    def test_a_fine_tune_resumes_after_its_model_has_moved(self):
        self.train("tuned", "model.init_from=run")
        self.train("tuned", "model.init_from=./run/model/", "train.max_steps=3")
        shutil.copytree(self.folder / "run/model", self.folder / "other")
        shutil.rmtree(self.folder / "run")
        self.train("tuned", "model.init_from=other", "train.max_steps=4")
        self.assertEqual([line["step"] for line in read_metrics(self.folder / "tuned", "step")], [1, 2, 3, 4])

    def test_a_model_with_a_stem_needs_no_config_either(self):
        self.train("stem", "model.stem_channels=[4]", "data={source: files, path: data}", "train.batch_size=6")
        wanted = read_metrics(self.folder / "stem", "eval")[-1]["loss"]
        self.assertLess(abs(self.ask("eval", "--model", "stem")["loss"] - wanted), 1e-5)

    def test_what_is_missing_or_broken_is_named(self):
        image = self.images[0]
        (self.folder / "cut.png").write_bytes((self.folder / image).read_bytes()[:70])
        for words, cause in [
            (["predict", "--model", "run"], "IMAGE is required"),
            (["predict", "--model", "run", image, "gone.png"], "gone.png: cannot open"),
            (["predict", image], 'output.dir is "runs/default" (the default), which holds no model'),
            (["eval", "--model", "data"], "data: there is no model here"),
        ]:
            self.assertIn(cause, self.vit_train(*words, status=2).stderr)
        done = self.vit_train("predict", "--json", "--model", "run", image, "cut.png", ranks=2, status=2)
        self.assertEqual([one["image"] for one in json.loads(done.stdout)["predictions"]], [image])
        self.assertEqual(done.stderr.count("cut.png"), 1)

        header, data = read_model(self.folder / "run")
        for tensors, values, status, cause in [
            ({name: header[name] for name in header if "classifier" not in name}, data, 2, "with no classifier"),
            (header, b"\xff" * len(data), 2, "has a value that is not finite"),
            (header, b"\x7f" * len(data), 1, "logits that are not finite"),
        ]:
            text = json.dumps(tensors).encode()
            (self.folder / "run/model/model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + values)
            self.assertIn(cause, self.vit_train("predict", "--model", "run", image, status=status).stderr)
