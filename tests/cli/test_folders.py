"""Folders of photos as people have them: their splits, tables of labels, formats and broken files."""

import json
import random
import shutil
from unicodedata import normalize

from harness import ROOT, read_metrics
from test_images import IMAGES, JPEG, SMALL, ImageCase, png

FORMATS = IMAGES / "formats"


def pictures(prefix, counts):
    """The same name always has the same pixels."""
    return {
        prefix.format(name) + f"{name}{i}.png": png(random.Random(f"{name}{i}").randbytes(3072))
        for name, count in counts.items()
        for i in range(count)
    }


def split(train="train/{}/", test="test/{}/"):
    return pictures(train, {"cat": 6, "émeu": 5}) | pictures(test, {"cat": 2, "émeu": 1})


def rows(files, folder, form="{name},{label}"):
    names = [path.removeprefix(folder) for path in files if path.startswith(folder)]
    return [form.format(name=name, stem=name[:-4], label=name[:-5]) for name in names]


class Splits(ImageCase):
    def scored(self):
        return read_metrics(self.model.parent, "eval")[-1]["total"]

    def test_every_arrangement_gives_the_same_run(self):
        expected = self.result(self.lay_out(split()))
        self.assertIn(
            "splits   trains on train/ and scores test/\nclasses  training+test images: cat 6+2, émeu 5+1\n",
            self.output,
        )
        for files in [
            split("train/images/{}/", "test/images/{}/"),
            split("pets/pets/train/train/{}/", "pets/pets/test/{}/"),
            split("seg_train/seg_train/{}/", "seg_test/seg_test/{}/") | pictures("seg_pred/", {"x": 2}),
            split("train/{}/", "Val Set/{}/"),
            split("train_val/{}/"),
            split("Train_Test/Train/{}/", "Train_Test/test/{}/") | {"class_dict.csv": b"a,b"},
            split() | {"train.csv": b"id,label\ncat0,7\n\xc3\xa9meu0,8", "train/labels.csv": b"id,label\n0,cat"},
            split(test="val/{}/") | pictures("test/unknown/", {"x": 2}),
        ]:
            with self.subTest(sorted(files)[0]):
                self.assertEqual(self.result(self.lay_out(files)), expected)
        self.assertIn("test/ shares no class with train/, so it is not scored", self.output)
        self.result(self.lay_out(split("train_1/{}/", "val/{}/") | pictures("train_2/{}/", {"cat": 2})))
        self.assertRegex(self.output, "left out 2 images beside the splits that are used")
        self.assertEqual(self.result(self.lay_out(split("train_val/{}/")), "data.eval_split=val"), expected)

    def test_a_key_chooses_between_val_and_test(self):
        root = self.lay_out(split() | pictures("val/{}/", {"cat": 5}))
        for settings, images in [([], 3), (["data.eval_split=val"], 5)]:
            self.result(root, *settings)
            self.assertEqual(self.scored(), images)

    def test_without_a_split_a_part_of_each_class_is_held_out(self):
        counts = {"a": 1, "b": 2, "c": 14, "train": 16}
        root = self.lay_out(pictures("{}/", counts))
        expected = self.result(root)
        self.assertIn("a 1+0, b 1+1, c 13+1, train 14+2", self.output)
        run, loss = self.model.parent, expected[-1]
        self.assertEqual(self.result(self.lay_out(pictures("train/{}/", counts)), "seed=1234"), expected)

        def score(model, *settings):
            answer = json.loads(self.vit_train("eval", "--json", "--model", model, settings=settings).stdout)
            return answer["total"], abs(answer["loss"] - loss) < 1e-5

        self.assertEqual(score(run), (4, True))
        self.assertEqual(score(run / "model", f"data.path=./{root}/"), (4, True))
        copy = self.lay_out(pictures("{}/", counts))
        self.assertEqual(score(run, f"data.path={copy}"), (4, True))
        next((self.folder / copy).glob("*/*")).unlink()
        self.assertEqual(score(run, f"data.path={copy}"), (32, False))

    def test_a_run_finds_its_data_from_another_directory(self):
        self.vit_train(
            settings=[*SMALL, f"data.path={self.lay_out(pictures('{}/', {'a': 5, 'b': 5}))}", "output.dir=runs/pets"]
        )
        self.assertIn("of 2)", self.vit_train("eval", "--model", "pets", prefix=["env", "-C", "runs"]).stdout)

    def test_folders_that_are_named_by_number(self):
        self.result(self.lay_out(pictures("{}/", dict.fromkeys(["1", "2", "10"], 3))))
        self.assertEqual(self.names, {"0": "1", "1": "2", "2": "10"})
        padded = [f"data.path={self.lay_out(pictures('{}/', {'01': 1, '02': 2}))}"]
        answer = json.loads(self.vit_train("eval", "--json", "--model", self.model, settings=padded).stdout)
        self.assertEqual([one["label"] for one in answer["classes"]], ["1", "2"])
        self.train("unnamed", "model.num_labels=12", "data.max_test_images=4")
        root = self.lay_out(pictures("{}/", {"2": 1, "11": 2}))
        answer = json.loads(
            self.vit_train("eval", "--json", "--model", "unnamed", settings=[f"data.path={root}"]).stdout
        )
        self.assertEqual([(one["index"], one["total"]) for one in answer["classes"]], [(2, 1), (11, 2)])

    def test_what_gives_no_two_classes_is_refused(self):
        self.assert_data_refused(
            [
                (pictures("train/{}/", {"cat": 9}) | pictures("test/{}/", {"cat": 2}), "only one class", "cat"),
                (split("train/", "test/"), "have no labels"),
                (pictures("", {"cat": 9}), "CLASS/IMAGE"),
            ]
        )

    def test_every_format_is_found_whatever_it_is_called(self):
        files = sorted(FORMATS.iterdir())
        named = {f"train/{i % 2}/{i:02}{path.suffix}": path.read_bytes() for i, path in enumerate(files)}
        test = {"test/0/a.jpg": JPEG}
        expected = self.result(self.lay_out(named | test))
        self.assertIn(f"{len(files)} training and 1 test images", self.output)
        for ending in (".jpg", "", ".file"):
            renamed = {name.split(".")[0] + ending: data for name, data in named.items()}
            self.assertEqual(self.result(self.lay_out(renamed | test)), expected)


class Tables(ImageCase):
    FLAT = split("train/", "test/")

    def with_tables(self, name, header, form, encode=str.encode, end="\n"):
        return self.FLAT | {
            name.format(part): encode(end.join([*header, *rows(self.FLAT, part + "/", form.replace("SPLIT", part))]))
            for part in ("train", "test")
        }

    def test_every_form_gives_the_run_of_class_folders(self):
        expected = self.result(self.lay_out(split()))
        both = [row for part in ("train", "test") for row in rows(self.FLAT, part + "/", part + "\\{name},{label}")]
        for files in [
            self.with_tables("{}/metadata.csv", ["file_name,label"], "{name},{label}"),
            self.with_tables(
                "{}/Metadata.CSV", ["\ufeffsep=;", "Label; File Name;", ";;"], '"{label}" ; ./{name};', end="\r\n"
            ),
            self.with_tables(
                "{}/labels.tsv", ["Pets, 2024", "", "id\tclass"], "{stem}\t{label}", lambda text: text.encode("utf-16")
            ),
            self.with_tables("{}.csv", ["note,path,label"], '"a, ""b""\nc",/home/ann/SPLIT/{name},{label}'),
            self.with_tables(
                "{}/metadata.csv", ["file_name,label"], "{name},{label}", lambda text: normalize("NFD", text).encode()
            ),
            self.with_tables("{}/metadata.jsonl", [], '{{"file_name": "{name}", "label": "{label}"}}'),
            self.FLAT
            | {
                "metadata.csv": "\n".join(
                    [
                        "file_name,label,split",
                        *(
                            row
                            for part in ("train", "test")
                            for row in rows(self.FLAT, part + "/", "{name},{label}," + part)
                        ),
                    ]
                ).encode()
            },
            self.FLAT | {"metadata.csv": "\n".join(["file_name,label", *reversed(both), both[0]]).encode()},
            split(test="val/images/")
            | {"val/val_annotations.txt": "\n".join(rows(self.FLAT, "test/", "{name}\t{label}\t0\t9")).encode()},
        ]:
            with self.subTest(list(files.values())[-1][:40]):
                self.assertEqual(self.result(self.lay_out(files)), expected)
                self.assertEqual(list(self.names.values()), ["cat", "émeu"])

    def test_a_competition_s_table_with_no_labelled_split_to_score(self):
        counts = {"cat": 6, "émeu": 5}
        expected = self.result(self.lay_out(pictures("{}/", counts)))
        table = {"train.csv": "\n".join(["image_id,label", *rows(pictures("", counts), "")]).encode()}
        for files in [pictures("images/", counts), pictures("train_images/", counts) | {"test_images/a.jpg": JPEG}]:
            self.assertEqual(self.result(self.lay_out(files | table)), expected)
        shards = {f"{int(name[-5]) // 3}/{name}": data for name, data in pictures("", counts).items()}
        self.assertEqual(self.result(self.lay_out(shards | table)), expected)

    def test_a_table_that_is_broken_or_ambiguous_is_named(self):
        def table(text, encoding="utf-8"):
            return self.FLAT | {"train/metadata.csv": f"file_name,label\ncat0.png,cat\n{text}".encode(encoding)}

        self.assert_data_refused(
            [
                (table("gone.png,cat"), 'metadata.csv:3: there is no image "gone.png"'),
                (table("a/x.jpg,cat") | {"train/b/x.jpg": JPEG}, 'there is no image "a/x.jpg"'),
                (table("cat0.png,dog"), "metadata.csv:3:", "another label in line 2"),
                (table("cat1.png,cat, black"), "metadata.csv:3:", "more cells"),
                (table('"cat1.png,cat'), "metadata.csv:3:", "never closed"),
                (table("émeu0.png,émeu", "cp1252"), "metadata.csv:3:", "CSV UTF-8"),
                (table("cat1,cat") | {"train/cat1.jpg": JPEG}, "may be train/cat1.jpg or train/cat1.png"),
                (self.FLAT | {"train/metadata.csv": b"cat0.png,cat"}, "no header with the columns"),
            ]
        )
        files = self.with_tables("{}/metadata.csv", ["file_name,label"], "{name},{label}") | {"train/new.jpg": JPEG}
        self.result(self.lay_out(files))
        self.assertRegex(self.output, "left out 1 image without a label in .*train/new.jpg")
        self.result(self.lay_out(files | {"train/metadata.csv": files["train/metadata.csv"] + b"\nnew.jpg,Cat."}))
        self.assertIn("Cat. and cat, which look like one class", self.output)


class Broken(ImageCase):
    def test_one_launch_names_them_all_and_a_key_skips_them(self):
        good = png(bytes(3072))
        bad = {"train/cat/a.jpg": b"", "train/émeu/b.png": good[:45] + b"x" + good[46:], "test/cat/c.jpg": JPEG[:-30]}
        root = self.lay_out(split() | bad)
        done = self.vit_train(settings=[*SMALL, f"data.path={root}", "output.dir=run"], ranks=2, status=2)
        self.assertEqual([done.stderr.count(name) for name in bad], [1, 1, 1], done.stderr)

        expected = self.result(self.lay_out(split()), "train.max_steps=4")
        job = [*SMALL, f"data.path={root}", "data.skip_broken_images=true", "output.dir=run"]
        self.assertEqual(self.vit_train(settings=job, ranks=2).stderr.count("it is skipped"), 3)
        (self.folder / root / "train/cat/a.jpg").write_bytes(JPEG)  # too late for this run
        self.vit_train(settings=[*job, "train.max_steps=4"])
        for line, loss in zip(read_metrics(self.folder / "run", "step"), expected[:4], strict=True):
            self.assertLess(abs(line["loss"] - loss), 1e-5)

    def test_an_image_that_breaks_mid_run_stops_it_until_it_is_restored(self):
        root = self.lay_out(split())
        job = [f"data={{source: files, path: {root}, drop_last: false}}", "train.batch_size=4"]
        job += ["data.skip_broken_images=true"]
        image = self.folder / root / "train/cat/cat2.png"
        whole = image.read_bytes()
        live = self.start("run", *job)
        image.write_bytes(b"")
        self.assertIn("cat2.png has changed", live.ended(2))
        step = read_metrics(self.folder / "run", "step")[-1]["step"]
        job += [f"train={{max_steps: {step + 6}, epochs: 100000}}"]
        self.assertIn("holds other data", self.train("run", *job, status=2).stderr)
        image.write_bytes(whole)
        self.assertIn(f"resume   after step {step},", self.train("run", *job).stdout)


class FirstVersion(ImageCase):
    """tests/checkpoint/first_folders is of a version that read no WebP, and put 10 before 2. Never replace it."""

    SAMPLE = ROOT / "tests/checkpoint/first_folders"
    JOB = ("model.init_from=base", "data.path=data", "train={batch_size: 4, epochs: 5}", "output.dir=run")

    def setUp(self):
        super().setUp()
        files = pictures("train/{}/", {"2": 4, "10": 4}) | pictures("test/{}/", {"10": 2})
        files["train/2/a.webp"] = (FORMATS / "alpha.webp").read_bytes()
        (self.folder / self.lay_out(files)).rename(self.folder / "data")
        shutil.copytree(ROOT / "tests/models/fixtures/vit", self.folder / "base")
        (self.folder / "base/preprocessor_config.json").write_text(
            '{"do_center_crop": true, "size": 12, "crop_size": 9}'
        )
        shutil.copytree(self.SAMPLE, self.folder / "run")

    def test_its_run_says_how_to_go_on_from_its_weights(self):
        errors = self.vit_train(settings=[*self.JOB, "train.max_steps=4"], status=2).stderr
        self.assertRegex(errors, "read differently.* --set model.init_from=run")
        done = self.vit_train(settings=[*self.JOB, "train.max_steps=1", "model.init_from=run", "output.dir=next"])
        self.assertIn("9 training", done.stdout)
        self.assertNotIn("the head is replaced", done.stdout)

    def test_its_checkpoint_serves_as_a_model(self):
        self.vit_train("export", "--model", "run", "--output", "out")
        self.assertEqual(json.loads((self.folder / "out/config.json").read_text())["id2label"], {"0": "10", "1": "2"})
        for model in ("run", "out"):
            answer = json.loads(self.vit_train("eval", "--json", "--model", model, settings=["data.path=data"]).stdout)
            self.assertLess(abs(answer["loss"] - read_metrics(self.folder / "run", "eval")[-1]["loss"]), 1e-4)
