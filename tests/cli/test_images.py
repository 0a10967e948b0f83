"""Folders of images, CIFAR-100, and the augmentations in whole runs."""

import gzip
import json
import os
import random
import re
import shutil
import struct
import zlib

from harness import ROOT, Case, read_metrics, read_model
from test_inputs import JOB, PAGE, InputCase, array, binary_edition, dumps, tar

IMAGES = ROOT / "tests/data/images"
JPEG = (IMAGES / "turned_6.jpg").read_bytes()
SMALL = [*JOB, "train.batch_size=5"]
EVERYTHING = "data.augment=[random_resized_crop, crop, flip, rand_augment, erase, mixup, cutmix]"


def png(pixels, width=32, height=32):
    """From [channel, y, x]. The header may claim another size."""
    rows = b"".join(
        b"\0" + bytes(pixels[c * 1024 + y * 32 + x] for x in range(32) for c in range(3)) for y in range(32)
    )
    chunks = [b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def tiff(tags):
    """Of one pixel."""
    tags = {256: 1, 257: 1, 273: 8, 279: 4} | tags
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in sorted(tags.items()))
    return b"II*\0" + struct.pack("<IIH", 12, 0, len(tags)) + entries + bytes(4)


def photos():
    """Sixteen training images of every kind in three classes, and four test images in two."""
    files = sorted(IMAGES.glob("*.??g"))
    train = {f"train/{('ant', 'bee', 'émeu')[i % 3]}/{path.name}": path.read_bytes() for i, path in enumerate(files)}
    return train | {f"test/{('bee', 'émeu')[i % 2]}/{path.name}": path.read_bytes() for i, path in enumerate(files[:4])}


class ImageCase(InputCase):
    def result(self, path, *settings):
        run = self.folder / self.lay_out({}) / "run"
        done = self.vit_train(settings=[*SMALL, f"data.path={path}", *settings, f"output.dir={run}"])
        self.output = done.stdout + done.stderr
        self.names = json.loads((run / "model/config.json").read_text())["id2label"]
        self.model = run / "model"
        return [line["loss"] for line in read_metrics(run, "step") + read_metrics(run, "eval")]


class Folders(ImageCase):
    def test_an_untidy_folder_gives_the_same_run(self):
        tidy = self.lay_out(photos())
        expected = self.result(tidy)
        self.assertEqual(self.names, {"0": "ant", "1": "bee", "2": "émeu"})
        self.assertNotIn("warning", self.output)

        renamed = {
            name.replace("test/", "Val/").replace("/bee/", "/bee/2024/").replace(".jpg", ".JPEG"): data + b"trailer"
            for name, data in photos().items()
            if "/ant/" not in name
        }
        stray = ["README", "train/bee/Thumbs.db", "train/bee/._a.jpg", "train/.cache/a.jpg", "train/notes/a.txt"]
        stray += ["scripts/train", "train/test", "test/1.jpg", "test/2.jpg"]
        root = self.folder / self.lay_out(renamed | dict.fromkeys(stray, b"x"))
        (root / "train/ant").symlink_to(self.folder / tidy / "train/ant")
        (root / "train/bee/up").symlink_to("..")
        self.assertEqual(self.result(root, "data.threads=3"), expected)
        self.assertIn("ignores 2 images without a label, such as test/1.jpg", self.output)
        self.assertNotEqual(self.result(tidy, "data.resample=bicubic"), expected)

    def test_the_number_of_labels_follows_the_data_unless_it_is_given(self):
        root = self.lay_out(photos() | {"train/cow/a.jpg": JPEG})
        self.result(root, "model.num_labels=6")
        self.assertEqual(list(self.names.values()), ["ant", "bee", "cow", "émeu", "LABEL_4", "LABEL_5"])
        self.assert_refused(["model.num_labels is 3", "has 4 classes"], f"data.path={root}", "model.num_labels=3")

    def test_a_subset_covers_the_classes(self):
        def images(split, counts):
            return {
                f"{split}/{name}/{i:02}.png": png(random.Random(f"{name}{i}").randbytes(3072))
                for name, count in counts.items()
                for i in range(count)
            }

        whole = self.lay_out(images("train", {"a": 12, "b": 6, "c": 1}) | images("test", {"a": 3, "b": 3}))
        part = self.lay_out(images("train", {"a": 4, "b": 2, "c": 1}) | images("test", {"a": 1, "b": 1}))
        self.assertEqual(self.result(whole, "data={max_train_images: 7, max_test_images: 2}"), self.result(part))

    def test_a_broken_or_oversized_image_is_named_before_the_run_starts(self):
        vast = JPEG.replace(b"\x08\x00\x0d\x00\x15", b"\x08\xf0\x00\xf0\x00")
        cases = [
            (b"", "but an empty file"),
            (PAGE, "but a web page"),
            (b"RIFF\0\0\0\0WEBPVP8 ", "WebP image is damaged"),
            (JPEG[:-30], "cut short"),
            (png(bytes(3072))[:-30], "cut short"),
            (vast, "61440 x 61440 pixels, which is over the limit"),
            (png(bytes(3072), 2**30, 1), "over the limit"),
            (b"P5 2 2 65535 1234567", "cut short"),
            (b"P2 2 2 9 1 2 x 4", "Netpbm image is damaged"),
            (tiff({258: 16, 262: 1, 339: 2}), "signed or floating-point samples"),
            (tiff({258: 8, 262: 8, 277: 3}), "such as Lab"),
            (tiff({258: 8, 262: 1, 277: 3}), "several grey bands"),
        ]
        self.assert_data_refused((photos() | {"test/bee/x.jpg": data}, "bee/x.jpg: ", part) for data, part in cases)
        self.assert_data_refused([({"train/a/a.jpg": JPEG}, "only one class"), ({"val/a/a.jpg": JPEG}, "to train on")])
        root = self.lay_out(photos())
        os.symlink("nowhere", self.folder / root / "train/ant/x.png")
        self.assert_refused(["ant/x.png: cannot open"], f"data.path={root}")

    def test_resuming_notices_another_image(self):
        root = self.folder / self.lay_out(photos())
        job = [*SMALL, "output.dir=run", "data.path=moved", "train.max_steps=3"]
        self.vit_train(settings=[*job, f"data.path={root}", "train.max_steps=1"])
        shutil.copytree(root, self.folder / "moved")
        self.assertIn("resume   after step 1", self.vit_train(settings=[*job, "data.threads=2"]).stdout)
        (self.folder / "moved/train/ant/alpha.png").write_bytes(JPEG)
        self.assertIn("holds other data", self.vit_train(settings=job, status=2).stderr)


class Cifar100(ImageCase):
    def test_every_form_gives_the_same_run_as_a_folder_of_its_images(self):
        names = [f"class {label:02}" for label in range(100)]
        draw = random.Random(2)
        sets = {
            split: [(n, draw.randbytes(3072)) for n in range(0, 100, step)]
            for split, step in [("train", 1), ("test", 33)]
        }
        binary = {f"b/{split}.bin": b"".join(bytes([n // 5, n]) + data for n, data in sets[split]) for split in sets}
        binary["b/fine_label_names.txt"] = "\n".join(names).encode()
        python = {"p/meta": dumps({"fine_label_names": names, "coarse_label_names": ["a"]})}
        for split, images in sets.items():
            data = array(b"".join(data for _, data in images), (len(images), 3072))
            python[f"p/{split}"] = dumps({"data": data, "fine_labels": [n for n, _ in images], "coarse_labels": []})
        folder = self.lay_out({f"{split}/{names[n]}/a.png": png(data) for split in sets for n, data in sets[split]})
        expected = self.result(folder, "model.image_size=40")
        for files in (binary, python | binary, {"cifar-100-python.tar.gz": gzip.compress(tar(python))}):
            self.assertEqual(self.result(self.lay_out(files), "model.image_size=40"), expected)
            self.assertEqual(self.names["99"], "class 99")

        self.result(self.lay_out(python | binary_edition()))
        self.assertEqual(len(self.names), 10)
        self.assert_data_refused([(binary | {"b/test.bin": bytes([1, 100]) + bytes(3072)}, "test.bin", "from 0 to 99")])


class Recipes(InputCase):
    def test_layouts_and_resuming_agree_with_every_augmentation(self):
        job = [*JOB, f"data.path={self.lay_out(photos())}", EVERYTHING, "data.drop_last=false", "train.batch_size=11"]
        job += [
            "train={label_smoothing: 0.1, class_weights: balanced, max_steps: 6}",
            "model.initializer_range=0.2",
            "optimizer.eps=0.001",
        ]

        def run(name, *settings, ranks=0):
            self.vit_train(settings=[*job, *settings, f"output.dir={name}"], ranks=ranks)
            return [line[key] for line in read_metrics(self.folder / name, "step") for key in ("loss", "grad_norm")]

        expected = run("whole")
        run("resumed", "train.max_steps=3", "data.threads=4")
        self.assertEqual(run("resumed"), expected)
        self.assertEqual(read_model(self.folder / "resumed"), read_model(self.folder / "whole"))
        run("split", "train.max_steps=3", "parallel={tp_mode: 2d, tp_size: 4}", ranks=4)
        for got, wanted in zip(
            run("split", "parallel={pp_size: 2, num_microbatches: 2}", ranks=4), expected, strict=True
        ):
            self.assertLess(abs(got / wanted - 1), 1e-4)


class ReadyConfigs(Case):
    def test_every_recipe_loads(self):
        recipes = sorted((ROOT / "configs/recipes").glob("*.yaml"))
        self.assertTrue(recipes)
        for path in recipes:
            with self.subTest(path.name):
                ranks = re.search(r"mpirun -np (\d+)", path.read_text())
                words = ["describe", "--ranks", ranks[1] if ranks else 1, "--config", path]
                vocabulary = ["model.vocab_size=256"] if "sequence_length" in path.read_text() else []
                family = ["model.type=llama"] if path.stem == "chat" else []  # which its folder would give
                done = self.vit_train(*words, settings=["model.init_from=null", *vocabulary, *family])
                self.assertNotRegex(done.stdout + done.stderr, "warning: (?!.*data/)")  # its data is not here
