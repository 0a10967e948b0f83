"""That messages point to the real cause, and that users' text stays text."""

import math
import re

from harness import ROOT, TINY, Case
from test_pretrained import read_tensors, write_tensors

ESCAPES = "a\x1b[31m\x9b2J\rb"


class Messages(Case):
    def test_a_key_given_as_a_flag_points_to_set(self):
        for words, advice in [
            (["--lr", "0.01"], "--set optimizer.lr=0.01"),
            (["train", "--learning-rate=0.01"], "--set optimizer.lr=0.01"),
            (["verify", "train.epochs=3"], "--set train.epochs=3"),
            (["--frobnicate"], "see vit_train --help"),
            (["--overwrite", "verify"], "--overwrite is for training only"),
        ]:
            self.assertIn(advice, self.vit_train(*words, status=2).stderr)

    def test_train_is_a_command(self):
        self.assertIn("done in", self.train("run", words=["train"]).stdout)
        self.assertIn("done in", self.train("run", words=["--overwrite", "train"]).stdout)

    def test_a_grid_that_is_not_full_is_pointed_out(self):
        done = self.train("run", "parallel.tp_mode=2d", ranks=2)
        self.assertRegex(done.stderr, "no tensor parallelism, and the ranks are data-parallel .* parallel.tp_size=4\n")
        for layout, words in [
            ("tp_mode: 2d, tp_size: 2", "the grid is 1 x 2, .* parallel.tp_size=4\n"),
            ("tp_mode: 2.5d, tp_size: 4", "the grid is 1 x 2 x 2, .* parallel.tp_size=8\n"),
            ("tp_mode: 2.5d, tp_size: 6, tp_depth: 3", "the grid is 3 x 1 x 2, .* parallel.tp_size=12\n"),
            ("tp_mode: 3d, tp_size: 4", "the grid is 1 x 2 x 2, .* parallel.tp_size=8\n"),
            ("tp_mode: 2d, tp_size: 2, tp_grid: [2, 1]", "^$"),
            ("tp_mode: 2d, tp_size: 6", "^$"),
        ]:
            self.assertRegex(self.vit_train("describe", settings=[f"parallel={{{layout}}}"]).stderr, words)

    def test_escape_codes_in_a_name_stay_text(self):
        (self.folder / f"{ESCAPES}.yaml").write_text("optimizer: {momentum: 0.5}")
        done = [
            self.vit_train("--config", f"{ESCAPES}.missing", status=2),
            self.vit_train(f"--{ESCAPES}", status=2),
            self.vit_train("describe", "--config", f"{ESCAPES}.yaml"),
            self.train(ESCAPES),
            self.train(ESCAPES, "seed=1", status=2),
            self.vit_train("eval", "--model", ESCAPES),
            self.vit_train("predict", "--model", ESCAPES, f"{ESCAPES}.png", status=2),
            self.vit_train("report", ESCAPES, "--output", f"{ESCAPES}.html"),
        ]
        for text in (each.stdout + each.stderr for each in done):
            self.assertIn(r"a\x1b[31m\xc2\x9b2J\x0db", text)
            self.assertNotRegex(text, "[\x1b\x9b]")

    def test_weights_that_are_not_finite_are_refused_by_file_and_tensor(self):
        stem = "model.stem_channels=[4]"
        self.train("base", stem)
        tensors = read_tensors(self.folder / "base")
        name = next(name for name in tensors if "stem" in name and name.endswith("weight"))
        for value in (math.nan, -math.inf):
            tensors[name][1][5] = value
            write_tensors(self.folder / "base/model/model.safetensors", tensors)
            for done in (
                self.train("run", stem, "model.init_from=base", status=2),
                self.vit_train("eval", "--model", "base", status=2),
            ):
                self.assertIn(
                    f"base/model/model.safetensors: tensor {name} has a value that is not finite", done.stderr
                )

    def test_a_checkpoint_whose_weights_have_overflowed_is_passed_over(self):
        job = ["optimizer={name: sgd, lr: 3e38, weight_decay: 1e9}", "train.max_steps=1"]
        self.assertIn("evaluation's loss is not finite at step 1", self.train("run", *job, status=1).stderr)
        self.assertRegex(self.train("run", *job, status=2).stderr, r"step-00000001: tensor \S+ has a value that is not")

    def test_a_first_loss_that_is_not_finite_is_not_blamed_on_the_rate(self):
        errors = self.train("run", "model.initializer_range=1e30", status=1).stderr
        self.assertRegex(errors, "not finite at step 1, .* No update has changed the weights.*initializer_range")
        self.assertNotIn("optimizer.lr", errors)

    def test_verify_passes_a_loss_of_zero(self):
        job = [*TINY, "model.num_labels=1", "data.augment=[mixup]", "parallel.tp_size=2"]
        self.assertIn("computes what one rank computes", self.vit_train("verify", ranks=2, settings=job).stdout)

    def test_describe_says_what_does_not_fit_and_lists_equal_layers_once(self):
        large = "model={hidden_size: 6144, intermediate_size: 24576, num_hidden_layers: 48}"
        done = self.vit_train("describe", settings=[large, "parallel.machine=h100"])
        self.assertRegex(done.stderr, r"^warning: this layout does not fit: a rank needs \d+\.\d GiB, .*H100.* has")
        self.assertLess(done.stdout.count("\n"), 50)
        self.assertRegex(done.stdout, re.escape("layer.*.intermediate.dense.weight") + " +0-47 +0 +6144 x 24576 ")
        vast = ["model={hidden_size: 262144, num_hidden_layers: 48}", "device=cpu"]
        self.assertIn("this whole host has", self.vit_train("describe", settings=vast).stderr)
        fits = self.vit_train("describe", "--config", ROOT / "configs/hybrid.yaml", settings=["parallel.machine=h100"])
        self.assertEqual(fits.stderr, "")
