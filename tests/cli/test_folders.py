"""Folders of photos as people have them: their splits, formats and broken files."""

import json
import os
import random
import shutil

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
            split("trainset/{}/", "testset/{}/"),
            split("TrainImages/{}/", "PetsEval/{}/"),
            split("trainval/{}/", "held_out/{}/"),
            split("{}/train/", "{}/test/"),
            split("pets/{}/", "pets/{}/Validation/"),
            split("Train_Test/Train/{}/", "Train_Test/test/{}/") | {"class_dict.csv": b"name,colour\ncat,grey"},
            split("{}/") | {"labels.txt": b"cat\nemu", "plot.png": JPEG},
            split(test="val/{}/") | pictures("test/unknown/", {"x": 2}),
        ]:
            with self.subTest(sorted(files)[0]):
                self.assertEqual(self.result(self.lay_out(files)), expected)
        self.assertIn("scores val/; ignores 2 images without a label, such as test/unknown/x0.png", self.output)

    def test_what_may_be_read_in_two_ways_is_refused_until_it_is_skipped(self):
        expected = self.result(self.lay_out(split()))
        for folder, name, cause in [
            ("train_2", "train_2/cat/a.jpg", "are named as one split"),
            ("extra", "extra/cat/a.jpg", "this image is in no split"),
            ("test/cats", "test/cats/a.jpg", 'its class "cats" has no training image'),
            ("train/Cat", "train/Cat/a.jpg", "look like one class"),
            ("train/cat/a.heic", "train/cat/a.heic", "this is not a JPEG"),
        ]:
            root = self.lay_out(split() | {name: b"x" if "heic" in name else JPEG})
            self.assert_refused([cause], f"data.path={root}")
            self.assertEqual(self.result(root, f"data.skipped_images=[{folder}]"), expected)

    def test_a_split_further_down_is_never_pooled(self):
        expected = self.result(self.lay_out(split()))
        root = self.lay_out(split("images/train/{}/", "images/test/{}/") | pictures("previews/", {"x": 2}))
        self.assert_refused(["images/test/: this may be a split"], f"data.path={root}")
        self.assertEqual(self.result(root, "data.skipped_images=[previews]"), expected)
        self.assert_data_refused([(split("{}/", "{}/for a test/"), "this may be a split")])
        self.result(self.lay_out(pictures("{}/", dict.fromkeys(["contest", "latest", "trains", "valley"], 3))))
        self.assertEqual(len(self.names), 4)

    def test_renamed_images_are_other_data(self):
        root = self.lay_out(pictures("{}/", {"a": 9, "b": 9}))
        job = [*SMALL, f"data.path={root}", "output.dir=run"]
        self.vit_train(settings=job)
        self.assertIn("of 2)", self.vit_train("eval", "--model", "run").stdout)
        for path in list((self.folder / root).glob("*/*")):
            path.rename(path.with_name("new_" + path.name))
        self.assertIn("holds other data", self.vit_train(settings=[*job, "train.max_steps=3"], status=2).stderr)
        self.assertIn("has changed since the run", self.vit_train("eval", "--model", "run", status=2).stderr)

    def test_a_split_that_is_asked_for_is_never_replaced(self):
        everything = self.lay_out(split() | pictures("val/{}/", {"cat": 5}))
        no_val, no_test = self.lay_out(split()), self.lay_out(split(test="val/{}/"))
        for root, settings, images in [
            (everything, [], 3),
            (everything, ["data.eval_split=val"], 5),
            (everything, ["train.metric_for_best_model=loss"], 5),
            (no_val, ["train.metric_for_best_model=loss"], 2),
        ]:
            self.result(root, *settings)
            self.assertEqual(self.scored(), images)
        self.assertIn("of 3)", self.vit_train("eval", "--model", self.model, settings=["data.eval_split=test"]).stdout)
        self.assert_refused(["has no such split"], f"data.path={no_test}", "data.eval_split=test")
        other = [f"data.path={self.lay_out(pictures('{}/', {'cat': 3}))}", "data.eval_split=val"]
        self.assertIn("no such split", self.vit_train("eval", "--model", self.model, settings=other, status=2).stderr)
        self.assert_data_refused([(split(test="val/"), "no labelled image to score")])
        self.assert_refused(["always 1"], f"data.path={no_test}", "train.metric_for_best_model=top5_accuracy")

    def test_eval_refuses_classes_that_it_cannot_match_to_the_model_s(self):
        def score(model, names, status):
            settings = [f"data.path={self.lay_out(pictures('{}/', dict.fromkeys(names, 1)))}"]
            done = self.vit_train("eval", "--model", model, settings=settings, status=status)
            return done.stdout + done.stderr

        self.result(self.lay_out(split()))
        self.assertIn('has the class "emu"', score(self.model, ["cat", "emu"], 2))
        self.assertIn('has the class "2"', score(self.model, ["2"], 2))
        self.assertIn("émeu", score(self.model, ["n01440764", "n01443537"], 0))
        self.train("unnamed", "model.num_labels=3", "data.max_test_images=4")
        self.assertIn("of 3)", score("unnamed", "abc", 0))
        self.assertIn("no such label", score("unnamed", "ac", 2))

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

    def test_a_folder_that_the_run_left_out_is_no_training_data(self):
        root = self.lay_out(split() | pictures("other/{}/", {"cat": 2, "émeu": 2}))
        self.result(root, "data.skipped_images=[other/]")
        self.assertIn(
            "\ntest loss", self.vit_train("eval", "--model", self.model, settings=[f"data.path={root}/other"]).stdout
        )

    def test_a_run_within_its_data_s_folder_is_no_table(self):
        root = self.lay_out(split() | {"train/cat/bad1.png": b""})
        job = [*SMALL, f"data.path={root}", f"output.dir={root}/runs/first", "data.skip_broken_images=true"]
        self.vit_train(settings=job)
        self.assertIn("resume   after step 2,", self.vit_train(settings=[*job, "train.max_steps=3"]).stdout)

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
                (split("train/", "test/"), "no labelled image to train on"),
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

    def test_skipping_never_takes_a_whole_split_away(self):
        broken = dict.fromkeys(pictures("test/{}/", {"cat": 2, "émeu": 1}), b"")
        job = [f"data.path={self.lay_out(split() | broken)}", "data.skip_broken_images=true"]
        self.assert_refused(["no labelled image to score"], *job)

    def test_in_a_large_folder_damage_may_show_only_when_the_image_is_used(self):
        good = png(bytes(3072))
        bad = good[:45] + b"x" + good[46:]
        root = self.folder / self.lay_out(split() | {"train/cat/vast.jpg": JPEG, "test/cat/bad.png": bad})
        os.truncate(root / "train/cat/vast.jpg", 257 << 20)
        self.assert_refused(["test/cat/bad.png"], f"data.path={root}")  # since nothing may stand in for it
        (root / "test/cat/bad.png").rename(root / "train/cat/z.png")
        job = [*SMALL, f"data={{path: {root}, shuffle: false}}", "output.dir=run"]
        self.assertRegex(self.vit_train(settings=job, status=2).stderr, "z.png: .*skip_broken_images=true")
        done = self.vit_train(settings=[*job, "data.skip_broken_images=true"])
        self.assertIn("resume   after step 1,", done.stdout)
        self.assertEqual(done.stderr.count("the next image of its class takes its place"), 1)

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
